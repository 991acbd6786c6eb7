//! What a qcow2 image can reach, what it lacks, and what serving it must not destroy.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use khv_daemon::Value;
use khv_rig::Process;

use crate::driver::*;
use crate::site::{Kind, MIB, Site, assert_mentions, assert_refused, daemon, noise};

/// A daemon that is allowed only `backing`, which are paths from the image's folder.
fn allowing(site: &Site, backing: &[&str]) -> Command {
    let mut command = daemon(&site.image, &site.socket);
    command.current_dir(&site.folder).arg("--format=qcow2");
    command.args(backing.iter().map(|path| format!("--backing={path}")));
    command
}

fn with_secret() -> Site {
    let site = Site::bare(Kind::Qcow2);
    site.run("mkdir bases bases2; echo password >secret; cp secret bases2; ln -s ../secret bases/link; ln -s .. bases/up");
    site
}

#[test]
fn a_header_reaches_no_file_outside_what_is_allowed_at_any_depth() {
    for name in [
        "$PWD/secret",
        "$PWD/bases/../secret",
        "$PWD/bases/link",
        "$PWD/bases/up/secret",
        "$PWD/bases2/secret",
    ] {
        let site = with_secret();
        let words = ["secret\", which has not been allowed", "add --backing /"];
        site.run(&format!(
            "qemu-img create -f qcow2 -u -b {name} -F raw disk.img 1M"
        ));
        assert_refused(&mut allowing(&site, &[]), &words);
        assert_refused(&mut allowing(&site, &["bases"]), &words);
        site.run(
            "mv disk.img bases/middle; qemu-img create -f qcow2 -b bases/middle -F qcow2 disk.img",
        );
        assert_refused(&mut allowing(&site, &["bases"]), &words);
        assert_refused(&mut allowing(&site, &["bases/middle"]), &words);
    }
}

#[test]
fn a_backing_file_is_allowed_by_its_name_a_link_to_it_or_a_folder_above_it() {
    let site = with_secret();
    site.run("qemu-img create -f qcow2 -o compat=0.10 -b link -F raw bases/middle; qemu-img create -f qcow2 -b bases/middle -F qcow2 disk.img");
    for backing in [
        &["."][..],
        &["bases/", "secret"],
        &["bases/middle", "bases/link"],
    ] {
        let mut daemon = site.spawn(&mut allowing(&site, backing));
        let sector = Driver::start(&site.socket).read(0, 512).unwrap();
        assert!(sector.starts_with(b"password\n\0"));
        daemon.terminate();
    }
    assert_refused(&mut allowing(&site, &["basis"]), &["basis", "No such file"]);
}

#[test]
fn the_words_of_a_refusal_allow_the_file_when_they_are_pasted_into_a_shell() {
    for name in ["ann's $(base) *", "a\u{1b}[2J\nb"] {
        let site = Site::bare(Kind::Qcow2);
        std::fs::write(site.path(name), [7; 512]).unwrap();
        let mut create = Command::new("qemu-img");
        create.args(["create", "-qf", "qcow2", "-F", "raw", "-b", name]);
        assert!(create.arg(&site.image).status().unwrap().success());
        let mut refused = Process::spawn(&mut allowing(&site, &[]));
        refused.wait();
        let output = refused.output();
        assert!(!output.contains('\u{1b}'), "{output:?}");

        let (_, words) = output.split_once(", add ").unwrap();
        let (mut shell, daemon) = (Command::new("bash"), allowing(&site, &[]));
        shell.args(["-c", &format!("exec \"$@\" {words}"), "bash"]);
        let _daemon = site.spawn(shell.arg(daemon.get_program()).args(daemon.get_args()));
        Driver::start(&site.socket).assert_holds(0, &[7; 512]);
    }
}

#[test]
fn a_backing_files_external_data_file_is_opened_only_if_it_is_allowed() {
    let site = Site::bare(Kind::Qcow2);
    site.run(
        "qemu-img create -f qcow2 -o data_file=data base.img 1M; qemu-io -c 'write -P 7 0 4k' base.img
         qemu-img create -f qcow2 -b base.img -F qcow2 disk.img",
    );
    let words = ["data\", which has not been allowed", "add --backing /"];
    assert_refused(&mut allowing(&site, &["base.img"]), &words);
    let _daemon = site.spawn(&mut allowing(&site, &["base.img", "data"]));
    Driver::start(&site.socket).assert_holds(0, &[7; 4096]);
}

