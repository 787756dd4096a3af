//! Serde for addresses and tokens: their text where people read the format, and else their bytes.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserializer, Serializer};

use crate::error::{Error, Result};

/// Far more bytes than any value has, so that one of a newer version is still named as such.
const LONGEST: usize = 512;

/// Takes either form, since a buffering deserializer may not say truly which it holds.
struct Forms<T> {
    noun: &'static str,
    from_bytes: fn(&[u8]) -> Result<T>,
}

impl<'de, T: FromStr<Err = Error>> Visitor<'de> for Forms<T> {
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

    /// For formats that have no byte strings.
    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<T, A::Error> {
        let bytes = std::iter::from_fn(|| sequence.next_element().transpose());
        self.visit_bytes(&bytes.take(LONGEST).collect::<Result<Vec<u8>, _>>()?)
    }
}

pub(crate) fn serialize<S: Serializer>(
    text: &impl fmt::Display,
    bytes: &[u8],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match serializer.is_human_readable() {
        true => serializer.collect_str(text),
        false => serializer.serialize_bytes(bytes),
    }
}

pub(crate) fn deserialize<'de, T: FromStr<Err = Error>, D: Deserializer<'de>>(
    noun: &'static str,
    from_bytes: fn(&[u8]) -> Result<T>,
    deserializer: D,
) -> Result<T, D::Error> {
    let forms = Forms { noun, from_bytes };
    match deserializer.is_human_readable() {
        true => deserializer.deserialize_str(forms),
        false => deserializer.deserialize_bytes(forms),
    }
}
