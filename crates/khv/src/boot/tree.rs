//! Generates a guest's device tree.

use std::ops::Range;

use khv_abi::MAX_SLOTS;
use khv_abi::pages::{MIRROR_CONTEXTS, MIRROR_STRIDE};
use khv_abi::window::{
    SOURCE_POWER_BUTTON, SOURCE_SLOTS, WINDOW_PLIC, WINDOW_PLIC_SIZE, WINDOW_SLOT_SIZE,
    WINDOW_SLOTS, WINDOW_SPARE_HARTS,
};
use khv_client::{Error, Result};
use vm_fdt::{FdtWriter, FdtWriterResult};

use super::cmdline::CommandLine;
use crate::board::cpus::Cpus;
use crate::board::owned::Owned;

const PLIC_PHANDLE: u32 = 1;
/// Hart N's local interrupt controller has this phandle plus N.
const HART_PHANDLES: u32 = 2;
const SHARED_PHANDLE: u32 = 0x100;
const SUPERVISOR_EXTERNAL_INTERRUPT: u32 = 9;
/// A property's name, split after the 31 characters that the specification and vm-fdt allow.
const LONG_NAME: (&str, &str) = ("regulator-uv-less-critical-wind", "ow-ms");

/// The machine that a guest is told it runs on.
#[derive(Clone, Debug)]
pub struct Machine<'a> {
    /// Shown in the guest's log.
    pub model: String,
    /// Its possible CPUs. Hart 0 boots.
    pub cpus: &'a Cpus,
    /// Its memory's addresses.
    pub memory: Range<u64>,
    /// Address of the device window.
    pub window: u64,
    /// Address of the PLIC's mirror, if the guest is to use that rather than the one in the window.
    pub mirror: Option<u64>,
    /// The PLIC's highest source.
    pub sources: u32,
    /// Bit N is set if slot N is a 16550. Every other slot is listed as virtio-mmio, even an empty
    /// one, so that a device can be attached to it later.
    pub uarts: u16,
    /// The kernel's command line.
    pub command_line: CommandLine,
    /// The initrd's addresses.
    pub initrd: Option<Range<u64>>,
    /// Entropy for the guest's first random numbers.
    pub seed: Option<[u8; 32]>,
    /// How much at the end of a sealed guest's memory the root reaches.
    pub shared: u64,
    /// The root's devices that it owns.
    pub owned: &'a [Owned],
}

