//! The module's interface: one structure for each ioctl.
//!
//! `/dev/khv` manages harts and guests. `/dev/khvN` exists while guest N does, and reaches that
//! guest only: a daemon needs nothing else. Polling it gives `POLLIN` when the guest's state or a
//! slot's holder has changed since this file's last [`Status`], and `POLLHUP` once the guest is
//! destroyed. From then on its mappings raise `SIGBUS`.

mod board;
mod channel;
mod debug;
mod guest;
mod pci;

pub use self::board::*;
pub use self::channel::*;
pub use self::debug::*;
pub use self::guest::*;
pub use self::pci::*;
use crate::refusal::Refusal;

/// The number for [`Info`].
pub const IOCTL_INFO: u32 = 0xC040_BB00;
/// The number for [`Harts`].
pub const IOCTL_HARTS: u32 = 0xC400_BB01;
/// The number for [`SetPool`].
pub const IOCTL_SET_POOL: u32 = 0xC018_BB02;
/// The number for [`Create`].
pub const IOCTL_CREATE: u32 = 0xC050_BB03;
/// The number for [`Commit`].
pub const IOCTL_COMMIT: u32 = 0xC020_BB04;
/// The number for [`ReadNote`].
pub const IOCTL_READ_NOTE: u32 = 0xC020_BB05;
/// The number for [`Prepare`].
pub const IOCTL_PREPARE: u32 = 0xC018_BB06;
/// The number for [`Start`].
pub const IOCTL_START: u32 = 0xC028_BB07;
/// The number for [`Stop`].
pub const IOCTL_STOP: u32 = 0xC018_BB08;
/// The number for [`Destroy`].
pub const IOCTL_DESTROY: u32 = 0xC018_BB09;
/// The number for [`Resize`].
pub const IOCTL_RESIZE: u32 = 0xC020_BB0A;
/// The number for [`CreateCluster`].
pub const IOCTL_CREATE_CLUSTER: u32 = 0xC048_BB0B;
/// The number for [`DestroyCluster`].
pub const IOCTL_DESTROY_CLUSTER: u32 = 0xC018_BB0C;
/// The number for [`Clusters`].
pub const IOCTL_CLUSTERS: u32 = 0xC300_BB0D;
/// The number for [`AddDevice`].
pub const IOCTL_ADD_DEVICE: u32 = 0xC0C0_BB0E;
/// The number for [`Features`].
pub const IOCTL_FEATURES: u32 = 0xC008_BB0F;
/// The number for [`Layout`].
pub const IOCTL_LAYOUT: u32 = 0xC190_BB10;
/// The number for [`Touch`].
pub const IOCTL_TOUCH: u32 = 0xC020_BB11;
/// The number for [`Clocks`].
pub const IOCTL_CLOCKS: u32 = 0xC0D8_BB12;
/// The number for [`Status`].
pub const IOCTL_STATUS: u32 = 0xD278_BB20;
/// The number for [`Attach`].
pub const IOCTL_ATTACH: u32 = 0xC118_BB21;
/// The number for [`Bind`].
pub const IOCTL_BIND: u32 = 0xC00C_BB22;
/// The number for [`Usage`].
pub const IOCTL_USAGE: u32 = 0xC038_BB23;
/// The number for [`Allow`].
pub const IOCTL_ALLOW: u32 = 0xC018_BB24;
/// The number for [`MovePages`].
pub const IOCTL_MOVE_PAGES: u32 = 0xC818_BB25;
/// The number for [`CreateChannel`].
pub const IOCTL_CREATE_CHANNEL: u32 = 0xC048_BB13;
/// The number for [`DestroyChannel`].
pub const IOCTL_DESTROY_CHANNEL: u32 = 0xC038_BB14;
/// The number for [`JoinChannel`].
pub const IOCTL_JOIN_CHANNEL: u32 = 0xC050_BB15;
/// The number for [`Channels`].
pub const IOCTL_CHANNELS: u32 = 0xD000_BB16;
/// The number for [`SetWatchdog`].
pub const IOCTL_SET_WATCHDOG: u32 = 0xC018_BB17;
/// The number for [`AddFiles`].
pub const IOCTL_ADD_FILES: u32 = 0xC018_BB18;
/// The number for [`Function`].
pub const IOCTL_FUNCTION: u32 = 0xC090_BB29;
/// The number for [`Hold`].
pub const IOCTL_HOLD: u32 = 0xC018_BB26;
/// The number for [`Held`].
pub const IOCTL_HELD: u32 = 0xC010_BB27;
/// The number for [`Debugger`].
pub const IOCTL_DEBUGGER: u32 = 0xC818_BB28;
/// The number for [`DescribeChannel`].
pub const IOCTL_DESCRIBE_CHANNEL: u32 = 0xC080_BB30;
/// The number for [`MaskChannel`].
pub const IOCTL_MASK_CHANNEL: u32 = 0xC004_BB31;

