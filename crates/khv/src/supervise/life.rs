//! Getting a guest ready for each boot: reading its file again, and seeing to its daemons.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use khv_abi::refusal::{REFUSED_GUEST_LINGERS, REFUSED_SLOT_HELD, REFUSED_SLOT_UNSETTLED};
use khv_client::{Context, Error, ErrorKind, Result, Slot, SlotState, paths};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::launcher::Launcher;
use super::outlet::{complain, note};
use super::stand_in;
use super::watch::blocking;
use crate::board::Board;
use crate::config::{self, Config, Device, differences, fixed_at_creation};
use crate::guest::{Guest, Prepared, Spec};

/// Reads the guest's file, with the command line's options laid over it.
pub type Source = Arc<dyn Fn() -> Result<Config, Vec<Error>> + Send + Sync>;

fn saved_at(guest: u32) -> PathBuf {
    paths::supervisor_socket(guest).with_extension("json")
}

/// What was in effect under a guest's last supervisor, and what that had told the module.
pub fn saved(guest: u32) -> Option<(Config, Spec)> {
    serde_json::from_slice(&std::fs::read(saved_at(guest)).ok()?).ok()
}

/// A guest, its daemons, and what its file said.
pub struct Life<L> {
    pub board: Arc<Board>,
    pub guest: Arc<Guest>,
    pub title: String,
    pub launcher: L,
    source: Source,
    /// What is in effect, or is to be from this boot on.
    pub config: Config,
    /// What the module has been told.
    pub made: Spec,
    /// The slots whose daemons have been given settings that are not among their flags.
    pub retuned: BTreeSet<u32>,
    /// The vsock device that the guest has only for `khv exec`.
    pub stand_in: Option<Device>,
    could_have_agent: bool,
    /// The daemons for the PCI functions that it owns.
    functions: Vec<Device>,
    /// While `config` has not booted yet, the last one that did.
    fallback: Option<Config>,
    /// What has been tried for this boot, in vain.
    rejected: Option<Config>,
    /// The last complaint about this boot, which is not made twice.
    said: Vec<Error>,
}

impl<L: Launcher> Life<L> {
    pub fn new(
        board: Board,
        guest: Guest,
        mut config: Config,
        source: Source,
        launcher: L,
    ) -> Result<Self> {
        config.place(guest.number())?;
        Ok(Self {
            title: board.title(guest.number()),
            stand_in: None,
            functions: Vec::new(),
            could_have_agent: stand_in::could_use(&board, &guest),
            board: Arc::new(board),
            guest: Arc::new(guest),
            launcher,
            source,
            made: config.guest(),
            config,
            retuned: BTreeSet::new(),
            fallback: None,
            rejected: None,
            said: Vec::new(),
        })
    }

    /// Makes requests that may wait, through a handle of their own.
    pub fn with_guest<T: Send + 'static, F>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<L, T, F>
    where
        F: FnOnce(&Board, Guest) -> Result<T> + Send + 'static,
    {
        let (board, guest) = (self.board.clone(), self.guest.clone());
        blocking(move || work(&board, guest.reopen()?))
    }

    /// Leaves what is in effect for a supervisor that takes over, by when the file may say otherwise.
    pub fn save(&self) {
        let new = paths::suffixed(&saved_at(self.guest.number()), ".new");
        let text = serde_json::to_vec(&(&self.config, &self.made)).unwrap_or_default();
        let _ = std::fs::write(&new, text)
            .and_then(|()| std::fs::rename(&new, saved_at(self.guest.number())));
    }

    pub fn remove_files(&self) {
        let _ = std::fs::remove_file(saved_at(self.guest.number()));
        let _ = std::fs::remove_file(paths::supervisor_socket(self.guest.number()));
    }

