//! Decides from the load, with hysteresis in both level and time.

use std::time::Duration;

use crate::load::Load;

/// A hart is taken only if those online are at least this full: else the waiting is not for want
/// of harts.
const FULL: f64 = 0.85;
/// A hart is given back soon if the others would then be at most this full.
const ROOMY: f64 = 0.7;
/// Between those two levels, as with one busy thread on two harts, only a trial tells whether the
/// others are enough. It is made after this long, and each failed one quadruples the wait.
const FIRST_TRIAL: Duration = Duration::from_secs(10);
const LAST_TRIAL: Duration = Duration::from_secs(3600);
/// A trial needs about a whole hart's worth of idle time.
const TRIAL_IDLE: f64 = 0.8;
/// The longest pause between requests to an empty pool.
const LONGEST_BACK_OFF: Duration = Duration::from_millis(800);

/// What a user can tune.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Never go below this many harts.
    pub min: u32,
    /// Never go above this many.
    pub max: u32,
    /// The share of the time that tasks must wait for a CPU, from 0 to 1.
    pub pressure: f64,
    /// How long they must do so before a hart is taken.
    pub take_after: Duration,
    /// How long a hart must be surplus before it is given back.
    pub give_after: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            min: 1,
            max: u32::MAX,
            pressure: 0.2,
            take_after: Duration::from_millis(400),
            give_after: Duration::from_millis(600),
        }
    }
}

/// What to do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Ask the pool for one hart.
    Take,
    /// Give one back.
    Give,
}

/// The policy, and what it remembers. Time passes only through the loads that it is shown.
#[derive(Debug)]
pub struct Policy {
    settings: Settings,
    harts: u32,
    /// How long each condition has held with this many harts.
    pressed: Duration,
    roomy: Duration,
    slack: Duration,
    trial_after: Duration,
    /// What is left of the time in which taking a hart means that the last trial failed.
    on_trial: Duration,
    back_off: Duration,
    pause: Duration,
}

impl Policy {
    /// A policy that has seen nothing yet.
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            harts: 0,
            pressed: Duration::ZERO,
            roomy: Duration::ZERO,
            slack: Duration::ZERO,
            trial_after: FIRST_TRIAL,
            on_trial: Duration::ZERO,
            back_off: Duration::ZERO,
            pause: Duration::ZERO,
        }
    }

    /// Takes in the latest load, and says what to do.
    pub fn decide(&mut self, load: Load) -> Option<Move> {
        if load.harts != self.harts {
            self.harts_changed(load.harts);
        }
        let harts = f64::from(load.harts);
        let held = |time: Duration, holds| {
            if holds {
                time + load.elapsed
            } else {
                Duration::ZERO
            }
        };
        let pressed = load.pressure >= self.settings.pressure && load.busy >= harts * FULL;
        self.pressed = held(self.pressed, pressed);
        self.roomy = held(self.roomy, load.busy <= (harts - 1.0) * ROOMY);
        self.slack = held(self.slack, load.busy <= harts - TRIAL_IDLE);
        self.on_trial = self.on_trial.saturating_sub(load.elapsed);
        self.pause = self.pause.saturating_sub(load.elapsed);
        let lasted = |time: Duration, wanted| !time.is_zero() && time >= wanted;

        let Settings {
            min,
            max,
            take_after,
            give_after,
            ..
        } = self.settings;
        if !self.pause.is_zero() {
            None
        } else if load.harts < min || load.harts < max && lasted(self.pressed, take_after) {
            Some(Move::Take)
        } else if load.harts <= min {
            None
        } else if load.harts > max || lasted(self.roomy, give_after) {
            // The load has really changed, so what the trials taught is out of date.
            (self.trial_after, self.on_trial) = (FIRST_TRIAL, Duration::ZERO);
            Some(Move::Give)
        } else if lasted(self.slack, self.trial_after.max(give_after)) {
            self.on_trial = self.trial_after;
            Some(Move::Give)
        } else {
            None
        }
    }

    /// The last move was tried and failed, which is costly: try less often.
    pub fn refused(&mut self) {
        self.back_off = (self.back_off * 2).clamp(LONGEST_BACK_OFF / 4, LONGEST_BACK_OFF);
        self.pause = self.back_off;
    }

    fn harts_changed(&mut self, harts: u32) {
        if harts > self.harts && !self.on_trial.is_zero() {
            self.trial_after = (self.trial_after * 4).min(LAST_TRIAL);
            self.on_trial = Duration::ZERO;
        }
        let (trial_after, on_trial) = (self.trial_after, self.on_trial);
        *self = Self {
            harts,
            trial_after,
            on_trial,
            ..Self::new(self.settings)
        };
    }
}
