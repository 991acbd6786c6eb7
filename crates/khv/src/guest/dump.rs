//! Writes a guest as an ELF core: its memory, its harts' registers, and one hart's view of
//! memory, so that gdb can follow virtual addresses.

use std::fs::File;
use std::io::Write;
use std::ops::Range;

use khv_abi::FEATURE_DEBUGGING;
use khv_client::{Error, ErrorKind, Result, State};
use object::elf::{self, FileHeader64, Ident, NoteHeader64, ProgramHeader64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of};
use vm_memory::{VolatileMemoryError, WriteVolatile};

pub use super::ending::Hart;
use super::handle::Guest;
use crate::board::Board;
use crate::boot::Memory;

const PAGE: u64 = 4096;
/// `e_phnum` has 16 bits.
const MOST_SEGMENTS: usize = 60_000;
/// The tables are the guest's, and may lead in circles.
const MOST_TABLES: u32 = 1 << 15;

/// Bytes of memory that appear at a virtual address.
struct View {
    address: u64,
    physical: Range<u64>,
}

impl Guest {
    /// Writes the guest to `out`. One that runs is paused until a file has been written. For a pipe,
    /// whose reader may be slow, it is paused only while its registers and page tables are read.
    ///
    /// However slowly `out` is read, the guest can be stopped, started or destroyed meanwhile. After
    /// the last two, this fails.
    pub fn dump(&self, out: &File) -> Result<()> {
        let (board, (pinned, status)) = (Board::open()?, self.pin()?);
        if status.sealed != 0 && status.starts != 0 {
            return Err(Error::new(
                ErrorKind::Sealed,
                "it is sealed: its memory is out of reach while it runs, and zeroed when it stops",
            )
            .remedy("run it with --seal-off to debug it"));
        }
        drop(pinned);
        // The pause ends with this handle, also if the process is killed.
        let pauses = State::of(&status).is_active() && board.has(FEATURE_DEBUGGING);
        let mut pauser = (pauses && self.held().asked != u32::MAX)
            .then(|| self.reopen())
            .transpose()?;
        pauser.iter().try_for_each(|it| it.watch_over(false, []))?;
        let held = if pauses { self.hold_all()? } else { 0 };

        let (pinned, now) = self.pin()?;
        let harts = if held == 0 {
            self.last_harts(&now)?
        } else {
            self.held_harts(held)?
        };
        let loaded = board.record(self.number()).ok().and_then(|it| it.loaded);
        let core = Core::new(
            self.file(),
            status.memory_base..status.memory_base + status.memory_size,
            &harts,
            loaded.filter(|it| !it.linux).map(|it| it.entry),
        )?;
        drop(pinned);
        pauser.take_if(|_| !out.metadata().is_ok_and(|it| it.is_file()));

        let written = core.write_to(out);
        if self.pin()?.1.starts != status.starts {
            return Err(
                Error::new(ErrorKind::State, "it was started again meanwhile")
                    .remedy("set on_crash = \"keep\" to hold it for a dump"),
            );
        }
        written
    }
}

/// A core that is ready to be written.
pub struct Core {
    headers: Vec<u8>,
    memory: Memory,
    size: u64,
}

impl Core {
    /// A core of `memory`, whose bytes have these physical `addresses`. From the address of the
    /// program's `entry`, gdb tells where a position-independent one was loaded.
    pub fn new(
        memory: &File,
        addresses: Range<u64>,
        harts: &[Hart],
        entry: Option<u64>,
    ) -> Result<Self> {
        let size = addresses.end - addresses.start;
        let memory = Memory::read_only(memory, 0, size)?;
        let mut walk = Walk {
            map: &memory,
            memory: addresses.clone(),
            views: Vec::new(),
            tables: 0,
        };
        if let Some(&Hart { satp, .. }) = harts.first()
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
        Ok(Self {
            headers: headers(&views, addresses.start, notes(harts, entry)),
            memory,
            size,
        })
    }

    /// Only the kernel reads the memory here, so a destroyed guest gives an error and no SIGBUS.
    pub fn write_to(self, mut out: &File) -> Result<()> {
        out.write_all(&self.headers)?;
        out.write_all_volatile(&self.memory.bytes(0, self.size))
            .map_err(|error| match error {
                VolatileMemoryError::IOError(error) => error.into(),
                other => Error::wrap(ErrorKind::Other, other),
            })
    }
}

