//! A guest's file, put together from its real keys and from any text. Nothing that it names is opened.

#![no_main]

use std::collections::BTreeSet;
use std::path::Path;

use arbitrary::Arbitrary;
use khv::config::{Config, RunOptions};
use khv_fuzz::Number;
use khv_options::KINDS;

#[rustfmt::skip]
const WORDS: [&str; 28] = [
    "", "K", "M", "G", "T", "iB", "b", "bit", "/s", "ms", "us", "s", "m", "h", ".", "-", ",", "=", " ",
    "on", "off", "always", "raw", "restart", "0x", "e", "02:00:00:00:00:01", "~/",
];

#[derive(Arbitrary, Debug)]
enum Line {
    /// A key of the table that is open.
    Key(u8, Value),
    /// A device, and whether it has double brackets.
    Table(u8, bool),
    /// A device given as a key.
    Device(u8, Value),
    Text(Vec<u8>),
}

#[derive(Arbitrary, Debug)]
enum Value {
    Flag(bool),
    Number(Number),
    Float(f64),
    Text(Vec<Piece>),
    Array(Vec<Vec<Piece>>),
    Bare(String),
}

#[derive(Arbitrary, Debug)]
enum Piece {
    Number(Number),
    Word(u8),
    Char(char),
}

fn quoted(pieces: &[Piece]) -> String {
    let text = pieces.iter().map(|piece| match *piece {
        Piece::Number(number) => number.get().to_string(),
        Piece::Word(word) => WORDS[usize::from(word) % WORDS.len()].into(),
        Piece::Char(c) => format!("\\U{:08x}", u32::from(c)),
    });
    format!("\"{}\"", text.collect::<String>())
}

fn assignment(key: &str, value: Value) -> Vec<u8> {
    let value = match value {
        Value::Flag(flag) => flag.to_string(),
        Value::Number(number) => number.get().to_string(),
        Value::Float(number) => format!("{number:?}").to_lowercase(),
        Value::Text(pieces) => quoted(&pieces),
        Value::Array(members) => {
            let members: Vec<_> = members.iter().map(|pieces| quoted(pieces)).collect();
            format!("[{}]", members.join(", "))
        }
        Value::Bare(text) => text,
    };
    format!("{key} = {value}").into()
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Line>)| {
    let mut text = b"kernel = \"Image\"\n".repeat(input.0.into());
    let mut keys = RunOptions::keys().all();
    let kind = |number: u8| &KINDS[usize::from(number) % KINDS.len()];
    for line in input.1 {
        text.extend(match line {
            Line::Key(key, value) => assignment(&keys[usize::from(key) % keys.len()].name, value),
            Line::Device(number, value) => assignment(kind(number).table, value),
            Line::Table(number, many) => {
                keys = kind(number).keys().all();
                let [open, close] = ["[", "]"].map(|it| it.repeat(1 + usize::from(many)));
                format!("{open}{}{close}", kind(number).table).into()
            }
            Line::Text(bytes) => bytes,
        });
        text.push(b'\n');
    }

    match Config::parse(&text, Path::new("/guests/guest.toml")) {
        Ok(config) => {
            let mut slots = BTreeSet::new();
            for device in &config.devices {
                assert!(device.slot < 16 && slots.insert(device.slot));
                // No value can pass for a flag, or be cut short on its way to the daemon.
                let command = device.command(1);
                let mut flags = command.iter().skip_while(|word| *word != "1").skip(1);
                assert!(flags.all(|flag| flag.starts_with("--") && !flag.contains('\0')));
            }
            config.guest();
            serde_json::to_string(&config).unwrap();
        }
        Err(mistakes) => {
            assert!(!mistakes.is_empty());
            for mistake in mistakes {
                assert!(mistake.to_string().contains("guest.toml"), "{mistake}");
            }
        }
    }
});
