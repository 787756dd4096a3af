//! What a peer needs to know to reach a QP.

use std::net::Ipv6Addr;

use mlx5_hwdefs::QUEUE_NUMBER_MASK;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Mtu;
use super::encoding::{Format, text_form};
use crate::error::Result;

const FORMAT: Format = Format { noun: "address", prefix: "mlx5-qp-", tag: b'Q', version: 1 };

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    mtu: u8,
    lid: U16,
    qpn: U32,
    psn: U32,
    qkey: U32,
    dc_key: U64,
    gid: [u8; 16],
}

/// The address of a QP: the LID, GID, QP number, PSN and MTU that verbs programs exchange before
/// they connect. Send it to the peer over any channel, as text or [bytes](Self::to_bytes).
///
/// ```
/// use mlx5_direct::{Address, Mtu};
///
/// let address = Address::new(0x1a2, 7).with_lid(3).with_mtu(Mtu::B1024);
/// let pasted = format!("  \"{}\"\r\n", address.to_string().to_uppercase());
/// assert_eq!(pasted.parse::<Address>()?, address);
/// # Ok::<(), mlx5_direct::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    lid: u16,
    gid: Ipv6Addr,
    mtu: Mtu,
    qpn: u32,
    psn: u32,
    qkey: u32,
    dc_key: u64,
}

impl Address {
    /// The default Q_Key of a UD QP, which the upstream tools use too.
    pub const DEFAULT_QKEY: u32 = 0x1111_1111;

    /// Builds an address from its parts, for a peer that has its own handshake. The QP number and
    /// the PSN have 24 bits. Add a LID or a GID. The MTU starts at 4096.
    pub const fn new(qpn: u32, psn: u32) -> Self {
        Self {
            lid: 0,
            gid: Ipv6Addr::UNSPECIFIED,
            mtu: Mtu::B4096,
            qpn: qpn & QUEUE_NUMBER_MASK,
            psn: psn & QUEUE_NUMBER_MASK,
            qkey: Self::DEFAULT_QKEY,
            dc_key: 0,
        }
    }

    /// Builds the address of the multicast group `mgid`, to attach a UD QP to or to send to. On
    /// InfiniBand, add the group's LID. A datagram arrives only at QPs that have the address's Q_Key.
    pub const fn multicast(mgid: Ipv6Addr) -> Self {
        Self::new(QUEUE_NUMBER_MASK, 0).with_gid(mgid)
    }

    /// Sets the port's LID.
    #[must_use]
    pub const fn with_lid(self, lid: u16) -> Self {
        Self { lid, ..self }
    }

    /// Sets the port's GID. All zeros means none.
    #[must_use]
    pub const fn with_gid(self, gid: Ipv6Addr) -> Self {
        Self { gid, ..self }
    }

    /// Sets the largest MTU that the QP accepts.
    #[must_use]
    pub const fn with_mtu(self, mtu: Mtu) -> Self {
        Self { mtu, ..self }
    }

    /// Sets the Q_Key of a UD QP.
    #[must_use]
    pub const fn with_qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }

    /// Sets the DC key of a DC target.
    #[must_use]
    pub const fn with_dc_key(self, dc_key: u64) -> Self {
        Self { dc_key, ..self }
    }

    /// Returns the port's LID, which is 0 on RoCE.
    pub const fn lid(&self) -> u16 {
        self.lid
    }

    /// Returns the port's GID.
    pub fn gid(&self) -> Option<Ipv6Addr> {
        Some(self.gid).filter(|gid| !gid.is_unspecified())
    }

    /// Returns the largest MTU that the QP accepts. A connection uses the smaller of the two MTUs.
    pub const fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// Returns the QP number.
    pub const fn qpn(&self) -> u32 {
        self.qpn
    }

    /// Returns the PSN of the QP's first packet.
    pub const fn psn(&self) -> u32 {
        self.psn
    }

    /// Returns the Q_Key, which only a UD QP uses.
    pub const fn qkey(&self) -> u32 {
        self.qkey
    }

    /// Returns the DC key, which only a DC target uses.
    pub const fn dc_key(&self) -> u64 {
        self.dc_key
    }

    /// Returns the address as bytes, with a version and a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let body = Body {
            mtu: self.mtu.code() as u8,
            lid: self.lid.into(),
            qpn: self.qpn.into(),
            psn: self.psn.into(),
            qkey: self.qkey.into(),
            dc_key: self.dc_key.into(),
            gid: self.gid.octets(),
        };
        FORMAT.encode(body.as_bytes())
    }

    /// Parses the bytes that [`Address::to_bytes`] wrote.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the bytes are not an address, are
    /// damaged, or have an unknown version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body: Body = zerocopy::transmute!(FORMAT.decode::<{ size_of::<Body>() }>(bytes)?);
        let (qpn, psn) = (body.qpn.get(), body.psn.get());
        let mtu = Mtu::from_code(body.mtu.into()).filter(|_| qpn.max(psn) <= QUEUE_NUMBER_MASK);
        let invalid = || FORMAT.error("is invalid: its MTU, QP number or PSN is out of range");
        let (lid, qkey, dc_key) = (body.lid.get(), body.qkey.get(), body.dc_key.get());
        Ok(Self {
            lid,
            gid: body.gid.into(),
            mtu: mtu.ok_or_else(invalid)?,
            qpn,
            psn,
            qkey,
            dc_key,
        })
    }

    /// Describes the address for an error message.
    pub(crate) fn describe(&self) -> String {
        let gid = self.gid().map_or("no GID".to_owned(), |gid| format!("GID {gid}"));
        format!("QP {:#x} (LID {}, {gid}, MTU {})", self.qpn, self.lid, self.mtu)
    }
}

text_form!(Address, FORMAT, "an address");
