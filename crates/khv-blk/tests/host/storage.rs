//! Storage that is full, failing, shrinking or has large sectors.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use khv_rig::{Options, sh};

use crate::driver::*;
use crate::site::{Kind, MIB, PROGRAM, Site, assert_mentions, daemon, failing, noise};

/// A loop device on a file in a tmpfs of its own. This needs root, or `sudo` without a password.
struct LoopDevice(PathBuf);

fn as_root(script: &str) -> String {
    let sudo = if rustix::process::geteuid().is_root() {
        ""
    } else {
        "sudo -n"
    };
    sh(&format!("{sudo} unshare --mount sh -ec '{script}'"))
}

impl LoopDevice {
    fn new(size: &str, room: &str, sector_size: u32) -> Self {
        let user = rustix::process::geteuid().as_raw();
        let path = as_root(&format!(
            "mount -t tmpfs -o size={room} tmpfs /tmp
             truncate -s {size} /tmp/loop.img
             device=$(losetup --find --show --sector-size {sector_size} /tmp/loop.img)
             chown {user} $device
             echo $device"
        ));
        Self(path.trim().into())
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        as_root(&format!(
            "chown 0 {0}; losetup --detach {0}",
            self.0.display()
        ));
    }
}

#[test]
fn a_full_file_system_gives_ioerr_until_there_is_room_again() {
    let raw = "truncate -s 8M disk.img";
    for (create, flags) in [
        (raw, "--engine mmap"),
        (raw, "--engine io_uring"),
        (raw, "--engine sync"),
        ("qemu-img create -q -f qcow2 disk.img 8M", "--format qcow2"),
    ] {
        let site = Site::bare(Kind::Mmap);
        let script = format!(
            "mount -t tmpfs -o size=2M tmpfs \"$1\"; cd \"$1\"; {create}; head -c 1M /dev/zero >filler
             exec \"$2\" --disk disk.img --socket-path \"$3\" {flags}"
        );
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-ec", &script, "sh"]);
        let daemon = site.spawn(
            command
                .arg(site.folder.path())
                .arg(PROGRAM)
                .arg(&site.socket),
        );
        let inside = format!("/proc/{}/cwd", daemon.id());
        let mut driver = Driver::start(&site.socket);

        let data = noise(1, 64 << 10);
        let full = (0..128)
            .find(|chunk| driver.write(chunk * 128, &data) != OK)
            .unwrap();
        assert!((8..=16).contains(&full), "{flags}: {full}");
        assert_eq!(driver.write(full * 128, &data), IOERR);
        assert_mentions(
            &daemon.output(),
            &["cannot write 65536 bytes", "No space left"],
        );
        driver.assert_holds(0, &data);
        driver.assert_holds(4096, &[0; 64 << 10]);
        assert_eq!(driver.flush(), OK);

        std::fs::remove_file(format!("{inside}/filler")).unwrap();
        assert_eq!(driver.write(full * 128, &data), OK);
        driver.assert_holds(full * 128, &data);
        if create != raw {
            sh(&format!("qemu-img check -U {inside}/disk.img"));
        }
    }
}

#[test]
fn what_is_cut_off_a_running_image_gives_ioerr() {
    let bytes = noise(1, MIB as usize);
    for kind in Kind::RAW {
        let site = Site::holding(kind, &bytes);
        let (_daemon, mut driver) = site.serve(&[]);
        driver.assert_holds(0, &bytes);
        site.run("truncate -s 512K disk.img");
        assert_eq!(driver.read(1536, 4096), Err(IOERR));
        assert_eq!(driver.read(1020, 4096), Err(IOERR));
        driver.assert_holds(0, &bytes[..512 << 10]);
    }
}

#[test]
fn a_write_that_faults_in_the_mapping_gives_ioerr_and_later_ones_reach_the_file() {
    let site = Site::holding(Kind::Mmap, &noise(1, MIB as usize));
    let (_daemon, mut driver) = site.serve(&[]);
    driver.read(0, MIB as usize).unwrap();
    site.run("truncate -s 512K disk.img");
    assert_eq!(driver.write(1536, &[7; 4096]), IOERR);
    assert_eq!(driver.write(0, &[7; 4096]), OK);
    assert_eq!(site.contents()[..4096], [7; 4096]);
}

#[test]
fn reading_a_sparse_image_in_memory_allocates_nothing() {
    let site = Site::empty(Kind::Mmap, 1 << 40);
    let (_daemon, mut driver) = site.serve(&[]);
    assert_eq!(driver.write(0, &[7; 1 << 20]), OK);
    driver.assert_holds(0, &[7; 1 << 20]);
    assert_eq!(driver.command(&range(DISCARD, 0, 2048, 0)), OK);
    for sector in [0, 1 << 20, 1 << 30] {
        driver.assert_holds(sector, &[0; 1 << 20]);
    }
    assert_eq!(site.image.metadata().unwrap().blocks(), 0);
}

