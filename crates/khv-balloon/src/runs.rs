//! From a request's page numbers to runs of consecutive pages.

use std::ops::Range;

use khv_transport::Reader;

/// The most page numbers in one request. Linux sends 256.
pub const MOST_PAGES: usize = 1 << 16;

/// A request with more than [`MOST_PAGES`].
#[derive(Debug, thiserror::Error)]
#[error("a request names {0} pages, and the limit is {MOST_PAGES}")]
pub(crate) struct TooLong(usize);

/// The pages that a request names. Bytes after the last whole number are ignored.
pub(crate) fn read(mut request: Reader) -> Result<Vec<Range<u64>>, TooLong> {
    let count = request.len() / size_of::<u32>();
    if count > MOST_PAGES {
        return Err(TooLong(count));
    }
    let pages = (0..count).map_while(|_| request.read_array().map(u32::from_le_bytes));
    Ok(coalesce(pages.collect()))
}

/// Linux lists pages in no useful order, though most have their neighbours in the same request.
fn coalesce(mut pages: Vec<u32>) -> Vec<Range<u64>> {
    pages.sort_unstable();
    let runs = pages.chunk_by(|before, page| page - before <= 1);
    runs.map(|run| run[0].into()..u64::from(run[run.len() - 1]) + 1)
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn runs_hold_each_page_once_and_never_touch(
            pages in prop::collection::vec(prop_oneof![0..64u32, u32::MAX - 8..=u32::MAX], 0..80),
        ) {
            let runs = super::coalesce(pages.clone());
            let distinct = BTreeSet::from_iter(pages.into_iter().map(u64::from));
            prop_assert!(runs.iter().cloned().flatten().eq(distinct));
            prop_assert!(runs.is_sorted_by(|before, run| before.end < run.start));
        }
    }
}
