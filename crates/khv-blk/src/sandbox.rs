//! What the `khv-blk` program may still do once its disk is open.

use khv_blk::{Disk, Engine};
use khv_daemon::Sandbox;
use nix::libc;

pub(crate) fn sandbox(disk: &Disk) -> Sandbox {
    const IORING_REGISTER_FILES_UPDATE: u32 = 6;
    const BLKDISCARD: u32 = 0x1277;
    let sandbox = Sandbox::new()
        .syscalls(&[
            libc::SYS_preadv,
            libc::SYS_preadv2,
            libc::SYS_pwritev,
            libc::SYS_fdatasync,
            libc::SYS_fsync,
            libc::SYS_fallocate,
            libc::SYS_fadvise64,
            libc::SYS_fgetxattr,
            libc::SYS_fsetxattr,
            libc::SYS_fremovexattr,
            libc::SYS_mincore,
            libc::SYS_munlock,
        ])
        .ioctls(&[BLKDISCARD])
        .fcntls(&[libc::F_SETLK, libc::F_OFD_SETLK, libc::F_OFD_GETLK]);
    match disk.engine() {
        Engine::IoUring => sandbox.io_uring(&[IORING_REGISTER_FILES_UPDATE]),
        _ => sandbox,
    }
}
