//! Which port has which address.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::member::{Member, Sources};

/// The seconds after which a port with [`Sources::Any`] loses an address that it has not used. It
/// is what IEEE 802.1D recommends.
const AGE: u64 = 300;
/// The most that one such port has learned. Its further addresses are reached by flooding.
const MOST_LEARNED: usize = 4096;
/// Those from here to `..:0F` are for one link, as for pause frames, and cross no bridge.
const LINK_LOCAL: u64 = 0x0180_c200_0001;

/// An Ethernet address as a number.
#[inline]
pub(super) fn key(address: &[u8]) -> u64 {
    address
        .iter()
        .fold(0, |key, &byte| key << 8 | u64::from(byte))
}

fn is_group(address: u64) -> bool {
    address >> 40 & 1 != 0
}

#[derive(Debug)]
struct Entry {
    port: Arc<Member>,
    /// The port was given this address, and did not merely use it.
    given: bool,
    /// When it was last used, in seconds.
    used: AtomicU64,
}

impl Entry {
    fn is_live(&self, now: u64) -> bool {
        let ages = !self.given && self.port.sources == Sources::Any;
        !ages || now < self.used.load(Relaxed) + AGE
    }
}

/// What to make of a frame's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Allowed,
    Forged,
    /// [`Table::learn`] must decide.
    New,
}

#[derive(Debug, Default)]
pub(super) struct Table {
    ports: Vec<Arc<Member>>,
    entries: BTreeMap<u64, Entry>,
    /// When old entries were last removed.
    swept: u64,
}

impl Table {
    /// Adds a port, unless another has been given its address. One that has only used it loses it.
    pub fn join(&mut self, port: &Arc<Member>, address: Option<u64>) -> bool {
        if let Some(address) = address {
            if self.entries.get(&address).is_some_and(|it| it.given) {
                return false;
            }
            self.insert(address, port, true, 0);
        }
        self.ports.push(port.clone());
        true
    }

    pub fn leave(&mut self, port: &Arc<Member>) {
        self.ports.retain(|other| !Arc::ptr_eq(other, port));
        self.entries.retain(|_, it| !Arc::ptr_eq(&it.port, port));
    }

    /// Frees the addresses that a port has used, and keeps the one that it was given.
    pub fn forget(&mut self, port: &Arc<Member>) {
        let stays = |entry: &Entry| entry.given || !Arc::ptr_eq(&entry.port, port);
        self.entries.retain(|_, entry| stays(entry));
        port.learned.store(0, Relaxed);
    }

    pub fn ports(&self) -> usize {
        self.ports.len()
    }

    pub fn addresses(&self, now: u64) -> usize {
        self.entries.values().filter(|it| it.is_live(now)).count()
    }

    pub fn judge(&self, from: &Arc<Member>, source: u64, now: u64) -> Verdict {
        let is_full = from.learned.load(Relaxed) >= MOST_LEARNED && self.swept == now;
        match self.entries.get(&source).filter(|it| it.is_live(now)) {
            Some(entry) if Arc::ptr_eq(&entry.port, from) => {
                // Other CPUs read these, so they are written only when they change.
                if from.sources == Sources::First && from.may_have_more() {
                    from.learned.store(1, Relaxed);
                } else if from.sources == Sources::Any && entry.used.load(Relaxed) < now {
                    entry.used.store(now, Relaxed);
                }
                Verdict::Allowed
            }
            Some(_) => Verdict::Forged,
            None if source == 0 || is_group(source) || !from.may_have_more() => Verdict::Forged,
            None if is_full => Verdict::Allowed,
            None => Verdict::New,
        }
    }

    /// Whether `from` may use `source`, which is its own from now on if there is room.
    pub fn learn(&mut self, from: &Arc<Member>, source: u64, now: u64) -> bool {
        if std::mem::replace(&mut self.swept, now) != now {
            for (_, old) in self.entries.extract_if(.., |_, it| !it.is_live(now)) {
                old.port.learned.fetch_sub(1, Relaxed);
            }
        }
        let verdict = self.judge(from, source, now);
        if verdict == Verdict::New {
            self.insert(source, from, false, now);
            from.learned.fetch_add(1, Relaxed);
        }
        verdict != Verdict::Forged
    }

    fn insert(&mut self, address: u64, port: &Arc<Member>, given: bool, now: u64) {
        let (port, used) = (port.clone(), now.into());
        if let Some(old) = self.entries.insert(address, Entry { port, given, used }) {
            old.port.learned.fetch_sub(1, Relaxed);
        }
    }

    /// Adds the ports that get a frame for `destination`. One for an unknown address goes only to
    /// those that could have it.
    pub fn route(&self, from: &Arc<Member>, destination: u64, now: u64, to: &mut Vec<Arc<Member>>) {
        let is_other = |port: &&Arc<Member>| !Arc::ptr_eq(port, from);
        let others = self.ports.iter().filter(is_other);
        match self.entries.get(&destination).filter(|it| it.is_live(now)) {
            Some(entry) => to.extend(Some(&entry.port).filter(is_other).cloned()),
            None if (LINK_LOCAL..LINK_LOCAL + 15).contains(&destination) => {}
            None if is_group(destination) => to.extend(others.cloned()),
            None => to.extend(others.filter(|port| port.may_have_more()).cloned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::member::Sink;
    use super::*;

    fn bridging_port(table: &mut Table) -> Arc<Member> {
        let port = Arc::new(Member::new(Sources::Any, Sink::Guest([].into())));
        assert!(table.join(&port, None));
        port
    }

    #[test]
    fn a_learned_address_can_move_only_after_five_silent_minutes() {
        let mut table = Table::default();
        let [one, other] = [(); 2].map(|()| bridging_port(&mut table));
        assert!(table.learn(&one, 7, 0));
        assert_eq!(table.judge(&one, 7, 200), Verdict::Allowed);
        assert!(!table.learn(&other, 7, 499));
        assert!(table.learn(&other, 7, 500));
        assert_eq!(table.judge(&one, 7, 500), Verdict::Forged);
    }

    #[test]
    fn a_port_with_countless_addresses_fills_only_its_own_share_and_gets_that_back() {
        let mut table = Table::default();
        let [flooder, other] = [(); 2].map(|()| bridging_port(&mut table));
        assert!((1..10_000).all(|source| table.learn(&flooder, source, 0)));
        assert!(table.learn(&other, 20_000, 0));
        assert_eq!(table.addresses(0), MOST_LEARNED + 1);
        assert!(table.learn(&flooder, 30_000, AGE));
        assert_eq!(table.entries.len(), 1);
    }
}
