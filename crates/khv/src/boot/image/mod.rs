//! Reads kernels and initrds, checks that they fit, and copies them into a guest's memory.
//!
//! The kernel goes at the bottom of memory, the device tree at the top, and the initrd below it.

mod elf;
mod fit;
mod frames;
mod kernel;
mod linux;
mod relocate;
mod source;
mod uimage;
mod unpack;
mod wrapped;

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use khv_abi::MEMORY_GRAIN;
use khv_abi::vm::{VM_MEMORY_BASE, VM_MEMORY_MAX};
use khv_client::{Context, Error, Result};
use khv_units::Size;
use serde::{Deserialize, Serialize};

use self::kernel::Kernel;
use self::source::{Source, Stamp};
use self::wrapped::Wrapped;
use super::files::{Boot, Profile};
use super::memory::Memory;

/// Room for the device tree, with 32 CPUs and the longest script.
pub const TREE_SIZE: u64 = 128 << 10;
const PAGE: u64 = 4096;

fn has_header(source: &Source) -> bool {
    source.has(0, &object::elf::ELFMAG) || linux::has_header(source, 0)
}

fn parse(source: &Source) -> Result<Kernel> {
    if source.has(0, &object::elf::ELFMAG) {
        elf::parse(source)
    } else {
        linux::parse(source)
    }
}

/// A kernel's bytes, how they lie in memory, and any initrd that came with them.
fn open_kernel(boot: &Boot, memory_size: u64) -> Result<(Source, Kernel, Option<Source>)> {
    let file = Source::open(boot.first_file())?;
    let raw = |source: Source| {
        let kernel = Kernel::contiguous(false, 0, source.len(), source.len());
        Ok((source, kernel, None))
    };
    let Wrapped {
        kernel,
        placement,
        initrd,
    } = if boot.flat || boot.is_from_disk() {
        return raw(file);
    } else if file.has(0, uimage::MAGIC) {
        uimage::open(&file)?
    } else if file.has(0, fit::MAGIC) {
        fit::open(&file)?
    } else {
        // As on QEMU, a file of no known format is a raw binary there.
        let is_raw = |it: &Source| {
            boot.machine == Profile::Virt && !has_header(it) && linux::other_format(it).is_none()
        };
        let check = |it: &Source| if is_raw(it) { Ok(()) } else { check_header(it) };
        let source = unpack::unpack(file, memory_size, check)?;
        if is_raw(&source) {
            return raw(source);
        }
        return parse(&source).map(|kernel| (source, kernel, None));
    };
    let source = unpack::unpack(kernel, memory_size, |_| Ok(()))?;
    // A kernel's own header knows better than its wrapper, which has the addresses of some board.
    let kernel = match has_header(&source) {
        true => parse(&source)?,
        false => placement.of_raw(source.len())?,
    };
    Ok((source, kernel, initrd))
}

/// An initrd, without the header that U-Boot's uInitrd has.
fn open_initrd(path: &Path) -> Result<Source> {
    let file = Source::open(path)?;
    match file.has(0, uimage::MAGIC) {
        true => Ok(uimage::payload(&file)?.0),
        false => Ok(file),
    }
}

/// Refuses what does not even start as a kernel for riscv64.
fn check_header(source: &Source) -> Result<()> {
    if source.has(0, &object::elf::ELFMAG) {
        elf::header(source).map(drop)
    } else if linux::has_header(source, 0) {
        Ok(())
    } else {
        Err(linux::stranger(source))
    }
}

/// What is in a guest's memory, and from which versions of the files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loaded {
    /// Address of the first instruction.
    pub entry: u64,
    /// The initrd's addresses.
    pub initrd: Option<Range<u64>>,
    /// The kernel's addresses, from the 2 MiB boundary that its offsets count from.
    #[serde(default)]
    pub(crate) image: Range<u64>,
    /// The kernel has Linux's header.
    pub(crate) linux: bool,
    /// It has drivers for interrupt files. This is looked into only for a guest that can have them.
    #[serde(default)]
    pub(crate) knows_files: bool,
    stamps: Vec<Stamp>,
}

impl Loaded {
    /// Whether the kernel, in `memory` that starts at the guest's address `base`, holds all these texts.
    pub(crate) fn kernel_has(&self, memory: &File, base: u64, texts: [&str; 2]) -> Result<bool> {
        const STEP: usize = 1 << 20;

        let memory = Memory::read_only(memory, 0, self.image.end - base)?;
        let (mut missing, mut part) = (Vec::from(texts), vec![0; STEP + 64]);
        // Linux has its names after its code.
        for at in (0..(self.image.end - self.image.start).div_ceil(STEP as u64)).rev() {
            let start = self.image.start + at * STEP as u64;
            let bytes = memory.bytes(
                start - base,
                (self.image.end - start).min(part.len() as u64),
            );
            let len = bytes.copy_to(&mut part);
            missing.retain(|text| memchr::memmem::find(&part[..len], text.as_bytes()).is_none());
            if missing.is_empty() {
                break;
            }
        }
        Ok(missing.is_empty())
    }

    /// Whether no file has been changed or replaced. One that is gone has no newer version.
    pub(crate) fn is_current(&self, boot: &Boot) -> bool {
        boot.files().zip(&self.stamps).all(|(path, stamp)| {
            std::fs::metadata(path).map_or(true, |now| Stamp::of(&now) == *stamp)
        })
    }
}

/// A kernel and its initrd: open, understood, and known to fit.
pub struct Images {
    kernel: Kernel,
    source: Source,
    initrd: Option<Source>,
    memory_size: u64,
    is_virt: bool,
    name: String,
}

