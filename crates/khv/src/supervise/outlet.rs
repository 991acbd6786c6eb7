//! Output that never keeps its writer waiting.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{LazyLock, mpsc};

use khv_client::Error;
use tokio::sync::watch;

/// More than this is not kept for a reader that has stalled.
const MOST_WAITING: usize = 1 << 20;

/// Standard error.
pub static NOTES: LazyLock<Outlet> = LazyLock::new(|| Outlet::new(io::stderr()));

/// Tells the user something, on one line.
pub fn note(text: impl Display) {
    NOTES.write(format!("khv: {}\n", khv_units::escape(&text.to_string(), &[])).into());
}

/// Tells the user of a problem, and of its remedy.
pub fn complain(error: &Error) {
    NOTES.write(format!("khv: {error}\n").into());
}

/// A stream with a thread of its own, which is all that a pager or a stopped terminal can block.
pub struct Outlet {
    queue: mpsc::Sender<Vec<u8>>,
    /// How many bytes are not written yet, or `None` once nobody reads them.
    waiting: watch::Sender<Option<usize>>,
}

impl Outlet {
    /// An outlet to a duplicate of `stream`.
    pub fn new(stream: impl AsFd) -> Self {
        let ((queue, queued), waiting) = (mpsc::channel::<Vec<u8>>(), watch::Sender::new(Some(0)));
        let (file, count) = (
            stream.as_fd().try_clone_to_owned().map(File::from),
            waiting.clone(),
        );
        std::thread::spawn(move || {
            let _ = file.and_then(|mut file| {
                queued.iter().try_for_each(|bytes| {
                    file.write_all(&bytes)?;
                    count.send_modify(|waiting| *waiting = waiting.map(|it| it - bytes.len()));
                    Ok(())
                })
            });
            count.send_replace(None);
        });
        Self { queue, waiting }
    }

    /// Queues `bytes`, or drops them if a megabyte is waiting.
    pub fn write(&self, bytes: Vec<u8>) {
        self.waiting.send_if_modified(|waiting| match waiting {
            Some(waiting @ ..MOST_WAITING) if !bytes.is_empty() => {
                *waiting += bytes.len();
                self.queue.send(bytes).is_ok()
            }
            _ => false,
        });
    }

    /// Waits until nobody reads it any more.
    pub async fn closed(&self) {
        let _ = self.waiting.subscribe().wait_for(Option::is_none).await;
    }

    /// Waits until at most `most` bytes are waiting. Tells whether anyone still reads them.
    pub async fn drained_to(&self, most: usize) -> bool {
        let mut waiting = self.waiting.subscribe();
        let left = waiting.wait_for(|it| it.is_none_or(|it| it <= most)).await;
        left.is_ok_and(|it| it.is_some())
    }
}
