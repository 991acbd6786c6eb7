//! Generates a guest's device tree.

use std::ops::Range;
use std::time::Duration;

use khv_abi::MAX_SLOTS;
use khv_abi::ioctl::DEVICE_CLOCKS;
use khv_abi::virt::{VIRT_FINISHER, VIRT_PASS, VIRT_RESET};
use khv_abi::window::{SOURCE_POWER_BUTTON, WINDOW_SLOT_CHANGES};

use super::cmdline::CommandLine;
use super::map::{Map, PAGE, Place, UART_CLOCK};
use super::node::Cell::Link;
use super::node::Node;
use crate::board::channels::Joined;
use crate::board::cpus::Cpus;
use crate::board::files::Files;
use crate::board::owned::Owned;

/// Hart N's local interrupt controller has this phandle plus N.
pub(super) const HART_PHANDLES: u32 = 2;
const SHARED_PHANDLE: u32 = 0x100;
const FINISHER_PHANDLE: u32 = 0x101;
/// Each owned device has room for its clocks from here on.
const CLOCK_PHANDLES: u32 = 0x1000;

/// The machine that a guest is told it runs on.
#[derive(Clone, Debug)]
pub struct Machine<'a> {
    /// Shown in the guest's log.
    pub model: String,
    /// What its CPUs are like.
    pub cpus: &'a Cpus,
    /// How many are listed. Hart 0 boots.
    pub harts: u32,
    /// Its memory's addresses.
    pub memory: Range<u64>,
    /// Its devices' addresses.
    pub map: Map,
    /// The PLIC's highest source.
    pub sources: u32,
    /// Its harts' interrupt files. With them it has an APLIC in place of the PLIC.
    pub files: Option<&'a Files>,
    /// If it has a PCI bus: the slot of each function that it owns there, and its INTx's source or 0.
    pub functions: Option<Vec<(u32, u32)>>,
    /// It has the register that changes with the devices in its slots.
    pub tells_of_slots: bool,
    /// Bit N is set if slot N is a 16550. Every other slot is listed as virtio-mmio, even an empty
    /// one, so that a device can be attached to it later.
    pub uarts: u16,
    /// Those have version 1.
    pub legacy_virtio: bool,
    /// Daemons' devices are on its PCI bus, and those stay empty.
    pub virtio_pci: bool,
    /// The kernel's command line.
    pub command_line: CommandLine,
    /// The tree names the console, as the command line is not ours.
    pub names_console: bool,
    /// The initrd's addresses.
    pub initrd: Option<Range<u64>>,
    /// Entropy for the guest's first random numbers.
    pub seed: Option<[u8; 32]>,
    /// How much at the end of a sealed guest's memory the root reaches.
    pub shared: u64,
    /// The root's devices that it owns.
    pub owned: &'a [Owned],
    /// The channels that it is a member of.
    pub channels: &'a [Joined],
    /// How long its watchdog waits, if it has one.
    pub watchdog: Option<Duration>,
}

