//! A switch's process, and its ports.

use std::path::PathBuf;
use std::process::Command;

use khv_client::control;
use khv_daemon::Value;
use khv_rig::Process;
use tempfile::TempDir;

use super::Daemon;

pub struct Switch {
    pub process: Process,
    pub socket: PathBuf,
    command: Command,
    _folder: TempDir,
}

impl Switch {
    pub fn start(arguments: &str) -> Self {
        Self::start_with(arguments, |command| command)
    }

    pub fn start_with(arguments: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("switch.sock");
        let mut command = Command::new(khv_rig::bench::program(env!("CARGO_BIN_EXE_khv-net")));
        command.arg("--switch").arg(&socket);
        let mut process = Process::spawn(adjust(command.args(arguments.split_whitespace())));
        process.wait_for("an answer", |_| control::stats(&socket).ok());
        Self {
            process,
            socket,
            command,
            _folder: folder,
        }
    }

    /// The arguments of a port that also has these.
    pub fn arguments(&self, others: &str) -> String {
        format!("--switch {} {others}", self.socket.display())
    }

    pub fn port(&self, arguments: &str) -> Daemon {
        Daemon::start(&self.arguments(arguments))
    }

    /// A port whose address is 02:00:00:00:00 and `number`.
    pub fn numbered_port(&self, number: u8) -> Daemon {
        self.port(&format!("--mac 02:00:00:00:00:{number:02x}"))
    }

    /// Runs the same command again, after the process has ended.
    pub fn start_again(&mut self) {
        self.process = Process::spawn(&mut self.command);
        self.process
            .wait_for("an answer", |_| control::stats(&self.socket).ok());
    }

    pub fn stats(&self) -> Value {
        control::stats(&self.socket).unwrap().device.take()
    }
}
