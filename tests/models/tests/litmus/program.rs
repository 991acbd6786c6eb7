//! Writes a test as RISC-V assembly, in herd7's litmus format.

use std::collections::HashMap;

use crate::order::{Compiler, Order};
use crate::parse::{Action, Step, Test};

/// The test as `firmware`, the firmware's compiler, would build it.
pub fn write(name: &str, test: &Test, firmware: Compiler) -> String {
    let mut start = test.start.clone();
    let mut results = HashMap::new();
    let mut columns = Vec::new();
    for (hart, steps) in test.harts.iter().enumerate() {
        check_devices(steps);
        let mut column = vec![format!("P{hart}")];
        for (index, step) in steps.iter().enumerate() {
            let access = match &step.action {
                Action::Fence(operands) => {
                    column.push(on_memory(&format!("fence {operands}")));
                    continue;
                }
                Action::Access(access) => access,
            };
            let [address, operand, result] = [5, 6, 7].map(|n| format!("x{}", n + 3 * index));
            start.push(format!("{hart}:{address}={}", access.word));
            start.push(format!("{hart}:{operand}={}", access.operand));
            if let Some(name) = &access.result {
                results.insert(name.as_str(), format!("{hart}:{result}"));
            }
            let compiler = match step.in_firmware {
                true => firmware,
                false => Compiler::Standard,
            };
            for name in compiler.emit(&access.plain, access.order) {
                column.push(match name.as_str() {
                    "lw" => format!("lw {result},0({address})"),
                    "sw" => format!("sw {operand},0({address})"),
                    fence if fence.starts_with("fence") => on_memory(fence),
                    amo => format!("{amo} {result},{operand},({address})").replace("aqrl", "aq.rl"),
                });
            }
        }
        columns.push(column);
    }

    let mut text = format!("RISCV {name}\n{{ {}; }}\n", start.join("; "));
    for row in 0..columns.iter().map(Vec::len).max().unwrap_or(0) {
        let cells = columns.iter().map(|it| it.get(row).map_or("", |it| it));
        text += &format!("{} ;\n", Vec::from_iter(cells).join(" | "));
    }
    let outcome = test.never.iter().map(|term| {
        let (name, value) = term.split_once('=').expect("`never` takes name=value");
        format!("{}={value}", results.get(name).map_or(name, |it| it))
    });
    text + &format!("exists ({})\n", Vec::from_iter(outcome).join(" /\\ "))
}

/// RVWMO leaves devices out, so their registers are checked as if they were memory.
fn on_memory(fence: &str) -> String {
    let merged = fence.replace("iorw", "rw").replace("ow", "w");
    merged.replace('i', "r").replace('o', "w")
}

/// That is sound only if a hart that uses a device relies on nothing that orders just memory. So
/// it may have one fence between two accesses, and the fence must name the kind of each.
fn check_devices(steps: &[Step]) {
    let actions = Vec::from_iter(steps.iter().map(|step| &step.action));
    let is_device = |it: &&Action| matches!(it, Action::Access(it) if it.word.starts_with("io_"));
    if !actions.iter().any(is_device) {
        return;
    }
    let covers = |set: &str, action: &Action| match action {
        Action::Access(access) if access.order == Order::Relaxed => {
            set.contains(match (access.plain.as_str(), is_device(&action)) {
                ("lw", true) => &['i'][..],
                (_, true) => &['o'],
                ("lw", false) => &['r'],
                ("sw", false) => &['w'],
                (_, false) => &['r', 'w'],
            })
        }
        _ => false,
    };
    let is_sound = match actions[..] {
        [before, Action::Fence(operands), after] => operands
            .split_once(',')
            .is_some_and(|(earlier, later)| covers(earlier, before) && covers(later, after)),
        [Action::Access(before), Action::Access(after)] => {
            [before.order, after.order] == [Order::Relaxed; 2]
        }
        _ => false,
    };
    let origins = Vec::from_iter(steps.iter().map(|step| &step.origin));
    assert!(is_sound, "this does not order a device: {origins:#?}");
}
