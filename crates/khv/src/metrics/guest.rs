//! What the module and the firmware know of a guest.

use khv_client::{Result, Slot, State};

use super::text::{Labels, Page, metric};
use crate::board::Board;
use crate::guest::Guest;

/// Adds a guest's own metrics, and gives the labels of each of its slots with the slot's number.
pub(super) fn describe(
    page: &mut Page,
    board: &Board,
    guest: &Guest,
) -> Result<Vec<(Labels, u32)>> {
    let (status, counters, number) = (guest.status()?, guest.counters(board)?, guest.number());
    // A name stays when the guest is started again, and its number may not.
    let name = board
        .name(number)
        .map_or(number.to_string(), |it| it.to_string());
    let (labels, state) = (Labels::default().and("guest", name), State::of(&status));
    let info = labels.and("number", number).and("state", state.name());
    page.add(metric("guest_info", "A guest's number and state"), &info, 1);

    let backing = guest.backing();
    #[rustfmt::skip]
    let figures = [
        ("guest_running", "Whether it runs", Some(state.is_active().into())),
        ("guest_starts_total", "Times that it was started", Some(status.starts)),
        ("guest_harts", "Harts that run it", Some(status.running_harts.count_ones().into())),
        ("guest_min_harts", "Its minimum of harts", Some(status.min_harts.into())),
        ("guest_max_harts", "Its maximum of harts", Some(status.max_harts.into())),
        ("guest_memory_bytes", "Its whole memory", Some(status.memory_size)),
        ("guest_memory_held_bytes", "What a VM guest holds of its cluster's memory", backing.map(|it| it.held)),
        ("guest_memory_allowance_bytes", "What its cluster keeps for a VM guest", backing.map(|it| it.allowance)),
        ("guest_traps_total", "Accesses to the device window", Some(counters.traps)),
        ("guest_sbi_calls_total", "Calls to the firmware", counters.sbi_calls),
        ("guest_emulations_total", "Other exceptions that the firmware handled", counters.emulations),
        ("guest_doorbells_total", "Times that the root was interrupted for its devices", Some(counters.doorbells)),
        ("guest_interrupts_total", "Interrupts that the root sent to it", Some(counters.interrupts)),
        ("guest_sync_accesses_total", "Register accesses that waited for a daemon", Some(counters.sync_accesses)),
        ("guest_sync_timeouts_total", "Register accesses that no daemon answered in time", Some(counters.sync_timeouts)),
        ("guest_dma_faults_total", "Blocked DMA by a device that it owns", Some(counters.dma_faults)),
        ("guest_exits_total", "A VM guest's exits to its hypervisor", counters.exits),
    ];
    for (name, help, value) in figures {
        value.inspect(|value: &u64| page.add(metric(name, help), &labels, value));
    }

    let slots = Slot::all(&status).into_iter().map(|slot| {
        let labels = labels.and("slot", slot.slot);
        let notifies = metric("slot_notifies_total", "The guest's notifies to a slot");
        page.add(notifies, &labels, slot.notifies);
        let interrupts = metric("slot_interrupts_total", "A slot's interrupts to the guest");
        page.add(interrupts, &labels, slot.interrupts);
        (labels, slot.slot)
    });
    Ok(slots.collect())
}
