//! The links, by slot and by route, and whose turn it is at the receive queue.

use std::collections::{HashMap, VecDeque};

use crate::link::Link;
use crate::packet::{Header, Route};

#[derive(Default)]
struct Slot {
    link: Option<Box<Link>>,
    /// Whether the slot is in `turns`. That may be for the sake of an earlier link.
    waiting: bool,
}

/// A slot's number is also the token of its socket's events.
#[derive(Default)]
pub(super) struct Table {
    slots: Vec<Slot>,
    free: Vec<u32>,
    routes: HashMap<Route, u32>,
    turns: VecDeque<u32>,
}

impl Table {
    /// The slot that the next link gets.
    pub fn vacancy(&self) -> u32 {
        self.free.last().copied().unwrap_or(self.slots.len() as u32)
    }

    pub fn insert(&mut self, link: Link) -> u32 {
        let slot = self.vacancy();
        if self.free.pop().is_none() {
            self.slots.push(Slot::default());
        }
        self.routes.insert(link.connection.route(), slot);
        self.slots[slot as usize].link = Some(Box::new(link));
        slot
    }

    pub fn get(&mut self, slot: u32) -> Option<&mut Link> {
        self.slots.get_mut(slot as usize)?.link.as_deref_mut()
    }

    pub fn find(&mut self, route: Route) -> Option<(u32, &mut Link)> {
        let slot = *self.routes.get(&route)?;
        Some((slot, self.get(slot)?))
    }

    /// The first link of which `wanted` is true.
    pub fn search(&mut self, wanted: impl Fn(&Link) -> bool) -> Option<(u32, &mut Link)> {
        let slots = (0..).zip(&mut self.slots);
        let mut links =
            slots.filter_map(|(number, slot)| Some((number, &mut **slot.link.as_mut()?)));
        links.find(|(_, link)| wanted(link))
    }

    /// Queues a link that has output, and frees the route and then the slot of one that is over.
    /// Returns its last packet for the guest.
    pub fn settle(&mut self, slot: u32) -> Option<Header> {
        let entry = &mut self.slots[slot as usize];
        let link = entry.link.as_mut()?;
        link.settle();
        if !link.connection.is_over() {
            if link.has_output() && !std::mem::replace(&mut entry.waiting, true) {
                self.turns.push_back(slot);
            }
            return None;
        }
        let (route, farewell) = (link.connection.route(), link.connection.take_farewell());
        if self.routes.get(&route) == Some(&slot) {
            self.routes.remove(&route);
        }
        if link.is_finished() {
            entry.link = None;
            self.free.push(slot);
        }
        farewell
    }

    pub fn waiting(&self) -> usize {
        self.turns.len()
    }

    pub fn next_turn(&mut self) -> Option<(u32, &mut Link)> {
        loop {
            let slot = self.turns.pop_front()?;
            self.slots[slot as usize].waiting = false;
            if self.get(slot).is_some() {
                return Some((slot, self.get(slot)?));
            }
        }
    }

    /// Puts a slot that could not use its turn back at the front.
    pub fn keep_turn(&mut self, slot: u32) {
        self.slots[slot as usize].waiting = true;
        self.turns.push_front(slot);
    }

    pub fn take_all(&mut self) -> Vec<Link> {
        let slots = std::mem::take(self).slots.into_iter();
        slots.filter_map(|slot| Some(*slot.link?)).collect()
    }
}
