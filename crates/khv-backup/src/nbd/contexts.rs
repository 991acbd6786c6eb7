//! The metadata contexts of an export, and a client's queries for them.

use super::disk::Disk;
use super::wire;

const BITMAPS: &str = "qemu:dirty-bitmap:";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Context {
    Allocation,
    /// One of [`Disk::bitmaps`].
    Bitmap(usize),
}

impl Context {
    pub fn id(self) -> u32 {
        match self {
            Self::Allocation => 1,
            Self::Bitmap(index) => 2 + index as u32,
        }
    }

    pub fn name(self, disk: &impl Disk) -> String {
        match self {
            Self::Allocation => "base:allocation".into(),
            Self::Bitmap(index) => format!("{BITMAPS}{}", disk.bitmaps()[index]),
        }
    }
}

/// The data of an option that lists or sets contexts.
pub struct Queries<'a> {
    pub export: &'a [u8],
    queries: Vec<&'a [u8]>,
}

impl<'a> Queries<'a> {
    pub fn parse(mut data: &'a [u8]) -> Option<Self> {
        let export = wire::string(&mut data)?;
        let count = wire::number(&mut data, 4).ok()?;
        let queries = (0..count).map(|_| wire::string(&mut data));
        let queries = queries.collect::<Option<_>>()?;
        data.is_empty().then_some(Self { export, queries })
    }

    /// In a list, no query stands for all contexts, and one that ends in a colon for a family.
    pub fn matching(&self, disk: &impl Disk, is_list: bool) -> Vec<Context> {
        let is_wanted = |context: &Context| {
            let name = context.name(disk).into_bytes();
            let is_family = |query: &[u8]| query.ends_with(b":") && name.starts_with(query);
            let fits = |query: &&[u8]| *query == name || is_list && is_family(query);
            is_list && self.queries.is_empty() || self.queries.iter().any(fits)
        };
        let bitmaps = (0..disk.bitmaps().len()).map(Context::Bitmap);
        let all = [Context::Allocation].into_iter().chain(bitmaps);
        all.filter(is_wanted).collect()
    }
}
