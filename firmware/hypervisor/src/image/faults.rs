//! Guest-page faults: a page that is not mapped yet, a device register, or nothing at all.

use core::hint::spin_loop;
use core::sync::atomic::Ordering::{Relaxed, Release};

use khv_abi::sbi::SBI_WANT_PAGES;
use khv_hypervisor::gstage::Backing;

use crate::vcpu::Vcpu;
use crate::{csr, devices, sbi};

pub fn handle(vcpu: &mut Vcpu, cause: u64) {
    let virtual_address = read_csr!("stval");
    let address = read_csr!("htval") << 2 | virtual_address & 3;

    let handled = match vcpu.vm.gstage.page_at(address) {
        Some(page) => map(vcpu, page),
        None => cause != csr::FETCH_GUEST_FAULT && devices::emulate(vcpu, address).is_some(),
    };
    if handled {
        return;
    }
    // What PMP would raise in a bare-metal guest.
    let cause = match cause {
        csr::LOAD_GUEST_FAULT => csr::LOAD_ACCESS,
        csr::STORE_GUEST_FAULT => csr::STORE_ACCESS,
        _ if vcpu.supervisor && vcpu.pc == read_csr!("vstvec") & !3 => {
            sbi::crash("a hart has no trap handler: sepc", read_csr!("vsepc"))
        }
        _ => csr::FETCH_ACCESS,
    };
    vcpu.inject(cause, virtual_address);
}

/// False for a page that the guest has given up. Otherwise the guest can try again.
pub fn map(vcpu: &mut Vcpu, page: usize) -> bool {
    match vcpu.vm.gstage.backing(page) {
        Backing::Hole => return false,
        Backing::Lazy => await_frame(vcpu, page),
        Backing::Frame(_) => {}
    }
    vcpu.vm.locked(|| vcpu.vm.gstage.rebuild(page));
    csr::forget_translations();
    true
}

/// Waits for as long as the cluster has no frame. The firmware can still stop the hart meanwhile.
fn await_frame(vcpu: &mut Vcpu, page: usize) {
    vcpu.step_aside();
    // The doorbell orders this before the module's load in `serve_wants`.
    vcpu.shared.wanted.store(page as u64 + 1, Release);
    let _ = sbi::call(sbi::KHV, SBI_WANT_PAGES.into(), &[]);
    while vcpu.vm.gstage.backing(page) == Backing::Lazy {
        match vcpu.vm.page.starved.load(Relaxed) {
            0 => spin_loop(),
            _ => vcpu.await_kick(),
        }
    }
    vcpu.shared.wanted.store(0, Relaxed);
}
