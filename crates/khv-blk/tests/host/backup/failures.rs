//! What goes wrong in a backup fails the backup, and never the guest.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use khv_client::backup::{Line, Request, SERVICE, WINDOW};
use khv_client::control::{self, Reply};
use khv_client::{Error, ErrorKind, Result};
use khv_daemon::Value;
use nix::fcntl::{F_ADD_SEALS, SealFlag, fcntl};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::vault::*;
use crate::driver::*;
use crate::gate::Gate;
use crate::site::{Kind, MIB, Site, assert_mentions, noise};

/// A disk whose daemon stops in each write that it makes, to the image or to the scratch file.
fn gated() -> (Running, Gate) {
    let model = noise(0, MIB as usize);
    let site = Site::holding(Kind::Sync, &model);
    let (daemon, gate) = Gate::start(&site, &mut site.command(&[]), libc::SYS_pwritev);
    let driver = Driver::start(&site.socket);
    let disk = Running {
        driver,
        daemon,
        site,
        model,
    };
    (disk, gate)
}

fn post_write(disk: &mut Running) -> Ticket {
    disk.model[4096..][..4096].fill(9);
    let ticket = disk.driver.post_write(8, &[9; 4096]);
    disk.driver.kick();
    ticket
}

/// A client that speaks the protocol itself.
struct Client(Line);

impl Client {
    fn with_window(site: &Site, len: usize, seals: SealFlag) -> Result<Self> {
        let window = File::from(memfd_create("window", MFdFlags::MFD_ALLOW_SEALING).unwrap());
        window.set_len(len as u64).unwrap();
        fcntl(&window, F_ADD_SEALS(seals)).unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let files: [OwnedFd; 3] = [
            theirs.into(),
            window.into(),
            tempfile::tempfile().unwrap().into(),
        ];
        control::open(&site.socket, SERVICE, &files.each_ref().map(AsFd::as_fd))?;
        Ok(Self(Line::new(ours)))
    }

    fn new(site: &Site) -> Self {
        Self::with_window(site, WINDOW, SealFlag::F_SEAL_SHRINK).unwrap()
    }

    fn receive(&mut self) -> Result<Value> {
        match self.0.receive()? {
            Reply::Done { ok } => Ok(ok),
            Reply::Refused(error) => Err(error),
        }
    }

    fn ask(&mut self, request: Request) -> Result<Value> {
        self.0.send(&request).unwrap();
        self.receive()
    }

    fn start(&mut self, name: &str) -> Result<Value> {
        self.ask(Request::Start {
            name: name.into(),
            since: None,
            in_order: true,
        })
    }
}

#[test]
fn full_scratch_storage_fails_the_backup_and_the_next_has_every_change() {
    let ((mut disk, gate), vault) = (gated(), Vault::new());
    let mut options = khv_backup::Options::default();
    options.scratch = Some(disk.site.folder.path().into());
    finish(vault.start(&disk.site));
    let backup = khv_backup::Backup::start(&[&disk.site.socket], vault.path(), &options).unwrap();
    let write = post_write(&mut disk);
    gate.fail(gate.next(), libc::ENOSPC);
    gate.allow(gate.next());
    disk.driver.expect([write], OK);

    let error = try_finish(backup).unwrap_err();
    assert_mentions(&error.to_string(), &["No space left", "--scratch"]);
    assert_eq!((vault.count(), disk.site.stat("errors")), (1, 0.into()));
    disk.assert_incremental(&vault, 1);
}

#[test]
fn while_the_scratch_storage_hangs_the_guest_reads_and_ending_the_backup_frees_its_write() {
    let ((mut disk, gate), vault) = (gated(), Vault::new());
    let backup = vault.start(&disk.site);
    let write = post_write(&mut disk);
    let _hanging = gate.next();
    disk.driver.assert_holds(0, &disk.model[..512]);
    drop(backup);
    gate.allow(gate.next());
    disk.driver.expect([write], OK);
    assert_eq!(vault.count(), 0);
}

#[test]
#[ignore = "a soak"]
fn soak_a_guest_waits_only_so_long_for_hanging_storage_or_a_stopped_client() {
    let ((mut disk, gate), vault) = (gated(), Vault::new());
    let backup = vault.start(&disk.site);
    let write = post_write(&mut disk);
    let _hanging = gate.next();
    gate.allow(gate.next());
    disk.driver.expect([write], OK);
    assert_mentions(
        &try_finish(backup).unwrap_err().to_string(),
        &["has waited 10 s"],
    );

    let mut client = Client::new(&disk.site);
    client.ask(Request::Hold).unwrap();
    disk.driver.assert_holds(0, &disk.model[..8192]);
    assert!(client.0.receive::<Value>().is_err());
}

