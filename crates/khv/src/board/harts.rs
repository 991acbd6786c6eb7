//! Sets of harts, as masks of their IDs and as people write them.

use khv_abi::MAX_HARTS;
use khv_client::Result;

/// The numbers of the bits that are set.
pub fn ids(mask: u64) -> impl Iterator<Item = u32> {
    (0..u64::BITS).filter(move |id| mask >> id & 1 != 0)
}

/// The mask of these IDs.
pub fn mask(ids: impl IntoIterator<Item = u32>) -> u64 {
    ids.into_iter().fold(0, |mask, id| mask | 1 << id)
}

/// Writes a set as `2,3`, or as `-` if it is empty.
pub fn list(mask: u64) -> String {
    match mask {
        0 => "-".into(),
        _ => ids(mask)
            .map(|id| id.to_string())
            .collect::<Vec<_>>()
            .join(","),
    }
}

/// Writes `1 hart` or `2 harts`.
pub fn count(harts: impl Into<u64>) -> String {
    match harts.into() {
        1 => "1 hart".into(),
        harts => format!("{harts} harts"),
    }
}

/// Reads `2,3` or `1-3,6`.
pub fn parse(text: &str) -> Result<u64> {
    let ids = khv_units::parse_list(text, MAX_HARTS)?;
    Ok(mask(ids.into_iter().map(|id| id as u32)))
}
