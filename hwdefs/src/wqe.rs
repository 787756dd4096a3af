//! Decoding a send WQE.

use core::fmt;

use crate::av::DcVector;
use crate::{
    AddressVector, AtomicSeg, CtrlSeg, DS_BYTES, DataSeg, Eth, InlineSeg, MaskedAtomic, Opcode,
    RaddrSeg, TmWqe, Umr, WaitEnableSeg,
};

/// The kind of QP that a WQE was posted to. Its bytes do not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// The reliable connected transport (RC).
    Rc,
    /// The unreliable connected transport (UC).
    Uc,
    /// The unreliable datagram transport (UD).
    Ud,
    /// The dynamically connected transport (DC).
    Dc,
    /// Raw Ethernet frames.
    Ethernet,
    /// Extended reliable connected.
    Xrc,
}

impl Transport {
    /// Returns whether this crate can decode `opcode` on this transport.
    #[inline]
    pub const fn has(self, opcode: Opcode) -> bool {
        match opcode {
            Opcode::NOP | Opcode::SEND => true,
            Opcode::SEND_IMM => !matches!(self, Self::Ethernet),
            Opcode::SEND_INVAL | Opcode::RDMA_WRITE | Opcode::RDMA_WRITE_IMM | Opcode::UMR => {
                matches!(self, Self::Rc | Self::Uc | Self::Dc | Self::Xrc)
            }
            Opcode::RDMA_READ
            | Opcode::ATOMIC_CS
            | Opcode::ATOMIC_FA
            | Opcode::ATOMIC_MASKED_CS
            | Opcode::ATOMIC_MASKED_FA => self.is_reliable(),
            Opcode::TSO | Opcode::ENHANCED_MPSW => matches!(self, Self::Ethernet),
            Opcode::TAG_MATCHING => matches!(self, Self::Rc),
            _ if WaitEnableSeg::suits(opcode) => matches!(self, Self::Rc),
            _ => false,
        }
    }

    /// Returns whether the peer acknowledges each request.
    #[inline]
    pub const fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Dc | Self::Xrc)
    }

    /// Returns whether each request names its destination in an [`AddressVector`].
    #[inline]
    pub const fn has_av(self) -> bool {
        matches!(self, Self::Ud | Self::Dc)
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::Dc => "DC",
            Self::Ethernet => "raw Ethernet",
            Self::Xrc => "XRC",
        })
    }
}

/// The reason why bytes are not a WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecodeError {
    /// The bytes end before the WQE does.
    Truncated {
        /// The WQE's size in bytes, or that of a control segment if even that is cut off.
        needed: usize,
    },
    /// The control segment counts too few ds for the segments that the operation needs.
    TooFewDs,
    /// The transport lacks the operation, or this crate cannot decode it.
    Opcode(Opcode),
    /// Inline data runs past the end of the WQE.
    InlineOverrun {
        /// The length that the inline segment claims.
        len: usize,
    },
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated { needed } => write!(f, "cut off before its {needed} bytes end"),
            Self::TooFewDs => f.write_str("ds is too small for the operation's segments"),
            Self::Opcode(opcode) => write!(f, "{opcode} cannot be decoded on this transport"),
            Self::InlineOverrun { len } => write!(f, "{len} inline bytes run past the WQE's end"),
        }
    }
}

impl core::error::Error for DecodeError {}

/// A well-formed send WQE.
///
/// ```
/// use mlx5_hwdefs::{CtrlFlags, CtrlSeg, DataSeg, Opcode, RaddrSeg, Transport, Wqe};
///
/// let ctrl = CtrlSeg::new(Opcode::RDMA_WRITE, 0, 0x12a, 3, CtrlFlags::SIGNALED, 0);
/// let (raddr, data) = (RaddrSeg::new(0x1000, 0x42), DataSeg::new(0x2000, 512, 0x43));
/// let bytes = [ctrl.to_bytes(), raddr.to_bytes(), data.to_bytes()].concat();
///
/// let wqe = Wqe::parse(&bytes, Transport::Rc)?;
/// assert_eq!((wqe.raddr, wqe.message_len()), (Some(raddr), 512));
/// println!("{wqe:#}"); // one line for each segment
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wqe<'a> {
    /// The control segment.
    pub ctrl: CtrlSeg,
    /// The destination of a datagram or a DC request. A short vector is padded with zeros.
    pub av: Option<AddressVector>,
    /// The SRQ that an XRC request is for.
    pub xrc_srqn: Option<u32>,
    /// The target of a write, read or atomic.
    pub raddr: Option<RaddrSeg>,
    /// The operands of an atomic.
    pub atomic: Option<AtomicSeg>,
    /// The operands of a masked atomic.
    pub masked: Option<MaskedAtomic>,
    /// The offloads and inline header of an Ethernet frame.
    pub eth: Option<Eth<'a>>,
    /// The change to a key.
    pub umr: Option<Umr<'a>>,
    /// The change to a tag-matching list.
    pub tm: Option<TmWqe>,
    /// The queue that a WAIT or an ENABLE names.
    pub wait_enable: Option<WaitEnableSeg>,
    transport: Transport,
    payload: &'a [u8],
}

