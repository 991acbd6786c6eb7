//! What a line of source orders, and the instructions that compilers make of that.

use std::fs;

use anyhow::{Context, Result};
use xtask::command::{Run, tool};
use xtask::workspace;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Relaxed,
    Acquire,
    Release,
    Full,
}

impl Order {
    /// The order of the access in this line of C or Rust.
    pub fn of(quote: &str) -> Self {
        let order = |word| match word {
            "Acquire" | "__ATOMIC_ACQUIRE" | "khv_acquire" | "smp_load_acquire" => {
                Some(Self::Acquire)
            }
            "Release" | "__ATOMIC_RELEASE" | "khv_release" => Some(Self::Release),
            "SeqCst" | "__ATOMIC_SEQ_CST" | "khv_set_bits" | "xchg" => Some(Self::Full),
            _ => None,
        };
        let mut words = quote.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        words.find_map(order).unwrap_or(Self::Relaxed)
    }
}

/// The operands of the fence in this line, such as `r,rw`.
pub fn fence_of(quote: &str) -> Result<String> {
    if let Some((_, assembly)) = quote.split_once("\"fence ") {
        let operands = assembly.chars().take_while(|letter| *letter != '"');
        return Ok(operands.filter(|letter| *letter != ' ').collect());
    }
    let known = [
        ("fence(SeqCst);", "rw,rw"),
        // These are OpenSBI's.
        ("mb();", "iorw,iorw"),
        ("writel(", "w,o"),
        ("sbi_ipi_raw_send(", "ow,ow"),
    ];
    let fence = known.iter().find(|(start, _)| quote.starts_with(start));
    Ok(fence.context("order.rs knows no such fence")?.1.into())
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compiler {
    /// The mapping of RISC-V's psABI. LLVM, GCC 13 and later, and Linux's macros follow it.
    Standard,
    /// Debian 12's, whose mapping is older. It matters only for the firmware.
    Gcc12,
}

impl Compiler {
    /// The instructions for `plain`, which is `lw`, `sw` or an AMO such as `amoor.w`, in `order`.
    pub fn emit(self, plain: &str, order: Order) -> Vec<String> {
        use {Compiler::*, Order::*};

        let code = match (plain, order, self) {
            (_, Relaxed, _) => "@",
            ("lw", Acquire, Standard) => "@; fence r,rw",
            ("lw", Acquire, Gcc12) => "@; fence iorw,iorw",
            ("lw", Full, Standard) => "fence rw,rw; @; fence r,rw",
            ("sw", Release, Standard) => "fence rw,w; @",
            ("sw", Release, Gcc12) => "fence iorw,ow; amoswap.w",
            ("lw" | "sw", ..) => panic!("order.rs lacks {self:?}'s code for {order:?} {plain}"),
            (_, Acquire, _) => "@.aq",
            (_, Release, Standard) => "@.rl",
            (_, Release, Gcc12) => "fence iorw,ow; @",
            (_, Full, Standard) => "@.aqrl",
            (_, Full, Gcc12) => "fence iorw,ow; @.aq",
        };
        code.split("; ").map(|it| it.replace('@', plain)).collect()
    }
}

/// The fences and accesses that the firmware's compiler makes of a statement about `u32 *p`.
fn compile(statement: &str) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    let program = format!("#include \"base.h\"\nvoid f(u32 *p) {{ {statement}; }}\n");
    fs::write(dir.path().join("f.c"), program).unwrap();
    fs::write(dir.path().join("khv_abi.h"), "").unwrap();
    let mut gcc = tool("riscv64-linux-gnu-gcc");
    gcc.args(["-O2", "-S", "-o-", "f.c", "-I.", "-I"]);
    gcc.arg(workspace::path("firmware/khv")).current_dir(&dir);
    let assembly = gcc.capture().unwrap();
    let instructions = assembly.split(['\n', ';']).filter_map(|instruction| {
        match Vec::from_iter(instruction.split_whitespace())[..] {
            ["fence"] => Some("fence iorw,iorw".into()),
            ["fence", operands] => Some(format!("fence {operands}")),
            [name, ..] if ["lw", "sw"].contains(&name) || name.starts_with("amo") => {
                Some(name.into())
            }
            _ => None,
        }
    });
    instructions.collect()
}

#[test]
fn the_firmwares_compiler_emits_the_instructions_that_are_checked() {
    let atomics = [
        ("lw", "khv_peek(p)"),
        ("lw", "khv_acquire(p)"),
        ("sw", "khv_release(p, 1)"),
        ("amoadd.w", "khv_count(p)"),
        ("amoor.w", "khv_set_bits(p, 1)"),
        ("amoswap.w", "__atomic_exchange_n(p, 1, __ATOMIC_ACQUIRE)"),
        ("amoand.w", "__atomic_fetch_and(p, 1, __ATOMIC_RELEASE)"),
        ("amoand.w", "__atomic_fetch_and(p, 1, __ATOMIC_SEQ_CST)"),
    ];
    let emitted = atomics.map(|(_, statement)| compile(statement));
    let checked = [Compiler::Standard, Compiler::Gcc12]
        .map(|it| atomics.map(|(plain, statement)| it.emit(plain, Order::of(statement))));
    assert!(
        checked.contains(&emitted),
        "it emits {emitted:?}, which is neither of {checked:?}"
    );
}
