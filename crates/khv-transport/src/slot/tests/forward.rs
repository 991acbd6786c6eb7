//! The forwarder, with this crate's own vhost-user server as the backend.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use khv_rig::Protocol;

use super::common::{Echo, FEATURES, SLOW, Server, raw};
use super::firmware::{Daemon, Guest, RUNNING, STATUS};
use crate::Device;
use crate::message::{Inbox, Mail};
use crate::signal::wait_for;
use crate::slot::{Foreign, Forwarder};

fn forward(guest: &mut Guest, foreign: Foreign, path: Arc<Mutex<PathBuf>>) -> Daemon {
    let dial = move || UnixStream::connect(&*path.lock().unwrap());
    let forwarder = Forwarder::connect(foreign, dial).unwrap();
    guest.attach(|slot, stop| slot.forward(forwarder, stop))
}

fn path_of(server: &Server) -> Arc<Mutex<PathBuf>> {
    Arc::new(Mutex::new(server.path.clone()))
}

#[test]
fn a_guest_uses_a_backend_across_a_reboot_on_one_connection() {
    let (mut guest, device) = (Guest::new(), Echo::new());
    let server = Server::start(device.clone());
    let _daemon = forward(&mut guest, Foreign::new(42, 8), path_of(&server));
    for resets in 0..2 {
        guest.boot(FEATURES | 1);
        guest.assert_works();
        assert_eq!(device.shared.resets.load(SeqCst), resets);
    }
    assert_eq!(device.handlers(), [(FEATURES | 1, false); 4]);

    guest.access(0x101, 1, Some(9));
    assert_eq!(guest.read(0x100), 0x0403_0901);
    device.config.lock().unwrap()[0] = 0;
    device.changed.raise();
    guest.take_config_interrupt();
    assert_eq!(guest.read(0x100), 0x0403_0900);
}

#[test]
fn a_new_backend_completes_what_the_old_one_left_and_what_came_meanwhile() {
    let (mut guest, device) = (Guest::new(), Echo::new());
    device.shared.forgetful.store(true, SeqCst);
    let server = Server::start(device);
    let path = path_of(&server);
    let _daemon = forward(&mut guest, Foreign::new(42, 8), path.clone());
    guest.boot(FEATURES);
    guest.send(0, &[SLOW]);
    guest.assert_works();
    drop(server);
    guest.send(0, b"new");
    assert_eq!(guest.read(STATUS), RUNNING);

    let successor = Echo::new();
    successor.shared.hurry.store(true, SeqCst);
    let server = Server::start(successor);
    path.lock().unwrap().clone_from(&server.path);
    assert_eq!([guest.receive(0), guest.receive(0)], [1, 3]);
    guest.assert_works();
}

#[test]
fn a_new_forwarder_takes_up_a_running_guest() {
    let (mut guest, device) = (Guest::new(), Echo::new());
    let server = Server::start(device.clone());
    let daemon = forward(&mut guest, Foreign::new(42, 8), path_of(&server));
    guest.boot(FEATURES);
    guest.send(0, &[SLOW]);
    device.wait_until_held(1);
    daemon.stop();
    guest.send(0, b"new");

    let _daemon = forward(&mut guest, Foreign::new(42, 8), path_of(&server));
    assert_eq!([guest.receive(0), guest.receive(0)], [1, 3]);
    guest.assert_works();
}

#[test]
fn only_a_sealed_guest_is_offered_access_platform_and_its_backend_never_hears_of_it() {
    const ACCESS_PLATFORM: u64 = 1 << 33;
    for sealed in [false, true] {
        let (mut guest, device) = (Guest::new(), Echo::new());
        guest.sealed = sealed;
        let server = Server::start(device.clone());
        let daemon = forward(&mut guest, Foreign::new(42, 8), path_of(&server));
        guest.access(0x14, 4, Some(1));
        let offered = u64::from(guest.read(0x10)) << 32 & ACCESS_PLATFORM;
        assert_eq!(offered != 0, sealed);
        guest.boot(FEATURES | offered);
        guest.assert_works();
        daemon.stop();

        let _daemon = forward(&mut guest, Foreign::new(42, 8), path_of(&server));
        guest.assert_works();
        let heard = device.handlers().into_iter().map(|(features, _)| features);
        assert_eq!(Vec::from_iter(heard), [FEATURES; 4]);
    }
}

