//! Storage that something else uses, or that is read-only.

use std::fs::{File, OpenOptions, Permissions};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use khv_rig::{Base, Process, sh, wait_until};
use nix::libc;
use nix::unistd::geteuid;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::driver::*;
use crate::site::{Kind, MIB, PROGRAM, Site, assert_mentions, assert_refused, daemon};

const NO_WAIT: [&str; 2] = ["--lock-timeout", "0"];

/// Runs a script that has no single quote. This needs root, or `sudo` without a password.
pub fn as_root(script: &str) -> String {
    match geteuid().is_root() {
        true => sh(script),
        false => sh(&format!("sudo -n sh -ec '{script}'")),
    }
}

/// Runs a script as root when it is dropped.
pub struct Undo(String);

impl Drop for Undo {
    fn drop(&mut self) {
        as_root(&self.0);
    }
}

/// Makes `file` a loop device that this user can open.
pub fn attach(file: &Path, flags: &str) -> (PathBuf, Undo) {
    let user = geteuid().as_raw();
    let device = as_root(&format!(
        "device=$(losetup --find --show {flags} {file:?}); chown {user} $device; echo $device"
    ));
    let device = device.trim();
    let undo = format!("chown 0 {device}; losetup --detach {device}");
    (device.into(), Undo(undo))
}

fn hold(device: &Path) -> std::io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(libc::O_EXCL).open(device)
}

/// Mounts a new file system on `device`, in a namespace that lasts as long as the result.
fn mount(site: &Site, device: &str) -> Undo {
    let folder = site.folder.path();
    let pid = as_root(&format!(
        "cd {folder:?}; mke2fs -q -t ext4 {device}; mkdir -p mnt; mkfifo mounted
         unshare --mount sh -c \"mount {device} mnt; echo >mounted; exec sleep 600\" >/dev/null 2>&1 &
         read line <mounted; rm mounted; echo $!"
    ));
    Undo(format!("kill {pid}"))
}

#[test]
fn a_mounted_device_and_the_file_behind_it_are_refused_for_writing_and_served_for_reading() {
    let site = Site::empty(Kind::Uring, 8 * MIB);
    let (device, _attached) = attach(&site.image, "");
    let _mounted = mount(&site, device.to_str().unwrap());
    for path in [&device, &site.image] {
        for flags in [&[][..], &["--migratable"]] {
            assert_refused(
                daemon(path, &site.socket).args(NO_WAIT).args(flags),
                &[path.to_str().unwrap(), "mounted", "--read-only"],
            );
        }
        let mut reader = site.spawn(daemon(path, &site.socket).arg("--read-only"));
        assert!(Driver::start(&site.socket).read(0, 512).is_ok());
        reader.terminate();
    }
}

#[test]
fn a_disk_with_a_mounted_partition_is_refused() {
    let site = Site::empty(Kind::Uring, 8 * MIB);
    let (device, _attached) = attach(&site.image, "--partscan");
    as_root(&format!("addpart {device:?} 1 2048 8192"));
    let _mounted = mount(&site, &format!("{}p1", device.display()));
    assert_refused(
        daemon(&device, &site.socket).args(NO_WAIT),
        &["one of its partitions is mounted"],
    );
}

/// Swap, md, device-mapper and `mount` all take a device as `hold` does.
#[test]
fn a_device_that_is_held_is_waited_for_and_then_kept_from_other_holders() {
    let site = Site::empty(Kind::Uring, MIB);
    let (device, _attached) = attach(&site.image, "");
    let holder = hold(&device).unwrap();
    let mut patient =
        Process::spawn(daemon(&device, &site.socket).args(["--lock-timeout", "1min"]));
    assert_refused(daemon(&device, &site.socket).args(NO_WAIT), &["swap", "md"]);
    drop(holder);
    patient.wait_for_socket(&site.socket);
    assert_eq!(hold(&device).unwrap_err().kind(), ErrorKind::ResourceBusy);
}

#[test]
fn a_guest_on_a_block_device_migrates_to_another_daemon_of_the_same_host() {
    let site = Site::empty(Kind::Uring, MIB);
    let (device, _attached) = attach(&site.image, "");
    let _source = site.spawn(&mut daemon(&device, &site.socket));
    let socket = site.socket.with_extension("target");
    assert_refused(
        daemon(&device, &socket).args(NO_WAIT),
        &["open for writing"],
    );
    let mut target = Process::spawn(daemon(&device, &socket).args(NO_WAIT).arg("--migratable"));
    target.wait_for_socket(&socket);

    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.write(1, &[1; 512]), OK);
    driver.frontend.start_dirty_log();
    let base = driver.frontend.stop_ring(0);
    driver.frontend.reconnect(&socket, Base::At(base));
    driver.assert_holds(1, &[1; 512]);
    assert_eq!(driver.write(2, &[2; 512]), OK);
}

