//! QEMU's command line, and its process.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::device_tree::{self, INITRD};
use super::{Config, Interrupts, Layout, Parts};
use crate::command::{Run, tool};
use crate::files;

/// A running QEMU, which ends when this is dropped or our process dies.
pub struct Qemu {
    process: Child,
    _parent: mpsc::Sender<()>,
    /// Reaches the agent in the root.
    pub agent: UnixStream,
    /// Reaches QEMU's monitor (QMP).
    pub monitor: UnixStream,
    /// Receives the serial port's output, and QEMU's own.
    log: File,
}

impl Qemu {
    /// Starts the board, with its temporary files in `dir`.
    pub fn start(config: &Config, layout: &Layout, parts: &Parts, dir: &Path) -> Result<Self> {
        files::write(&dir.join("initrd"), &parts.initrd)?;
        machine(config, dir)
            .args(["-machine", "dumpdtb=board.dtb"])
            .capture()?;
        device_tree::extend(
            &dir.join("board.dtb"),
            config,
            layout,
            parts.initrd.len() as u64,
        )?;

        let mut qemu = machine(config, dir);
        qemu.arg("-bios")
            .arg(&parts.firmware)
            .arg("-kernel")
            .arg(&parts.kernel);
        qemu.args([
            "-dtb",
            "board.dtb",
            "-append",
            &command_line(config),
            "-no-reboot",
        ]);
        qemu.args([
            "-device",
            &format!("loader,file=initrd,addr={INITRD:#x},force-raw=on"),
        ]);
        let has_pci = config.interrupts != Interrupts::SifiveU;
        for (index, disk) in parts.disks.iter().enumerate().filter(|_| has_pci) {
            let file = disk.to_string_lossy().replace(',', ",,");
            qemu.args([
                "-drive",
                &format!("if=none,id=disk{index},format=raw,snapshot=on,file={file}"),
            ]);
            qemu.args([
                "-device",
                &format!("virtio-blk-pci,drive=disk{index},num-queues=1"),
            ]);
        }
        let ((agent, their_agent), (monitor, their_monitor)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        let inherited = [their_agent.as_raw_fd(), their_monitor.as_raw_fd()];
        qemu.args(["-chardev", &format!("socket,id=agent,fd={}", inherited[0])]);
        qemu.args([
            "-chardev",
            &format!("socket,id=monitor,fd={}", inherited[1]),
        ]);
        qemu.args(["-chardev", "file,id=serial,append=on,path=/dev/stderr"]);
        qemu.args(["-mon", "monitor,mode=control", "-serial", "chardev:serial"]);
        if has_pci {
            qemu.args(["-device", "virtio-serial-pci,max_ports=2"]);
            qemu.args(["-device", "virtserialport,chardev=agent,nr=1"]);
        } else {
            // Its second UART would drop bytes. This network leads nowhere else.
            qemu.args([
                "-nic",
                "user,restrict=on,guestfwd=tcp:10.0.2.100:1-chardev:agent",
            ]);
        }
        if config.terminal {
            qemu.args(["-chardev", "stdio,id=terminal,signal=off"]);
            qemu.args(["-device", "virtconsole,chardev=terminal,nr=0"]);
        } else {
            qemu.stdin(Stdio::null()).stdout(Stdio::null());
        }
        let log = File::options()
            .create(true)
            .read(true)
            .append(true)
            .open(dir.join("log"))?;
        qemu.stderr(log.try_clone()?);
        // SAFETY: the closure makes only async-signal-safe calls, and both sockets stay open until
        // QEMU has started.
        unsafe {
            qemu.pre_exec(move || {
                for fd in inherited {
                    fcntl(
                        BorrowedFd::borrow_raw(fd),
                        FcntlArg::F_SETFD(FdFlag::empty()),
                    )?;
                }
                Ok(set_pdeathsig(Signal::SIGTERM)?)
            })
        };

        // The death signal comes when the parent *thread* ends, and a test's thread may end before
        // its board does. So QEMU gets a parent of its own.
        let (report, started) = mpsc::channel::<io::Result<Child>>();
        let (parent, dismissed) = mpsc::channel();
        thread::spawn(move || {
            let _ = report.send(qemu.spawn());
            let _ = dismissed.recv();
        });
        let process = started
            .recv()?
            .context("cannot start qemu-system-riscv64")?;
        Ok(Self {
            process,
            _parent: parent,
            agent,
            monitor,
            log,
        })
    }

    /// What the serial port and QEMU itself have printed.
    pub fn log(&self) -> io::Result<Vec<u8>> {
        let mut text = vec![0; self.log.metadata()?.len() as usize];
        self.log.read_exact_at(&mut text, 0).map(|()| text)
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        // SIGTERM lets it restore the terminal.
        let _ = kill(Pid::from_raw(self.process.id() as i32), Signal::SIGTERM);
        let _ = self.process.wait();
    }
}

/// The part of the command line that shapes the device tree.
fn machine(config: &Config, dir: &Path) -> Command {
    let virt = |aia| {
        vec![
            format!("virt,acpi=off,aia={aia}"),
            "-cpu".into(),
            config.cpu.clone(),
        ]
    };
    let machine = match config.interrupts {
        Interrupts::Aplic => virt("aplic"),
        Interrupts::AplicImsic => virt("aplic-imsic"),
        Interrupts::Plic => virt("none"),
        Interrupts::SifiveU => vec!["sifive_u".into()],
    };
    let mut qemu = tool("qemu-system-riscv64");
    qemu.current_dir(dir)
        .args(["-nodefaults", "-display", "none"]);
    qemu.arg("-machine").args(machine);
    qemu.args([
        "-smp",
        &config.harts.to_string(),
        "-m",
        &format!("{}B", config.memory),
    ]);
    qemu.args(&config.qemu_args);
    qemu
}

fn command_line(config: &Config) -> String {
    // The kernel hands `khv_module` to xtask/root/init as a variable.
    let module = match (config.load_module, config.stock_firmware) {
        (false, _) => "skip",
        (true, true) => "try",
        (true, false) => "load",
    };
    let console = match config.interrupts {
        Interrupts::SifiveU => "ttySIF0",
        _ => "ttyS0",
    };
    format!(
        "console={console} loglevel=5 cryptomgr.notests khv_module={module} {}",
        config.append
    )
}
