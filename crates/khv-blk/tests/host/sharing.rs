//! Storage that someone else uses.
