//! Which functions the instructions of a guest's disk read belong to.

use std::collections::BTreeMap;
use std::path::Path;

use khv_board_tests::Block;
use xtask::command::{Run, tool};
use xtask::workspace::Workspace;
use xtask::{cross, firmware};

const FIRMWARE: u64 = 0x8000_0000;
/// The board's memory, in which only the firmware and the hypervisor run without paging.
const HYPERVISOR: u64 = 0x8020_0000;
/// Programs are linked below the firmware. What they share with the kernel is mapped far above.
const SHARED: u64 = 1 << 36;
const KERNEL: u64 = 1 << 63;
/// Smaller functions are left out of the list, but not out of their part's total.
const LEAST: f64 = 20.0;

/// Functions by their addresses.
struct Symbols(BTreeMap<u64, String>);

impl Symbols {
    /// From lines of `nm` or `/proc/kallsyms`: an address, a type, and a name.
    fn parse(text: &str) -> Self {
        let function = |line: &str| {
            let (address, rest) = line.split_once(' ')?;
            let name = rest.strip_prefix(['t', 'T', 'w', 'W'])?.trim();
            let address = u64::from_str_radix(address, 16).ok()?;
            // The assembler's own labels begin with these.
            (!name.starts_with(['$', '.'])).then(|| (address, name.replace('\t', " ")))
        };
        Self(text.lines().filter_map(function).collect())
    }

    fn of_program(path: &Path) -> Self {
        let mut nm = tool("riscv64-linux-gnu-nm");
        Self::parse(&nm.arg("--demangle").arg(path).capture().unwrap())
    }

    /// The function's name, and whether it begins at this address.
    fn find(&self, address: u64) -> (&str, bool) {
        let found = self.0.range(..=address).next_back();
        found.map_or(("", false), |(start, name)| (name, *start == address))
    }
}

/// What one function did for each read.
#[derive(Default)]
struct Cost {
    instructions: f64,
    calls: f64,
}

/// Prints the mean of `reads`. The guest made the marks, and the texts are each
/// kernel's `/proc/kallsyms`.
pub fn print(reads: &[Vec<Block>], guest: &str, root: &str) {
    let workspace = Workspace::load().unwrap();
    let source = firmware::source(xtask::board::Config::default().opensbi.as_deref()).unwrap();
    let image = firmware::patched(&workspace, &source, &[]).unwrap();
    let firmware = Symbols::of_program(&image.with_extension("elf"));
    let programs = cross::programs(&workspace).unwrap();
    let daemon = Symbols::of_program(programs.iter().find(|it| it.ends_with("khv-blk")).unwrap());
    let (guest, root) = (Symbols::parse(guest), Symbols::parse(root));

    let place = |address, in_guest| match (address, in_guest) {
        (FIRMWARE..HYPERVISOR, true) => {
            ("firmware, guest's hart", firmware.find(address - FIRMWARE))
        }
        (FIRMWARE..HYPERVISOR, false) => {
            ("firmware, root's hart", firmware.find(address - FIRMWARE))
        }
        (HYPERVISOR..SHARED, _) => ("hypervisor", ("", false)),
        (KERNEL.., true) => ("guest's kernel", guest.find(address)),
        (KERNEL.., false) => match root.find(address) {
            found if found.0.ends_with("[khv]") => ("khv.ko", found),
            found => ("root's kernel", found),
        },
        (_, true) => ("guest's program", ("", false)),
        (SHARED.., false) => ("khv-blk", ("the vDSO", false)),
        (_, false) => ("khv-blk", daemon.find(address)),
    };
    let mut parts = BTreeMap::<_, BTreeMap<_, Cost>>::new();
    let share = 1.0 / reads.len() as f64;
    for block in reads.iter().flatten() {
        for (runs, in_guest) in [(block.own_runs, true), (block.other_runs, false)] {
            if runs != 0 {
                let (part, (name, is_start)) = place(block.address, in_guest);
                let cost = parts.entry(part).or_default().entry(name).or_default();
                cost.instructions += (runs * block.length) as f64 * share;
                cost.calls += if is_start { runs as f64 * share } else { 0.0 };
            }
        }
    }
    for (part, functions) in parts {
        let total: f64 = functions.values().map(|cost| cost.instructions).sum();
        println!("{total:12.0}   calls  {part}");
        let mut functions = Vec::from_iter(functions);
        functions.retain(|(name, cost)| !name.is_empty() && cost.instructions >= LEAST);
        functions.sort_by(|a, b| b.1.instructions.total_cmp(&a.1.instructions));
        for (name, cost) in functions {
            println!("{:12.0} {:7.2}    {name}", cost.instructions, cost.calls);
        }
    }
}
