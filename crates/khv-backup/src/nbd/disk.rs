//! What the server serves.

use std::ops::Range;

use khv_client::Result;
use khv_client::backup::Map;

/// An export. It is asked only about bytes that it has, and at least one.
pub trait Disk {
    /// The name by which clients ask for it.
    fn name(&self) -> &str;

    /// Its size in bytes.
    fn size(&self) -> u64;

    /// The names of its dirty bitmaps.
    fn bitmaps(&self) -> &[String];

    /// Fills `buffer`.
    fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()>;

    /// What is dirty in one of the [`bitmaps`](Self::bitmaps), or with `None` what may hold other
    /// bytes than zeros. The map may reach outside `range`, and needs no more than `most` ranges.
    fn map(&self, bitmap: Option<usize>, range: Range<u64>, most: usize) -> Result<Map>;
}
