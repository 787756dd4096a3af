//! The 16-byte segments that WQEs are made of.

use core::fmt;

use crate::{Be16, Be32, Be64, DS_BYTES, MAX_DS, Opcode, QUEUE_NUMBER_MASK};

flags! {
    /// The flags byte of a control segment: fence mode, completion mode and solicited event.
    CtrlFlags: u8 {
        /// The responder's CQE raises a solicited event.
        const SOLICITED = 0x02;
        /// Write a CQE on success too.
        const SIGNALED = 0x08;
        /// Wait for earlier key changes.
        const SMALL_FENCE = 0x20;
        /// Wait for earlier reads, atomics and key changes: what `IBV_SEND_FENCE` means.
        const FENCE = 0x80;
    }
}

layout! {
    /// The first segment of every send WQE (`mlx5_wqe_ctrl_seg`).
    #[doc(alias = "mlx5_wqe_ctrl_seg")]
    CtrlSeg[16] {
        /// Opcode modifier (8 bits), WQE index (16) and opcode (8).
        opmod_idx_opcode @ 0: Be32,
        /// QP number (24 bits) and size in ds (8).
        qpn_ds @ 4: Be32,
        /// The WQE's signature, which is zero unless signatures are on.
        signature @ 8: u8,
        /// The stream of a DC initiator.
        dci_stream @ 9: [u8; 2],
        /// Fence, completion mode and solicited event.
        flags @ 11: CtrlFlags,
        /// The immediate, or the key to invalidate or change.
        imm @ 12: Be32,
    }
}

impl CtrlSeg {
    /// Builds a control segment, as `mlx5dv_set_ctrl_seg` does. `index` is the producer counter,
    /// not reduced to the ring's size.
    #[doc(alias = "mlx5dv_set_ctrl_seg")]
    #[inline(always)]
    pub const fn new(
        opcode: Opcode,
        index: u16,
        qpn: u32,
        ds: u8,
        flags: CtrlFlags,
        imm: u32,
    ) -> Self {
        Self {
            opmod_idx_opcode: Be32::new((index as u32) << 8 | opcode.0 as u32),
            qpn_ds: Be32::new(qpn << 8 | ds as u32),
            signature: 0,
            dci_stream: [0; 2],
            flags,
            imm: Be32::new(imm),
        }
    }

    /// Returns the same segment with an opcode modifier.
    #[inline(always)]
    #[must_use]
    pub const fn with_opmod(mut self, opmod: u8) -> Self {
        let rest = self.opmod_idx_opcode.get() & 0x00ff_ffff;
        self.opmod_idx_opcode = Be32::new((opmod as u32) << 24 | rest);
        self
    }

    /// Returns the WQE's opcode.
    #[inline]
    pub const fn opcode(&self) -> Opcode {
        Opcode(self.opmod_idx_opcode.get() as u8)
    }

    /// Returns the opcode modifier.
    #[inline]
    pub const fn opmod(&self) -> u8 {
        (self.opmod_idx_opcode.get() >> 24) as u8
    }

    /// Returns the producer counter at this WQE's first WQEBB.
    #[inline]
    pub const fn index(&self) -> u16 {
        (self.opmod_idx_opcode.get() >> 8) as u16
    }

    /// Returns the number of the QP that posts the WQE.
    #[inline]
    pub const fn qpn(&self) -> u32 {
        self.qpn_ds.get() >> 8 & QUEUE_NUMBER_MASK
    }

    /// Returns the WQE's size in ds, this segment included.
    #[inline]
    pub const fn ds(&self) -> usize {
        self.qpn_ds.get() as usize & MAX_DS
    }
}

impl fmt::Display for CtrlSeg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (opcode, qpn, index, ds) = (self.opcode(), self.qpn(), self.index(), self.ds());
        write!(f, "{opcode} qpn={qpn:#x} index={index} ds={ds}")?;
        if self.opmod() != 0 {
            write!(f, " opmod={:#x}", self.opmod())?;
        }
        if !self.flags.is_empty() {
            write!(f, " flags={}", self.flags)?;
        }
        if matches!(opcode, Opcode::SEND_INVAL | Opcode::UMR) {
            write!(f, " key={:#x}", self.imm.get())?;
        } else if opcode.has_immediate() || self.imm.get() != 0 {
            write!(f, " imm={:#x}", self.imm.get())?;
        }
        Ok(())
    }
}

layout! {
    /// The remote-address segment (`mlx5_wqe_raddr_seg`): where in the peer's memory a WRITE, READ
    /// or atomic acts.
    #[doc(alias = "mlx5_wqe_raddr_seg")]
    RaddrSeg[16] {
        /// The address, as the peer registered it.
        addr @ 0: Be64,
        /// The rkey of the peer's memory region.
        rkey @ 8: Be32,
        /// Reserved, and always zero.
        reserved @ 12: Be32,
    }
}

impl RaddrSeg {
    /// Builds a remote-address segment.
    #[inline(always)]
    pub const fn new(addr: u64, rkey: u32) -> Self {
        Self { addr: Be64::new(addr), rkey: Be32::new(rkey), reserved: Be32::new(0) }
    }
}

