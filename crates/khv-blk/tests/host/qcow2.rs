//! qcow2 images as QEMU's tools make them.

use std::os::unix::fs::FileExt;

use crate::driver::*;
use crate::site::{Kind, MIB, Site, assert_refused, noise};

/// Overwrites and zeroes parts of a disk that holds `bytes`, and compares with QEMU's reading.
fn edit_and_compare(site: &Site, mut bytes: Vec<u8>) {
    let (mut daemon, mut driver) = site.serve(&[]);
    driver.assert_holds(0, &bytes);
    for (sector, sectors) in [(1, 1), (120, 300), (1024, 256)] {
        let data = noise(sector, sectors * 512);
        assert_eq!(driver.write(sector, &data), OK);
        bytes[sector as usize * 512..][..data.len()].copy_from_slice(&data);
    }
    assert_eq!(driver.command(&range(WRITE_ZEROES, 1200, 500, UNMAP)), OK);
    bytes[1200 * 512..1700 * 512].fill(0);
    driver.assert_holds(0, &bytes);
    assert!(daemon.terminate().success());
    assert!(!site.has_leaks());
    assert_same(&site.contents(), &bytes);
}

/// Bytes that compress well, in the file `base.img`.
fn with_base(site: &Site) -> Vec<u8> {
    let bytes: Vec<u8> = noise(1, MIB as usize).iter().map(|byte| byte & 3).collect();
    std::fs::write(site.path("base.img"), &bytes).unwrap();
    bytes
}

#[test]
fn images_of_every_cluster_size_refcount_width_and_allocation_are_served() {
    for options in [
        "-o cluster_size=512,refcount_bits=1",
        "-o cluster_size=4k,refcount_bits=4,lazy_refcounts=on",
        "-o cluster_size=2M,refcount_bits=64",
        "-o preallocation=metadata",
        "-c",
    ] {
        let site = Site::bare(Kind::Qcow2);
        let bytes = with_base(&site);
        site.run(&format!(
            "qemu-img convert -f raw -O qcow2 {options} base.img disk.img"
        ));
        edit_and_compare(&site, bytes);
    }
}

#[test]
fn a_chain_of_backing_files_shows_through_and_is_never_written() {
    let site = Site::bare(Kind::Qcow2);
    let mut bytes = with_base(&site);
    site.run(
        "mkdir layers
         qemu-img create -f qcow2 -b ../base.img -F raw layers/middle.img
         qemu-io -c 'write -P 9 100k 200k' layers/middle.img
         qemu-img create -f qcow2 -b layers/middle.img -F qcow2 disk.img 2M
         cksum base.img layers/middle.img >sums",
    );
    bytes[100 << 10..300 << 10].fill(9);
    bytes.resize(2 << 20, 0);
    edit_and_compare(&site, bytes);
    site.run("cksum base.img layers/middle.img | cmp - sums");
}

#[test]
fn an_internal_snapshot_keeps_its_contents() {
    let site = Site::bare(Kind::Qcow2);
    let bytes = with_base(&site);
    site.run(
        "qemu-img convert -f raw -O qcow2 base.img disk.img; qemu-img snapshot -c before disk.img",
    );
    edit_and_compare(&site, bytes.clone());
    site.check();
    site.run("qemu-img snapshot -a before disk.img");
    assert_same(&site.contents(), &bytes);
}

#[test]
fn growing_moves_the_l1_table_and_does_not_uncover_a_longer_backing_file() {
    let site = Site::bare(Kind::Qcow2);
    let mut bytes = with_base(&site);
    site.run("qemu-img create -f qcow2 -o cluster_size=1k -b base.img -F raw disk.img 1536");
    let (_daemon, mut driver) = site.serve(&[]);
    site.set("size", "64M").unwrap();
    bytes[1536..].fill(0);
    driver.assert_holds(0, &bytes);
    assert_eq!(driver.write(131_071, &[7; 512]), OK);
    driver.assert_holds(131_071, &[7; 512]);
}

#[test]
fn a_raw_backing_file_stays_raw_whatever_a_guest_wrote_to_it() {
    let site = Site::bare(Kind::Qcow2);
    site.run("qemu-img create -f qcow2 base.img 1M; qemu-img create -f qcow2 -b base.img -F raw disk.img");
    let (_daemon, mut driver) = site.serve(&[]);
    assert!(driver.read(0, 512).unwrap().starts_with(b"QFI\xfb"));
}

