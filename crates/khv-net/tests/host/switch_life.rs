//! Starting, ending and killing a switch and its ports.

use khv_client::control;
use khv_rig::{Base, Options, Process, Protocol, wait_for, wait_until};

use crate::common::*;
use crate::switch::{assert_crosses, between, listening};

#[test]
fn ports_keep_their_guests_and_settings_over_kill_9_of_the_switch() {
    let mut switch = Switch::start("");
    let limited = switch.port("--mac 02:00:00:00:00:02 --tx-rate 1M");
    let ports = [switch.numbered_port(1), limited];
    let [mut one, mut two] = ports.each_ref().map(|port| {
        let options = Options {
            queues: 2,
            protocol: Options::default().protocol | Protocol::INFLIGHT_SHMFD,
            ..Options::default()
        };
        let mut nic = Nic::with_options(port, options);
        nic.post(16, 2048);
        nic
    });
    ports[1].set("tx-rate", "2M").unwrap();
    for round in 0..4 {
        assert_crosses(&mut one, &mut two, &between(1, 2, round, 60));
        assert_crosses(&mut two, &mut one, &between(2, 1, round, 60));
        assert_eq!(ports[1].stats()["tx"]["rate"], 2 << 20);
        match round % 2 {
            0 => switch.process.kill(),
            _ => assert!(switch.process.terminate().success()),
        }
        wait_until("the port to say why it does not serve", || {
            control::stats(&ports[0].socket)
                .is_err_and(|it| it.message().contains("is not running"))
        });
        switch.start_again();
        one.frontend.reconnect(&ports[0].socket, Base::Used);
        two.frontend.reconnect(&ports[1].socket, Base::Used);
    }
    assert_crosses(&mut one, &mut two, &between(1, 2, 9, 60));
}

#[test]
fn a_port_that_is_killed_or_ended_leaves_the_switch_with_none_of_its_memory() {
    let switch = Switch::start("");
    let [first, mut second] = [1, 2].map(|number| switch.numbered_port(number));
    let mut one = listening(&first);
    let held = || {
        let process = format!("/proc/{}", switch.process.id());
        let maps = std::fs::read_to_string(format!("{process}/maps")).unwrap();
        maps.matches("memfd:").count()
    };
    let (before, mut two) = (held(), listening(&second));
    assert!(held() > before);

    second.crash_and_restart();
    two.frontend.reconnect(&second.socket, Base::Used);
    assert_crosses(&mut one, &mut two, &between(1, 2, 0, 60));
    assert!(second.process.terminate().success());
    assert!(!second.socket.exists());
    assert_eq!((held(), &switch.stats()["ports"]), (before, &1.into()));
}

#[test]
fn a_port_waits_for_a_switch_that_starts_after_it() {
    let mut switch = Switch::start("");
    switch.process.terminate();
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("net.sock");
    let mut port = Process::spawn(&mut khv_net(&socket, &switch.arguments("")));
    port.wait_for_output("waiting for the switch");
    switch.start_again();
    let stats = wait_for("the port", || control::stats(&socket).ok());
    assert_eq!(stats.device["link"], "up");
}

#[test]
fn what_a_port_cannot_have_is_refused_with_the_remedy() {
    let (switch, folder) = (Switch::start(""), tempfile::tempdir().unwrap());
    let _rival = switch.numbered_port(1);
    for (arguments, words) in [
        (
            "--mac 02:00:00:00:00:01",
            "another port has the address 02:00:00:00:00:01",
        ),
        ("--tap tap0", "give that to the switch itself"),
        ("--cpu 0", "a switch's port takes no --cpu"),
    ] {
        let mut command = khv_net(
            &folder.path().join("net.sock"),
            &switch.arguments(arguments),
        );
        let mut port = Process::spawn(&mut command);
        assert_eq!(port.wait().code(), Some(1));
        assert!(port.output().contains(words), "{}", port.output());
    }
    assert_eq!(switch.stats()["ports"], 1);
}

#[test]
fn a_malformed_handover_is_refused_and_the_switch_goes_on() {
    let switch = Switch::start("");
    let handover = khv_daemon::json!({
        "whom": "listener", "control": false, "witness": false,
        "identity": "", "claims": [], "device": null,
    });
    for (request, words) in [(7.into(), "malformed"), (handover, "has 0 descriptors")] {
        let answer = control::ask::<()>(&switch.socket, &request, khv_rig::DEADLINE);
        let message = answer.unwrap_err().message();
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(switch.port("").stats()["link"], "up");
}
