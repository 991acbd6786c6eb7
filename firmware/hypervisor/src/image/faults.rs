//! Guest-page faults: a page that is not mapped yet, a device register, or nothing at all.

use core::hint::spin_loop;
use core::sync::atomic::Ordering::{Relaxed, Release};

use khv_abi::sbi::{SBI_IO_READ, SBI_IO_WRITE, SBI_WANT_PAGES};
use khv_abi::vm::VM_WINDOW_BASE;
use khv_abi::window::WINDOW_SIZE;
use khv_hypervisor::decode::{Access, Kind};
use khv_hypervisor::gstage::Backing;

use crate::vcpu::Vcpu;
use crate::{csr, sbi};

pub fn handle(vcpu: &mut Vcpu, cause: u64) {
    let virtual_address = read_csr!("stval");
    let address = read_csr!("htval") << 2 | virtual_address & 3;
    let offset = address.wrapping_sub(VM_WINDOW_BASE);

    let handled = match vcpu.vm.gstage.page_at(address) {
        Some(page) => map(vcpu, page),
        None if offset < WINDOW_SIZE.into() && cause != csr::FETCH_GUEST_FAULT => {
            emulate(vcpu, offset).is_some()
        }
        None => false,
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

/// The instruction at the guest's `pc`, and its length.
fn fetch(pc: u64) -> Option<(u64, u64)> {
    let transformed = read_csr!("htinst");
    if transformed & 1 != 0 {
        // Always the long form, with bit 1 clear if the original was short.
        return Some((transformed | 2, 2 + (transformed & 2)));
    }
    let low = attempt!("hlvx.hu {value}, ({value})", pc)?;
    if low & 3 != 3 {
        return Some((low, 2));
    }
    let high = attempt!("hlvx.hu {value}, ({value})", pc.wrapping_add(2))?;
    Some((high << 16 | low, 4))
}

fn emulate(vcpu: &mut Vcpu, offset: u64) -> Option<()> {
    let Some((instruction, length)) = fetch(vcpu.pc) else {
        // Another hart has unmapped it. Running it again raises the right fault.
        return Some(());
    };
    let access = Access::decode(instruction as u32)?;
    let arguments = [offset, access.width.into(), vcpu.registers[access.register]];

    vcpu.step_aside();
    if access.kind == Kind::Store {
        sbi::call(sbi::KHV, SBI_IO_WRITE.into(), &arguments).ok()?;
    } else {
        let value = sbi::call(sbi::KHV, SBI_IO_READ.into(), &arguments).ok()?;
        vcpu.registers[access.register] = access.extend(value);
    }
    vcpu.pc = vcpu.pc.wrapping_add(length);
    Some(())
}
