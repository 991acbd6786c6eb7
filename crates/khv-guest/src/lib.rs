//! For bare-metal programs that run as KHV guests, on `riscv64gc-unknown-none-elf`.
//!
//! With the feature `start`, this is a whole guest. `docs/khv-guest.md` says how to link it.
//!
//! ```ignore
//! #![no_std]
//! #![no_main]
//!
//! khv_guest::entry!(main);
//!
//! fn main(machine: &khv_guest::Machine) {
//!     khv_guest::println!("hello from {:#x}", machine.memory.start);
//! }
//! ```
//!
//! Addresses are physical: the crate expects translation to be off, or to map each address to itself.

#![no_std]
// Elsewhere, `riscv!` leaves its operands unused.
#![cfg_attr(not(target_arch = "riscv64"), allow(unused_mut, unused_variables))]

pub mod channel;
pub mod cpu;
pub mod harts;
pub mod io;
mod lock;
mod log;
mod machine;
mod plic;
pub mod sbi;
#[cfg(all(feature = "start", target_os = "none"))]
mod start;
mod timer;
pub mod virtio;

pub use lock::Lock;
pub use log::Log;
pub use machine::{Device, Machine};
pub use plic::{POWER_BUTTON, Plic};
pub use sbi::{crash, digest, pet_watchdog, power_off, reboot};
#[cfg(all(feature = "start", target_os = "none"))]
pub use start::{Stacks, interrupts};
pub use timer::{Periodic, Tick};
pub use {fdt, virtio_drivers};
