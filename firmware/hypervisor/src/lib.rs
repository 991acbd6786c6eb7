//! The hypervisor's logic, apart from the hart that it runs on. See `docs/clusters.md`.

#![no_std]

pub mod decode;
pub mod gstage;
pub mod virt;
