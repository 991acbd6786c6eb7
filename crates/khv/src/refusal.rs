//! Puts the module's refusals into words, with who holds what was asked for.

use khv_abi::refusal::*;
use khv_abi::{ABI_VERSION, MAX_CLUSTERS, MAX_GUESTS, MAX_SLOTS};
use khv_units::Size;

use crate::{Board, Error, Spec, State, harts};

/// The refusal's cause and remedy, unless `errno` says it all. `asked` is the guest being created.
pub fn explain(board: &Board, refusal: Refusal, asked: Option<&Spec>) -> Option<Error> {
    let detail = refusal.detail;
    let (cause, remedy): (String, String) = match refusal.reason {
        0 => return None,
        REFUSED_NO_FIRMWARE => (
            "the firmware has no KHV extension".into(),
            "boot the board with KHV's build of OpenSBI (docs/boards.md)".into(),
        ),
        REFUSED_ABI_VERSION => (
            format!("the firmware has ABI version {detail}, and the module has {ABI_VERSION}"),
            "install the firmware and the module from the same release".into(),
        ),
        REFUSED_NO_POOL => (
            "the device tree sets no pool of memory aside for guests".into(),
            "give it a khv,root node with a control region and a pool (docs/boards.md)".into(),
        ),
        REFUSED_NO_PMP => (
            "the harts have no PMP that KHV can use, so no guest could be fenced in".into(),
            "use a board whose harts have at least 8 PMP entries (docs/boards.md)".into(),
        ),
        REFUSED_NO_GUEST => (
            "it does not exist".into(),
            "`khv list` shows the guests".into(),
        ),
        REFUSED_GUEST_EXISTS => match asked.and_then(|spec| spec.number) {
            Some(number) => (
                format!("{} exists", board.title(number)),
                format!("pick another number, or `khv destroy {number}` first"),
            ),
            None => (
                format!("all {MAX_GUESTS} guest numbers are taken"),
                "destroy a guest".into(),
            ),
        },
        REFUSED_STATE => (
            format!("it is {}", State::new(detail as u32, 0).name()),
            "`khv stop` stops a guest, and `khv wait` waits until it has".into(),
        ),
        REFUSED_NO_MEMORY => (
            format!(
                "it asks for {}, but the largest free range of memory in the pool is {}",
                asked.map_or("more".into(), |spec| Size(spec.memory).to_string()),
                Size(detail)
            ),
            memory_holders(board, "ask for less"),
        ),
        REFUSED_RANGE => (
            match asked.and_then(|spec| Some((spec.memory, spec.memory_base?))) {
                Some((size, base)) => {
                    format!(
                        "{} of memory at {base:#x} is in use or outside the pool",
                        Size(size)
                    )
                }
                None => "its memory is in use or outside the pool".into(),
            },
            memory_holders(board, "choose another address"),
        ),
        REFUSED_PMP_ENTRIES => (
            "fencing it in would take more PMP entries than the harts have".into(),
            "give it memory whose size is a power of two; `khv doctor` counts the entries".into(),
        ),
        REFUSED_NO_HARTS => (
            match asked {
                Some(spec) => format!(
                    "it asks for {}, but only {detail} can be had",
                    harts::count(spec.harts)
                ),
                None => format!("only {} can be had", harts::count(detail)),
            },
            hart_holders(board),
        ),
        REFUSED_HART_UNUSABLE => (
            format!(
                "hart {detail} does not exist, or cannot run a guest (it needs S-mode and PMP)"
            ),
            "`khv harts` lists the harts".into(),
        ),
        REFUSED_HART_IN_USE => (
            format!("hart {detail} is in use by {}", user_of(board, detail)),
            "pick another hart (`khv harts`), or give only a count".into(),
        ),
        REFUSED_HART_LAST => (
            format!("hart {detail} is the root's last"),
            "leave the root one hart; `khv harts` lists the others".into(),
        ),
        REFUSED_HART_HOTPLUG => (
            format!("the root could not take hart {detail} offline or bring it online"),
            "`dmesg` says why".into(),
        ),
        REFUSED_HARTS_RUNNING => (
            format!(
                "it runs {} now, more than the new maximum",
                harts::count(detail)
            ),
            "take CPUs offline in the guest first, or stop it".into(),
        ),
        REFUSED_NO_SLOT => (
            format!("all {MAX_SLOTS} of its slots hold a device"),
            "end one of its daemons".into(),
        ),
        REFUSED_SLOT_HELD | REFUSED_SLOT_OTHER => (
            format!("slot {detail} holds another device"),
            "`khv show` lists the slots".into(),
        ),
        REFUSED_SLOT_UNSETTLED => (
            format!("the daemon of slot {detail} has not finished the last run's I/O"),
            "`khv show` names its process; resume it or end it, and try again".into(),
        ),
        REFUSED_GUEST_LINGERS => (
            "a process still refers to the memory of the last guest with this number".into(),
            "end that guest's daemons and their vhost-user backends, or pick another number".into(),
        ),
        REFUSED_NO_H => (
            "VM guests need the H extension, and this board's harts lack it".into(),
            "run bare-metal guests, which need no cluster".into(),
        ),
        REFUSED_NO_HYPERVISOR => (
            format!("the kernel finds no khv-hypervisor.bin of ABI version {ABI_VERSION}"),
            "install it in /lib/firmware, from the same release as the module".into(),
        ),
        REFUSED_NO_CLUSTER => ("its cluster does not exist".into(), "`khv cluster list` shows the clusters".into()),
        REFUSED_CLUSTER_EXISTS if detail == 0 => {
            (format!("there are {MAX_CLUSTERS} clusters, as many as there can be"), "destroy one".into())
        }
        REFUSED_CLUSTER_EXISTS => ("it exists".into(), "pick another name, or destroy it first".into()),
        REFUSED_CLUSTER_IN_USE => (
            format!("{} lives in it", board.title(detail as u32)),
            format!("`khv destroy {detail}` first, and end any process that still maps its memory"),
        ),
        REFUSED_CLUSTER_FULL => (
            format!(
                "it needs {} of its cluster's memory, but only {} is not promised to other guests",
                asked.map_or("more".into(), |spec| Size(spec.min_memory.unwrap_or(spec.memory)).to_string()),
                Size(detail)
            ),
            "give it a lower minimum memory, or shrink another guest with `khv balloon`, or destroy one".into(),
        ),
        REFUSED_CLUSTER_TABLES => (
            "its cluster has no room for the page tables of so much memory".into(),
            "ask for less memory, destroy another of its guests, or make a larger cluster".into(),
        ),
        REFUSED_SEALED => (
            "it is sealed, and only it can end its run".into(),
            "`khv stop` presses its power button; else only a power cycle ends it".into(),
        ),
        REFUSED_NO_SEALING => (
            "the board's device tree does not allow sealed guests".into(),
            "give its khv,root node a khv,guarded property (docs/boards.md)".into(),
        ),
        REFUSED_ROOT_PMP => (
            "the root's harts have too few PMP entries left to be shut out of it".into(),
            "destroy a sealed guest, or make its unshared memory a power of two, at a base aligned to that".into(),
        ),
        REFUSED_PAGES_PINNED => (
            "a process still has I/O on the memory that is to be sealed".into(),
            "end that process, and try again".into(),
        ),
        REFUSED_DEVICE_OWNED => (
            match detail {
                0 => "its registers are in use".into(),
                owner => format!("{} owns it", board.title(owner as u32)),
            },
            "destroy its owner; /proc/iomem shows who holds the registers".into(),
        ),
        REFUSED_NO_ROUTE => (
            format!("the firmware cannot route its interrupt, {detail}"),
            "that takes one PLIC, or one APLIC that delivers directly (docs/devices.md)".into(),
        ),
        REFUSED_NO_FENCE => (
            "it may be able to do DMA, and no IOMMU or IOPMP can fence that in".into(),
            "give --trusted, or trusted = true, if the guest may reach all memory (docs/devices.md)".into(),
        ),
        REFUSED_FENCE_FULL => (
            "the IOMMU or IOPMP has no room left to fence its DMA".into(),
            "destroy another guest that owns a device".into(),
        ),
        REFUSED_NOT_PINNED => (
            "a VM guest whose device does DMA must keep all its memory".into(),
            "leave its minimum memory out, and give it no balloon".into(),
        ),
        REFUSED_INTERRUPT_SHARED => (
            format!("another device uses its interrupt, {detail}"),
            "unbind that device's driver; /proc/interrupts names it".into(),
        ),
        reason => (
            format!("the module refused (reason {reason}, detail {detail})"),
            "docs/abi.md lists the reasons".into(),
        ),
    };
    Some(Error::new(cause).remedy(remedy))
}

