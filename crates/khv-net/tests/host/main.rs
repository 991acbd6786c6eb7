//! khv-net on the host. Each test has a network namespace of its own.

mod common;
mod control;
mod frames;
mod handover;
mod mtu;
mod offloads;
mod peers;
mod queues;
mod setup;
mod switch;
mod switch_life;
mod switch_offloads;
mod user;
