//! What `khv-blk` says when it cannot start, and what it chooses when it can.

use std::process::Command;

use khv_daemon::{Value, json};
use nix::libc;

use crate::driver::{Driver, OK};
use crate::site::{Kind, MIB, PROGRAM, Site, assert_refused, daemon, failing};

#[test]
fn a_disk_that_is_missing_or_no_file_is_refused_by_name_and_leaves_no_socket() {
    let site = Site::bare(Kind::Sync);
    site.run("mkdir folder; mkfifo pipe");
    for (name, words) in [
        ("nothing.img", ["No such file", "check the path"]),
        ("folder", ["a directory", "regular file"]),
        ("pipe", ["a special file", "regular file"]),
    ] {
        for flags in [&[][..], &["--read-only"]] {
            assert_refused(
                daemon(&site.path(name), &site.socket).args(flags),
                &[name, words[0], words[1]],
            );
        }
    }
    assert!(!site.path("nothing.img").exists());
    assert_eq!(site.socket.parent().unwrap().read_dir().unwrap().count(), 0);
}

#[test]
fn settings_out_of_range_are_refused_with_their_range() {
    let site = Site::empty(Kind::Sync, MIB);
    for (flags, words) in [
        (["--queues", "0"], ["0 queues", "1 to 256"]),
        (
            ["--serial", "123456789012345678901"],
            ["21 bytes", "at most 20"],
        ),
        (["--block-size", "1000"], ["1000", "power of two"]),
        (["--physical-block-size", "256"], ["256", "from 512"]),
        (["--engine", "mmap"], ["tmpfs", "leave out --engine"]),
        (["--format", "qcow2"], ["no qcow2 header", "--format raw"]),
    ] {
        assert_refused(daemon(&site.image, &site.socket).args(flags), &words);
    }
}

#[test]
fn a_qcow2_header_is_never_acted_on_without_a_format() {
    let site = Site::empty(Kind::Qcow2, MIB);
    assert_refused(
        &mut daemon(&site.image, &site.socket),
        &["qcow2 header", "--format qcow2", "--format raw"],
    );

    let mut raw = site.spawn(daemon(&site.image, &site.socket).args(["--format", "raw"]));
    assert!(
        Driver::start(&site.socket)
            .read(0, 512)
            .unwrap()
            .starts_with(b"QFI\xfb")
    );
    // Killed, its io_uring would keep the image locked for a moment.
    raw.terminate();
}

#[test]
fn the_engine_suits_the_storage() {
    for (kind, flags, engine) in [
        (Kind::Mmap, &[][..], "mmap"),
        (Kind::Mmap, &["--direct"], "mmap"),
        (Kind::Uring, &[], "io_uring"),
        (Kind::Uring, &["--direct"], "io_uring"),
    ] {
        let site = Site::empty(kind, MIB);
        let _daemon = site.spawn(daemon(&site.image, &site.socket).args(flags));
        assert_eq!(site.stat("engine"), engine);
    }
}

#[test]
fn without_io_uring_the_disk_is_served_by_system_calls() {
    let site = Site::empty(Kind::Uring, MIB);
    let (call, errno) = (libc::SYS_io_uring_setup, libc::ENOSYS);
    assert_refused(
        failing(&mut site.command(&[]), call, errno),
        &["io_uring is not available"],
    );

    let _daemon = site.spawn(failing(&mut daemon(&site.image, &site.socket), call, errno));
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.write(1, &[7; 512]), OK);
    driver.assert_holds(1, &[7; 512]);
    assert_eq!(site.stat("engine"), "sync");
}

#[test]
fn it_follows_the_conventions_for_vhost_user_block_programs() {
    let output = Command::new(PROGRAM)
        .arg("--print-capabilities")
        .output()
        .unwrap();
    let capabilities: Value = String::from_utf8(output.stdout).unwrap().parse().unwrap();
    assert_eq!(
        capabilities,
        json!({ "type": "block", "features": ["read-only", "blk-file"] })
    );

    let site = Site::holding(Kind::Uring, &[7; 512]);
    let file = format!("--blk-file={}", site.image.display());
    let socket = format!("--socket-path={}", site.socket.display());
    let mut daemon = site.spawn(Command::new(PROGRAM).args([file, socket]));
    Driver::start(&site.socket).assert_holds(0, &[7; 512]);
    assert!(daemon.terminate().success());
    assert!(!site.socket.exists());
}

#[test]
fn another_format_or_a_packed_download_is_named_and_served_only_when_said_to_be_raw() {
    let site = Site::bare(Kind::Sync);
    site.run("truncate -s 1M plain");
    let convert = |format| format!("qemu-img convert -f raw -O {format} plain disk.img");
    let converted = ["qcow", "qed", "vmdk", "vhdx", "vpc", "vdi", "parallels"]
        .map(|format| (convert(format), [format, "qemu-img convert"]));
    let pack = |tool| format!("{tool} <plain >disk.img");
    let packed = ["xz", "gzip", "bzip2", "zstd"].map(|tool| (pack(tool), [tool, "unpack it"]));
    let archive = ("tar -cf disk.img plain".into(), ["tar", "unpack it"]);
    for (make, [name, remedy]) in converted.into_iter().chain(packed).chain([archive]) {
        site.run(&make);
        for flags in [&[][..], &["--read-only"]] {
            assert_refused(&mut site.command(flags), &[name, remedy, "--format raw"]);
        }
        site.start(&["--format", "raw"]).terminate();
    }
}
