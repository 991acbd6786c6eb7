//! khv-transport's own ring, and the least that it needs from the rest of that crate.

// The tests use only a part of the ring.
#![allow(dead_code)]

pub mod journal {
    include!(concat!(env!("OUT_DIR"), "/journal.rs"));
}

pub mod ring {
    include!(concat!(env!("OUT_DIR"), "/ring.rs"));
}

pub mod running {
    include!(concat!(env!("OUT_DIR"), "/running.rs"));
}

mod prefetch {
    pub fn to_read(_: *const u8) {}

    pub fn to_write(_: *const u8) {}
}

mod tests {
    pub fn maybe_crash() {}
}

#[derive(Clone, Debug)]
pub struct Memory;

impl Memory {
    pub fn host_address(&self, address: u64, _len: u64) -> Option<*mut u8> {
        Some(crate::atomic::host_address(address))
    }

    pub fn is_lost(&self) -> bool {
        false
    }

    pub fn is_logged(&self) -> bool {
        false
    }

    pub fn mark_dirty(&self, _host: *const u8, _len: usize) {}
}

/// A chain is only its head.
pub mod chain {
    use std::time::Instant;

    use super::Memory;
    use super::ring::Ring;

    #[derive(Debug)]
    pub enum Malformed {
        AvailableIndex { from: u16, to: u16 },
        InUse(u16),
        MemoryLost,
    }

    #[derive(Debug)]
    pub struct Chain(pub Parts);

    #[derive(Debug)]
    pub struct Parts {
        pub run: u64,
        pub table: u32,
        pub popped: Option<Instant>,
        head: u16,
    }

    impl Chain {
        pub fn empty(_: Memory, run: u64, table: u32) -> Self {
            Self(Parts {
                run,
                table,
                popped: None,
                head: 0,
            })
        }

        pub fn head(&self) -> u16 {
            self.0.head
        }

        pub fn reader(&self) -> &[u8] {
            &[]
        }
    }

    impl Parts {
        pub(super) fn parse(&mut self, _: &Ring, head: u16) -> Result<(), Malformed> {
            self.head = head;
            Ok(())
        }

        pub fn mark_dirty(&self, _: &Memory) {}
    }
}

pub mod area {
    use std::ops::Deref;
    use std::rc::Rc;
    use std::sync::atomic::AtomicU64;

    #[derive(Clone, Debug)]
    pub struct Area(Rc<[AtomicU64]>);

    impl Area {
        pub fn private(words: usize) -> std::io::Result<Self> {
            Ok(Self((0..words).map(|_| AtomicU64::new(0)).collect()))
        }

        pub fn part(&self, _first: usize, _words: usize) -> Option<Self> {
            None
        }
    }

    impl Deref for Area {
        type Target = [AtomicU64];

        fn deref(&self) -> &[AtomicU64] {
            &self.0
        }
    }
}

pub mod notifier {
    #[derive(Debug)]
    pub struct Notifier;

    impl Notifier {
        pub fn notify(&self) {}
    }
}

pub mod stats {
    use std::cell::Cell;

    #[derive(Default)]
    pub struct Counter(pub Cell<u64>);

    impl Counter {
        pub fn add(&self, amount: u64) {
            self.0.set(self.0.get() + amount);
        }
    }

    #[derive(Default)]
    pub struct Counters {
        pub requests: Counter,
        pub bytes_from_guest: Counter,
        pub bytes_to_guest: Counter,
        pub interrupts: Counter,
    }

    impl Counters {
        pub fn record_latency(&self, _: std::time::Duration) {}
    }
}

/// Serves one chain if there is one, as a worker does, and gives its head.
pub fn serve(ring: &mut running::Running, counters: &stats::Counters) -> Option<u16> {
    ring.refresh().unwrap();
    let chain = ring.pop().unwrap()?;
    let head = chain.head();
    ring.complete(chain, 0, counters);
    ring.publish(counters);
    Some(head)
}
