//! Power cuts, replayed from a log of what the daemon writes.
//!
//! The daemon stops at each system call that changes a file, and the log gets the file as it then
//! is. At each flush, an image is put together as a power cut just before could have left it: every
//! sector, and the file's length, is as at the last flush or as after any write since.

use std::sync::Mutex;

use nix::libc;

use crate::differential::write_base;
use crate::driver::*;
use crate::gate::Gate;
use crate::qcow2_safety::marked;
use crate::site::{DATA_FILE, Kind, Site, noise};

/// Requests go to this much of the disk.
const SPAN: u64 = 256 << 10;

const CALLS: [libc::c_long; 4] = [
    libc::SYS_pwritev,
    libc::SYS_fallocate,
    libc::SYS_ftruncate,
    libc::SYS_fdatasync,
];

struct Log<'a> {
    site: &'a Site,
    /// Where the images are put together.
    cut: &'a Site,
    /// Each file's name, and what it has held from its last flush on.
    files: Vec<(&'a str, Vec<Vec<u8>>)>,
    /// What the disk has held from the guest's last flush on, up to the request that is under way.
    disks: Vec<Vec<u8>>,
    /// What it held at first, if a bitmap records the changes since.
    unmarked: Option<Vec<u8>>,
    random: fastrand::Rng,
    tries: usize,
    cuts: usize,
}

fn sector(bytes: &[u8], index: usize) -> &[u8] {
    let rest = bytes.get(index * 512..).unwrap_or_default();
    match rest.is_empty() {
        true => &[0; 512],
        false => &rest[..rest.len().min(512)],
    }
}

impl Log<'_> {
    fn note_files(&mut self) {
        for (name, versions) in &mut self.files {
            let now = std::fs::read(self.site.path(name)).unwrap();
            if versions.last() != Some(&now) {
                versions.push(now);
            }
        }
    }

    fn flushed(&mut self) {
        if self.files.iter().any(|(_, versions)| versions.len() > 1) {
            (0..self.tries).for_each(|_| self.cut_power());
        }
        for (_, versions) in &mut self.files {
            versions.drain(..versions.len() - 1);
        }
    }

    fn cut_power(&mut self) {
        for (name, versions) in &self.files {
            let mut pick = || match self.random.u32(..3) {
                0 => &versions[0],
                1 => &versions[versions.len() - 1],
                _ => &versions[self.random.usize(..versions.len())],
            };
            let mut torn = vec![0; pick().len()];
            for (index, bytes) in torn.chunks_mut(512).enumerate() {
                let kept = sector(pick(), index);
                let len = kept.len().min(bytes.len());
                bytes[..len].copy_from_slice(&kept[..len]);
            }
            std::fs::write(self.cut.path(name), torn).unwrap();
        }
        self.cuts += 1;
        self.cut.has_leaks();
        let found = self.cut.contents();
        for (index, bytes) in found.chunks(512).enumerate() {
            let was_there = self.disks.iter().any(|disk| sector(disk, index) == bytes);
            assert!(was_there, "cut {} has lost sector {index}", self.cuts);
        }
        if let Some(first) = &self.unmarked {
            let marked = marked(self.cut, "changes");
            for (index, bytes) in found.chunks(512).enumerate() {
                let kib = index as u64 / 2;
                let is_marked = marked
                    .iter()
                    .any(|&(at, len)| (at..at + len).contains(&kib));
                assert!(
                    is_marked || sector(first, index) == bytes,
                    "sector {index} is unmarked"
                );
            }
        }
        if self.cuts.is_multiple_of(8) {
            let (mut daemon, mut driver) = self.cut.serve(&[]);
            driver.assert_holds(0, &found);
            assert!(daemon.terminate().success());
            self.cut.has_leaks();
        }
    }
}

fn drive(site: &Site, log: &Mutex<Log>, cluster: u64, requests: usize, seed: u64) {
    let (mut driver, mut random) = (Driver::start(&site.socket), fastrand::Rng::with_seed(seed));
    let (sectors, cluster) = (SPAN / 512, cluster / 512);
    for _ in 0..requests {
        let (mut start, mut count) = (random.u64(..sectors), random.u64(1..8 + cluster));
        let kind = random.u32(..12);
        if kind == 0 {
            assert_eq!(driver.flush(), OK);
            let disks = &mut log.lock().unwrap().disks;
            disks.drain(..disks.len() - 1);
            continue;
        } else if kind == 1 {
            (start, count) = (
                start / cluster * cluster,
                2 * count.next_multiple_of(cluster),
            );
        }
        count = count.min(sectors - start);
        let mut data = vec![0; count as usize * 512];
        let request = match kind {
            1 => range(DISCARD, start, count as u32, 0),
            2 => range(WRITE_ZEROES, start, count as u32, random.u32(..=UNMAP)),
            _ => {
                data = noise(random.u64(..), data.len());
                [&header(OUT, start), &data[..]].concat()
            }
        };
        {
            let disks = &mut log.lock().unwrap().disks;
            let mut disk = disks.last().unwrap().clone();
            disk[start as usize * 512..][..data.len()].copy_from_slice(&data);
            disks.push(disk);
        }
        assert_eq!(driver.command(&request), OK);
    }
    site.set("size", "4M").unwrap();
}

