//! `cargo xtask run`: boots a guest from `rootfs.img`, and leaves the user at its shell.

use anyhow::Result;
use lexopt::{Arg, Parser};
use nix::libc::{STDOUT_FILENO, TIOCGWINSZ, winsize};

use crate::board::Config;
use crate::command::{quote, say};

/// Returns the status of the root's `khv-demo`, which does the work.
pub fn main(mut args: Parser) -> Result<u8> {
    let mut config = Config {
        terminal: true,
        ..Config::default()
    };
    while let Some(arg) = args.next()? {
        match arg {
            Arg::Long(option) => {
                super::board_option(&mut config, &String::from(option), &mut args)?
            }
            _ => return Err(arg.unexpected().into()),
        }
    }
    config.build()?;
    say("booting the board");
    let (rows, columns) = terminal_size();
    let term = quote(&std::env::var("TERM").unwrap_or("vt102".into()));
    // A script leads a session, so the terminal that it opens becomes its controlling one.
    let script = format!(
        "exec <>/dev/hvc0 >&0 2>&0; stty rows {rows} cols {columns}; TERM={term} exec khv-demo"
    );
    config.boot()?.run(&script, &[], None, super::print)
}

fn terminal_size() -> (u16, u16) {
    nix::ioctl_read_bad!(get_size, TIOCGWINSZ, winsize);
    let mut size = winsize {
        ws_row: 0,
        ws_col: 0,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the call writes one `winsize`, or nothing if the output is no terminal.
    let _ = unsafe { get_size(STDOUT_FILENO, &mut size) };
    match (size.ws_row, size.ws_col) {
        (0, _) | (_, 0) => (24, 80),
        known => known,
    }
}