#[test]
fn a_mac_address_or_a_tag_comes_from_the_caller() {
    let server = Server::start(Echo::new());
    let mut guest = Guest::new();
    let daemon = forward(
        &mut guest,
        Foreign::net([2, 0, 0, 7, 0, 0]),
        path_of(&server),
    );
    guest.boot(FEATURES | 1 << 5);
    guest.assert_works();
    assert_eq!(guest.read(0x100), 0x0700_0002);
    daemon.stop();

    let mut guest = Guest::new();
    let _daemon = forward(&mut guest, Foreign::fs("home").unwrap(), path_of(&server));
    assert_eq!(
        [8, 0x100, 0x124].map(|offset| guest.read(offset)),
        [26, u32::from_le_bytes(*b"home"), 1]
    );
    assert!(Foreign::fs(&"x".repeat(37)).is_err());
}

#[test]
fn no_backend_hears_of_a_write_past_the_configuration_space() {
    let (mut guest, device) = (Guest::new(), Echo::new());
    let server = Server::start(device.clone());
    let path = path_of(&server);
    let _daemon = forward(&mut guest, Foreign::new(42, 4), path.clone());
    guest.boot(FEATURES);
    (0x103..0x106).for_each(|offset| _ = guest.access(offset, 1, Some(9)));
    drop(server);

    let successor = Echo::new();
    let server = Server::start(successor.clone());
    path.lock().unwrap().clone_from(&server.path);
    guest.assert_works();
    for backend in [device, successor] {
        assert_eq!(backend.config(), [1, 2, 3, 9, 5, 6, 7, 8]);
    }
}

#[test]
fn a_guest_is_told_of_no_more_queues_than_it_is_given() {
    for (id, offset, queues, told) in [(2, 0x122, 1, 1), (3, 0x104, 4, 1), (8, 0x100, 3, 1)] {
        let (mut guest, device) = (Guest::new(), Echo::new());
        let mut config = vec![0; 60];
        config[usize::from(offset) - 0x100] = 4;
        *device.config.lock().unwrap() = config;
        let server = Server::start(device);
        let mut foreign = Foreign::new(id, 60);
        foreign.queues = Some(queues);
        let _daemon = forward(&mut guest, foreign, path_of(&server));
        assert_eq!(guest.access(offset, 2, None), told);
    }
}

#[test]
fn half_a_message_from_the_backend_holds_nothing_up_and_counts_once_it_is_whole() {
    let (mut guest, device) = (Guest::new(), Echo::new());
    let server = Server::start(device.clone());
    // Stands in front of the backend, and keeps its channel.
    let (ours, theirs) = UnixStream::pair().unwrap();
    let backend = UnixStream::connect(&server.path).unwrap();
    let (mut from, mut to) = (backend.try_clone().unwrap(), ours.try_clone().unwrap());
    thread::spawn(move || io::copy(&mut from, &mut to));
    let (keep, channel) = mpsc::channel();
    thread::spawn(move || {
        let mut inbox = Inbox::default();
        while wait_for([Some(ours.as_fd())], None).is_ok() {
            match inbox.receive(&ours).unwrap() {
                Mail::Message(mut message) if message.request == 21 => {
                    keep.send(message.take_file().unwrap()).unwrap();
                }
                Mail::Message(message) if message.request == 15 => {
                    let offered = (Protocol::MQ | Protocol::CONFIG | Protocol::BACKEND_REQ).bits();
                    message.reply(&offered.to_ne_bytes()).send(&ours).unwrap();
                }
                Mail::Message(message) => message.send(&backend).unwrap(),
                Mail::Pending => {}
                Mail::Closed => break,
            }
        }
    });
    let mut theirs = Some(theirs);
    let dial = move || theirs.take().ok_or(io::ErrorKind::NotFound.into());
    let forwarder = Forwarder::connect(Foreign::new(42, 8), dial).unwrap();
    let _daemon = guest.attach(|slot, stop| slot.forward(forwarder, stop));
    guest.boot(FEATURES);

    let mut channel = UnixStream::from(channel.recv().unwrap());
    let change = raw(2, 1, &[]);
    channel.write_all(&change[..5]).unwrap();
    (0..10).for_each(|_| guest.assert_works());
    assert_eq!(guest.read(STATUS), RUNNING);
    device.config.lock().unwrap()[0] = 0;
    channel.write_all(&change[5..]).unwrap();
    guest.take_config_interrupt();
}
