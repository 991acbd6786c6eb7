//! A virtio network device, on a tap interface, on passt, or on a [`Switch`].
//!
//! [`Net`] is a [`khv_transport::Device`], so it serves a KHV guest, a vhost-user frontend, or the
//! VMM that embeds it. "Receive" and "transmit" are the guest's words throughout.
//!
//! ```no_run
//! use khv_net::{Net, TapOptions, Wire};
//!
//! let options = TapOptions { bridge: Some("br0"), ..TapOptions::default() };
//! let net = Net::new(Wire::tap(&options)?, "02:00:00:00:00:01".parse()?, None)?;
//! net.transmitted().byte_limit.set_rate(10 << 20);
//! let device: std::sync::Arc<dyn khv_transport::Device> = std::sync::Arc::new(net);
//! # Ok::<(), khv_net::Error>(())
//! ```

mod control;
mod device;
mod error;
mod header;
mod lock;
mod pair;
mod receive;
mod shortage;
mod state;
mod switch;
mod switched;
mod traffic;
mod transmit;
mod uplink;
mod window;
mod wire;

pub use device::Net;
pub use khv_client::{Error, ErrorKind, Result};
pub use khv_options::library::net::{MAX_PAIRS, Mac};
pub use switch::{Sources, Switch};
pub use traffic::Traffic;
pub use uplink::Uplink;
pub use wire::{IOCTLS, TapOptions, Wire};
