//! Raw Ethernet: the segment that opens a frame's WQE, and what a CQE says of a received frame.

use core::fmt;

use crate::wqe::Hex;
use crate::{Be16, Be32, Cqe, DS_BYTES, DecodeError};

flags! {
    /// The checksums that the device fills in as it sends a frame.
    ChecksumFlags: u8 {
        /// The checksum of the IPv4 header inside a tunnel.
        const INNER_L3 = 0x10;
        /// The TCP or UDP checksum inside a tunnel.
        const INNER_L4 = 0x20;
        /// The checksum of the IPv4 header.
        const L3 = 0x40;
        /// The TCP or UDP checksum.
        const L4 = 0x80;
    }
}

layout! {
    /// The first ds of the Ethernet segment (`mlx5_wqe_eth_seg`). An inline header starts in its
    /// last two bytes.
    #[doc(alias = "mlx5_wqe_eth_seg")]
    EthSeg[16] {
        /// Header offsets for the software parser.
        swp_offsets @ 0: [u8; 4],
        /// The checksums to fill in.
        cs_flags @ 4: ChecksumFlags,
        /// Flags for the software parser.
        swp_flags @ 5: u8,
        /// The payload of each frame that TSO cuts.
        mss @ 6: Be16,
        /// A value that steering rules can match.
        metadata @ 8: Be32,
        /// The length of the inline header.
        inline_hdr_sz @ 12: Be16,
        /// The first bytes of the inline header.
        inline_hdr_start @ 14: [u8; 2],
    }
}

impl EthSeg {
    /// Where the inline header starts.
    pub const HEADER_OFFSET: usize = memoffset::offset_of!(EthSeg, inline_hdr_start);
    /// The header that some devices need inline: two MAC addresses, a VLAN tag and the EtherType.
    pub const L2_INLINE_BYTES: usize = 18;

    /// Builds the segment before `header_len` inline bytes, which the caller adds. `mss` is for
    /// TSO.
    #[inline(always)]
    pub const fn new(cs_flags: ChecksumFlags, mss: u16, header_len: u16) -> Self {
        Self {
            swp_offsets: [0; 4],
            cs_flags,
            swp_flags: 0,
            mss: Be16::new(mss),
            metadata: Be32::new(0),
            inline_hdr_sz: Be16::new(header_len),
            inline_hdr_start: [0; 2],
        }
    }

    /// Returns the ds that the segment takes with an inline header of `header_len` bytes.
    #[inline(always)]
    pub const fn ds(header_len: usize) -> usize {
        (Self::HEADER_OFFSET + header_len).div_ceil(DS_BYTES)
    }
}

/// A decoded Ethernet segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Eth<'a> {
    /// The first 16 bytes of the Ethernet segment.
    pub seg: EthSeg,
    /// The whole inline header: the start of the frame, which the data segments continue.
    pub header: &'a [u8],
}

impl<'a> Eth<'a> {
    pub(crate) fn take(rest: &mut &'a [u8]) -> Result<Self, DecodeError> {
        let seg = EthSeg::from_bytes(*rest.first_chunk().ok_or(DecodeError::TooFewDs)?);
        let len = usize::from(seg.inline_hdr_sz.get());
        let overrun = DecodeError::InlineOverrun { len };
        let (whole, after) = rest.split_at_checked(EthSeg::ds(len) * DS_BYTES).ok_or(overrun)?;
        *rest = after;
        Ok(Self { seg, header: &whole[EthSeg::HEADER_OFFSET..][..len] })
    }
}

impl fmt::Display for Eth<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("eth")?;
        if !self.seg.cs_flags.is_empty() {
            write!(f, " checksums={}", self.seg.cs_flags)?;
        }
        if self.seg.mss.get() != 0 {
            write!(f, " mss={}", self.seg.mss.get())?;
        }
        write!(f, " header len={}{}", self.header.len(), Hex(self.header))
    }
}

flags! {
    /// The layers of a received frame that the device checked and found valid.
    ChecksumVerdict: u8 {
        /// The Ethernet frame is valid.
        const L2_OK = 1;
        /// The IP header is valid.
        const L3_OK = 2;
        /// The TCP or UDP checksum is valid.
        const L4_OK = 4;
    }
}

codes! {
    /// The network header of a received frame.
    L3Header {
        /// The frame has no IP header.
        NONE = 0, "none";
        /// The frame has an IPv6 header.
        IPV6 = 1, "IPv6";
        /// The frame has an IPv4 header.
        IPV4 = 2, "IPv4";
    }
}

codes! {
    /// The transport header of a received frame.
    L4Header {
        /// Neither TCP nor UDP.
        NONE = 0, "none";
        /// TCP without the ACK flag.
        TCP_NO_ACK = 1, "TCP";
        /// The frame has a UDP header.
        UDP = 2, "UDP";
        /// TCP with the ACK flag and no payload.
        TCP_ACK_NO_DATA = 3, "TCP (ACK alone)";
        /// TCP with the ACK flag and a payload.
        TCP_ACK_AND_DATA = 4, "TCP (ACK and data)";
    }
}

impl L4Header {
    /// Returns whether this is any kind of TCP.
    #[inline]
    pub const fn is_tcp(self) -> bool {
        matches!(self, Self::TCP_NO_ACK | Self::TCP_ACK_NO_DATA | Self::TCP_ACK_AND_DATA)
    }
}

impl Cqe {
    /// Returns which checksums of a received frame were valid.
    #[inline(always)]
    pub const fn checksum_verdict(&self) -> ChecksumVerdict {
        ChecksumVerdict::from_bits_retain(self.hds_ip_ext & 7)
    }

    /// Returns the network header of a received frame.
    #[inline(always)]
    pub const fn l3_header(&self) -> L3Header {
        L3Header(self.l4_hdr_type_etc >> 2 & 3)
    }

    /// Returns the transport header of a received frame.
    #[inline(always)]
    pub const fn l4_header(&self) -> L4Header {
        L4Header(self.l4_hdr_type_etc >> 4 & 7)
    }

    /// Records what the device found in a received frame.
    #[inline]
    pub const fn set_frame(&mut self, verdict: ChecksumVerdict, l3: L3Header, l4: L4Header) {
        self.hds_ip_ext = verdict.bits();
        self.l4_hdr_type_etc = (l4.0 & 7) << 4 | (l3.0 & 3) << 2;
    }
}