    /// The guest's file as it is now, if it could be run in place of this guest.
    pub async fn read_file(&self) -> Result<Config, Vec<Error>> {
        let (source, number) = (self.source.clone(), self.guest.number());
        let mut config = blocking(move || source()).await?;
        config.place(number).map_err(|error| vec![error])?;
        if config == self.config {
            return Ok(config);
        }
        let label = config
            .spec
            .file
            .as_ref()
            .map_or(self.title.clone(), |it| it.display().to_string());
        self.launcher
            .make_ready_for(&config)
            .context(|| &label)
            .map_err(|error| vec![error])?;
        let (board, guests) = (self.board.clone(), [(label, config.clone())]);
        match blocking(move || config::check(&guests, Some(&board), &[number])).await {
            Ok(problems) if problems.is_empty() => Ok(config),
            problems => Err(problems.unwrap_or_else(|error| vec![error])),
        }
    }

    /// Takes up the guest's file if it has changed and is right.
    pub async fn read_again(&mut self) {
        match self.read_file().await {
            Ok(config) if config == self.config || Some(&config) == self.rejected.as_ref() => {}
            Ok(config) => {
                note(format!("{} boots with its file as it is now", self.title));
                let old = std::mem::replace(&mut self.config, config);
                self.fallback.get_or_insert(old);
            }
            Err(problems) => self.say_once(problems, "keeps the settings that it had"),
        }
    }

    /// Says why a boot has failed, and goes back to the last settings that booted, unless the cause
    /// is one that passes.
    pub fn failed(&mut self, error: Error) {
        let passes = error.kind() == ErrorKind::Busy
            && matches!(
                error.refusal().reason,
                0 | REFUSED_GUEST_LINGERS | REFUSED_SLOT_HELD | REFUSED_SLOT_UNSETTLED
            );
        match self.fallback.take_if(|_| !passes) {
            Some(old) => {
                self.rejected = Some(std::mem::replace(&mut self.config, old));
                self.say_once(vec![error], "goes back to the settings that it had");
            }
            None => self.say_once(vec![error], "is tried again"),
        }
    }

    fn say_once(&mut self, mut problems: Vec<Error>, sequel: &str) {
        problems.retain(|it| !self.said.contains(it));
        if !problems.is_empty() {
            problems.iter().for_each(complain);
            note(format!("{} {sequel}", self.title));
            self.said.extend(problems);
        }
    }

    pub fn booted(&mut self) {
        (self.fallback, self.rejected, self.said) = (None, None, Vec::new());
        self.save();
    }

    /// Whether the guest has to be created anew for its settings.
    pub fn must_be_remade(&self) -> bool {
        let wanted = self.config.guest();
        let changed = differences(&self.made, &wanted);
        // Giving it the number that it has changes nothing.
        let stays =
            |key: &str| key == "number" && wanted.number.is_none_or(|it| it == self.guest.number());
        // Interrupt files are those of the very harts that it has.
        let has_files = || {
            self.board
                .record(self.guest.number())
                .is_ok_and(|it| it.files.is_some())
        };
        let is_fixed = |key: &str| fixed_at_creation(key) || key.ends_with("harts") && has_files();
        changed.iter().any(|key| is_fixed(key) && !stays(key))
    }

    /// Creates the guest again, after it was destroyed.
    pub async fn remake(&mut self) -> Result<()> {
        let (board, made) = (self.board.clone(), self.config.guest());
        let (mut spec, number) = (made.clone(), self.guest.number());
        let create = move || {
            // It keeps the number that it happened to have, unless another guest has taken that.
            if spec.number.is_none() && !paths::guest_node(number).exists() {
                spec.number = Some(number);
            }
            board.create(&spec)
        };
        self.guest = Arc::new(blocking(create).await?);
        (self.made, self.title) = (made, self.board.title(self.guest.number()));
        self.could_have_agent = stand_in::could_use(&self.board, &self.guest);
        (self.stand_in, self.functions) = (None, Vec::new());
        Ok(())
    }

