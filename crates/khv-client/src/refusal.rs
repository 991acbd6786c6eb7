//! Puts the module's refusals into words.

use std::io;

use khv_abi::channel::MAX_CHANNELS;
use khv_abi::ioctl::Refusable;
use khv_abi::refusal::*;
use khv_abi::{
    ABI_VERSION, FEATURE_CHANNELS, FEATURE_DEBUGGING, FEATURE_IMSIC, FEATURE_PCI,
    FEATURE_VM_GUESTS, FEATURE_WATCHDOG, MAX_CLUSTERS, MAX_SLOTS,
};
use khv_units::Size;

use crate::ErrorKind::*;
use crate::{Error, Result, State};

pub(crate) fn outcome<R: Refusable>(called: io::Result<()>, request: R) -> Result<R> {
    match called {
        Ok(()) => Ok(request),
        Err(error) => Err(explain(request.refusal()).unwrap_or_else(|| error.into())),
    }
}

/// A refusal's kind, cause and remedy, unless its reason is 0.
#[rustfmt::skip]
pub fn explain(refusal: Refusal) -> Option<Error> {
    let Refusal { reason, detail } = refusal;
    let (kind, cause, remedy): (_, &str, &str) = match reason {
        0 => return None,
        REFUSED_NO_FIRMWARE => (Unsupported, "the firmware has no KHV extension",
            "boot the board with KHV's build of OpenSBI (docs/boards.md)"),
        REFUSED_ABI_VERSION => (Unsupported,
            &format!("the firmware has ABI version {detail}, and the module has {ABI_VERSION}"),
            "install the firmware and the module from the same release"),
        REFUSED_NO_POOL => (Unsupported, "the firmware has no pool of memory for guests",
            "check the khv,root node in its device tree, or give it a pool with `khv board firmware` \
             (docs/boards.md)"),
        REFUSED_NOT_RESERVED => (Unsupported,
            &format!("the firmware uses the memory at {detail:#x}, and Linux's device tree does not \
                      reserve it as mapped memory"),
            "have the boot loader apply the overlay from `khv board overlay`, in place of any other of \
             KHV's (docs/boards.md)"),
        REFUSED_PMP_LOCKED => (Unsupported,
            "the board's own firmware code locks PMP entries that KHV would need to fence guests in",
            "use an OpenSBI whose platform code locks only ranges that are closed to all (docs/boards.md)"),
        REFUSED_NOT_RESET => (Busy,
            "it cannot be reset, so it could still do the DMA that its last guest asked for",
            "reboot the board"),
        REFUSED_NO_PMP => (Unsupported,
            "the harts have no PMP that KHV can use, so no guest could be fenced in",
            "use a board whose harts have at least 8 PMP entries (docs/boards.md)"),
        REFUSED_NOT_BUILT if detail == FEATURE_VM_GUESTS => (Unsupported,
            "the khv module was built without VM guests",
            "run bare-metal guests, or build the module with KHV_VM_GUESTS=y (docs/install.md)"),
        REFUSED_NOT_BUILT if detail == FEATURE_CHANNELS => (Unsupported,
            "this firmware or this khv module has no channels",
            "install both from this release, and build the module with KHV_CHANNELS=y (docs/install.md)"),
        REFUSED_NOT_BUILT if detail == FEATURE_DEBUGGING => (Unsupported,
            "this firmware or this khv module cannot pause a guest",
            "install both from this release, and build the module with KHV_DEBUGGING=y (docs/install.md)"),
        REFUSED_NOT_BUILT if detail == FEATURE_IMSIC => (Unsupported,
            "the firmware or the module cannot give a guest interrupt files",
            "upgrade both, and build the module without KHV_IMSIC=n (docs/install.md)"),
        REFUSED_NOT_BUILT if detail == FEATURE_PCI => (Unsupported,
            "the firmware or the module is too old to give a guest a PCI bus", "upgrade both (docs/install.md)"),
        REFUSED_NOT_BUILT if detail == FEATURE_WATCHDOG => (Unsupported,
            "this firmware or this khv module has no watchdog", "install both from this release"),
        REFUSED_NOT_BUILT => (Unsupported,
            "the khv module was built without pass-through, which a guest that owns a device needs",
            "build the module with KHV_PASS_THROUGH=y (docs/install.md)"),
        REFUSED_LATER_RECORDS => (Unsupported,
            &format!("a later khv module made a guest that still exists: its records have version \
                      {detail}, and this module cannot read them"),
            "load the later module again, or reboot the board, which ends its guests"),
        REFUSED_ARGUMENT => (Invalid, &format!("the module finds a value out of range ({detail})"),
            "docs/abi.md has the limits"),
        REFUSED_CALLER => (Denied, "the firmware takes that call only from the root",
            "run khv in the root, not in a guest"),
        REFUSED_NO_DEVICE => (NotFound, "the root has no such device",
            "name a node of its device tree, or a PCI function"),
        REFUSED_NO_GUEST => (NotFound, "it does not exist", "`khv list` shows the guests"),
        REFUSED_GUEST_EXISTS => (Exists, &format!("guest {detail} exists"),
            &format!("pick another number, or `khv destroy {detail}` first")),
        REFUSED_STATE => (crate::ErrorKind::State,
            &format!("it is {}", State::new(detail as u32, 0).name()),
            "`khv stop` stops a guest, and `khv wait` waits until it has"),
        REFUSED_NO_MEMORY => (NoMemory,
            &format!("the largest free range of memory in the pool is {}", Size(detail)),
            "ask for less"),
        REFUSED_RANGE => (Busy, "that range is in use or outside the pool", "choose another address"),
        REFUSED_PMP_ENTRIES => (Exhausted,
            "fencing it in would take more PMP entries than the harts have",
            "give it memory whose size is a power of two; `khv doctor` counts the entries"),
        REFUSED_NO_HARTS => (NoHarts, &format!("only {detail} can be had"),
            "the root keeps one hart for itself; ask for fewer"),
        REFUSED_HART_UNUSABLE => (NoHarts,
            &format!("hart {detail} does not exist, or cannot run a guest (it needs S-mode and PMP)"),
            "`khv harts` lists the harts"),
        REFUSED_HART_IN_USE => (Busy, &format!("hart {detail} is in use"),
            "pick another hart (`khv harts`), or give only a count"),
        REFUSED_HART_LAST => (NoHarts, &format!("hart {detail} is the root's last"),
            "leave the root one hart; `khv harts` lists the others"),
        REFUSED_HART_HOTPLUG => (Busy,
            &format!("the root could not take hart {detail} offline or bring it online"),
            "`dmesg` says why"),
        REFUSED_HARTS_RUNNING => (crate::ErrorKind::State,
            &format!("it runs {detail} harts now, more than the new maximum"),
            "take CPUs offline in the guest first, or stop it"),
        REFUSED_NO_SLOT => (Exhausted, &format!("all of its {MAX_SLOTS} slots hold devices"),
            "see them with `khv show`; stop the guest and one of its daemons"),
        REFUSED_SLOT_HELD => (Busy, &format!("a daemon, or its last I/O, holds slot {detail}"),
            "stop that daemon, or wait for its storage to answer"),
        REFUSED_SLOT_OTHER => (Busy, &format!("slot {detail} holds another device"),
            "`khv show` lists the slots"),
        REFUSED_SLOT_UNSETTLED => (Busy,
            &format!("the daemon of slot {detail} has not finished the last run's I/O"),
            "`khv show` names its process; resume it or end it, and try again"),
        REFUSED_GUEST_LINGERS => (Busy,
            "a process still refers to the memory of the last guest with this number",
            "end that guest's daemons and their vhost-user backends, or pick another number"),
        REFUSED_NO_H => (Unsupported, "VM guests need the H extension, and this board's harts lack it",
            "run bare-metal guests, which need no cluster"),
        REFUSED_NO_HYPERVISOR => (NotFound,
            &format!("the kernel finds no khv-hypervisor.bin of ABI version {ABI_VERSION}"),
            "install it in /lib/firmware, from the same release as the module"),
        REFUSED_NO_CLUSTER => (NotFound, "its cluster does not exist",
            "`khv cluster list` shows the clusters"),
        REFUSED_CLUSTER_EXISTS if detail == 0 => (Exhausted,
            &format!("there are {MAX_CLUSTERS} clusters, as many as there can be"), "destroy one"),
        REFUSED_CLUSTER_EXISTS => (Exists, "it exists", "pick another name, or destroy it first"),
        REFUSED_CLUSTER_IN_USE => (Busy, &format!("guest {detail} lives in it"),
            &format!("`khv destroy {detail}` first, and end any process that still maps its memory")),
        REFUSED_CLUSTER_FULL => (NoMemory,
            &format!("only {} is not promised to other guests", Size(detail)),
            "give it a lower minimum memory, or shrink another guest with `khv balloon`, or destroy one"),
        REFUSED_CLUSTER_TABLES => (Exhausted,
            "its cluster has no room for the page tables of so much memory",
            "ask for less memory, destroy another of its guests, or make a larger cluster"),
        REFUSED_SEALED => (Sealed, "it is sealed, and only it can end its run",
            "`khv stop` presses its power button; else only a power cycle ends it"),
        REFUSED_NO_SEALING => (Unsupported, "the firmware does not know how to keep the root from resetting this board",
            "apply the overlay from `khv board overlay` to the firmware's device tree (docs/boards.md)"),
        REFUSED_ROOT_PMP => (Exhausted,
            "the root's harts have too few PMP entries left to be shut out of it",
            "destroy a sealed guest, or make its unshared memory a power of two, as --memory 18M does"),
        REFUSED_PAGES_PINNED => (Busy, "a process still has I/O on the memory that is to be sealed",
            "end that process, and try again"),
        REFUSED_DEVICE_OWNED => (Busy, "its registers are in use",
            "destroy its owner; /proc/iomem shows who holds the registers"),
        REFUSED_NO_ROUTE => (Unsupported,
            &format!("the firmware cannot route its interrupt, {detail}"),
            "that takes one PLIC, or one APLIC that delivers directly (docs/devices.md)"),
        REFUSED_NO_FENCE if detail == NO_FENCE_IN_IOPMP => (Unsupported,
            "its DMA passes an IOPMP, which cannot open this guest's memory to it, trusted or not",
            "give it to a bare-metal guest, and check its khv,iopmp-rrid (docs/devices.md)"),
        REFUSED_NO_FENCE => (Unsupported,
            "it may be able to do DMA, and no IOMMU or IOPMP can fence that in",
            "give --trusted, or trusted = true, if the guest may reach all memory (docs/devices.md)"),
        REFUSED_FENCE_FULL => (Exhausted, "the IOMMU or IOPMP has no room left to fence its DMA",
            "destroy another guest that owns a device"),
        REFUSED_NOT_PINNED => (Invalid, "a VM guest whose device does DMA must keep all its memory",
            "leave its minimum memory out, and give it no balloon"),
        REFUSED_INTERRUPT_SHARED => (Busy, &format!("another device uses its interrupt, {detail}"),
            "unbind that device's driver; /proc/interrupts names it"),
        REFUSED_NO_CHANNEL => (NotFound, "there is no such channel", "`khv channel list` shows the channels"),
        REFUSED_CHANNEL_EXISTS if detail == 0 => (Exhausted,
            &format!("there are {MAX_CHANNELS} channels, as many as there can be"), "destroy one"),
        REFUSED_CHANNEL_EXISTS => (Exists, "it exists", "pick another name, or destroy it first"),
        REFUSED_CHANNEL_IN_USE if detail == 0 => (Busy, "a program in the root has it open",
            "end that program; `fuser /dev/khv-channels/*` names it"),
        REFUSED_CHANNEL_IN_USE => (Busy, &format!("guest {detail} is a member"),
            &format!("`khv destroy {detail}` first")),
        REFUSED_CHANNEL_ENTRIES => (Exhausted, &format!("the guest would need {detail} PMP entries"),
            "its memory and each device and channel take one if the size is a power of two, and \
             otherwise two; change the sizes, or put several queues into one channel"),
        REFUSED_DEBUGGED => (Busy, "a debugger or a dump has hold of it",
            "detach gdb or end `khv gdb`, or wait for `khv dump`"),
        REFUSED_NO_FILES => (Unsupported, "its harts have no interrupt files that it could own",
            "leave `interrupts` out, so that it gets a PLIC"),
        REFUSED_HAS_FILES => (State, "it owns its harts' interrupt files, so it keeps exactly those harts",
            "create it with --max-harts, or with --interrupts plic"),
        _ => (Other, &format!("the module refused (reason {reason}, detail {detail})"),
            "docs/abi.md lists the reasons"),
    };
    Some(Error::new(kind, cause).remedy(remedy).refused(refusal))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_refusal_has_a_remedy_and_a_kind_that_survives_json() {
        let explained = |reason| explain(Refusal { reason, detail: 1 }).unwrap();
        for reason in 1..=REFUSED_HAS_FILES {
            let error = explained(reason);
            assert!(error.advice().is_some() && error.kind() != Other, "{error}");
            assert_eq!(error.refusal().reason, reason);
            let json = serde_json::to_string(&error).unwrap();
            assert_eq!(serde_json::from_str::<Error>(&json).unwrap(), error);
        }
        assert_eq!(explained(REFUSED_GUEST_EXISTS).kind(), Exists);
        assert_eq!(explained(REFUSED_NO_MEMORY).kind(), NoMemory);
    }
}
