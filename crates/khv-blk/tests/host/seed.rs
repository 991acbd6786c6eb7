//! The disk of `--cloud-init`, as a guest reads it and as other programs understand it.

use std::fs;
use std::process::Command;

use khv_rig::Process;

use crate::driver::Driver;
use crate::site::{Kind, PROGRAM, Site};

const USER_DATA: &str = "#cloud-config\npassword: s\u{e9}cret\n";

fn launch(site: &Site, user_data: &[u8], flags: &[&str]) -> Process {
    fs::write(site.path("user data"), user_data).unwrap();
    let mut command = Command::new(PROGRAM);
    command.args(["--cloud-init", "user data"]).args(flags);
    command.arg("--socket-path").arg(&site.socket);
    Process::spawn(command.current_dir(&site.folder))
}

/// A site whose image is a copy of the whole disk, which has refused a write.
fn copy(user_data: &[u8], flags: &[&str]) -> Site {
    const SECTORS_AT_ONCE: u64 = 64;

    let site = Site::bare(Kind::Sync);
    let mut daemon = launch(&site, user_data, flags);
    daemon.wait_for_socket(&site.socket);
    let mut driver = Driver::start(&site.socket);
    assert_ne!(driver.write(0, &[0; 512]), 0);
    let starts = (0..driver.config((0, 8))).step_by(SECTORS_AT_ONCE as usize);
    let bytes =
        starts.flat_map(|sector| driver.read(sector, SECTORS_AT_ONCE as usize * 512).unwrap());
    let bytes = Vec::from_iter(bytes);
    assert_eq!(site.folder.path().read_dir().unwrap().count(), 1);
    fs::write(&site.image, bytes).unwrap();
    site
}

fn output(site: &Site, script: &str) -> Vec<u8> {
    let output = site.try_run(script);
    assert!(output.status.success(), "{script}: {output:?}");
    output.stdout
}

#[test]
fn the_seed_has_the_label_and_the_two_files_that_cloud_init_looks_for() {
    let site = copy(USER_DATA.as_bytes(), &["--host-name", "my_web"]);
    site.run("fsck.fat -n disk.img");
    let found = output(&site, "blkid -p -o value -s LABEL -s TYPE disk.img");
    assert_eq!(found, b"CIDATA\nvfat\n");
    assert_eq!(
        output(&site, "mtype -i disk.img ::user-data"),
        USER_DATA.as_bytes()
    );
    assert_eq!(
        output(&site, "mtype -i disk.img ::meta-data"),
        b"{\"instance-id\":\"khv-my_web\",\"local-hostname\":\"my-web\"}\n"
    );

    let large = format!("#!/bin/sh\n{}", "echo a long script\n".repeat(200_000));
    let site = copy(large.as_bytes(), &["--instance-id", "2"]);
    site.run("fsck.fat -n disk.img; mtype -i disk.img ::user-data | cmp - 'user data'");
    let meta_data = output(&site, "mtype -i disk.img ::meta-data");
    assert_eq!(meta_data, b"{\"instance-id\":\"2\"}\n");
}

#[test]
fn user_data_gives_the_same_disk_however_it_is_saved() {
    let disk = |user_data: &[u8]| fs::read(&copy(user_data, &[]).image).unwrap();
    let windows = format!("\u{feff}{}", USER_DATA.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    let clean = disk(USER_DATA.as_bytes());
    assert!(disk(windows.as_bytes()) == clean && disk(&utf16) == clean);
}

#[test]
fn user_data_that_cloud_init_would_ignore_is_refused_and_never_quoted() {
    for (user_data, cause) in [
        (&b"password: secret\n"[..], "not start with #cloud-config"),
        (b"# cloud-config\npassword: secret\n", "no space"),
        (b"", "not start with #cloud-config"),
        (b"#cloud-config\npassword: secret\xe9\n", "not UTF-8"),
    ] {
        let site = Site::bare(Kind::Sync);
        let mut daemon = launch(&site, user_data, &[]);
        assert!(!daemon.wait().success());
        let output = daemon.output();
        assert!(
            output.contains(cause) && output.contains("\"user data\""),
            "{output}"
        );
        assert!(!output.contains("secret"), "{output}");
    }
}