#[test]
fn an_image_writes_to_the_data_file_that_the_user_gives_and_never_to_the_one_that_it_names() {
    let site = Site::bare(Kind::Qcow2);
    site.run(
        "qemu-img create -f qcow2 -o data_file=victim disk.img 1M; cp victim mine; cp victim zeros
         qemu-img create -f qcow2 plain.img 1M",
    );
    let words = ["victim\", which has not been allowed", "add --data-file /"];
    assert_refused(&mut allowing(&site, &["."]), &words);
    let mut daemon = site.spawn(allowing(&site, &[]).arg("--data-file=mine"));
    assert_eq!(Driver::start(&site.socket).write(0, &[7; 512]), OK);
    assert!(
        !site
            .try_run("qemu-io -f raw -c 'write 0 512' mine")
            .status
            .success()
    );
    assert!(daemon.terminate().success());
    site.run("cmp victim zeros; mv mine victim; qemu-io -c 'read -P 7 0 512' disk.img");

    site.run("truncate -s 0 victim");
    assert_refused(
        allowing(&site, &[]).arg("--data-file=victim"),
        &["truncated", "data file"],
    );
    site.run("mv plain.img disk.img");
    assert_refused(
        allowing(&site, &[]).arg("--data-file=victim"),
        &["keeps its data in itself"],
    );
}

#[test]
fn an_image_or_a_backing_file_that_lacks_its_end_is_refused_and_left_as_it_is() {
    let convert = "qemu-img convert -O qcow2 raw image";
    for (make, size) in [
        (convert, "512K"),
        (convert, "-1"),
        (convert, "-64K"),
        // In the header, the refcount table, its block, the L1 table and the L2 table.
        (convert, "200"),
        (convert, "100K"),
        (convert, "150K"),
        (convert, "192K"),
        (convert, "260K"),
        ("qemu-img convert -c -O qcow2 raw image", "-2K"),
        (
            "qemu-img convert -O qcow2 -o cluster_size=512 raw image",
            "-512",
        ),
        (
            "qemu-img create -f qcow2 image 1M; qemu-img bitmap --add image b",
            "-8",
        ),
        // Only a snapshot has the last clusters.
        (
            "qemu-img create -f qcow2 image 1M; qemu-io -c 'write 0 1M' image
             qemu-img snapshot -c a image; qemu-io -c 'write 0 1M' image
             qemu-img snapshot -c b image; qemu-img snapshot -a a image",
            "-256K",
        ),
    ] {
        let site = Site::bare(Kind::Qcow2);
        let bytes: Vec<u8> = noise(1, MIB as usize).iter().map(|byte| byte & 3).collect();
        std::fs::write(site.path("raw"), bytes).unwrap();
        println!("{make}, cut to {size}");
        site.run(&format!("{make}; cp image disk.img"));
        assert!(site.start(&[]).terminate().success());

        let words = ["truncated", "download or copy it again"];
        site.run(&format!("truncate -s {size} image; cp image disk.img"));
        assert_refused(&mut site.command(&[]), &words);
        assert_refused(&mut site.command(&["--read-only"]), &words);
        site.run("cmp image disk.img; qemu-img create -f qcow2 -u -b image -F qcow2 disk.img 1M");
        assert_refused(&mut site.command(&[]), &words);
    }
}

#[test]
fn a_sound_file_may_end_inside_its_last_cluster_but_is_not_left_so_by_a_write() {
    let site = Site::empty(Kind::Qcow2, MIB);
    site.run("qemu-io -c 'write -P 7 0 4k' disk.img; truncate -s -60K disk.img");
    site.check();
    let (mut daemon, mut driver) = site.serve(&[]);
    let cluster = [vec![7; 4 << 10], vec![0; 60 << 10]].concat();
    driver.assert_holds(0, &cluster);
    assert_eq!(driver.write(128, &[7; 4096]), OK);
    driver.assert_holds(128, &cluster);
    daemon.kill();
    assert_eq!(site.image.metadata().unwrap().len() % (64 << 10), 0);
}

