//! The vhost-user protocol, as real frontends and broken ones speak it.

mod common;

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;

use common::{Echo, Server, add_slow, assert_echoes, assert_works, raw, request, start, with};
use khv_rig::vhost::vhost_user::VhostUserFrontend;
use khv_rig::vhost::vhost_user::message::VhostUserInflight;
use khv_rig::vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use khv_rig::{Base, Buffer, DEADLINE, Frontend, Memory, Options, Protocol, feature};
use khv_transport::Ended;

fn region(memory: &Memory, address: u64) -> VhostUserMemoryRegionInfo {
    VhostUserMemoryRegionInfo {
        guest_phys_addr: address,
        memory_size: memory.size(),
        userspace_addr: memory.pointer(Memory::BASE, 0) as u64,
        mmap_offset: 0,
        mmap_handle: memory.file().as_raw_fd(),
    }
}

#[test]
fn the_promised_protocol_features_are_offered_and_each_queue_is_served() {
    let options = Options {
        queues: 2,
        protocol: Protocol::all(),
        ..Options::default()
    };
    let (_device, _server, mut frontend) = start(options);
    assert_eq!(
        frontend.protocol,
        with(Protocol::INFLIGHT_SHMFD | Protocol::CONFIGURE_MEM_SLOTS | Protocol::CONFIG).protocol
    );
    assert_eq!(frontend.vhost.get_queue_num().unwrap(), 2);
    assert_works(&mut frontend);
}

#[test]
fn rings_of_2_and_32768_entries_are_served() {
    for queue_size in [2, 32768] {
        let (_device, _server, mut frontend) = start(Options {
            queue_size,
            ..with(Protocol::INFLIGHT_SHMFD)
        });
        assert_works(&mut frontend);
    }
}

#[test]
fn a_reset_with_io_in_flight_leaves_no_late_completion_twice() {
    let (device, _server, mut frontend) = start(with(Protocol::INFLIGHT_SHMFD));
    for round in 1..=2 {
        add_slow(&device, &mut frontend, 3);
        frontend.vhost.reset_device().unwrap();
        assert_eq!(
            (
                device.shared.held.load(SeqCst),
                device.shared.resets.load(SeqCst)
            ),
            (0, round)
        );
        frontend.rings[0].reset(0);
        frontend.set_features(frontend.features);
        frontend.start_rings(Base::At(0));
        assert_works(&mut frontend);
        assert_eq!(frontend.rings[0].used_index(), 1);
    }
    assert!(device.handlers().iter().all(|&(_, resumed)| !resumed));
}

#[test]
fn a_ring_that_restarts_zeroed_gets_a_new_handler_and_one_that_resumes_keeps_its_own() {
    let (device, _server, mut frontend) = start(Options::default());
    assert_works(&mut frontend);
    add_slow(&device, &mut frontend, 2);
    assert_eq!(frontend.stop_ring(0), 3);
    (0..2).for_each(|_| _ = frontend.rings[0].wait());

    frontend.start_ring(0, Base::At(3));
    assert_works(&mut frontend);
    assert_eq!(device.handlers().len(), 1);

    frontend.reboot();
    assert_works(&mut frontend);
    assert_eq!(
        (frontend.rings[0].used_index(), device.handlers().len()),
        (1, 2)
    );
}

#[test]
fn rings_keep_running_when_features_are_set_again() {
    let (device, _server, mut frontend) = start(Options::default());
    frontend.set_features(frontend.features);
    assert_works(&mut frontend);
    assert_eq!(device.handlers().len(), 1);

    frontend.set_features(frontend.features | 1);
    assert_works(&mut frontend);
    assert_eq!(device.handlers()[1], (common::FEATURES | 1, true));
}

#[test]
fn rings_run_without_protocol_features_and_without_a_base() {
    let server = Server::start(Echo::new());
    let options = Options {
        features: feature::VERSION_1,
        ..Options::default()
    };
    let mut frontend = Frontend::connect(&server.path, options);
    frontend.rings[0].reset(65535);
    frontend.start_rings(Base::Omitted);
    (0..2).for_each(|_| assert_works(&mut frontend));
}

#[test]
fn a_ring_may_be_enabled_before_the_features_are_set() {
    let server = Server::start(Echo::new());
    let mut socket = UnixStream::connect(&server.path).unwrap();
    socket
        .write_all(&raw(18, 1, [0, 1].map(u32::to_ne_bytes).as_flattened()))
        .unwrap();
    let mut frontend = Frontend::over(socket, Options::default());
    // Keeps the frontend from enabling the ring again.
    frontend.features &= !feature::PROTOCOL_FEATURES;
    frontend.start_rings(Base::Used);
    assert_works(&mut frontend);
}

