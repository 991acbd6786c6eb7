//! Agreeing with a client on an export, and on how to talk about it.

use std::io::{self, Read, Write};

use super::contexts::{Context, Queries};
use super::disk::Disk;
use super::wire::{self, LONGEST_PAYLOAD, number, violation};

const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;

const FIXED_NEWSTYLE: u16 = 1 << 0;
const NO_ZEROES: u16 = 1 << 1;
/// HAS_FLAGS, READ_ONLY and CAN_MULTI_CONN.
const TRANSMISSION_FLAGS: u16 = 1 << 0 | 1 << 1 | 1 << 8;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
const REP_ERR_INVALID: u32 = 1 << 31 | 3;
const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;
const REP_ERR_TOO_BIG: u32 = 1 << 31 | 9;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

/// A name has 4096 bytes at most, and a client asks for a few contexts.
const LONGEST_OPTION: u64 = 64 << 10;
const PREFERRED_BLOCK: u32 = 4096;

/// What was agreed.
pub struct Terms<'a, D> {
    pub disk: &'a D,
    pub structured: bool,
    pub contexts: Vec<Context>,
}

/// A reply's type, and its data.
type Reply = (u32, Vec<u8>);

struct Haggling<'a, D> {
    disks: &'a [D],
    structured: bool,
    /// They hold only for the export for which they were set.
    contexts: Option<(&'a D, Vec<Context>)>,
    chosen: Option<&'a D>,
}

/// Gives `None` if the client wants no export.
pub fn negotiate<'a, D: Disk>(
    input: &mut impl Read,
    output: &mut impl Write,
    disks: &'a [D],
) -> io::Result<Option<Terms<'a, D>>> {
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    output.write_all(&[&b"NBDMAGIC"[..], OPTION_MAGIC, &offered.to_be_bytes()].concat())?;
    let flags = number(input, 4)?;
    if flags & !u64::from(offered) != 0 {
        return Err(violation("the client has unknown flags"));
    }
    let mut haggling = Haggling {
        disks,
        structured: false,
        contexts: None,
        chosen: None,
    };
    loop {
        if number(input, 8)?.to_be_bytes() != *OPTION_MAGIC {
            return Err(violation("an option has the wrong magic"));
        }
        let (option, len) = (number(input, 4)? as u32, number(input, 4)?);
        let mut data = (len <= LONGEST_OPTION).then(|| vec![0; len as usize]);
        match &mut data {
            Some(data) => input.read_exact(data)?,
            None => wire::skip(input, len)?,
        }
        if option == OPT_EXPORT_NAME {
            // This option has no way to be refused.
            let disk = data.and_then(|name| haggling.find(&name).ok());
            let disk = disk.ok_or_else(|| violation("there is no such export"))?;
            let padding = if flags & u64::from(NO_ZEROES) == 0 {
                124
            } else {
                0
            };
            output.write_all(&[size_and_flags(disk), vec![0; padding]].concat())?;
            haggling.chosen = Some(disk);
        } else {
            let replies = match haggling.answer(option, data.as_deref()) {
                Ok(replies) => [replies, vec![(REP_ACK, Vec::new())]].concat(),
                Err(refusal) => vec![refusal],
            };
            for (kind, data) in replies {
                let header = [option, kind, data.len() as u32]
                    .map(u32::to_be_bytes)
                    .concat();
                output.write_all(&[&REPLY_MAGIC.to_be_bytes()[..], &header, &data].concat())?;
            }
        }
        if option == OPT_ABORT {
            return Ok(None);
        } else if let Some(disk) = haggling.chosen {
            let contexts = haggling.contexts.filter(|(of, _)| of.name() == disk.name());
            return Ok(Some(Terms {
                disk,
                structured: haggling.structured,
                contexts: contexts.map(|(_, contexts)| contexts).unwrap_or_default(),
            }));
        }
    }
}

fn size_and_flags(disk: &impl Disk) -> Vec<u8> {
    [
        &disk.size().to_be_bytes()[..],
        &TRANSMISSION_FLAGS.to_be_bytes(),
    ]
    .concat()
}

