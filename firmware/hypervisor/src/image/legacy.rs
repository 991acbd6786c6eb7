//! The calls of SBI 0.1 that name harts by the virtual address of a mask.

use crate::sbi::{self, Call, LEGACY_FENCE_I, LEGACY_SEND_IPI, LEGACY_SFENCE_VMA_ASID};
use crate::vcpu::Vcpu;
use crate::{csr, faults};

/// Gives the call that takes the mask itself, and any other call unchanged. Gives nothing if the
/// mask's page had to be mapped first, and the guest is to call again.
pub fn modernize(vcpu: &mut Vcpu, call: Call) -> Result<Option<Call>, i64> {
    let (extension, function) = match call.extension {
        LEGACY_SEND_IPI => (sbi::IPI, 0),
        LEGACY_FENCE_I..=LEGACY_SFENCE_VMA_ASID => (sbi::RFENCE, call.extension - LEGACY_FENCE_I),
        _ => return Ok(Some(call)),
    };
    let [address, start, size, asid, ..] = call.arguments;
    let mask = match address {
        0 => Some(u32::MAX.into()),
        _ if address % 4 != 0 => return Err(sbi::INVALID_ADDRESS),
        _ => attempt!("hlv.wu {value}, ({value})", address),
    };
    let Some(mask) = mask else {
        let page = vcpu.vm.gstage.page_at(read_csr!("htval") << 2);
        return match page.filter(|_| read_csr!("scause") == csr::LOAD_GUEST_FAULT) {
            Some(page) if faults::map(vcpu, page) => Ok(None),
            _ => Err(sbi::INVALID_ADDRESS),
        };
    };
    Ok(Some(Call {
        extension,
        function,
        arguments: [mask, 0, start, size, asid, 0],
    }))
}