/// `make` makes the image, and may use the raw `base.img`.
fn survives_power_cuts(make: &str, cluster: u64, requests: usize, seed: u64) {
    println!("{make}, seed {seed}");
    let [site, cut] = [(); 2].map(|()| Site::bare(Kind::Qcow2Mmap));
    for site in [&site, &cut] {
        write_base(site, SPAN);
        site.run(&format!(
            "o=cluster_size={cluster}; truncate -s {SPAN} base.img; {make}"
        ));
    }
    let names = ["disk.img", DATA_FILE].into_iter();
    let names: Vec<_> = names.filter(|name| site.path(name).exists()).collect();
    let log = Mutex::new(Log {
        site: &site,
        cut: &cut,
        files: names.iter().map(|&name| (name, Vec::new())).collect(),
        disks: vec![site.contents()],
        unmarked: make.contains("bitmap").then(|| site.contents()),
        random: fastrand::Rng::with_seed(seed),
        tries: if seed == 0 { 1 } else { 2 },
        cuts: 0,
    });
    let (mut daemon, gate) = Gate::spawn(&mut site.command(&[]), CALLS);
    std::thread::scope(|scope| {
        let (log, files) = (&log, names.len());
        scope.spawn(move || {
            let mut flushes = 0;
            while let Some(call) = gate.next_until_exit() {
                let mut log = log.lock().unwrap();
                log.note_files();
                flushes += usize::from(call.number == libc::SYS_fdatasync);
                // The backing file is flushed first, and then each time all of the others in turn.
                let own = flushes.saturating_sub(usize::from(make.contains(" -b ")));
                if call.number == libc::SYS_fdatasync && own > 0 && own.is_multiple_of(files) {
                    log.flushed();
                }
                gate.allow(call);
            }
        });
        daemon.wait_for_socket(&site.socket);
        drive(&site, log, cluster, requests, seed);
        assert!(daemon.terminate().success());
    });
    let mut log = log.into_inner().unwrap();
    log.note_files();
    log.flushed();
    assert!(log.cuts > requests / 8, "only {} cuts", log.cuts);
    assert!(!site.has_leaks());
}

/// Its refcount table is about to be outgrown, and growing the disk moves its L1 table.
const TINY: (&str, u64) = (
    "qemu-img create -f qcow2 -o $o,refcount_bits=64 disk.img 2M
     qemu-io -c 'write 256k 1792k' disk.img; qemu-img snapshot -c full disk.img
     qemu-io -c 'write 256k 100k' disk.img",
    512,
);
const OVERLAY: (&str, u64) = (
    "qemu-img create -f qcow2 -o $o -b base.img -F raw disk.img",
    4096,
);
const SNAPSHOT: (&str, u64) = (
    "qemu-img convert -c -O qcow2 -o $o base.img disk.img
     qemu-io -c 'write 0 64k' disk.img; qemu-img snapshot -c before disk.img",
    2048,
);
const EXTENDED: (&str, u64) = (
    "qemu-img create -f qcow2 -o $o,extended_l2=on -b base.img -F raw disk.img",
    16 << 10,
);
const VERSION_2: (&str, u64) = (
    "qemu-img create -f qcow2 -o $o,compat=0.10 -b base.img -F raw disk.img",
    4096,
);
const EXTERNAL: (&str, u64) = (
    "qemu-img create -f qcow2 -o $o,data_file=data.img -b base.img -F raw disk.img",
    4096,
);
const BITMAP: (&str, u64) = (
    "qemu-img convert -O qcow2 -o $o base.img disk.img; qemu-img bitmap --add -g 1k disk.img changes",
    4096,
);

fn survives((make, cluster): (&str, u64), requests: usize) {
    survives_power_cuts(make, cluster, requests, 0);
}

#[test]
fn a_power_cut_loses_no_flushed_byte_and_leaks_at_most_while_tables_are_made_and_moved() {
    survives(TINY, 40);
}

#[test]
fn a_power_cut_loses_nothing_of_a_backing_file_around_a_write() {
    survives(OVERLAY, 40);
}

#[test]
fn a_power_cut_harms_no_compressed_or_shared_cluster() {
    survives(SNAPSHOT, 25);
}

#[test]
fn a_power_cut_harms_no_subcluster_and_no_data_file() {
    survives(EXTENDED, 20);
    survives(EXTERNAL, 20);
}

#[test]
fn a_power_cut_leaves_no_change_unmarked_in_a_bitmap() {
    survives(BITMAP, 15);
}

#[test]
#[ignore = "a soak"]
fn soak_every_kind_of_image_survives_power_cuts() {
    for (make, cluster) in [
        TINY, OVERLAY, SNAPSHOT, EXTENDED, VERSION_2, EXTERNAL, BITMAP,
    ] {
        survives_power_cuts(make, cluster, 120, 1);
    }
}
