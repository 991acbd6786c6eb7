//! How much memory the guest should have.

use crate::Settings;

/// How much memory the guest should have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Goal {
    /// This many bytes, rounded up to whole pages.
    Size(u64),
    /// What its statistics say that it needs, as far as its cluster can back that.
    Auto,
}

impl Goal {
    /// The goal to start with. With none, the guest keeps what it has been promised.
    pub(crate) fn first(settings: &Settings) -> Option<Self> {
        (settings.size.map(Self::Size)).or(settings.auto.then_some(Self::Auto))
    }
}
