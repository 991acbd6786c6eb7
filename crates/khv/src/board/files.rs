//! The harts' interrupt files, on a board with IMSICs.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::tree::{cells, number};

pub(crate) const SUPERVISOR_EXTERNAL_INTERRUPT: u32 = 9;

/// A guest's interrupt files, as its tree is to describe them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Files {
    /// The guest's address of each hart's.
    pub addresses: Vec<u64>,
    /// How many identities each has.
    pub identities: u32,
    /// The same for the guest files that follow each, which a bare-metal guest has too.
    pub guest_identities: u32,
    /// How many bits of an address above the page choose the file, the hart and the group.
    pub index_bits: [u32; 3],
    /// Where those of the group start.
    pub group_shift: u32,
}

/// The node of the board's supervisor-level IMSICs.
pub(crate) struct Imsics(PathBuf);

impl Imsics {
    /// Looks only where the root's Linux has bound a driver to them, which is quicker than a walk.
    pub fn find() -> Option<Self> {
        let driver = Path::new("/sys/bus/platform/drivers/riscv-imsic");
        let bound = std::fs::read_dir(driver).ok()?.flatten();
        let mut bound = bound.filter_map(|it| it.path().join("of_node").canonicalize().ok());
        let is_supervisors = |node: &PathBuf| {
            cells(node, "interrupts-extended").get(1) == Some(&SUPERVISOR_EXTERNAL_INTERRUPT)
        };
        bound.find(is_supervisors).map(Self)
    }

    fn number(&self, name: &str) -> Option<u32> {
        number(&self.0, &format!("riscv,{name}"))
    }

    /// Whether each hart also has files for VM guests.
    pub fn have_guest_files(&self) -> bool {
        self.number("guest-index-bits").is_some_and(|it| it != 0)
    }

    /// Describes the files at these addresses. The defaults are the binding's.
    pub fn describe(&self, addresses: Vec<u64>, is_vm: bool) -> Files {
        let identities = self.number("num-ids").unwrap_or(63);
        let guest_identities = self.number("num-guest-ids").unwrap_or(identities);
        let bits_for = |count: usize| count.next_power_of_two().ilog2();
        let harts = cells(&self.0, "interrupts-extended").len() / 2;
        Files {
            identities: if is_vm { guest_identities } else { identities },
            guest_identities,
            index_bits: match is_vm {
                true => [0, bits_for(addresses.len()), 0],
                false => [
                    self.number("guest-index-bits").unwrap_or(0),
                    self.number("hart-index-bits").unwrap_or(bits_for(harts)),
                    self.number("group-index-bits").unwrap_or(0),
                ],
            },
            group_shift: self.number("group-index-shift").unwrap_or(24),
            addresses,
        }
    }
}
