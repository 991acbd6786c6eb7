//! The sandboxed `khv-blk` program, driven by a test frontend, by libblkio and by QEMU.

mod crash;
mod driver;
mod libblkio;
mod live;
mod locks;
mod model;
mod qcow2;
mod qemu;
mod requests;
mod site;
mod startup;
mod storage;
