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

/// Where a QP is. Send it to the peer over any channel, as text or as [bytes](Self::to_bytes).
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
    /// The Q_Key of a UD QP unless another is set, and the one that the stock tools use.
    pub const DEFAULT_QKEY: u32 = 0x1111_1111;

    /// An address from its parts, for a peer with a handshake of its own. Both numbers have 24
    /// bits. Add a LID or a GID; the MTU starts at the largest.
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

    /// Sets the largest MTU that the QP takes.
    #[must_use]
    pub const fn with_mtu(self, mtu: Mtu) -> Self {
        Self { mtu, ..self }
    }

    /// Sets the Q_Key of a UD QP.
    #[must_use]
    pub const fn with_qkey(self, qkey: u32) -> Self {
        Self { qkey, ..self }
    }

    /// Sets the key of a DC target.
    #[must_use]
    pub const fn with_dc_key(self, dc_key: u64) -> Self {
        Self { dc_key, ..self }
    }

    /// The port's LID; 0 on RoCE.
    pub const fn lid(&self) -> u16 {
        self.lid
    }

    /// The port's GID.
    pub fn gid(&self) -> Option<Ipv6Addr> {
        Some(self.gid).filter(|gid| !gid.is_unspecified())
    }

    /// The largest MTU that the QP takes. A connection uses the smaller of its two ends'.
    pub const fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The QP's number.
    pub const fn qpn(&self) -> u32 {
        self.qpn
    }

    /// The sequence number of the QP's first packet.
    pub const fn psn(&self) -> u32 {
        self.psn
    }

    /// The Q_Key, which matters only to a UD QP.
    pub const fn qkey(&self) -> u32 {
        self.qkey
    }

    /// The DC key, which matters only to a DC target.
    pub const fn dc_key(&self) -> u64 {
        self.dc_key
    }

    /// The address as bytes, with a version and a checksum.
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

    /// Reads what [`Address::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body: Body = zerocopy::transmute!(FORMAT.decode::<{ size_of::<Body>() }>(bytes)?);
        let (qpn, psn) = (body.qpn.get(), body.psn.get());
        match Mtu::from_code(body.mtu.into()) {
            Some(mtu) if qpn.max(psn) <= QUEUE_NUMBER_MASK => Ok(Self {
                lid: body.lid.get(),
                gid: body.gid.into(),
                mtu,
                qpn,
                psn,
                qkey: body.qkey.get(),
                dc_key: body.dc_key.get(),
            }),
            _ => Err(FORMAT.error("is invalid: its MTU, QP number or PSN is out of range")),
        }
    }

    /// The address in words, for error messages.
    pub(crate) fn describe(&self) -> String {
        let gid = self.gid().map_or("no GID".to_owned(), |gid| format!("GID {gid}"));
        format!("QP {:#x} (LID {}, {gid}, MTU {})", self.qpn, self.lid, self.mtu)
    }
}

text_form!(Address, FORMAT, "an address");
