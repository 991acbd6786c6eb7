//! The same random requests go to khv-blk and to qemu-io, on twin images.

use crate::driver::*;
use crate::qcow2_safety::marked;
use crate::site::{Kind, Site, noise};

const OVERLAY: &str = "qemu-img create -f qcow2 -b base.img -F raw";
const CONVERT: &str = "qemu-img convert -f raw -O qcow2 base.img disk.img";

/// How to make an image of each kind from the raw `base.img`. `$o` sets the size of clusters.
const PLAIN: &[&str] = &[
    "qemu-img create -f qcow2 -o $o,refcount_bits=1 disk.img $size",
    "$overlay -o $o,refcount_bits=64 disk.img $size",
    "qemu-img create -f qcow2 -o $o,preallocation=metadata disk.img $size",
];
const COMPRESSED: &[&str] = &[
    "$convert -c -o $o",
    "$convert -c -o $o,compression_type=zstd",
    "$convert -c -o cluster_size=32k,compression_type=zstd; mv disk.img packed
     qemu-img create -f qcow2 -o $o -b file:packed -F qcow2 disk.img $size",
];
const EXTENDED: &[&str] = &[
    "$overlay -o $o,extended_l2=on disk.img $size",
    "$overlay -o $o,extended_l2=on,preallocation=metadata disk.img $size",
    "$convert -c -o $o,extended_l2=on",
];
const VERSION_2: &[&str] = &[
    "$overlay -o $o,compat=0.10 disk.img $size",
    "$convert -c -o $o,compat=0.10",
];
const EXTERNAL: &[&str] = &[
    "$overlay -o $o,data_file=data.img disk.img $size",
    "$convert -o $o,data_file=data.img,data_file_raw=on",
    "$overlay -o $o,data_file=data.img,extended_l2=on disk.img $size",
];

/// Data that compresses, with holes, and no whole number of clusters long.
pub fn write_base(site: &Site, size: u64) {
    let len = size * 3 / 4 + 512;
    let bytes: Vec<u8> = noise(1, 50_000).iter().map(|byte| byte & 3 | 4).collect();
    let bytes = bytes.repeat(len as usize / bytes.len() + 1);
    std::fs::write(site.path("base.img"), &bytes[..len as usize]).unwrap();
    site.run(&format!("fallocate -p -o {0} -l {0} base.img", size / 4));
}

/// Sends random requests, and returns the same as qemu-io's arguments. Reads must find what the
/// twin holds by then.
fn drive(driver: &mut Driver, random: &mut fastrand::Rng, cluster: u64, twin: &mut [u8]) -> String {
    let (sectors, cluster) = (twin.len() as u64 / 512, cluster / 512);
    let mut commands = String::new();
    for _ in 0..40 {
        let most = random
            .choice([8, cluster, 3 * cluster, sectors / 8])
            .unwrap();
        let (mut start, mut count) = (random.u64(..sectors), random.u64(1..=most));
        let kind = random.u32(..12);
        // Only on whole clusters does a discard have the same effect everywhere.
        if kind == 0 || random.u32(..4) == 0 {
            (start, count) = (start / cluster * cluster, count.next_multiple_of(cluster));
        }
        count = count.min(sectors - start);
        let bytes = &mut twin[start as usize * 512..][..count as usize * 512];
        let zero = |kind, flags| range(kind, start, count as u32, flags);
        let (request, verb, fill) = match kind {
            0 => (zero(DISCARD, 0), "write -z -u".into(), 0),
            1 => (zero(WRITE_ZEROES, UNMAP), "write -z -u".into(), 0),
            2 => (zero(WRITE_ZEROES, 0), "write -z".into(), 0),
            3..6 => {
                driver.assert_holds(start, bytes);
                continue;
            }
            _ => {
                let fill = if kind == 6 { 0 } else { random.u8(1..) };
                let request = [header(OUT, start), vec![fill; bytes.len()]].concat();
                (request, format!("write -P {fill}"), fill)
            }
        };
        assert_eq!(driver.command(&request), OK);
        bytes.copy_from_slice(&vec![fill; bytes.len()]);
        commands += &format!(" -c '{verb} {} {}'", start * 512, count * 512);
    }
    commands
}

