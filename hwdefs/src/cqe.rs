//! Completion queue entries.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Be16, Be32, Be64, Opcode, QUEUE_NUMBER_MASK, Syndrome};

codes! {
    /// The opcode of a CQE, which says what the CQE reports.
    CqeOpcode {
        /// A send WQE succeeded.
        REQ = 0, "REQ";
        /// A write with immediate consumed a receive.
        RESP_WRITE_IMM = 1, "RESP_WRITE_IMM";
        /// A send arrived.
        RESP_SEND = 2, "RESP_SEND";
        /// A send with immediate arrived.
        RESP_SEND_IMM = 3, "RESP_SEND_IMM";
        /// A send with invalidate arrived.
        RESP_SEND_INVAL = 4, "RESP_SEND_INVAL";
        /// The CQ moves to a new buffer.
        RESIZE_CQ = 5, "RESIZE_CQ";
        /// A tag-matching list operation ended.
        NO_PACKET = 6, "NO_PACKET";
        /// A key found a signature error.
        SIG_ERR = 12, "SIG_ERR";
        /// A send WQE failed.
        REQ_ERR = 13, "REQ_ERR";
        /// A receive failed.
        RESP_ERR = 14, "RESP_ERR";
        /// The device has never written this entry.
        INVALID = 15, "INVALID";
    }
}

impl CqeOpcode {
    /// Returns whether this reports a receive that succeeded.
    #[inline(always)]
    pub const fn is_receive(self) -> bool {
        self.0 >= Self::RESP_WRITE_IMM.0 && self.0 <= Self::RESP_SEND_INVAL.0
    }

    /// Returns whether the CQE is an [`ErrCqe`].
    #[inline(always)]
    pub const fn is_error(self) -> bool {
        matches!(self, Self::REQ_ERR | Self::RESP_ERR)
    }
}

/// The format bits of a CQE, which say where its data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CqeFormat {
    /// The data is in the WQE's own scatter list.
    Plain = 0,
    /// The data is in the first 32 bytes of the CQE proper.
    Scatter32 = 1,
    /// The data is in the first half of a 128-byte entry.
    Scatter64 = 2,
    /// The entry opens a run of compressed CQEs.
    Compressed = 3,
}

/// The last byte of a CQE, which the device writes last and software reads first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct OpOwn(pub u8);

impl OpOwn {
    /// The byte of an entry that the device has never written.
    pub const FRESH: Self = Self::new(CqeOpcode::INVALID, CqeFormat::Plain, false, false);

    /// Packs the byte. `owner` flips each time that the ring wraps.
    #[inline(always)]
    pub const fn new(opcode: CqeOpcode, format: CqeFormat, solicited: bool, owner: bool) -> Self {
        Self(opcode.0 << 4 | (format as u8) << 2 | (solicited as u8) << 1 | owner as u8)
    }

    /// Returns the CQE's opcode.
    #[inline(always)]
    pub const fn opcode(self) -> CqeOpcode {
        CqeOpcode(self.0 >> 4)
    }

    /// Returns the CQE's format, which says where its data is.
    #[inline(always)]
    pub const fn format(self) -> CqeFormat {
        match self.0 >> 2 & 3 {
            0 => CqeFormat::Plain,
            1 => CqeFormat::Scatter32,
            2 => CqeFormat::Scatter64,
            _ => CqeFormat::Compressed,
        }
    }

    /// Returns whether the sender asked for a solicited event.
    #[inline(always)]
    pub const fn solicited(self) -> bool {
        self.0 & 2 != 0
    }

    /// Returns the owner bit: how often the ring had wrapped when the entry was written, modulo 2.
    #[inline(always)]
    pub const fn owner(self) -> bool {
        self.0 & 1 != 0
    }

    /// Returns whether the entry at consumer index `index`, in a ring of `entries`, belongs to
    /// software.
    ///
    /// A fresh entry already has the owner bit of the first pass, so the opcode is tested too.
    #[inline(always)]
    pub const fn is_ready(self, index: u32, entries: u32) -> bool {
        self.owner() == (index & entries != 0) && self.opcode().0 != CqeOpcode::INVALID.0
    }

    /// Returns the same byte with another format.
    #[inline]
    #[must_use]
    pub const fn with_format(self, format: CqeFormat) -> Self {
        Self(self.0 & !0x0c | (format as u8) << 2)
    }

    /// Returns the same byte with another owner bit.
    #[inline]
    #[must_use]
    pub const fn with_owner(self, owner: bool) -> Self {
        Self(self.0 & !1 | owner as u8)
    }
}

