//! The sandboxed `khv-blk` program, driven by a test frontend, by libblkio and by QEMU.

mod backup;
mod crash;
mod differential;
mod driver;
mod frontends;
mod gate;
mod holding;
mod libblkio;
mod live;
mod locks;
mod model;
mod ordering;
mod power_cut;
mod qcow2;
mod qcow2_features;
mod qcow2_safety;
mod qemu;
mod queues;
mod requests;
mod restarts;
mod seed;
mod sharing;
mod site;
mod startup;
mod storage;
