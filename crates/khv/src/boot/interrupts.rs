//! The interrupt controllers in a guest's tree: a PLIC, or else IMSICs and an APLIC.

use khv_abi::window::{WINDOW_APLIC_SIZE, WINDOW_PLIC};

use super::map::PAGE;
use super::node::Cell::{self, Link, Number};
use super::node::Node;
use super::tree::{HART_PHANDLES, Machine};
use crate::board::files::{Files, SUPERVISOR_EXTERNAL_INTERRUPT};

/// That of the PLIC or the APLIC.
pub(super) const WIRED_PHANDLE: u32 = 1;
pub(super) const IMSIC_PHANDLE: u32 = 0x102;
/// What OpenSBI puts in place of a PLIC's M-mode contexts.
const NO_INTERRUPT: u32 = u32::MAX;
/// Linux ends such an interrupt with a write to the APLIC. That unmasks an owned device's, and shows
/// `khv stop` that the power button has been heard.
const LEVEL_HIGH: u32 = 4;

impl Machine<'_> {
    pub(super) fn controllers(&self) -> Vec<Node> {
        match self.files {
            Some(files) => vec![self.imsics(files), self.aplic()],
            None => vec![self.plic()],
        }
    }

    /// How the controller's children name a source.
    pub(super) fn specifier(&self, source: u32) -> impl Iterator<Item = Cell> {
        [source]
            .into_iter()
            .chain(self.files.map(|_| LEVEL_HIGH))
            .map(Number)
    }

    pub(super) fn interrupting(&self, node: Node, source: u32) -> Node {
        node.cells("interrupt-parent", [Link(WIRED_PHANDLE)])
            .cells("interrupts", self.specifier(source))
    }

    fn to_each_hart(&self, interrupts: &[u32]) -> impl Iterator<Item = Cell> {
        (0..self.harts).flat_map(move |hart| {
            (interrupts.iter()).flat_map(move |&it| [Link(HART_PHANDLES + hart), Number(it)])
        })
    }

    fn plic(&self) -> Node {
        let (name, interrupts): (_, &[u32]) = match self.map.has_m_contexts {
            true => ("plic", &[NO_INTERRUPT, SUPERVISOR_EXTERNAL_INTERRUPT]),
            false => ("interrupt-controller", &[SUPERVISOR_EXTERNAL_INTERRUPT]),
        };
        Node::at(
            name,
            self.map.plic.start,
            self.map.plic.end - self.map.plic.start,
        )
        .labelled("plic", WIRED_PHANDLE)
        .text("compatible", "sifive,plic-1.0.0\0riscv,plic0")
        .number("#address-cells", 0)
        .number("#interrupt-cells", 1)
        .flag("interrupt-controller")
        .cells("interrupts-extended", self.to_each_hart(interrupts))
        .number("riscv,ndev", self.sources)
    }

    fn imsics(&self, files: &Files) -> Node {
        let [guest_bits, hart_bits, group_bits] = files.index_bits;
        let registers = files
            .addresses
            .iter()
            .flat_map(|&it| [it, PAGE << guest_bits]);
        Node::new(format!("interrupt-controller@{:x}", files.addresses[0]))
            .labelled("imsics", IMSIC_PHANDLE)
            .text("compatible", "khv,imsics\0riscv,imsics")
            .addresses("reg", registers)
            .number("#address-cells", 0)
            .number("#interrupt-cells", 0)
            .flag("interrupt-controller")
            .number("#msi-cells", 0)
            .flag("msi-controller")
            .cells(
                "interrupts-extended",
                self.to_each_hart(&[SUPERVISOR_EXTERNAL_INTERRUPT]),
            )
            .number("riscv,num-ids", files.identities)
            .number("riscv,num-guest-ids", files.guest_identities)
            .number("riscv,guest-index-bits", guest_bits)
            .number("riscv,hart-index-bits", hart_bits)
            .number("riscv,group-index-bits", group_bits)
            .number("riscv,group-index-shift", files.group_shift)
    }

    fn aplic(&self) -> Node {
        Node::at(
            "interrupt-controller",
            self.map.in_window(WINDOW_PLIC),
            WINDOW_APLIC_SIZE.into(),
        )
        .labelled("aplic", WIRED_PHANDLE)
        .text("compatible", "khv,aplic\0riscv,aplic")
        .number("#address-cells", 0)
        .number("#interrupt-cells", 2)
        .flag("interrupt-controller")
        .cells("msi-parent", [Link(IMSIC_PHANDLE)])
        .number("riscv,num-sources", self.sources)
    }
}
