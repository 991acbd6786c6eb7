//! The root's client against the agent's sessions, over a pair of sockets.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use khv_client::{ErrorKind, Result};
use khv_exec::Agent;
use khv_exec::frame::{Frame, LARGEST};
use khv_rig::wait_until;

const PROGRAM: &str = env!("CARGO_BIN_EXE_khv-agent");

/// A connection to a new session.
fn connect() -> UnixStream {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut session = Command::new(PROGRAM);
    session.arg("--session").stdin(OwnedFd::from(theirs));
    let mut session = session.spawn().unwrap();
    thread::spawn(move || session.wait());
    ours
}

fn agent(stream: UnixStream) -> Agent {
    Agent::greet(stream).unwrap().expect("a greeting")
}

fn sh(script: &str) -> [OsString; 3] {
    ["sh", "-c", script].map(Into::into)
}

/// A command's status, output and errors.
fn run(command: &[OsString], input: impl Read + Send + 'static) -> Result<(u8, Vec<u8>, Vec<u8>)> {
    let (mut output, mut errors) = (Vec::new(), Vec::new());
    let status = agent(connect()).run(command, input, &mut output, &mut errors)?;
    Ok((status, output, errors))
}

fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| !it.contains(") Z "))
}

#[test]
fn any_bytes_pass_through_and_output_errors_and_status_stay_apart() {
    let bytes = Vec::from_iter((0..3_000_000u32).map(|it| (it % 65_521 * 31 / 7) as u8));
    let script = sh("cat; printf 'a\\000b' >&2; exit 42");
    let (status, output, errors) = run(&script, Cursor::new(bytes.clone())).unwrap();
    assert_eq!((status, &errors[..]), (42, &b"a\0b"[..]));
    assert!(output == bytes);
}

#[test]
fn arguments_stay_arguments() {
    let long = [b'x'; LARGEST - 1];
    let words = [
        &b"a b"[..],
        b"",
        b"$HOME;*'\"\n",
        b"\xff",
        b"--session",
        &long,
    ];
    let command = [&b"printf"[..], b"%s\\0"].into_iter().chain(words);
    let command = Vec::from_iter(command.map(|word| OsString::from_vec(word.into())));
    let (status, output, _) = run(&command, io::empty()).unwrap();
    assert!(status == 0 && output == [words.join(&0), vec![0]].concat());
}

#[test]
fn a_signal_and_a_program_that_cannot_run_give_a_shells_statuses() {
    for (command, expected, complaint) in [
        (&sh("kill -TERM $$")[..], 143, ""),
        (&sh("kill -40 $$"), 168, ""),
        (&["no-such".into()], 127, "cannot run \"no-such\""),
        (&["/etc".into()], 126, "Permission denied"),
    ] {
        let (status, _, errors) = run(command, io::empty()).unwrap();
        assert_eq!(status, expected);
        assert!(String::from_utf8(errors).unwrap().contains(complaint));
    }
}

#[test]
fn a_command_that_leaves_endless_input_unread_still_ends_with_its_status() {
    let script = sh("head -c 3; exec <&-; head -c 1000000 /dev/zero >&2");
    let (status, output, errors) = run(&script, io::repeat(b'y')).unwrap();
    assert_eq!(
        (status, &output[..], errors.len()),
        (0, &b"yyy"[..], 1_000_000)
    );
}

#[test]
fn output_arrives_while_the_command_waits_for_input() {
    let ((input, mut keys), (screen, output)) = (io::pipe().unwrap(), io::pipe().unwrap());
    let script = sh("echo name?; read name; echo hello $name");
    let command = thread::spawn(move || agent(connect()).run(&script, input, output, io::sink()));
    let mut lines = BufReader::new(screen).lines().map(io::Result::unwrap);
    assert_eq!(lines.next().unwrap(), "name?");
    keys.write_all(b"ann\n").unwrap();
    assert_eq!(lines.next().unwrap(), "hello ann");
    assert_eq!(command.join().unwrap().unwrap(), 0);
}

