//! A faulty device, which writes arbitrary bytes as CQEs.
//!
//! The model cannot then predict which request completes when. It still checks that each request
//! completes at most once, with its own buffers, within its length, and not before its doorbell.
//! Once the queues are dropped, every request that must be reported has completed.

use std::collections::HashMap;
use std::convert::{Infallible, identity};

use mlx5_hwdefs::{Be16, Be32, CQE_BYTES, Cqe, CqeOpcode, OpOwn};

use super::input::Input;
use super::model::{Outcome, Stop};
use super::rig::{RecvSide, Rig};
use crate::error::Operation;
use crate::queue::{Completion, Poller};

/// Random bytes seldom name a request, so most CQEs get some plausible fields.
fn make_plausible(rig: &Rig, bytes: [u8; CQE_BYTES]) -> Cqe {
    // The choices come from the CQE's first bytes, which the poller reads only as inline data.
    let (mut cqe, mut input) = (Cqe::from_bytes(bytes), Input::new(*bytes.first_chunk().unwrap()));
    let Some(qp) = rig.pick(&mut input).filter(|_| !input.one_in(4)).map(|qpn| &rig.qps[&qpn])
    else {
        return cqe;
    };
    cqe.sop_drop_qpn = Be32::new(qp.owner.qpn);
    if input.one_in(2) {
        use CqeOpcode as Op;
        let opcode = input.pick(&[Op::REQ, Op::RESP_WRITE_IMM, Op::RESP_SEND, Op::RESP_SEND_IMM]);
        cqe.op_own = OpOwn::new(opcode, cqe.op_own.format(), cqe.op_own.solicited(), false);
    }
    if !input.one_in(4) {
        let counters = match (cqe.op_own.opcode(), &qp.receives) {
            (CqeOpcode::REQ | CqeOpcode::REQ_ERR, _) => qp.sender.plausible_counters(),
            (_, RecvSide::Own(rq)) => rq.plausible_counters(),
            (_, RecvSide::Shared(_)) => rig.srq.as_ref().unwrap().plausible_counters(),
        };
        cqe.wqe_counter = Be16::new(input.pick(&counters));
    }
    if !input.one_in(4) {
        // The count is short enough for a compressed run, or close to a buffer's capacity.
        cqe.byte_cnt = Be32::new(cqe.byte_cnt.get() % input.pick(&[8, 128]));
    }
    cqe
}

pub(super) fn run(mut rig: Rig, poller: &mut Poller, cqes: &[u8]) {
    rig.poll_all(poller);
    let unrung: Vec<u64> = rig.qps.values().flat_map(|qp| qp.sender.unrung_ids()).collect();
    let max_lengths = rig.max_lengths();
    let (mut seen, mut nops) = (HashMap::new(), 0);
    let mut poll_all = |poller: &mut Poller, forbidden: &[u64]| {
        let mut note = |outcome: Outcome| {
            // Hidden NOPs share this `wr_id`, and are reported only if they fail.
            if outcome.id == 0 {
                nops += 1;
                return assert!(outcome.operation == Operation::Nop && outcome.result.is_err());
            }
            assert!(!forbidden.contains(&outcome.id), "{outcome:?} was never rung");
            assert_eq!(seen.insert(outcome.id, outcome), None, "a request completed twice");
        };
        let mut handle = |completion: Completion| {
            note(Outcome::from(&completion));
            Ok::<_, Infallible>(())
        };
        while poller.poll(usize::MAX, identity, &mut handle) != Ok(0) {}
    };
    for burst in cqes.as_chunks::<CQE_BYTES>().0.chunks(3) {
        for &bytes in burst {
            let cqe = make_plausible(&rig, bytes);
            let run = cqe.run_len().filter(|len| (2..rig.cq.shape.entries).contains(len));
            match run.filter(|_| rig.cq.shape.compressed) {
                // The poller takes this opcode for an empty entry, which would hide the later CQEs.
                _ if cqe.op_own.opcode() == CqeOpcode::INVALID => {}
                // A title claims the entries that follow it, so the ring must have room for them.
                Some(len) => {
                    poll_all(poller, &unrung);
                    let lens = bytes[..len as usize].iter().map(|&byte| byte.into());
                    rig.cq.write_run(cqe, &lens.collect::<Vec<_>>(), cqe.imm_inval_pkey.get());
                    poll_all(poller, &unrung);
                }
                None => rig.cq.write(cqe, bytes),
            }
        }
        poll_all(poller, &unrung);
        assert_eq!(rig.cq.unreleased(), 0, "the poller is stuck");
    }
    rig.destroy_all();
    poll_all(poller, &[]);

    for (_, stop) in &rig.model.stops {
        let Stop::Flush(request) = stop else { continue };
        nops -= i32::from(request.outcome.id == 0);
        let (room, reported) = max_lengths[&request.outcome.id];
        let Some(outcome) = seen.remove(&request.outcome.id) else {
            assert!(!reported, "{:?} was lost", request.outcome);
            continue;
        };
        assert_eq!(outcome.lkeys, request.outcome.lkeys);
        let is_write = outcome.operation == Operation::ReceiveWrite;
        assert!(is_write || outcome.result.unwrap_or(0) <= room, "{outcome:?} has room for {room}");
        assert!(outcome.contents.len() <= room);
    }
    assert!(nops <= 0, "a hidden NOP completed twice");
    assert_eq!(seen, HashMap::new(), "these were not outstanding");
    assert_eq!(rig.cq.shared.space.available(), rig.model.capacity);
}

impl Rig {
    /// Returns, for each outstanding `wr_id`, its greatest length and whether it must be reported.
    fn max_lengths(&self) -> HashMap<u64, (usize, bool)> {
        let mut requests: Vec<_> = self.srq.iter().flat_map(|srq| srq.entries()).collect();
        for qp in self.qps.values() {
            requests.extend(qp.sender.entries());
            if let RecvSide::Own(rq) = &qp.receives {
                requests.extend(rq.entries());
            }
        }
        let room = |outcome: &Outcome| outcome.result.unwrap();
        requests
            .iter()
            .map(|sent| (sent.outcome.id, (room(&sent.outcome), sent.reported)))
            .collect()
    }
}
