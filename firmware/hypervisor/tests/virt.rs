//! The addresses of QEMU's `virt`, as its `hw/riscv/virt.c` has them.

use khv_abi::window::WINDOW_SIZE;
use khv_hypervisor::virt::Target::{Constant, Finisher, Window};
use khv_hypervisor::virt::target;

#[test]
fn each_device_of_virt_leads_to_its_place_in_the_window() {
    for (address, expected) in [
        (0x10_0000, Some(Finisher)),
        (0x10_1004, Some(Window(0x31_1004))),
        (0x1000_0005, Some(Window(0x31_2005))),
        (0x1000_1050, Some(Window(0x30_0050))),
        (0x1000_8000, Some(Window(0x30_7000))),
        (0xc00_0028, Some(Window(0x28))),
        (0xc00_2000, Some(Constant(0))),
        (0xc00_2084, Some(Window(0x2004))),
        (0xc00_2180, Some(Window(0x2080))),
        (0xc20_1004, Some(Window(0x20_0004))),
        (0xc20_2004, Some(Constant(0))),
        (0xc20_3000, Some(Window(0x20_1000))),
        (0x3000_8000, Some(Constant(u32::MAX))),
        (0x200_0000, None),
        (0, None),
    ] {
        assert_eq!(target(address), expected, "{address:#x}");
    }
}

#[test]
fn no_address_leads_out_of_the_window() {
    for address in (0..0x4000_0000).step_by(0x7c).chain([u64::MAX]) {
        if let Some(Window(offset)) = target(address) {
            assert!(offset < WINDOW_SIZE.into(), "{address:#x}");
        }
    }
}
