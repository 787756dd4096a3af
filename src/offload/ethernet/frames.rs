//! The requests of a raw Ethernet QP.
//!
//! Some devices need a frame's L2 header inside the WQE, and no query reports which do. So the
//! first 18 bytes of a single frame are always inlined.

#![allow(unsafe_code)]

use std::ops::RangeBounds;

use mlx5_hwdefs::{ChecksumFlags, EthSeg, Opcode};

use crate::error::{Operation, PostError};
use crate::memory::{Buffer, Frozen, Refused, Region, Sge, Slice};
use crate::qp::{Chain, Ethernet, QueuePair, Request};
use crate::queue::{Data, Part, Wqe, Writer};

pub(crate) mod kind {
    pub(super) use crate::qp::kind::Payload;

    /// Marks a request of one Ethernet frame.
    #[derive(Debug)]
    pub struct Frame(pub(super) mlx5_hwdefs::ChecksumFlags);

    /// Marks a request of several Ethernet frames in one WQE.
    #[derive(Debug)]
    #[non_exhaustive]
    pub struct Frames {
        pub(super) checksums: mlx5_hwdefs::ChecksumFlags,
    }
}

const L2_BYTES: usize = EthSeg::L2_INLINE_BYTES;
const CHECKSUMS: ChecksumFlags = ChecksumFlags::L3.union(ChecksumFlags::L4);
const TOO_SHORT: PostError =
    PostError::Invalid("a frame, and its first part, must have at least 18 bytes: pad it");

impl<'q> Wqe<'q> {
    #[inline(always)]
    fn frame(writer: Writer<'q>, opcode: Opcode) -> Self {
        writer.start(Operation::Send, opcode, Writer::ANY, &[])
    }

    /// Puts the first bytes of the frame in the Ethernet segment.
    #[inline(always)]
    fn with_header(
        mut self,
        checksums: ChecksumFlags,
        mss: u16,
        header: &[u8],
    ) -> Request<'q, kind::Payload> {
        self.require(header.len() >= L2_BYTES, TOO_SHORT);
        let header = self.ethernet(EthSeg::new(checksums, mss, header.len() as u16), header);
        Request { wqe: self, kind: kind::Payload { header } }
    }

    #[inline(always)]
    fn require_checksums(&mut self) {
        let none = "the device has no checksum offload: see Feature::ChecksumOffload";
        self.require(self.sq.limits.offloads.checksums, PostError::Unsupported(none));
    }
}

macro_rules! frames {
    () => {
        /// Starts one frame, which runs from the destination MAC to just before the FCS.
        #[inline(always)]
        pub fn send_frame(&mut self) -> Request<'_, kind::Frame> {
            let wqe = Wqe::frame(self.writer(), Opcode::SEND);
            Request { wqe, kind: kind::Frame(ChecksumFlags::empty()) }
        }

        /// Starts a TCP packet that the device cuts into frames of `mss` bytes of payload
        /// (`IBV_WR_TSO`). Each frame gets a copy of `headers`, from Ethernet to TCP, with its own
        /// lengths, sequence number and checksums. The QP must be built with
        /// [`tso`](crate::QpBuilder::tso).
        #[doc(alias = "IBV_WR_TSO")]
        #[inline(always)]
        pub fn send_segmented<'q>(
            &'q mut self,
            headers: &'q [u8],
            mss: u16,
        ) -> Request<'q, kind::Payload> {
            let writer = self.writer();
            let max_tso = writer.sq.limits.offloads.max_tso;
            let room = i64::from(max_tso).saturating_add(headers.len() as i64);
            let mut wqe = writer.start(Operation::Send, Opcode::TSO, room, &[]);
            let none = PostError::Unsupported("the QP has no TSO: build it with tso()");
            wqe.require(max_tso != 0, none);
            wqe.require(mss != 0, PostError::Invalid("the MSS must be at least 1"));
            wqe.with_header(CHECKSUMS, mss, headers)
        }

        /// Starts several frames in one WQE, which counts as one request. The QP must be built with
        /// [`multi_packet`](crate::QpBuilder::multi_packet).
        #[inline(always)]
        pub fn send_frames(&mut self) -> Request<'_, kind::Frames> {
            let mut wqe = Wqe::frame(self.writer(), Opcode::ENHANCED_MPSW);
            let none = "the QP has no multi-packet send: build it with multi_packet()";
            wqe.require(wqe.sq.limits.offloads.multi_packet, PostError::Unsupported(none));
            Request { wqe, kind: kind::Frames { checksums: ChecksumFlags::empty() } }
        }
    };
}

impl<R> QueuePair<Ethernet, R> {
    frames!();
}

impl Chain<'_, Ethernet> {
    frames!();
}

impl<'q> Request<'q, kind::Frame> {
    /// Has the device fill in the IPv4 checksum and the TCP or UDP checksum (`IBV_SEND_IP_CSUM`).
    #[doc(alias = "IBV_SEND_IP_CSUM")]
    #[inline(always)]
    pub fn checksums(mut self) -> Self {
        self.wqe.require_checksums();
        Self { kind: kind::Frame(CHECKSUMS), ..self }
    }

