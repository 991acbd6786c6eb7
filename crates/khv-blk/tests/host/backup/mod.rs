//! Backups of running disks, made by the library behind `khv backup` and read by QEMU's and
//! libnbd's tools.

mod contents;
mod failures;
mod load;
mod nbd;
mod trust;
mod under_load;
mod vault;
