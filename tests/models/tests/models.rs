//! Each model holds in every interleaving, and fails without any one of its guards.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

fn run(command: &mut Command, dir: &Path) -> String {
    let output = command.current_dir(dir).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed\n{text}");
    text
}

fn path(model: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(model)
}

/// The verifier's report.
fn verify(model: &str, switch: Option<&str>) -> String {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let define = switch.map(|switch| format!("-D{switch}"));
    run(
        Command::new("spin").args(define).arg("-a").arg(path(model)),
        dir,
    );
    let compile = ["-w", "-DSAFETY", "-o", "pan", "pan.c"];
    run(Command::new("gcc").args(compile), dir);
    run(Command::new(dir.join("pan")).arg("-w20"), dir)
}

fn check(model: &str) {
    let report = verify(model, None);
    println!("{report}");
    assert!(report.contains("errors: 0\n") && !report.contains("too small"));
    assert!(!report.contains("Search not completed"));

    let source = fs::read_to_string(path(model)).unwrap();
    let words = source.split_whitespace();
    let switches = BTreeSet::from_iter(words.filter(|word| word.starts_with("WITHOUT_")));
    assert!(!switches.is_empty());
    for switch in switches {
        let report = verify(model, Some(switch));
        let verdict = report.lines().next().unwrap_or_default();
        println!("{switch}: {verdict}");
        assert!(
            verdict.contains("assertion violated") || verdict.contains("invalid end state"),
            "{model} holds {switch}\n{report}"
        );
    }
}

#[test]
fn no_notify_or_interrupt_is_lost_even_if_the_daemon_is_killed() {
    check("notify.pml");
}

#[test]
fn every_access_is_answered_and_a_missed_write_resets_the_device() {
    check("access.pml");
}

#[test]
fn harts_change_hands_with_no_deadlock_or_lost_kick() {
    check("harts.pml");
}
