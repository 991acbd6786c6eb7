//! `khv list` and `khv show`.

use std::path::PathBuf;
use std::time::Duration;

use khv::board::harts;
use khv::{
    Backing, Board, Guest, Interrupts, Joined, Name, Policy, Profile, Result, Slot, SlotState,
    State, Stopped, Transport,
};
use khv_units::{Size, Time};
use serde::Serialize;

use super::output::{self, Outcome, Table, or_dash, word};
use super::target::Target;

/// A guest, as `--json` gives it. What comes from the record is null if that cannot be read.
#[derive(Serialize)]
pub struct Description {
    pub guest: u32,
    pub name: Option<Name>,
    state: &'static str,
    /// Its state is still `running` then.
    paused: bool,
    stop_reason: Option<Stopped>,
    starts: u64,
    min_harts: u32,
    max_harts: u32,
    reserved_harts: Vec<u32>,
    running_harts: Vec<u32>,
    memory: u64,
    memory_base: u64,
    sealed: bool,
    digest: Option<String>,
    owns: Vec<String>,
    channels: Vec<Joined>,
    /// In seconds.
    watchdog: Option<f64>,
    /// For a VM guest.
    cluster: Option<String>,
    backing: Option<Backing>,
    file: Option<PathBuf>,
    /// Null for a guest that boots from its disk.
    kernel: Option<PathBuf>,
    machine: Option<Profile>,
    transport: Option<Transport>,
    /// `imsic` or `plic`.
    interrupts: Option<Interrupts>,
    plic_because: Option<String>,
    initrd: Option<PathBuf>,
    command_line: Option<String>,
    on_reboot: Option<Policy>,
    on_crash: Option<Policy>,
    pub slots: Vec<Slot>,
}

impl Description {
    pub fn of(board: &Board, guest: &Guest) -> Result<Self> {
        let record = board.record(guest.number()).ok();
        let record = record.as_ref();
        let status = guest.status()?;
        let state = State::of(&status);
        let clusters = if status.cluster == 0 {
            Vec::new()
        } else {
            board.clusters()?
        };
        Ok(Self {
            guest: guest.number(),
            name: record.and_then(|record| record.name.clone()),
            state: state.name(),
            paused: guest.is_paused(),
            stop_reason: if let State::Stopped(reason) = state {
                Some(reason)
            } else {
                None
            },
            starts: status.starts,
            min_harts: status.min_harts,
            max_harts: status.max_harts,
            reserved_harts: harts::ids(status.reserved_harts).collect(),
            running_harts: harts::ids(status.running_harts).collect(),
            memory: status.memory_size,
            memory_base: status.memory_base,
            sealed: status.sealed != 0,
            digest: (status.measured != 0)
                .then(|| status.digest.map(|byte| format!("{byte:02x}")).concat()),
            owns: record
                .iter()
                .flat_map(|it| &it.owned)
                .map(|it| it.path.clone())
                .collect(),
            channels: record.map(|it| it.channels.clone()).unwrap_or_default(),
            watchdog: record.and_then(|it| Some(it.watchdog?.as_secs_f64())),
            cluster: clusters
                .into_iter()
                .find(|it| it.number == status.cluster)
                .map(|it| it.name),
            backing: guest.backing(),
            file: record.and_then(|record| record.file.clone()),
            kernel: record
                .filter(|it| !it.boot.is_from_disk())
                .map(|it| it.boot.kernel.clone()),
            machine: record.map(|record| record.boot.machine),
            transport: record.map(|record| record.boot.transport),
            interrupts: record.map(|it| {
                it.plic_reason()
                    .map_or(Interrupts::Imsic, |_| Interrupts::Plic)
            }),
            plic_because: record.and_then(|it| it.plic_reason().map(String::from)),
            initrd: record.and_then(|record| record.boot.initrd.clone()),
            command_line: guest
                .describe_machine(board, |it| it.command_line.bootargs)
                .ok(),
            on_reboot: record.map(|record| record.on_reboot),
            on_crash: record.map(|record| record.on_crash),
            slots: Slot::all(&status),
        })
    }

    fn all(board: &Board, guests: &[Guest]) -> Result<Vec<Self>> {
        let mut all = guests
            .iter()
            .map(|guest| Self::of(board, guest))
            .collect::<Result<Vec<_>>>()?;
        all.retain(|guest| guest.state != State::Destroyed.name());
        Ok(all)
    }

    pub fn state(&self) -> String {
        match self.stop_reason {
            Some(reason) => format!("{} ({})", self.state, word(reason)),
            None if self.paused => "paused".into(),
            None => self.state.into(),
        }
    }

    pub fn limits(&self) -> String {
        match self.min_harts == self.max_harts {
            true => self.min_harts.to_string(),
            false => format!("{}-{}", self.min_harts, self.max_harts),
        }
    }

    /// Such as `256 MiB`, or `128 MiB of 256 MiB in pen` for a VM guest.
    pub fn memory(&self) -> String {
        let held = self
            .backing
            .filter(|it| it.held < self.memory)
            .map(|it| format!("{} of ", Size(it.held)));
        let cluster = self.cluster.as_ref().map(|name| format!(" in {name}"));
        format!(
            "{}{}{}",
            held.unwrap_or_default(),
            Size(self.memory),
            cluster.unwrap_or_default()
        )
    }

