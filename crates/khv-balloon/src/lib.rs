//! A virtio memory balloon (virtio 1.2, 5.5).
//!
//! For a VM guest of KHV, it moves pages between the guest and its cluster. For any other VMM, it
//! punches holes in the guest's memory.
//!
//! ```
//! use std::sync::Arc;
//! use khv_balloon::{Balloon, Goal, Settings};
//!
//! let balloon = Balloon::new(Some(1 << 30), Settings::default())?;
//! let device: Arc<dyn khv_transport::Device> = Arc::new(balloon.clone());
//! // Hand `device` to a `khv_transport::Runner`. The clone still steers it.
//! balloon.set_goal(Goal::Size(256 << 20))?;
//! assert_eq!(balloon.status()?.target, Some(256 << 20));
//! # Ok::<(), khv_balloon::Error>(())
//! ```

mod cluster;
mod device;
mod goal;
mod handler;
mod policy;
mod punch;
mod runs;
mod shared;
mod statistics;
mod steering;

pub use device::{Balloon, Status};
pub use goal::Goal;
pub use khv_client::{Error, ErrorKind};
pub use khv_options::library::balloon::Settings;
pub use runs::MOST_PAGES;
pub use statistics::Statistics;

/// The protocol's page, whatever size the guest's and the host's are.
const PAGE: u64 = 4096;