mod sealed {
    pub trait Sealed {}
}

/// The argument of an ioctl. Its default is all zeros.
pub trait Request: Default + sealed::Sealed {
    /// The ioctl's number.
    const NUMBER: u32;
}

/// A request that holds no address, so that the kernel touches only the structure itself.
pub trait Plain: Request {}

macro_rules! requests {
    ($($name:ident = $number:ident $(: $plain:ident)?,)*) => {$(
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the structure holds only integers.
                unsafe { core::mem::zeroed() }
            }
        }
        impl sealed::Sealed for $name {}
        impl Request for $name {
            const NUMBER: u32 = $number;
        }
        $(impl $plain for $name {})?
        // The module copies as many bytes as the number says.
        const _: () = assert!(($number >> 16 & 0x3fff) as usize == size_of::<$name>());
    )*};
}

requests! {
    Info = IOCTL_INFO: Plain,
    Features = IOCTL_FEATURES: Plain,
    Layout = IOCTL_LAYOUT: Plain,
    Touch = IOCTL_TOUCH: Plain,
    Clocks = IOCTL_CLOCKS: Plain,
    Harts = IOCTL_HARTS: Plain,
    SetPool = IOCTL_SET_POOL: Plain,
    Create = IOCTL_CREATE: Plain,
    Commit = IOCTL_COMMIT,
    ReadNote = IOCTL_READ_NOTE,
    Prepare = IOCTL_PREPARE: Plain,
    Start = IOCTL_START: Plain,
    Stop = IOCTL_STOP: Plain,
    Destroy = IOCTL_DESTROY: Plain,
    Resize = IOCTL_RESIZE: Plain,
    Status = IOCTL_STATUS: Plain,
    Attach = IOCTL_ATTACH: Plain,
    Bind = IOCTL_BIND: Plain,
    CreateCluster = IOCTL_CREATE_CLUSTER: Plain,
    DestroyCluster = IOCTL_DESTROY_CLUSTER: Plain,
    Clusters = IOCTL_CLUSTERS: Plain,
    AddDevice = IOCTL_ADD_DEVICE: Plain,
    Usage = IOCTL_USAGE: Plain,
    Allow = IOCTL_ALLOW: Plain,
    MovePages = IOCTL_MOVE_PAGES: Plain,
    CreateChannel = IOCTL_CREATE_CHANNEL: Plain,
    DestroyChannel = IOCTL_DESTROY_CHANNEL: Plain,
    JoinChannel = IOCTL_JOIN_CHANNEL: Plain,
    Channels = IOCTL_CHANNELS: Plain,
    SetWatchdog = IOCTL_SET_WATCHDOG: Plain,
    AddFiles = IOCTL_ADD_FILES: Plain,
    Function = IOCTL_FUNCTION: Plain,
    Hold = IOCTL_HOLD: Plain,
    Held = IOCTL_HELD: Plain,
    Debugger = IOCTL_DEBUGGER: Plain,
    DescribeChannel = IOCTL_DESCRIBE_CHANNEL: Plain,
    MaskChannel = IOCTL_MASK_CHANNEL: Plain,
}

/// A request that the module can refuse with a reason.
pub trait Refusable: Request {
    /// The reason, after a call that failed.
    fn refusal(&self) -> Refusal;
}

macro_rules! refusable {
    ($($name:ident)*) => {$(
        impl Refusable for $name {
            fn refusal(&self) -> Refusal {
                self.refusal
            }
        }
    )*};
}

refusable! {
    SetPool Create Commit ReadNote Prepare Start Stop Destroy Resize Attach CreateCluster
    DestroyCluster AddDevice Usage Allow MovePages Touch Clocks CreateChannel DestroyChannel
    JoinChannel SetWatchdog Hold Debugger AddFiles Function
}

/// Makes an ioctl. The module writes `request` back whether or not it succeeds.
#[cfg(feature = "std")]
pub fn call<R: Plain>(file: impl std::os::fd::AsFd, request: &mut R) -> std::io::Result<()> {
    // SAFETY: a plain request holds no address.
    unsafe { call_unchecked(file, request) }
}

/// Makes any ioctl, as [`call`] does.
///
/// # Safety
///
/// An address in `request` must be valid for the length beside it.
#[cfg(feature = "std")]
pub unsafe fn call_unchecked<R: Request>(
    file: impl std::os::fd::AsFd,
    request: &mut R,
) -> std::io::Result<()> {
    use std::os::fd::AsRawFd;

    // SAFETY: the number encodes the size of `R`, for which any bytes are valid.
    match unsafe { libc::ioctl(file.as_fd().as_raw_fd(), R::NUMBER as _, request as *mut R) } {
        -1 => Err(std::io::Error::last_os_error()),
        _ => Ok(()),
    }
}