    pub fn running(&self) -> String {
        id_list(&self.running_harts)
    }
}

fn id_list(ids: &[u32]) -> String {
    harts::list(harts::mask(ids.iter().copied()))
}

#[derive(clap::Args)]
pub struct List {
    /// Print an array of what `khv show --json` prints
    #[arg(long)]
    json: bool,
}

impl List {
    pub fn run(self) -> Outcome {
        let board = Board::open()?;
        let guests = Description::all(&board, &board.guests()?)?;
        if self.json {
            return output::json(&guests);
        }
        let mut table = Table::new(&["GUEST", "NAME", "STATE", "HARTS", "ON", "MEMORY", "DEVICES"]);
        for guest in &guests {
            let devices = guest.slots.iter().map(|slot| match slot.state {
                SlotState::Ready => slot.kind.to_string(),
                state => format!("{}({})", slot.kind, word(state)),
            });
            table.row(&[
                &guest.guest,
                &or_dash(guest.name.as_ref()),
                &guest.state(),
                &guest.limits(),
                &guest.running(),
                &guest.memory(),
                &or_dash(devices.reduce(|all, next| all + " " + &next)),
            ]);
        }
        output::print(table.render())
    }
}

#[derive(clap::Args)]
pub struct Show {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long, group = "form")]
    json: bool,
    /// Print the source of the device tree that the guest gets
    #[arg(long, group = "form")]
    dts: bool,
    /// Print the guest's addresses and interrupts as a C header
    #[arg(long, group = "form")]
    header: bool,
}

impl Show {
    pub fn run(self) -> Outcome {
        let (board, guest) = self.target.open()?;
        if self.dts || self.header {
            guest.await_daemons(&board)?;
            return output::print(guest.describe_machine(&board, |machine| match self.dts {
                true => machine.tree().to_string(),
                false => machine.header(),
            })?);
        }
        let guest = Description::of(&board, &guest)?;
        if self.json {
            return output::json(&guest);
        }
        let path = |path: &Option<PathBuf>| or_dash(path.as_ref().map(|path| path.display()));
        let (reserved, running) = (id_list(&guest.reserved_harts), guest.running());
        let because = guest
            .plic_because
            .as_ref()
            .map(|it| format!(", because {it}"));
        let mut facts = Table::default();
        for (label, value) in [
            ("guest", guest.guest.to_string()),
            ("name", or_dash(guest.name.as_ref())),
            ("state", guest.state()),
            ("starts", guest.starts.to_string()),
            (
                "harts",
                format!(
                    "{} (reserved: {reserved}; running: {running})",
                    guest.limits()
                ),
            ),
            (
                "memory",
                format!("{} at {:#x}", guest.memory(), guest.memory_base),
            ),
            ("machine", word(guest.machine)),
            ("transport", word(guest.transport)),
            (
                "interrupts",
                word(guest.interrupts) + &because.unwrap_or_default(),
            ),
            ("kernel", path(&guest.kernel)),
            ("initrd", path(&guest.initrd)),
            ("command line", or_dash(guest.command_line.as_ref())),
            ("on reboot", word(guest.on_reboot)),
            ("on crash", word(guest.on_crash)),
        ] {
            facts.row(&[&label, &value]);
        }
        if guest.file.is_some() {
            facts.row(&[&"file", &path(&guest.file)]);
        }
        if guest.sealed {
            facts.row(&[
                &"sealed",
                &guest.digest.as_deref().unwrap_or("not measured yet"),
            ]);
        }
        guest
            .owns
            .iter()
            .for_each(|path| facts.row(&[&"owns", path]));
        for Joined {
            name,
            memory,
            read_only,
        } in &guest.channels
        {
            let (size, access) = (
                Size(memory.end - memory.start),
                if *read_only { ", read-only" } else { "" },
            );
            facts.row(&[
                &"channel",
                &format!("{name}, {size} at {:#x}{access}", memory.start),
            ]);
        }
        if let Some(seconds) = guest.watchdog {
            facts.row(&[&"watchdog", &Time(Duration::from_secs_f64(seconds))]);
        }
        if let Some(Backing {
            minimum,
            allowance,
            extents,
            ..
        }) = guest.backing
        {
            let [minimum, allowance] = [minimum, allowance].map(Size);
            facts.row(&[
                &"backing",
                &format!("minimum {minimum}, allowance {allowance}, {extents} extents"),
            ]);
        }
        let mut text = facts.render();
        if !guest.slots.is_empty() {
            let mut slots = Table::new(&["SLOT", "TYPE", "STATE", "PID", "DEVICE"]);
            for slot in &guest.slots {
                slots.row(&[
                    &slot.slot,
                    &slot.kind,
                    &word(slot.state),
                    &or_dash(slot.pid),
                    &slot.identity,
                ]);
            }
            text = text + "\n" + &slots.render();
        }
        output::print(text)
    }
}
