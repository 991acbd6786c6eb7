//! The harness of the tests that boot the emulated board. See `docs/development.md`.
//!
//! It builds whatever it needs. Its helpers panic, with the cause, where a test could only
//! `unwrap`, and a failing test prints the guests' logs and the root's serial log.
//!
//! ```no_run
//! use khv_board_tests::Board;
//!
//! let board = Board::shared();
//! board.sh("copy-rootfs disk.img");
//! let guest = board.guest(1).harts(2).append("root=/dev/vda");
//! assert_eq!(guest.daemon("khv-blk --disk disk.img").run("nproc"), "2\n");
//! board.assert_no_kernel_warning();
//! ```

mod board;
mod builder;
mod clock;
mod counter;
mod guest;
mod inventory;
mod kind;
mod pool;
mod probe;

pub use board::{Board, Output};
pub use builder::Builder;
pub use clock::RTC;
pub use counter::{Block, Counter, Counts};
pub use guest::{Guest, GuestBuilder};
pub use kind::Kind;
pub use pool::Turn;
pub use xtask::board::{Interrupts, Layout};
pub use xtask::command::quote;

/// For a kernel's command line. It leaves out the set-up of tracing and the self-tests of ciphers,
/// which no test uses and which take about a third of a boot under emulation.
pub const QUICK_BOOT: &str = "cryptomgr.notests initcall_blacklist=jent_mod_init,crypto_kdf108_init,\
    init_encrypted,init_kprobe_trace,tracer_init_tracefs,trace_eval_init";

/// The value, or a panic that gives the whole chain of causes.
#[track_caller]
fn must<T>(result: anyhow::Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error:#}"),
    }
}