#[test]
fn a_hold_waits_for_the_write_under_way_and_ends_when_its_client_leaves() {
    let (mut disk, gate) = gated();
    let write = post_write(&mut disk);
    let call = gate.next();
    let mut client = Client::new(&disk.site);
    client.0.send(&Request::Hold).unwrap();
    let has_answer = |client: &Client| khv_client::sys::ioctl_fionread(client.0.socket()) != Ok(0);
    // The read goes to a thread that steps in after some milliseconds.
    disk.driver.assert_holds(0, &disk.model[..512]);
    assert!(!has_answer(&client));
    gate.allow(call);
    client.receive().unwrap();
    disk.driver.expect([write], OK);

    let write = post_write(&mut disk);
    disk.daemon.wait_until_idle();
    assert!(!gate.has_call());
    drop(client);
    gate.allow(gate.next());
    disk.driver.expect([write], OK);
}

#[test]
fn no_disk_goes_on_before_all_are_held() {
    let ((mut slow, gate), mut quick) = (gated(), Running::new(Kind::Mmap, MIB));
    let (vault, sockets) = (
        Vault::new(),
        [&quick, &slow].map(|it| it.site.socket.clone()),
    );
    let before = quick.model.clone();
    let (first, call) = (post_write(&mut slow), gate.next());
    let backup = std::thread::scope(|scope| {
        let starting = scope.spawn(|| vault.try_start(&sockets).unwrap());
        // The folder is made just before the disks are held.
        let has_folder = || {
            vault
                .path()
                .read_dir()
                .unwrap()
                .flatten()
                .any(|it| it.path().is_dir())
        };
        khv_rig::wait_until("the backup's folder", has_folder);
        quick.daemon.wait_until_idle();
        let second = post_write(&mut quick);
        quick.daemon.wait_until_idle();
        assert_eq!(quick.site.stat("writes"), 0);
        gate.allow(call);
        slow.driver.expect([first], OK);
        quick.driver.expect([second], OK);
        starting.join().unwrap()
    });
    let report = try_finish(backup).unwrap();
    assert_same(&restore(&report.disks[0]), &before);
    assert_same(&restore(&report.disks[1]), &slow.model);
}

#[test]
fn a_backup_that_fails_or_is_cancelled_leaves_nothing_and_what_a_killed_one_left_is_cleared() {
    let (mut disk, vault) = (Running::new(Kind::Mmap, 2 * MIB), Vault::new());
    let left = vault.path().join(".20200101T000000.000Z.partial");
    fs::create_dir(&left).unwrap();
    fs::write(left.join("backup.json"), "").unwrap();
    let cancelled = vault.start(&disk.site).finish(|done, _| match done {
        0 => Ok(()),
        _ => Err(Error::invalid("enough")),
    });
    assert_eq!(
        (cancelled.unwrap_err().message(), vault.count()),
        ("enough".into(), 0)
    );

    let backup = vault.start(&disk.site);
    let second = vault.try_start(&[&disk.site.socket]).err().unwrap();
    assert_eq!((second.kind(), vault.count()), (ErrorKind::Busy, 1));
    let error = backup.finish(|done, total| {
        if done == total {
            disk.daemon.kill();
        }
        Ok(())
    });
    assert_mentions(&error.unwrap_err().to_string(), &["its daemon has ended"]);
    assert_eq!(vault.count(), 0);
}

#[test]
fn what_is_cut_off_an_image_is_not_backed_up_as_zeros() {
    let (disk, vault) = (Running::new(Kind::Sync, 2 * MIB), Vault::new());
    nix::unistd::truncate(&disk.site.image, MIB as i64).unwrap();
    let error = try_finish(vault.start(&disk.site)).unwrap_err();
    assert_mentions(&error.to_string(), &["truncated"]);
}

#[test]
fn a_client_that_breaks_the_protocol_is_refused_and_the_guest_goes_on() {
    let mut disk = Running::new(Kind::Mmap, 4 * MIB);
    for (len, seals) in [(WINDOW, SealFlag::empty()), (4096, SealFlag::F_SEAL_SHRINK)] {
        let error = Client::with_window(&disk.site, len, seals).err().unwrap();
        assert_mentions(&error.to_string(), &["the window"]);
    }
    assert!(control::open(&disk.site.socket, SERVICE, &[]).is_err());
    let unknown = control::open(&disk.site.socket, "other", &[]);
    assert_eq!(unknown.unwrap_err().kind(), ErrorKind::Unsupported);

    let mut client = Client::new(&disk.site);
    let read = |client: &mut Client, range| client.ask(Request::Read { range }).is_ok();
    assert!(!read(&mut client, 0..512) && client.start("unheld").is_err());
    for (name, is_good) in [("../x", false), ("x", true)] {
        client.ask(Request::Hold).unwrap();
        assert_eq!(client.start(name).is_ok(), is_good);
    }
    assert!(client.ask(Request::Hold).is_err() && read(&mut client, 512..1024));
    let backwards = Range {
        start: 2048,
        end: 1024,
    };
    for range in [
        0..512,
        1024..1025,
        backwards,
        MIB..3 * MIB,
        4 * MIB..u64::MAX - 511,
    ] {
        assert!(!read(&mut client, range.clone()), "{range:?}");
    }
    disk.write(2 * MIB, 4096);
}