impl Machine<'_> {
    /// The flattened tree.
    pub fn flatten(&self) -> Result<Vec<u8>> {
        self.write()
            .map_err(|error| Error::invalid(error).context("cannot write the device tree"))
    }

    fn write(&self) -> FdtWriterResult<Vec<u8>> {
        let mut fdt = FdtWriter::new()?;
        let root = fdt.begin_node("")?;
        fdt.property_u32("#address-cells", 2)?;
        fdt.property_u32("#size-cells", 2)?;
        fdt.property_string("compatible", "khv,guest")?;
        fdt.property_string("model", &self.model)?;
        self.write_chosen(&mut fdt)?;
        if self.uarts != 0 {
            self.write_console_alias(&mut fdt)?;
        }
        self.write_cpus(&mut fdt)?;

        let memory = fdt.begin_node(&format!("memory@{:x}", self.memory.start))?;
        fdt.property_string("device_type", "memory")?;
        fdt.property_array_u64(
            "reg",
            &[self.memory.start, self.memory.end - self.memory.start],
        )?;
        fdt.end_node(memory)?;
        if self.shared != 0 {
            self.write_shared(&mut fdt)?;
        }

        let soc = fdt.begin_node("soc")?;
        fdt.property_u32("#address-cells", 2)?;
        fdt.property_u32("#size-cells", 2)?;
        fdt.property_string("compatible", "simple-bus")?;
        fdt.property_null("ranges")?;
        self.write_plic(&mut fdt)?;
        (0..MAX_SLOTS as u32).try_for_each(|slot| self.write_slot(&mut fdt, slot))?;
        self.write_spare_harts(&mut fdt)?;
        self.owned
            .iter()
            .try_for_each(|device| write_owned(&mut fdt, device))?;
        fdt.end_node(soc)?;

        write_power_button(&mut fdt)?;
        fdt.end_node(root)?;
        fdt.finish().map(complete_long_name).map(leave_room)
    }

    fn write_chosen(&self, fdt: &mut FdtWriter) -> FdtWriterResult<()> {
        let chosen = fdt.begin_node("chosen")?;
        fdt.property_string("bootargs", &self.command_line.bootargs)?;
        if let Some(script) = &self.command_line.script {
            fdt.property_string("khv,run", script)?;
        }
        if let Some(initrd) = &self.initrd {
            fdt.property_u64("linux,initrd-start", initrd.start)?;
            fdt.property_u64("linux,initrd-end", initrd.end)?;
        }
        if let Some(seed) = &self.seed {
            fdt.property("rng-seed", seed)?;
        }
        fdt.end_node(chosen)
    }

    /// Where U-Boot finds its console. `stdout-path` would make it Linux's as well, and every
    /// kernel message would then wait for the daemon.
    fn write_console_alias(&self, fdt: &mut FdtWriter) -> FdtWriterResult<()> {
        let first = self.slot_base(self.uarts.trailing_zeros());
        let aliases = fdt.begin_node("aliases")?;
        fdt.property_string("console", &format!("/soc/serial@{first:x}"))?;
        fdt.end_node(aliases)
    }

    fn slot_base(&self, slot: u32) -> u64 {
        self.window + u64::from(WINDOW_SLOTS + slot * WINDOW_SLOT_SIZE)
    }

    /// Reserved, so that the guest keeps nothing there by chance. Linux bounces its I/O through it.
    fn write_shared(&self, fdt: &mut FdtWriter) -> FdtWriterResult<()> {
        let base = self.memory.end - self.shared;
        let reserved = fdt.begin_node("reserved-memory")?;
        fdt.property_u32("#address-cells", 2)?;
        fdt.property_u32("#size-cells", 2)?;
        fdt.property_null("ranges")?;
        let shared = fdt.begin_node(&format!("shared@{base:x}"))?;
        fdt.property("compatible", b"khv,shared-memory\0restricted-dma-pool\0")?;
        fdt.property_phandle(SHARED_PHANDLE)?;
        fdt.property_array_u64("reg", &[base, self.shared])?;
        fdt.end_node(shared)?;
        fdt.end_node(reserved)
    }

    fn write_cpus(&self, fdt: &mut FdtWriter) -> FdtWriterResult<()> {
        let cpus = fdt.begin_node("cpus")?;
        fdt.property_u32("#address-cells", 1)?;
        fdt.property_u32("#size-cells", 0)?;
        fdt.property_u32("timebase-frequency", self.cpus.timebase)?;
        let isa = self.cpus.isa();
        let extensions = self.cpus.extensions.join("\0") + "\0";
        for hart in 0..self.cpus.count {
            let cpu = fdt.begin_node(&format!("cpu@{hart:x}"))?;
            fdt.property_string("device_type", "cpu")?;
            fdt.property_string("compatible", "riscv")?;
            fdt.property_u32("reg", hart)?;
            fdt.property_string("status", "okay")?;
            fdt.property_string("riscv,isa", &isa)?;
            fdt.property_string("riscv,isa-base", "rv64i")?;
            fdt.property("riscv,isa-extensions", extensions.as_bytes())?;
            if let Some(mmu) = &self.cpus.mmu {
                fdt.property_string("mmu-type", mmu)?;
            }
            for (name, &size) in &self.cpus.block_sizes {
                fdt.property_u32(name, size)?;
            }
            let controller = fdt.begin_node("interrupt-controller")?;
            fdt.property_string("compatible", "riscv,cpu-intc")?;
            fdt.property_u32("#interrupt-cells", 1)?;
            fdt.property_null("interrupt-controller")?;
            fdt.property_phandle(HART_PHANDLES + hart)?;
            fdt.end_node(controller)?;
            fdt.end_node(cpu)?;
        }
        fdt.end_node(cpus)
    }

    fn write_plic(&self, fdt: &mut FdtWriter) -> FdtWriterResult<()> {
        let (base, size) = match self.mirror {
            Some(mirror) => (mirror, MIRROR_CONTEXTS + MIRROR_STRIDE),
            None => (
                self.window + u64::from(WINDOW_PLIC),
                WINDOW_PLIC_SIZE.into(),
            ),
        };
        let contexts: Vec<u32> = (0..self.cpus.count)
            .flat_map(|hart| [HART_PHANDLES + hart, SUPERVISOR_EXTERNAL_INTERRUPT])
            .collect();
        let plic = fdt.begin_node(&format!("interrupt-controller@{base:x}"))?;
        fdt.property("compatible", b"sifive,plic-1.0.0\0riscv,plic0\0")?;
        fdt.property_array_u64("reg", &[base, size])?;
        fdt.property_u32("#address-cells", 0)?;
        fdt.property_u32("#interrupt-cells", 1)?;
        fdt.property_null("interrupt-controller")?;
        fdt.property_array_u32("interrupts-extended", &contexts)?;
        fdt.property_u32("riscv,ndev", self.sources)?;
        fdt.property_phandle(PLIC_PHANDLE)?;
        fdt.end_node(plic)
    }

    /// khv-hartd reads this register, to know when it is worth asking for a hart.
    fn write_spare_harts(&self, fdt: &mut FdtWriter) -> FdtWriterResult<()> {
        let base = self.window + u64::from(WINDOW_SPARE_HARTS);
        let node = fdt.begin_node(&format!("spare-harts@{base:x}"))?;
        fdt.property_string("compatible", "khv,spare-harts")?;
        fdt.property_array_u64("reg", &[base, 4])?;
        fdt.end_node(node)
    }

    fn write_slot(&self, fdt: &mut FdtWriter, slot: u32) -> FdtWriterResult<()> {
        let base = self.slot_base(slot);
        let node;
        if self.uarts >> slot & 1 != 0 {
            node = fdt.begin_node(&format!("serial@{base:x}"))?;
            fdt.property_string("compatible", "ns16550a")?;
            fdt.property_u32("clock-frequency", 16 * 115_200)?;
        } else {
            node = fdt.begin_node(&format!("virtio@{base:x}"))?;
            fdt.property_string("compatible", "virtio,mmio")?;
            fdt.property_null("dma-coherent")?;
            if self.shared != 0 {
                fdt.property_u32("memory-region", SHARED_PHANDLE)?;
            }
        }
        fdt.property_array_u64("reg", &[base, WINDOW_SLOT_SIZE.into()])?;
        fdt.property_u32("interrupt-parent", PLIC_PHANDLE)?;
        fdt.property_u32("interrupts", SOURCE_SLOTS + slot)?;
        fdt.end_node(node)
    }
}

