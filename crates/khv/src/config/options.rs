//! The guest's own options: the flags of `khv create` and `khv run`, and the first keys of a file.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use clap::{Args, Command};
use khv_abi::{MAX_GUEST_HARTS, MAX_GUESTS};
use khv_client::{Error, Name, Result};
use khv_options::{Keys, within};
use khv_units::parse_size;

use super::model::Config;
use super::value::truth;
use crate::board::channels::Membership;
use crate::board::harts;
use crate::boot::{Boot, Interrupts, Profile, Transport};
use crate::guest::{Policy, Spec, check_watchdog, parse_digest};

// Not a doc comment, which clap would take for the command's description.
#[allow(missing_docs)]
#[derive(Args, Clone, Debug)]
pub struct GuestOptions {
    /// A RISC-V Image or ELF file, also compressed with gzip or zstd, or in a zboot, uImage or FIT file
    /// [default: boot from the disks]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// An initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Text for the kernel's command line
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    append: Vec<String>,
    /// The kernel is a raw binary: copy it to the start of memory, and enter it there
    #[arg(long)]
    flat: bool,
    /// The kind of machine that it is shown [default: default]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    machine: Option<Profile>,
    /// With --machine virt: give virtio-mmio version 2, as QEMU does with force-legacy=false
    #[arg(long)]
    modern_virtio: bool,
    /// How it finds its daemons' virtio devices [default: mmio]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    transport: Option<Transport>,
    /// Its interrupt controller. auto is imsic for a Linux guest that can own its harts' interrupt
    /// files, and otherwise plic [default: auto]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    interrupts: Option<Interrupts>,
    /// A name, to use in place of the number: a letter, then up to 31 letters, digits, -, _ and .
    /// [default: that of its file, unless that is guest.toml]
    #[arg(long)]
    name: Option<Name>,
    /// How many harts are always there for the guest [default: 1]
    #[arg(long, value_name = "COUNT", value_parser = within(1..=MAX_GUEST_HARTS))]
    harts: Option<u32>,
    /// Which harts those are, such as 2,3
    #[arg(long, value_name = "LIST", value_parser = harts::parse)]
    hart_ids: Option<u64>,
    /// Most harts that it may run at once, by taking spare ones [default: as many as are always there]
    #[arg(long, value_name = "COUNT", value_parser = within(1..=MAX_GUEST_HARTS))]
    max_harts: Option<u32>,
    /// Its memory, a multiple of 2 MiB [default: 256M, or 512M with no kernel]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The physical address at which its memory starts [default: anywhere in the pool]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_size)]
    memory_base: Option<u64>,
    /// Make it a VM guest of this cluster, with scattered pages that it can share
    #[arg(long, value_name = "NAME")]
    cluster: Option<Name>,
    /// For a VM guest: the memory that is always there for it. Without this it starts with all of its
    /// memory, and a balloon can take any part
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    min_memory: Option<u64>,
    /// Once started, the root can neither read it, stop it, nor reset the machine under it
    #[arg(long)]
    sealed: bool,
    /// For a sealed guest: how much at the end of its memory its daemons reach [default: 2M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    shared_memory: Option<u64>,
    /// For a sealed guest: refuse to create or start it with any digest but this, from `khv digest`
    #[arg(long, value_name = "HEX", value_parser = parse_digest)]
    digest: Option<String>,
    /// For a sealed guest: keep its layout, but let the root stop and dump it, for debugging
    #[arg(long)]
    seal_off: bool,
    /// Give it a device of the root's, such as /soc/rtc@101000 or 0000:00:08.0
    #[arg(long, value_name = "NODE")]
    device: Vec<String>,
    /// Let it own devices whose DMA could reach all memory
    #[arg(long)]
    trusted: bool,
    /// Make it a member of a channel. With :ro it can only read. With :SIZE the channel is made if it
    /// does not exist. In a file this can also be a table, with name, size and read_only
    #[arg(long, value_name = "NAME[:ro][:SIZE]")]
    channel: Vec<Membership>,
    /// Give it a watchdog, which ends it as crashed if a pet is this late. The first pet starts it
    /// [default: off]
    #[arg(long, value_name = "TIME", value_parser = parse_watchdog)]
    watchdog: Option<Duration>,
}

impl GuestOptions {
    /// The guest that these options alone describe.
    pub fn spec(self) -> Spec {
        let mut spec = self.defaults();
        self.apply(&mut spec);
        spec
    }

    /// A guest with the defaults for what these options have it boot.
    fn defaults(&self) -> Spec {
        Spec::new(self.kernel.clone().map_or_else(Boot::from_disk, Boot::new))
    }

