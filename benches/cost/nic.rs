//! Between a round's post and its poll: follows the doorbell records, and sees to the CQEs.

use mlx5_hwdefs::{
    Be16, Be32, CQE_BYTES, Cqe, CqeFormat, CqeOpcode, CtrlFlags, MiniCqe, OpOwn, wqebbs,
};
use zerocopy::{FromZeros, IntoBytes};

use super::cases::{Case, Data, received_len};
use super::check::Check;
use super::rings::Rings;
use super::site::until;
use super::{BATCH, PATIENCE, ROUND, Result};

/// The QPs of one path. They share a CQ, and are the only ones of their context.
pub(super) struct Nic {
    is_paused: bool,
    /// Each with the counter of its next WQE.
    queues: Vec<(Rings, u16)>,
    next_queue: usize,
    /// The index of the next CQE.
    produced: u32,
}

impl Nic {
    pub(super) fn new(is_paused: bool, rings: Vec<Rings>) -> Self {
        let queues = rings.into_iter().map(|rings| (rings, 0)).collect();
        Self { is_paused, queues, next_queue: 0, produced: 0 }
    }

    /// Returns once the round's CQEs are in the ring. It writes them itself if the device is paused.
    pub(super) fn complete(&mut self, case: &Case, mut check: Option<&mut Check>) -> Result<()> {
        let mut index = self.produced;
        if case.data == Data::Received {
            self.receive(case, check)?;
        } else if self.queues.len() == 1 {
            while self.send(0, check.as_deref_mut())? {}
        } else {
            for _ in 0..ROUND {
                self.send(self.next_queue, check.as_deref_mut())?;
                self.next_queue = (self.next_queue + 1) % self.queues.len();
            }
        }
        if self.is_paused {
            return Ok(());
        }
        until("a round", PATIENCE, || {
            while index != self.produced
                && let Some(cqe) = self.queues[0].0.cqe(index)
            {
                index = index.wrapping_add(cqe.run_len().unwrap_or(1));
            }
            index == self.produced
        })
    }

    /// Takes the next WQE of a QP, and gives whether there was one.
    fn send(&mut self, nth: usize, check: Option<&mut Check>) -> Result<bool> {
        let (rings, next) = &mut self.queues[nth];
        let (counter, ctrl) = (*next, rings.ctrl(*next));
        if counter == rings.produced()[1] {
            return Ok(false);
        }
        if (ctrl.index(), ctrl.qpn()) != (counter, rings.qpn) || ctrl.ds() == 0 {
            return Err(format!("block {counter} does not start a WQE of its QP: {ctrl}").into());
        }
        check.map_or(Ok(()), |check| check.send(&rings.wqe(counter)))?;
        *next = counter.wrapping_add(wqebbs(ctrl.ds()) as u16);
        if ctrl.flags.contains(CtrlFlags::SIGNALED) {
            if self.is_paused {
                let mut cqe = cqe(CqeOpcode::REQ, rings, counter);
                cqe.sop_drop_qpn = Be32::new(u32::from(ctrl.opcode().0) << 24 | rings.qpn);
                // libmlx5 finds the QP by its user index, and gives those out in order.
                cqe.srqn_uidx = Be32::new(nth as u32);
                rings.write_cqe(self.produced, cqe);
            }
            self.produced = self.produced.wrapping_add(1);
        }
        Ok(true)
    }

    fn receive(&mut self, case: &Case, mut check: Option<&mut Check>) -> Result<()> {
        let (rings, next) = &mut self.queues[0];
        let (first, start) = (std::mem::replace(next, rings.produced()[0]), self.produced);
        if next.wrapping_sub(first) != ROUND as u16 {
            return Err("the doorbell record does not cover a round of receives".into());
        }
        self.produced = start.wrapping_add(ROUND as u32);
        for nth in 0..ROUND {
            let (counter, index) = (first.wrapping_add(nth as u16), start.wrapping_add(nth as u32));
            check.as_deref_mut().map_or(Ok(()), |check| check.receive(rings.receive(counter)))?;
            if !self.is_paused {
                continue;
            }
            let mut cqe = cqe(CqeOpcode::RESP_SEND, rings, counter);
            if !case.compressed {
                cqe.byte_cnt = Be32::new(received_len(nth) as u32);
                rings.write_cqe(index, cqe);
            } else if nth % BATCH == 0 {
                write_run(rings, index, cqe, nth);
            }
        }
        Ok(())
    }
}

pub(super) fn cqe(opcode: CqeOpcode, rings: &Rings, counter: u16) -> Cqe {
    Cqe {
        sop_drop_qpn: Be32::new(rings.qpn),
        wqe_counter: Be16::new(counter),
        op_own: OpOwn::new(opcode, CqeFormat::Plain, false, false),
        ..Cqe::new_zeroed()
    }
}

/// Writes a compressed run of 16 receives, from the round's `first` on.
fn write_run(rings: &Rings, index: u32, mut title: Cqe, first: usize) {
    let minis: [_; BATCH] =
        std::array::from_fn(|i| MiniCqe::new(0, received_len(first + i) as u32));
    let arrays = minis.as_bytes().as_chunks::<CQE_BYTES>().0;
    for (nth, &array) in (0..).step_by(MiniCqe::PER_ARRAY as usize).zip(arrays) {
        rings.write_slot(index.wrapping_add(MiniCqe::position(nth).0), array);
    }
    title.byte_cnt = Be32::new(BATCH as u32);
    title.op_own = title.op_own.with_format(CqeFormat::Compressed);
    rings.write_cqe(index, title);
}
