//! Running out of room at every point of an allocation.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};

use super::Qcow2;
use crate::Config;
use crate::image::{Access, FlushRecord, ImageFile};

/// Set for the process of its own that a limit on the size of files needs.
const FOLDER: &str = "KHV_TEST_QCOW2_FOLDER";
const SIZE: usize = 2200 << 10;
const CHUNK: usize = 20 << 10;

fn contents() -> Vec<u8> {
    let mut bytes = vec![0; SIZE];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

#[test]
fn a_write_that_finds_no_room_says_so_leaks_nothing_and_succeeds_when_there_is_some() {
    if let Some(folder) = std::env::var_os(FOLDER) {
        return fill_a_cluster_at_a_time(&Path::new(&folder).join("disk"));
    }
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    std::fs::write(folder.path().join("expected"), contents()).unwrap();
    // With these options the refcount table has to move after 2 MiB.
    let script = format!(
        "qemu-img create -f qcow2 -o cluster_size=512,refcount_bits=64 disk {SIZE}
         qemu-img bitmap --add -g 512 disk nightly
         trap '' XFSZ; \"$0\" --exact \"$1\"
         qemu-img check disk; qemu-img compare -f qcow2 -F raw disk expected"
    );
    let output = Command::new("sh")
        .args(["-ec", &script])
        .arg(std::env::current_exe().unwrap())
        .arg(std::thread::current().name().unwrap())
        .env(FOLDER, folder.path())
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn fill_a_cluster_at_a_time(path: &Path) {
    let access = Access {
        writable: true,
        direct: false,
    };
    let file = Arc::new(ImageFile::open(path, access).unwrap());
    let flushes = Arc::new(FlushRecord::new(file.clone()));
    let image = Qcow2::open(file.clone(), flushes, &Config::default()).unwrap();
    image.take_over().unwrap();

    let (mut room, mut refusals) = (file.len().unwrap(), 0);
    for (index, chunk) in contents().chunks_mut(CHUNK).enumerate() {
        let mut attempt = |room| -> io::Result<()> {
            setrlimit(Resource::RLIMIT_FSIZE, room, RLIM_INFINITY)?;
            image.write((&mut *chunk).into(), (index * CHUNK) as u64)
        };
        while let Err(error) = attempt(room) {
            assert_eq!(error.kind(), ErrorKind::FileTooLarge, "{error}");
            (room, refusals) = (room + 512, refusals + 1);
            assert!(room < SIZE as u64 * 12 / 10, "retries use up the room");
        }
    }
    assert!(refusals >= SIZE / 512);
    image.flush().unwrap();
}
