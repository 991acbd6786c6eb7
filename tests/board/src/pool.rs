//! The boards that tests share, and whose turn it is to run one.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use xtask::board::{Config, Machine};

/// How many boards run at once. Each has a thread for every hart, so two keep a small host busy.
const TURNS: usize = 2;

struct Pool {
    turns_taken: usize,
    /// Clean boards that no test holds.
    idle: Vec<(Config, Machine)>,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    turns_taken: 0,
    idle: Vec::new(),
});
static TURN_ENDED: Condvar = Condvar::new();

thread_local! {
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The right to run one board. A [`Board`](crate::Board) holds one, and a test that starts a board
/// in another way takes one itself.
pub struct Turn(PhantomData<*const ()>);

impl Turn {
    /// Waits until fewer than two boards are in use.
    pub fn take() -> Self {
        assert!(
            !HAS_TURN.replace(true),
            "a test holds one board at a time; drop the other first"
        );
        let pool = TURN_ENDED.wait_while(pool(), |pool| pool.turns_taken == TURNS);
        pool.unwrap_or_else(PoisonError::into_inner).turns_taken += 1;
        Self(PhantomData)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        HAS_TURN.set(false);
        pool().turns_taken -= 1;
        TURN_ENDED.notify_one();
    }
}

/// Takes an idle board of this kind, if there is one.
pub(crate) fn take(config: &Config) -> Option<Machine> {
    let idle = &mut pool().idle;
    let index = idle.iter().rposition(|(kind, _)| kind == config)?;
    Some(idle.remove(index).1)
}

/// Keeps a clean board for a later test.
pub(crate) fn keep(config: Config, machine: Machine) {
    pool().idle.push((config, machine));
}
