//! The policy against a model of a cluster whose guests obey at once. Figures are in MiB.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const CLUSTER: u64 = 508;
const MINIMUM: u64 = 64;
const MAXIMUM: u64 = 400;
const HEADROOM: u64 = 24;
const TICK: Duration = Duration::from_millis(200);

struct Model {
    policies: [Policy; 2],
    /// In pages.
    targets: [u64; 2],
    now: Instant,
}

/// What a guest cannot do without, and what more it would cache.
type Load = (u64, u64);

impl Model {
    fn new() -> Self {
        let policy = || Policy::new(MINIMUM * STEP, MAXIMUM * STEP, Some(HEADROOM * STEP));
        Self {
            policies: [policy(), policy()],
            targets: [policy().at_boot(); 2],
            now: Instant::now(),
        }
    }

    /// Says whether a target changed.
    fn tick(&mut self, loads: [Load; 2]) -> bool {
        let before = self.targets;
        self.now += TICK;
        for (guest, (used, cache)) in loads.into_iter().enumerate() {
            let size = self.targets[guest];
            let seen = Observation {
                size,
                free: size.saturating_sub((used + cache) * STEP),
                available: size.saturating_sub(used * STEP),
                target: size,
                room: CLUSTER * STEP - self.targets[1 - guest],
            };
            let target = self.policies[guest].decide(seen, self.now).unwrap_or(size);
            assert!((MINIMUM * STEP..=seen.room.min(MAXIMUM * STEP)).contains(&target));
            self.targets[guest] = target;
        }
        self.targets != before
    }

    fn settle(&mut self, loads: [Load; 2]) -> [u64; 2] {
        (0..300).for_each(|_| _ = self.tick(loads));
        assert!(!(0..50).any(|_| self.tick(loads)), "it never comes to rest");
        self.targets.map(|target| target / STEP)
    }
}

#[test]
fn a_guest_keeps_its_cache_until_another_needs_the_memory() {
    let mut model = Model::new();
    let [reader, _] = model.settle([(60, 200), (60, 0)]);
    assert!(reader >= 260, "{reader}");
    let [reader, worker] = model.settle([(60, 200), (360, 0)]);
    assert!(
        reader <= 60 + HEADROOM + 8 && worker >= 375,
        "{reader} {worker}"
    );
}

#[test]
fn idle_memory_goes_back_but_not_in_a_short_pause() {
    let mut model = Model::new();
    model.settle([(200, 0), (30, 0)]);
    let idle = [(60, 0), (30, 0)];
    assert!(!(0..5).any(|_| model.tick(idle)));
    assert_eq!(model.settle(idle), [60 + HEADROOM, MINIMUM]);
}

#[test]
fn figures_that_cannot_be_true_leave_the_target_within_its_bounds() {
    let mut policy = Policy::new(100, 100_000, Some(u64::MAX));
    for (free, available) in [(0, u64::MAX), (u64::MAX, 0), (u64::MAX, u64::MAX)] {
        let seen = Observation {
            size: 500,
            free,
            available,
            target: 500,
            room: 900,
        };
        let target = policy.decide(seen, Instant::now()).unwrap_or(500);
        assert!((100..=900).contains(&target));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_loads_come_to_rest_and_are_met_if_they_fit(
        phases in prop::collection::vec([(0..390u64, 0..400u64), (0..390u64, 0..400u64)], 1..5),
    ) {
        let mut model = Model::new();
        for loads in phases {
            let sizes = model.settle(loads);
            if loads.iter().map(|load| load.0.max(MINIMUM)).sum::<u64>() + HEADROOM <= CLUSTER {
                prop_assert!(sizes[0] > loads[0].0 && sizes[1] > loads[1].0, "{sizes:?}");
            }
        }
    }
}