    /// Does all that comes before a start. It can be cancelled at any point.
    pub async fn get_ready(&mut self) -> Result<Prepared> {
        let (number, spec) = (self.guest.number(), self.config.guest());
        let mut unchanged = self.config.devices.clone();
        self.stand_in
            .take_if(|it| !stand_in::fits(&self.config, it.slot));
        unchanged.extend(self.stand_in.clone());
        let taken = Vec::from_iter(unchanged.iter().map(|it| it.slot));
        let functions = self
            .with_guest(move |board, guest| guest.functions(board, &taken))
            .await?;
        self.functions = (functions.into_iter())
            .map(|(address, slot)| Device::function(address, slot))
            .collect::<Result<_>>()?;
        unchanged.extend(self.functions.clone());
        unchanged.retain(|device| !self.retuned.contains(&device.slot));
        if self.launcher.keep_only(number, &unchanged).await? {
            // This empties their slots, or what `khv set` left there would outrank the new flags.
            self.unstick(self.with_guest(|board, guest| guest.settle(board)).await)?;
        }
        self.retuned.clear();
        if spec != self.made {
            let resized = (spec.harts, spec.max_harts) != (self.made.harts, self.made.max_harts);
            let new = spec.clone();
            self.with_guest(move |board, guest| {
                if resized {
                    guest.resize(board, Some(new.harts), new.max_harts.or(Some(new.harts)))?;
                }
                guest.amend(board, &new)
            })
            .await?;
            self.made = spec;
        }
        if !self.functions.is_empty() {
            self.launcher.launch(&self.guest, &self.functions).await?;
        }
        if self.could_have_agent && self.stand_in.is_none() {
            self.stand_in = stand_in::choose(&self.config, &self.guest.slots()?);
        }
        let devices = [
            &self.config.devices,
            self.stand_in.as_slice(),
            &self.functions,
        ]
        .concat();
        self.launcher.launch(&self.guest, &devices).await?;
        let prepared = self.unstick(self.with_guest(|board, guest| guest.prepare(board)).await);
        let prepared = prepared.context(|| format!("cannot start {}", self.title))?;

        let slots = self.guest.slots()?;
        let is_served = |slot| {
            slots
                .iter()
                .any(|it| it.slot == slot && it.state == SlotState::Ready)
        };
        match devices.iter().find(|device| !is_served(device.slot)) {
            Some(device) => Err(Error::new(
                ErrorKind::Busy,
                format!("the daemon of {device} has just ended"),
            )),
            None => Ok(prepared),
        }
    }

    /// Ends the daemon of the vsock device that is only there for `khv exec`, and gives its slot.
    pub async fn release_vsock(&mut self) -> Option<u32> {
        // The supervisor that this one took over from may have started it.
        let slots = self.guest.slots().ok()?;
        let found = slots.iter().find(|it| it.is_vsock()).map(|it| it.slot);
        let slot = found.filter(|&slot| stand_in::fits(&self.config, slot))?;
        self.stand_in = None;
        self.launcher.end(slot).await;
        let is_held = |it: &Slot| it.slot == slot && it.pid.is_some();
        let left = async {
            while self.guest.slots().is_ok_and(|it| it.iter().any(is_held)) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        // One that was started by hand stays.
        let left = tokio::time::timeout(Duration::from_secs(5), left).await;
        left.ok().map(|()| slot)
    }

    /// Ends the daemon of a slot, and forgets its device until the guest's file is read again.
    pub async fn release(&mut self, slot: u32) {
        self.config.devices.retain(|it| it.slot != slot);
        self.stand_in.take_if(|it| it.slot == slot);
        self.launcher.end(slot).await;
        self.save();
    }

    /// Kills a daemon of ours that has not let go of the guest's last run. Its successor will.
    fn unstick<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            let refusal = error.refusal();
            let is_stuck = |slot: u32| {
                refusal.reason == REFUSED_SLOT_UNSETTLED && refusal.detail == u64::from(slot)
            };
            let is_ours = (self
                .config
                .devices
                .iter()
                .chain(&self.stand_in)
                .chain(&self.functions))
            .any(|device| is_stuck(device.slot));
            let slots = self.guest.slots().unwrap_or_default();
            match slots
                .iter()
                .find(|it| is_ours && is_stuck(it.slot))
                .and_then(|it| it.pid)
            {
                Some(pid) if kill(Pid::from_raw(pid as i32), Signal::SIGKILL).is_ok() => error
                    .remedy(format!(
                        "its process, {pid}, has been killed, and another takes its place"
                    )),
                _ => error,
            }
        })
    }
}
