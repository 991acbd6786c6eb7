//! RISC-V's memory model, RVWMO, forbids the bad outcome of each test in `litmus/`, and allows it
//! without any one of the test's fences.

mod herd;
mod order;
mod parse;
mod program;
mod source;

use std::fs;

use xtask::workspace;

use order::{Compiler, Order};
use parse::{Action, Test};

/// The test without each of its fences in turn, and where that fence is.
fn weakened(test: &Test) -> Vec<(Test, &str)> {
    let mut variants = Vec::new();
    for (hart, steps) in test.harts.iter().enumerate() {
        for (index, step) in steps.iter().enumerate() {
            let mut variant = test.clone();
            match &mut variant.harts[hart][index].action {
                Action::Fence(_) => drop(variant.harts[hart].remove(index)),
                Action::Access(access) if access.order == Order::Relaxed => continue,
                Action::Access(access) => access.order = Order::Relaxed,
            }
            variants.push((variant, step.origin.as_str()));
        }
    }
    variants
}

fn check(file: &str) {
    let text = fs::read_to_string(workspace::path("tests/models/litmus").join(file)).unwrap();
    let tests = parse::parse(&text).unwrap_or_else(|error| panic!("{file}, {error:#}"));
    assert!(!tests.is_empty());

    // Each program has a title, and whether its outcome must be allowed.
    let (mut programs, mut claims) = (Vec::new(), Vec::new());
    for test in &tests {
        let variants = weakened(test);
        assert!(!variants.is_empty(), "`{}` has no fence", test.name);
        let has_firmware = test.harts.iter().flatten().any(|step| step.in_firmware);
        let compilers = [Compiler::Standard, Compiler::Gcc12];
        for compiler in compilers.into_iter().take(1 + usize::from(has_firmware)) {
            let mut add = |test, title, allowed| {
                programs.push(program::write(&programs.len().to_string(), test, compiler));
                claims.push((title, allowed));
            };
            let title = format!("{} ({compiler:?})", test.name);
            add(test, title.clone(), false);
            for (variant, fence) in &variants {
                add(variant, format!("{title}, without {fence}"), true);
            }
        }
    }

    let verdicts = herd::allows(&programs).unwrap();
    let mut wrong = String::new();
    for ((program, (title, expected)), allowed) in programs.iter().zip(claims).zip(verdicts) {
        let verdict = format!("{}: {title}", if allowed { "fails" } else { "holds" });
        println!("{verdict}");
        if allowed != expected {
            wrong += &format!("\n{verdict}\n{program}");
        }
    }
    assert!(wrong.is_empty(), "{file} is wrong about these\n{wrong}");
}

#[test]
fn no_notify_is_lost_on_weak_memory() {
    check("fifo.txt");
}

#[test]
fn rings_lose_no_buffer_or_interrupt_on_weak_memory() {
    check("ring.txt");
}

#[test]
fn accesses_and_resets_keep_their_order_on_weak_memory() {
    check("access.txt");
}

#[test]
fn harts_miss_no_kick_or_store_on_weak_memory() {
    check("harts.txt");
}

#[test]
fn no_post_or_ring_is_lost_on_weak_memory() {
    check("posts.txt");
}
