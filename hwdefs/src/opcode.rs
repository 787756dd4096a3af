//! The operations of a send WQE.

codes! {
    /// The operation of a send WQE.
    Opcode {
        /// Does nothing; signalled, it retires the WQEs before it.
        NOP = 0x00, "NOP";
        /// A send that invalidates a key at the responder.
        SEND_INVAL = 0x01, "SEND_INVAL";
        /// Writes the peer's memory.
        RDMA_WRITE = 0x08, "RDMA_WRITE";
        /// Writes the peer's memory and consumes a receive, which reports the immediate.
        RDMA_WRITE_IMM = 0x09, "RDMA_WRITE_IMM";
        /// Fills the peer's next receive.
        SEND = 0x0a, "SEND";
        /// A send that also carries an immediate.
        SEND_IMM = 0x0b, "SEND_IMM";
        /// TCP segmentation offload.
        TSO = 0x0e, "TSO";
        /// Stalls the queue until a CQ has produced a given entry.
        WAIT = 0x0f, "WAIT";
        /// Reads the peer's memory.
        RDMA_READ = 0x10, "RDMA_READ";
        /// A compare-and-swap of 8 bytes.
        ATOMIC_CS = 0x11, "ATOMIC_CS";
        /// A fetch-and-add of 8 bytes.
        ATOMIC_FA = 0x12, "ATOMIC_FA";
        /// A compare-and-swap of the bits that a mask selects.
        ATOMIC_MASKED_CS = 0x14, "ATOMIC_MASKED_CS";
        /// A fetch-and-add of the fields that a mask delimits.
        ATOMIC_MASKED_FA = 0x15, "ATOMIC_MASKED_FA";
        /// Lets a managed receive queue advance.
        RECV_ENABLE = 0x16, "RECV_ENABLE";
        /// Lets a managed send queue advance.
        SEND_ENABLE = 0x17, "SEND_ENABLE";
        /// User-mode memory registration: changes a key.
        UMR = 0x25, "UMR";
        /// Changes a tag-matching list.
        TAG_MATCHING = 0x28, "TAG_MATCHING";
        /// Several Ethernet frames in one WQE.
        ENHANCED_MPSW = 0x29, "ENHANCED_MPSW";
    }
}

impl Opcode {
    /// Returns whether the WQE has a remote-address segment.
    #[inline]
    pub const fn has_raddr(self) -> bool {
        matches!(self, Self::RDMA_WRITE | Self::RDMA_WRITE_IMM | Self::RDMA_READ)
            || self.is_atomic()
            || self.is_masked_atomic()
    }

    /// Returns whether this is a plain 8-byte atomic, whose WQE has an
    /// [`AtomicSeg`](crate::AtomicSeg).
    #[inline]
    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::ATOMIC_CS | Self::ATOMIC_FA)
    }

    /// Returns whether the WQE has the operands of a [`MaskedAtomic`](crate::MaskedAtomic).
    #[inline]
    pub const fn is_masked_atomic(self) -> bool {
        matches!(self, Self::ATOMIC_MASKED_CS | Self::ATOMIC_MASKED_FA)
    }

    /// Returns whether the control segment's last word is an immediate for the peer.
    #[inline]
    pub const fn has_immediate(self) -> bool {
        matches!(self, Self::RDMA_WRITE_IMM | Self::SEND_IMM)
    }
}