impl<'a> Wqe<'a> {
    /// Decodes the WQE at the start of `bytes`. One that wraps in its ring must be joined first.
    ///
    /// # Errors
    /// A [`DecodeError`] if the bytes are too few, or are no well-formed WQE of this transport.
    pub fn parse(bytes: &'a [u8], transport: Transport) -> Result<Self, DecodeError> {
        let ctrl = bytes.first_chunk().ok_or(DecodeError::Truncated { needed: DS_BYTES })?;
        let ctrl = CtrlSeg::from_bytes(*ctrl);
        let (opcode, needed) = (ctrl.opcode(), ctrl.ds() * DS_BYTES);
        let mut rest = bytes.get(..needed).ok_or(DecodeError::Truncated { needed })?;
        take::<DS_BYTES>(&mut rest)?;
        if !transport.has(opcode) {
            return Err(DecodeError::Opcode(opcode));
        }
        let mut wqe = Self {
            ctrl,
            av: None,
            xrc_srqn: None,
            raddr: None,
            atomic: None,
            masked: None,
            eth: None,
            umr: None,
            tm: None,
            wait_enable: None,
            transport,
            payload: &[],
        };
        if opcode == Opcode::NOP {
            // A cancelled WQE keeps its size, and the device skips the body.
            return Ok(wqe);
        }
        if opcode == Opcode::UMR {
            // The WQE never leaves the device, so even on DC it has no address vector.
            wqe.umr = Some(Umr::parse(rest)?);
            return Ok(wqe);
        }
        if opcode == Opcode::TAG_MATCHING {
            wqe.tm = Some(TmWqe::take(&mut rest)?);
            return Ok(wqe);
        }
        if WaitEnableSeg::suits(opcode) {
            wqe.wait_enable = Some(WaitEnableSeg::from_bytes(take(&mut rest)?));
            return Ok(wqe);
        }
        if transport.has_av() {
            wqe.av = Some(take_av(&mut rest)?);
        }
        if transport == Transport::Xrc {
            let [a, b, c, d, ..] = take::<DS_BYTES>(&mut rest)?;
            wqe.xrc_srqn = Some(u32::from_be_bytes([a, b, c, d]));
        }
        if transport == Transport::Ethernet {
            wqe.eth = Some(Eth::take(&mut rest)?);
        }
        if opcode.has_raddr() {
            wqe.raddr = Some(RaddrSeg::from_bytes(take(&mut rest)?));
        }
        if opcode.is_atomic() {
            wqe.atomic = Some(AtomicSeg::from_bytes(take(&mut rest)?));
        }
        if opcode.is_masked_atomic() {
            wqe.masked = Some(MaskedAtomic::take(&ctrl, &mut rest)?);
        }
        wqe.payload = rest;
        while !rest.is_empty() {
            take_payload(&mut rest)?;
        }
        Ok(wqe)
    }

    /// Returns the inline and pointer segments, in order. In an enhanced multi-packet send, each is
    /// a frame.
    #[inline]
    pub fn segments(&self) -> Segments<'a> {
        Segments(self.payload)
    }

    /// Returns the length of the message, an inline Ethernet header included.
    pub fn message_len(&self) -> u64 {
        let bytes = |payload| match payload {
            Payload::Inline(bytes) => bytes.len() as u64,
            Payload::Pointer(segment) => segment.bytes().into(),
        };
        let header = self.eth.map_or(0, |eth| eth.header.len() as u64);
        header + self.segments().map(bytes).sum::<u64>()
    }
}

#[inline]
pub(crate) fn take<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N], DecodeError> {
    let (first, after) = rest.split_first_chunk().ok_or(DecodeError::TooFewDs)?;
    *rest = after;
    Ok(*first)
}

