//! `cargo xtask exec` and `cargo xtask run`, as a user types them.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::process::{Command, Output};
use std::sync::mpsc;
use std::time::Duration;
use std::{ptr, thread};

use khv_board_tests::Turn;
use xtask::workspace::cargo;

const DEADLINE: Duration = Duration::from_secs(600);

/// The status, standard output and standard error of `cargo xtask exec`.
fn exec(args: &[&str]) -> (i32, String, String) {
    let _turn = Turn::take();
    let Output {
        status,
        stdout,
        stderr,
    } = cargo(&["xtask", "exec"]).args(args).output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
    (status.code().unwrap(), stdout, stderr)
}

#[test]
fn exec_runs_a_script_beside_its_copies_and_gives_back_its_output_and_status() {
    let dir = tempfile::tempdir().unwrap();
    let (script, data) = (dir.path().join("script.sh"), dir.path().join("it's data"));
    let text = "\u{feff}nproc\r\ncat it*\r\necho oops >&2\r\nsleep 9999 &\r\nexit 3\r\n";
    fs::write(&script, text).unwrap();
    fs::write(&data, "copied\n").unwrap();
    let (script, data) = (script.to_str().unwrap(), data.to_str().unwrap());

    let (status, stdout, stderr) = exec(&[script, "--harts", "2", "--memory=512m", "--copy", data]);
    assert_eq!((status, stdout.as_str()), (3, "2\ncopied\n"), "{stderr}");
    assert!(stderr.ends_with("oops\n"), "{stderr}");
}

#[test]
fn exec_says_so_when_the_root_panics() {
    let (status, _, stderr) = exec(&["echo c >/proc/sysrq-trigger"]);
    assert_eq!(status, 125);
    assert!(
        stderr.contains("the root's kernel panicked") && stderr.contains("sysrq triggered crash"),
        "{stderr}"
    );
}

#[test]
fn exec_names_what_is_wrong_with_its_arguments() {
    for (args, cause) in [
        (&["--copy", "absent.txt", "true"][..], "absent.txt"),
        (&["--harts", "0", "true"], "from 1 to 64"),
        (&["--memory", "64M", "true"], "from 512 MiB"),
        (&["--cpu", "z80", "true"], "z80"),
        (&["absent.sh"], "no such file"),
        (&[], "needs a script"),
    ] {
        let (status, stdout, stderr) = exec(args);
        assert_eq!((status, stdout.as_str()), (125, ""), "{args:?}");
        assert!(stderr.contains(cause), "{args:?}: {stderr}");
    }
}

#[test]
fn run_leaves_the_user_at_the_guest_s_shell() {
    let _turn = Turn::take();
    let mut terminal = Terminal::open(cargo(&["xtask", "run"]));
    terminal.expect("guest# ");
    terminal.type_line("echo $(hostname) $(nproc) $(grep ' / ' /proc/mounts)");
    terminal.expect("guest 2 /dev/vda / ext4 rw");
    // Control-C reaches the guest's program, and ends neither its shell nor the board.
    terminal.type_line("sh -c 'echo sleep$((1 + 1)); exec sleep 9999'");
    terminal.expect("sleep2");
    terminal.keyboard.write_all(b"\x03").unwrap();
    terminal.expect("guest# ");
    terminal.type_line("poweroff");
    let status = khv_rig::poll_for(DEADLINE, || terminal.process.try_wait().unwrap());
    assert_eq!(status.and_then(|status| status.code()), Some(0));
}

/// A program on a pseudo-terminal.
struct Terminal {
    process: std::process::Child,
    keyboard: File,
    screen: mpsc::Receiver<u8>,
}

impl Terminal {
    fn open(mut command: Command) -> Self {
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: the call fills in two new descriptors, which nothing else owns.
        let (keyboard, theirs) = unsafe {
            assert_eq!(
                libc::openpty(
                    &mut ours,
                    &mut theirs,
                    ptr::null_mut(),
                    ptr::null(),
                    ptr::null()
                ),
                0
            );
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        let copy = || theirs.try_clone().unwrap();
        let process = command
            .stdin(copy())
            .stdout(copy())
            .stderr(copy())
            .spawn()
            .unwrap();
        let (sender, screen) = mpsc::channel();
        let output = std::io::BufReader::new(keyboard.try_clone().unwrap());
        thread::spawn(move || {
            output
                .bytes()
                .map_while(Result::ok)
                .try_for_each(|byte| sender.send(byte))
        });
        Self {
            process,
            keyboard,
            screen,
        }
    }

    fn type_line(&mut self, line: &str) {
        self.keyboard
            .write_all(format!("{line}\r").as_bytes())
            .unwrap();
    }

    fn expect(&self, text: &str) {
        let mut seen = Vec::new();
        while !seen.ends_with(text.as_bytes()) {
            match self.screen.recv_timeout(DEADLINE) {
                Ok(byte) => seen.push(byte),
                Err(_) => panic!("no {text:?} in:\n{}", String::from_utf8_lossy(&seen)),
            }
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
