//! Reads any bytes as lines of lower-case ASCII words, in bounded memory.

use std::io::{self, BufReader, Bytes, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

/// A longer line may lose its start, since a row stands at the end.
const MAX_LINE: usize = 4096;
/// NEL, and Unicode's separators of lines and paragraphs.
const WIDE_ENDS: [&str; 3] = ["\u{85}", "\u{2028}", "\u{2029}"];

pub(super) struct Lines<R> {
    input: Bytes<BufReader<DecodeReaderBytes<R, Vec<u8>>>>,
    line: Vec<u8>,
    number: u64,
    after_return: bool,
}

impl<R: Read> Lines<R> {
    pub(super) fn new(input: R) -> Self {
        let input = BufReader::new(DecodeReaderBytesBuilder::new().build(input)).bytes();
        Self { input, line: Vec::new(), number: 1, after_return: false }
    }

    /// Returns the next line that is not empty, and its number.
    pub(super) fn next(&mut self) -> io::Result<Option<(u64, String)>> {
        let mut number = self.number;
        while let Some(byte) = self.input.next().transpose()? {
            if self.ends_line(byte) {
                if !self.line.is_empty() {
                    break;
                }
                number = self.number;
            }
        }
        if self.line.is_empty() {
            return Ok(None);
        }
        let ascii = |byte: u8| if byte.is_ascii() { char::from(byte) } else { ' ' };
        let coloured: String = self.line.drain(..).map(ascii).collect();
        let plain = anstream::adapter::strip_str(&coloured).to_string();
        let mut line = plain.split_whitespace().collect::<Vec<_>>().join(" ");
        line.make_ascii_lowercase();
        Ok(Some((number, line)))
    }

    fn ends_line(&mut self, byte: u8) -> bool {
        let after_return = std::mem::replace(&mut self.after_return, byte == b'\r');
        if matches!(byte, b'\n' | b'\r' | b'\x0b' | b'\x0c') {
            self.number += u64::from(!after_return || byte != b'\n');
            return true;
        }
        if self.line.len() == 2 * MAX_LINE {
            self.line.drain(..MAX_LINE);
        }
        self.line.push(byte);
        // A log in JSON has its line ends escaped.
        if byte == b'n' && self.line.ends_with(br"\n") {
            self.line.truncate(self.line.len() - 2);
            return true;
        }
        let ends =
            !byte.is_ascii() && WIDE_ENDS.iter().any(|end| self.line.ends_with(end.as_bytes()));
        self.number += u64::from(ends);
        ends
    }
}
