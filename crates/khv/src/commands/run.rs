//! `khv run`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use khv::config::{self, Config, Device, RunOptions};
use khv::supervise::{Children, Launcher, Source, Supervisor};
use khv::{Board, Boot, Error, Result};
use khv_options::library::disk::Format;
use khv_options::{Kind, disk};

use super::life::exit_code;
use super::output::{DONE, Outcome, note, report};
use super::runtime;
use super::screen::Screen;

#[derive(clap::Args, Clone)]
#[command(
    after_help = "Options override the file. On the console, Ctrl-C goes to the guest and \
    Ctrl-] ends the run.\nExit status: as for `khv wait`, and 0 after a signal."
)]
pub struct Run {
    /// The guest's file (docs/guest-toml.md). Without one, an initrd.img beside --kernel is used too
    #[arg(required_unless_present_any = ["kernel", "disk"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    options: RunOptions,
    #[command(flatten)]
    devices: DeviceOptions,
    /// Leave the terminal alone: `khv console` and `khv logs` still work
    #[arg(long)]
    no_console: bool,
    /// Pause it at its first instruction, for `khv gdb` or `khv resume`. Later boots do not wait
    #[arg(long)]
    wait: bool,
}

#[derive(clap::Args, Clone)]
struct DeviceOptions {
    /// Add a disk. With no kernel, the guest boots from it. With a kernel and no file, the first is
    /// the guest's root unless --append has a root=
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
    /// Add a network interface on this switch, which `khv-net --switch NAME` runs
    #[arg(long, value_name = "NAME")]
    switch: Vec<String>,
    /// Share this folder with the guest
    #[arg(long, value_name = "DIR")]
    share: Vec<String>,
    /// Give a cloud image this user data, on a disk that cloud-init finds
    #[arg(long, value_name = "FILE")]
    cloud_init: Option<String>,
}

impl Run {
    pub fn run(self) -> Outcome {
        let label = self
            .file
            .as_ref()
            .map_or("the guest".into(), |file| file.display().to_string());
        let config = match self.config() {
            Ok(config) => config,
            Err(mistakes) => return report(&mistakes),
        };
        let board = Board::open()?;
        let problems = config::check(&[(label, config.clone())], Some(&board), &[])?;
        if !problems.is_empty() {
            return report(&problems);
        }

        let (attached, wait, first) = (!self.no_console, self.wait, config.clone());
        // A pipe cannot be read again.
        let source: Source = match self.file.as_ref().is_some_and(|it| it.is_file()) {
            true => Arc::new(move || self.config()),
            false => Arc::new(move || Ok(first.clone())),
        };
        runtime::run(async |ending, out| {
            let title = config
                .spec
                .name
                .as_ref()
                .map_or("the guest".into(), |it| format!("guest {it}"));
            let screen = attached
                .then(|| Screen::new(&config, &title, out))
                .transpose()?;
            let guest = board.create(&config.guest())?;
            let number = guest.number();
            let mut supervisor =
                Supervisor::new(board, guest, config, source, Children::default(), ending)?;
            supervisor.starts_paused = wait;
            if wait {
                note(format!(
                    "{title} will wait for `khv gdb {number}` or `khv resume {number}`"
                ));
            }
            to_the_end(supervisor, screen).await
        })
    }

    fn config(&self) -> Result<Config, Vec<Error>> {
        let mut config = match &self.file {
            Some(file) => Config::read(file)?,
            None => self.options.start(),
        };
        let was_foreign = config.spec.boot.is_foreign();
        self.options.clone().apply(&mut config);
        // --machine virt, over a file that has not said so.
        if self.file.is_some()
            && !was_foreign
            && config.spec.boot.is_foreign()
            && config.uart().is_none()
        {
            config.devices.extend(Device::simple("uart", None));
        }
        if self.file.is_none() {
            config
                .devices
                .extend(Device::simple(config.usual_console(), None));
            if !config.spec.boot.is_foreign() {
                complete(&mut config.spec.boot, self.devices.disk.first());
            }
        }
        self.devices
            .apply(&mut config)
            .map(|()| config)
            .map_err(|error| vec![error])
    }
}

impl DeviceOptions {
    fn apply(&self, config: &mut Config) -> Result<()> {
        for (table, values) in [
            ("disk", &self.disk),
            ("net", &self.tap),
            ("share", &self.share),
        ] {
            for value in values {
                let mut device = Device::simple(table, Some(value))?;
                if let Some(format) = self.format.as_ref().filter(|_| table == "disk") {
                    device.set("format", &[format])?;
                }
                config.devices.push(device);
            }
        }
        for name in &self.switch {
            let kind = Kind::named("net").expect("KINDS has it");
            let settings = vec![("switch".into(), name.clone())];
            config.devices.push(Device::new(kind, settings)?);
        }
        if let Some(path) = &self.cloud_init {
            match config
                .devices
                .iter_mut()
                .find(|it| it.kind.table == "cloud_init")
            {
                Some(seed) => seed.set("path", &[path])?,
                None => config
                    .devices
                    .push(Device::simple("cloud_init", Some(path))?),
            }
        }
        let is_qcow2 = |it: &Device| {
            it.options()
                .is_some_and(|it: &disk::Options| it.config.format == Some(Format::Qcow2))
        };
        if !self.backing.is_empty() && !config.devices.iter().any(is_qcow2) {
            return Err(
                Error::invalid("--backing is given, and no disk is a qcow2 image")
                    .remedy("add --format qcow2"),
            );
        }
        for disk in config
            .devices
            .iter_mut()
            .filter(|it| is_qcow2(it) && !self.backing.is_empty())
        {
            let file = disk.clone();
            disk.set(
                "backing",
                &[
                    file.given("backing"),
                    self.backing.iter().map(String::as_str).collect(),
                ]
                .concat(),
            )?;
        }
        config.arrange()
    }
}

/// Supervises a guest until it has ended for good, and gives the status to exit with.
pub async fn to_the_end<L: Launcher>(
    mut supervisor: Supervisor<'_, L>,
    mut screen: Option<Screen<'_>>,
) -> Outcome {
    supervisor.log_is_shown = screen.as_ref().is_some_and(Screen::shows_log);
    loop {
        let served = match (&mut screen, supervisor.guest().reopen().map(Arc::new)) {
            (Some(screen), Ok(guest)) => {
                let served = tokio::select! {
                    served = supervisor.serve() => served,
                    never = screen.show(&guest) => match never {},
                };
                screen.finish(&guest).await;
                served
            }
            _ => supervisor.serve().await,
        };
        match supervisor.conclude(served).await? {
            Some(end) if end.asked => return DONE,
            Some(end) => return Ok(exit_code(end.state)),
            None => {}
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