impl Images {
    /// Opens the files for a guest with `memory_size` bytes.
    pub fn open(boot: &Boot, memory_size: u64) -> Result<Self> {
        let name = match boot.is_from_disk() {
            true => format!("the boot loader {}", boot.first_file().display()),
            false => format!("the kernel {}", boot.kernel.display()),
        };
        let (source, kernel, own_initrd) = open_kernel(boot, memory_size).context(|| &name)?;
        let initrd = boot
            .initrd
            .as_ref()
            .map(|path| open_initrd(path).context(|| format!("the initrd {}", path.display())))
            .transpose()?
            .or(own_initrd);
        let images = Self {
            kernel,
            source,
            initrd,
            memory_size,
            is_virt: boot.machine == Profile::Virt,
            name,
        };
        images.check_fit(0)?;
        Ok(images)
    }

    /// Where memory should start, if the kernel runs at one address only.
    pub fn wanted_base(&self) -> Option<u64> {
        self.kernel.base
    }

    /// Whether the kernel has Linux's header.
    pub(crate) fn is_linux(&self) -> bool {
        self.kernel.linux
    }

    /// Such as `the kernel /boot/Image`.
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// How many bytes of memory the images and the tree take.
    pub fn footprint(&self) -> u64 {
        self.kernel.extent + self.top()
    }

    /// Bytes at the top of memory that the initrd and the tree take.
    fn top(&self) -> u64 {
        self.initrd
            .as_ref()
            .map_or(0, |initrd| initrd.len().next_multiple_of(PAGE))
            + TREE_SIZE
    }

    fn check_fit(&self, offset: u64) -> Result<()> {
        let kernel_end = offset.saturating_add(self.kernel.extent);
        // Linux keeps the rest of its last huge page for itself.
        let grain = if self.kernel.linux {
            MEMORY_GRAIN
        } else {
            PAGE
        };
        let needed = kernel_end
            .checked_next_multiple_of(grain)
            .unwrap_or(u64::MAX);
        let needed = needed.saturating_add(self.top());
        if needed <= self.memory_size {
            return Ok(());
        }
        let initrd = self
            .initrd
            .as_ref()
            .map(|file| format!(" and the initrd {}", Size(file.len())));
        Err(Error::invalid(format!(
            "{} takes {}{}, but the guest has only {}",
            self.name,
            Size(kernel_end),
            initrd.unwrap_or_default(),
            Size(self.memory_size)
        ))
        .remedy(format!(
            "give it more memory: it needs {} to load, and more to run",
            Size(
                needed
                    .checked_next_multiple_of(MEMORY_GRAIN)
                    .unwrap_or(needed)
            )
        )))
    }

    /// Where the kernel's base is in memory that starts at `memory_base`.
    pub fn offset_in(&self, memory_base: u64) -> Result<u64> {
        let Some(base) = self.kernel.base else {
            let lift = if self.is_virt && memory_base == VM_MEMORY_BASE {
                self.kernel.lift
            } else {
                0
            };
            return self.check_fit(lift).map(|()| lift);
        };
        let offset = base
            .checked_sub(memory_base)
            .filter(|&offset| offset < self.memory_size);
        let offset = offset.ok_or_else(|| {
            Error::invalid(format!(
                "{} is linked for {base:#x}, outside the guest's {} at {memory_base:#x}",
                self.name,
                Size(self.memory_size)
            ))
            .remedy(
                match base
                    .checked_sub(memory_base)
                    .filter(|&it| it < VM_MEMORY_MAX)
                {
                    _ if memory_base != VM_MEMORY_BASE => format!(
                        "leave the memory base out, or link the kernel for {memory_base:#x}"
                    ),
                    Some(offset) => format!(
                        "give the guest more than {}, or link the kernel for 0x80200000",
                        Size(offset)
                    ),
                    None => {
                        "a VM guest's memory cannot move: link the kernel for 0x80200000".into()
                    }
                },
            )
        })?;
        self.check_fit(offset)?;
        Ok(offset)
    }

    /// Copies the images into `memory`, whose first byte has the guest's address `memory_base`.
    pub fn load(&self, memory: &File, memory_base: u64) -> Result<Loaded> {
        let base = self.offset_in(memory_base)?;
        let memory = Memory::writable(memory, self.memory_size)?;
        for segment in &self.kernel.segments {
            let (start, len) = (base + segment.offset, segment.file.end - segment.file.start);
            let copied = self
                .source
                .copy_to(memory.bytes(start, len), segment.file.start);
            copied.context(|| format!("cannot load {}", self.name))?;
            memory.zero(start + len, segment.zeros);
        }
        if let Some(dynamic) = self.kernel.dynamic.clone() {
            relocate::apply(
                memory.bytes(base, self.kernel.extent),
                dynamic,
                memory_base + base,
            );
        }
        let mut loaded = Loaded {
            image: memory_base + base..memory_base + base + self.kernel.extent,
            entry: memory_base + base + self.kernel.entry,
            initrd: None,
            linux: self.kernel.linux,
            knows_files: false,
            stamps: vec![self.source.stamp()],
        };
        if let Some(initrd) = &self.initrd {
            let offset = self.memory_size - self.top();
            initrd
                .copy_to(memory.bytes(offset, initrd.len()), 0)
                .doing("load the initrd")?;
            loaded.initrd = Some(memory_base + offset..memory_base + offset + initrd.len());
            loaded.stamps.push(initrd.stamp());
        }
        Ok(loaded)
    }
}
