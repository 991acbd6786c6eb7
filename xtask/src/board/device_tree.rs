//! Divides the board's memory, and adds KHV's nodes to QEMU's device tree (`docs/boards.md`).

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};

use super::{Config, Interrupts};
use crate::command::{Run, tool};
use crate::files;

const MIB: u64 = 1 << 20;
const RAM: u64 = 0x8000_0000;
/// Above the kernel. QEMU's own choice would fall into the pool of a small board.
pub const INITRD: u64 = RAM + 64 * MIB;
/// The S-level APLIC's `setipnum` register, and a source that no device uses.
const DOORBELL: (u64, u32) = (0x0d00_1cdc, 60);

/// The physical addresses that the root's Linux leaves to KHV.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The pages that firmware and module share.
    pub control: Range<u64>,
    /// The memory that guests are given.
    pub pool: Range<u64>,
}

impl Layout {
    /// The pool is half of the memory, or all but 1 GiB if that is more.
    pub(super) fn new(memory: u64) -> Result<Self> {
        ensure!(
            (512 * MIB..=1 << 40).contains(&memory) && memory.is_multiple_of(4 * MIB),
            "the board cannot have {} MiB of memory; give it a multiple of 4 MiB, from 512 MiB to 1 TiB",
            memory as f64 / MIB as f64
        );
        // QEMU puts the device tree into the last 2 MiB.
        let end = RAM + memory - 2 * MIB;
        let start = end - (memory / 2).max(memory.saturating_sub(1024 * MIB));
        Ok(Self {
            control: start - 20 * MIB..start,
            pool: start..end,
        })
    }
}

/// Rewrites `blob`, QEMU's own device tree.
pub fn extend(blob: &Path, config: &Config, layout: &Layout, initrd_size: u64) -> Result<()> {
    let cells = |value: u64| format!("{:#x} {:#x}", value >> 32, value as u32);
    let region = |name: &str, range: &Range<u64>| {
        let (start, size) = (range.start, range.end - range.start);
        format!(
            "khv_{name}: khv-{name}@{start:x} {{ reg = <{} {}>; }};",
            cells(start),
            cells(size)
        )
    };
    let mut doorbell = String::new();
    if matches!(
        config.interrupts,
        Interrupts::Aplic | Interrupts::AplicImsic
    ) {
        let aplic = tool("fdtget")
            .arg(blob)
            .args(["/soc/serial@10000000", "interrupt-parent"])
            .capture()?;
        let (aplic, address, source) = (aplic.trim(), cells(DOORBELL.0), DOORBELL.1);
        doorbell = format!(
            "khv,doorbell = <{address} {source}>; interrupts-extended = <{aplic} {source} 1>;"
        );
    }
    let qemu = tool("dtc")
        .args(["-q", "-I", "dtb", "-O", "dts"])
        .arg(blob)
        .capture()?;
    let (control, pool) = (
        region("control", &layout.control),
        region("pool", &layout.pool),
    );
    let (initrd_start, initrd_end) = (cells(INITRD), cells(INITRD + initrd_size));
    let extra = &config.device_tree;
    let reset = match config.interrupts {
        // Its reset is a pin of this GPIO controller.
        Interrupts::SifiveU => 0x1006_0000,
        _ => 0x10_0000,
    };
    let ours = format!(
        r#"
            reserved-memory {{
                #address-cells = <2>;
                #size-cells = <2>;
                ranges;
                {control}
                {pool}
            }};
            khv {{
                compatible = "khv,root";
                khv,guarded = <0 {reset:#x} 0 0x1000>;
                memory-region = <&khv_control>, <&khv_pool>;
                {doorbell}
            }};
        "#
    );
    let ours = if config.plain_tree { "" } else { &ours };
    let source = format!(
        "{qemu}
        / {{
            chosen {{
                linux,initrd-start = <{initrd_start}>;
                linux,initrd-end = <{initrd_end}>;
            }};
            {ours}
        }};
        {extra}"
    );
    let path = blob.with_extension("dts");
    files::write(&path, source)?;
    // The padding is for the nodes that QEMU and OpenSBI add.
    tool("dtc")
        .args(["-q", "-p", "8192", "-o"])
        .args([blob, &path])
        .capture()
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_is_half_of_a_small_board_and_all_but_a_gibibyte_of_a_large_one() {
        for (memory, pool) in [(512, 256), (2048, 1024), (8192, 7168)] {
            let layout = Layout::new(memory * MIB).unwrap();
            assert_eq!(layout.pool.end - layout.pool.start, pool * MIB);
            assert!(layout.control.start.is_multiple_of(2 * MIB));
            assert!(layout.control.start >= INITRD + 128 * MIB);
        }
    }

    #[test]
    fn memory_that_cannot_be_divided_is_refused() {
        for memory in [0, 256 * MIB, 1025 * MIB, u64::MAX] {
            assert!(Layout::new(memory).is_err());
        }
    }
}
