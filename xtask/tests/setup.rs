//! `xtask/setup.sh`, on a machine whose installers are stand-ins that only make files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;
use xtask::command::Run;
use xtask::{files, workspace};

const FAILS: &str = "exit 1";
const RUSTUP: &str = r#"mkdir -p "$HOME/sysroot/lib/rustlib/$3""#;
const MICROMAMBA: &str = r#"until [ "$1" = --prefix ]; do shift; done
    mkdir -p "$2/lib/rustlib/src/rust/library"; echo "$3" >"$2/package""#;

struct Machine(TempDir);

impl Machine {
    fn with(rustup: &str, micromamba: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let rustc = r#"[ "$1" = --version ] && echo rustc 1.2.3 || echo "$HOME/sysroot""#;
        let logged = |name, script| (name, format!("echo {name} >>\"$HOME/calls\"\n{script}"));
        for (name, script) in [
            ("rustc", rustc.into()),
            logged("rustup", rustup),
            logged("micromamba", micromamba),
            logged("cargo", r#"test "$1" = install"#),
        ] {
            let path = home.path().join("bin").join(name);
            files::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
            fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
        }
        Self(home)
    }

    /// Runs the script with the machine's folder as its last argument, and names the installers that it ran.
    fn set_up(&self, args: &[&str]) -> anyhow::Result<String> {
        let home = self.0.path();
        files::write(&home.join("calls"), "")?;
        Command::new(workspace::path("xtask/setup.sh"))
            .args(args)
            .arg(home)
            .env("HOME", home)
            .env("PATH", format!("{}/bin:/usr/bin:/bin", home.display()))
            .capture()?;
        Ok(fs::read_to_string(home.join("calls"))?)
    }

    fn has(&self, path: &str) -> bool {
        self.0.path().join(path).exists()
    }
}

/// One test, as a program cannot be run while another thread's child still has it open for writing.
#[test]
fn each_tool_comes_from_its_first_source_that_works() {
    let target = ["target", "riscv"];
    let machine = Machine::with(RUSTUP, MICROMAMBA);
    assert_eq!(machine.set_up(&target).unwrap(), "rustup\n");
    assert_eq!(machine.set_up(&target).unwrap(), "");
    assert_eq!(machine.set_up(&["cargo-deny"]).unwrap(), "micromamba\n");

    let machine = Machine::with(FAILS, MICROMAMBA);
    assert_eq!(machine.set_up(&target).unwrap(), "rustup\nmicromamba\n");
    assert!(machine.has("sysroot/lib/rustlib/src/rust/library"));
    let package = fs::read(machine.0.path().join("rust-src-1.2.3/package"));
    assert_eq!(package.unwrap(), b"rust-src=1.2.3\n");
    assert_eq!(machine.set_up(&target).unwrap(), "");

    let machine = Machine::with(FAILS, FAILS);
    let refusal = machine.set_up(&target).unwrap_err().to_string();
    assert!(refusal.contains("make one of them work"), "{refusal}");
    assert!(
        !machine.has("no-rustup-targets-1.2.3"),
        "rustup is tried again"
    );
    assert_eq!(
        machine.set_up(&["cargo-deny"]).unwrap(),
        "micromamba\ncargo\n"
    );
}
