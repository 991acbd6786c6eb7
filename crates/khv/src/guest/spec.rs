//! A guest to create, and what can be wrong with it.

use std::path::PathBuf;
use std::time::Duration;

use khv_abi::channel::MAX_GUEST_CHANNELS;
use khv_abi::vm::{VM_MEMORY_BASE, VM_MEMORY_MAX};
use khv_abi::{MAX_GUEST_HARTS, MEMORY_GRAIN};
use khv_client::{Error, Name, Result};
use khv_units::{Size, Time};
use serde::{Deserialize, Serialize};

use crate::board::channels::Membership;
use crate::board::{check_size, harts};
use crate::boot::image::Images;
use crate::boot::{Boot, Transport};

/// What `khv run` does when its guest reboots or crashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Policy {
    /// Load the images again, and start the guest.
    Restart,
    /// Stay down: destroy the guest.
    Stop,
    /// Stay down, and keep the guest's memory and log for `khv dump` and `khv logs`.
    Keep,
}

/// A guest to create.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Spec {
    /// Its number, or else the lowest free one.
    pub number: Option<u32>,
    /// Its name.
    pub name: Option<Name>,
    /// Harts that are always there for it.
    pub harts: u32,
    /// Which harts those are, as a mask of their IDs; 0 leaves the choice open.
    pub hart_ids: u64,
    /// Most harts that it may run at once; by default `harts`.
    pub max_harts: Option<u32>,
    /// Bytes of memory.
    pub memory: u64,
    /// Where the memory must start.
    pub memory_base: Option<u64>,
    /// The cluster in which it is a VM guest. Without one it runs on the bare metal.
    pub cluster: Option<Name>,
    /// For a VM guest: how much of its memory the cluster always keeps for it. Without this it
    /// starts with all, and a balloon can take any part.
    pub min_memory: Option<u64>,
    /// While it runs, the root can neither reach nor stop it.
    pub sealed: bool,
    /// For a sealed guest: how much at the end of its memory its daemons reach; by default 2 MiB.
    pub shared_memory: Option<u64>,
    /// For a sealed guest: it gets the same layout and tree, but is not sealed, so it can be debugged.
    #[serde(default)]
    pub seal_off: bool,
    /// The devices that it owns: paths in the root's device tree, or PCI addresses.
    #[serde(rename = "device")]
    pub devices: Vec<String>,
    /// It may own devices whose DMA is not fenced in.
    pub trusted: bool,
    /// The channels that it is a member of.
    #[serde(default, rename = "channel")]
    pub channels: Vec<Membership>,
    /// It has a watchdog, which waits this long for the next pet.
    #[serde(default)]
    pub watchdog: Option<Duration>,
    /// What it boots.
    pub boot: Boot,
    /// What follows a reboot.
    pub on_reboot: Policy,
    /// What follows a crash.
    pub on_crash: Policy,
    /// The guest.toml that describes it.
    pub file: Option<PathBuf>,
}

impl Spec {
    /// One hart and 256 MiB, or 512 MiB for a guest that boots from its disk.
    pub fn new(boot: Boot) -> Self {
        Self {
            number: None,
            name: None,
            harts: 1,
            hart_ids: 0,
            max_harts: None,
            memory: if boot.is_from_disk() {
                512 << 20
            } else {
                256 << 20
            },
            memory_base: None,
            cluster: None,
            min_memory: None,
            sealed: false,
            shared_memory: None,
            seal_off: false,
            devices: Vec::new(),
            trusted: false,
            channels: Vec::new(),
            watchdog: None,
            boot,
            on_reboot: Policy::Restart,
            on_crash: Policy::Stop,
            file: None,
        }
    }

    /// Opens the images, or gives every problem that does not depend on the board.
    pub(crate) fn validate(&self) -> Result<Images, Vec<Error>> {
        let memory = self.check_memory();
        // Where the size is at fault, that the images do not fit is no news.
        let room = if memory.is_ok() {
            self.memory - self.shared_size()
        } else {
            1 << 30
        };
        let opened = self
            .boot
            .check()
            .and_then(|()| Images::open(&self.boot, room));
        let images = opened.and_then(|images| {
            if memory.is_ok() {
                self.check_place(&images)?;
            }
            Ok(images)
        });
        let traits = self
            .boot
            .traits(images.as_ref().is_ok_and(Images::is_linux), true);
        let line = traits.and_then(|traits| self.boot.command_line(traits, self.harts));
        let problems = [
            self.check_harts().err(),
            memory.err(),
            line.err(),
            self.check_channels().err(),
            self.watchdog.and_then(|it| check_watchdog(it).err()),
        ];
        let mut problems: Vec<_> = problems.into_iter().flatten().collect();
        match images {
            Ok(images) if problems.is_empty() => return Ok(images),
            images => problems.extend(images.err()),
        }
        Err(problems)
    }

    /// The memory that must be there for it at its start.
    pub(crate) fn assured(&self) -> u64 {
        self.min_memory.unwrap_or(self.memory)
    }

    /// What a sealed guest shares with the root. The images go below it.
    pub(crate) fn shared_size(&self) -> u64 {
        let usual = if self.sealed && self.memory > MEMORY_GRAIN {
            MEMORY_GRAIN
        } else {
            0
        };
        self.shared_memory.unwrap_or(usual)
    }