layout! {
    /// The 64-byte CQE (`mlx5_cqe64`). With [`CqeFormat::Scatter32`], data overlays every field
    /// before `srqn_uidx`.
    ///
    /// ```
    /// use mlx5_hwdefs::{Cqe, CqeOpcode};
    ///
    /// let mut bytes = [0; 64];
    /// bytes[44..48].copy_from_slice(&512u32.to_be_bytes());
    /// bytes[56..].copy_from_slice(&[0x00, 0x00, 0x01, 0x2a, 0x00, 0x07, 0x00, 0x20]);
    /// let cqe = Cqe::from_bytes(bytes);
    /// assert_eq!(cqe.op_own.opcode(), CqeOpcode::RESP_SEND);
    /// assert_eq!((cqe.qpn(), cqe.wqe_counter.get(), cqe.byte_cnt.get()), (0x12a, 7, 512));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[doc(alias = "mlx5_cqe64")]
    Cqe[64] {
        /// Bytes that only offloads use.
        reserved0 @ 0: [u8; 17],
        /// The destination path bits of a datagram.
        ml_path @ 17: u8,
        /// Bytes that only offloads use.
        reserved1 @ 18: [u8; 4],
        /// The source LID.
        slid @ 22: Be16,
        /// GRH present (bits 29:28), SL or RoCE packet type (27:24) and source QP (23:0).
        flags_rqpn @ 24: Be32,
        /// The checksum verdicts of an Ethernet frame.
        hds_ip_ext @ 28: u8,
        /// The header types of an Ethernet frame.
        l4_hdr_type_etc @ 29: u8,
        /// The VLAN tag of an Ethernet frame.
        vlan_info @ 30: Be16,
        /// The SRQ number (CQE version 0) or libmlx5's user index (version 1).
        srqn_uidx @ 32: Be32,
        /// The immediate, the invalidated key or the P_Key index.
        imm_inval_pkey @ 36: Be32,
        /// The offload that the CQE is for: 1 for tag matching.
        app @ 40: u8,
        /// The tag-matching event.
        app_op @ 41: u8,
        /// The tag-matching entry.
        app_info @ 42: Be16,
        /// Bytes received or read. Other requests leave it undefined.
        byte_cnt @ 44: Be32,
        /// The time of the completion in the device's clock cycles, which
        /// [`ClockInfo`](crate::ClockInfo) converts.
        timestamp @ 48: Be64,
        /// The send WQE's opcode (8 bits) and the QP number (24).
        sop_drop_qpn @ 56: Be32,
        /// The index of the send WQE's first WQEBB, or of the receive entry.
        wqe_counter @ 60: Be16,
        /// The CQE's signature, which is zero unless signatures are on.
        signature @ 62: u8,
        /// The CQE's opcode, format and owner bit.
        op_own @ 63: OpOwn,
    }
}

impl Cqe {
    /// The most bytes that [`CqeFormat::Scatter32`] holds: all those before `srqn_uidx`.
    pub const SCATTER32_BYTES: usize = memoffset::offset_of!(Cqe, srqn_uidx);

    /// Returns the number of the QP whose request completed.
    #[inline(always)]
    pub const fn qpn(&self) -> u32 {
        self.sop_drop_qpn.get() & QUEUE_NUMBER_MASK
    }

    /// Returns the opcode of the send WQE that completed.
    #[inline(always)]
    pub const fn wqe_opcode(&self) -> Opcode {
        Opcode((self.sop_drop_qpn.get() >> 24) as u8)
    }

    /// Returns the QP that sent a datagram.
    #[inline(always)]
    pub const fn source_qpn(&self) -> u32 {
        self.flags_rqpn.get() & QUEUE_NUMBER_MASK
    }

    /// Returns a datagram's service level on InfiniBand; on RoCE, its packet type.
    #[inline(always)]
    pub const fn sl(&self) -> u8 {
        (self.flags_rqpn.get() >> 24 & 0xf) as u8
    }

    /// Returns whether a datagram came with a GRH.
    #[inline(always)]
    pub const fn has_grh(&self) -> bool {
        self.flags_rqpn.get() >> 28 & 3 != 0
    }

    /// Returns the key that a send with invalidate freed.
    #[inline(always)]
    pub const fn invalidated_key(&self) -> Option<u32> {
        match self.op_own.opcode() {
            CqeOpcode::RESP_SEND_INVAL => Some(self.imm_inval_pkey.get()),
            _ => None,
        }
    }

    /// Returns the same bytes as an error CQE, if the opcode says that it is one.
    #[inline]
    pub const fn error(&self) -> Option<ErrCqe> {
        if self.op_own.opcode().is_error() {
            Some(ErrCqe::from_bytes(self.to_bytes()))
        } else {
            None
        }
    }
}

