//! What the user chooses.

use std::time::Duration;

/// How much memory the guest should have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// This many bytes, rounded up to whole pages.
    Size(u64),
    /// What its statistics say that it needs, as far as its cluster can back that.
    Auto,
}

/// How a [`Balloon`](crate::Balloon) behaves.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The first goal. With none, the guest keeps what it has been promised.
    pub goal: Option<Goal>,
    /// Bytes that [`Goal::Auto`] keeps free in the guest: by default a sixteenth of its maximum,
    /// and at least 16 MiB.
    pub headroom: Option<u64>,
    /// Whether the guest may take pages back unasked rather than kill a process. By default it
    /// may, unless it is in a cluster and the first goal is not [`Goal::Auto`].
    pub deflate_on_oom: Option<bool>,
    /// Whether the guest may report its free pages. By default it may. A guest of a cluster never
    /// does: it would use them again without a word, by when they are another guest's.
    pub free_page_reporting: Option<bool>,
    /// How often to ask for statistics, or zero for never. By default every two seconds, and five
    /// times a second under [`Goal::Auto`].
    pub stats_interval: Option<Duration>,
}
