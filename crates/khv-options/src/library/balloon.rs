//! How a balloon behaves.

use std::time::Duration;

#[cfg(feature = "clap")]
use clap::builder::BoolishValueParser;
use khv_client::{Error, Result};
use khv_units::Size;

/// How a balloon behaves. Start from [`Settings::default`].
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[non_exhaustive]
pub struct Settings {
    /// The memory that the guest should have, such as 256M [default: what it has been promised]
    #[cfg_attr(feature = "clap", arg(long, value_parser = khv_units::parse_size))]
    pub size: Option<u64>,

    /// Keep a VM guest between its minimum and its maximum, by its own statistics
    #[cfg_attr(feature = "clap", arg(long, conflicts_with_all = ["size", "socket_path", "fd"]))]
    pub auto: bool,

    /// What auto keeps free in the guest [default: a sixteenth of its maximum, at least 16M]
    #[cfg_attr(feature = "clap", arg(long, value_name = "SIZE", value_parser = khv_units::parse_size))]
    pub headroom: Option<u64>,

    /// Let a guest that runs out of memory take pages back unasked [default: on, but for a KHV
    /// guest only with auto]
    #[cfg_attr(feature = "clap", arg(long, value_name = "on|off"))]
    #[cfg_attr(feature = "clap", arg(value_parser = BoolishValueParser::new(), hide_possible_values = true))]
    pub deflate_on_oom: Option<bool>,

    /// How often to ask for the guest's statistics, or off [default: 2s, or 200ms with auto]
    #[cfg_attr(feature = "clap", arg(long, value_name = "TIME", value_parser = khv_units::parse_duration))]
    pub stats_interval: Option<Duration>,

    /// For a vhost-user frontend: free the pages that its guest reports as unused [default: on]
    // A guest of a cluster would use them again without a word, by when they are another guest's.
    #[cfg_attr(
        feature = "clap",
        arg(long, value_name = "on|off", conflicts_with = "guest")
    )]
    #[cfg_attr(feature = "clap", arg(value_parser = BoolishValueParser::new(), hide_possible_values = true))]
    pub free_page_reporting: Option<bool>,
}

/// Refuses automatic sizing with statistics switched off.
pub fn check_auto(auto: bool, stats_interval: Option<Duration>) -> Result<()> {
    if auto && stats_interval == Some(Duration::ZERO) {
        return Err(
            Error::invalid("automatic sizing needs the guest's statistics")
                .remedy("leave out --stats-interval off"),
        );
    }
    Ok(())
}

/// Refuses a size that a guest with this minimum and maximum cannot have. All are in bytes.
pub fn check_size(size: u64, minimum: u64, maximum: u64) -> Result<()> {
    let (problem, remedy) = if size > maximum {
        let problem = format!(
            "{} is more than the guest's maximum of {}",
            Size(size),
            Size(maximum)
        );
        (problem, "ask for less, or give the guest more --memory")
    } else if size.next_multiple_of(4096) < minimum {
        let problem = format!(
            "{} is less than the guest's minimum of {}",
            Size(size),
            Size(minimum)
        );
        (
            problem,
            "ask for more, or create the guest with a lower --min-memory",
        )
    } else if size == 0 {
        (
            "a guest cannot run in no memory".into(),
            "give the size that it should have, such as 256M",
        )
    } else {
        return Ok(());
    };
    Err(Error::invalid(problem).remedy(remedy))
}
