//! The host's ends of a tap, reached without khv-net's code.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};

use khv_rig::DEADLINE;
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};

use super::{HEADER, attribute};

/// Creates `tap0`, with the 12-byte virtio header. It lasts as long as the file.
pub fn open_tap() -> File {
    let file = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")
        .unwrap();
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..4].copy_from_slice(b"tap0");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: each ioctl gets an argument of the size that it expects.
    unsafe {
        assert_eq!(
            libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()),
            0
        );
        assert_eq!(
            libc::ioctl(file.as_raw_fd(), libc::TUNSETVNETHDRSZ, &(HEADER as i32)),
            0
        );
    }
    file
}

/// A packet socket: it sends frames out of an interface, and sees those that come in.
pub struct Sniffer(File);

impl Sniffer {
    pub fn on(interface: &str) -> Self {
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: attribute(interface, "ifindex").parse().unwrap(),
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the new descriptor is nobody else's, and the address is as long as is said.
        let socket = unsafe {
            let fd = libc::socket(libc::AF_PACKET, libc::SOCK_RAW | libc::SOCK_CLOEXEC, 0);
            assert_eq!(
                libc::bind(
                    fd,
                    (&raw const address).cast(),
                    size_of_val(&address) as u32
                ),
                0
            );
            File::from_raw_fd(fd)
        };
        let deadline = TimeVal::milliseconds(DEADLINE.as_millis() as i64);
        setsockopt(&socket, sockopt::ReceiveTimeout, &deadline).unwrap();
        Self(socket)
    }

    pub fn send(&self, frame: &[u8]) {
        (&self.0).write_all(frame).unwrap();
    }

    pub fn receive(&self) -> Vec<u8> {
        let mut frame = vec![0; 1 << 17];
        let len = (&self.0).read(&mut frame).expect("a frame");
        frame.truncate(len);
        frame
    }
}