/// What each guest holds, by `describe`.
fn holders(
    board: &Board,
    describe: impl Fn(&khv_abi::ioctl::Status) -> Option<String>,
) -> Vec<String> {
    let guests = board.guests().unwrap_or_default();
    let holding = guests.iter().filter_map(|guest| {
        let held = describe(&guest.status().ok()?)?;
        Some(format!("{} holds {held}", board.title(guest.number())))
    });
    holding.collect()
}

pub fn memory_holders(board: &Board, or: &str) -> String {
    let mut held = holders(board, |it| {
        (it.cluster == 0).then(|| format!("{} at {:#x}", Size(it.memory_size), it.memory_base))
    });
    let clusters = board.clusters().unwrap_or_default();
    held.extend(
        clusters
            .iter()
            .map(|it| format!("cluster {} holds {}", it.name, Size(it.memory))),
    );
    let pool = board.info().map_or(0, |info| info.pool_size);
    match held.is_empty() {
        true => format!(
            "the pool has {}; {or}, or enlarge it (docs/boards.md)",
            Size(pool)
        ),
        false => format!(
            "{}; {or}, destroy a guest, or enlarge the pool (docs/boards.md)",
            held.join(", ")
        ),
    }
}

fn hart_holders(board: &Board) -> String {
    let held = holders(board, |it| {
        Some(harts::count(
            (it.reserved_harts | it.running_harts).count_ones(),
        ))
    });
    match held.is_empty() {
        true => "the root keeps one hart for itself; ask for fewer".into(),
        false => format!(
            "{}, and the root keeps one; ask for fewer, or resize or destroy a guest",
            held.join(", ")
        ),
    }
}

fn user_of(board: &Board, wanted: u64) -> String {
    let harts = board.harts().unwrap_or_default();
    match harts.iter().find(|(id, _)| u64::from(*id) == wanted) {
        Some((_, hart)) if hart.runs != 0 => board.title(hart.runs),
        Some((_, hart)) if hart.reserved_for != 0 => board.title(hart.reserved_for),
        _ => "a guest".into(),
    }
}