impl fmt::Display for RaddrSeg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "remote addr={:#x} rkey={:#x}", self.addr.get(), self.rkey.get())
    }
}

layout! {
    /// A pointer to registered memory: one entry of a gather or scatter list (`mlx5_wqe_data_seg`).
    #[doc(alias = "mlx5_wqe_data_seg")]
    DataSeg[16] {
        /// The length of the data, in bytes. Zero means 2 GiB, and the top bit marks an
        /// [`InlineSeg`] instead.
        byte_count @ 0: Be32,
        /// The lkey of the memory region.
        lkey @ 4: Be32,
        /// The address, as it was registered.
        addr @ 8: Be64,
    }
}

impl DataSeg {
    /// Ends a receive's scatter list when it is shorter than the queue's stride.
    pub const TERMINATOR: Self = Self::new(0, 0, 0x100);

    /// Builds a data segment, as `mlx5dv_set_data_seg` does. `len` must lie between 1 and 2^31 - 1.
    #[doc(alias = "mlx5dv_set_data_seg")]
    #[inline(always)]
    pub const fn new(addr: u64, len: u32, lkey: u32) -> Self {
        Self { byte_count: Be32::new(len), lkey: Be32::new(lkey), addr: Be64::new(addr) }
    }

    /// Returns whether this segment ends a scatter list.
    #[inline]
    pub const fn is_terminator(&self) -> bool {
        self.lkey.get() == Self::TERMINATOR.lkey.get()
    }

    /// Returns the bytes that the device takes this segment to cover.
    #[inline]
    pub const fn bytes(&self) -> u32 {
        match self.byte_count.get() & !InlineSeg::MARK {
            0 => 1 << 31,
            len => len,
        }
    }
}

impl fmt::Display for DataSeg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_terminator() {
            return f.write_str("end of list");
        }
        write!(
            f,
            "data addr={:#x} len={} lkey={:#x}",
            self.addr.get(),
            self.bytes(),
            self.lkey.get()
        )
    }
}

layout! {
    /// The word before inline data (`mlx5_wqe_inl_data_seg`). The bytes follow at once, padded to a
    /// whole ds.
    #[doc(alias = "mlx5_wqe_inl_data_seg")]
    InlineSeg[4] {
        /// The length, with the top bit set.
        byte_count @ 0: Be32,
    }
}

impl InlineSeg {
    const MARK: u32 = 1 << 31;
    /// The longest length that the word can hold.
    pub const MAX_LEN: usize = 0x3ff;

    /// Returns the header of `len` inline bytes.
    #[inline(always)]
    pub const fn new(len: u32) -> Self {
        Self { byte_count: Be32::new(Self::MARK | len) }
    }

    /// Returns the number of bytes that follow, or `None` if this word starts a [`DataSeg`].
    #[inline]
    pub const fn bytes(&self) -> Option<usize> {
        match self.byte_count.get() {
            word if word & Self::MARK == 0 => None,
            word => Some((word & !Self::MARK) as usize),
        }
    }

    /// Returns the ds that `len` inline bytes take, this header included.
    #[inline(always)]
    pub const fn ds(len: usize) -> usize {
        (size_of::<Self>() + len).div_ceil(DS_BYTES)
    }
}

layout! {
    /// The operands of an 8-byte atomic (`mlx5_wqe_atomic_seg`).
    #[doc(alias = "mlx5_wqe_atomic_seg")]
    AtomicSeg[16] {
        /// The value to swap in, or to add.
        swap_add @ 0: Be64,
        /// The value to compare with.
        compare @ 8: Be64,
    }
}

impl AtomicSeg {
    /// Builds an atomic segment. A fetch-and-add ignores `compare`.
    #[inline(always)]
    pub const fn new(swap_add: u64, compare: u64) -> Self {
        Self { swap_add: Be64::new(swap_add), compare: Be64::new(compare) }
    }
}

impl fmt::Display for AtomicSeg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "atomic swap_add={:#x} compare={:#x}", self.swap_add.get(), self.compare.get())
    }
}

layout! {
    /// The first segment of an SRQ entry: the link that the device follows to the next
    /// (`mlx5_wqe_srq_next_seg`).
    #[doc(alias = "mlx5_wqe_srq_next_seg")]
    SrqNextSeg[16] {
        /// Reserved, and always zero.
        reserved0 @ 0: [u8; 2],
        /// The index of the next entry.
        next_wqe_index @ 2: Be16,
        /// The entry's signature, which is zero unless signatures are on.
        signature @ 4: u8,
        /// Reserved, and always zero.
        reserved1 @ 5: [u8; 11],
    }
}

impl SrqNextSeg {
    /// Builds the link to SRQ entry `next`.
    #[inline(always)]
    pub const fn new(next: u16) -> Self {
        Self {
            reserved0: [0; 2],
            next_wqe_index: Be16::new(next),
            signature: 0,
            reserved1: [0; 11],
        }
    }
}
