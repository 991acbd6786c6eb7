//! The policy, against a model of systems that share a pool.

use std::time::Duration;

use khv_hartd::load::{Load, Reading};
use khv_hartd::policy::{Move, Policy, Settings};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const INTERVAL: Duration = Duration::from_millis(200);

/// So many threads, which together want so many harts' worth of time.
#[derive(Clone, Copy, Debug)]
struct Work(u32, f64);

const IDLE: Work = Work(1, 0.02);

struct System {
    policy: Policy,
    harts: u32,
    work: Work,
    moves: u32,
    refusals: u32,
}

impl System {
    fn new(settings: Settings, work: Work) -> Self {
        Self {
            policy: Policy::new(settings),
            harts: 1,
            work,
            moves: 0,
            refusals: 0,
        }
    }

    fn step(&mut self, pool: &mut u32) {
        let (Work(threads, wanted), harts) = (self.work, self.harts);
        let busy = wanted.min(harts.into());
        let pressure = if threads > harts {
            (busy / f64::from(harts)).powi(2)
        } else {
            0.0
        };
        match self.policy.decide(Load {
            elapsed: INTERVAL,
            harts,
            busy,
            pressure,
        }) {
            Some(Move::Take) if *pool == 0 => {
                self.refusals += 1;
                self.policy.refused();
            }
            Some(Move::Take) => (*pool, self.harts) = (*pool - 1, harts + 1),
            Some(Move::Give) => (*pool, self.harts) = (*pool + 1, harts - 1),
            None => {}
        }
        self.moves += u32::from(self.harts != harts);
    }
}

fn run(systems: &mut [System], pool: &mut u32, seconds: f64) {
    for _ in 0..(seconds / INTERVAL.as_secs_f64()).round() as u32 {
        systems.iter_mut().for_each(|system| system.step(pool));
    }
}

fn alone(work: Work) -> [System; 1] {
    [System::new(Settings::default(), work)]
}

#[test]
fn a_spare_hart_follows_the_load_within_two_seconds_whenever_it_moves() {
    for overlap in 0..30 {
        let mut systems = [Work(2, 2.0), IDLE].map(|work| System::new(Settings::default(), work));
        let mut pool = 1;
        run(&mut systems, &mut pool, 5.0);
        systems[1].work = Work(2, 2.0);
        run(&mut systems, &mut pool, f64::from(overlap) * 0.2);
        assert_eq!([systems[0].harts, systems[1].harts], [2, 1]);

        systems[0].work = IDLE;
        run(&mut systems, &mut pool, 1.6);
        assert_eq!(
            [systems[0].harts, systems[1].harts],
            [1, 2],
            "after {overlap} steps of overlap"
        );
    }
}

#[test]
fn a_busy_system_takes_what_it_can_use_and_then_moves_nothing() {
    let (mut system, mut pool) = (alone(Work(3, 3.0)), 7);
    run(&mut system, &mut pool, 3600.0);
    assert_eq!((system[0].harts, system[0].moves), (3, 2));
}

#[test]
fn a_short_burst_or_lull_moves_nothing() {
    let (mut system, mut pool) = (alone(IDLE), 1);
    for (base, brief, seconds) in [(IDLE, Work(4, 4.0), 0.2), (Work(2, 2.0), IDLE, 0.4)] {
        system[0].work = base;
        run(&mut system, &mut pool, 2.0);
        let before = system[0].moves;
        for _ in 0..50 {
            system[0].work = brief;
            run(&mut system, &mut pool, seconds);
            system[0].work = base;
            run(&mut system, &mut pool, 0.4);
        }
        assert_eq!(system[0].moves, before);
    }
}

#[test]
fn one_busy_thread_does_not_keep_two_harts() {
    let (mut system, mut pool) = (alone(Work(2, 2.0)), 1);
    run(&mut system, &mut pool, 2.0);
    system[0].work = Work(1, 1.0);
    run(&mut system, &mut pool, 600.0);
    assert_eq!((system[0].harts, system[0].moves), (1, 2));
}

#[test]
fn an_empty_pool_is_asked_less_and_less_often() {
    let mut system = alone(Work(4, 4.0));
    run(&mut system, &mut 0, 60.0);
    assert!(
        (60..80).contains(&system[0].refusals),
        "{} requests",
        system[0].refusals
    );
}

#[test]
fn the_limits_hold_whatever_the_load() {
    let settings = Settings {
        min: 2,
        max: 3,
        ..Settings::default()
    };
    let (mut system, mut pool) = ([System::new(settings, IDLE)], 7);
    for (work, harts) in [(IDLE, 2), (Work(8, 8.0), 3), (IDLE, 2)] {
        system[0].work = work;
        run(&mut system, &mut pool, 60.0);
        assert_eq!(system[0].harts, harts);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_steady_load_flaps(threads in 1..10u32, duty in 0.0..=1.0) {
        let (mut system, mut pool) = (alone(Work(threads, f64::from(threads) * duty)), 7);
        run(&mut system, &mut pool, 300.0);
        let settled = system[0].moves;
        run(&mut system, &mut pool, 1800.0);
        // At most one trial, there and back.
        prop_assert!(system[0].moves - settled <= 2);
    }
}

#[test]
fn load_is_read_from_the_online_cpus_only() {
    let reading = |cpus: &str, stalled: u32| {
        let stat = format!("cpu  9 0 9 99999 0 0 0 0 0 0\n{cpus}intr 5 1 2\nctxt 7\n");
        let pressure =
            format!("some avg10=0.00 avg60=0.00 avg300=0.00 total={stalled}\nfull total=0\n");
        Reading::parse(&stat, &pressure).unwrap()
    };
    let second = Duration::from_secs(1);
    let before = reading("cpu0 1 0 1 100 10 0 0\ncpu2 1 0 1 500 0 0 0\n", 1_000_000);
    let after = reading(
        "cpu0 51 0 1 140 20 0 0\ncpu2 101 0 1 500 0 0 0\n",
        1_250_000,
    );
    let load = Load {
        elapsed: second,
        harts: 2,
        busy: 1.5,
        pressure: 0.25,
    };
    assert_eq!(after.since(&before, second), Some(load));
    assert_eq!(
        reading("cpu0 51 0 1 140 20 0 0\n", 1_250_000).since(&before, second),
        None
    );
}
