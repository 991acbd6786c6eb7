//! The habits of real frontends, and those of hostile ones.

mod common;

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;

use common::{Echo, SLOW, Server, add_slow, assert_works, raw, request, start, with};
use khv_rig::vhost::vhost_user::VhostUserFrontend;
use khv_rig::{Base, DEADLINE, Frontend, Memory, Options, Protocol, Ring, wait_until};
use khv_transport::{Ended, EventFd, History};
use nix::libc;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

fn tracking() -> Options {
    with(Protocol::INFLIGHT_SHMFD)
}

/// A backend that serves at once what its predecessor left.
fn successor() -> (std::sync::Arc<Echo>, Server) {
    let device = Echo::new();
    device.shared.hurry.store(true, SeqCst);
    (device.clone(), Server::start(device))
}

#[test]
fn a_ring_larger_than_the_in_flight_area_was_asked_for_is_served_and_recovered() {
    for size in [1024, 32768] {
        let device = Echo::new();
        device.shared.forgetful.store(true, SeqCst);
        let server = Server::start(device.clone());
        let mut frontend = Frontend::connect(&server.path, tracking());
        frontend.rings[0] = Ring::new(&frontend.memory, size, frontend.features);
        frontend.start_rings(Base::Used);
        add_slow(&device, &mut frontend, 2);
        assert_works(&mut frontend);
        drop(server);

        let (_device, server) = successor();
        frontend.reconnect(&server.path, Base::Available);
        assert_eq!([(); 2].map(|()| frontend.rings[0].wait().len), [1, 1]);
        assert_eq!(frontend.stop_ring(0), 3);
    }
}

#[test]
fn what_another_backend_had_in_flight_in_the_standard_format_completes_once() {
    let (device, server, mut frontend) = start(tracking());
    device.shared.forgetful.store(true, SeqCst);
    let head = frontend.rings[0].add(&request(&frontend.memory, &[SLOW]));
    frontend.rings[0].kick();
    device.wait_until_held(1);
    assert_works(&mut frontend);
    drop(server);

    let mut area = vec![0; 16 + 16 * 256 + 48];
    area[8..16].copy_from_slice([1, 256, 0, 1].map(u16::to_ne_bytes).as_flattened());
    area[16 + 16 * usize::from(head)] = 1;
    let (description, file) = frontend.inflight.as_mut().unwrap();
    description.mmap_size = area.len() as u64;
    file.write_all_at(&area, 0).unwrap();

    let (device, server) = successor();
    frontend.reconnect(&server.path, Base::Used);
    let used = frontend.rings[0].wait();
    assert_eq!((used.len, frontend.stop_ring(0)), (1, 2));
    let (notes, history) = device.last_recall();
    assert!(history == History::Running && notes.set("room", "for a few"));
}

#[test]
fn an_in_flight_area_with_no_room_for_notes_still_recovers() {
    let (device, server, mut frontend) = start(tracking());
    device.shared.forgetful.store(true, SeqCst);
    add_slow(&device, &mut frontend, 1);
    assert_works(&mut frontend);
    drop(server);
    // The size that release 0.1.0 gave one ring of 256.
    frontend.inflight.as_mut().unwrap().0.mmap_size = 640;

    let (device, server) = successor();
    frontend.reconnect(&server.path, Base::Used);
    assert_eq!(frontend.rings[0].wait().len, 1);
    assert_eq!(frontend.stop_ring(0), 2);
    assert_eq!(device.last_recall().1, History::Running);
}

#[test]
fn notes_outlive_a_reset_a_new_area_and_the_backend_and_can_refuse_a_frontend() {
    let (device, server, mut frontend) = start(tracking());
    let (notes, history) = device.last_recall();
    assert!(history == History::Fresh && notes.set("colour", "green"));
    frontend.vhost.reset_device().unwrap();
    frontend.renew_inflight();
    drop(server);
    assert_eq!(*device.shared.frontends.lock().unwrap(), [true, false]);

    let (device, server) = successor();
    frontend.reconnect(&server.path, Base::Used);
    let (notes, history) = device.last_recall();
    assert_eq!(history, History::Running);
    assert_eq!(notes.get("colour").unwrap(), "green");

    notes.set("refuse", "it is another disk");
    let (area, file) = frontend.inflight.as_ref().unwrap();
    assert!((frontend.vhost.set_inflight_fd(area, file.as_raw_fd())).is_err());
    assert!(server.ending().unwrap_err().contains("it is another disk"));
    Frontend::start(&server.path, tracking());
    assert_eq!(device.last_recall().0.get("colour"), None);
}

#[test]
fn the_configuration_may_be_addressed_from_0x100() {
    let (_device, _server, mut frontend) = start(Options::default());
    frontend.set_config(0x101, &[9]);
    assert_eq!(frontend.config(0x100, 3), [1, 9, 3]);
}

#[test]
fn a_change_that_the_frontend_has_not_read_is_announced_again_when_its_rings_start() {
    let (device, server, mut frontend) = start(Options::default());
    frontend.stop_ring(0);
    device.config.lock().unwrap()[0] = 99;
    frontend.start_rings(Base::Used);
    assert!(frontend.wait_config_change(DEADLINE));

    frontend.reconnect(&server.path, Base::Used);
    assert!(frontend.wait_config_change(DEADLINE));
}

#[test]
fn a_memory_table_may_have_room_for_more_regions_than_it_uses() {
    let server = Server::start(Echo::new());
    let (socket, memory) = (
        UnixStream::connect(&server.path).unwrap(),
        Memory::new(4096),
    );
    let mut body = [1, Memory::BASE, 4096, 0x1000, 0, 0, 0, 0, 0];
    body[0] = u64::from_ne_bytes([1u32, 0].map(u32::to_ne_bytes).concat().try_into().unwrap());
    let message = raw(5, 1, body.map(u64::to_ne_bytes).as_flattened());
    (socket.send_with_fd(&message[..], memory.file().as_raw_fd())).unwrap();
    drop(socket);
    assert_eq!(server.ending(), Ok(Ended::Disconnected));
}

