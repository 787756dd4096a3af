//! Tag matching: the headers of a message, the WQE that changes the list, and the CQEs of both.

use core::fmt;

use crate::wqe::take;
use crate::{Be16, Be32, Be64, Cqe, CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, DecodeError, Opcode};

codes! {
    /// The first byte of a message to a tag-matching SRQ.
    TmhOp {
        /// The rest of the message is not looked at.
        NO_TAG = 0, "NO_TAG";
        /// A [`Tmh`] and an [`Rvh`], which says where to read the data.
        RENDEZVOUS = 1, "RENDEZVOUS";
        /// The headers of a rendezvous, sent back once its data has been read.
        FINISHED = 2, "FINISHED";
        /// A [`Tmh`] and the data.
        EAGER = 3, "EAGER";
    }
}

layout! {
    /// The tag-matching header, which starts a tagged message (`ibv_tmh`).
    #[doc(alias = "ibv_tmh")]
    Tmh[16] {
        /// The kind of message.
        opcode @ 0: TmhOp,
        /// Reserved, and always zero.
        reserved @ 1: [u8; 3],
        /// The sender's own word, which the device passes on.
        app_ctx @ 4: Be32,
        /// The message's tag.
        tag @ 8: Be64,
    }
}

impl Tmh {
    /// Builds a tag-matching header.
    #[inline]
    pub const fn new(opcode: TmhOp, app_ctx: u32, tag: u64) -> Self {
        Self { opcode, reserved: [0; 3], app_ctx: Be32::new(app_ctx), tag: Be64::new(tag) }
    }

    /// Returns the header at the start of `message`, if that is long enough.
    #[inline]
    pub fn parse(message: &[u8]) -> Option<Self> {
        message.first_chunk().copied().map(Self::from_bytes)
    }
}

layout! {
    /// The rendezvous header: the sender's memory, for the receiver to read (`ibv_rvh`).
    #[doc(alias = "ibv_rvh")]
    Rvh[16] {
        /// The address, as the sender registered it.
        va @ 0: Be64,
        /// The rkey of the sender's memory region.
        rkey @ 8: Be32,
        /// The length in bytes.
        len @ 12: Be32,
    }
}

layout! {
    /// The two headers that start a rendezvous request, and are all of a "finished" message.
    Rendezvous[32] {
        /// The tag-matching header, which has the tag.
        tmh @ 0: Tmh,
        /// The rendezvous header, which says where the data is.
        rvh @ 16: Rvh,
    }
}

impl Rendezvous {
    /// Builds a rendezvous request to read `len` bytes at `va`.
    #[inline]
    pub const fn new(app_ctx: u32, tag: u64, va: u64, rkey: u32, len: u32) -> Self {
        let rvh = Rvh { va: Be64::new(va), rkey: Be32::new(rkey), len: Be32::new(len) };
        Self { tmh: Tmh::new(TmhOp::RENDEZVOUS, app_ctx, tag), rvh }
    }

    /// Returns the request at the start of `message`, if it is a whole one.
    #[inline]
    pub fn parse(message: &[u8]) -> Option<Self> {
        let headers = Self::from_bytes(*message.first_chunk()?);
        (headers.tmh.opcode == TmhOp::RENDEZVOUS).then_some(headers)
    }

    /// Returns the answer to this request.
    #[inline]
    #[must_use]
    pub const fn finished(self) -> Self {
        Self { tmh: Tmh { opcode: TmhOp::FINISHED, ..self.tmh }, ..self }
    }
}

codes! {
    /// The operation of a [`TmSeg`] on the tag list. The operation is the upper half of the byte.
    TmOp {
        /// Only reports the count.
        NOP = 0x00, "NOP";
        /// Adds a tag at the end.
        APPEND = 0x10, "APPEND";
        /// Takes a tag out.
        REMOVE = 0x20, "REMOVE";
    }
}

flags! {
    /// The flags byte of a [`TmSeg`].
    TmFlags: u8 {
        /// `sw_cnt` is valid.
        const COUNT = 0x40;
        /// Write a CQE. The control segment's own flag stays clear.
        const SIGNALED = 0x80;
    }
}

