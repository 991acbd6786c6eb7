//! What a guest can make the daemon log. Apart, since the subscriber is global.

mod common;

use common::lines::Lines;
use common::{Echo, Embedded, FEATURES};
use khv_rig::DEADLINE;

#[test]
fn a_malformed_ring_costs_one_line_however_often_it_is_kicked() {
    let lines = Lines::default();
    tracing::subscriber::set_global_default(lines.clone()).unwrap();
    let mut guest = Embedded::start(Echo::new(), 8, FEATURES, Default::default());
    guest.ring.set_available_index(1000);
    guest.ring.notify();
    assert!(guest.ring.wait_error(DEADLINE));
    (0..1000).for_each(|_| guest.ring.notify());
    guest.runner.reset();
    assert_eq!(
        *lines.0.lock().unwrap(),
        [
            "queue 0 has failed until the driver resets it: the available index jumped from 0 to 1000"
        ]
    );
}
