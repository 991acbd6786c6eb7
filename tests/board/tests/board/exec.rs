//! `cargo xtask exec`, as a user types it.

use std::fs;
use std::process::Output;

use khv_board_tests::Turn;
use xtask::workspace::cargo;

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
