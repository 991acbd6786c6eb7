//! Daemons in a root that is short of memory, of CPUs or of time.