#[test]
fn a_hang_up_ends_the_command_and_its_children_even_behind_unread_input() {
    let folder = tempfile::tempdir().unwrap();
    let mark = folder.path().join("cleaned");
    let script = sh(&format!(
        "trap 'echo bye; touch {mark:?}; exit' TERM
         sh -c 'trap \"\" TERM; echo $PPID $$; exec sleep 1000 >/dev/null 2>&1' & wait"
    ));
    let (stream, (screen, output)) = (connect(), io::pipe().unwrap());
    let agent = agent(stream.try_clone().unwrap());
    let command = thread::spawn(move || agent.run(&script, io::repeat(0), output, io::sink()));
    let pids = BufReader::new(&screen).lines().next().unwrap().unwrap();
    assert!(pids.split(' ').all(is_alive));

    stream.shutdown(std::net::Shutdown::Both).unwrap();
    assert_eq!(
        command.join().unwrap().unwrap_err().kind(),
        ErrorKind::State
    );
    wait_until("the command's end", || !pids.split(' ').any(is_alive));
    assert!(mark.exists());
}

#[test]
fn what_a_finished_command_has_left_in_the_background_runs_on() {
    let folder = tempfile::tempdir().unwrap();
    let (go, done) = (folder.path().join("go"), folder.path().join("done"));
    let script = sh(&format!(
        "mkfifo {go:?}; (read word <{go:?}; touch {done:?}) >/dev/null 2>&1 & printf $PPID"
    ));
    let (status, session, _) = run(&script, io::empty()).unwrap();
    let session = String::from_utf8(session).unwrap();
    wait_until("the session's end", || !is_alive(&session));
    thread::spawn(move || std::fs::write(go, "\n"));
    wait_until("the background job", || status == 0 && done.exists());
}

#[test]
fn input_that_cannot_be_read_is_an_error_and_not_its_end() {
    let error = run(&sh("cat"), std::fs::File::open("/").unwrap()).unwrap_err();
    assert!(error.message().contains("input: Is a directory"), "{error}");
}

#[test]
fn an_agent_that_lies_gets_an_error() {
    for (lie, kind) in [
        (&b"O\xff\xff\xff\xff"[..], ErrorKind::Protocol),
        (b"X\x02\0\0\0ab", ErrorKind::Protocol),
        (b"?\0\0\0\0", ErrorKind::Protocol),
        (b"R\0\0\0\0", ErrorKind::Protocol),
        (b"O\x09\0\0\0cut", ErrorKind::State),
    ] {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        Frame::Hello(Vec::new()).write(&theirs).unwrap();
        theirs.write_all(lie).unwrap();
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        let outcome = agent(ours).run(&sh("true"), io::empty(), io::sink(), io::sink());
        assert_eq!(outcome.unwrap_err().kind(), kind, "{lie:?}");
    }
}

#[test]
fn a_call_that_nobody_takes_finds_no_agent_and_a_sealed_guests_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vsock");
    let call = |patience| Agent::call(&path, 7, Duration::from_millis(patience));
    assert!(call(10).unwrap().is_none());
    let listener = UnixListener::bind(&path).unwrap();
    assert!(call(10).unwrap().is_none());

    let daemon = thread::spawn(move || {
        let mut stream = listener.incoming().nth(1).unwrap().unwrap();
        stream.write_all(b"OK 1\nS\0\0\0\0").unwrap();
        io::read_to_string(stream).unwrap()
    });
    assert_eq!(call(60_000).unwrap_err().kind(), ErrorKind::Sealed);
    assert_eq!(daemon.join().unwrap(), "CONNECT 7\n");
}

#[test]
fn the_agent_does_not_listen_outside_a_guest() {
    let output = Command::new(PROGRAM).output().unwrap();
    let complaint = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && complaint.contains("not a KHV guest"));
}