layout! {
    /// The segment of a list operation (`mlx5_wqe_tm_seg`).
    #[doc(alias = "mlx5_wqe_tm_seg")]
    TmSeg[32] {
        /// The operation on the tag list.
        opcode @ 0: TmOp,
        /// Whether the operation asks for a CQE, and reports a count.
        flags @ 1: TmFlags,
        /// The entry to remove. In an append, the entry that the *next* append will fill.
        index @ 2: Be16,
        /// Reserved, and ignored by the device.
        reserved0 @ 4: [u8; 2],
        /// The unexpected messages that software has handled.
        sw_cnt @ 6: Be16,
        /// Reserved, and ignored by the device.
        reserved1 @ 8: [u8; 8],
        /// What an incoming tag must be, under the mask.
        append_tag @ 16: Be64,
        /// The bits of an incoming tag that count.
        append_mask @ 24: Be64,
    }
}

/// A list operation: all of an [`Opcode::TAG_MATCHING`] WQE after its control segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TmWqe {
    /// The segment that describes the operation.
    pub seg: TmSeg,
    /// The buffer of an append, which is [`DataSeg::TERMINATOR`] if it is empty.
    pub buffer: Option<DataSeg>,
}

impl TmWqe {
    /// Returns an operation that changes nothing.
    #[inline]
    pub fn nop() -> Self {
        Self { seg: TmSeg::default(), buffer: None }
    }

    /// Fills the free entry that the last append named, and names `next` for the one after.
    #[inline]
    pub fn append(next: u16, tag: u64, mask: u64, buffer: DataSeg) -> Self {
        let (append_tag, append_mask) = (Be64::new(tag), Be64::new(mask));
        let seg = TmSeg { opcode: TmOp::APPEND, append_tag, append_mask, ..Self::remove(next).seg };
        Self { seg, buffer: Some(buffer) }
    }

    /// Takes entry `index` out.
    #[inline]
    pub fn remove(index: u16) -> Self {
        let seg = TmSeg { opcode: TmOp::REMOVE, index: Be16::new(index), ..TmSeg::default() };
        Self { seg, buffer: None }
    }

    /// Returns the same operation, asking for a CQE and reporting `count` unexpected messages as
    /// handled.
    #[inline]
    #[must_use]
    pub fn reporting(self, count: u16) -> Self {
        let flags = TmFlags::SIGNALED | TmFlags::COUNT;
        Self { seg: TmSeg { flags, sw_cnt: Be16::new(count), ..self.seg }, ..self }
    }

    /// Returns the WQEBB that QP `qpn` posts at producer count `index`, and the ds of it that are
    /// used.
    #[inline]
    pub fn encode(&self, index: u16, qpn: u32) -> ([[u8; DS_BYTES]; 4], usize) {
        let ds = 3 + u8::from(self.buffer.is_some());
        let ctrl = CtrlSeg::new(Opcode::TAG_MATCHING, index, qpn, ds, CtrlFlags::empty(), 0);
        let [first, second]: [[u8; DS_BYTES]; 2] = zerocopy::transmute!(self.seg);
        ([ctrl.to_bytes(), first, second, self.buffer.unwrap_or_default().to_bytes()], ds.into())
    }

    pub(crate) fn take(rest: &mut &[u8]) -> Result<Self, DecodeError> {
        let seg = TmSeg::from_bytes(take(rest)?);
        let buffer = (seg.opcode == TmOp::APPEND).then(|| take(rest)).transpose()?;
        Ok(Self { seg, buffer: buffer.map(DataSeg::from_bytes) })
    }
}

impl fmt::Display for TmWqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TmSeg { opcode, flags, index, sw_cnt, append_tag, append_mask, .. } = self.seg;
        write!(f, "list {opcode}")?;
        match opcode {
            TmOp::APPEND => {
                write!(f, " tag={append_tag:?} mask={append_mask:?} next={}", index.get())?;
            }
            TmOp::REMOVE => write!(f, " entry={}", index.get())?,
            _ => {}
        }
        if flags.contains(TmFlags::COUNT) {
            write!(f, " count={}", sw_cnt.get())?;
        }
        if flags.contains(TmFlags::SIGNALED) {
            f.write_str(" signaled")?;
        }
        self.buffer.iter().try_for_each(|buffer| write!(f, " {buffer}"))
    }
}

