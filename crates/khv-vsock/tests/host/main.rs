//! The daemon on the host, driven over vhost-user.

mod common;
mod crowd;
mod departed;
mod handshake;
mod packets;
mod peers;
mod program;
mod qemu;
mod restart;
mod seqpacket;
mod stream;
mod systemd;
