//! From a guest's bytes to a checked request (virtio 1.2, 5.2.6).
//!
//! The readable bytes are a header and any data to write. The writable ones are any data to read
//! and a status byte. Where descriptors divide them does not matter.

use khv_transport::Reader;
use virtio_bindings::virtio_blk::*;

use crate::SECTOR_SIZE;
use crate::command::{Action, Command};

pub(crate) const HEADER_LEN: usize = 16;
/// The most that one discard or write-zeroes request may cover: 1 GiB.
pub(crate) const MAX_RANGE_SECTORS: u32 = 1 << 21;
const RANGE_LEN: usize = 16;

pub(crate) enum Request {
    Io(Command),
    Serial,
    /// Valid, and of no length.
    Nothing,
}

/// Why a request never reaches the storage.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("its header is cut short")]
    ShortHeader,
    #[error("it has {0} bytes of data, which its type does not allow")]
    Length(usize),
    #[error("its {len} bytes at sector {sector} do not fit in a disk of {size} bytes")]
    OutOfRange { sector: u64, len: u64, size: u64 },
    #[error("it covers {0} sectors, more than the {MAX_RANGE_SECTORS} that were offered")]
    TooLarge(u32),
    #[error("the disk is read-only")]
    ReadOnly,
    #[error("its type, {0:#x}, is not supported")]
    Type(u32),
    #[error("its flags, {0:#x}, are not supported")]
    Flags(u32),
    #[error("it has more than the one range that was offered")]
    Ranges,
}

impl Refusal {
    pub fn status(&self) -> u32 {
        match self {
            Self::Type(_) | Self::Flags(_) | Self::Ranges => VIRTIO_BLK_S_UNSUPP,
            _ => VIRTIO_BLK_S_IOERR,
        }
    }
}

/// What requests are checked against.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub size: u64,
    pub read_only: bool,
    pub discard: bool,
    pub write_through: bool,
}

impl Rules {
    /// `room` is the count of writable bytes before the status.
    #[inline]
    pub fn parse(&self, mut reader: Reader, room: usize) -> Result<Request, Refusal> {
        let header = u128::from_le_bytes(reader.read_array().ok_or(Refusal::ShortHeader)?);
        let (kind, sector) = (header as u32, (header >> 64) as u64);
        // Data on the wrong side would otherwise be ignored, and the request reported as done.
        let transfer =
            |action, len: usize, wrong_side: usize| match (len as u64 % SECTOR_SIZE, wrong_side) {
                (0, 0) => self.command(action, sector, len as u64),
                _ => Err(Refusal::Length(len + wrong_side)),
            };
        match kind {
            VIRTIO_BLK_T_IN => transfer(Action::Read, room, reader.len()),
            VIRTIO_BLK_T_OUT => transfer(Action::Write, reader.len(), room),
            VIRTIO_BLK_T_FLUSH if self.read_only => Ok(Request::Nothing),
            VIRTIO_BLK_T_FLUSH => Ok(Request::Io(Command::FLUSH)),
            VIRTIO_BLK_T_GET_ID => Ok(Request::Serial),
            VIRTIO_BLK_T_DISCARD if !self.discard => Err(Refusal::Type(kind)),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => self.range(kind, reader),
            _ => Err(Refusal::Type(kind)),
        }
    }

    fn range(&self, kind: u32, mut reader: Reader) -> Result<Request, Refusal> {
        let len = reader.len();
        if len > RANGE_LEN && len.is_multiple_of(RANGE_LEN) {
            return Err(Refusal::Ranges);
        }
        let range = reader
            .read_array::<RANGE_LEN>()
            .filter(|_| len == RANGE_LEN);
        let range = u128::from_le_bytes(range.ok_or(Refusal::Length(len))?);
        let (sector, sectors, flags) = (range as u64, (range >> 64) as u32, (range >> 96) as u32);
        let action = match (kind, flags) {
            (VIRTIO_BLK_T_DISCARD, 0) => Action::Discard,
            (VIRTIO_BLK_T_WRITE_ZEROES, 0 | VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => Action::Zero {
                may_free: flags != 0 && self.discard,
            },
            _ => return Err(Refusal::Flags(flags)),
        };
        if sectors > MAX_RANGE_SECTORS {
            return Err(Refusal::TooLarge(sectors));
        }
        self.command(action, sector, u64::from(sectors) * SECTOR_SIZE)
    }

    #[inline]
    fn command(&self, action: Action, sector: u64, len: u64) -> Result<Request, Refusal> {
        let changes = action != Action::Read;
        if changes && self.read_only {
            return Err(Refusal::ReadOnly);
        }
        let (offset, size) = (sector.saturating_mul(SECTOR_SIZE), self.size);
        if offset.saturating_add(len) > size {
            return Err(Refusal::OutOfRange { sector, len, size });
        }
        Ok(match len {
            0 => Request::Nothing,
            _ => Request::Io(Command {
                action,
                offset,
                len,
                durable: changes && self.write_through,
            }),
        })
    }
}