fn take_av(rest: &mut &[u8]) -> Result<AddressVector, DecodeError> {
    let mut bytes = AddressVector::default().to_bytes();
    bytes[..DS_BYTES].copy_from_slice(&take::<DS_BYTES>(rest)?);
    if AddressVector::from_bytes(bytes).is_extended() {
        bytes[DS_BYTES..].copy_from_slice(&take::<{ 2 * DS_BYTES }>(rest)?);
    }
    Ok(AddressVector::from_bytes(bytes))
}

#[inline]
fn take_payload<'a>(rest: &mut &'a [u8]) -> Result<Payload<'a>, DecodeError> {
    let (word, data) = rest.split_first_chunk().ok_or(DecodeError::TooFewDs)?;
    let Some(len) = InlineSeg::from_bytes(*word).bytes() else {
        return Ok(Payload::Pointer(DataSeg::from_bytes(take(rest)?)));
    };
    let overrun = DecodeError::InlineOverrun { len };
    let data = data.get(..len).ok_or(overrun)?;
    *rest = rest.get(InlineSeg::ds(len) * DS_BYTES..).ok_or(overrun)?;
    Ok(Payload::Inline(data))
}

impl fmt::Display for Wqe<'_> {
    /// Prints one line, or with `{:#}` one line for each segment.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = separator(f);
        write!(f, "{}", self.ctrl)?;
        let mut segment = |segment: &dyn fmt::Display| {
            f.write_str(separator)?;
            segment.fmt(f)
        };
        match &self.av {
            Some(av) if self.transport == Transport::Dc => segment(&DcVector(av))?,
            Some(av) => segment(av)?,
            None => {}
        }
        self.xrc_srqn.iter().try_for_each(|srqn| segment(&format_args!("xrc srqn={srqn:#x}")))?;
        self.eth.iter().try_for_each(|eth| segment(eth))?;
        self.umr.iter().try_for_each(|umr| segment(umr))?;
        self.tm.iter().try_for_each(|tm| segment(tm))?;
        self.wait_enable.iter().try_for_each(|queue| segment(queue))?;
        self.raddr.iter().try_for_each(|raddr| segment(raddr))?;
        self.atomic.iter().try_for_each(|atomic| segment(atomic))?;
        self.masked.iter().try_for_each(|masked| segment(masked))?;
        self.segments().try_for_each(|payload| segment(&payload))
    }
}

pub(crate) fn separator(f: &fmt::Formatter<'_>) -> &'static str {
    if f.alternate() { "\n  " } else { "; " }
}

/// One piece of a WQE's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload<'a> {
    /// Bytes within the WQE.
    Inline(&'a [u8]),
    /// A pointer to registered memory.
    Pointer(DataSeg),
}

impl fmt::Display for Payload<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inline(bytes) => write!(f, "inline len={}{}", bytes.len(), Hex(bytes)),
            Self::Pointer(segment) => segment.fmt(f),
        }
    }
}

/// The iterator of [`Wqe::segments`].
#[derive(Clone, Debug)]
pub struct Segments<'a>(&'a [u8]);

impl<'a> Iterator for Segments<'a> {
    type Item = Payload<'a>;

    #[inline]
    fn next(&mut self) -> Option<Payload<'a>> {
        take_payload(&mut self.0).ok()
    }
}

/// Prints any bytes as a WQE: decoded if they are one, else the fault and the bytes.
#[derive(Clone, Copy, Debug)]
pub struct WqeDump<'a>(pub &'a [u8], pub Transport);

impl fmt::Display for WqeDump<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let error = match Wqe::parse(self.0, self.1) {
            Ok(wqe) => return wqe.fmt(f),
            Err(error) => error,
        };
        let (mut bytes, separator) = (self.0, separator(f));
        if let Some(ctrl) = bytes.first_chunk().map(|ctrl| CtrlSeg::from_bytes(*ctrl)) {
            write!(f, "{ctrl}{separator}")?;
            bytes = &bytes[..bytes.len().min(ctrl.ds().max(1) * DS_BYTES)];
        }
        write!(f, "malformed: {error}")?;
        bytes.chunks(DS_BYTES).try_for_each(|ds| write!(f, "{separator}bytes{}", Hex(ds)))
    }
}

/// Bytes in groups of four, each after a space.
pub(crate) struct Hex<'a>(pub(crate) &'a [u8]);

impl fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chunks(4).try_for_each(|word| {
            f.write_str(" ")?;
            word.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
        })
    }
}