fn refusal(kind: u32, text: &str) -> Reply {
    (kind, wire::message(text).into())
}

fn malformed() -> Reply {
    refusal(REP_ERR_INVALID, "the option's data is malformed")
}

impl<'a, D: Disk> Haggling<'a, D> {
    /// The replies before the acknowledgement. `data` is `None` if it was too long to keep.
    fn answer(&mut self, option: u32, data: Option<&[u8]>) -> Result<Vec<Reply>, Reply> {
        if option == OPT_SET_META_CONTEXT {
            self.contexts = None;
        }
        match (option, data) {
            (OPT_ABORT, _) => Ok(Vec::new()),
            (_, None) => {
                let text = format!("an option can have {LONGEST_OPTION} bytes at most");
                Err(refusal(REP_ERR_TOO_BIG, &text))
            }
            (OPT_LIST | OPT_STRUCTURED_REPLY, Some([_, ..])) => Err(malformed()),
            (OPT_LIST, _) => {
                let entry =
                    |name: &str| [&(name.len() as u32).to_be_bytes(), name.as_bytes()].concat();
                Ok(self
                    .disks
                    .iter()
                    .map(|it| (REP_SERVER, entry(it.name())))
                    .collect())
            }
            (OPT_STRUCTURED_REPLY, _) => {
                self.structured = true;
                Ok(Vec::new())
            }
            (OPT_INFO | OPT_GO, Some(data)) => self.describe(data, option == OPT_GO),
            (OPT_LIST_META_CONTEXT, Some(data)) => self.contexts(data, true),
            (OPT_SET_META_CONTEXT, Some(data)) => self.contexts(data, false),
            _ => Err(refusal(REP_ERR_UNSUP, "the option is not supported")),
        }
    }

    /// Of several disks none is the default, or a tool would back up one and report success.
    fn find(&self, name: &[u8]) -> Result<&'a D, Reply> {
        let is_default = name.is_empty() && self.disks.len() == 1;
        let found = self
            .disks
            .iter()
            .find(|it| is_default || it.name().as_bytes() == name);
        found.ok_or_else(|| {
            let names = Vec::from_iter(self.disks.iter().map(D::name)).join(", ");
            refusal(
                REP_ERR_UNKNOWN,
                &format!("ask for one of these exports: {names}"),
            )
        })
    }

    fn describe(&mut self, mut data: &[u8], chooses: bool) -> Result<Vec<Reply>, Reply> {
        let name = wire::string(&mut data).ok_or_else(malformed)?;
        if number(&mut data, 2).ok().map(|count| 2 * count) != Some(data.len() as u64) {
            return Err(malformed());
        }
        let disk = self.find(name)?;
        self.chosen = chooses.then_some(disk);
        // A client passes over what it has not asked for.
        let sizes = [1, PREFERRED_BLOCK, LONGEST_PAYLOAD]
            .map(u32::to_be_bytes)
            .concat();
        let facts = [
            (INFO_EXPORT, size_and_flags(disk)),
            (INFO_NAME, disk.name().into()),
            (INFO_BLOCK_SIZE, sizes),
        ];
        let reply =
            |(kind, data): (u16, Vec<u8>)| (REP_INFO, [&kind.to_be_bytes()[..], &data].concat());
        Ok(facts.map(reply).into())
    }

    fn contexts(&mut self, data: &[u8], is_list: bool) -> Result<Vec<Reply>, Reply> {
        if !is_list && !self.structured {
            return Err(refusal(REP_ERR_INVALID, "ask for structured replies first"));
        }
        let queries = Queries::parse(data).ok_or_else(malformed)?;
        let disk = self.find(queries.export)?;
        let contexts = queries.matching(disk, is_list);
        let reply = |context: &Context| {
            let id = if is_list { 0 } else { context.id() };
            (
                REP_META_CONTEXT,
                [&id.to_be_bytes(), context.name(disk).as_bytes()].concat(),
            )
        };
        let replies = contexts.iter().map(reply).collect();
        if !is_list {
            self.contexts = Some((disk, contexts));
        }
        Ok(replies)
    }
}
