//! Running one test's code on bare-metal guests and on VM guests.

/// A kind of guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Fenced in by PMP.
    BareMetal,
    /// Under the hypervisor, in the cluster `vms`.
    Vm,
}

impl Kind {
    /// Its flags for `khv create`.
    pub fn flags(self) -> &'static str {
        match self {
            Self::BareMetal => "",
            Self::Vm => "--cluster vms",
        }
    }
}

/// Makes two tests of each function that takes a [`Kind`]: `bare_metal::NAME` and `vm::NAME`.
#[macro_export]
macro_rules! test_both_kinds {
    ($($name:ident),* $(,)?) => {
        mod bare_metal {
            $(#[test] fn $name() { super::$name($crate::Kind::BareMetal) })*
        }
        mod vm {
            $(#[test] fn $name() { super::$name($crate::Kind::Vm) })*
        }
    };
}
