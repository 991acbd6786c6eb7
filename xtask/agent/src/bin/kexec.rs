//! `kexec IMAGE`: replaces the emulated root's kernel at once. Debian has no kexec-tools for riscv64.
//!
//! The new kernel gets the device tree of this one, and so its command line and its RAM disk. That
//! is still where the tree says if this kernel was booted with `retain_initrd`.

use std::{env, fs, io};

use nix::errno::Errno;
use nix::libc::{SYS_kexec_load, syscall};
use nix::sys::reboot::{RebootMode, reboot};

/// Where the firmware starts a kernel, and a place just below the RAM disk.
const KERNEL: usize = 0x8020_0000;
const TREE: usize = 0x83e0_0000;

/// `struct kexec_segment`, in kexec_load(2).
#[repr(C)]
struct Segment {
    bytes: *const u8,
    length: usize,
    address: usize,
    room: usize,
}

fn main() -> io::Result<()> {
    let image = env::args_os().nth(1);
    let image = fs::read(image.ok_or_else(|| io::Error::other("usage: kexec IMAGE"))?)?;
    let tree = fs::read("/sys/firmware/fdt")?;
    let segments = [(&image, KERNEL), (&tree, TREE)].map(|(bytes, address)| Segment {
        bytes: bytes.as_ptr(),
        length: bytes.len(),
        address,
        room: bytes.len().next_multiple_of(4096),
    });
    let (count, flags) = (segments.len(), 0usize);
    // SAFETY: the kernel only reads the segments, which describe live vectors.
    Errno::result(unsafe { syscall(SYS_kexec_load, KERNEL, count, &segments, flags) })?;
    nix::unistd::sync();
    match reboot(RebootMode::RB_KEXEC)? {}
}
