//! Basic CQE compression: a run of like completions, written as one title and a mini CQE each.
//!
//! A run of N completions takes N slots of the ring. The first is the title: a CQE whose format is
//! [`CqeFormat::Compressed`] and whose byte count is N. Arrays of eight mini CQEs lie 1, 8, 16, 24
//! and so on slots after it, and the device leaves the other slots alone. An array covers its
//! slot's `op_own`, so software must rewrite that byte in every slot before the ring wraps.

use crate::{Be16, Be32, CQE_BYTES, Cqe, CqeFormat, CqeOpcode, QUEUE_NUMBER_MASK};

layout! {
    /// A mini CQE: the fields in which one completion of a compressed run differs from the title.
    MiniCqe[8] {
        /// For a receive, the hash or the checksum, as chosen when the CQ was made. For a send,
        /// the WQE's 16-bit counter and then its opcode.
        info @ 0: Be32,
        /// The completion's byte count.
        byte_cnt @ 4: Be32,
    }
}

impl MiniCqe {
    /// The mini CQEs in one array, which fills a CQE.
    pub const PER_ARRAY: u32 = (CQE_BYTES / size_of::<Self>()) as u32;

    /// Returns the mini CQE of a receive.
    #[inline(always)]
    pub const fn new(info: u32, byte_cnt: u32) -> Self {
        Self { info: Be32::new(info), byte_cnt: Be32::new(byte_cnt) }
    }

    /// Returns where a run's `nth` mini CQE is: the slot, counted from the title's, and the place
    /// in that slot's array.
    #[inline(always)]
    pub const fn position(nth: u32) -> (u32, usize) {
        let within = nth % Self::PER_ARRAY;
        (if nth < Self::PER_ARRAY { 1 } else { nth - within }, within as usize)
    }

    /// Reads a slot as an array.
    #[inline(always)]
    pub const fn array(slot: [u8; CQE_BYTES]) -> [Self; Self::PER_ARRAY as usize] {
        zerocopy::transmute!(slot)
    }
}

impl Cqe {
    /// The fewest completions in a run: the title and the first array take a slot each.
    pub const MIN_RUN: u32 = 2;

    /// Returns the number of completions, and of slots, in the run that this CQE opens, if it is a
    /// title.
    #[inline(always)]
    pub const fn run_len(&self) -> Option<u32> {
        match self.op_own.format() {
            CqeFormat::Compressed if !self.op_own.opcode().is_error() => Some(self.byte_cnt.get()),
            _ => None,
        }
    }

    /// Returns the plain CQE of the `nth` completion in this title's run. A send has its counter and
    /// opcode in its mini CQE, and receives count up from the title's counter. The result keeps the
    /// title's owner bit, which is wrong for a slot past the ring's end.
    #[inline]
    #[must_use]
    pub const fn expand(mut self, nth: u32, mini: MiniCqe) -> Self {
        self.byte_cnt = mini.byte_cnt;
        if self.op_own.opcode().0 == CqeOpcode::REQ.0 {
            let [high, low, opcode, _] = mini.info.get().to_be_bytes();
            let qpn = self.sop_drop_qpn.get() & QUEUE_NUMBER_MASK;
            self.wqe_counter = Be16::new(u16::from_be_bytes([high, low]));
            self.sop_drop_qpn = Be32::new((opcode as u32) << 24 | qpn);
        } else {
            self.wqe_counter = Be16::new(self.wqe_counter.get().wrapping_add(nth as u16));
        }
        self.op_own = self.op_own.with_format(CqeFormat::Plain);
        self
    }
}