fn write_owned(fdt: &mut FdtWriter, device: &Owned) -> FdtWriterResult<()> {
    let node = fdt.begin_node(&device.node_name())?;
    for (name, value) in &device.properties {
        fdt.property(name, value)?;
    }
    let registers = device.registers.iter();
    let cells: Vec<_> = registers
        .flat_map(|it| [it.start, it.end - it.start])
        .collect();
    fdt.property_array_u64("reg", &cells)?;
    if device.source != 0 {
        fdt.property_u32("interrupt-parent", PLIC_PHANDLE)?;
        fdt.property_u32("interrupts", device.source)?;
    }
    fdt.end_node(node)
}

/// The button is a critical supply's warning, on which Linux 6.8 and later run `/sbin/poweroff`.
/// A key would need an agent in the guest, and gpio-keys, which Debian's kernel lacks.
fn write_power_button(fdt: &mut FdtWriter) -> FdtWriterResult<()> {
    let supply = fdt.begin_node("regulator-power")?;
    fdt.property_string("compatible", "regulator-fixed")?;
    fdt.property_string("regulator-name", "khv-power")?;
    fdt.property_null("regulator-always-on")?;
    fdt.property_null("system-critical-regulator")?;
    fdt.property_u32("interrupt-parent", PLIC_PHANDLE)?;
    fdt.property_u32("interrupts", SOURCE_POWER_BUTTON)?;
    // No deadline of the guest's own: `khv stop` has one. Linux 6.13 renamed the property.
    fdt.property_u32("regulator-uv-survival-time-ms", 0)?;
    fdt.property_u32(LONG_NAME.0, 0)?;
    fdt.end_node(supply)
}

/// Lengthens the name that was written last, and so ends the blob.
fn complete_long_name(mut blob: Vec<u8>) -> Vec<u8> {
    const TOTAL_SIZE: usize = 1;
    const STRINGS_SIZE: usize = 8;

    blob.pop();
    assert!(blob.ends_with(LONG_NAME.0.as_bytes()));
    blob.extend(LONG_NAME.1.bytes().chain([0]));
    for field in [TOTAL_SIZE, STRINGS_SIZE] {
        let cell = &mut blob.as_chunks_mut().0[field];
        *cell = (u32::from_be_bytes(*cell) + LONG_NAME.1.len() as u32).to_be_bytes();
    }
    blob
}

/// U-Boot adds to the tree where it lies, and overwrites its own data if there is no room.
fn leave_room(mut blob: Vec<u8>) -> Vec<u8> {
    let size = blob.len() + 4096;
    blob.resize(size, 0);
    blob[4..8].copy_from_slice(&(size as u32).to_be_bytes());
    blob
}
