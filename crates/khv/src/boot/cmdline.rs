//! The kernel's command line: KHV's defaults, then the user's text, which wins by coming later.

use khv_abi::MAX_GUEST_HARTS;
use khv_client::{Error, Result};

/// Linux's `COMMAND_LINE_SIZE` on RISC-V, less the closing NUL. It cuts off the rest in silence.
const LINUX_LIMIT: usize = 1023;
/// A script is kept in the guest's record, which has room for this much and two paths.
const SCRIPT_LIMIT: usize = 48 << 10;

/// The log goes to the firmware's ring, which needs no daemon.
const LOG: &str = "earlycon=sbi keep_bootcon";
/// The same, where the firmware's 16550 writes to that ring. It takes over from the early console.
const LOG_AND_CONSOLE: &str = "earlycon=sbi console=ttyS0";
/// A panic becomes a warm reboot, which the firmware reports as a crash.
const DEFAULTS: &str = "printk.devkmsg=on panic=-1 reboot=panic_warm";
/// Keeps systemd and the sample guest from offering a login where nobody can type.
const NO_LOGIN: &str = "systemd.mask=serial-getty@ttyS0.service";

/// What goes under `/chosen`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandLine {
    /// For `bootargs`.
    pub bootargs: String,
    /// For `khv,run`: the value of a `khv.run=` that is too long for `bootargs`.
    pub script: Option<String>,
}

impl CommandLine {
    /// The command line of a guest that boots with `harts` harts.
    pub fn new(append: &str, harts: u32) -> Result<Self> {
        Self::for_linux(LOG, append, harts)
    }

    /// The same, for a guest whose /dev/console is the firmware's 16550.
    pub fn with_console(append: &str, harts: u32, takes_keys: bool) -> Result<Self> {
        let plain = Self::for_linux(LOG_AND_CONSOLE, append, harts)?;
        let without_login =
            Self::for_linux(&format!("{LOG_AND_CONSOLE} {NO_LOGIN}"), append, harts);
        Ok(without_login.ok().filter(|_| !takes_keys).unwrap_or(plain))
    }

    /// The user's text alone.
    pub fn unchanged(append: &str) -> Result<Self> {
        match one_line(append)?.trim() {
            long if long.len() > SCRIPT_LIMIT => Err(Error::invalid(format!(
                "the command line has {} bytes, and the limit is {SCRIPT_LIMIT}",
                long.len()
            ))
            .remedy("shorten it")),
            line => Ok(Self {
                bootargs: line.into(),
                script: None,
            }),
        }
    }

    fn for_linux(log: &str, append: &str, harts: u32) -> Result<Self> {
        let mut append = one_line(append)?;
        // Virtio devices reach all of the guest's memory, so a bounce buffer would only take 64 MiB
        // of it. A later `swiotlb=` cannot undo this one.
        let swiotlb = if word(&append, "swiotlb=").is_none() {
            " swiotlb=noforce"
        } else {
            ""
        };
        let defaults = |harts: u32| format!("{log} {DEFAULTS}{swiotlb} maxcpus={harts} ");

        // What fits now must still fit after a resize.
        let room = LINUX_LIMIT - defaults(MAX_GUEST_HARTS).len();
        let mut script = None;
        if append.trim().len() > room
            && let Some(range) = word(&append, "khv.run=")
        {
            let value = &append[range.start + "khv.run=".len()..range.end];
            if value.len() > SCRIPT_LIMIT {
                return Err(Error::invalid(format!(
                    "khv.run= has {} bytes, and the limit is {SCRIPT_LIMIT}",
                    value.len()
                ))
                .remedy("put the script on the guest's disk or in its initrd"));
            }
            script = Some(value.to_owned());
            append.replace_range(range, "");
        }
        let append = append.trim();
        if append.len() > room {
            return Err(Error::invalid(format!(
                "the command line has {} bytes, and Linux would cut it off after {room}",
                append.len()
            ))
            .remedy("shorten it, or move options into a bootconfig in the initrd"));
        }
        Ok(Self {
            bootargs: (defaults(harts) + append).trim_end().into(),
            script,
        })
    }
}

/// A line break is a space to whoever wrote a long line over several.
fn one_line(text: &str) -> Result<String> {
    let line = text.replace("\r\n", " ").replace(['\n', '\r', '\t'], " ");
    match line.chars().find(|c| c.is_control()) {
        Some(control) => Err(Error::invalid(format!(
            "the command line holds the character {control:?}"
        ))
        .remedy("remove it")),
        None => Ok(line),
    }
}

/// Whether the user has told Linux where its console is.
pub(crate) fn names_console(append: &str) -> bool {
    append
        .split_whitespace()
        .any(|word| word.starts_with("console="))
}

/// Where the first word that starts with `prefix` is.
pub(crate) fn word(line: &str, prefix: &str) -> Option<std::ops::Range<usize>> {
    let mut start = 0;
    line.split(' ').find_map(|word| {
        let range = start..start + word.len();
        start = range.end + 1;
        word.starts_with(prefix).then_some(range)
    })
}
