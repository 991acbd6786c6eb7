//! Requests that touch the same blocks at the same time.
