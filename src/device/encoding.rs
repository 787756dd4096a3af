//! The framing of serialised addresses and remote regions: type tag, version, body and CRC-32.

use std::fmt;

use crate::error::{Error, Result};

const HEAD: usize = 2;
const CHECKSUM: usize = 4;

pub(crate) struct Format {
    /// The name of the value in error messages.
    pub(crate) noun: &'static str,
    /// The start of the text form.
    pub(crate) prefix: &'static str,
    /// The first byte of the binary form.
    pub(crate) tag: u8,
    pub(crate) version: u8,
}

impl Format {
    pub(crate) fn encode(&self, body: &[u8]) -> Vec<u8> {
        let mut bytes = [&[self.tag, self.version], body].concat();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    /// Checks the framing, and returns the body.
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

    pub(crate) fn read(&self, text: &str) -> Result<Vec<u8>> {
        parse_hex(self.prefix, text).map_err(|fault| self.error(fault))
    }
}

/// Reads `prefix` and hex digits as people paste them: in any case, in quotes, with spaces or a line
/// break.
///
/// # Errors
/// The fault as a predicate, such as "is too long".
pub fn parse_hex(prefix: &str, text: &str) -> Result<Vec<u8>, String> {
    const LONGEST: usize = 1024;
    let invisible = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\0');
    let quote = |c: char| matches!(c, '"' | '\'' | '`' | '‘' | '’' | '“' | '”');
    let visible =
        text.trim_matches(|c| invisible(c) || quote(c)).chars().filter(|&c| !invisible(c));
    let text: String = visible.take(LONGEST + 1).map(|c| c.to_ascii_lowercase()).collect();
    if text.chars().count() > LONGEST {
        return Err(format!("is too long: it has over {LONGEST} characters; copy it alone"));
    }
    // Text that ends inside the prefix has no bytes, and so is reported as truncated.
    let hex = text.strip_prefix(prefix).or(prefix.starts_with(&text).then_some(""));
    let hex = hex.ok_or(format!("is something else: it does not start with {prefix:?}"))?;
    let digits: Result<Vec<_>, _> = hex.chars().map(|c| c.to_digit(16).ok_or(c)).collect();
    let digits =
        digits.map_err(|c| format!("is damaged: {c:?} is not a hex digit; copy it again"))?;
    if digits.len() % 2 != 0 {
        return Err("is truncated or damaged: it has an odd number of digits; copy it again".into());
    }
    Ok(digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect())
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

        /// With the `serde` feature. Writes text in a human-readable format, and else bytes.
        #[cfg(feature = "serde")]
        impl ::serde::Serialize for $type {
            fn serialize<S: ::serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                match serializer.is_human_readable() {
                    true => serializer.collect_str(self),
                    false => serializer.serialize_bytes(&self.to_bytes()),
                }
            }
        }

        /// With the `serde` feature. Checks the version and the checksum.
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
