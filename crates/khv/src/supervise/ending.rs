//! The signals that ask a command to finish.

use std::time::{Duration, Instant};

use khv_client::{Context, Result, service};
use nix::sys::signal::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

/// `timeout` and `sudo` can deliver one request twice, this close together.
const ECHO: Duration = Duration::from_millis(50);

/// SIGINT, SIGTERM and SIGHUP, which no longer end the process once this exists.
pub struct Ending {
    signals: mpsc::UnboundedReceiver<(Signal, Instant)>,
    /// When the first SIGINT or SIGTERM came.
    first: Option<Instant>,
    asked: bool,
}

impl Ending {
    /// Catches the signals.
    pub fn catch() -> Result<Self> {
        let (sender, signals) = mpsc::unbounded_channel();
        for number in service::ending_signals() {
            let (mut stream, sender) = (
                signal(SignalKind::from_raw(number as i32)).doing("catch signals")?,
                sender.clone(),
            );
            tokio::spawn(async move {
                while stream.recv().await.is_some() && sender.send((number, Instant::now())).is_ok()
                {
                }
            });
        }
        Ok(Self {
            signals,
            first: None,
            asked: false,
        })
    }

    /// Waits for a signal, and tells whether it repeats a request. SIGHUP never does: the end of a
    /// login session sends it along with SIGTERM.
    pub async fn next(&mut self) -> bool {
        let Some((signal, at)) = self.signals.recv().await else {
            return std::future::pending().await;
        };
        self.asked = true;
        signal != Signal::SIGHUP && at - *self.first.get_or_insert(at) > ECHO
    }

    /// Whether a signal has come.
    pub fn asked(&self) -> bool {
        self.asked
    }

    /// Forgets the signals so far, whose request has been refused.
    pub(super) fn forget(&mut self) {
        (self.first, self.asked) = (None, false);
    }
}