#[test]
fn direct_io_on_4k_sectors_serves_512_byte_requests() {
    let device = LoopDevice::new("1M", "1M", 4096);
    for engine in ["io_uring", "sync"] {
        let site = Site::bare(Kind::Uring);
        let mut bytes = noise(1, MIB as usize);
        std::fs::write(&device.0, &bytes).unwrap();
        let mut daemon =
            site.spawn(daemon(&device.0, &site.socket).args(["--direct", "--engine", engine]));
        let mut driver = Driver::start(&site.socket);
        assert_eq!(
            [CAPACITY, BLOCK_SIZE, PHYSICAL_EXP].map(|field| driver.config(field)),
            [2048, 512, 3]
        );
        for (sector, sectors) in [(1, 1), (7, 2), (16, 8), (100, 700), (2047, 1)] {
            let data = noise(sector, sectors * 512);
            assert_eq!(driver.write(sector, &data), OK);
            driver.assert_holds(sector, &data);
            bytes[sector as usize * 512..][..data.len()].copy_from_slice(&data);
        }
        assert_eq!(driver.command(&range(WRITE_ZEROES, 901, 21, UNMAP)), OK);
        bytes[901 * 512..922 * 512].fill(0);
        assert_eq!(driver.command(&range(DISCARD, 902, 1, 0)), OK);
        assert_mentions(&site.set("size", "2M").unwrap_err(), &["block device"]);
        daemon.terminate();
        assert_same(&std::fs::read(&device.0).unwrap(), &bytes);
    }
}

#[test]
fn once_a_failing_disk_has_lost_writes_no_flush_on_any_queue_succeeds() {
    for engine in ["io_uring", "sync"] {
        let (site, device) = (Site::bare(Kind::Uring), LoopDevice::new("8M", "1M", 512));
        let _daemon =
            site.spawn(daemon(&device.0, &site.socket).args(["--queues", "2", "--engine", engine]));
        let mut driver = Driver::with(
            &site.socket,
            Options {
                queues: 2,
                ..options()
            },
        );
        assert_eq!(driver.flush(), OK);
        assert_eq!(driver.write(0, &[7; 2 << 20]), OK);
        // The kernel itself reports the loss only once.
        for queue in [0, 0, 1, 1] {
            driver.queue = queue;
            assert_eq!(driver.flush(), IOERR);
        }
        assert_eq!(site.stat("flush_failed"), true);
    }
}

fn with_failing_flush(site: &Site, flags: &[&str]) -> khv_rig::Process {
    site.spawn(failing(
        &mut site.command(flags),
        libc::SYS_fdatasync,
        libc::EIO,
    ))
}

#[test]
fn a_failed_flush_outlasts_the_daemon_until_it_is_forgotten() {
    for kind in [Kind::Sync, Kind::Qcow2] {
        let site = Site::empty(kind, MIB);
        let mut daemon = with_failing_flush(&site, &[]);
        assert_eq!(Driver::start(&site.socket).flush(), IOERR);
        daemon.kill();

        let forget = ["--forget-failed-flush"];
        for (flags, status) in [(&[][..], IOERR), (&forget, OK), (&[], OK)] {
            let (mut daemon, mut driver) = site.serve(flags);
            assert_eq!(driver.flush(), status);
            assert_eq!(daemon.output().contains(forget[0]), status == IOERR);
            daemon.terminate();
        }
    }
}

#[test]
fn a_flush_that_fails_later_is_not_forgotten_when_the_lock_is_taken_again() {
    let site = Site::empty(Kind::Sync, MIB);
    let mut daemon = with_failing_flush(&site, &["--migratable", "--forget-failed-flush"]);
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.flush(), IOERR);
    driver.frontend.reboot();
    driver.assert_holds(0, &[0; 512]);
    daemon.kill();

    let (_daemon, mut driver) = site.serve(&[]);
    assert_eq!(driver.flush(), IOERR);
}

/// Whether a write is flushed shows in whether it fails with the flush.
#[test]
fn writes_are_flushed_if_the_host_or_the_guest_turns_the_cache_off_or_cannot_flush() {
    let site = Site::empty(Kind::Sync, MIB);
    let mut daemon = with_failing_flush(&site, &[]);
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.config(WRITEBACK), 1);
    for (writeback, status) in [(1, OK), (0, IOERR), (1, OK)] {
        driver.frontend.set_config(WRITEBACK.0, &[writeback]);
        assert_eq!(driver.config(WRITEBACK), u64::from(writeback));
        assert_eq!(driver.write(0, &[7; 512]), status);
    }
    drop(driver);
    let no_flush = Options {
        device_features: options().device_features & !F_FLUSH,
        ..options()
    };
    assert_eq!(
        Driver::with(&site.socket, no_flush).write(0, &[7; 512]),
        IOERR
    );
    daemon.terminate();

    // By now the image itself says that its flushes fail, which io_uring has to honour too.
    let mut command = crate::site::daemon(&site.image, &site.socket);
    let _daemon = site.spawn(command.args(["--direct", "--write-cache", "off"]));
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.config(WRITEBACK), 0);
    assert_eq!(driver.write(0, &[7; 512]), IOERR);
}

#[test]
fn the_guests_choice_of_write_through_survives_a_crash() {
    let site = Site::empty(Kind::Uring, MIB);
    let (mut daemon, mut driver) = site.serve(&[]);
    driver.frontend.set_config(WRITEBACK.0, &[0]);
    assert_eq!(driver.write(0, &[7; 512]), OK);
    daemon.kill();
    let _daemon = site.start(&[]);
    driver.frontend.reconnect(&site.socket, khv_rig::Base::Used);
    driver.assert_holds(0, &[7; 512]);
    assert_eq!(site.stat("write_cache"), false);
}
