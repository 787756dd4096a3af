//! Deserialising addresses and remote regions, from text or from bytes.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserializer, SeqAccess, Visitor};

use crate::error::{Error, Result};

/// Far more bytes than any value has, so that a value of a newer version is reported as such.
const LONGEST: usize = 512;

/// Accepts either form, because a buffering deserializer may misreport which form it holds.
struct TextOrBytes<T> {
    noun: &'static str,
    from_bytes: fn(&[u8]) -> Result<T>,
}

impl<'de, T: FromStr<Err = Error>> Visitor<'de> for TextOrBytes<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the text or the bytes of {}", self.noun)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<T, E> {
        (self.from_bytes)(bytes).map_err(E::custom)
    }

    /// Serves formats that have no byte strings.
    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<T, A::Error> {
        let bytes = std::iter::from_fn(|| sequence.next_element().transpose());
        self.visit_bytes(&bytes.take(LONGEST).collect::<Result<Vec<u8>, _>>()?)
    }
}

pub(crate) fn deserialize<'de, T: FromStr<Err = Error>, D: Deserializer<'de>>(
    noun: &'static str,
    from_bytes: fn(&[u8]) -> Result<T>,
    deserializer: D,
) -> Result<T, D::Error> {
    let visitor = TextOrBytes { noun, from_bytes };
    match deserializer.is_human_readable() {
        true => deserializer.deserialize_str(visitor),
        false => deserializer.deserialize_bytes(visitor),
    }
}
