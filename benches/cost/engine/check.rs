//! Decodes an engine's WQE, to see that it sends all that its case says.

#![allow(unsafe_code)]

use mlx5_hwdefs::{CtrlFlags, Opcode, Payload, Wqe};
use zerocopy::IntoBytes;

use super::super::rings::pointee;
use super::cases::Case;
use super::{BODY, HEADER_BYTES, MAX_INLINE, Result};

pub(super) fn send(bytes: &[u8], case: &Case, nth: u64, peer_qpn: u32) -> Result<()> {
    let (wqe, header) = (Wqe::parse(bytes, case.transport)?, case.header(nth));
    let len = header.len as usize;
    let message = [header.as_bytes(), &BODY[HEADER_BYTES..len]].concat();
    let has_data = match wqe.segments().collect::<Vec<_>>()[..] {
        [Payload::Inline(bytes)] => len <= MAX_INLINE && bytes == message,
        // SAFETY: the engine has posted its own memory, and has not yet reaped this send.
        [Payload::Pointer(pointer)] => len > MAX_INLINE && unsafe { pointee(pointer) } == message,
        _ => false,
    };
    let is_due = (nth + 1).is_multiple_of(case.signal_every as u64);
    let is_right = has_data
        && wqe.ctrl.opcode() == Opcode::SEND
        && wqe.ctrl.flags.contains(CtrlFlags::SIGNALED) == is_due
        && wqe.av.is_none_or(|av| av.qpn() == peer_qpn);
    if is_right { Ok(()) } else { Err(format!("message {nth} is wrong: {wqe:#}").into()) }
}