    /// Starts the frame with at least 18 inline bytes. The payload that follows is not copied.
    #[inline(always)]
    pub fn header(self, header: &'q [u8]) -> Request<'q, kind::Payload> {
        self.wqe.with_header(self.kind.0, 0, header)
    }

    /// Posts the frame by copying it into the WQE.
    ///
    /// # Errors
    /// As for [every request](Request#errors), [`Invalid`](crate::PostError::Invalid) if the
    /// frame's first part has fewer than 18 bytes, and
    /// [`Unsupported`](crate::PostError::Unsupported) if the device lacks the checksum offload that
    /// was asked for.
    #[inline(always)]
    pub fn inline(self, frame: &[u8]) -> Result<(), PostError> {
        let (header, rest) = frame.split_at(frame.len().min(L2_BYTES));
        let Request { wqe, kind } = self.wqe.with_header(self.kind.0, 0, header);
        wqe.post_inline(kind.header, &[rest])
    }

    /// Posts the contents of a buffer, and of the buffers linked to it, as one frame.
    ///
    /// # Errors
    /// As for [every request](Request#errors), [`Invalid`](crate::PostError::Invalid) if the
    /// frame's first part has fewer than 18 bytes, and
    /// [`Unsupported`](crate::PostError::Unsupported) if the device lacks the checksum offload that
    /// was asked for.
    #[inline(always)]
    pub fn buffer(self, buffer: Buffer) -> Result<(), Refused> {
        let Some(&header) = buffer.first_chunk::<L2_BYTES>() else {
            return Err(Refused::new(TOO_SHORT, Some(buffer)));
        };
        let Request { wqe, kind: kind::Payload { header } } =
            self.wqe.with_header(self.kind.0, 0, &header);
        wqe.post_buffer(Data { header, ..Data::GATHER }, buffer, Part::ContentsFrom(header))
    }

    /// Posts a range of a frozen region as one frame. The bytes of any other region may change, or
    /// be out of the CPU's reach, so a frame from such a region starts with
    /// [`header`](Self::header).
    ///
    /// # Errors
    /// As for [every request](Request#errors), [`Invalid`](crate::PostError::Invalid) if the
    /// frame's first part has fewer than 18 bytes, and
    /// [`Unsupported`](crate::PostError::Unsupported) if the device lacks the checksum offload that
    /// was asked for.
    #[inline(always)]
    pub fn frozen(
        self,
        region: &Region<Frozen>,
        range: impl RangeBounds<usize>,
    ) -> Result<(), PostError> {
        let Sge { addr, len, .. } = region.slice(range)?.sge;
        let start = addr.wrapping_sub(region.iova()) as usize;
        let end = start + len as usize;
        let cut = end.min(start + L2_BYTES);
        self.header(&region[start..cut]).gather(&[region.slice(cut..end)?])
    }
}

impl<'q> Request<'q, kind::Frames> {
    /// Has the device fill in the IPv4 checksum and the TCP or UDP checksum of each frame.
    #[inline(always)]
    pub fn checksums(mut self) -> Self {
        self.wqe.require_checksums();
        self.kind.checksums = CHECKSUMS;
        self
    }

    /// Posts frames by copying them into the WQE. Each frame takes 4 extra bytes, rounded up to 16.
    /// There is room for about [`max_inline`](crate::QpBuilder::max_inline) bytes, plus 16 for each
    /// SGE.
    ///
    /// # Errors
    /// As for [every request](Request#errors), [`Invalid`](crate::PostError::Invalid) if there is
    /// no frame or one has fewer than 18 bytes, and [`Unsupported`](crate::PostError::Unsupported)
    /// if the QP lacks an offload that the request needs.
    #[inline(always)]
    pub fn inline(self, frames: &[&[u8]]) -> Result<(), PostError> {
        self.of_lengths(frames.iter().map(|frame| frame.len())).wqe.post_packets(frames)
    }

    /// Posts each buffer of a linked list as a frame. The buffers come back as one list.
    ///
    /// # Errors
    /// As for [every request](Request#errors), [`Invalid`](crate::PostError::Invalid) if there is
    /// no frame or one has fewer than 18 bytes, and [`Unsupported`](crate::PostError::Unsupported)
    /// if the QP lacks an offload that the request needs.
    #[inline(always)]
    pub fn buffers(self, buffers: Buffer) -> Result<(), Refused> {
        self.of_lengths(buffers.list().map(|buffer| buffer.len())).buffer(buffers)
    }

    /// Posts each slice as a frame.
    ///
    /// # Errors
    /// As for [every request](Request#errors), [`Invalid`](crate::PostError::Invalid) if there is
    /// no frame or one has fewer than 18 bytes, and [`Unsupported`](crate::PostError::Unsupported)
    /// if the QP lacks an offload that the request needs.
    #[inline(always)]
    pub fn slices(self, frames: &[Slice<'_>]) -> Result<(), PostError> {
        self.of_lengths(frames.iter().map(|frame| frame.sge.len as usize)).gather(frames)
    }

    /// Posts each SGE as a frame.
    ///
    /// # Errors
    /// As for [every request](Request#errors), [`Invalid`](crate::PostError::Invalid) if there is
    /// no frame or one has fewer than 18 bytes, and [`Unsupported`](crate::PostError::Unsupported)
    /// if the QP lacks an offload that the request needs.
    ///
    /// # Safety
    /// As for a SEND's `gather_raw`.
    #[inline(always)]
    pub unsafe fn raw(self, frames: &[Sge]) -> Result<(), PostError> {
        // SAFETY: passed on to the caller.
        unsafe { self.of_lengths(frames.iter().map(|frame| frame.len as usize)).gather_raw(frames) }
    }

    /// Checks the frames' lengths, and writes an Ethernet segment with no header.
    #[inline(always)]
    fn of_lengths(self, lengths: impl Iterator<Item = usize>) -> Request<'q, kind::Payload> {
        let (Self { mut wqe, kind }, shortest) = (self, lengths.min());
        wqe.require(shortest.is_some(), PostError::Invalid("there must be at least one frame"));
        wqe.require(shortest >= Some(L2_BYTES), TOO_SHORT);
        let header = wqe.ethernet(EthSeg::new(kind.checksums, 0, 0), &[]);
        Request { wqe, kind: kind::Payload { header } }
    }
}
