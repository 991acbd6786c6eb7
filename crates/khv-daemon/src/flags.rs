//! The command line that all daemons share.

use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, value_parser};
use khv_abi::{MAX_GUESTS, MAX_SLOTS};
use khv_transport::Poll;

use crate::log::LogLevel;
use crate::realtime::Cpus;

const WHOM: &str = "Whom to serve";
const REAL_TIME: &str = "Real time";
const PROCESS: &str = "The process";

// Not a doc comment, which clap would take for the program's description.
#[allow(missing_docs)]
#[derive(Args, Clone, Debug)]
pub struct Flags {
    /// Serve the KHV guest with this number or name
    #[arg(long, value_name = "N", help_heading = WHOM)]
    #[arg(conflicts_with_all = ["socket_path", "fd", "client"])]
    guest: Option<String>,

    /// Take this slot of the guest [default: the one held before, or the first free]
    #[arg(long, value_name = "N", help_heading = WHOM, requires = "guest")]
    #[arg(conflicts_with_all = ["socket_path", "fd"])]
    #[arg(value_parser = value_parser!(u32).range(..MAX_SLOTS as i64))]
    pub(crate) slot: Option<u32>,

    /// Serve vhost-user frontends, one after another, at this Unix socket
    #[arg(long, value_name = "PATH", help_heading = WHOM)]
    pub(crate) socket_path: Option<PathBuf>,

    /// Connect to --socket-path instead of listening, and again whenever the frontend leaves
    #[arg(long, help_heading = WHOM, requires = "socket_path", conflicts_with = "fd")]
    pub(crate) client: bool,

    /// Serve vhost-user on this inherited socket, listening or connected
    #[arg(long, value_name = "N", help_heading = WHOM, conflicts_with = "socket_path")]
    #[arg(value_parser = value_parser!(RawFd).range(0..))]
    pub(crate) fd: Option<RawFd>,

    /// Pin the workers to these CPUs in turn, such as 2 or 2-3,6
    #[arg(long, value_name = "LIST", help_heading = REAL_TIME)]
    pub(crate) cpu: Option<Cpus>,

    /// Run the workers under SCHED_FIFO at this priority
    #[arg(long, value_name = "1-99", help_heading = REAL_TIME)]
    #[arg(value_parser = value_parser!(u8).range(1..=99))]
    pub(crate) rt_priority: Option<u8>,

    /// How long an idle worker may poll before it sleeps: off, a time such as 50us, or always
    #[arg(long, value_name = "TIME", help_heading = REAL_TIME, value_parser = parse_poll)]
    #[arg(num_args = 0..=1, default_missing_value = "always")]
    pub(crate) poll: Option<Poll>,

    /// Keep the daemon's memory, and the guest's, in RAM
    #[arg(long, alias = "mlock", help_heading = REAL_TIME)]
    pub(crate) lock_memory: bool,

    /// Confine the daemon with seccomp and Landlock, and drop its capabilities
    #[arg(long, value_name = "on|off", help_heading = PROCESS, default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true)]
    pub(crate) sandbox: bool,

    /// The control socket, or off [default: /run/khv/GUEST/SLOT.sock, or SOCKET-PATH.ctl]
    #[arg(long, value_name = "PATH", help_heading = PROCESS)]
    pub(crate) control: Option<PathBuf>,

    /// How much to log to standard error
    #[arg(long, value_name = "LEVEL", help_heading = PROCESS, default_value = "info")]
    #[arg(ignore_case = true)]
    pub(crate) log_level: LogLevel,

    /// Describe this backend in JSON, and exit
    #[arg(long, help_heading = PROCESS)]
    print_capabilities: bool,
}

impl Flags {
    /// The number of the guest that `--guest` names, if it is given.
    pub fn guest(&self) -> Result<Option<u32>> {
        let names = Path::new(crate::RUN_DIR).join("names");
        self.guest
            .as_deref()
            .map(|guest| guest_number(guest, &names))
            .transpose()
    }

    /// `--socket-path`, if it is given.
    pub fn socket_path(&self) -> Option<&Path> {
        self.socket_path.as_deref()
    }
}

fn guest_number(guest: &str, names: &Path) -> Result<u32> {
    let in_range = |text: &str| text.parse().ok().filter(|n| (1..=MAX_GUESTS).contains(n));
    if guest.bytes().all(|byte| byte.is_ascii_digit()) {
        return in_range(guest).ok_or_else(|| {
            anyhow!("there is no guest {guest:?}\n  guests are numbered from 1 to {MAX_GUESTS}")
        });
    }
    let number = match names.join(guest).read_link() {
        Ok(target) if !guest.contains('/') => target.to_str().and_then(in_range),
        _ => None,
    };
    number.ok_or_else(|| anyhow!("no guest is named {guest:?}\n  `khv list` shows the guests"))
}

fn parse_poll(text: &str) -> Result<Poll> {
    if text.eq_ignore_ascii_case("always") {
        return Ok(Poll::Always);
    }
    match khv_units::parse_duration(text) {
        Ok(time) if time.is_zero() => Ok(Poll::Off),
        Ok(time) => Ok(Poll::Adaptive(time)),
        Err(error) => bail!("{error}, or give off or always"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_is_found_by_its_number_or_its_name() {
        let names = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("3", names.path().join("web")).unwrap();
        let find = |guest| guest_number(guest, names.path()).ok();

        assert_eq!(["16", "web"].map(find), [Some(16), Some(3)]);
        assert_eq!(["", "0", "17", "db", "./web"].map(find), [None; 5]);
    }
}
