//! What today's clients never send, byte by byte as the specification has it.

use std::ops::Range;

use khv_client::backup::Map;
use khv_client::{Error, Result};

use super::{Disk, serve};

/// Its bytes are sevens, up to 2 MiB. The rest cannot be read.
struct Sevens;

impl Disk for Sevens {
    fn name(&self) -> &str {
        "sevens"
    }

    fn size(&self) -> u64 {
        64 << 20
    }

    fn bitmaps(&self) -> &[String] {
        &[]
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        buffer.fill(7);
        (offset < 2 << 20)
            .then_some(())
            .ok_or(Error::invalid("lost"))
    }

    fn map(&self, _: Option<usize>, _: Range<u64>, _: usize) -> Result<Map> {
        Err(Error::invalid("lost"))
    }
}

fn option(number: u32, data: &[u8]) -> Vec<u8> {
    let header = [number, data.len() as u32].map(u32::to_be_bytes).concat();
    [&b"IHAVEOPT"[..], &header, data].concat()
}

fn request(command: u32, offset: u64, len: u32) -> Vec<u8> {
    let start = [0x2560_9513, command].map(u32::to_be_bytes).concat();
    [
        &start[..],
        b"a cookie",
        &offset.to_be_bytes(),
        &len.to_be_bytes(),
    ]
    .concat()
}

fn simple_reply(error: u8) -> Vec<u8> {
    [&[0x67, 0x44, 0x66, 0x98, 0, 0, 0, error][..], b"a cookie"].concat()
}

/// What the server sends after its greeting, and whether the client left in good order.
fn talk(messages: &[Vec<u8>]) -> (Vec<u8>, bool) {
    let (input, mut output) = ([vec![0, 0, 0, 1], messages.concat()].concat(), Vec::new());
    let result = serve(&input[..], &mut output, &[Sevens]);
    let rest = output.strip_prefix(b"NBDMAGICIHAVEOPT\0\x03");
    (rest.unwrap().into(), result.is_ok())
}

#[test]
fn an_old_client_reads_and_is_refused_what_it_may_not_have() {
    let (output, left) = talk(&[
        option(1, b""),
        [request(1, 0, 3), b"new".into()].concat(),
        request(0, u64::MAX, 2),
        request(0, 0, 0),
        request(0, 0, (32 << 20) + 1),
        request(7, 0, 512),
        request(0, 2 << 20, 1),
        request(0, 1, 3),
        request(2, 0, 0),
    ]);
    let export = [&(64u64 << 20).to_be_bytes()[..], &[1, 3], &[0; 124]].concat();
    let replies = [1, 22, 22, 22, 22, 5, 0].map(simple_reply).concat();
    assert_eq!(
        (output, left),
        ([export, replies, vec![7; 3]].concat(), true)
    );
}

#[test]
fn a_simple_reply_that_fails_half_way_ends_the_connection() {
    let (output, left) = talk(&[option(1, b""), request(0, 0, 3 << 20), request(2, 0, 0)]);
    assert_eq!((output.len(), left), (134 + 16 + (2 << 20), false));
}

#[test]
fn a_bad_option_is_refused_and_the_next_is_heard() {
    let cases = [
        (option(99, b"x"), 1),
        (option(3, b"x"), 3),
        (option(7, &[0xff; 6]), 3),
        (option(9, &[0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff]), 3),
        (option(10, &[0; 8]), 3),
        (option(7, b"\0\0\0\x01x\0\0"), 6),
        (option(7, &[0; 70_000]), 9),
    ];
    for (option, error) in cases {
        let (output, left) = talk(&[option, self::option(2, b"")]);
        assert_eq!((&output[12..16], left), (&[0x80, 0, 0, error][..], true));
    }
}