#[track_caller]
fn assert_served_read_only(site: &Site, command: &mut Command) {
    let mut daemon = site.spawn(command);
    let mut driver = Driver::start(&site.socket);
    assert_eq!(driver.frontend.offered & F_RO, F_RO);
    driver.assert_holds(0, &[7; 512]);
    assert_eq!(driver.write(0, &[1; 512]), IOERR);
    assert_mentions(&daemon.output(), &["gets a read-only disk"]);
    assert!(daemon.terminate().success());
}

/// A daemon for the site's image, started by `script` in the namespaces that `unshare` makes.
fn confined(site: &Site, unshare: &[&str], script: &str) -> Command {
    let mut command = Command::new("unshare");
    command
        .args(unshare)
        .args([
            "sh",
            "-ec",
            &format!("{script}\nexec \"$@\""),
            "sh",
            PROGRAM,
        ])
        .args(site.command(&[]).get_args())
        .current_dir(&site.folder);
    command
}

#[test]
fn a_read_only_device_is_shown_as_read_only() {
    let site = Site::holding(Kind::Uring, &[7; 4096]);
    let (device, _attached) = attach(&site.image, "--read-only");
    assert_served_read_only(&site, &mut daemon(&device, &site.socket));
}

#[test]
fn an_image_on_a_read_only_file_system_is_shown_as_read_only() {
    for kind in [Kind::Uring, Kind::Qcow2] {
        let site = Site::holding(kind, &[7; 4096]);
        let script = "mount --bind -o ro disk.img disk.img";
        let namespaces = ["--map-root-user", "--mount"];
        assert_served_read_only(&site, &mut confined(&site, &namespaces, script));
    }
}

#[test]
fn an_image_that_nobody_may_write_is_shown_as_read_only_and_one_that_others_may_is_refused() {
    let site = Site::holding(Kind::Uring, &[7; 4096]);
    // In a user namespace of its own, even root is held to a file's mode.
    let mut command = confined(&site, &["--user"], "");
    std::fs::set_permissions(&site.image, Permissions::from_mode(0o444)).unwrap();
    assert_served_read_only(&site, &mut command);
    std::fs::set_permissions(&site.image, Permissions::from_mode(0o464)).unwrap();
    assert_refused(
        &mut command,
        &["Permission denied", "give this user access"],
    );
}

#[test]
fn an_image_is_served_once_the_holder_of_its_lease_lets_go() {
    for (lease, flags) in [(libc::F_RDLCK, &[][..]), (libc::F_WRLCK, &["--read-only"])] {
        let site = Site::holding(Kind::Uring, &[7; 512]);
        let holder = File::open(&site.image).unwrap();
        // SAFETY: these commands take an integer. The default signal, SIGIO, would end the tests.
        let control =
            |command, value: i32| unsafe { libc::fcntl(holder.as_raw_fd(), command, value) };
        const F_SETSIG: i32 = 10;
        assert_eq!(control(F_SETSIG, libc::SIGURG), 0);
        // Another test's fork may have the file open for a moment.
        wait_until("the lease", || control(libc::F_SETLEASE, lease) == 0);

        let mut daemon = Process::spawn(&mut site.command(flags));
        daemon.wait_for_output("give up its lease");
        assert_eq!(control(libc::F_SETLEASE, libc::F_UNLCK), 0);
        daemon.wait_for_socket(&site.socket);
        Driver::start(&site.socket).assert_holds(0, &[7; 512]);
    }
}

/// Makes the kernel answer the command's locks as NFS does when it has no lock service.
fn without_locks(mut command: Command) -> Command {
    let rule = |lock| {
        let is = SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, lock as u64);
        SeccompRule::new(vec![is.unwrap()]).unwrap()
    };
    let rules = [libc::F_OFD_SETLK, libc::F_OFD_GETLK].map(rule);
    let filter = SeccompFilter::new(
        [(libc::SYS_fcntl, rules.into())].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::ENOLCK as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    // SAFETY: this makes two system calls, and allocates only if they fail.
    unsafe {
        command.pre_exec(move || seccompiler::apply_filter(&program).map_err(std::io::Error::other))
    };
    command
}

#[test]
fn storage_without_locks_is_read_at_once_and_written_with_the_flag_that_the_refusal_names() {
    for kind in [Kind::Uring, Kind::Qcow2] {
        let site = Site::holding(kind, &[7; 4096]);
        for flags in [&[][..], &["--migratable"]] {
            let mut command = without_locks(site.command(flags));
            assert_refused(&mut command, &["has no locks", "--allow-unlocked"]);
            let mut daemon = site.spawn(command.arg("--allow-unlocked"));
            assert_eq!(Driver::start(&site.socket).write(1, &[1; 512]), OK);
            daemon.terminate();
        }
        let _reader = site.spawn(&mut without_locks(site.command(&["--read-only"])));
        Driver::start(&site.socket).assert_holds(1, &[1; 512]);
    }
}

#[test]
fn a_lock_that_works_is_respected_even_where_none_is_needed() {
    let site = Site::empty(Kind::Sync, MIB);
    let _writer = site.start(&["--allow-unlocked"]);
    let mut other = site.command_at(&site.socket.with_extension("2"), &NO_WAIT);
    assert_refused(other.arg("--allow-unlocked"), &["open for writing"]);
}
