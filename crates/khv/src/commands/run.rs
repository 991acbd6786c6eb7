//! `khv run`.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use khv::config::{self, Config, Device};
use khv::run::{End, supervise};
use khv::signals::{ENDING, Signals};
use khv::{Board, Boot, Guest, Policy, Result, Spec, State, Stopped, note};

use super::check::report;
use super::create::GuestOptions;
use super::logs::{LOG_INTERVAL, print_new};
use super::relay::{Event, Relay};
use super::{Outcome, life};

#[derive(clap::Args)]
#[command(
    after_help = "Options override the file. On the console, Ctrl-C goes to the guest and \
    Ctrl-] ends the run.\nExit status: as for `khv wait`, and 0 after a signal."
)]
pub struct Run {
    /// The guest's file (docs/guest-toml.md)
    #[arg(required_unless_present = "kernel")]
    file: Option<PathBuf>,
    /// The kernel. Without a file, an initrd.img beside it is used too
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    #[command(flatten)]
    options: GuestOptions,
    #[command(flatten)]
    devices: DeviceOptions,
    /// What follows a reboot [default: restart]
    #[arg(long, value_name = "POLICY")]
    on_reboot: Option<Policy>,
    /// What follows a crash [default: stop]
    #[arg(long, value_name = "POLICY")]
    on_crash: Option<Policy>,
    /// Leave the terminal alone: `khv console` and `khv logs` still work
    #[arg(long)]
    no_console: bool,
}

#[derive(clap::Args)]
struct DeviceOptions {
    /// Add a disk. Without a file, the first is the guest's root unless --append has a root=
    #[arg(long, value_name = "FILE")]
    disk: Vec<String>,
    /// The format of each --disk, which is never guessed [default: raw]
    #[arg(long, value_parser = ["raw", "qcow2"], requires = "disk")]
    format: Option<String>,
    /// A backing file that the guest's qcow2 disks may name, or a folder of them
    #[arg(long, value_name = "PATH")]
    backing: Vec<String>,
    /// Add a network interface on this tap
    #[arg(long, value_name = "NAME")]
    tap: Vec<String>,
    /// Share this folder with the guest
    #[arg(long, value_name = "DIR")]
    share: Vec<String>,
}

impl Run {
    pub fn run(self) -> Outcome {
        let attached = !self.no_console;
        let label = self
            .file
            .as_ref()
            .map_or("the guest".into(), |file| file.display().to_string());
        let guests = match self.config() {
            Ok(config) => [(label, config)],
            Err(mistakes) => return report(&mistakes),
        };
        let board = Board::open()?;
        let problems = config::check(&guests, Some(&board))?;
        if !problems.is_empty() {
            return report(&problems);
        }
        let [(_, config)] = &guests;

        // From before the guest exists, so that no signal can leave it behind.
        let ending = Signals::catch(ENDING)?;
        let guest = board.create(&config.guest())?;
        let title = board.title(guest.number());
        let end = match attached {
            true => with_console(&guest, config, &title, || {
                supervise(&board, &guest, config, &ending)
            }),
            false => supervise(&board, &guest, config, &ending),
        };
        conclude(&board, guest, &title, end)
    }

    fn config(self) -> std::result::Result<Config, Vec<khv::Error>> {
        let mut config = match &self.file {
            Some(file) => Config::read(file)?,
            None => Config::new(Spec::new(Boot::new(""))),
        };
        let spec = &mut config.spec;
        spec.boot.kernel = self.kernel.unwrap_or(spec.boot.kernel.clone());
        spec.on_reboot = self.on_reboot.unwrap_or(spec.on_reboot);
        spec.on_crash = self.on_crash.unwrap_or(spec.on_crash);
        self.options.apply(spec);
        if self.file.is_none() {
            complete(&mut spec.boot, self.devices.disk.first());
        }
        self.devices
            .apply(&mut config)
            .map_err(|error| vec![error])?;
        Ok(config)
    }
}

impl DeviceOptions {
    fn apply(&self, config: &mut Config) -> Result<()> {
        let is_disk = |device: &&mut Device| device.kind.table == "disk";
        let of_the_file = config.devices.iter_mut().filter(is_disk).count();
        for (table, values) in [
            ("disk", &self.disk),
            ("net", &self.tap),
            ("share", &self.share),
        ] {
            values.iter().try_for_each(|it| config.add(table, it))?;
        }
        let mut any_qcow2 = false;
        for (index, disk) in config.devices.iter_mut().filter(is_disk).enumerate() {
            if let Some(format) = self.format.as_ref().filter(|_| index >= of_the_file) {
                disk.give("format", format)?;
            }
            if disk.get("format") == Some("qcow2") {
                any_qcow2 = true;
                (self.backing.iter()).try_for_each(|path| disk.give("backing", path))?;
            }
        }
        if !self.backing.is_empty() && !any_qcow2 {
            return Err(
                khv::Error::new("--backing is given, and no disk is a qcow2 image")
                    .remedy("add --format qcow2"),
            );
        }
        config.arrange()
    }
}

