//! Channels: making and listing them, and a guest's wish to be a member.

use std::ops::Range;
use std::str::FromStr;

use khv_abi::FEATURE_CHANNELS;
use khv_abi::channel::{CHANNEL_GRAIN, CHANNEL_NAME_SIZE};
use khv_abi::ioctl::{self, ChannelInfo, Channels, CreateChannel, DestroyChannel, JoinChannel};
use khv_abi::refusal::{REFUSED_CHANNEL_ENTRIES, REFUSED_NO_MEMORY, REFUSED_RANGE};
use khv_channel::Peer;
use khv_client::{Context, Error, ErrorKind, Name, Result, sys};
use khv_units::{Size, parse_size};
use serde::{Deserialize, Serialize};

use super::handle::Board;
use super::lock::Lock;

/// One channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Channel {
    /// Its name.
    pub name: String,
    /// Its bytes.
    pub size: u64,
    /// Where they are.
    pub base: u64,
    /// The guests that are members. The root always is.
    pub members: Vec<Member>,
}

/// A guest, as a member of a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Member {
    /// Its number.
    pub guest: u32,
    /// It cannot write to the memory.
    pub read_only: bool,
}

/// A channel that a guest is to be a member of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Membership {
    /// The channel.
    pub name: Name,
    /// With this, the channel is made if it does not exist, and must have this size if it does.
    pub size: Option<u64>,
    /// The guest cannot write to it.
    pub read_only: bool,
}

/// A channel that a guest has joined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    /// The channel.
    pub name: Name,
    /// The guest's addresses for it.
    pub memory: Range<u64>,
    /// The guest cannot write to it.
    pub read_only: bool,
}

/// Reads `NAME`, with `:ro` and `:SIZE` in any order after it.
impl FromStr for Membership {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split(':').map(str::trim);
        let mut this = Self::new(parts.next().unwrap_or_default().parse()?);
        for part in parts {
            match &part.to_lowercase()[..] {
                "ro" => this.read_only = true,
                "rw" => {}
                _ if part.starts_with(|it: char| it.is_ascii_digit()) && this.size.is_none() => {
                    this.size = Some(parse_channel_size(part)?);
                }
                _ => {
                    return Err(Error::invalid(format!(
                        "{part:?} is neither ro nor the channel's one size"
                    ))
                    .remedy(format!("write {0}, {0}:ro or {0}:1M", this.name)));
                }
            }
        }
        Ok(this)
    }
}

impl Membership {
    /// Membership of a channel that exists, with the right to write.
    pub fn new(name: Name) -> Self {
        Self {
            name,
            size: None,
            read_only: false,
        }
    }

    /// The channel among these that is meant, or nothing if it is to be made.
    pub(crate) fn find<'a>(&self, channels: &'a [Channel]) -> Result<Option<&'a Channel>> {
        let name = &self.name;
        match (channels.iter().find(|it| it.name == name.as_str()), self.size) {
            (None, None) => Err(Error::new(ErrorKind::NotFound, format!("there is no channel {name}"))
                .remedy(format!("`khv channel create {name} --size SIZE` makes it, and so does a guest that gives its size"))),
            (Some(channel), Some(size)) if channel.size != size => Err(Error::new(
                ErrorKind::Exists,
                format!("the channel {name} has {}, not {}", Size(channel.size), Size(size)),
            )
            .remedy(format!("give that size or none, or `khv channel destroy {name}` first"))),
            (found, _) => Ok(found),
        }
    }
}

/// Reads a channel's size.
pub fn parse_channel_size(text: &str) -> Result<u64> {
    let size = parse_size(text)?;
    check_size(size).map(|()| size)
}

fn check_size(size: u64) -> Result<()> {
    if size != 0 && size.is_multiple_of(CHANNEL_GRAIN) {
        return Ok(());
    }
    let next = size.div_ceil(CHANNEL_GRAIN).max(1) * (CHANNEL_GRAIN >> 10);
    Err(Error::invalid(format!(
        "a channel's size must be a multiple of 4 KiB, and {} is not",
        Size(size)
    ))
    .remedy(format!("ask for {next}K")))
}

