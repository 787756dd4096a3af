//! Addresses and region tokens, as bytes and as people paste them.

use std::fmt::{Debug, Display};
use std::net::Ipv4Addr;
use std::str::FromStr;

use mlx5_direct::{Address, Error, ErrorKind, Mtu, RemoteRegion};
use mlx5_testkit::driver::*;

/// Samples of format version 1, which every later version must go on reading.
const ADDRESS_V1: &str = include_str!("../../fixtures/address-v1.txt");
const TOKEN_V1: &str = include_str!("../../fixtures/token-v1.txt");

fn address() -> Address {
    let gid = Ipv4Addr::new(192, 0, 2, 7).to_ipv6_mapped();
    let address = Address::new(0x01_02ab, 0xfe_dcba).with_lid(0x1234).with_gid(gid);
    address.with_mtu(Mtu::B1024).with_qkey(0x0a0b_0c0d).with_dc_key(0x1122_3344_5566_7788)
}

fn token() -> RemoteRegion {
    RemoteRegion::new(0x7f12_3456_7000, 0x1_0000_0001, 0x00c0_ffee)
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T, Error>, parts: &[&str]) {
    assert_error(result, ErrorKind::InvalidInput, parts);
}

#[test]
fn version_1_reads_and_is_still_what_is_written() {
    assert_eq!((ADDRESS_V1.parse().ok(), TOKEN_V1.parse().ok()), (Some(address()), Some(token())));
    assert_eq!(
        (address().to_string(), token().to_string()),
        (ADDRESS_V1.trim().into(), TOKEN_V1.trim().into())
    );
    assert_eq!(Address::from_bytes(&address().to_bytes()).unwrap(), address());
    assert_eq!(RemoteRegion::from_bytes(&token().to_bytes()).unwrap(), token());
}

#[test]
fn pasted_text_reads_as_clean_text_does() {
    fn check<T: Display + Debug + PartialEq + FromStr<Err = Error>>(value: T) {
        let text = value.to_string();
        let (front, back) = text.split_at(30);
        for pasted in [
            format!("  {text}\t"),
            format!("{text}\n"),
            format!("{text}\r\n\r\n"),
            format!("\"{text}\""),
            format!(" '{text}'\n"),
            format!("`{text}`"),
            format!("“{text}”"),
            format!("\u{feff}{text}\u{a0}"),
            format!("{text}\0"),
            format!("{front}\n  {back}"),
            text.to_uppercase(),
        ] {
            assert_eq!(pasted.parse::<T>().unwrap(), value, "{pasted:?}");
        }
    }
    check(address());
    check(token());
}

#[test]
fn every_truncation_is_refused_as_one() {
    let (text, bytes) = (address().to_string(), address().to_bytes());
    (0..text.len())
        .for_each(|len| assert_refused(text[..len].parse::<Address>(), &["address", "truncated"]));
    (0..bytes.len())
        .for_each(|len| assert_refused(Address::from_bytes(&bytes[..len]), &["truncated"]));
    let text = token().to_string();
    (0..text.len()).for_each(|len| {
        assert_refused(text[..len].parse::<RemoteRegion>(), &["remote region", "truncated"])
    });
}

#[test]
fn every_flipped_bit_is_refused() {
    fn check<T: Debug>(bytes: &[u8], parse: fn(&[u8]) -> Result<T, Error>) {
        for bit in 0..bytes.len() * 8 {
            let mut damaged = bytes.to_vec();
            damaged[bit / 8] ^= 1 << (bit % 8);
            // The first two bytes are the kind and the version.
            assert_refused(parse(&damaged), if bit < 16 { &[] } else { &["damaged", "checksum"] });
        }
    }
    check(&address().to_bytes(), Address::from_bytes);
    check(&token().to_bytes(), RemoteRegion::from_bytes);
}

#[test]
fn a_newer_version_asks_for_an_upgrade_whatever_its_length() {
    let parts = ["version 2", "upgrade"];
    assert_refused("mlx5-qp-5102aabb".parse::<Address>(), &parts);
    assert_refused(format!("mlx5-mr-4d02{}", "00".repeat(90)).parse::<RemoteRegion>(), &parts);
}

#[test]
fn anything_else_is_refused_with_the_cause() {
    let text = address().to_string();
    assert_refused(token().to_string().parse::<Address>(), &["something else", "mlx5-qp-"]);
    assert_refused(RemoteRegion::from_bytes(&address().to_bytes()), &["something else"]);
    assert_refused(text.replace('0', "O").parse::<Address>(), &["'o' is not a hex digit"]);
    assert_refused(text.replace('a', "ä").parse::<Address>(), &["not a hex digit"]);
    assert_refused(format!("{text}00").parse::<Address>(), &["too long"]);
    assert_refused(text.repeat(1000).parse::<Address>(), &["too long"]);
}

/// These have the right checksum, so only a peer's bug or malice makes them.
#[test]
fn fields_out_of_range_are_refused() {
    let reseal = |mut bytes: Vec<u8>, at: std::ops::Range<usize>| {
        bytes[at].fill(0xff);
        let body = bytes.len() - 4;
        let checksum = crc32fast::hash(&bytes[..body]);
        bytes[body..].copy_from_slice(&checksum.to_be_bytes());
        bytes
    };
    for field in [2..3, 5..6, 9..10] {
        assert_refused(
            Address::from_bytes(&reseal(address().to_bytes(), field)),
            &["out of range"],
        );
    }
    let wrapping = RemoteRegion::from_bytes(&reseal(token().to_bytes(), 10..18));
    assert_refused(wrapping, &["end of the address space"]);
}

#[test]
fn a_token_s_parts_never_reach_outside_it() {
    let token = RemoteRegion::new(1000, 100, 7);
    let range = |part: RemoteRegion| (part.addr(), part.len(), part.rkey());
    assert_eq!(range(token.at(40).take(10)), (1040, 10, 7));
    assert_eq!(range(token.at(90).take(50)), (1090, 10, 7));
    assert!(token.at(101).is_empty() && token.at(u64::MAX).is_empty());
    assert_eq!(RemoteRegion::new(u64::MAX - 4, 100, 7).len(), 4);
}
