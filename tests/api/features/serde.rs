//! Addresses and tokens inside a program's own messages.

use mlx5_direct::tag_matching::TagAddress;
use mlx5_direct::{Address, RemoteRegion};
use mlx5_testkit::driver::*;
use serde::de::value::{Error, SeqDeserializer};
use serde::{Deserialize, Serialize};

/// Samples of [`hello`], which every later version must go on reading.
const JSON_V1: &str = include_str!("../../fixtures/serde-v1.json");
const POSTCARD_V1: &[u8] = include_bytes!("../../fixtures/serde-v1.postcard");

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Hello {
    address: Address,
    token: RemoteRegion,
    tags: TagAddress,
}

fn hello() -> Hello {
    Hello {
        address: include_str!("../../fixtures/address-v1.txt").parse().unwrap(),
        token: include_str!("../../fixtures/token-v1.txt").parse().unwrap(),
        tags: include_str!("../../fixtures/tag-address-v1.txt").parse().unwrap(),
    }
}

#[test]
fn a_readable_format_holds_the_text() {
    assert_eq!(serde_json::from_str::<Hello>(JSON_V1).unwrap(), hello());
    assert_eq!(serde_json::from_reader::<_, Hello>(JSON_V1.as_bytes()).unwrap(), hello());
    assert_eq!(serde_json::to_string_pretty(&hello()).unwrap(), JSON_V1.trim_end());
}

#[test]
fn a_binary_format_holds_the_bytes() {
    assert_eq!(postcard::from_bytes::<Hello>(POSTCARD_V1).unwrap(), hello());
    assert_eq!(postcard::to_allocvec(&hello()).unwrap(), POSTCARD_V1);
}

#[test]
fn a_bad_value_is_refused_with_the_cause() {
    let Hello { address, token, .. } = hello();
    let text = address.to_string();
    for (json, cause) in [
        (format!("{:?}", &text[..20]), "truncated"),
        (format!("{:?}", text.replace("1234", "1235")), "checksum"),
        (format!("\"{token}\""), "something else"),
        ("\"mlx5-qp-5102aabb\"".to_owned(), "upgrade"),
        ("7".to_owned(), "expected the text or the bytes of an address"),
    ] {
        assert_mentions(serde_json::from_str::<Address>(&json).unwrap_err(), &[cause]);
    }
    for at in 0..POSTCARD_V1.len() {
        let mut damaged = POSTCARD_V1.to_vec();
        damaged[at] ^= 1;
        assert!(postcard::from_bytes::<Hello>(&damaged).is_err(), "byte {at}");
    }
}

#[test]
fn bytes_may_come_as_a_sequence_but_not_an_endless_one() {
    fn read(bytes: impl Iterator<Item = u8>) -> Result<Address, Error> {
        Address::deserialize(SeqDeserializer::new(bytes))
    }
    let bytes = hello().address.to_bytes();
    assert_eq!(read(bytes.iter().copied()).unwrap(), hello().address);
    assert_mentions(read(bytes.iter().copied().cycle()).unwrap_err(), &["too long"]);
}
