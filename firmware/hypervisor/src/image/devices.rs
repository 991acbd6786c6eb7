//! The guest's loads and stores at device registers, which the firmware carries out.

use khv_abi::sbi::{SBI_IO_READ, SBI_IO_WRITE};
use khv_abi::traits::TRAIT_VIRT;
use khv_abi::virt::{VIRT_FAIL, VIRT_PASS, VIRT_RESET};
use khv_abi::vm::VM_WINDOW_BASE;
use khv_abi::window::WINDOW_SIZE;
use khv_hypervisor::decode::{Access, Kind};
use khv_hypervisor::virt::{self, Target};

use crate::sbi;
use crate::vcpu::Vcpu;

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

/// Carries out the instruction that met `address`. Gives nothing if that is to be a fault.
pub fn emulate(vcpu: &mut Vcpu, address: u64) -> Option<()> {
    let is_virt = vcpu.vm.page.traits & TRAIT_VIRT != 0;
    let target = |address: u64| match address.wrapping_sub(VM_WINDOW_BASE) {
        offset if offset < WINDOW_SIZE.into() => Some(Target::Window(offset)),
        _ => virt::target(address).filter(|_| is_virt),
    };
    let first = target(address)?;
    let Some((instruction, length)) = fetch(vcpu.pc) else {
        // Another hart has unmapped it. Running it again raises the right fault.
        return Some(());
    };
    let access = Access::decode(instruction as u32)?;
    let written = (access.kind == Kind::Store).then_some(vcpu.registers[access.register]);

    vcpu.step_aside();
    let value = match access.width {
        // QEMU splits it in the same way, and drivers read a disk's capacity so.
        8 if is_virt && address.is_multiple_of(8) => {
            let second = target(address + 4)?;
            touch(first, 4, written)? | touch(second, 4, written.map(|it| it >> 32))? << 32
        }
        8 => return None,
        width => touch(first, width.into(), written)?,
    };
    if written.is_none() {
        vcpu.registers[access.register] = access.extend(value);
    }
    vcpu.pc = vcpu.pc.wrapping_add(length);
    Some(())
}

fn touch(target: Target, width: u64, written: Option<u64>) -> Option<u64> {
    match (target, written) {
        (Target::Window(offset), Some(value)) => {
            sbi::call(sbi::KHV, SBI_IO_WRITE.into(), &[offset, width, value]).ok()
        }
        (Target::Window(offset), None) => {
            sbi::call(sbi::KHV, SBI_IO_READ.into(), &[offset, width]).ok()
        }
        (Target::Constant(value), _) => Some(value.into()),
        (Target::Finisher, value) => Some(finish(value.unwrap_or(0) as u32)),
    }
}

fn finish(command: u32) -> u64 {
    let (shutdown, reboot) = (0, 1);
    let kind = match (command & 0xffff, command >> 16) {
        // QEMU exits with the status, so 0 is a success here too.
        (VIRT_PASS, _) | (VIRT_FAIL, 0) => shutdown,
        (VIRT_FAIL, status) => sbi::crash("the guest failed with status", status.into()),
        (VIRT_RESET, _) => reboot,
        _ => return 0,
    };
    sbi::call(sbi::RESET, 0, &[kind, 0]).unwrap_or(0)
}
