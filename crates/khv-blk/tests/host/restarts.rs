//! What outlasts a daemon.
