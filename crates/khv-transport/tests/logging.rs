//! What a guest can make the daemon log. Apart, since the subscriber is global.

mod common;

use std::fmt::Debug;
use std::sync::Mutex;

use common::{Echo, Embedded, FEATURES};
use khv_rig::DEADLINE;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Lines;

impl Subscriber for Lines {
    fn event(&self, event: &Event) {
        let mut lines = LINES.lock().unwrap();
        event.record(&mut |_: &Field, text: &dyn Debug| lines.push(format!("{text:?}")));
    }
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_malformed_ring_costs_one_line_however_often_it_is_kicked() {
    tracing::subscriber::set_global_default(Lines).unwrap();
    let mut guest = Embedded::start(Echo::new(), 8, FEATURES, Default::default());
    guest.ring.set_available_index(1000);
    guest.ring.notify();
    assert!(guest.ring.wait_error(DEADLINE));
    (0..1000).for_each(|_| guest.ring.notify());
    guest.runner.reset();
    assert_eq!(
        *LINES.lock().unwrap(),
        [
            "queue 0 has failed until the driver resets it: the available index jumped from 0 to 1000"
        ]
    );
}