impl Machine<'_> {
    /// The tree.
    pub fn tree(&self) -> Node {
        let memory = Node::at(
            "memory",
            self.memory.start,
            self.memory.end - self.memory.start,
        );
        let soc = bus("soc")
            .text("compatible", "simple-bus")
            .flag("ranges")
            .with(self.controllers())
            .with(self.map.console.map(|place| self.uart(place)))
            .with((0..MAX_SLOTS as u32).map(|slot| self.slot(slot)))
            // khv-hartd reads this register, to know when it is worth asking for a hart.
            .with([Node::at("spare-harts", self.map.spare_harts, 4)
                .text("compatible", "khv,spare-harts")])
            // And khv-agent this one, to know when it is worth looking for devices.
            .with(self.tells_of_slots.then(|| {
                Node::at("slot-changes", self.map.in_window(WINDOW_SLOT_CHANGES), 4)
                    .text("compatible", "khv,slot-changes")
            }))
            .with(self.functions.as_deref().map(|it| self.pci_bus(it)))
            .with((0..).zip(self.owned).map(|it| self.owned(it)))
            .with(
                self.map
                    .clock
                    .map(|place| self.device("rtc", place, "google,goldfish-rtc")),
            )
            .with(
                (0..)
                    .zip(self.channels)
                    .map(|(index, it)| self.channel(index, it)),
            )
            .with(
                self.watchdog
                    .map(|time| watchdog(self.map.watchdog(), time)),
            )
            .with(self.map.is_virt.then(finisher));
        bus("")
            .text(
                "compatible",
                if self.map.is_virt {
                    "khv,guest\0riscv-virtio"
                } else {
                    "khv,guest"
                },
            )
            .text("model", &self.model)
            .with([self.chosen()])
            .with(self.aliases())
            .with([self.cpus(), memory.text("device_type", "memory")])
            .with((self.shared != 0).then(|| self.reserved()))
            .with([soc])
            .with((0..).zip(self.owned).flat_map(clocks))
            .with(
                self.map
                    .is_virt
                    .then(finisher_commands)
                    .into_iter()
                    .flatten(),
            )
            .with([power_button(self.interrupting(
                Node::new("regulator-power"),
                SOURCE_POWER_BUTTON,
            ))])
    }

    /// What `khv-rescan --remove` calls the device in a slot: its PCI address, or that of its registers.
    pub(crate) fn name_in_guest(&self, slot: u32) -> String {
        match self.virtio_pci {
            true => format!("0000:00:{slot:02x}.0"),
            false => format!("{:x}", self.map.slot(slot).0),
        }
    }

    pub(super) fn is_uart(&self, slot: u32) -> bool {
        self.uarts >> slot & 1 != 0
    }

    pub(super) fn first_uart(&self) -> Option<Place> {
        let in_slot = (self.uarts != 0).then(|| self.map.slot(self.uarts.trailing_zeros()));
        self.map.console.or(in_slot)
    }

    fn uart_path(&self) -> Option<String> {
        self.first_uart()
            .map(|(base, _)| format!("/soc/serial@{base:x}"))
    }

    fn chosen(&self) -> Node {
        let CommandLine { bootargs, script } = &self.command_line;
        Node::new("chosen")
            .text("bootargs", bootargs)
            .each(script, |node, script| node.text("khv,run", script))
            .each(
                self.uart_path().filter(|_| self.names_console),
                |node, path| node.text("stdout-path", &path),
            )
            .each(&self.initrd, |node, initrd| {
                node.addresses("linux,initrd-start", [initrd.start])
                    .addresses("linux,initrd-end", [initrd.end])
            })
            .each(self.functions.as_ref(), |node, _| {
                node.number("linux,pci-probe-only", 1)
            })
            .each(&self.seed, |node, seed| node.bytes("rng-seed", seed))
    }

    /// Without `stdout-path`, U-Boot takes `console`. Linux makes `serial0` its ttyS0.
    fn aliases(&self) -> Option<Node> {
        let path = self.uart_path()?;
        Some(
            Node::new("aliases")
                .text("console", &path)
                .text("serial0", &path),
        )
    }

    /// Reserved, so that the guest keeps nothing there by chance. Linux bounces its I/O through it.
    fn reserved(&self) -> Node {
        let shared = Node::at("shared", self.memory.end - self.shared, self.shared)
            .labelled("shared", SHARED_PHANDLE)
            .text("compatible", "khv,shared-memory\0restricted-dma-pool");
        bus("reserved-memory").flag("ranges").with([shared])
    }

    fn cpus(&self) -> Node {
        Node::new("cpus")
            .number("#address-cells", 1)
            .number("#size-cells", 0)
            .number("timebase-frequency", self.cpus.timebase)
            .with((0..self.harts).map(|hart| self.cpu(hart)))
    }

    fn cpu(&self, hart: u32) -> Node {
        let controller = Node::new("interrupt-controller")
            .labelled(format!("intc{hart}"), HART_PHANDLES + hart)
            .text("compatible", "riscv,cpu-intc")
            .number("#interrupt-cells", 1)
            .flag("interrupt-controller");
        let mut cpus = self.cpus.clone();
        cpus.extensions.extend(self.files.map(|_| "ssaia".into()));
        Node::new(format!("cpu@{hart:x}"))
            .text("device_type", "cpu")
            .text("compatible", "riscv")
            .number("reg", hart)
            .text("status", "okay")
            .text("riscv,isa", &cpus.isa())
            .text("riscv,isa-base", "rv64i")
            .text("riscv,isa-extensions", &cpus.extensions.join("\0"))
            .each(&self.cpus.mmu, |node, mmu| node.text("mmu-type", mmu))
            .each(&self.cpus.block_sizes, |node, (name, &size)| {
                node.number(name, size)
            })
            .with([controller])
    }

    fn device(&self, name: &str, (base, source): Place, compatible: &str) -> Node {
        self.interrupting(
            Node::at(name, base, PAGE).text("compatible", compatible),
            source,
        )
    }

    fn uart(&self, place: Place) -> Node {
        (self.device("serial", place, "ns16550a")).number("clock-frequency", UART_CLOCK)
    }

    fn owned(&self, (index, device): (u32, &Owned)) -> Node {
        let clocks = Some(clock_phandles(index, device)).filter(|it| !it.is_empty());
        let registers = device.registers.iter();
        Node::new(device.node_name())
            .each(clocks, |node, all| node.cells("clocks", all.map(Link)))
            .each(&device.properties, |node, (name, value)| {
                node.bytes(name, value)
            })
            .addresses(
                "reg",
                registers.flat_map(|it| [it.start, it.end - it.start]),
            )
            .each(Some(device.source).filter(|&it| it != 0), |node, source| {
                self.interrupting(node, source)
            })
    }

    fn channel(
        &self,
        index: u32,
        Joined {
            name,
            memory,
            read_only,
        }: &Joined,
    ) -> Node {
        let (registers, source) = self.map.channel(index);
        self.interrupting(Node::new(format!("channel@{:x}", memory.start)), source)
            .text("compatible", "khv,channel")
            .text("label", name.as_str())
            .addresses(
                "reg",
                [memory.start, memory.end - memory.start, registers, PAGE],
            )
            .text("reg-names", "memory\0registers")
            .number("khv,index", index)
            .each(read_only.then_some("read-only"), Node::flag)
    }

    fn slot(&self, slot: u32) -> Node {
        if self.is_uart(slot) {
            return self.uart(self.map.slot(slot));
        }
        let name = if self.map.is_virt {
            "virtio_mmio"
        } else {
            "virtio"
        };
        self.device(name, self.map.slot(slot), "virtio,mmio")
            .flag("dma-coherent")
            .each(
                (self.shared != 0).then_some(Link(SHARED_PHANDLE)),
                |node, shared| node.cells("memory-region", [shared]),
            )
    }
}

