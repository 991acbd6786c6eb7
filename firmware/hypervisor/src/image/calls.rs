//! The guest's SBI calls. The firmware answers most; none reaches it with a guest's address.

use core::sync::atomic::Ordering::{Relaxed, Release};

use khv_abi::MAX_GUEST_HARTS;
use khv_abi::pages::LOG_CHUNK;
use khv_abi::sbi::SBI_WANT_PAGES;
use khv_abi::vm::VM_PAGE_SIZE;
use khv_hypervisor::gstage::Backing;

use crate::sbi::{
    self, Answer, BASE, CONSOLE, Call, HSM, IPI, KHV, PMU, PUTCHAR, RESET, RFENCE, TIME,
};
use crate::vcpu::Vcpu;
use crate::{csr, entry, faults, legacy};

const HSM_STOPPED: u64 = 1;
const HFENCE_VVMA_ASID: u64 = 5;
const HFENCE_VVMA: u64 = 6;

pub fn handle(vcpu: &mut Vcpu) {
    let is_legacy = vcpu.registers[17] < BASE;
    let call = Call {
        extension: vcpu.registers[17],
        function: vcpu.registers[16],
        arguments: core::array::from_fn(|i| vcpu.registers[10 + i]),
    };
    let answer = match legacy::modernize(vcpu, call) {
        Ok(Some(call)) => answer(vcpu, call),
        Ok(None) => return,
        Err(error) => Err(error),
    };
    vcpu.pc = vcpu.pc.wrapping_add(4);
    vcpu.registers[10] = answer.err().unwrap_or(0) as u64;
    // The legacy calls return one register.
    if !is_legacy {
        vcpu.registers[11] = answer.unwrap_or(0);
    }
}

fn answer(
    vcpu: &mut Vcpu,
    Call {
        extension,
        function,
        arguments,
    }: Call,
) -> Answer {
    let [a0, a1, a2, ..] = arguments;
    let pass_on = |vcpu: &Vcpu, function| {
        vcpu.step_aside();
        sbi::call(extension, function, &arguments)
    };

    match (extension, function) {
        (TIME, 0) | (sbi::LEGACY_SET_TIMER, _) => vcpu.set_timer(a0),
        (sbi::LEGACY_CLEAR_IPI, _) => {
            change_csr!("csrc", "hvip", csr::SOFTWARE << 1);
            Ok(0)
        }
        (sbi::GETCHAR | sbi::LEGACY_SHUTDOWN, _) => pass_on(vcpu, 0),
        (IPI, 0) => {
            mark_ipis(vcpu, a0, a1);
            pass_on(vcpu, 0)
        }
        // The guest's address translations are the VS-stage's.
        (RFENCE, 1) => pass_on(vcpu, HFENCE_VVMA),
        (RFENCE, 2) => pass_on(vcpu, HFENCE_VVMA_ASID),
        (HSM, 0) => start_hart(vcpu, a0, a1, a2),
        (CONSOLE, 0 | 1) => console(vcpu, function == 0, a0, a1, a2),
        (KHV, _) if function == SBI_WANT_PAGES.into() => Err(sbi::DENIED),
        // The firmware allows the suspend that returns, and no counter call that takes an address.
        (RFENCE, 0) | (HSM, 1..=3) | (CONSOLE, 2) | (PUTCHAR | BASE | RESET | PMU | KHV, _) => {
            pass_on(vcpu, function)
        }
        _ => Err(sbi::NOT_SUPPORTED),
    }
}

fn mark_ipis(vcpu: &Vcpu, mask: u64, base: u64) {
    let harts = match base {
        u64::MAX => u32::MAX,
        _ if base < MAX_GUEST_HARTS.into() => (mask << base) as u32,
        _ => 0,
    };
    // Pairs with the acquire in `Vcpu::take_interrupt`.
    vcpu.vm.page.ipis.fetch_or(harts, Release);
}

fn start_hart(vcpu: &Vcpu, hart: u64, address: u64, argument: u64) -> Answer {
    let page = vcpu.vm.page;
    if hart >= page.hart_count.into() {
        return Err(sbi::INVALID_PARAM);
    }
    vcpu.vm
        .gstage
        .page_at(address)
        .ok_or(sbi::INVALID_ADDRESS)?;
    vcpu.vm.locked(|| {
        if sbi::call(HSM, 2, &[hart])? != HSM_STOPPED {
            return Err(sbi::ALREADY_AVAILABLE);
        }
        page.harts[hart as usize].entry.store(address, Relaxed);
        page.harts[hart as usize].argument.store(argument, Relaxed);
        page.ipis.fetch_and(!(1 << hart), Relaxed);
        sbi::call(HSM, 0, &[hart, entry::address(), &raw const *page as u64])
    })
}

/// The hart does not step aside here, so the frame stays the guest's while the firmware uses it.
fn console(vcpu: &mut Vcpu, write: bool, size: u64, address: u64, address_high: u64) -> Answer {
    let gstage = vcpu.vm.gstage;
    let last = address.checked_add(size.saturating_sub(1));
    let (Some(page), Some(_), 0) = (
        gstage.page_at(address),
        last.and_then(|last| gstage.page_at(last)),
        address_high,
    ) else {
        return Err(sbi::INVALID_PARAM);
    };
    let frame = match gstage.backing(page) {
        Backing::Frame(frame) => frame,
        // A buffer that the guest has never touched. The call may move no bytes, and be repeated.
        Backing::Lazy if faults::map(vcpu, page) => return Ok(0),
        _ => return Err(sbi::INVALID_PARAM),
    };
    let offset = address % VM_PAGE_SIZE;
    let size = size.min(VM_PAGE_SIZE - offset).min(LOG_CHUNK);
    sbi::call(
        CONSOLE,
        (!write).into(),
        &[size, u64::from(frame) * VM_PAGE_SIZE + offset],
    )
}
