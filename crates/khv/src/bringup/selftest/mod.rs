//! `khv selftest`: proves a board with the guest in `crates/khv-guest/selftest`.

mod disk;
mod fences;
mod probe;
mod seal;

use std::fs;
use std::path::Path;

use khv_abi::FEATURE_LAYOUT;
use khv_client::{Error, ErrorKind, Place, Result};

use self::probe::Probe;
use crate::board::doctor::{self, Finding, Verdict};
use crate::board::layout::Layout;
use crate::board::tree::{ROOT_TREE, strings};
use crate::board::{Board, harts};

const ONLINE: &str = "/sys/devices/system/cpu/online";

/// Gives `found` each finding as it is made. The test's files go into a new folder in `folder`.
pub fn run(folder: &Path, mut found: impl FnMut(Finding)) -> Result<()> {
    found(Finding::new("board", Ok(describe()), Verdict::Ok));
    let findings = doctor::examine();
    let is_hopeless = findings.iter().any(|it| it.verdict == Verdict::Failed);
    findings.into_iter().for_each(&mut found);
    if is_hopeless {
        return Ok(());
    }
    let board = Board::open()?;
    if !board.has(FEATURE_LAYOUT) {
        let problem = "this board's firmware or module is too old for the test";
        return Err(
            Error::new(ErrorKind::Unsupported, problem).remedy("upgrade both (docs/install.md)")
        );
    }
    let (layout, probe) = (Layout::read(&board)?, Probe::new(&board, folder)?);
    let mut add = |part, result| found(Finding::new(part, result, Verdict::Failed));
    let free = lendable(&board)?;

    for (part, result) in fences::try_each(&probe, &layout, &free) {
        add(part, result);
    }
    add("hand-over", hand_over(&probe, &free));
    found(seal::try_firmware(&board, &layout));
    found(seal::try_seal(&probe, &layout));
    let mut add = |part, result| found(Finding::new(part, result, Verdict::Failed));
    let mut times = String::new();
    for (part, result) in disk::try_io(&probe, &mut times) {
        add(part, result);
    }
    let harts = if free.len() > 2 { 2 } else { 1 };
    match probe.run("latency", |spec| spec.harts = harts) {
        Ok(log) => times.insert_str(0, &log),
        Err(error) => add("latency", Err(error)),
    }
    for line in times.lines().filter_map(|line| line.strip_prefix("time ")) {
        add("latency", Ok(line.into()));
    }
    Ok(())
}

/// The harts that no guest has, but for the root's only CPU.
fn lendable(board: &Board) -> Result<Vec<u32>> {
    let only_cpu = fs::read_to_string(ONLINE)?.trim().parse().ok();
    let mut all = board.harts()?;
    all.retain(|it| {
        it.place == Place::Spare
            || it.place == Place::Root && (only_cpu.is_none() || it.cpu != only_cpu)
    });
    if all.is_empty() {
        return Err(
            Error::new(ErrorKind::NoHarts, "no hart is free for the test")
                .remedy("destroy a guest"),
        );
    }
    Ok(all.iter().map(|it| it.hart).collect())
}

fn describe() -> String {
    let tree = Path::new(ROOT_TREE);
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let text = format!(
        "{} ({}), Linux {}, KHV {}",
        strings(tree, "model").join(" "),
        strings(tree, "compatible").join(", "),
        release.trim(),
        env!("CARGO_PKG_VERSION")
    );
    text.escape_debug().collect()
}

/// Each hart comes clean from the root, and then from a guest, and goes back to where it was.
fn hand_over(probe: &Probe, free: &[u32]) -> Result<String> {
    let places = || {
        probe
            .board
            .harts()
            .map(|all| Vec::from_iter(all.iter().map(|it| it.place)))
    };
    let online = || fs::read_to_string(ONLINE);
    let before = (places()?, online()?);
    for &hart in free {
        let guest = probe.create("clean", |spec| spec.hart_ids = 1 << hart)?;
        for owner in ["the root", "a guest"] {
            if let Some((_, register)) = guest.finish()?.split_once("left ") {
                let register = register.lines().next().unwrap_or_default();
                return Err(Error::invalid(format!(
                    "hart {hart} came from {owner} with its {register}"
                )));
            }
        }
    }
    if (places()?, online()?) != before {
        return Err(Error::invalid("a hart has not come back to the root")
            .remedy("look in `khv harts` and `dmesg`"));
    }
    Ok(format!(
        "harts {} are lent with clean registers, and come back",
        harts::list(harts::mask(free.iter().copied()))
    ))
}
