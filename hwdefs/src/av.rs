//! The address vector: where a datagram or a DC request goes.

use core::fmt;
use core::net::Ipv6Addr;

use crate::{Be16, Be32, QUEUE_NUMBER_MASK};

layout! {
    /// The destination of a UD or DC WQE (`mlx5_wqe_av`). It follows the control segment.
    #[doc(alias = "mlx5_wqe_av")]
    AddressVector[48] {
        /// The Q_Key, or the high half of a DC key.
        qkey @ 0: Be32,
        /// The low half of a DC key.
        dc_key_low @ 4: Be32,
        /// The destination QP; the top bit says that all 48 bytes are present, not just 16.
        dqp_dct @ 8: Be32,
        /// Static rate (high 4 bits) and service level.
        stat_rate_sl @ 12: u8,
        /// Source path bits.
        fl_mlid @ 13: u8,
        /// The destination LID, or on RoCE v2 the UDP source port.
        rlid @ 14: Be16,
        /// Reserved, and always zero.
        reserved @ 16: [u8; 4],
        /// The destination MAC address on RoCE.
        rmac @ 20: [u8; 6],
        /// The GRH's traffic class.
        tclass @ 26: u8,
        /// The GRH's hop limit.
        hop_limit @ 27: u8,
        /// GRH present (bit 30), source GID index (27:20) and flow label (19:0).
        grh_gid_fl @ 28: Be32,
        /// The destination GID.
        rgid @ 32: [u8; 16],
    }
}

impl AddressVector {
    const EXTENDED: u32 = 1 << 31;

    /// Completes the vector of an address handle, which lacks the destination QP and its key.
    #[inline]
    #[must_use]
    pub const fn with_destination(mut self, qpn: u32, qkey: u32) -> Self {
        self.qkey = Be32::new(qkey);
        self.dqp_dct = Be32::new(qpn & QUEUE_NUMBER_MASK | Self::EXTENDED);
        self
    }

    /// Completes the vector of an address handle with a DC target and its access key.
    #[inline]
    #[must_use]
    pub const fn with_dc_target(mut self, dctn: u32, dc_key: u64) -> Self {
        self.dc_key_low = Be32::new(dc_key as u32);
        self.with_destination(dctn, (dc_key >> 32) as u32)
    }

    /// Returns the DC access key of a DC request.
    #[inline]
    pub const fn dc_key(&self) -> u64 {
        (self.qkey.get() as u64) << 32 | self.dc_key_low.get() as u64
    }

    /// Returns the destination QP or DC target.
    #[inline]
    pub const fn qpn(&self) -> u32 {
        self.dqp_dct.get() & QUEUE_NUMBER_MASK
    }

    /// Returns whether the WQE holds the whole vector. The short form ends before `reserved`.
    #[inline]
    pub const fn is_extended(&self) -> bool {
        self.dqp_dct.get() & Self::EXTENDED != 0
    }

    /// Returns the service level, which RoCE stores shifted left by one.
    #[inline]
    pub const fn sl(&self) -> u8 {
        self.stat_rate_sl & 0xf
    }

    /// Returns whether an InfiniBand packet gets a GRH. On RoCE every packet does, and this is
    /// clear.
    #[inline]
    pub const fn has_grh(&self) -> bool {
        self.grh_gid_fl.get() & 1 << 30 != 0
    }

    /// Returns the index of the source GID.
    #[inline]
    pub const fn gid_index(&self) -> u8 {
        (self.grh_gid_fl.get() >> 20) as u8
    }

    /// Returns the GRH's flow label.
    #[inline]
    pub const fn flow_label(&self) -> u32 {
        self.grh_gid_fl.get() & 0xf_ffff
    }
}

impl fmt::Display for AddressVector {
    /// Prints the vector of a datagram.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "to qpn={:#x} qkey={:#x}", self.qpn(), self.qkey.get())?;
        self.fmt_path(f)
    }
}

/// Prints the vector of a DC request.
pub(crate) struct DcVector<'a>(pub(crate) &'a AddressVector);

impl fmt::Display for DcVector<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "to dctn={:#x} dc_key={:#x}", self.0.qpn(), self.0.dc_key())?;
        self.0.fmt_path(f)
    }
}

impl AddressVector {
    fn fmt_path(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " lid={:#x} sl={}", self.rlid.get(), self.sl())?;
        if self.rgid != [0; 16] {
            let (gid, index) = (Ipv6Addr::from(self.rgid), self.gid_index());
            write!(f, " gid={gid} gid_index={index} hop_limit={}", self.hop_limit)?;
        }
        Ok(())
    }
}
