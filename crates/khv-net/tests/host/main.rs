//! khv-net on the host. Each test has a network namespace of its own.

mod common;
mod control;
mod frames;
mod offloads;
mod peers;
mod setup;