fn agrees_with_qemu(make: &str, cluster: u64, seed: u64) {
    println!("{make}, clusters of {cluster}, seed {seed}");
    let random = &mut fastrand::Rng::with_seed(seed);
    let kinds: Vec<_> = Kind::all().filter(|kind| kind.is_qcow2()).collect();
    let kind = kinds[seed as usize % kinds.len()];
    let size = (cluster * 24).clamp(256 << 10, 6 << 20);
    let sites = [(); 2].map(|()| Site::bare(kind));
    let has_bitmap = !make.contains("compat") && random.bool();
    for site in &sites {
        write_base(site, size);
        site.run(&format!(
            "o=cluster_size={cluster} size={size} overlay='{OVERLAY}' convert='{CONVERT}'; {make}"
        ));
        if has_bitmap {
            site.run("qemu-img bitmap --add -g 2k disk.img changes");
        }
    }
    // The two change places, so that each goes on from what the other has written.
    for round in 0..2 {
        let (ours, theirs) = (&sites[round], &sites[1 - round]);
        let mut twin = theirs.contents();
        let (mut daemon, mut driver) = ours.serve(&[]);
        let commands = drive(&mut driver, random, cluster, &mut twin);
        driver.assert_holds(0, &twin);
        assert!(daemon.terminate().success());
        theirs.run(&format!(
            "qemu-io -f qcow2 -d unmap -t unsafe {commands} disk.img"
        ));
        assert!(!ours.has_leaks() && !theirs.has_leaks());
        // QEMU looks for a data file in the current folder.
        assert_same(&theirs.contents(), &twin);
        let flat = theirs.path("flat.img");
        ours.run(&format!(
            "qemu-img compare -F raw disk.img {}",
            flat.display()
        ));
        if make.contains("data_file_raw") {
            let data = std::fs::read(ours.path("data.img")).unwrap();
            assert_same(&data[..twin.len()], &twin);
        }
        if round == 0 && !make.contains("data_file") && !make.contains("refcount_bits=1") {
            ours.run("qemu-img snapshot -c first disk.img");
            theirs.run("qemu-img snapshot -c first disk.img; cp flat.img first.img");
        }
    }
    if has_bitmap {
        assert_eq!(marked(&sites[0], "changes"), marked(&sites[1], "changes"));
    }
    if sites[1].path("first.img").exists() {
        sites[1].run(
            "qemu-img convert -l snapshot.name=first disk.img then.img; cmp then.img first.img",
        );
    }
}

/// Each recipe gets another size of cluster for each seed.
fn compare(recipes: &[&str], seed: u64) {
    for (seed, make) in (seed..).zip(recipes) {
        let sizes: &[u64] = match make.contains("extended_l2") {
            true => &[16 << 10, 64 << 10, 128 << 10, 2 << 20],
            false => &[512, 4 << 10, 64 << 10, 1 << 10, 2 << 20],
        };
        agrees_with_qemu(make, sizes[seed as usize % sizes.len()], seed);
    }
}

#[test]
fn plain_images_and_overlays_agree_with_qemu_io() {
    compare(PLAIN, 0);
}

#[test]
fn compressed_images_agree_with_qemu_io() {
    compare(COMPRESSED, 1);
}

#[test]
fn images_with_extended_l2_entries_agree_with_qemu_io() {
    compare(EXTENDED, 0);
}

#[test]
fn images_of_version_2_agree_with_qemu_io() {
    compare(VERSION_2, 3);
}

#[test]
fn images_with_a_data_file_agree_with_qemu_io() {
    compare(EXTERNAL, 6);
}

#[test]
#[ignore = "a soak"]
fn soak_every_kind_of_image_agrees_with_qemu_io_at_every_cluster_size() {
    let recipes = [PLAIN, COMPRESSED, EXTENDED, VERSION_2, EXTERNAL].concat();
    (100..105).for_each(|seed| compare(&recipes, seed));
}
