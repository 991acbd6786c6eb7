//! Noticing a program that ignores the image's lock and writes to it, as `dd` does.
//!
//! Linux tells us when a file that was open for writing is closed. That costs the guest's own
//! writes nothing, since the daemon closes none of its files.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::source::Source;

/// For this long, a predecessor's io_uring may still be closing the image.
const HANDOVER: Duration = Duration::from_secs(2);

pub(super) struct Writers {
    events: Inotify,
    since: Instant,
    /// Whether anyone has opened a file since then.
    opened: bool,
}

impl Writers {
    /// Call it before the sandbox closes.
    pub fn watch(source: &Source) -> nix::Result<Self> {
        let events = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let wanted = AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE_WRITE;
        let mut outcome = Ok(());
        source.each_file(|file| {
            let link = format!("/proc/self/fd/{}", file.file().as_raw_fd());
            let added = events.add_watch(link.as_str(), wanted);
            let added = added.or_else(|_| events.add_watch(file.path(), wanted));
            outcome = outcome.and(added.map(drop));
        });
        outcome.map(|()| Self {
            events,
            since: Instant::now(),
            opened: false,
        })
    }

    /// Whether there has been such a program since this was last asked.
    pub fn take_any(&mut self) -> bool {
        let signs = AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_Q_OVERFLOW;
        let mut any = false;
        while let Ok(events) = self.events.read_events() {
            for event in events {
                self.opened |= event.mask.contains(AddWatchFlags::IN_OPEN);
                let counts = self.opened || self.since.elapsed() > HANDOVER;
                any |= counts && event.mask.intersects(signs);
            }
        }
        any
    }
}
