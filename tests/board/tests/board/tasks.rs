//! `cargo xtask run`, as a user types it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{ptr, thread};

use khv_board_tests::Turn;
use xtask::workspace::cargo;

const DEADLINE: Duration = Duration::from_secs(600);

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