#[test]
fn a_disabled_ring_waits_while_the_other_runs() {
    let (_device, _server, mut frontend) = start(Options {
        queues: 2,
        ..Options::default()
    });
    frontend.enable_ring(1, false);
    frontend.rings[1].add(&request(&frontend.memory, b"x"));
    frontend.rings[1].kick();
    assert_echoes(&frontend.memory, &mut frontend.rings[0]);
    assert_eq!(frontend.rings[1].used_index(), 0);
    frontend.enable_ring(1, true);
    frontend.rings[1].wait();
}

#[test]
fn requests_that_a_backend_left_behind_complete_once_when_the_base_is_the_available_index() {
    let (device, _server, mut frontend) = start(with(Protocol::INFLIGHT_SHMFD));
    device.shared.forgetful.store(true, SeqCst);
    frontend.set_config(2, &[9, 9]);
    add_slow(&device, &mut frontend, 3);
    assert_works(&mut frontend);
    frontend.disconnect();
    device.wait_until_held(0);
    frontend.rings[0].add(&request(&frontend.memory, b"new"));
    frontend.rings[0].kick();

    let successor = Echo::new();
    successor.shared.hurry.store(true, SeqCst);
    let server = Server::start(successor.clone());
    frontend.reconnect(&server.path, Base::Available);
    // The ring panics at a request that is completed twice.
    let lengths = [(); 4].map(|()| frontend.rings[0].wait().len);
    assert_eq!((lengths, frontend.stop_ring(0)), ([1, 1, 1, 3], 5));
    assert_eq!(successor.handlers(), [(common::FEATURES, true)]);
    assert_eq!(frontend.config(0, 5), [1, 2, 9, 9, 5]);
}

#[test]
fn the_configuration_reads_as_zeros_past_its_end_and_its_changes_are_announced() {
    let (device, _server, mut frontend) = start(Options::default());
    assert_eq!(frontend.config(6, 4), [7, 8, 0, 0]);
    assert_eq!(frontend.config(100, 2), [0, 0]);
    device.config.lock().unwrap()[0] = 99;
    device.changed.raise();
    assert!(frontend.wait_config_change(DEADLINE));
    assert_eq!(frontend.config(0, 1), [99]);
}

#[test]
fn the_dirty_log_has_written_buffers_and_the_used_ring_and_nothing_else() {
    let (_device, _server, mut frontend) = start(with(Protocol::CONFIGURE_MEM_SLOTS));
    frontend.start_dirty_log();
    // A region that is added during a migration is logged too.
    let (extra, address) = (Memory::new(1 << 20), Memory::BASE - (1 << 20));
    frontend
        .vhost
        .add_mem_region(&region(&extra, address))
        .unwrap();
    let [sent, _] = request(&frontend.memory, &[1; 4096]);
    frontend.rings[0].request(&[sent, Buffer::writable(address + 4096 + 100, 4096)]);

    let pages = [0, 1, 2, 3].map(|page| frontend.is_dirty(address + 4096 * page));
    assert_eq!(pages, [false, true, true, false]);
    assert!(frontend.is_dirty(frontend.rings[0].layout().used));
    assert!(!frontend.is_dirty(sent.address + 4095));

    frontend.set_features(frontend.features & !feature::LOG_ALL);
    frontend.rings[0].request(&[sent, Buffer::writable(address, 4096)]);
    assert!(!frontend.is_dirty(address));
}

#[test]
fn a_ring_waits_while_its_region_is_removed_and_added_again() {
    let (device, _server, mut frontend) = start(with(Protocol::CONFIGURE_MEM_SLOTS));
    add_slow(&device, &mut frontend, 1);
    let main = region(&frontend.memory, Memory::BASE);
    frontend.vhost.remove_mem_region(&main).unwrap();
    assert!(frontend.rings[0].pop().is_some());
    frontend.vhost.add_mem_region(&main).unwrap();
    assert_works(&mut frontend);
}

