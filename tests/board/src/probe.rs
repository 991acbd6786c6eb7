//! Running the probe, the test guest in `tests/guests`.

use crate::{Board, quote};

impl Board {
    /// Creates a probe with 16 MiB, unless `flags` for `khv create` say otherwise. Once started, it
    /// runs the scenarios, which are separated by spaces, and powers off.
    #[track_caller]
    pub fn create_probe(&self, id: u32, flags: &str, scenarios: &str) {
        let words = scenarios.split(' ').map(|name| format!("probe={name}"));
        let append = quote(&words.collect::<Vec<_>>().join(" "));
        let memory = if flags.contains("--memory ") {
            ""
        } else {
            "--memory 16M"
        };
        self.sh(&format!(
            "khv create {id} {memory} {flags} {} --kernel /usr/share/khv/tests/probe --append {append}",
            self.kind.get().flags()
        ));
    }

    /// Starts a probe, asserts that it powers off, destroys it, and returns its log.
    #[track_caller]
    pub fn finish_probe(&self, id: u32) -> String {
        self.sh(&format!(
            "khv start {id}; khv wait {id}; khv logs {id}; khv destroy {id}"
        ))
    }

    /// Creates a probe as guest 1, and finishes it.
    #[track_caller]
    pub fn probe(&self, flags: &str, scenarios: &str) -> String {
        self.create_probe(1, flags, scenarios);
        self.finish_probe(1)
    }

    /// Waits until a guest's log holds `text`.
    #[track_caller]
    pub fn wait_for_log(&self, id: u32, text: &str) {
        self.wait_until(&format!("khv logs {id} | grep -qF -- {}", quote(text)));
    }

    /// Starts a daemon for slot 0 of a guest, waits until it serves, and returns its process ID.
    #[track_caller]
    pub fn serve(&self, id: u32, daemon: &str) -> u32 {
        let pid = self.sh(&format!(
            "{daemon} --guest {id} --slot 0 >/dev/null &
             await 'khv stats {id} --json | grep -q queues'
             echo $!"
        ));
        pid.trim().parse().unwrap()
    }

    /// One of the totals of `khv stats`.
    #[track_caller]
    pub fn total(&self, id: u32, name: &str) -> u64 {
        self.json(&format!("khv stats {id} --json"))[name]
            .as_u64()
            .unwrap()
    }
}
