//! What a peer needs to know to reach a pair of tag-matching QPs.

use mlx5_hwdefs::QUEUE_NUMBER_MASK;
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::device::encoding::{Format, text_form};
use crate::device::{Address, Mtu};
use crate::error::Result;

const FORMAT: Format =
    Format { noun: "tag-matching address", prefix: "mlx5-tm-", tag: b'T', version: 1 };

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    mtu: u8,
    lid: U16,
    /// The sending QP's number and PSN, then the matching QP's.
    numbers: [U32; 4],
    gid: [u8; 16],
}

/// The address of one end of a connection: two QPs on one port. Send the address to the peer over
/// any channel, as text or as [bytes](Self::to_bytes).
///
/// Each end's *sending* QP is connected to the other's *matching* QP. The matching QP has no send
/// queue: the device owns its send side, for the READs and "finished" messages of rendezvous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagAddress {
    sending: Address,
    matching: Address,
}

impl TagAddress {
    /// Builds an address from its parts, for a peer that has its own handshake.
    pub fn new(sending: Address, matching_qpn: u32, matching_psn: u32) -> Self {
        let on_port = |qpn, psn| {
            let address = Address::new(qpn, psn).with_lid(sending.lid()).with_mtu(sending.mtu());
            sending.gid().map_or(address, |gid| address.with_gid(gid))
        };
        let matching = on_port(matching_qpn, matching_psn);
        Self { sending: on_port(sending.qpn(), sending.psn()), matching }
    }

    /// Returns the address of the QP that sends this end's messages.
    pub fn sending(&self) -> Address {
        self.sending
    }

    /// Returns the address of the QP that takes the peer's messages.
    pub fn matching(&self) -> Address {
        self.matching
    }

    /// Returns the address as bytes, with a version and a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { sending, matching } = self;
        let body = Body {
            mtu: sending.mtu().code() as u8,
            lid: sending.lid().into(),
            numbers: [sending.qpn(), sending.psn(), matching.qpn(), matching.psn()].map(U32::new),
            gid: sending.gid().map_or([0; 16], |gid| gid.octets()),
        };
        FORMAT.encode(body.as_bytes())
    }

    /// Parses the bytes that [`TagAddress::to_bytes`] wrote.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the bytes are not a tag-matching
    /// address, are damaged, or have an unknown version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body: Body = zerocopy::transmute!(FORMAT.decode::<{ size_of::<Body>() }>(bytes)?);
        let numbers @ [qpn, psn, matching_qpn, matching_psn] = body.numbers.map(U32::get);
        match Mtu::from_code(body.mtu.into()) {
            Some(mtu) if numbers.iter().all(|&number| number <= QUEUE_NUMBER_MASK) => {
                let sending = Address::new(qpn, psn).with_lid(body.lid.get());
                let sending = sending.with_gid(body.gid.into()).with_mtu(mtu);
                Ok(Self::new(sending, matching_qpn, matching_psn))
            }
            _ => Err(FORMAT.error("is invalid: its MTU, a QP number or a PSN is out of range")),
        }
    }
}

text_form!(TagAddress, FORMAT, "a tag-matching address");
