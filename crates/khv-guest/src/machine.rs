//! What the guest learns from its device tree.

use core::ops::Range;

use fdt::Fdt;
use fdt::node::FdtNode;
use khv_abi::virt;
use khv_abi::window::{SOURCE_CONSOLE, WINDOW_SIZE, WINDOW_SPARE_HARTS};

const PAGE: usize = 4096;
/// For the rings of a guest that is not sealed: enough for 32 queues.
const RINGS: usize = 256 << 10;

/// What the guest was given. Every range is of addresses.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Machine {
    /// All of its memory.
    pub memory: Range<usize>,
    /// The program, with its stacks.
    pub image: Range<usize>,
    /// The device tree.
    pub tree: Range<usize>,
    /// What `--initrd` loaded.
    pub initrd: Option<Range<usize>>,
    /// Set aside for virtio. In a sealed guest it is the shared memory, and all that the root reaches.
    pub shared: Range<usize>,
    /// What none of those use: the program's, for a heap or anything else.
    pub free: Range<usize>,
    /// Whether the tree gives it shared memory, as it does for a sealed guest that can have devices.
    pub bounces: bool,
    /// The device window, for a driver that loads and stores.
    pub window: usize,
    /// The most harts that it can ever run.
    pub harts: usize,
    /// The rate of [`cpu::time`](crate::cpu::time).
    pub ticks_per_second: usize,
    /// Whether its harts have Sstc, with which they set their timers without the firmware.
    pub sstc: bool,
    /// KHV's defaults for Linux, and then the text of `--append`.
    pub command_line: &'static str,
    fdt: Fdt<'static>,
}

/// A device that the guest owns, by `--device`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// Its first range of registers, which the guest reaches with no trap.
    pub registers: Range<usize>,
    /// Its source in the [`Plic`](crate::Plic).
    pub source: Option<u32>,
}

impl Machine {
    /// Reads the tree that hart 0 finds in `a1`, for a program that lies at `image`. `None` if it is
    /// not a KHV guest's.
    ///
    /// # Safety
    ///
    /// `tree` must point to a flattened device tree that stays as it is.
    pub unsafe fn from_tree(tree: *const u8, image: Range<usize>) -> Option<Self> {
        // SAFETY: the caller's promise.
        let fdt: Fdt<'static> = unsafe { Fdt::from_ptr(tree) }.ok()?;
        let tree = tree as usize..tree as usize + fdt.total_size();
        let chosen = |name| fdt.find_node("/chosen")?.property(name);
        let number = |name| chosen(name)?.as_usize();
        let initrd = number("linux,initrd-start").zip(number("linux,initrd-end"));
        let initrd = initrd.map(|(start, end)| start..end);

        // The loader puts the tree at the top of private memory, and the initrd below it.
        let top = initrd.as_ref().unwrap_or(&tree).start;
        let mut free = image.end.next_multiple_of(PAGE).min(top)..top;
        let listed = fdt.find_compatible(&["khv,shared-memory"]).and_then(range);
        let shared = listed.clone().unwrap_or_else(|| {
            let start = free.start;
            free.start = (start + RINGS).min(top);
            start..free.start
        });
        let spare_harts = range(fdt.find_compatible(&["khv,spare-harts"])?)?;
        let cpu = fdt.cpus().next()?;
        let extensions = cpu.property("riscv,isa-extensions")?.value;
        let command_line = chosen("bootargs").and_then(|it| it.as_str());
        Some(Self {
            memory: range(fdt.find_node("/memory")?)?,
            image,
            tree,
            initrd,
            shared,
            free,
            bounces: listed.is_some(),
            window: spare_harts.start - WINDOW_SPARE_HARTS as usize,
            harts: fdt.cpus().count(),
            ticks_per_second: cpu.timebase_frequency(),
            sstc: extensions.split(|&byte| byte == 0).any(|it| it == b"sstc"),
            command_line: command_line.unwrap_or_default(),
            fdt,
        })
    }

    /// The first device that is compatible with this, such as `google,goldfish-rtc`.
    ///
    /// One that the guest owns comes before one in a slot. The clock and the 16550 that the firmware
    /// emulates for every guest are never meant: [`fdt`](Self::fdt) has those.
    pub fn device(&self, compatible: &str) -> Option<Device> {
        let offset = |node: &FdtNode| Some(range(*node)?.start.wrapping_sub(self.window));
        // They have the last two sources, which the machine virt moves.
        let is_virt = self.is_virt();
        let usual = |source| {
            if is_virt {
                virt::source(source)
            } else {
                source
            }
        };
        let fits = |node: &FdtNode| {
            is_compatible(*node, compatible) && source(*node).map(usual) < Some(SOURCE_CONSOLE)
        };
        let nodes = self.fdt.all_nodes().filter(fits);
        let node = nodes.min_by_key(|node| offset(node) < Some(WINDOW_SIZE as usize))?;
        Some(Device {
            registers: range(node)?,
            source: source(node),
        })
    }

    /// Whether its sources have the numbers of the machine virt.
    pub(crate) fn is_virt(&self) -> bool {
        let mut nodes = self.fdt.all_nodes();
        nodes.any(|it| is_compatible(it, "virtio,mmio") && source(it) >= Some(SOURCE_CONSOLE))
    }

    /// The values that the command line gives a name: one for each word `name=VALUE`.
    pub fn options(&self, name: &str) -> impl Iterator<Item = &'static str> {
        let words = self.command_line.split(' ');
        words.filter_map(move |word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// The whole tree.
    pub fn fdt(&self) -> &Fdt<'static> {
        &self.fdt
    }
}

pub(crate) fn range(node: FdtNode) -> Option<Range<usize>> {
    let region = node.reg()?.next()?;
    let start = region.starting_address as usize;
    Some(start..start + region.size?)
}

pub(crate) fn source(node: FdtNode) -> Option<u32> {
    let cells = node.property("interrupts")?.value;
    cells.first_chunk().copied().map(u32::from_be_bytes)
}

pub(crate) fn is_compatible(node: FdtNode, wanted: &str) -> bool {
    let names = node.compatible();
    names.is_some_and(|names| names.all().any(|name| name == wanted))
}