#[test]
fn what_is_cut_off_a_served_chain_gives_ioerr_and_no_write_turns_it_into_zeros() {
    let bytes = noise(1, MIB as usize);
    let overlay = "qemu-img create -f qcow2 -b base -F";
    for kind in [Kind::Qcow2, Kind::Qcow2Direct] {
        for (make, file) in [
            ("qemu-img convert -O qcow2 raw disk.img".into(), "disk.img"),
            (format!("cp raw base; {overlay} raw disk.img"), "base"),
            (
                format!("qemu-img convert -O qcow2 raw base; {overlay} qcow2 disk.img"),
                "base",
            ),
        ] {
            let site = Site::bare(kind);
            std::fs::write(site.path("raw"), &bytes).unwrap();
            site.run(&make);
            let (daemon, mut driver) = site.serve(&[]);
            driver.assert_holds(0, &bytes);
            site.run(&format!("truncate -s -16K {file}"));
            // This would extend the image, or copy the rest of the backing file's cluster.
            assert_eq!(driver.write(2047, &[7; 512]), IOERR);
            assert_eq!(driver.read(2024, 4096), Err(IOERR));
            site.run(&format!("truncate -s +16K {file}"));
            assert_eq!(driver.read(2024, 4096), Err(IOERR));
            driver.assert_holds(0, &bytes[..512 << 10]);
            assert_mentions(&daemon.output(), &["truncated"]);
        }
    }
}

/// The ranges that a bitmap marks, in KiB, as QEMU's backup tools get them.
pub fn marked(site: &Site, bitmap: &str) -> Vec<(u64, u64)> {
    let socket = site
        .socket
        .with_file_name(format!("nbd-{}", fastrand::u32(..)));
    let socket = socket.display();
    let output = site.try_run(&format!(
        "cp disk.img copy-$$; qemu-nbd --fork -r -f qcow2 -B {bitmap} -k {socket} copy-$$ >/dev/null
         qemu-img map --output=json --image-opts \
           driver=nbd,server.type=unix,server.path={socket},x-dirty-bitmap=qemu:dirty-bitmap:{bitmap}"
    ));
    assert!(output.status.success(), "{output:?}");
    let map: Value = String::from_utf8(output.stdout).unwrap().parse().unwrap();
    let kib = |run: &Value, name| run[name].as_u64().unwrap() >> 10;
    // This view of a bitmap shows what is marked as holes.
    let runs = map
        .as_array()
        .unwrap()
        .iter()
        .filter(|run| run["data"] == false);
    runs.map(|run| (kib(run, "start"), kib(run, "length")))
        .collect()
}

#[test]
fn bitmaps_record_every_change_through_a_kill_and_a_resize_and_disabled_ones_stay() {
    for options in ["cluster_size=64k", "cluster_size=512,refcount_bits=2"] {
        let site = Site::bare(Kind::Qcow2);
        site.run(&format!(
            "qemu-img create -f qcow2 -o {options} disk.img 8M; qemu-io -c 'write 0 1M' disk.img
             qemu-img bitmap --add -g 64k disk.img old; qemu-io -c 'write 64k 1k' disk.img
             qemu-img bitmap --disable disk.img old
             qemu-img bitmap --add -g 64k disk.img coarse; qemu-img bitmap --add -g 1k disk.img fine
             cp disk.img before.img"
        ));
        let (mut daemon, mut driver) = site.serve(&[]);
        driver.read(0, MIB as usize).unwrap();
        assert!(daemon.terminate().success());
        site.run("cmp disk.img before.img");

        let (mut daemon, mut driver) = site.serve(&[]);
        assert_eq!(driver.write(2, &[7; 1024]), OK);
        assert_eq!(driver.command(&range(DISCARD, 512, 128, 0)), OK);
        assert_eq!(driver.command(&range(WRITE_ZEROES, 1024, 4, 0)), OK);
        assert_eq!(driver.write(8190, &[7; 2048]), OK);
        site.set("size", "100M").unwrap();
        assert_eq!(driver.write(99 << 11, &[7; 1024]), OK);
        daemon.kill();

        site.check();
        let fine = [(1, 1), (256, 64), (512, 2), (4095, 2), (99 << 10, 1)];
        let coarse = [(0, 64), (256, 64), (512, 64), (4032, 128), (99 << 10, 64)];
        assert_eq!(marked(&site, "fine"), fine);
        assert_eq!(marked(&site, "coarse"), coarse);
        assert_eq!(marked(&site, "old"), [(64, 64)]);
    }
}