#[test]
fn a_stop_drains_even_while_half_a_message_is_outstanding() {
    let (device, socket) = (Echo::new(), |server: &Server| {
        UnixStream::connect(&server.path)
    });
    let server = Server::start(device.clone());
    let mut socket = socket(&server).unwrap();
    let mut frontend = Frontend::over(socket.try_clone().unwrap(), Options::default());
    frontend.start_rings(Base::Used);
    add_slow(&device, &mut frontend, 1);
    socket.write_all(&raw(2, 1, &[0; 8])[..15]).unwrap();
    server.stop.raise();
    assert_eq!(server.ending(), Ok(Ended::Stopped));
    assert!(frontend.rings[0].pop().is_some());
}

#[test]
fn a_message_may_arrive_a_byte_at_a_time() {
    let server = Server::start(Echo::new());
    let mut socket = UnixStream::connect(&server.path).unwrap();
    for byte in [
        raw(2, 1, &feature::VERSION_1.to_ne_bytes()),
        raw(17, 1, &[]),
    ]
    .concat()
    {
        socket.write_all(&[byte]).unwrap();
    }
    let mut reply = [0; 20];
    socket.read_exact(&mut reply).unwrap();
    assert_eq!(reply[..], raw(17, 5, &2u64.to_ne_bytes()));
    drop(socket);
    assert_eq!(server.ending(), Ok(Ended::Disconnected));
}

#[test]
fn a_bad_message_ends_its_connection_with_an_error_and_the_next_frontend_is_served() {
    let server = Server::start(Echo::new());
    let pair = |a: u32, b: u32| [a, b].map(u32::to_ne_bytes).concat();
    for (message, reason) in [
        (
            b"GET / HTTP/1.1\r\n\r\n".to_vec(),
            "is the other end a vhost-user program?",
        ),
        (raw(999, 1, &[]), "request 999 is unknown"),
        (raw(2, 1, &[0; 3]), "refused SET_FEATURES"),
        (raw(2, 1, &[0xff; 8]), "refused SET_FEATURES"),
        (raw(5, 1, &[1; 40]), "refused SET_MEM_TABLE"),
        (raw(6, 1, &[0; 16]), "0 descriptors in place of one"),
        (raw(8, 1, &pair(0, 65536)), "refused SET_VRING_NUM"),
        (raw(9, 1, &[0; 40]), "refused SET_VRING_ADDR"),
        (raw(11, 1, &pair(2, 0)), "refused GET_VRING_BASE"),
        (
            raw(12, 1, &0x100u64.to_ne_bytes()),
            "a ring needs a kick descriptor",
        ),
        (
            raw(18, 1, &pair(2, 1)),
            "there is no queue 2; the device has 2",
        ),
        (raw(31, 1, &[0; 8]), "its body of 8 bytes is too short"),
        (raw(37, 1, &[0xff; 40]), "wraps around"),
    ] {
        let mut socket = UnixStream::connect(&server.path).unwrap();
        socket.write_all(&message).unwrap();
        let error = server.ending().unwrap_err();
        assert!(error.contains(reason), "{error}");
    }
    assert_works(&mut Frontend::start(&server.path, Options::default()));
}

#[test]
fn a_memory_file_that_is_too_short_is_refused() {
    let (_device, server, frontend) = start(Options::default());
    let short = Memory::new(4096);
    let claimed = VhostUserMemoryRegionInfo {
        memory_size: 8192,
        ..region(&short, 0)
    };
    assert!(frontend.vhost.set_mem_table(&[claimed]).is_err());
    let error = server.ending().unwrap_err();
    assert!(
        error.contains("8192 bytes at offset 0 of a file that has only 4096"),
        "{error}"
    );
}

#[test]
fn a_memory_file_that_is_truncated_under_a_running_ring_ends_only_its_connection() {
    let (_device, server, mut frontend) = start(Options::default());
    assert_works(&mut frontend);
    frontend.memory.file().set_len(0).unwrap();
    frontend.rings[0].notify();
    assert!(server.ending().unwrap_err().contains("has shrunk a file"));
    assert_works(&mut Frontend::start(&server.path, Options::default()));
}

#[test]
fn an_in_flight_area_for_more_queues_than_there_are_stays_small() {
    let (_device, _server, mut frontend) = start(with(Protocol::INFLIGHT_SHMFD));
    let wanted = VhostUserInflight::new(0, 0, u16::MAX, 1024);
    let (area, file) = frontend.vhost.get_inflight_fd(&wanted).unwrap();
    (frontend.vhost.set_inflight_fd(&area, file.as_raw_fd())).unwrap();
    frontend.vhost.get_features().unwrap();
    assert_works(&mut frontend);
    let file = file.metadata().unwrap();
    assert!(file.len() <= 2 << 20);
}
