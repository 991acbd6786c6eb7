//! Writes `tracing` events to standard error, one line each.
//!
//! A guest can cause events, so it must not be able to fill a disk or stall a queue with them: each
//! call site has a budget, and a line that standard error has no room for is dropped.

use std::fmt::{self, Write};
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::time::Duration;

use khv_client::sys;
use khv_options::LogLevel;
use khv_units::TokenBucket;
use nix::poll::PollFlags;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// Lines that one call site may log at once, before it is held to one a second.
const BURST: u64 = 20;
/// Call sites that get a budget of their own. Any more share the last one.
const SITES: usize = 128;
/// A pipe with any room takes this much at once (`PIPE_BUF`), so the write cannot block.
const LONGEST_LINE: usize = 4096;

static PROGRAM: OnceLock<String> = OnceLock::new();
static LEVEL: AtomicU8 = AtomicU8::new(LogLevel::Info as u8);

/// The name that starts each line.
pub(crate) fn program() -> &'static str {
    PROGRAM.get().map_or("khv", String::as_str)
}

pub(crate) fn install(program: &str) {
    PROGRAM.get_or_init(|| program.into());
    let sites = (0..SITES).map(|_| Site::new()).collect();
    // A program that has installed a subscriber of its own keeps it.
    let _ = tracing::subscriber::set_global_default(Log { sites });
}

pub(crate) fn set_level(level: LogLevel) {
    LEVEL.store(level as u8, Relaxed);
    tracing::callsite::rebuild_interest_cache();
}

fn filter() -> LevelFilter {
    use LevelFilter as L;
    [L::OFF, L::ERROR, L::WARN, L::INFO, L::DEBUG, L::TRACE][usize::from(LEVEL.load(Relaxed))]
}

struct Site {
    /// The address of the call site's metadata, or 0 while this entry is free.
    key: AtomicUsize,
    budget: TokenBucket,
    dropped: AtomicU64,
}

impl Site {
    fn new() -> Self {
        let budget = TokenBucket::new(1);
        budget.set_burst(BURST);
        Self {
            key: 0.into(),
            budget,
            dropped: 0.into(),
        }
    }
}

struct Log {
    sites: Vec<Site>,
}

impl Log {
    fn site(&self, metadata: &'static Metadata<'static>) -> &Site {
        let key = std::ptr::from_ref(metadata).addr();
        let claim = |site: &&Site| {
            site.key
                .compare_exchange(0, key, Relaxed, Relaxed)
                .map_or_else(|k| k == key, |_| true)
        };
        self.sites
            .iter()
            .find(claim)
            .unwrap_or(&self.sites[SITES - 1])
    }
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= filter()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(filter())
    }

    fn event(&self, event: &Event<'_>) {
        let site = self.site(event.metadata());
        // Whoever asks for debug or trace lines wants them all.
        let limited = *event.metadata().level() <= Level::INFO;
        let has_room =
            || !sys::poll_one(io::stderr(), PollFlags::POLLOUT, Some(Duration::ZERO)).is_empty();
        if (limited && site.budget.take(1).is_err()) || !has_room() {
            site.dropped.fetch_add(1, Relaxed);
            return;
        }
        let line = format_line(event, site.dropped.swap(0, Relaxed));
        let _ = nix::unistd::write(io::stderr(), line.as_bytes());
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

fn format_line(event: &Event<'_>, dropped: u64) -> String {
    let label = match *event.metadata().level() {
        Level::ERROR => "error: ",
        Level::WARN => "warning: ",
        Level::INFO => "",
        _ => "debug: ",
    };
    let (mut message, mut fields) = (String::new(), String::new());
    event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
        let _ = match field.name() {
            "message" => write!(message, "{value:?}"),
            name => write!(fields, " {name}={value:?}"),
        };
    });
    if dropped > 0 {
        let _ = write!(fields, " ({dropped} more like this were left out)");
    }

    // A guest's text must not forge a line or drive the terminal.
    let mut line = format!(
        "{}: {label}{}",
        program(),
        khv_units::escape(&(message + &fields), &[])
    );
    line.truncate(line.floor_char_boundary(LONGEST_LINE - 1));
    line + "\n"
}