#[test]
fn a_resize_that_would_spoil_a_bitmap_is_refused() {
    let site = Site::bare(Kind::Qcow2);
    site.run("qemu-img create -f qcow2 -o cluster_size=512 disk.img 1M; qemu-img bitmap --add -g 512 disk.img b");
    let (_daemon, mut driver) = site.serve(&[]);
    assert_mentions(
        &site.set("size", "1G").unwrap_err(),
        &["bitmaps", "qemu-img resize"],
    );
    assert_eq!(driver.write(0, &[7; 1024]), OK);
    assert_eq!(driver.flush(), OK);
    assert_eq!(marked(&site, "b"), [(0, 1)]);
}

#[test]
fn an_unknown_extension_stays_and_its_feature_is_withdrawn_only_by_a_write() {
    let site = Site::empty(Kind::Qcow2, MIB);
    let image = std::fs::File::options()
        .write(true)
        .open(&site.image)
        .unwrap();
    // This turns the table of feature names into an extension that nobody knows.
    image.write_all_at(b"X", 112).unwrap();
    image.write_all_at(&[0x80], 88).unwrap();
    let header = || std::fs::read(&site.image).unwrap()[..64 << 10].to_vec();
    let mut expected = header();

    let (mut daemon, mut driver) = site.serve(&[]);
    driver.read(0, 512).unwrap();
    assert_same(&header(), &expected);
    assert_eq!(driver.write(0, &[7; 512]), OK);
    assert!(daemon.terminate().success());
    expected[88] = 0;
    assert_same(&header(), &expected);
}

#[test]
fn a_discard_gives_back_zeroed_preallocated_and_compressed_clusters_and_the_last_short_one() {
    const SIZE: u64 = 4 * MIB - 512;
    let convert = "qemu-img convert -O qcow2 raw disk.img";
    for (make, zero_first) in [
        (convert.into(), true),
        (
            format!("{convert}; qemu-io -c 'write -z 1M 2M' disk.img"),
            false,
        ),
        (format!("{convert} -c"), false),
        (format!("{convert} -o preallocation=full"), true),
    ] {
        let site = Site::bare(Kind::Qcow2);
        let bytes: Vec<u8> = noise(1, SIZE as usize)
            .iter()
            .map(|byte| byte & 15)
            .collect();
        std::fs::write(site.path("raw"), bytes).unwrap();
        site.run(&make);
        let (_daemon, mut driver) = site.serve(&[]);
        let sectors = (SIZE / 512) as u32;
        if zero_first {
            assert_eq!(driver.command(&range(WRITE_ZEROES, 0, sectors, 0)), OK);
        }
        assert_eq!(driver.command(&range(DISCARD, 0, sectors, 0)), OK);
        driver.assert_holds(0, &vec![0; SIZE as usize]);
        let kib = site.image.metadata().unwrap().blocks() / 2;
        assert!(
            kib < 6 * 64,
            "{make}: {kib} KiB are left, beside five tables"
        );
    }
}

#[test]
fn a_discard_spares_the_clusters_that_a_snapshot_or_a_compressed_neighbour_uses() {
    for options in ["", "-c"] {
        let site = Site::bare(Kind::Qcow2);
        let bytes: Vec<u8> = noise(1, MIB as usize).iter().map(|byte| byte & 3).collect();
        std::fs::write(site.path("raw"), &bytes).unwrap();
        site.run(&format!("qemu-img convert {options} -O qcow2 raw disk.img"));
        let mut expected = bytes;
        let discard = |sector, sectors| {
            let (mut daemon, mut driver) = site.serve(&[]);
            assert_eq!(driver.command(&range(WRITE_ZEROES, sector, sectors, 0)), OK);
            assert_eq!(driver.command(&range(DISCARD, sector, sectors, 0)), OK);
            assert!(daemon.terminate().success());
        };
        discard(128, 256);
        expected[64 << 10..192 << 10].fill(0);
        site.run("qemu-img snapshot -c before disk.img");
        discard(0, 2048);
        site.check();
        site.run("qemu-img snapshot -a before disk.img");
        assert_same(&site.contents(), &expected);
    }
}
