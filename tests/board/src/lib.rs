//! The harness of the tests that boot the emulated board.
