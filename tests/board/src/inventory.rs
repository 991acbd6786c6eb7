//! What the board has lent out, for tests that show that nothing changed or that all came back.

use crate::Board;

impl Board {
    /// The guests, their devices, the clusters, the pool's free memory, and where each hart is.
    #[track_caller]
    pub fn inventory(&self) -> String {
        self.sh(
            "khv list; khv doctor | grep pool; khv harts; cat /sys/devices/system/cpu/online
                 khv cluster list; ls /dev/khv*",
        )
    }

    /// Asserts that a script fails, says each of `phrases` and a remedy, and changes nothing.
    #[track_caller]
    pub fn assert_refused(&self, script: &str, phrases: &[&str]) {
        let before = self.inventory();
        let output = self.try_sh(script);
        assert_eq!(output.status, 1, "{script}: {output:?}");
        for phrase in phrases.iter().chain(&["\n  "]) {
            assert!(
                output.stderr.contains(phrase),
                "{script}: no {phrase:?} in {output:?}"
            );
        }
        assert_eq!(self.inventory(), before, "{script} changed something");
    }

    /// A guest's state, or why it stopped if it has, as `khv show` gives them.
    #[track_caller]
    pub fn state(&self, guest: impl std::fmt::Display) -> String {
        let shown = self.json(&format!("khv show {guest} --json"));
        shown["stop_reason"]
            .as_str()
            .or(shown["state"].as_str())
            .unwrap()
            .into()
    }
}
