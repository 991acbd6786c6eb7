//! Why a balloon cannot be made or steered.

use std::io;

use khv_units::Size;

/// A refusal, with its remedy on a second line. Sizes are in bytes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The guest is in no cluster.
    #[error(
        "this is a bare-metal guest, whose memory is one range that it cannot lend\n  \
         make it a VM guest: khv cluster create NAME --memory SIZE, then khv create --cluster NAME"
    )]
    BareMetal,
    /// The size is more than the guest's memory.
    #[error(
        "{} is more than the guest's maximum of {}\n  ask for less, or give the guest more --memory",
        Size(*.0), Size(*.1)
    )]
    AboveMaximum(u64, u64),
    /// The size is less than what the cluster always keeps for the guest.
    #[error(
        "{} is less than the guest's minimum of {}\n  \
         ask for more, or create the guest with a lower --min-memory",
        Size(*.0), Size(*.1)
    )]
    BelowMinimum(u64, u64),
    /// The size is more than the cluster has left for the guest.
    #[error(
        "the cluster cannot back {}: it has {} for this guest\n  \
         ask for less, or first shrink another guest with `khv balloon`",
        Size(*.0), Size(*.1)
    )]
    ClusterFull(u64, u64),
    /// The size is zero.
    #[error("a guest cannot run in no memory\n  give the size that it should have, such as 256M")]
    Nothing,
    /// A size was asked for, and that of the guest's memory is not known.
    #[error("the size of the guest's memory is not known\n  start khv-balloon with --memory SIZE")]
    UnknownMemory,
    /// The memory is none, or more than the protocol's 32-bit counts can express.
    #[error("a balloon cannot steer a guest of {}\n  give from 4K to 16T", Size(*.0))]
    Memory(u64),
    /// [`Goal::Auto`](crate::Goal::Auto) for a guest that is not KHV's.
    #[error("only a guest of a cluster can be sized automatically\n  give a size")]
    NoCluster,
    /// [`Goal::Auto`](crate::Goal::Auto) with statistics switched off.
    #[error("automatic sizing needs the guest's statistics\n  leave out --stats-interval off")]
    NoStatistics,
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}
