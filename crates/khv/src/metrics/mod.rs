//! The figures of guests and daemons, in the text format of Prometheus.

mod collect;
mod daemon;
mod devices;
mod guest;
mod http;
mod text;

pub use collect::{Subject, collect};
pub use daemon::describe;
pub use http::{respond, serve};
pub use text::{Labels, Page};
