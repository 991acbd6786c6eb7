//! One process that serves the devices of several daemons, by [`khv_client::handover`].
//!
//! Each member still stands for its device: whoever starts, watches or ends a daemon does so to
//! the member, and finds its sockets where they always are. Either side can be killed and started
//! again.

mod host;
mod member;

pub use host::Member;