/// Destroys a supervised guest unless it is to be kept, and says how it ended.
pub fn conclude(board: &Board, guest: Guest, title: &str, end: Result<End>) -> Outcome {
    let number = guest.number();
    if let Ok(End {
        state, keep: true, ..
    }) = end
    {
        note(format!(
            "{title} {state}, and is kept\n  `khv dump {number} core` saves it, and `khv destroy {number}` ends it"
        ));
        return Ok(life::exit_code(state));
    }
    if guest.state()? != State::Destroyed {
        // A `khv destroy` that has stopped the guest may still be at work, and finish first.
        let watcher = guest.reopen();
        let remains = |guest: khv::Guest| guest.state().is_ok_and(|it| it != State::Destroyed);
        if let Err(error) = life::destroy(board, guest)
            && watcher.is_ok_and(remains)
        {
            return Err(error);
        }
    }
    match end? {
        End { asked: true, .. }
        | End {
            state: State::Stopped(Stopped::PowerOff),
            ..
        } => Ok(ExitCode::SUCCESS),
        End { state, .. } => {
            note(format!("{title} {state}"));
            Ok(life::exit_code(state))
        }
    }
}

/// Fills in what a kernel and a disk alone leave unsaid, and says so.
fn complete(boot: &mut Boot, disk: Option<&String>) {
    // Whoever names an initrd may mean it for the whole system, and the disk for data.
    let is_root = disk.is_some_and(|disk| boot.initrd.is_none() || holds_ext4(disk));
    if is_root
        && !boot
            .append
            .split_whitespace()
            .any(|word| word.starts_with("root="))
    {
        boot.append.insert_str(0, "root=/dev/vda rw ");
        note("taking the first disk for the root: root=/dev/vda rw");
    }
    let beside = initrd_beside(&boot.kernel).filter(|initrd| initrd.is_file());
    if let Some(initrd) = beside.filter(|_| boot.initrd.is_none()) {
        note(format!("taking {} for the initrd", initrd.display()));
        boot.initrd = Some(initrd);
    }
}

fn holds_ext4(disk: &str) -> bool {
    let mut magic = [0; 2];
    Path::new(disk).is_file()
        && File::open(disk).is_ok_and(|file| file.read_exact_at(&mut magic, 0x438).is_ok())
        && magic == [0x53, 0xef]
}

/// `initrd.img` for `Image`, and `initrd.img-6.12` for `vmlinux-6.12`, as Debian names them.
fn initrd_beside(kernel: &Path) -> Option<PathBuf> {
    let name = kernel.file_name()?.to_str()?.trim_end_matches(".gz");
    let version = ["Image", "vmlinux", "vmlinuz"]
        .iter()
        .find_map(|stem| name.strip_prefix(stem))?;
    Some(kernel.with_file_name(format!("initrd.img{version}")))
}

/// Shows the guest's log and console while `work` runs. That is on a thread of its own, so that a
/// reader who does not read cannot hold up the supervision.
fn with_console(
    guest: &Guest,
    config: &Config,
    title: &str,
    work: impl FnOnce() -> Result<End>,
) -> Result<End> {
    let on_socket = |table: &&str| {
        config
            .devices
            .iter()
            .any(|device| device.kind.table == *table)
    };
    let append = &config.spec.boot.append;
    // The kernel then prints its log there too.
    let kernel_console = [("console=hvc", "console"), ("console=ttyS", "uart")]
        .into_iter()
        .find(|(word, table)| append.contains(word) && on_socket(table));
    let name = kernel_console
        .map(|(_, table)| table)
        .or(["console", "uart"].into_iter().find(on_socket));
    let relay = name
        .map(|name| Relay::new(khv_daemon::run_dir(guest.number()).join(name)))
        .transpose()?;
    if relay.as_ref().is_some_and(Relay::is_interactive) {
        note(format!("on the console of {title}; Ctrl-] stops the guest"));
    }

    let (guest, (done, working)) = (guest.reopen()?, UnixStream::pair()?);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if let Err(error) = show(&guest, relay, kernel_console.is_none(), &done)
                && guest.state() != Ok(State::Destroyed)
            {
                note(error);
            }
        });
        let end = work();
        drop(working);
        end
    })
}

fn show(guest: &Guest, mut relay: Option<Relay>, with_log: bool, done: &UnixStream) -> Result<()> {
    let mut log = guest.log();
    let is_done = |timeout: Duration| {
        let mut fds = [rustix::event::PollFd::new(
            done,
            rustix::event::PollFlags::IN,
        )];
        khv::poll(&mut fds, Some(timeout)).map(|()| !fds[0].revents().is_empty())
    };
    loop {
        let event = match &mut relay {
            Some(relay) => relay.step(guest, &[done.as_fd()], Some(LOG_INTERVAL))?,
            None => Event::Nothing,
        };
        let last = is_done(if relay.is_some() {
            Duration::ZERO
        } else {
            LOG_INTERVAL
        })?;
        if event == Event::Escape {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::INT)?;
        }
        if event == Event::OutputClosed || with_log && !print_new(&mut log)? {
            return Ok(());
        }
        if last {
            return relay.iter_mut().try_for_each(Relay::drain);
        }
    }
}
