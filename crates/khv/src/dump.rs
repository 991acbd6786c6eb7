//! Writes a guest as an ELF core: its memory, the last registers of one hart, and that hart's view
//! of memory, so that gdb can follow virtual addresses.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::atomic::Ordering;

use crate::sys::{GuestPageMap, Mapping};
use crate::{Context, Guest, Result, State};

const PAGE: u64 = 4096;
/// `e_phnum` has 16 bits.
const MOST_SEGMENTS: usize = 60_000;
/// The tables are the guest's, and may lead in circles.
const MOST_TABLES: u32 = 1 << 15;

/// One hart, as it left the guest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hart {
    /// `pc`, then `x1` to `x31`.
    pub registers: [u64; 32],
    /// Its page table, and the kind of that.
    pub satp: u64,
}

/// Bytes of memory that appear at a virtual address.
struct View {
    address: u64,
    physical: Range<u64>,
}

impl Guest {
    /// Writes the guest to `out`. Only a stopped bare-metal guest has registers.
    pub fn dump(&self, out: &File) -> Result<()> {
        let (_pinned, status) = self.pin()?;
        if status.sealed != 0 && status.starts != 0 {
            return Err(crate::Error::new(
                "it is sealed: its memory is out of reach while it runs, and zeroed when it stops",
            )
            .remedy("run it unsealed to debug it"));
        }
        let map = GuestPageMap::new(&self.file)?;
        // What the firmware saw last of a VM guest is its hypervisor.
        let hart =
            (matches!(State::of(&status), State::Stopped(_)) && status.cluster == 0).then(|| {
                Hart {
                    registers: map
                        .page()
                        .last_registers
                        .each_ref()
                        .map(|word| word.load(Ordering::Relaxed)),
                    satp: map.page().last_satp.load(Ordering::Relaxed),
                }
            });
        write_core(
            &self.file,
            status.memory_base..status.memory_base + status.memory_size,
            hart,
            out,
        )
    }
}

/// Writes a core of `memory`, whose bytes have these physical `addresses`.
pub fn write_core(
    memory: &File,
    addresses: Range<u64>,
    hart: Option<Hart>,
    mut out: &File,
) -> Result<()> {
    let map = Mapping::read_only(memory, 0, addresses.end - addresses.start)
        .context(|| "cannot map the guest's memory")?;
    let mut walk = Walk {
        map: &map,
        memory: addresses.clone(),
        views: Vec::new(),
        tables: 0,
    };
    if let Some(Hart { satp, .. }) = hart
        && let mode @ 8..=10 = satp >> 60
    {
        // Sv39, Sv48 and Sv57.
        let levels = mode as u32 - 5;
        walk.table((satp & ((1 << 44) - 1)) * PAGE, levels - 1, None);
    }
    let mut views = walk.views;
    views.push(View {
        address: addresses.start,
        physical: addresses.clone(),
    });
    out.write_all(&headers(&views, addresses.start, hart))?;
    Ok(map.write_to(out)?)
}

struct Walk<'a> {
    map: &'a Mapping,
    memory: Range<u64>,
    views: Vec<View>,
    tables: u32,
}

impl Walk<'_> {
    /// Visits the table at `physical`, which maps from `base` on. The root table has no base.
    fn table(&mut self, physical: u64, level: u32, base: Option<u64>) {
        self.tables += 1;
        if !self.memory.contains(&physical) || self.tables > MOST_TABLES {
            return;
        }
        let mut bytes = [0; PAGE as usize];
        self.map
            .read((physical - self.memory.start) as usize, &mut bytes);
        let span = PAGE << (9 * level);
        for step in 0..512 {
            // The kernel's half of the root comes first, in case a limit is reached.
            let index = if base.is_none() { step ^ 256 } else { step };
            let address = match base {
                Some(base) => base + index * span,
                None if index >= 256 => ((512 - index) * span).wrapping_neg(),
                None => index * span,
            };
            let entry = u64::from_le_bytes(bytes.as_chunks().0[index as usize]);
            let (valid, leaf, napot) = (entry & 1 != 0, entry & 0xe != 0, entry >> 63 != 0);
            let target = (entry >> 10 & ((1 << 44) - 1)) * PAGE;
            match (valid, leaf) {
                // Svnapot takes the low four bits of the page number from the virtual address.
                (true, true) if napot => {
                    self.page(address, target & !0xffff | address & 0xf000, PAGE)
                }
                (true, true) => self.page(address, target, span),
                (true, false) if level > 0 => self.table(target, level - 1, Some(address)),
                _ => {}
            }
        }
    }

    fn page(&mut self, address: u64, target: u64, span: u64) {
        let physical = target.max(self.memory.start)..(target + span).min(self.memory.end);
        if physical.is_empty() || self.views.len() == MOST_SEGMENTS {
            return;
        }
        let address = address + (physical.start - target);
        match self.views.last_mut() {
            Some(last)
                if last.physical.end == physical.start
                    && address.wrapping_sub(last.address)
                        == physical.start - last.physical.start =>
            {
                last.physical.end = physical.end;
            }
            _ => self.views.push(View { address, physical }),
        }
    }
}

/// All that comes before the memory. Every view points into that one copy.
fn headers(views: &[View], memory_base: u64, hart: Option<Hart>) -> Vec<u8> {
    const ET_CORE: u64 = 4;
    const EM_RISCV: u64 = 243;
    /// Compressed instructions, and the double-float ABI.
    const FLAGS: u64 = 5;
    const PT_LOAD: u64 = 1;
    const PT_NOTE: u64 = 4;

    let note = hart.map(status_note).unwrap_or_default();
    let count = views.len() as u64 + 1;
    let note_at = 64 + 56 * count;
    let memory_at = (note_at + note.len() as u64).next_multiple_of(PAGE);

    let mut bytes = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    let mut put = |width: usize, fields: &[u64]| {
        fields
            .iter()
            .for_each(|field| bytes.extend(&field.to_le_bytes()[..width]));
    };
    put(2, &[ET_CORE, EM_RISCV, 1, 0]);
    put(8, &[0, 64, 0]);
    put(2, &[FLAGS, 0, 64, 56, count, 0, 0, 0]);
    put(4, &[PT_NOTE, 0]);
    put(8, &[note_at, 0, 0, note.len() as u64, 0, 4]);
    for View { address, physical } in views {
        let len = physical.end - physical.start;
        put(4, &[PT_LOAD, 7]);
        put(
            8,
            &[
                memory_at + physical.start - memory_base,
                *address,
                physical.start,
                len,
                len,
                PAGE,
            ],
        );
    }
    bytes.extend(note);
    bytes.resize(memory_at as usize, 0);
    bytes
}

/// An `NT_PRSTATUS` note, with riscv64 Linux's `struct elf_prstatus`.
fn status_note(hart: Hart) -> Vec<u8> {
    const PID_AT: usize = 32;
    const REGISTERS_AT: usize = 112;
    const SIZE: usize = 376;

    let mut status = vec![0; REGISTERS_AT];
    status[PID_AT] = 1;
    status.extend(
        hart.registers
            .iter()
            .flat_map(|register| register.to_le_bytes()),
    );
    status.resize(SIZE, 0);
    let header = [5, SIZE as u32, 1].into_iter().flat_map(u32::to_le_bytes);
    header.chain(*b"CORE\0\0\0\0").chain(status).collect()
}