#[test]
fn an_in_flight_area_or_a_log_that_is_empty_or_askew_ends_only_its_connection() {
    const SET_LOG_BASE: u32 = 6;
    const SET_INFLIGHT_FD: u32 = 32;

    let (_device, server) = successor();
    let memory = Memory::new(1 << 20);
    for (request, words) in [
        (SET_INFLIGHT_FD, &[0u64, 0, 1 | 256 << 16][..]),
        (SET_INFLIGHT_FD, &[4096, 3, 1 | 256 << 16]),
        (SET_LOG_BASE, &[4096, 3]),
    ] {
        let body = Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
        let socket = UnixStream::connect(&server.path).unwrap();
        (socket.send_with_fd(&raw(request, 1, &body)[..], memory.file().as_raw_fd())).unwrap();
        let error = server.ending().unwrap_err();
        assert!(error.contains("a multiple of 8"), "{error}");
    }
    assert_works(&mut Frontend::start(&server.path, tracking()));
}

#[test]
fn a_ring_in_private_memory_or_beyond_the_last_queue_is_refused_with_the_remedy() {
    let server = Server::start(Echo::new());
    for (message, remedy) in [
        (raw(9, 1, &[0; 40]), "share=on"),
        (raw(13, 1, &0x102u64.to_ne_bytes()), "fewer queues"),
    ] {
        let mut socket = UnixStream::connect(&server.path).unwrap();
        socket.write_all(&message).unwrap();
        let error = server.ending().unwrap_err();
        assert!(error.contains(remedy), "{error}");
    }
}

#[test]
fn a_device_that_serves_a_disabled_ring_touches_it_only_after_a_kick() {
    let (device, _server, mut frontend) = start(Options::default());
    device.shared.serves_disabled.store(true, SeqCst);
    frontend.enable_ring(0, false);
    for _ in 0..3 {
        let buffers = request(&frontend.memory, b"dropped");
        assert_eq!(frontend.rings[0].request(&buffers), 0);
    }
    frontend.enable_ring(0, true);
    assert_works(&mut frontend);

    frontend.enable_ring(0, false);
    let layout = frontend.rings[0].layout();
    let used = (layout.used, 6 + 8 * usize::from(layout.size));
    frontend.memory.fill(layout.available, 4, 0xaa);
    frontend.memory.fill(used.0, used.1, 0xaa);
    frontend.set_features(frontend.features | 1);
    frontend.stop_ring(0);
    assert_eq!(frontend.memory.read_vec(used.0, used.1), vec![0xaa; used.1]);
}

#[test]
fn what_was_made_available_just_before_a_stop_or_a_hang_up_is_served() {
    let (_device, server, mut frontend) = start(Options::default());
    // With no kick, only the stop itself can have the worker look.
    let add = |frontend: &mut Frontend| {
        wait_until("the worker to sleep", || frontend.rings[0].wants_kick());
        frontend.rings[0].add(&request(&frontend.memory, b"bye"));
        frontend.rings[0].publish();
    };
    assert_works(&mut frontend);
    add(&mut frontend);
    assert_eq!(frontend.stop_ring(0), 2);
    frontend.rings[0].wait();
    frontend.rings[0].kick();

    frontend.start_rings(Base::Used);
    assert_works(&mut frontend);
    add(&mut frontend);
    frontend.disconnect();
    assert_eq!(server.ending(), Ok(Ended::Disconnected));
    assert_eq!(frontend.rings[0].used_index(), 4);
}

fn full_and_blocking() -> EventFd {
    let fd = EventFd::new(0).unwrap();
    fd.write(u64::MAX - 1).unwrap();
    fd
}

#[test]
fn a_full_blocking_call_descriptor_stalls_neither_its_queue_nor_the_next_frontend() {
    let server = Server::start(Echo::new());
    let mut frontend = Frontend::connect(&server.path, Options::default());
    frontend.rings[0].call_fd = full_and_blocking();
    frontend.start_rings(Base::Used);
    for count in 1..=3 {
        frontend.rings[0].enable_interrupts();
        frontend.rings[0].add(&request(&frontend.memory, b"x"));
        frontend.rings[0].kick();
        wait_until("an answer", || frontend.rings[0].used_index() == count);
        frontend.rings[0].pop().unwrap();
    }
    // Once there is room again, interrupts come as before.
    frontend.rings[0].call_fd.read().unwrap();
    assert_works(&mut frontend);

    // A frontend can also take the flag away afterwards.
    drop(frontend);
    let mut frontend = Frontend::start(&server.path, Options::default());
    let call = frontend.rings[0].call_fd.try_clone().unwrap();
    // SAFETY: the command touches no memory.
    unsafe { libc::fcntl(call.as_raw_fd(), libc::F_SETFL, 0) };
    call.write(u64::MAX - 1).unwrap();
    frontend.rings[0].add(&request(&frontend.memory, b"x"));
    frontend.rings[0].kick();
    wait_until("an answer", || frontend.rings[0].used_index() == 1);
    drop(frontend);
    assert_works(&mut Frontend::start(&server.path, Options::default()));
}

#[test]
fn a_full_blocking_error_descriptor_stalls_nothing() {
    let server = Server::start(Echo::new());
    let mut frontend = Frontend::connect(&server.path, Options::default());
    frontend.rings[0].error_fd = full_and_blocking();
    frontend.rings[0].set_available_index(1000);
    frontend.start_rings(Base::Used);
    frontend.reboot();
    assert_works(&mut frontend);
}
