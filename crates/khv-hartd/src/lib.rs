//! When a system should take a hart from KHV's pool, and when it should give one back.
//!
//! [`load`] measures and [`policy`] decides. Neither moves a hart, so both run anywhere.

pub mod load;
pub mod policy;