    fn check_seal(&self) -> Result<()> {
        let shared = self.shared_size();
        if self.sealed && self.cluster.is_some() {
            Err(Error::invalid("a VM guest cannot be sealed").remedy("leave the cluster out"))
        } else if self.shared_memory.is_some() && !self.sealed {
            Err(Error::invalid("only a sealed guest has shared memory")
                .remedy("seal it, or leave that out"))
        } else if (self.seal_off || self.boot.digest.is_some()) && !self.sealed {
            Err(
                Error::invalid("digest and seal_off are only for a sealed guest")
                    .remedy("seal it, or leave those out"),
            )
        } else if self.sealed && self.boot.is_from_disk() {
            Err(Error::invalid(
                "a sealed guest cannot boot from a disk, which the root could change unmeasured",
            )
            .remedy("name a kernel"))
        } else if self.sealed && self.boot.transport == Transport::Pci {
            Err(Error::invalid("a sealed guest has no PCI bus").remedy("leave the transport out"))
        } else if shared >= self.memory {
            Err(Error::invalid(format!(
                "it would share {}, of its {}",
                Size(shared),
                Size(self.memory)
            ))
            .remedy("share less than all"))
        } else if shared == 0 {
            Ok(())
        } else {
            check_size("shared memory", shared)
        }
    }

    fn check_channels(&self) -> Result<()> {
        let names = Vec::from_iter(self.channels.iter().map(|it| &it.name));
        if names.len() > MAX_GUEST_CHANNELS {
            return Err(Error::invalid(format!(
                "a guest can have {MAX_GUEST_CHANNELS} channels, not {}",
                names.len()
            ))
            .remedy("put several queues into one channel"));
        }
        match (1..names.len()).find(|&at| names[..at].contains(&names[at])) {
            Some(at) => Err(
                Error::invalid(format!("the channel {} is given twice", names[at]))
                    .remedy("give it once"),
            ),
            None => Ok(()),
        }
    }

    fn check_harts(&self) -> Result<()> {
        if self.hart_ids != 0 && self.hart_ids.count_ones() != self.harts {
            return Err(Error::invalid(format!(
                "it asks for {}, but names {} ({})",
                harts::count(self.harts),
                self.hart_ids.count_ones(),
                harts::list(self.hart_ids)
            ))
            .remedy("give the count or the IDs, not both"));
        }
        check_limits(self.harts, self.max_harts.unwrap_or(self.harts))
    }

    /// Whether the images fit where the memory will be, and into the part that is sure to be there.
    fn check_place(&self, images: &Images) -> Result<()> {
        if let Some(base) = self
            .cluster
            .as_ref()
            .map(|_| VM_MEMORY_BASE)
            .or(self.memory_base)
        {
            images.offset_in(base)?;
        }
        match self.min_memory.filter(|&least| least < images.footprint()) {
            Some(least) => Err(Error::invalid(format!(
                "its images take {}, more than its minimum memory of {}",
                Size(images.footprint()),
                Size(least)
            ))
            .remedy("raise the minimum to what the guest needs to boot")),
            None => Ok(()),
        }
    }

    fn check_cluster(&self) -> Result<()> {
        self.min_memory
            .iter()
            .try_for_each(|&least| check_size("minimum memory", least))?;
        let (problem, remedy) = match (&self.cluster, self.min_memory, self.memory_base) {
            (None, Some(_), _) => (
                "only a VM guest can have a minimum memory".into(),
                "name a cluster",
            ),
            (_, Some(least), _) if least > self.memory => (
                format!(
                    "its minimum of {} is above its memory of {}",
                    Size(least),
                    Size(self.memory)
                ),
                "lower the one, or raise the other",
            ),
            (Some(_), _, Some(base)) if base != VM_MEMORY_BASE => (
                format!("a VM guest's memory starts at {VM_MEMORY_BASE:#x}, not at {base:#x}"),
                "leave the memory base out",
            ),
            (Some(_), ..) if self.memory > VM_MEMORY_MAX => (
                format!(
                    "a VM guest can have {}, not {}",
                    Size(VM_MEMORY_MAX),
                    Size(self.memory)
                ),
                "ask for less",
            ),
            _ => return Ok(()),
        };
        Err(Error::invalid(problem).remedy(remedy))
    }

    fn check_memory(&self) -> Result<()> {
        check_size("memory", self.memory)?;
        self.check_cluster()?;
        self.check_seal()?;
        match self
            .memory_base
            .filter(|base| !base.is_multiple_of(MEMORY_GRAIN))
        {
            Some(base) => Err(Error::invalid(format!(
                "its memory base {base:#x} is no multiple of 2 MiB"
            ))
            .remedy(format!("use {:#x}", base - base % MEMORY_GRAIN))),
            None => Ok(()),
        }
    }
}

pub(crate) fn check_watchdog(time: Duration) -> Result<()> {
    match (Duration::from_millis(1)..=Duration::from_secs(24 * 3600)).contains(&time) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "a watchdog can wait from 1 ms to 24 hours, not {}",
            Time(time)
        ))
        .remedy("give a time such as 5s, or off")),
    }
}

pub(crate) fn check_limits(min: u32, max: u32) -> Result<()> {
    if min == 0 {
        Err(Error::invalid("a guest needs at least 1 hart, not 0"))
    } else if max < min {
        Err(Error::invalid(format!(
            "its maximum of {} is below its minimum of {min}",
            harts::count(max)
        ))
        .remedy("raise the maximum, or leave it out"))
    } else if max > MAX_GUEST_HARTS {
        Err(Error::invalid(format!(
            "a guest can have at most {MAX_GUEST_HARTS} harts, not {max}"
        )))
    } else {
        Ok(())
    }
}
