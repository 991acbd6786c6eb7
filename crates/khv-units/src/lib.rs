//! Sizes, rates and durations as people type them, and a token bucket that enforces a rate.
//!
//! Each `parse_` function can serve as a clap `value_parser`.
//!
//! ```
//! use khv_units::{Size, parse_size};
//!
//! assert_eq!(parse_size("1.5G"), parse_size("1536 MiB"));
//! assert_eq!(Size(512 << 20).to_string(), "512 MiB");
//! ```

mod bucket;
mod display;
mod parse;
mod text;

pub use bucket::TokenBucket;
pub use display::{Size, Time};
pub use parse::{
    ParseError, parse_byte_rate, parse_count_rate, parse_duration, parse_list, parse_size,
};
pub use text::{escape, escape_json, hash};
