//! The habits of real frontends.
