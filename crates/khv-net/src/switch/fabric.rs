//! The switch itself, and a port's place in it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use super::member::Member;
use super::packet::ADDRESSES;
use super::table::{Table, Verdict, key};
use crate::{Error, ErrorKind, Mac, Result};

/// A learning switch. [`Wire::switch`](crate::Wire::switch) gives it a port. Clones share it.
#[derive(Clone, Debug)]
pub struct Switch(Arc<Fabric>);

#[derive(Debug)]
struct Fabric {
    name: String,
    table: RwLock<Table>,
    started: Instant,
    joined: AtomicUsize,
}

impl Switch {
    /// A switch with no ports. Its name is for messages.
    pub fn new(name: &str) -> Self {
        Self(Arc::new(Fabric {
            name: name.into(),
            table: RwLock::default(),
            started: Instant::now(),
            joined: 0.into(),
        }))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// How many ports it has, with its uplink.
    pub fn ports(&self) -> usize {
        self.read().ports()
    }

    /// How many addresses it knows.
    pub fn addresses(&self) -> usize {
        self.read().addresses(self.now())
    }

    pub(crate) fn join(&self, member: Member, address: Option<Mac>) -> Result<Plug> {
        let member = Arc::new(member);
        // `kill` returns before its victim's port has left, so that gets a moment to vanish.
        for _ in 0..50 {
            if self
                .write()
                .join(&member, address.map(|it| key(&it.bytes())))
            {
                return Ok(Plug {
                    switch: self.clone(),
                    member,
                    number: self.0.joined.fetch_add(1, Relaxed),
                });
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        let address = address.map(|it| it.to_string()).unwrap_or_default();
        let problem = format!("another port has the address {address}");
        Err(Error::new(ErrorKind::Busy, problem).remedy("give each port a --mac of its own"))
    }

    pub(super) fn now(&self) -> u64 {
        self.0.started.elapsed().as_secs()
    }

    fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.0.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.0.table.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A port is in its switch for as long as this lives.
#[derive(Debug)]
pub(crate) struct Plug {
    pub switch: Switch,
    pub member: Arc<Member>,
    pub(super) number: usize,
}

impl Plug {
    /// Adds the ports that get a frame with these `addresses`. False if its source is forged.
    pub(super) fn route(
        &self,
        addresses: &[u8; ADDRESSES],
        now: u64,
        to: &mut Vec<Arc<Member>>,
    ) -> bool {
        let (from, destination, source) =
            (&self.member, key(&addresses[..6]), key(&addresses[6..]));
        let mut table = self.switch.read();
        let allowed = match table.judge(from, source, now) {
            Verdict::Allowed => true,
            Verdict::Forged => false,
            Verdict::New => {
                drop(table);
                let allowed = self.switch.write().learn(from, source, now);
                table = self.switch.read();
                allowed
            }
        };
        if allowed {
            table.route(from, destination, now, to);
        }
        allowed
    }

    /// Its guest has gone, and so have the addresses that the guest used.
    pub fn forget_addresses(&self) {
        self.switch.write().forget(&self.member);
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        self.switch.write().leave(&self.member);
    }
}
