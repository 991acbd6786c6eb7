//! The PCI bus in a guest's tree.

use khv_abi::MAX_SLOTS;
use khv_abi::window::{WINDOW_BARS, WINDOW_PCI, WINDOW_PCI_SIZE};

use super::interrupts::{IMSIC_PHANDLE, WIRED_PHANDLE};
use super::map::PAGE;
use super::node::Cell::{Link, Number};
use super::node::Node;
use super::tree::Machine;

// The first cell of an address on the bus, in Open Firmware's binding of PCI.
const MEMORY_32: u32 = 0x0200_0000;
const MEMORY_64: u32 = 0x0300_0000;
const DEVICE_SHIFT: u32 = 11;

impl Machine<'_> {
    /// The host bridge, given the slots and the sources of the functions that the guest owns.
    pub(super) fn pci_bus(&self, functions: &[(u32, u32)]) -> Node {
        // An owned BAR cannot move, so its window has no room for anything else. A guest that assigns
        // it again takes the first that fits.
        let owned = self
            .owned
            .iter()
            .flat_map(|it| it.bus_addresses.iter().zip(&it.registers));
        let owned = owned.map(|(&on_bus, range)| [on_bus, range.start, range.end - range.start]);
        let bars = self.map.in_window(WINDOW_BARS);
        let ranges = owned
            .chain([[bars, bars, MAX_SLOTS as u64 * PAGE]])
            .flat_map(|window| {
                let space = if window[0] >> 32 == 0 {
                    MEMORY_32
                } else {
                    MEMORY_64
                };
                [space].into_iter().chain(
                    window
                        .into_iter()
                        .flat_map(|it| [(it >> 32) as u32, it as u32]),
                )
            });
        let lines = (0..MAX_SLOTS as u32).filter_map(|slot| {
            let own = functions.iter().find(|it| it.0 == slot);
            let source = own.map_or(self.map.slot(slot).1, |it| it.1);
            let device = [slot << DEVICE_SHIFT, 0, 0, 0].map(Number).into_iter();
            (source != 0).then(|| {
                device
                    .chain([Link(WIRED_PHANDLE)])
                    .chain(self.specifier(source))
            })
        });
        // Cleaning the caches for the daemons' devices too costs time, and does no harm.
        let lacks_coherence = (self.owned.iter())
            .any(|it| it.is_function() && it.properties.contains_key("dma-noncoherent"));
        Node::at(
            "pci",
            self.map.in_window(WINDOW_PCI),
            WINDOW_PCI_SIZE.into(),
        )
        .text("compatible", "pci-host-ecam-generic")
        .text("device_type", "pci")
        .number("#address-cells", 3)
        .number("#size-cells", 2)
        .number("#interrupt-cells", 1)
        .number("linux,pci-domain", 0)
        .cells("bus-range", [0, 0].map(Number))
        .cells("ranges", ranges.map(Number))
        .cells(
            "interrupt-map-mask",
            [0x1f << DEVICE_SHIFT, 0, 0, 0].map(Number),
        )
        .cells("interrupt-map", lines.flatten())
        .each(self.files, |node, _| {
            node.cells("msi-parent", [Link(IMSIC_PHANDLE)])
        })
        .flag(if lacks_coherence {
            "dma-noncoherent"
        } else {
            "dma-coherent"
        })
    }
}
