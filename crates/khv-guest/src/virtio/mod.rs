//! What the drivers of [`virtio_drivers`] need: a transport, and memory that daemons reach. A
//! real-time loop, which those drivers would make wait, has [`Sender`].
//!
//! ```no_run
//! use khv_guest::virtio::{Dma, Slot};
//! use khv_guest::virtio_drivers::device::blk::VirtIOBlk;
//! use khv_guest::virtio_drivers::transport::DeviceType;
//!
//! let slot = Slot::find(DeviceType::Block).unwrap().polled();
//! let mut disk = VirtIOBlk::<Dma, _>::new(slot).unwrap();
//! let mut sector = [0; 512];
//! disk.read_blocks(0, &mut sector).unwrap();
//! ```

mod dma;
mod pool;
mod sender;
mod slot;

pub use dma::Dma;
pub use sender::{OpenError, SendError, Sender};
pub use slot::Slot;
#[cfg(all(feature = "start", target_os = "none"))]
pub(crate) use slot::note_sources;
