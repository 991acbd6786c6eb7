//! Finds daemons that are on their way to a guest, so that a start can wait for them.
//!
//! After `khv-blk --guest 1 ... &`, the shell may run `khv start 1` before its other child has
//! attached, or even become khv-blk. The module cannot know of that child, but /proc does. A daemon
//! is known by its `--guest`, whatever its program is called. A supervisor needs none of this,
//! because its daemons tell it when they are ready.

use std::collections::HashSet;
use std::fs;

/// The bits of a process's flags that matter here, from Linux's include/linux/sched.h.
const PF_FORKNOEXEC: u64 = 0x40;
const PF_KTHREAD: u64 = 0x20_0000;
/// A process that has computed for this many hundredths of a second is no mere launcher.
const LAUNCH_TICKS: u64 = 200;
/// How often one search lists the processes, on a machine where new ones never stop coming.
const LISTINGS: usize = 8;

/// What to look for.
#[derive(Clone, Copy, Debug)]
pub struct Search<'a> {
    /// The guest's number and name, as `--guest` may give them.
    pub guest: &'a [String],
    /// Processes that already serve it.
    pub attached: &'a [u32],
    /// No process older than this one can be its daemon.
    pub after: u32,
}

impl Search<'_> {
    /// A process that is, or may be about to become, one of the guest's daemons.
    pub fn find(&self) -> Option<u32> {
        let me = std::process::id();
        // Process IDs grow until they wrap around. Skipping the older ones keeps a start quick.
        let floor = if me > self.after { self.after } else { 0 };
        let list = || {
            let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
            let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            pids.filter(|pid| *pid > floor && *pid != me && !self.attached.contains(pid))
                .collect()
        };
        first(list, |pid| self.is_pending(pid).unwrap_or(false))
    }

    fn is_pending(&self, pid: u32) -> Option<bool> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name in brackets may hold anything. proc(5) numbers the fields; the state is the third.
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let (state, flags) = (*fields.first()?, field(9)?);
        if flags & PF_KTHREAD != 0 || !matches!(state, "R" | "D" | "S") {
            return Some(false);
        }
        let launching = state != "S" && field(14)? + field(15)? < LAUNCH_TICKS;
        if flags & PF_FORKNOEXEC != 0 && launching {
            return Some(true);
        }
        let line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let line = String::from_utf8_lossy(&line);
        let words: Vec<_> = line.split_terminator('\0').collect();
        if self.is_daemon(&words) {
            // One that sleeps beside a child is a wrapper, such as `timeout` or `sudo`.
            let children = fs::read(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
            return Some(flags & PF_FORKNOEXEC == 0 && (launching || children.is_empty()));
        }
        // In the middle of exec a process has no words. `sh -c` has the daemon's in one of its own,
        // and either becomes the daemon or sleeps once it has forked it.
        let words: Vec<_> = line.split(['\0', ' ']).collect();
        Some(launching && (line.is_empty() || self.is_daemon(&words)))
    }

    fn is_daemon(&self, words: &[&str]) -> bool {
        let is_guest = |word: &str| self.guest.iter().any(|guest| guest == word);
        (0..words.len()).any(|at| match words[at..] {
            ["--guest", guest, ..] => is_guest(guest),
            // `khv attach` takes its guest without a flag.
            ["attach", ref rest @ ..] => {
                rest.iter().any(|word| is_guest(word))
                    && rest
                        .iter()
                        .any(|word| word.starts_with("--share") || word.starts_with("--vhost-user"))
            }
            _ => words[at].strip_prefix("--guest=").is_some_and(is_guest),
        })
    }
}

/// The first process that is `pending`. A launcher may fork after it is listed, and be asleep by its
/// turn. So the search ends only with a listing that has nobody new.
fn first(mut list: impl FnMut() -> Vec<u32>, pending: impl Fn(u32) -> bool) -> Option<u32> {
    let mut seen = HashSet::new();
    (0..LISTINGS)
        .map(|_| Vec::from_iter(list().into_iter().filter(|pid| seen.insert(*pid))))
        .take_while(|new| !new.is_empty())
        .flatten()
        .find(|pid| pending(*pid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemon_that_is_forked_during_the_search_is_found() {
        let mut listings = [vec![10], vec![10, 11], vec![10, 12]].into_iter();
        let found = first(|| listings.next().unwrap(), |pid| pid == 12);
        assert_eq!(found, Some(12));
    }

    #[test]
    fn a_search_ends_when_nobody_is_new_or_somebody_always_is() {
        for (step, listings) in [(0, 2), (1, LISTINGS as u32)] {
            let mut count = 0;
            let list = || {
                count += 1;
                vec![count * step]
            };
            assert_eq!(first(list, |_| false), None);
            assert_eq!(count, listings);
        }
    }
}
