//! The frame around a serialised address or token: tag, version, body and CRC-32, as bytes or hex.

use std::fmt;

use crate::error::{Error, Result};

const HEAD: usize = 2;
const CHECKSUM: usize = 4;

pub(crate) struct Format {
    /// What the value is called in messages.
    pub(crate) noun: &'static str,
    /// What its text starts with.
    pub(crate) prefix: &'static str,
    /// What its bytes start with.
    pub(crate) tag: u8,
    pub(crate) version: u8,
}

impl Format {
    pub(crate) fn encode(&self, body: &[u8]) -> Vec<u8> {
        let mut bytes = [&[self.tag, self.version], body].concat();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    /// Checks the frame and gives the body.
    pub(crate) fn decode<const BODY: usize>(&self, bytes: &[u8]) -> Result<[u8; BODY]> {
        let (len, expected) = (bytes.len(), HEAD + BODY + CHECKSUM);
        let fault = match *bytes {
            [tag, ..] if tag != self.tag => {
                format!("is something else: it starts with {tag:#04x}, not {:#04x}", self.tag)
            }
            [_, version, ..] if version > self.version => format!(
                "has format version {version}, and this build reads up to {}: upgrade mlx5-direct here",
                self.version
            ),
            _ if len < expected => {
                format!("is truncated: it has {len} of {expected} bytes; copy all of it")
            }
            _ if len > expected => {
                format!("is too long: it has {len} bytes, not {expected}; copy it alone")
            }
            _ => match bytes[HEAD..].first_chunk::<BODY>() {
                Some(body) if self.encode(body) == bytes => return Ok(*body),
                _ => "is damaged: its checksum is wrong; copy it again".to_owned(),
            },
        };
        Err(self.error(fault))
    }

    pub(crate) fn error(&self, fault: impl fmt::Display) -> Error {
        Error::invalid(format!("the {} {fault}", self.noun))
    }

    pub(crate) fn write(&self, bytes: &[u8], f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.prefix)?;
        bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }

    /// Reads text as people paste it: in any case, in quotes, with spaces or a line break.
    pub(crate) fn read(&self, text: &str) -> Result<Vec<u8>> {
        const LONGEST: usize = 1024;
        let invisible = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\0');
        let quote = |c: char| matches!(c, '"' | '\'' | '`' | '‘' | '’' | '“' | '”');
        let visible =
            text.trim_matches(|c| invisible(c) || quote(c)).chars().filter(|&c| !invisible(c));
        let text: String = visible.take(LONGEST + 1).map(|c| c.to_ascii_lowercase()).collect();
        if text.chars().count() > LONGEST {
            return Err(self.error(format_args!(
                "is too long: it has over {LONGEST} characters; copy it alone"
            )));
        }
        let hex = match text.strip_prefix(self.prefix) {
            Some(hex) => hex,
            None if self.prefix.starts_with(&text) => "",
            None => {
                return Err(self.error(format_args!(
                    "is something else: it does not start with {:?}",
                    self.prefix
                )));
            }
        };
        let digit = |c: char| {
            c.to_digit(16).ok_or_else(|| {
                self.error(format_args!("is damaged: {c:?} is not a hex digit; copy it again"))
            })
        };
        let digits = hex.chars().map(digit).collect::<Result<Vec<u32>>>()?;
        if digits.len() % 2 != 0 {
            return Err(self
                .error("is truncated or damaged: it has an odd number of digits; copy it again"));
        }
        Ok(digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect())
    }
}

/// Implements the text form and serde for a type that has `to_bytes` and `from_bytes`.
macro_rules! text_form {
    ($type:ty, $format:expr, $noun:literal) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $format.write(&self.to_bytes(), f)
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::error::Error;

            /// Ignores case, white space and surrounding quotes.
            fn from_str(text: &str) -> $crate::error::Result<Self> {
                Self::from_bytes(&$format.read(text)?)
            }
        }

        /// With the `serde` feature: its text in a human-readable format, and else its bytes.
        #[cfg(feature = "serde")]
        impl ::serde::Serialize for $type {
            fn serialize<S: ::serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $crate::device::serde::serialize(self, &self.to_bytes(), serializer)
            }
        }

        /// With the `serde` feature. It checks the version and the checksum.
        #[cfg(feature = "serde")]
        impl<'de> ::serde::Deserialize<'de> for $type {
            fn deserialize<D: ::serde::Deserializer<'de>>(
                deserializer: D,
            ) -> Result<Self, D::Error> {
                $crate::device::serde::deserialize($noun, Self::from_bytes, deserializer)
            }
        }
    };
}

pub(crate) use text_form;