#[test]
fn images_that_cannot_be_served_are_refused_with_the_reason_and_a_remedy() {
    let patch = |offset, bytes| {
        format!("printf '{bytes}' | dd of=disk.img bs=1 seek={offset} conv=notrunc")
    };
    for (options, then, words) in [
        // This turns the extension that names the backing format into an unknown one.
        (
            "-b base.img -F raw",
            patch(112, "X"),
            ["does not state the format", "qemu-img rebase"],
        ),
        (
            "-u -b gone.img -F raw",
            "true".into(),
            ["gone.img", "qemu-img rebase"],
        ),
        (
            "-u -b disk.img. -F qcow2",
            "ln disk.img disk.img.".into(),
            ["loop", "qemu-img rebase"],
        ),
        (
            "-u -b base.img -F vmdk",
            "true".into(),
            ["vmdk", "qemu-img convert"],
        ),
        (
            "-o data_file=other.img",
            "true".into(),
            ["external file", "add --data-file /"],
        ),
        ("", patch(35, "\\002"), ["encrypted", "qemu-img convert"]),
        ("", patch(79, "\\002"), ["corrupt", "qemu-img check"]),
        ("", patch(23, "\\077"), ["cluster size", "qemu-img check"]),
        // The refcount of the header's cluster.
        ("", patch(0x2_0001, "\\000"), ["are free", "qemu-img check"]),
    ] {
        let site = Site::bare(Kind::Qcow2);
        site.run(&format!("truncate -s 1M base.img; qemu-img create -f qcow2 {options} disk.img 1M; {then}; cp disk.img before.img"));
        assert_refused(&mut site.command(&[]), &words);
        site.run("cmp disk.img before.img; rm disk.img");
    }
}

#[test]
fn a_corrupt_entry_that_frees_the_header_does_not_get_it_overwritten() {
    // The first write takes a cluster for data, and the second one for a table.
    for sector in [1, 1024] {
        let site = Site::bare(Kind::Qcow2);
        site.run("qemu-img create -f qcow2 -o cluster_size=512 disk.img 1M; qemu-io -c 'write 0 512' disk.img");
        let before = std::fs::read(&site.image).unwrap();
        let pointer = |at: u64| {
            u64::from_be_bytes(*before[at as usize..].first_chunk().unwrap()) & u64::MAX >> 8
        };
        // The first cluster is now said to be compressed, and to lie in the header's.
        let image = std::fs::File::options().write(true).open(&site.image);
        (image.unwrap())
            .write_all_at(&(1u64 << 62 | 8).to_be_bytes(), pointer(pointer(40)))
            .unwrap();

        let (mut daemon, mut driver) = site.serve(&[]);
        assert_eq!(driver.command(&range(DISCARD, 0, 1, 0)), OK);
        assert_eq!(driver.write(sector, &[7; 512]), IOERR);
        daemon.kill();
        assert_eq!(std::fs::read(&site.image).unwrap()[..72], before[..72]);
        site.run("rm disk.img");
    }
}

#[test]
fn an_impossible_entry_gives_ioerr_for_its_own_cluster_only() {
    const L2_TABLE: u64 = 0x4_0000;
    let site = Site::empty(Kind::Qcow2, MIB);
    site.run("qemu-io -c 'write -P 7 0 128k' disk.img");
    let image = std::fs::File::options().write(true).open(&site.image);
    let image = image.unwrap();
    // Not on a cluster's boundary, far past the end, and compressed data that is none.
    for entry in [1 << 63 | 0x5_0200u64, 1 << 63 | 1 << 50, 1 << 62 | 0x5_0000] {
        image.write_all_at(&entry.to_be_bytes(), L2_TABLE).unwrap();
        let (mut daemon, mut driver) = site.serve(&[]);
        assert_eq!(driver.read(0, 512), Err(IOERR));
        assert_eq!(driver.write(0, &[1; 512]), IOERR);
        driver.assert_holds(128, &[7; 512]);
        assert!(daemon.terminate().success());
    }
    site.run("rm disk.img");
}

#[test]
fn tables_that_a_power_cut_has_torn_are_refused_until_they_are_repaired() {
    const REFCOUNTS: u64 = 0x2_0000;
    let site = Site::empty(Kind::Qcow2, MIB);
    let image = std::fs::File::options()
        .read(true)
        .write(true)
        .open(&site.image)
        .unwrap();
    let mut old_refcounts = [0; 512];
    image.read_exact_at(&mut old_refcounts, REFCOUNTS).unwrap();
    let (mut daemon, mut driver) = site.serve(&[]);
    assert_eq!(driver.write(0, &[7; 512]), OK);
    daemon.kill();
    site.has_leaks();
    image.write_all_at(&old_refcounts, REFCOUNTS).unwrap();

    assert_refused(
        &mut site.command(&[]),
        &["not closed cleanly", "qemu-img check -r all"],
    );
    site.run("qemu-img check -r all disk.img");
    let (mut daemon, mut driver) = site.serve(&[]);
    driver.assert_holds(0, &[7; 512]);
    assert_eq!(driver.write(1024, &[7; 512]), OK);
    daemon.terminate();
    site.run("qemu-img info --output=json disk.img | grep -q 'dirty-flag.: false'");
}
