//! Answering a client's requests, one at a time.

use std::io::{self, Read, Write};
use std::ops::Range;

use khv_client::backup::{MOST_RANGES, Map, WINDOW};

use super::contexts::Context;
use super::disk::Disk;
use super::handshake::Terms;
use super::wire::{self, LONGEST_PAYLOAD, number, violation};

const REQUEST_MAGIC: u64 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_REPLY_MAGIC: u32 = 0x668e_33ef;

const CMD_READ: u64 = 0;
const CMD_WRITE: u64 = 1;
const CMD_DISC: u64 = 2;
const CMD_TRIM: u64 = 4;
const CMD_WRITE_ZEROES: u64 = 6;
const CMD_BLOCK_STATUS: u64 = 7;
const CMD_FLAG_REQ_ONE: u64 = 1 << 3;

const REPLY_TYPE_OFFSET_DATA: u16 = 1;
const REPLY_TYPE_BLOCK_STATUS: u16 = 5;
const REPLY_TYPE_ERROR: u16 = 1 << 15 | 1;

/// In `base:allocation`.
const STATE_HOLE_AND_ZERO: u32 = 3;
/// In a dirty bitmap.
const STATE_DIRTY: u32 = 1;

const EPERM: u32 = 1;
const EIO: u32 = 5;
const EINVAL: u32 = 22;

/// The way back to the client, for one request.
struct Reply<'a, W> {
    output: &'a mut W,
    cookie: u64,
    structured: bool,
}

pub fn run(
    input: &mut impl Read,
    output: &mut impl Write,
    terms: &Terms<impl Disk>,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    loop {
        if number(input, 4)? != REQUEST_MAGIC {
            return Err(violation("a request has the wrong magic"));
        }
        let (flags, command) = (number(input, 2)?, number(input, 2)?);
        let (cookie, offset, len) = (number(input, 8)?, number(input, 8)?, number(input, 4)?);
        if command == CMD_WRITE {
            wire::skip(input, len)?;
        }
        let mut reply = Reply {
            output,
            cookie,
            structured: terms.structured,
        };
        let (range, size) = (offset..offset.saturating_add(len), terms.disk.size());
        match (command, flags) {
            (CMD_DISC, _) => return Ok(()),
            (CMD_WRITE | CMD_TRIM | CMD_WRITE_ZEROES, _) => {
                reply.error(EPERM, "a backup is read-only")
            }
            (CMD_READ | CMD_BLOCK_STATUS, _) if range.is_empty() || range.end > size => {
                let text = format!("{len} bytes at {offset} are no part of a disk of {size} bytes");
                reply.error(EINVAL, &text)
            }
            (CMD_READ, _) if len > LONGEST_PAYLOAD.into() => reply.error(
                EINVAL,
                &format!("a read can have {LONGEST_PAYLOAD} bytes at most"),
            ),
            (CMD_READ, 0) => reply.data(terms.disk, range, &mut buffer),
            (CMD_BLOCK_STATUS, _) if terms.contexts.is_empty() => {
                reply.error(EINVAL, "no context has been set for this export")
            }
            (CMD_BLOCK_STATUS, 0 | CMD_FLAG_REQ_ONE) => reply.status(terms, range, flags != 0),
            _ => reply.error(EINVAL, "the command or one of its flags is not supported"),
        }?;
    }
}

impl<W: Write> Reply<'_, W> {
    fn simple(&mut self, error: u32) -> io::Result<()> {
        let start = [SIMPLE_REPLY_MAGIC, error].map(u32::to_be_bytes).concat();
        self.output
            .write_all(&[&start[..], &self.cookie.to_be_bytes()].concat())
    }

    /// The chunk's payload is `head` and then `body`.
    fn chunk(&mut self, kind: u16, is_last: bool, head: &[u8], body: &[u8]) -> io::Result<()> {
        let header: [&[u8]; _] = [
            &STRUCTURED_REPLY_MAGIC.to_be_bytes(),
            &u16::from(is_last).to_be_bytes(),
            &kind.to_be_bytes(),
            &self.cookie.to_be_bytes(),
            &((head.len() + body.len()) as u32).to_be_bytes(),
            head,
        ];
        self.output.write_all(&header.concat())?;
        self.output.write_all(body)
    }

    fn error(&mut self, code: u32, text: &str) -> io::Result<()> {
        if !self.structured {
            return self.simple(code);
        }
        let text = wire::message(text);
        let head = [&code.to_be_bytes()[..], &(text.len() as u16).to_be_bytes()].concat();
        self.chunk(REPLY_TYPE_ERROR, true, &head, text)
    }

    /// A long read goes in pieces, so that a client costs little memory.
    fn data(
        &mut self,
        disk: &impl Disk,
        range: Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<()> {
        for start in range.clone().step_by(WINDOW) {
            let end = range.end.min(start + WINDOW as u64);
            buffer.resize((end - start) as usize, 0);
            match disk.read(buffer, start) {
                // A simple reply that has begun has no way to fail.
                Err(error) if !self.structured && start > range.start => return Err(error.into()),
                Err(error) => return self.error(EIO, &error.message()),
                Ok(()) if self.structured => {
                    let is_last = end == range.end;
                    self.chunk(
                        REPLY_TYPE_OFFSET_DATA,
                        is_last,
                        &start.to_be_bytes(),
                        buffer,
                    )?;
                }
                Ok(()) => {
                    if start == range.start {
                        self.simple(0)?;
                    }
                    self.output.write_all(buffer)?;
                }
            }
        }
        Ok(())
    }

    fn status(&mut self, terms: &Terms<impl Disk>, range: Range<u64>, one: bool) -> io::Result<()> {
        for context in &terms.contexts {
            let (bitmap, states) = match *context {
                Context::Allocation => (None, [STATE_HOLE_AND_ZERO, 0]),
                Context::Bitmap(index) => (Some(index), [0, STATE_DIRTY]),
            };
            let map = match terms
                .disk
                .map(bitmap, range.clone(), if one { 1 } else { MOST_RANGES })
            {
                Ok(map) => map,
                Err(error) => return self.error(EIO, &error.message()),
            };
            let extents =
                extents(&map, range.clone(), states).take(if one { 1 } else { usize::MAX });
            let body = Vec::from_iter(extents.flatten().flat_map(u32::to_be_bytes));
            let is_last = terms.contexts.last() == Some(context);
            self.chunk(
                REPLY_TYPE_BLOCK_STATUS,
                is_last,
                &context.id().to_be_bytes(),
                &body,
            )?;
        }
        Ok(())
    }
}

/// The lengths and states of what a map has of `range`: `outside` its ranges, and `inside` them.
fn extents(
    map: &Map,
    range: Range<u64>,
    [outside, inside]: [u32; 2],
) -> impl Iterator<Item = [u32; 2]> {
    let ends = map
        .ranges
        .iter()
        .flat_map(move |it| [(it.start, outside), (it.end, inside)]);
    let mut at = range.start;
    ends.chain([(map.end, outside)])
        .filter_map(move |(end, state)| {
            let end = end.clamp(at, range.end);
            let len = end - std::mem::replace(&mut at, end);
            (len > 0).then_some([len as u32, state])
        })
}
