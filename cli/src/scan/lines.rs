//! Reads any bytes as lines of lower-case ASCII words, in bounded memory.

use std::io::{self, BufReader, Bytes, Read};
use std::ops::RangeInclusive;

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

/// A longer line is read as if it had been wrapped, and a longer word loses its start.
const MAX_LINE: usize = 4096;
/// A line end as JSON and rsyslog escape it.
const ESCAPED_ENDS: [&str; 3] = [r"\n", r"\u000a", "#012"];
/// What else JSON, rsyslog, `cat -v` and quoted-printable mail make of a log's characters.
const ESCAPES: [(&str, &str); 13] = [
    (r"\t", " "),
    (r"\r", " "),
    (r"\/", "/"),
    (r"\u001b", "\x1b"),
    (r"\u003c", "<"),
    (r"\u003d", "="),
    (r"\u003e", ">"),
    ("#011", " "),
    ("#015", " "),
    ("#033", "\x1b"),
    ("^[", "\x1b"),
    ("^M", " "),
    ("=3D", "="),
];
/// Quoted-printable mail breaks a line with a `=` in one of these columns.
const SOFT_BREAK: RangeInclusive<usize> = 74..=76;
/// NEL, and Unicode's separators of lines and paragraphs.
const WIDE_ENDS: [&str; 3] = ["\u{85}", "\u{2028}", "\u{2029}"];

pub(super) struct Lines<R> {
    input: Bytes<BufReader<DecodeReaderBytes<R, Vec<u8>>>>,
    line: Vec<u8>,
    /// Where the text after the last soft break starts.
    unbroken: usize,
    number: u64,
    after_return: bool,
}

impl<R: Read> Lines<R> {
    pub(super) fn new(input: R) -> Self {
        let input = BufReader::new(DecodeReaderBytesBuilder::new().build(input)).bytes();
        Self { input, line: Vec::new(), unbroken: 0, number: 1, after_return: false }
    }

    /// Returns the next line that is not empty, and its number.
    pub(super) fn next(&mut self) -> io::Result<Option<(u64, String)>> {
        let mut number = self.number;
        while let Some(byte) = self.input.next().transpose()? {
            let has_ended = self.ends_line(byte);
            if self.line.is_empty() {
                number = self.number;
            } else if has_ended {
                break;
            }
        }
        if self.line.is_empty() {
            return Ok(None);
        }
        let ascii = |byte: u8| if byte.is_ascii() { char::from(byte) } else { ' ' };
        let coloured: String = self.line.drain(..).map(ascii).collect();
        self.unbroken = 0;
        let unescape = |text: String, &(from, to)| match text.contains::<&str>(from) {
            true => text.replace(from, to),
            false => text,
        };
        let coloured = ESCAPES.iter().fold(coloured, unescape);
        let plain = anstream::adapter::strip_str(&coloured).to_string();
        let mut line = plain.split_whitespace().collect::<Vec<_>>().join(" ");
        line.make_ascii_lowercase();
        Ok(Some((number, line)))
    }

    fn ends_line(&mut self, byte: u8) -> bool {
        let after_return = std::mem::replace(&mut self.after_return, byte == b'\r');
        if matches!(byte, b'\n' | b'\r' | b'\x0b' | b'\x0c') {
            if after_return && byte == b'\n' {
                return false;
            }
            self.number += 1;
            let column = self.line.len().saturating_sub(self.unbroken);
            let is_soft = SOFT_BREAK.contains(&column) && self.line.ends_with(b"=");
            self.line.truncate(self.line.len() - usize::from(is_soft));
            self.unbroken = self.line.len();
            return !is_soft;
        }
        if self.line.len() >= MAX_LINE && byte == b' ' {
            return true;
        } else if self.line.len() == 2 * MAX_LINE {
            self.line.drain(..MAX_LINE);
        }
        self.line.push(byte);
        if matches!(byte, b'n' | b'a' | b'2')
            && let Some(end) = ESCAPED_ENDS.iter().find(|end| self.line.ends_with(end.as_bytes()))
        {
            self.line.truncate(self.line.len() - end.len());
            return true;
        }
        let ends =
            !byte.is_ascii() && WIDE_ENDS.iter().any(|end| self.line.ends_with(end.as_bytes()));
        self.number += u64::from(ends);
        ends
    }
}
