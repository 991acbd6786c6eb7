//! Disks on storage that fills up, stalls, changes or is in use, which only a root of our own can have.
