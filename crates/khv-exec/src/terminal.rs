//! A guest's output on a terminal.

use std::io::{self, Write};

use khv_units::escape;

/// Writes control characters as escapes, so that a guest cannot drive the terminal. A character may
/// arrive in pieces.
#[derive(Debug)]
pub struct Escaped<W: Write> {
    terminal: W,
    /// The start of a character, of 3 bytes at most.
    unfinished: Vec<u8>,
}

impl<W: Write> Escaped<W> {
    /// A writer in front of `terminal`.
    pub fn new(terminal: W) -> Self {
        Self {
            terminal,
            unfinished: Vec::new(),
        }
    }

    fn show(&mut self, bytes: &[u8]) -> io::Result<()> {
        let text = escape(&String::from_utf8_lossy(bytes), &['\n', '\t']);
        self.terminal.write_all(text.as_bytes())
    }
}

impl<W: Write> Write for Escaped<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut all = [&self.unfinished, bytes].concat();
        let last = all.utf8_chunks().last().map_or(&[][..], |it| it.invalid());
        let is_cut = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let end = all.len() - if is_cut { last.len() } else { 0 };
        self.unfinished = all.split_off(end);
        self.show(&all).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.terminal.flush()
    }
}

impl<W: Write> Drop for Escaped<W> {
    fn drop(&mut self) {
        let rest = std::mem::take(&mut self.unfinished);
        let _ = self.show(&rest).and_then(|()| self.flush());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_shown_alike_however_it_is_cut() {
        let output = ["é€\t\x1b[2J\u{9b}\r\n".as_bytes(), b"\xff \xe2\x82"].concat();
        for size in 1..=output.len() {
            let mut shown = Vec::new();
            let mut terminal = Escaped::new(&mut shown);
            for piece in output.chunks(size) {
                terminal.write_all(piece).unwrap();
            }
            drop(terminal);
            let expected = "é€\t\\u{1b}[2J\\u{9b}\\r\n\u{fffd} \u{fffd}";
            assert_eq!(String::from_utf8(shown).unwrap(), expected);
        }
    }
}
