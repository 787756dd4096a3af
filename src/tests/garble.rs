//! A device that writes any bytes as CQEs.
//!
//! Nothing can then say which request completes when. What must still hold: each comes back at
//! most once, with its own buffers and no more bytes than it had room for, and none before it was
//! rung. Once the queues are dropped, all that were to be reported have come back.

use std::collections::HashMap;
use std::convert::{Infallible, identity};

use mlx5_hwdefs::{Be16, Be32, CQE_BYTES, Cqe, CqeOpcode, OpOwn};

use super::books::{Outcome, Stop};
use super::world::{Receives, World};
use crate::error::Operation;
use crate::queue::{Completion, Poller};

/// Random bytes would seldom name a request, so the bits of one unused byte ask for help with that.
fn aim(world: &World, mut cqe: Cqe) -> Cqe {
    let (help, choice) = (cqe.signature, usize::from(cqe.app));
    let Some(qp) = world.qps.values().cycle().nth(choice % 8).filter(|_| help & 0x03 != 0) else {
        return cqe;
    };
    cqe.sop_drop_qpn = Be32::new(qp.owner.qpn);
    if help & 0x04 != 0 {
        cqe.op_own = OpOwn(cqe.op_own.0 & 0x3f);
    }
    if help & 0x18 != 0 {
        let counters = match (cqe.op_own.opcode(), &qp.receives) {
            (CqeOpcode::REQ | CqeOpcode::REQ_ERR, _) => qp.sender.exposure().0,
            (_, Receives::Own(rq)) => rq.exposure(),
            (_, Receives::Shared(_)) => world.srq.as_ref().unwrap().exposure(),
        };
        cqe.wqe_counter = Be16::new(counters[choice / 8 % counters.len()]);
    }
    if help & 0x60 != 0 {
        cqe.byte_cnt = Be32::new(cqe.byte_cnt.get() % if help & 0x80 != 0 { 8 } else { 128 });
    }
    cqe
}

pub(super) fn run(mut world: World, poller: &mut Poller, cqes: &[u8]) {
    world.poll_all(poller);
    let unrung: Vec<u64> = world.qps.values().flat_map(|qp| qp.sender.exposure().1).collect();
    let rooms = world.rooms();
    let (mut seen, mut nops) = (HashMap::new(), 0);
    let mut poll_all = |poller: &mut Poller, forbidden: &[u64]| {
        let mut note = |outcome: Outcome| {
            // Hidden NOPs share this id, and show only if they fail.
            if outcome.id == 0 {
                nops += 1;
                return assert!(outcome.operation == Operation::Nop && outcome.result.is_err());
            }
            assert!(!forbidden.contains(&outcome.id), "{outcome:?} was never rung");
            assert_eq!(seen.insert(outcome.id, outcome), None, "it came back twice");
        };
        let mut handle = |completion: Completion| {
            note(Outcome::from(&completion));
            Ok::<_, Infallible>(())
        };
        while poller.poll(usize::MAX, identity, &mut handle) != Ok(0) {}
    };
    for burst in cqes.as_chunks::<CQE_BYTES>().0.chunks(3) {
        for &bytes in burst {
            let cqe = aim(&world, Cqe::from_bytes(bytes));
            let run = cqe.run_len().filter(|len| (2..world.cq.shape.entries).contains(len));
            match run.filter(|_| world.cq.shape.compressed) {
                // With this opcode it is no CQE yet, and would hide those after it.
                _ if cqe.op_own.opcode() == CqeOpcode::INVALID => {}
                // A title claims the entries after it, so the device must have had room for them.
                Some(len) => {
                    poll_all(poller, &unrung);
                    let lens = bytes[..len as usize].iter().map(|&byte| byte.into());
                    world.cq.write_run(cqe, &lens.collect::<Vec<_>>(), cqe.imm_inval_pkey.get());
                    poll_all(poller, &unrung);
                }
                None => world.cq.write(cqe, bytes),
            }
        }
        poll_all(poller, &unrung);
        assert_eq!(world.cq.unreleased(), 0, "the poller is stuck");
    }
    world.destroy_all();
    poll_all(poller, &[]);

    for (_, stop) in &world.books.stops {
        let Stop::Flush(request) = stop else { continue };
        nops -= i32::from(request.outcome.id == 0);
        let (room, reported) = rooms[&request.outcome.id];
        let Some(outcome) = seen.remove(&request.outcome.id) else {
            assert!(!reported, "{:?} was lost", request.outcome);
            continue;
        };
        assert_eq!(outcome.keys, request.outcome.keys);
        let is_write = outcome.operation == Operation::ReceiveWrite;
        assert!(is_write || outcome.result.unwrap_or(0) <= room, "{outcome:?} has room for {room}");
        assert!(outcome.contents.len() <= room);
    }
    assert!(nops <= 0, "a hidden NOP came back twice");
    assert_eq!(seen, HashMap::new(), "these were not outstanding");
    assert_eq!(world.cq.shared.space.available(), world.books.capacity);
}

impl World {
    /// For each outstanding request, the bytes that it may report, and whether it must report.
    fn rooms(&self) -> HashMap<u64, (usize, bool)> {
        let mut requests: Vec<_> = self.srq.iter().flat_map(|srq| srq.entries()).collect();
        for qp in self.qps.values() {
            requests.extend(qp.sender.entries());
            if let Receives::Own(rq) = &qp.receives {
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
