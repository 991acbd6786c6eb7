//! Many connections at once, and their limits.

use std::io::Write;

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::common::*;

fn allow_many_descriptors() {
    let (_, maximum) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, maximum, maximum).unwrap();
}

#[test]
fn a_thousand_stalled_connections_take_little_memory_and_lose_nothing() {
    allow_many_descriptors();
    let (host, mut guest) = start(&[]);
    guest.window = 16 << 10;
    let bytes = pattern(64 << 10);
    let connections: Vec<_> = (0..1024)
        .map(|number| {
            let connect = [Host::call, Host::be_called][number % 2];
            let (mut socket, id) = connect(&host, &mut guest, STREAM);
            // More than the guest has room for, and nobody reads on either side.
            socket.write_all(&bytes[number..][..20_000]).unwrap();
            guest.write(id, &bytes[number..][..16_000]);
            (socket, id)
        })
        .collect();
    guest.until(|guest| {
        connections
            .iter()
            .all(|&(_, id)| guest[id].credit_requests == 1)
    });
    assert_works(&host, &mut guest);
    host.daemon.wait_until_idle();
    assert_eq!(host.stat("connections"), 1024);
    let memory = host.daemon.memory().own;
    assert!(memory < 4 << 20, "{memory} bytes");

    for (number, (socket, id)) in connections.into_iter().enumerate() {
        assert!(read_exactly(&socket, 16_000) == bytes[number..][..16_000]);
        assert!(guest.read(id, 20_000) == bytes[number..][..20_000]);
    }
    host.wait_for_stat("connections", 0);
}

#[test]
fn a_connection_beyond_the_limit_is_refused_until_one_ends() {
    let (host, mut guest) = start(&["--max-connections", "2"]);
    let (first, _) = host.call(&mut guest, STREAM);
    let _second = host.call(&mut guest, STREAM);
    let _listener = host.listen(STREAM, 80, 5);
    assert_eq!(guest.connect(STREAM, HOST, 80), None);
    assert_eq!(read_to_end(&host.dial(STREAM, "CONNECT 1\n")), b"");
    assert_eq!(host.daemon.output().matches("--max-connections").count(), 1);

    drop(first);
    host.wait_for_stat("connections", 1);
    assert_works(&host, &mut guest);
}

#[test]
fn silent_clients_keep_nobody_out() {
    allow_many_descriptors();
    // First the lobby is what runs out, and then descriptors are.
    for descriptors in [1000, 100] {
        let (host, mut guest) = start(&["--max-connections", "1"]);
        let (current, maximum) = (Some(descriptors), Some(descriptors));
        let pid = Pid::from_raw(host.daemon.id() as i32);
        prlimit(pid, Resource::Nofile, Rlimit { current, maximum }).unwrap();
        let silent: Vec<_> = (0..300).map(|_| host.dial(STREAM, "CONN")).collect();
        assert_works(&host, &mut guest);
        assert_eq!(read_to_end(&silent[0]), b"");
        host.daemon.wait_until_idle();
    }
}

#[test]
fn a_host_that_floods_does_not_hold_up_another() {
    let (host, mut guest) = start(&[]);
    guest.window = u32::MAX;
    let (flood, flood_id) = host.call(&mut guest, STREAM);
    std::thread::scope(|scope| {
        scope.spawn(|| while (&flood).write_all(&[0; 64 << 10]).is_ok() {});
        guest.until(|guest| guest[flood_id].unread.len() > 1 << 20);
        assert_works(&host, &mut guest);
        guest.control(flood_id, RST, 0);
    });
}
