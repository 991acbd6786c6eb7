//! Sets of harts, as masks of their IDs and as people write them.

use khv_abi::MAX_HARTS;

use crate::{Error, Result};

/// The numbers of the bits that are set.
pub fn ids(mask: u64) -> impl Iterator<Item = u32> {
    (0..u64::BITS).filter(move |id| mask >> id & 1 != 0)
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
    let id = |word: &str| match word.trim().parse() {
        Ok(id @ 0..MAX_HARTS) => Ok(id),
        Ok(id) => Err(Error::new(format!(
            "hart {id} cannot be lent: IDs end at {}",
            MAX_HARTS - 1
        ))),
        Err(_) => Err(Error::new(format!(
            "{text:?} is not a list of hart IDs, such as 2,3 or 1-3"
        ))),
    };
    text.split(',').try_fold(0, |mask, part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (id(first)?, id(last)?);
        if first > last {
            return Err(Error::new(format!(
                "the range {part} runs backwards: write {last}-{first}"
            )));
        }
        Ok((first..=last).fold(mask, |mask, id| mask | 1 << id))
    })
}
