//! Whatever an NBD client sends to `khv backup --nbd`, and whether the replies tell the truth.

#![no_main]

use std::ops::Range;

use arbitrary::Arbitrary;
use khv_backup::nbd::{Disk, serve};
use khv_client::Result;
use khv_client::backup::Map;

const SIZE: u64 = 5000;
const NAMES: [&str; 8] = [
    "",
    "a",
    "b",
    "base:",
    "base:allocation",
    "qemu:",
    "qemu:dirty-bitmap:",
    "qemu:dirty-bitmap:old",
];

struct Model(&'static str, Vec<String>);

fn byte(offset: u64) -> u8 {
    (offset % 251) as u8
}

/// Whether a byte has data, or is dirty.
fn is_marked(is_bitmap: bool, offset: u64) -> bool {
    (offset / 512).is_multiple_of(2 + u64::from(is_bitmap))
}

impl Disk for Model {
    fn name(&self) -> &str {
        self.0
    }

    fn size(&self) -> u64 {
        SIZE
    }

    fn bitmaps(&self) -> &[String] {
        &self.1
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        assert!(!buffer.is_empty() && offset + buffer.len() as u64 <= SIZE);
        (buffer.iter_mut().zip(offset..)).for_each(|(it, at)| *it = byte(at));
        Ok(())
    }

    fn map(&self, bitmap: Option<usize>, range: Range<u64>, _: usize) -> Result<Map> {
        assert!(!range.is_empty() && range.end <= SIZE && bitmap < Some(self.1.len()));
        let sectors = range.start / 512..range.end.div_ceil(512).min(range.start / 512 + 5);
        let starts = sectors.clone().map(|it| it * 512);
        let marked = starts.filter(|&at| is_marked(bitmap.is_some(), at));
        Ok(Map {
            ranges: marked.map(|at| at..at + 512).collect(),
            end: sectors.end * 512,
        })
    }
}

/// Mostly sound messages, as random bytes would seldom get past the first magic.
#[derive(Arbitrary, Debug)]
enum Piece {
    Option(u8, Vec<u8>),
    Go(u8),
    /// A whole handshake that sets every context.
    Agree(bool),
    Contexts(bool, u8, Vec<u8>),
    Request(u8, u8, u16, u16),
    Wild(u32, u64, u32),
    Bytes(Vec<u8>),
}

fn name(index: u8) -> Vec<u8> {
    let name = NAMES[usize::from(index) % NAMES.len()].as_bytes();
    [&(name.len() as u32).to_be_bytes(), name].concat()
}

fn option(number: u32, data: &[u8]) -> Vec<u8> {
    let header = [number, data.len() as u32].map(u32::to_be_bytes).concat();
    [&b"IHAVEOPT"[..], &header, data].concat()
}

/// The cookie is the request's place on the wire, so that a reply leads back to it.
fn request(place: usize, flags_and_command: u32, offset: u64, len: u32) -> Vec<u8> {
    let start = [0x2560_9513, flags_and_command].map(u32::to_be_bytes);
    let middle = [place as u64, offset].map(u64::to_be_bytes);
    [start.concat(), middle.concat(), len.to_be_bytes().into()].concat()
}

impl Piece {
    fn encode(self, place: usize) -> Vec<u8> {
        match self {
            Self::Option(number, data) => option((number % 12).into(), &data),
            Self::Agree(is_second) => {
                let export = 1 + u8::from(is_second);
                let contexts = Self::Contexts(true, export, vec![4, 7]).encode(place);
                [option(8, &[]), contexts, Self::Go(export).encode(place)].concat()
            }
            Self::Go(export) => option(7, &[name(export), vec![0; 2]].concat()),
            Self::Contexts(sets, export, queries) => {
                let count = (queries.len() as u32).to_be_bytes().into();
                let queries = queries.into_iter().flat_map(name).collect();
                option(
                    9 + u32::from(sets),
                    &[name(export), count, queries].concat(),
                )
            }
            Self::Request(flags, command, offset, len) => {
                let kind = u32::from(flags & 8) << 16 | u32::from(command % 8);
                request(place, kind, (offset % 5100).into(), (len % 5100).into())
            }
            Self::Wild(kind, offset, len) => request(place, kind, offset, len),
            Self::Bytes(bytes) => bytes,
        }
    }
}

fn number(bytes: &mut &[u8], len: usize) -> u64 {
    let digits = bytes.split_off(..len).unwrap().iter();
    digits.fold(0, |number, &digit| number << 8 | u64::from(digit))
}

/// Checks a structured reply's payload against the request that `asked` starts with.
fn check_chunk(kind: u64, mut payload: &[u8], mut asked: &[u8]) {
    let [_, flags, _, _, offset, len] = [4, 2, 2, 8, 8, 4].map(|len| number(&mut asked, len));
    if kind == 1 {
        assert_eq!(number(&mut payload, 8), offset);
        assert!(payload.iter().copied().eq((offset..offset + len).map(byte)));
    } else if kind == 5 {
        let (is_bitmap, mut at) = (number(&mut payload, 4) != 1, offset);
        assert!(!payload.is_empty() && (flags == 0 || payload.len() == 8));
        while !payload.is_empty() {
            let (end, state) = (at + number(&mut payload, 4), number(&mut payload, 4));
            let states = if is_bitmap { [0, 1] } else { [3, 0] };
            assert!(at < end && end <= offset + len);
            assert!((at..end).all(|at| state == states[usize::from(is_marked(is_bitmap, at))]));
            at = end;
        }
    } else {
        assert_eq!(kind, 0x8001);
        assert_ne!(number(&mut payload, 4), 0);
        assert_eq!(number(&mut payload, 2), payload.len() as u64);
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, bool, Vec<Piece>)| {
    let (flags, has_two, pieces) = input;
    // A request that is made of other pieces' bytes has a cookie that leads nowhere.
    let is_framed = pieces.iter().all(|piece| match *piece {
        Piece::Request(_, command, ..) => command % 8 != 1,
        Piece::Wild(kind, ..) => kind as u16 != 1,
        _ => !matches!(piece, Piece::Bytes(_)),
    });
    let mut wire = vec![0, 0, 0, flags % 5];
    for piece in pieces {
        wire.extend(piece.encode(wire.len()));
    }
    let disks = [Model("a", vec!["old".into()]), Model("b", Vec::new())];
    let mut output = Vec::new();
    let _ = serve(&wire[..], &mut output, &disks[..=usize::from(has_two)]);

    let (mut rest, mut is_chosen) = (&output[18..], false);
    while let Some(mut reply) = rest.strip_prefix(&0x3_e889_0455_65a9u64.to_be_bytes()) {
        let [option, kind, len] = [4; 3].map(|len| number(&mut reply, len));
        (rest, is_chosen) = (&reply[len as usize..], (option, kind) == (7, 1));
    }
    if !is_chosen && !rest.is_empty() {
        assert_eq!((number(&mut rest, 8), number(&mut rest, 2)), (SIZE, 0x103));
        rest = &rest[if (flags % 5) & 2 == 0 { 124 } else { 0 }..];
    }
    while is_framed && !rest.is_empty() {
        let [magic, status, cookie] = [4, 4, 8].map(|len| number(&mut rest, len));
        let asked = &wire[cookie as usize..];
        if magic == 0x668e_33ef {
            let len = number(&mut rest, 4) as usize;
            check_chunk(status & 0xffff, rest.split_off(..len).unwrap(), asked);
        } else if status == 0 {
            let data = rest.split_off(..number(&mut &asked[24..], 4) as usize);
            check_chunk(1, &[&asked[16..24], data.unwrap()].concat(), asked);
        }
        assert!([0x668e_33ef, 0x6744_6698].contains(&magic));
    }
});
