//! KHV's hypervisor: the HS-mode layer under a VM guest's harts.
//!
//! It is passive. The firmware starts each hart here, and from then on this code runs only when
//! that hart leaves its guest. It has no scheduler, no devices and no variables: what is not G-stage
//! translation, it passes on to the firmware.

#![no_std]
#![no_main]

#[macro_use]
mod csr;
mod calls;
mod devices;
mod entry;
mod faults;
mod legacy;
mod sbi;
mod start;
mod vcpu;
mod vm;

use khv_abi::vm::VmPage;

use crate::vcpu::Vcpu;
use crate::vm::Vm;

extern "C" fn main(index: usize, page: &'static VmPage) -> ! {
    // SAFETY: the module made the page, and started this hart with it.
    let vm = unsafe { Vm::new(page) };
    let mut vcpu = Vcpu::new(vm, index);
    loop {
        match vcpu.run() {
            csr::ECALL_FROM_VS => calls::handle(&mut vcpu),
            cause @ (csr::FETCH_GUEST_FAULT | csr::LOAD_GUEST_FAULT | csr::STORE_GUEST_FAULT) => {
                faults::handle(&mut vcpu, cause)
            }
            cause if cause & csr::INTERRUPT != 0 => vcpu.take_interrupt(cause & !csr::INTERRUPT),
            // An instruction or register of the H extension, which the guest does not have.
            _ => vcpu.inject(csr::ILLEGAL_INSTRUCTION, read_csr!("stval")),
        }
    }
}

extern "C" fn trapped() -> ! {
    sbi::crash(
        "the hypervisor trapped at",
        read_csr!("sepc") - entry::address(),
    )
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    let line = info.location().map_or(0, |location| location.line());
    sbi::crash("the hypervisor panicked at line", line.into())
}
