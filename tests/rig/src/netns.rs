//! Running a test where it cannot touch the machine's network.

use std::env;
use std::process::Command;

use crate::process::die_with_parent;
use crate::sh;

const INSIDE: &str = "KHV_RIG_IN_NAMESPACE";

/// Runs `body` as root of a new network namespace that has only `lo`, and its own /sys.
///
/// Make this the whole of a `#[test]`, or of a benchmark's `main`. An ordinary user needs a user
/// namespace too, which a process with threads cannot enter, so the program is run again under
/// `unshare`, for this one test.
pub fn in_network_namespace(body: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        sh("mount -t sysfs sysfs /sys; ip link set lo up");
        return body();
    }
    let mut command = Command::new("unshare");
    die_with_parent(&mut command)
        .env(INSIDE, "1")
        .args(["--net", "--mount"]);
    if !nix::unistd::geteuid().is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    command.arg(env::current_exe().expect("this program's path"));

    // The test harness names each thread after its test.
    match std::thread::current()
        .name()
        .expect("the test's own thread")
    {
        "main" => {
            let status = command
                .args(env::args_os().skip(1))
                .status()
                .expect("run unshare");
            assert!(status.success(), "in its namespace: {status}");
        }
        test => {
            command.args([test, "--exact", "--include-ignored", "--nocapture"]);
            let output = command.output().expect("run unshare");
            let stdout = String::from_utf8_lossy(&output.stdout);
            print!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
            assert!(
                output.status.success(),
                "in its namespace: {}",
                output.status
            );
            assert!(stdout.contains(" 1 passed"), "no test is named {test}");
        }
    }
}