fn packed(name: &Name) -> [u8; CHANNEL_NAME_SIZE] {
    std::array::from_fn(|at| name.as_str().as_bytes().get(at).copied().unwrap_or(0))
}

fn describe(info: &ChannelInfo) -> Channel {
    let peers = (0..).zip(info.peers.map(Peer::from_bits)).skip(1);
    let members = peers.filter(|(_, it)| it.is_member);
    Channel {
        name: sys::text(&info.name),
        size: info.memory.size,
        base: info.memory.base,
        members: members
            .map(|(guest, it)| Member {
                guest,
                read_only: it.is_read_only,
            })
            .collect(),
    }
}

impl Board {
    /// Every channel.
    pub fn channels(&self) -> Result<Vec<Channel>> {
        if !self.has(FEATURE_CHANNELS) {
            return Ok(Vec::new());
        }
        let all = self.query::<Channels>()?.channels;
        Ok(all
            .iter()
            .filter(|it| it.name[0] != 0)
            .map(describe)
            .collect())
    }

    /// Makes a channel of zeroed memory from the pool, at `base` if that is given.
    pub fn create_channel(&self, name: &Name, size: u64, base: Option<u64>) -> Result<()> {
        let memory = ioctl::Range {
            base: base.unwrap_or(0),
            size,
        };
        let request = CreateChannel {
            memory,
            name: packed(name),
            ..Default::default()
        };
        let explain = |error: Error| {
            let message = match (error.refusal().reason, base) {
                (REFUSED_NO_MEMORY, _) => {
                    format!("it asks for {}, but {}", Size(size), error.message())
                }
                (REFUSED_RANGE, Some(base)) => format!(
                    "{} at {base:#x} is in use, outside the pool, or not at a multiple of 2 MiB",
                    Size(size)
                ),
                _ => return error,
            };
            error.reworded(message)
        };
        check_size(size)
            .and_then(|()| self.require(FEATURE_CHANNELS))
            .and_then(|()| self.ask(request).map(drop).map_err(explain))
            .context(|| format!("cannot create channel {name}"))
    }

    /// Zeroes a channel that no guest is a member of and no program has open, and frees it.
    pub fn destroy_channel(&self, name: &Name) -> Result<()> {
        // Else a guest that is being made could lose a channel that it has just found.
        let _names = Lock::exclusive(self.file())?;
        let request = DestroyChannel {
            name: packed(name),
            ..Default::default()
        };
        self.require(FEATURE_CHANNELS)
            .and_then(|()| self.ask(request).map(drop))
            .context(|| format!("cannot destroy channel {name}"))
    }

    /// Has a guest that is not committed yet join a channel. If that makes it, it is added to `made`.
    pub(crate) fn join(
        &self,
        guest: u32,
        wish: &Membership,
        made: &mut Vec<Name>,
    ) -> Result<Joined> {
        self.require(FEATURE_CHANNELS)?;
        if let (None, Some(size)) = (wish.find(&self.channels()?)?, wish.size) {
            self.create_channel(&wish.name, size, None)?;
            made.push(wish.name.clone());
        }
        let request = JoinChannel {
            guest,
            read_only: wish.read_only.into(),
            name: packed(&wish.name),
            ..Default::default()
        };
        let count = |error: Error| match (error.refusal().reason, self.info()) {
            (REFUSED_CHANNEL_ENTRIES, Ok(info)) => {
                let message = format!(
                    "{}, and the harts have {}",
                    error.message(),
                    info.pmp_entries
                );
                error.reworded(message)
            }
            _ => error,
        };
        let joined = self
            .ask(request)
            .map_err(count)
            .context(|| format!("cannot join channel {}", wish.name))?;
        let ioctl::Range { base, size } = joined.memory;
        Ok(Joined {
            name: wish.name.clone(),
            memory: base..base + size,
            read_only: wish.read_only,
        })
    }
}
