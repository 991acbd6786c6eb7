//! The way to the function itself.

/// A real function's configuration space.
pub trait Function {
    /// The 32 bits at `offset`, or all ones if the function is gone.
    fn read(&self, offset: u8) -> u32;
    /// Writes `width` bytes at `offset`.
    fn write(&mut self, offset: u8, width: u8, value: u32);
    /// Resets the function, and leaves its BARs where they were.
    fn reset(&mut self);
}
