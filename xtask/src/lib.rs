//! Builds KHV, and runs it on an emulated board.