pub(crate) fn bus(name: &str) -> Node {
    Node::new(name)
        .number("#address-cells", 2)
        .number("#size-cells", 2)
}

fn clock_phandles(index: u32, device: &Owned) -> Range<u32> {
    let first = CLOCK_PHANDLES + index * DEVICE_CLOCKS as u32;
    first..first + device.clocks.len() as u32
}

/// An owned device's clocks, which the root keeps running as they are.
fn clocks((index, device): (u32, &Owned)) -> impl Iterator<Item = Node> {
    let all = clock_phandles(index, device)
        .zip(&device.clocks)
        .enumerate();
    all.map(move |(number, (phandle, &rate))| {
        Node::new(format!("clock-{index}-{number}"))
            .labelled(format!("clock{index}_{number}"), phandle)
            .text("compatible", "fixed-clock")
            .number("#clock-cells", 0)
            .number("clock-frequency", rate.try_into().unwrap_or(u32::MAX))
    })
}

/// Linux's driver takes from 1 to 16 seconds. The firmware reads 16 as the whole of a longer time.
fn watchdog(base: u64, time: Duration) -> Node {
    Node::at("watchdog", base, PAGE)
        .text("compatible", "khv,watchdog\0allwinner,sun4i-a10-wdt")
        .number(
            "timeout-sec",
            time.as_millis().div_ceil(1000).clamp(1, 16) as u32,
        )
}

fn finisher() -> Node {
    Node::at("test", VIRT_FINISHER, PAGE)
        .labelled("finisher", FINISHER_PHANDLE)
        .text("compatible", "sifive,test1\0sifive,test0\0syscon")
}

fn finisher_commands() -> [Node; 2] {
    [("poweroff", VIRT_PASS), ("reboot", VIRT_RESET)].map(|(name, value)| {
        Node::new(name)
            .text("compatible", &format!("syscon-{name}"))
            .cells("regmap", [Link(FINISHER_PHANDLE)])
            .number("offset", 0)
            .number("value", value)
    })
}

/// The button is a critical supply's warning, on which Linux 6.8 and later run `/sbin/poweroff`.
/// A key would need an agent in the guest, and gpio-keys, which Debian's kernel lacks.
fn power_button(node: Node) -> Node {
    node.text("compatible", "regulator-fixed")
        .text("regulator-name", "khv-power")
        .flag("regulator-always-on")
        .flag("system-critical-regulator")
        // No deadline of the guest's own: `khv stop` has one. Linux 6.13 renamed the property.
        .number("regulator-uv-survival-time-ms", 0)
        .number("regulator-uv-less-critical-window-ms", 0)
}
