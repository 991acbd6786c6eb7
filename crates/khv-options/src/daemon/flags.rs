//! The part of the command line that all daemons share.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum};
use khv_abi::MAX_SLOTS;
use khv_client::{Error, GuestRef, Result, paths};

use crate::library::BY_HAND;

const WHOM: &str = "Whom to serve";
const REAL_TIME: &str = "Real time";
const PROCESS: &str = "The process";
/// The size of the C library's `cpu_set_t`, in bits.
const MOST_CPUS: usize = 1024;

/// How much to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[expect(missing_docs, reason = "clap would show a line for each")]
pub enum LogLevel {
    Off,
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

// Not a doc comment, which clap would take for the program's description.
#[allow(missing_docs)]
#[derive(Args, Clone, Debug)]
#[non_exhaustive]
pub struct Flags {
    /// Serve the KHV guest with this number or name
    #[arg(long, value_name = "N", help_heading = WHOM)]
    #[arg(conflicts_with_all = ["socket_path", "fd", "client"])]
    pub guest: Option<String>,

    /// The guest's slot to take, from 0 to 15 [default: the one held before, or the first free]
    #[arg(long, value_name = "N", help_heading = WHOM, requires = "guest")]
    #[arg(conflicts_with_all = ["socket_path", "fd"], value_parser = within(0..=MAX_SLOTS as u32 - 1))]
    pub slot: Option<u32>,

    /// Serve vhost-user frontends, one after another, at this Unix socket
    #[arg(long, value_name = "PATH", help_heading = WHOM)]
    pub socket_path: Option<PathBuf>,

    /// Connect to --socket-path instead of listening, and again whenever the frontend leaves
    #[arg(long, help_heading = WHOM, requires = "socket_path", conflicts_with = "fd")]
    pub client: bool,

    /// Serve vhost-user on this inherited socket, listening or connected
    #[arg(long, value_name = "N", help_heading = WHOM, conflicts_with = "socket_path")]
    #[arg(value_parser = within(0..=RawFd::MAX))]
    pub fd: Option<RawFd>,

    /// Pin the workers to these CPUs in turn, such as 2 or 2-3,6
    #[arg(long, value_name = "LIST", help_heading = REAL_TIME, value_parser = parse_cpus)]
    pub cpu: Option<Box<[usize]>>,

    /// Run the workers under SCHED_FIFO at this priority, from 1 to 99
    #[arg(long, value_name = "N", help_heading = REAL_TIME, value_parser = within(1..=99u8))]
    pub rt_priority: Option<u8>,

    /// How long an idle worker may poll before it sleeps: off, a time, or always [default: 100us]
    #[arg(long, value_name = "TIME", help_heading = REAL_TIME, value_parser = parse_poll)]
    #[arg(num_args = 0..=1, default_missing_value = "always")]
    pub poll: Option<Duration>,

    /// Keep the daemon's memory, and the guest's, in RAM
    #[arg(long, alias = "mlock", help_heading = REAL_TIME)]
    pub lock_memory: bool,

    /// Confine the daemon with seccomp and Landlock, and drop its capabilities
    #[arg(long, value_name = "on|off", help_heading = PROCESS, default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub sandbox: bool,

    /// How much to log to standard error. `khv run` makes the default warn
    #[arg(long, value_name = "LEVEL", help_heading = PROCESS, default_value = "info", ignore_case = true)]
    pub log_level: LogLevel,

    /// The control socket, or off [default: /run/khv/GUEST/SLOT.sock, or SOCKET-PATH.ctl]
    #[arg(long, value_name = "PATH", help_heading = BY_HAND)]
    pub control: Option<PathBuf>,

    /// Describe this backend in JSON, and exit
    #[arg(long, help_heading = BY_HAND)]
    print_capabilities: bool,
}

impl Flags {
    /// The guest as `--guest` names it, if that is given.
    pub fn guest_ref(&self) -> Result<Option<GuestRef>> {
        self.guest.as_deref().map(str::parse).transpose()
    }

    /// The number of the guest that `--guest` names, if it is given.
    pub fn guest(&self) -> Result<Option<u32>> {
        self.guest_ref()?.as_ref().map(paths::resolve).transpose()
    }

    /// `--socket-path`, if it is given.
    pub fn socket_path(&self) -> Option<&Path> {
        self.socket_path.as_deref()
    }

    /// Refuses a CPU that this machine does not have. One that is offline may come back.
    pub fn check_machine(&self) -> Result<()> {
        let exists =
            |cpu: &&usize| Path::new(&format!("/sys/devices/system/cpu/cpu{cpu}")).exists();
        match self.cpu.iter().flatten().find(|cpu| !exists(cpu)) {
            Some(cpu) => {
                Err(Error::invalid(format!("there is no CPU {cpu}"))
                    .remedy("`lscpu -e` lists them"))
            }
            None => Ok(()),
        }
    }
}

/// A parser of whole numbers in `range`.
pub fn within<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T> + Clone
where
    T: FromStr + PartialOrd + Display + Clone,
{
    move |text| {
        let number = text
            .trim()
            .parse()
            .ok()
            .filter(|number| range.contains(number));
        let (least, most) = (range.start(), range.end());
        number.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a whole number from {least} to {most}"
            ))
        })
    }
}

fn parse_cpus(text: &str) -> Result<Box<[usize]>> {
    Ok(khv_units::parse_list(text, MOST_CPUS)?.into())
}

/// Zero is off, and [`Duration::MAX`] is always.
fn parse_poll(text: &str) -> Result<Duration> {
    match text.to_lowercase().as_str() {
        "always" | "true" => Ok(Duration::MAX),
        "false" => Ok(Duration::ZERO),
        _ => khv_units::parse_duration(text)
            .map_err(|error| Error::from(error).remedy("or give off or always")),
    }
}
