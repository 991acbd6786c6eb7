//! Write a virtio device once, and serve it in three ways.
//!
//! | way in | entry point | Cargo feature |
//! |---|---|---|
//! | a vhost-user frontend, such as QEMU | [`vhost_user::serve`] | `vhost-user` |
//! | a KHV guest | [`slot::Slot`] | `slot` |
//! | inside a VMM, with no socket | [`Runner`] | `runner` |
//!
//! A [`Device`] describes itself and makes one [`Handler`] for each worker thread. A handler pops
//! [`Chain`]s from its [`Queue`]s and completes them, at once or later. Notifications, batching,
//! polling, malformed rings, dirty-page logging and recovery after a crash are done here.
//!
//! ```
//! use std::io::{self, Write};
//! use khv_transport::{Activation, Device, Handler, Queue, Wake};
//!
//! struct Dice;
//!
//! impl Device for Dice {
//!     fn id(&self) -> u32 {
//!         4 // an entropy source
//!     }
//!
//!     fn handler(&self, _: &Activation) -> io::Result<Box<dyn Handler>> {
//!         Ok(Box::new(Dice))
//!     }
//! }
//!
//! impl Handler for Dice {
//!     fn process(&mut self, queues: &mut [Queue], _: &mut Wake) -> io::Result<()> {
//!         while let Some(chain) = queues[0].pop() {
//!             let written = chain.writer().write(&[4])?;
//!             queues[0].complete(chain, written as u32);
//!         }
//!         Ok(())
//!     }
//! }
//! ```

// The core has parts that only one way in uses.
#![cfg_attr(
    not(all(feature = "forward", feature = "runner", feature = "vhost-user")),
    allow(dead_code, unused_imports)
)]

// For the helpers that unit tests share with those in tests/.
#[cfg(test)]
extern crate self as khv_transport;

mod area;
mod config_log;
mod device;
#[cfg(feature = "runner")]
mod embedding;
mod error;
mod fault;
mod idle;
mod mailbox;
mod memory;
#[cfg(any(feature = "forward", feature = "vhost-user"))]
mod message;
mod notes;
mod notifier;
mod options;
mod poller;
mod queue;
mod runner;
mod signal;
#[cfg(feature = "slot")]
pub mod slot;
mod stats;
#[cfg(feature = "vhost-user")]
pub mod vhost_user;
mod worker;

pub use device::{Activation, Device, Handler, Wake, Waker};
#[cfg(feature = "runner")]
pub use embedding::AsQueueState;
pub use error::Ended;
pub use fault::FaultGuard;
pub use idle::Poll;
pub use khv_client::{Error, ErrorKind, Result};
pub use memory::Memory;
pub use notes::{History, Notes};
pub use options::{Options, QueueConfig, WorkerHook};
pub use poller::{Event, Interest, Poller, Watched};
pub use queue::{Chain, Layout, Lent, MAX_QUEUE_SIZE, MAX_SEGMENTS, Queue, Reader, Span, Writer};
#[cfg(feature = "runner")]
pub use runner::Runner;
pub use signal::Signal;
pub use stats::{Counter, Latency, QueueStats, Stats};
#[cfg(feature = "runner")]
pub use virtio_queue;
pub use vm_memory;
pub use vmm_sys_util::eventfd::EventFd;
#[cfg(fuzzing)]
pub use worker::fuzzing::Stepper;
