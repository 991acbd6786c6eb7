//! Runs the subcommands that wait for several things at once.

use std::process::ExitCode;
use std::time::Duration;

use khv::supervise::{Ending, NOTES, Outlet, complain};
use tokio::select;

use super::output::Outcome;

/// Once a signal has come, output that nobody reads holds the exit up for this long at most.
const LAST_CALL: Duration = Duration::from_secs(2);

/// Runs `work`, which is given the signals and standard output, and then waits for its output.
pub fn run(work: impl AsyncFnOnce(&mut Ending, &Outlet) -> Outcome) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        // From before any guest exists, so that no signal can leave one behind.
        let (mut ending, out) = (Ending::catch()?, Outlet::new(std::io::stdout()));
        let status = work(&mut ending, &out).await.inspect_err(complain);
        let asked = ending.asked();
        select! {
            _ = async { (out.drained_to(0).await, NOTES.drained_to(0).await) } => {}
            () = tokio::time::sleep(LAST_CALL), if asked => {}
            _ = ending.next() => {}
        }
        Ok(status.unwrap_or(ExitCode::FAILURE))
    });
    // A cancelled request may still be waiting for a daemon.
    runtime.shutdown_background();
    outcome
}
