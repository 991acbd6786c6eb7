//! A guest's channels in its file, and whether several guests and the board agree on them.

use khv_client::{Error, ErrorKind, Result};
use khv_units::Size;
use toml::de::DeValue;

use super::model::Config;
use super::value::{scalar, truth};
use crate::board::Board;
use crate::board::channels::{Membership, parse_channel_size};

/// The keys of a `[[channel]]`.
pub const KEYS: [&str; 3] = ["name", "size", "read_only"];

/// Reads the entries of such a table.
pub fn from_entries(entries: &[(&str, &DeValue<'_>)]) -> Result<Membership> {
    let text = |key| {
        entries
            .iter()
            .find(|it| it.0 == key)
            .map(|it| scalar(it.1))
            .transpose()
    };
    let name = text("name")?.ok_or_else(|| {
        Error::invalid("it needs the key name").remedy("add a line such as name = \"control\"")
    })?;
    let mut wish = Membership::new(name.trim().parse()?);
    wish.size = text("size")?
        .map(|it| parse_channel_size(it.trim()))
        .transpose()?;
    wish.read_only = text("read_only")?.map_or(Ok(false), |it| truth(&it))?;
    Ok(wish)
}

/// What would keep these guests from their channels, in whatever order they are started.
pub fn check(guests: &[(String, Config)], board: Option<&Board>) -> Result<Vec<Error>> {
    let wishes = guests
        .iter()
        .flat_map(|(label, config)| config.spec.channels.iter().map(move |it| (label, it)));
    let (wishes, mut problems) = (Vec::from_iter(wishes), Vec::new());
    let existing = board.map(Board::channels).transpose()?.unwrap_or_default();
    for (index, (label, wish)) in wishes.iter().enumerate() {
        let differs = |(other, it): &(&String, &Membership)| {
            let (theirs, own) = it
                .size
                .zip(wish.size)
                .filter(|(a, b)| it.name == wish.name && a != b)?;
            let problem = format!(
                "the channel {} has {} here, and {} in {other}",
                wish.name,
                Size(own),
                Size(theirs)
            );
            Some(Error::new(ErrorKind::Busy, problem).remedy("give both the same size"))
        };
        let refused = || {
            board?
                .require(khv_abi::FEATURE_CHANNELS)
                .and_then(|()| wish.find(&existing))
                .err()
        };
        problems.extend(
            wishes[..index]
                .iter()
                .find_map(differs)
                .or_else(refused)
                .map(|it| it.context(label)),
        );
    }
    Ok(problems)
}