codes! {
    /// The event that a tag-matching CQE reports.
    TmEvent {
        /// A tag matched, and a second CQE will follow.
        CONSUMED = 0x1, "CONSUMED";
        /// The data of an earlier match is in its buffer.
        EXPECTED = 0x2, "EXPECTED";
        /// A tagged message matched nothing, and is in an SRQ entry with its headers.
        UNEXPECTED = 0x3, "UNEXPECTED";
        /// A message without a tag is in an SRQ entry.
        NO_TAG = 0x4, "NO_TAG";
        /// An append ended.
        APPEND = 0x5, "APPEND";
        /// A remove ended.
        REMOVE = 0x6, "REMOVE";
        /// A no-op ended.
        NOP = 0x7, "NOP";
        /// A tag matched a rendezvous that is left to software, and a second CQE will follow.
        CONSUMED_SW_RENDEZVOUS = 0x9, "CONSUMED_SW_RENDEZVOUS";
        /// A tag matched, and the data is in its buffer.
        CONSUMED_MSG = 0xa, "CONSUMED_MSG";
        /// A tag matched, and its buffer holds the headers of a rendezvous for software to finish.
        CONSUMED_MSG_SW_RENDEZVOUS = 0xb, "CONSUMED_MSG_SW_RENDEZVOUS";
        /// The data of a match will not come.
        CANCELED = 0xc, "CANCELED";
    }
}

impl TmEvent {
    /// Returns whether the event reports a new match, and so carries the message's [`Tmh`].
    #[inline]
    pub const fn is_match(self) -> bool {
        matches!(
            self,
            Self::CONSUMED
                | Self::CONSUMED_SW_RENDEZVOUS
                | Self::CONSUMED_MSG
                | Self::CONSUMED_MSG_SW_RENDEZVOUS
        )
    }

    /// Returns whether the event names an entry of the list, in `app_info`.
    #[inline]
    pub const fn names_tag(self) -> bool {
        self.is_match() || matches!(self, Self::EXPECTED | Self::CANCELED)
    }
}

layout! {
    /// The start of a list operation's CQE (`mlx5_tm_cqe`).
    #[doc(alias = "mlx5_tm_cqe")]
    TmCqe[16] {
        /// The top bit is set on success.
        success @ 0: Be32,
        /// The unexpected messages that the device has counted.
        hw_phase_cnt @ 4: Be16,
        /// Reserved, with undefined contents.
        reserved @ 6: [u8; 10],
    }
}

impl TmCqe {
    const SUCCESS: u32 = 1 << 31;

    /// Builds the result of a list operation.
    #[inline]
    pub const fn new(succeeded: bool, phase: u16) -> Self {
        let success = Be32::new(if succeeded { Self::SUCCESS } else { 0 });
        Self { success, hw_phase_cnt: Be16::new(phase), reserved: [0; 10] }
    }

    /// Returns whether the list operation succeeded.
    ///
    /// A remove fails when a message has taken its tag first.
    #[inline]
    pub const fn succeeded(&self) -> bool {
        self.success.get() & Self::SUCCESS != 0
    }
}

impl Cqe {
    const APP_TAG_MATCHING: u8 = 1;

    /// Returns what the CQE reports, if it comes from a tag-matching SRQ and is no error.
    #[inline]
    pub const fn tm_event(&self) -> Option<TmEvent> {
        if self.app == Self::APP_TAG_MATCHING && !self.op_own.opcode().is_error() {
            Some(TmEvent(self.app_op))
        } else {
            None
        }
    }

    /// Returns the header of the message, if the event [is a match](TmEvent::is_match).
    #[inline]
    pub fn tmh(&self) -> Tmh {
        Tmh::from_bytes(self.start())
    }

    /// Returns the result, if the event is that of a list operation.
    #[inline]
    pub fn tm_cqe(&self) -> TmCqe {
        TmCqe::from_bytes(self.start())
    }

    #[inline]
    fn start(&self) -> [u8; DS_BYTES] {
        let [start, ..]: [[u8; DS_BYTES]; 4] = zerocopy::transmute!(*self);
        start
    }

    /// Returns the same CQE reporting `event`, and starting with the bytes of a [`Tmh`] or a
    /// [`TmCqe`].
    #[inline]
    #[must_use]
    pub fn with_tm_event(self, event: TmEvent, start: [u8; DS_BYTES]) -> Self {
        let mut bytes = Self { app: Self::APP_TAG_MATCHING, app_op: event.0, ..self }.to_bytes();
        bytes[..DS_BYTES].copy_from_slice(&start);
        Self::from_bytes(bytes)
    }
}
