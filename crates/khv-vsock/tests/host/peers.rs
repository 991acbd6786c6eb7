//! Connections between guests, each with a daemon of its own.

use std::thread;

use crate::common::*;

/// Guests 3 and 4, of which each names the other as a peer or does not.
fn pair(allowed: [bool; 2]) -> [(Host, Guest); 2] {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let peers =
        [1, 0].map(|other| format!("--peer={}={}/v", other + 3, folders[other].path().display()));
    let mut index = 0;
    folders.map(|folder| {
        let cid = format!("--guest-cid={}", index + 3);
        let flags = [&cid[..], &peers[index]];
        let host = Host::start_in(folder, &flags[..1 + usize::from(allowed[index])]);
        let guest = host.guest(index as u64 + 3);
        index += 1;
        (host, guest)
    })
}

#[test]
fn peers_see_each_others_addresses_data_and_half_close() {
    let [(_a, mut caller), (_b, mut callee)] = pair([true; 2]);
    for kind in [STREAM, SEQPACKET] {
        let near = caller.request(kind, 4, 80);
        let far = callee.answer(RESPONSE);
        assert_eq!(far, (80, 3, near.0));
        caller.until(|guest| guest[near].connected);

        let bytes = pattern(200_000);
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..10).for_each(|_| caller.write(near, &bytes));
                caller.control(near, SHUTDOWN, NO_SEND);
            });
            for _ in 0..10 {
                match kind {
                    STREAM => assert!(callee.read(far, bytes.len()) == bytes),
                    _ => assert!(callee.read_message(far) == bytes),
                }
            }
        });
        callee.until(|guest| guest[far].far_shut == NO_SEND);
        callee.write(far, b"thanks");
        assert_eq!(caller.read(near, 6), b"thanks");
    }
}

#[test]
fn a_peer_that_refuses_or_dies_ends_the_connection() {
    let [(_a, mut caller), (mut b, mut callee)] = pair([true; 2]);
    let refused = caller.request(STREAM, 4, 80);
    callee.answer(RST);
    caller.until(|guest| guest[refused].reset);
    assert!(!caller[refused].connected);

    let id = caller.request(STREAM, 4, 80);
    callee.answer(RESPONSE);
    caller.until(|guest| guest[id].connected);
    b.daemon.kill();
    caller.until(|guest| guest[id].far_shut == NO_SEND | NO_RECEIVE);
}

#[test]
fn guests_cannot_connect_unless_each_names_the_other() {
    for allowed in [[false, false], [true, false], [false, true]] {
        let [(_a, mut caller), (b, _callee)] = pair(allowed);
        assert_eq!(caller.connect(STREAM, 4, 80), None, "{allowed:?}");
        assert_eq!(b.stat("attempts"), 0);
    }
}

#[test]
fn a_peer_is_reached_after_its_folder_is_made_anew() {
    let [(_a, mut caller), (mut b, _)] = pair([true; 2]);
    b.daemon.kill();
    std::fs::remove_dir_all(&b.folder).unwrap();
    std::fs::create_dir(&b.folder).unwrap();
    b.kill_and_restart();

    let mut callee = b.guest(4);
    for kind in [STREAM, SEQPACKET] {
        let id = caller.request(kind, 4, 80);
        callee.answer(RESPONSE);
        caller.until(|guest| guest[id].connected);
    }
}
