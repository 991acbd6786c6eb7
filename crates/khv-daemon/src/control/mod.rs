//! The daemon's end of [`khv_client::control`].

pub(crate) mod answers;
pub(crate) mod courier;
pub(crate) mod server;
pub(crate) mod settings;
pub(crate) mod witness;