impl fmt::Display for Cqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(error) = self.error() {
            return error.fmt(f);
        }
        let (opcode, format) = (self.op_own.opcode(), self.op_own.format());
        let (owner, bytes) = (u8::from(self.op_own.owner()), self.byte_cnt.get());
        if format == CqeFormat::Compressed {
            return write!(f, "{opcode} compressed count={bytes} owner={owner}");
        }
        write!(f, "{opcode} qpn={:#x} wqe_counter={}", self.qpn(), self.wqe_counter.get())?;
        if opcode == CqeOpcode::REQ {
            write!(f, " wqe={}", self.wqe_opcode())?;
        }
        if opcode.is_receive() || opcode == CqeOpcode::REQ && self.wqe_opcode() == Opcode::RDMA_READ
        {
            write!(f, " bytes={bytes}")?;
        }
        if matches!(opcode, CqeOpcode::RESP_SEND_IMM | CqeOpcode::RESP_WRITE_IMM) {
            write!(f, " imm={:#x}", self.imm_inval_pkey.get())?;
        }
        if let Some(key) = self.invalidated_key() {
            write!(f, " invalidated={key:#x}")?;
        }
        match self.tm_event() {
            Some(event) if event.names_tag() => {
                write!(f, " {event} entry={}", self.app_info.get())?
            }
            Some(event) => write!(f, " {event}")?,
            None => {}
        }
        match format {
            CqeFormat::Scatter32 | CqeFormat::Scatter64 => f.write_str(" data-in-CQE")?,
            _ if opcode.is_receive() && self.source_qpn() != 0 => {
                write!(f, " from qpn={:#x} lid={:#x}", self.source_qpn(), self.slid.get())?;
            }
            _ => {}
        }
        if self.op_own.solicited() {
            f.write_str(" solicited")?;
        }
        write!(f, " owner={owner}")
    }
}

layout! {
    /// The last 8 bytes of any CQE: all that a poller needs to retire a send, in one load.
    CqeTail[8] {
        /// The send WQE's opcode (8 bits) and the QP number (24).
        sop_drop_qpn @ 0: Be32,
        /// The index of the send WQE's first WQEBB, or of the receive entry.
        wqe_counter @ 4: Be16,
        /// The CQE's signature, which is zero unless signatures are on.
        signature @ 6: u8,
        /// The CQE's opcode, format and owner bit.
        op_own @ 7: OpOwn,
    }
}

impl CqeTail {
    /// Where the tail lies in the CQE.
    pub const OFFSET: usize = memoffset::offset_of!(Cqe, sop_drop_qpn);

    /// Returns the number of the QP whose request completed.
    #[inline(always)]
    pub const fn qpn(&self) -> u32 {
        self.sop_drop_qpn.get() & QUEUE_NUMBER_MASK
    }
}

layout! {
    /// A CQE whose opcode is [`CqeOpcode::REQ_ERR`] or [`CqeOpcode::RESP_ERR`] (`mlx5_err_cqe`).
    #[doc(alias = "mlx5_err_cqe")]
    ErrCqe[64] {
        /// Reserved, with undefined contents.
        reserved0 @ 0: [u8; 32],
        /// The SRQ number (CQE version 0) or libmlx5's user index (version 1).
        srqn_uidx @ 32: Be32,
        /// Reserved, with undefined contents.
        reserved1 @ 36: [u8; 16],
        /// The hardware's own code, whose meaning is not published.
        hw_syndrome @ 52: u8,
        /// The kind of `hw_syndrome`.
        hw_syndrome_type @ 53: u8,
        /// The vendor's code, whose meaning is not published.
        vendor_syndrome @ 54: u8,
        /// The cause of the failure.
        syndrome @ 55: Syndrome,
        /// The send WQE's opcode (8 bits) and the QP number (24).
        sop_drop_qpn @ 56: Be32,
        /// The index of the send WQE's first WQEBB, or of the receive entry.
        wqe_counter @ 60: Be16,
        /// The CQE's signature, which is zero unless signatures are on.
        signature @ 62: u8,
        /// The CQE's opcode, format and owner bit.
        ///
        /// The format bits mean nothing in an error CQE.
        op_own @ 63: OpOwn,
    }
}

impl From<ErrCqe> for Cqe {
    #[inline]
    fn from(error: ErrCqe) -> Self {
        Self::from_bytes(error.to_bytes())
    }
}

impl fmt::Display for ErrCqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cqe, opcode) = (Cqe::from(*self), self.op_own.opcode());
        write!(f, "{opcode} qpn={:#x} wqe_counter={}", cqe.qpn(), self.wqe_counter.get())?;
        if opcode == CqeOpcode::REQ_ERR {
            write!(f, " wqe={}", cqe.wqe_opcode())?;
        }
        write!(
            f,
            " syndrome={:#04x} ({}) vendor_syndrome={:#04x} owner={}",
            self.syndrome.0,
            self.syndrome.name().unwrap_or("unknown"),
            self.vendor_syndrome,
            u8::from(self.op_own.owner()),
        )
    }
}
