//! Linux's own driver, in QEMU.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use khv_daemon::json;
use khv_rig::{Qemu, in_network_namespace, wait_for};

use crate::common::*;

/// Calls the guest's port until something listens there.
fn call(host: &Host, kind: u16, port: u32) -> UnixStream {
    wait_for("the guest to listen", || {
        let (client, mut line) = (host.dial(kind, &format!("CONNECT {port}\n")), String::new());
        BufReader::new(&client).read_line(&mut line).unwrap();
        line.starts_with("OK ").then_some(client)
    })
}

fn assert_echoes(host: &Host, len: usize) {
    let (client, bytes) = (call(host, STREAM, 7), pattern(len));
    thread::scope(|scope| {
        scope.spawn(|| {
            (&client).write_all(&bytes).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
        });
        assert!(read_to_end(&client) == bytes);
    });
}

#[test]
fn linux_in_qemu_calls_is_called_pauses_reboots_and_outlives_the_daemon() {
    in_network_namespace(|| {
        let mut host = Host::start(&[]);
        // QEMU's vsock frontend does not reconnect, nor take a chardev that does.
        let socket = host.path("vhost");
        let chardev = format!("socket,id=first,path={}", socket.display());
        let mut guest = Qemu::new()
            .args(["-chardev", &chardev])
            .device("pcie-root-port,id=bay,chassis=1")
            .device("vhost-user-vsock-pci,id=vsock,chardev=first,bus=bay")
            .program("socat")
            .boot();
        let echo = "socat -t 60 VSOCK-LISTEN:7,fork EXEC:cat >/dev/null 2>&1 &";
        guest.run(echo);
        assert_echoes(&host, 8 << 20);

        // The guest sends, shuts down sending, and waits for the reply.
        let listener = host.listen(STREAM, 80, 1);
        guest.start("head -c 3000000 /dev/zero | socat -t 60 -b 65536 - VSOCK-CONNECT:2:80");
        let mut server = accept(&listener);
        write!(server, "{} bytes", read_to_end(&server).len()).unwrap();
        drop(server);
        assert_eq!(guest.finish(), (0, "3000000 bytes".into()));
        let (status, complaint) = guest.try_run("socat - VSOCK-CONNECT:2:81");
        assert!(
            status != 0 && complaint.contains("reset by peer"),
            "{complaint}"
        );

        // socat has no name for SEQPACKET over vsock: family 40, type 5, port 90, CID 2.
        let listener = host.listen(SEQPACKET, 90, 1);
        guest
            .start("socat -b 200000 PIPE SOCKET-CONNECT:40:0:x00005a0000000200000000000000,type=5");
        let mut server = accept(&listener);
        for message in [1, 5000, 60_000].map(pattern) {
            server.write_all(&message).unwrap();
            let mut reply = vec![0; 1 << 20];
            let len = server.read(&mut reply).unwrap();
            assert!(reply[..len] == message, "{len} bytes");
        }
        drop(server);
        assert_eq!(guest.finish().0, 0);

        let mut client = call(&host, STREAM, 7);
        guest.qmp("stop", json!({}));
        client.write_all(b"paused").unwrap();
        guest.qmp("cont", json!({}));
        assert_eq!(read_exactly(&client, 6), b"paused");

        guest.reset();
        assert_eq!(read_to_end(&client), b"");
        guest.run(echo);
        assert_echoes(&host, 100_000);

        // So after a crash the device is plugged in anew. The guest's listeners go on.
        host.kill_and_restart();
        guest.qmp("device_del", json!({ "id": "vsock" }));
        wait_for("the guest to let go of the device", || {
            let devices = guest.qmp("qom-list", json!({ "path": "/machine/peripheral" }));
            (!devices.to_string().contains("vsock")).then_some(())
        });
        let address = json!({ "type": "unix", "data": { "path": socket } });
        let backend = json!({ "type": "socket", "data": { "addr": address, "server": false } });
        guest.qmp("chardev-add", json!({ "id": "second", "backend": backend }));
        let device = json!({ "driver": "vhost-user-vsock-pci", "chardev": "second", "bus": "bay" });
        guest.qmp("device_add", device);
        assert_echoes(&host, 100_000);
    });
}
