//! Cross-channel WQEs: WAIT, SEND_ENABLE, RECV_ENABLE and CALC.
//!
//! On a card these need bits in the QP context, which verbs cannot set. Here one setting sets them
//! on every QP. A queue becomes managed with its first ENABLE: from then until its reset, ENABLEs
//! take the place of its doorbell record.

use mlx5_hwdefs::{
    CalcOperand, CalcOpmod, Opcode, Payload, Syndrome, Transport, WaitEnableSeg, Wqe,
};

use crate::config::Config;
use crate::nic::device::Nic;
use crate::nic::memory::dma::Piece;
use crate::nic::queue::qp::State;
use crate::nic::queue::sq::EMPTY_WQE;

const MALFORMED: Syndrome = Syndrome::LOCAL_QP_OPERATION;
const OPERAND_BYTES: usize = size_of::<CalcOperand>();

/// Whether the next WQE of a QP is a WAIT for a CQE that is still to come.
pub(crate) fn is_waiting(nic: &Nic, qpn: u32) -> bool {
    // The requester calls this before every WQE, so the common case must be cheap.
    if !nic.config.cross_channel {
        return false;
    }
    let qp = &nic.qps[qpn];
    let Some(sq) = qp.sq.as_ref().filter(|sq| sq.has_work()) else { return false };
    if sq.ctrl(sq.executed).opcode() != Opcode::WAIT
        || qp.state != State::Rts
        || sq.violation_at == Some(sq.executed)
    {
        return false;
    }
    let mut buffer = EMPTY_WQE;
    let wqe = Wqe::parse(sq.wqe(sq.executed, &mut buffer), qp.spec.transport);
    wqe.is_ok_and(|wqe| wait_is_over(nic, qpn, &wqe) == Ok(false))
}

/// Runs a WAIT that is not [waiting](is_waiting), or an ENABLE.
pub(crate) fn wait_or_enable(nic: &mut Nic, qpn: u32, wqe: &Wqe) -> Result<(), Syndrome> {
    if wqe.ctrl.opcode() == Opcode::WAIT {
        return wait_is_over(nic, qpn, wqe).map(drop);
    }
    let (segment, master) = (segment_of(&nic.config, wqe)?, nic.qps[qpn].spec);
    // A WQE can name only its own process's queues. A DC target has none.
    let target = nic.qps.get_mut(segment.number()).filter(|target| {
        (target.spec.device, target.spec.dbrec.space) == (master.device, master.dbrec.space)
            && target.state != State::Reset
    });
    let target = target.ok_or(MALFORMED)?;
    if wqe.ctrl.opcode() == Opcode::RECV_ENABLE {
        target.rq.as_mut().ok_or(MALFORMED)?.enabled = Some(segment.producer());
    } else {
        target.sq.as_mut().ok_or(MALFORMED)?.enabled = Some(segment.producer());
        nic.ring(segment.number());
    }
    Ok(())
}

fn wait_is_over(nic: &Nic, qpn: u32, wqe: &Wqe) -> Result<bool, Syndrome> {
    let (segment, space) = (segment_of(&nic.config, wqe)?, nic.qps[qpn].spec.dbrec.space);
    let cq = nic.cqs.get(segment.number()).filter(|cq| cq.spec.dbrec.space == space);
    Ok(segment.is_reached(cq.ok_or(MALFORMED)?.produced))
}

fn segment_of(config: &Config, wqe: &Wqe) -> Result<WaitEnableSeg, Syndrome> {
    // An opmod asks for a WAIT on memory or on the clock, and neither is modelled.
    let is_plain = wqe.ctrl.opmod() == 0 && wqe.ctrl.ds() == 2;
    let segment = wqe.wait_enable.filter(|segment| is_plain && segment.reserved == [0; 8]);
    segment.filter(|_| config.cross_channel).ok_or(MALFORMED)
}

/// Whether a WQE is a CALC that its QP may post.
pub(crate) fn is_calc(config: &Config, transport: Transport, wqe: &Wqe) -> bool {
    config.cross_channel
        && transport == Transport::Rc
        && CalcOpmod::suits(wqe.ctrl.opcode())
        && CalcOpmod(wqe.ctrl.opmod()).name().is_some()
}

/// The message that a CALC sends in place of its `operands`.
pub(crate) fn calc(nic: &mut Nic, wqe: &Wqe, operands: &[Piece]) -> Result<CalcOperand, Syndrome> {
    for segment in wqe.segments() {
        match segment {
            Payload::Pointer(seg) if seg.bytes() as usize != OPERAND_BYTES => {
                return Err(Syndrome::LOCAL_LENGTH);
            }
            Payload::Pointer(seg) if seg.addr.get().is_multiple_of(OPERAND_BYTES as u64) => {}
            _ => return Err(MALFORMED),
        }
    }
    let bytes = nic.dma.collect(operands).map_err(|_| Syndrome::LOCAL_PROTECTION)?;
    let word = |bytes: &[u8; 8]| u64::from_be_bytes(*bytes);
    let operands = bytes.as_chunks().0.chunks_exact(2).map(|pair| [word(&pair[0]), word(&pair[1])]);
    let opmod = CalcOpmod(wqe.ctrl.opmod());
    let [value, location] =
        operands.reduce(|a, b| combine(opmod, a, b)).ok_or(Syndrome::LOCAL_LENGTH)?;
    Ok(CalcOperand::new(value, if opmod == CalcOpmod::MAX_LOC { location } else { 0 }))
}

/// Combines two operands, each a value and a location. The driver's own arithmetic is tested
/// against this, so the two share none.
fn combine(opmod: CalcOpmod, a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
    const QUIET_NAN: u64 = 0x7ff8_0000_0000_0000;
    let value = match opmod {
        CalcOpmod::MAX_LOC if b[0] > a[0] || b[0] == a[0] && b[1] < a[1] => return b,
        CalcOpmod::MAX_LOC => return a,
        CalcOpmod::INT_ADD => a[0].wrapping_add(b[0]),
        CalcOpmod::FLOAT_ADD => match f64::from_bits(a[0]) + f64::from_bits(b[0]) {
            sum if sum.is_nan() => QUIET_NAN,
            sum => sum.to_bits(),
        },
        CalcOpmod::AND => a[0] & b[0],
        CalcOpmod::OR => a[0] | b[0],
        _ => a[0] ^ b[0],
    };
    [value, 0]
}
