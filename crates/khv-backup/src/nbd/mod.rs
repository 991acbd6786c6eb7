//! A read-only NBD server, after `doc/proto.md` of the NBD project.
//!
//! It has the fixed newstyle `handshake`, and in `transmission` structured replies and block status.
//! Its contexts are `base:allocation`, and `qemu:dirty-bitmap:NAME` as QEMU's `docs/interop/nbd`
//! defines it. Nothing that a client sends is trusted.

mod contexts;
mod disk;
mod handshake;
#[cfg(test)]
mod tests;
mod transmission;
mod wire;

use std::io::{self, Read, Write};

pub use disk::Disk;

/// Serves one client until it leaves. An error says that it has broken the protocol or has gone.
pub fn serve(mut input: impl Read, mut output: impl Write, disks: &[impl Disk]) -> io::Result<()> {
    match handshake::negotiate(&mut input, &mut output, disks)? {
        Some(terms) => transmission::run(&mut input, &mut output, &terms),
        None => Ok(()),
    }
}
