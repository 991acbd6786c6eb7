//! Linux's own frontend takes the daemons with their defaults, also when its driver is reloaded.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::{fs, thread};

use khv_rig::{DEADLINE, sh, wait_until};
use khv_uml_tests::isolated;

const NET: u32 = 1;
const BLOCK: u32 = 2;
const LEN: usize = 8 << 20;

/// Bytes in which every word differs.
fn data() -> Vec<u8> {
    let words = 0..LEN as u32 / 4;
    words.flat_map(u32::to_le_bytes).collect()
}

#[test]
fn user_mode_linux_reads_and_writes_a_disk_of_khv_blk() {
    isolated(|site| {
        let image = tempfile::NamedTempFile::new().unwrap();
        fs::write(&image, [data(), vec![0; 2 * LEN]].concat()).unwrap();
        let daemon = site.daemon("khv-blk", &["--disk", image.path().to_str().unwrap()]);
        let linux = site.boot(
            &daemon,
            BLOCK,
            "for from in 0 8; do
                 insmod /modules/virtio_blk.ko
                 test $(cat /sys/block/vda/size) = 49152
                 dd if=/dev/vda of=/dev/vda bs=1M count=8 skip=$from seek=$((from + 8)) conv=fsync
                 rmmod virtio_blk
             done",
        );
        linux.finish();
        assert!(fs::read(&image).unwrap() == data().repeat(3));
        assert_eq!(daemon.output(), "");
    });
}

#[test]
fn user_mode_linux_echoes_over_khv_net_and_hears_of_its_address_mtu_and_link() {
    isolated(|site| {
        let flags = ["--tap", "tap0", "--mac", "02:00:00:00:00:02"];
        sh(
            "ip tuntap add tap0 mode tap multi_queue user 0; ip link set tap0 mtu 4000
            ip address add 192.0.2.1/24 dev tap0",
        );
        let daemon = site.daemon("khv-net", &flags);
        wait_until("the tap to be up", || {
            sh("ip link show tap0").contains(",UP")
        });
        let server = TcpListener::bind("192.0.2.1:7").unwrap();
        server.set_nonblocking(true).unwrap();
        let mut linux = site.boot(
            &daemon,
            NET,
            "for round in 1 2; do
                 [ $round = 1 ] || rmmod virtio_net
                 insmod /modules/virtio_net.ko
                 test $(cat /sys/class/net/eth0/address) = 02:00:00:00:00:02
                 test $(cat /sys/class/net/eth0/mtu) = 4000
                 ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up
                 nc 192.0.2.1 7 -e cat
             done
             echo echoed
             until [ $(cat /sys/class/net/eth0/carrier) = 0 ]; do sleep 0.1; done",
        );

        let (sent, mut back) = (data(), vec![0; LEN]);
        for _ in 0..2 {
            let accept = |_: &_| server.accept().ok();
            let (stream, _) = linux.process.wait_for("a connection", accept);
            stream.set_read_timeout(Some(DEADLINE)).unwrap();
            stream.set_write_timeout(Some(DEADLINE)).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| (&stream).write_all(&sent).unwrap());
                (&stream).read_exact(&mut back).unwrap();
            });
            assert!(back == sent, "the echo differs");
        }
        linux.process.wait_for_output("echoed");
        sh("ip link set tap0 down");
        linux.finish();
    });
}