struct Walk<'a> {
    map: &'a Memory,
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
        let mut bytes = [0u8; PAGE as usize];
        self.map
            .bytes(physical - self.memory.start, PAGE)
            .copy_to(&mut bytes);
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
fn headers(views: &[View], memory_base: u64, note: Vec<u8>) -> Vec<u8> {
    const FILE: usize = size_of::<FileHeader64<LE>>();
    const SEGMENT: usize = size_of::<ProgramHeader64<LE>>();

    let note_at = (FILE + SEGMENT * (views.len() + 1)) as u64;
    let memory_at = (note_at + note.len() as u64).next_multiple_of(PAGE);
    let file = FileHeader64 {
        e_ident: Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_CORE),
        e_machine: U16::new(LE, elf::EM_RISCV),
        e_version: U32::new(LE, 1),
        e_entry: U64::new(LE, 0),
        e_phoff: U64::new(LE, FILE as u64),
        e_shoff: U64::new(LE, 0),
        e_flags: U32::new(LE, elf::EF_RISCV_RVC | elf::EF_RISCV_FLOAT_ABI_DOUBLE),
        e_ehsize: U16::new(LE, FILE as u16),
        e_phentsize: U16::new(LE, SEGMENT as u16),
        e_phnum: U16::new(LE, views.len() as u16 + 1),
        e_shentsize: U16::default(),
        e_shnum: U16::default(),
        e_shstrndx: U16::default(),
    };
    let segment = |kind, fields: [u64; 6]| {
        let [p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align] =
            fields.map(|it| U64::new(LE, it));
        let (p_type, p_flags) = (
            U32::new(LE, kind),
            U32::new(LE, elf::PF_R | elf::PF_W | elf::PF_X),
        );
        ProgramHeader64 {
            p_type,
            p_flags,
            p_offset,
            p_vaddr,
            p_paddr,
            p_filesz,
            p_memsz,
            p_align,
        }
    };
    let mut bytes = bytes_of(&file).to_vec();
    bytes.extend(bytes_of(&segment(
        elf::PT_NOTE,
        [note_at, 0, 0, note.len() as u64, 0, 4],
    )));
    for View { address, physical } in views {
        let (offset, len) = (
            memory_at + physical.start - memory_base,
            physical.end - physical.start,
        );
        bytes.extend(bytes_of(&segment(
            elf::PT_LOAD,
            [offset, *address, physical.start, len, len, PAGE],
        )));
    }
    bytes.extend(note);
    bytes.resize(memory_at as usize, 0);
    bytes
}

fn notes(harts: &[Hart], entry: Option<u64>) -> Vec<u8> {
    const AT_ENTRY: u64 = 9;

    let vector = entry.map(|entry| [AT_ENTRY, entry, 0, 0].map(u64::to_le_bytes).concat());
    let threads = harts
        .iter()
        .map(|hart| (elf::NT_PRSTATUS, thread_status(hart)));
    let note = |(kind, bytes): (_, Vec<u8>)| {
        let header = NoteHeader64 {
            n_namesz: U32::new(LE, 5),
            n_descsz: U32::new(LE, bytes.len() as u32),
            n_type: U32::new(LE, kind),
        };
        [bytes_of(&header), b"CORE\0\0\0\0", &bytes].concat()
    };
    threads
        .chain(vector.map(|it| (elf::NT_AUXV, it)))
        .flat_map(note)
        .collect()
}

/// riscv64 Linux's `struct elf_prstatus`. Hart N is thread N + 1, as gdb has no thread 0.
fn thread_status(hart: &Hart) -> Vec<u8> {
    const PID_AT: usize = 32;
    const REGISTERS_AT: usize = 112;
    const SIZE: usize = 376;

    let mut status = vec![0; REGISTERS_AT];
    status[PID_AT] = hart.number as u8 + 1;
    status.extend(
        hart.registers
            .iter()
            .flat_map(|register| register.to_le_bytes()),
    );
    status.resize(SIZE, 0);
    status
}