    /// Lays the options that were given over `spec`.
    pub fn apply(self, spec: &mut Spec) {
        spec.boot.kernel = self.kernel.unwrap_or(spec.boot.kernel.clone());
        spec.boot.initrd = self.initrd.or(spec.boot.initrd.take());
        spec.boot.flat |= self.flat;
        spec.boot.machine = self.machine.unwrap_or(spec.boot.machine);
        spec.boot.modern_virtio |= self.modern_virtio;
        spec.boot.transport = self.transport.unwrap_or(spec.boot.transport);
        spec.boot.interrupts = self.interrupts.unwrap_or(spec.boot.interrupts);
        spec.boot.digest = self.digest.or(spec.boot.digest.take());
        spec.seal_off |= self.seal_off;
        for text in self.append {
            spec.boot.append = format!("{} {text}", spec.boot.append).trim().into();
        }
        spec.name = self.name.or(spec.name.take());
        if let Some(harts) = self.harts.or(self.hart_ids.map(u64::count_ones)) {
            spec.harts = harts;
            spec.hart_ids = self.hart_ids.unwrap_or(0);
        }
        spec.max_harts = self.max_harts.or(spec.max_harts);
        spec.cluster = self.cluster.or(spec.cluster.take());
        spec.min_memory = self.min_memory.or(spec.min_memory);
        spec.sealed |= self.sealed;
        spec.shared_memory = self.shared_memory.or(spec.shared_memory);
        spec.devices.extend(self.device);
        // One that the file has too is replaced.
        spec.channels
            .retain(|old| self.channel.iter().all(|new| new.name != old.name));
        spec.channels.extend(self.channel);
        spec.watchdog = self.watchdog.or(spec.watchdog).filter(|it| !it.is_zero());
        spec.trusted |= self.trusted;
        spec.memory = self.memory.unwrap_or(spec.memory);
        spec.memory_base = self.memory_base.or(spec.memory_base);
    }
}

#[allow(missing_docs)]
#[derive(Args, Clone, Debug)]
pub struct RunOptions {
    #[command(flatten)]
    guest: GuestOptions,
    /// Its number, from 1 to 16 [default: the lowest free one]
    #[arg(long, value_name = "N", value_parser = within(1..=MAX_GUESTS))]
    number: Option<u32>,
    /// What follows a reboot [default: restart]
    #[arg(long, value_name = "POLICY", ignore_case = true)]
    on_reboot: Option<Policy>,
    /// What follows a crash [default: stop]
    #[arg(long, value_name = "POLICY", ignore_case = true)]
    on_crash: Option<Policy>,
    /// How long it has to power off when its supervisor is told to end; 0 forces it at once
    /// [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    stop_timeout: Option<Duration>,
}

impl RunOptions {
    /// The keys at the top of a file, besides the devices.
    pub fn keys() -> &'static Keys {
        static KEYS: LazyLock<Keys> =
            LazyLock::new(|| Keys::new(RunOptions::augment_args(Command::new("khv")), &[], None));
        &KEYS
    }

    /// A guest with the defaults for what these options have it boot. They are yet to be applied.
    pub fn start(&self) -> Config {
        Config::new(self.guest.defaults())
    }

    /// Lays the options that were given over `config`.
    pub fn apply(self, config: &mut Config) {
        let spec = &mut config.spec;
        self.guest.apply(spec);
        spec.number = self.number.or(spec.number);
        spec.on_reboot = self.on_reboot.unwrap_or(spec.on_reboot);
        spec.on_crash = self.on_crash.unwrap_or(spec.on_crash);
        config.stop_timeout = self.stop_timeout.unwrap_or(config.stop_timeout);
    }
}

/// Zero stands for no watchdog.
fn parse_watchdog(text: &str) -> Result<Duration> {
    if truth(text) == Ok(false) {
        return Ok(Duration::ZERO);
    }
    let time = parse_timeout(text)?;
    if !time.is_zero() {
        check_watchdog(time)?;
    }
    Ok(time)
}

/// Reads a duration. A bare number is seconds, as it is for timeout(1).
pub fn parse_timeout(text: &str) -> Result<Duration> {
    let time = match text.trim().parse::<f64>() {
        Ok(_) => khv_units::parse_duration(&format!("{}s", text.trim())),
        Err(_) => khv_units::parse_duration(text),
    };
    match time? {
        // Whoever writes `off` means to wait for ever, and zero would force a guest at once.
        Duration::ZERO if !text.contains('0') => Err(Error::invalid(format!(
            "this time cannot be {}",
            text.trim()
        ))
        .remedy("give a long one, such as 1h, or 0 for no wait at all")),
        time => Ok(time),
    }
}
