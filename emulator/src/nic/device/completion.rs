//! Writing CQEs, and CQ overrun and arming.

use mlx5_hwdefs::doorbell::{Arm, CQ_INDEX_MASK, DBREC_CQ_ARM, DBREC_CQ_CONSUMER};
use mlx5_hwdefs::{Be64, CQE_BYTES, Cqe, CqeFormat, CqeOpcode, OpOwn};

use super::{AsyncEvent, Event, Nic};
use crate::config::{Feature, trace};
use crate::nic::queue::Ring;
use crate::nic::queue::compression::Run;
use crate::nic::queue::cq::{Completion, Cq, CqSpec, store_cqe};
use crate::nic::rules::{Breach, Rule};

/// The arm word of a CQ that was never armed. All CQs of a page share one arm register, so an
/// arming can be overwritten before the NIC sees it, and must then be found in the doorbell record.
/// A first arming is all zeros, so a fresh record must hold something else.
const NEVER_ARMED: u32 = u32::MAX;

impl Nic {
    pub(crate) fn create_cq(&mut self, spec: CqSpec) -> u32 {
        if spec.has_channel {
            let arm_word = spec.dbrec.slice(4 * DBREC_CQ_ARM as u64, 4);
            self.dma.write(arm_word, &NEVER_ARMED.to_be_bytes());
        }
        self.cqs.insert(|_| Cq { spec, arm_word: NEVER_ARMED, ..Cq::default() })
    }

    pub(crate) fn destroy_cq(&mut self, cqn: u32) {
        self.release_all();
        self.uars[self.cqs[cqn].spec.page].forget_cq(cqn);
        self.cqs.remove(cqn);
    }

    /// Moves a CQ to `ring`, unless its unpolled entries would not fit there.
    pub(crate) fn resize_cq(&mut self, cqn: u32, ring: Ring) -> bool {
        self.read_consumer(cqn);
        let cq = &self.cqs[cqn];
        let fits = !cq.overrun && cq.behind(cq.consumed) < ring.count;
        if fits {
            // The library copies entries up to this one, and counts it as consumed.
            self.write_cqe(cqn, &Completion::new(CqeOpcode::RESIZE_CQ, Cqe::default()));
            let cq = &mut self.cqs[cqn];
            (cq.spec.ring, cq.consumed) = (ring, cq.consumed.wrapping_add(1));
        }
        fits
    }

    /// Whether `len` bytes of data are delivered within a CQE of this CQ.
    pub(crate) fn fits_in_cqe(&self, cqn: u32, len: u64) -> bool {
        let room = u64::from(self.cqs[cqn].spec.ring.stride) / 2;
        self.config.scatter_to_cqe && (1..=room).contains(&len)
    }

    pub(crate) fn complete(&mut self, cqn: u32, completion: &Completion) {
        // The requester holds back its own CQEs.
        if self.config.is_harsh()
            && !matches!(completion.opcode, CqeOpcode::REQ | CqeOpcode::REQ_ERR)
        {
            self.hold_cqe(cqn, completion);
        } else {
            self.complete_now(cqn, completion);
        }
    }

    pub(super) fn complete_now(&mut self, cqn: u32, completion: &Completion) {
        self.release_write();
        if !self.has_room(cqn) {
            return;
        }
        self.write_cqe(cqn, completion);
        let cq = &mut self.cqs[cqn];
        let solicited = completion.solicited || completion.opcode.is_error();
        if solicited {
            cq.last_solicited = Some(cq.produced);
        }
        if cq.armed.is_some_and(|solicited_only| solicited || !solicited_only) {
            self.raise_event(cqn);
        }
    }

    fn has_room(&mut self, cqn: u32) -> bool {
        let cq = &self.cqs[cqn];
        if cq.overrun || cq.spec.ignore_overrun || !cq.is_full() {
            return !cq.overrun;
        }
        self.read_consumer(cqn);
        let cq = &mut self.cqs[cqn];
        if !cq.is_full() {
            return true;
        }
        cq.overrun = true;
        self.events.push(Event::Cq(cqn, AsyncEvent::CqError));
        for qpn in self.qps.select(|qp| qp.spec.send_cq == cqn || qp.spec.recv_cq == cqn) {
            self.fail_qp(qpn, Some(AsyncEvent::QpFatal));
        }
        false
    }

    fn read_consumer(&mut self, cqn: u32) {
        let cq = &mut self.cqs[cqn];
        let Ok(index) = self.dma.read_record(cq.spec.dbrec, DBREC_CQ_CONSUMER) else { return };
        if cq.behind(index) <= cq.behind(cq.consumed) || cq.spec.ignore_overrun {
            cq.consumed = index;
        } else if cq.behind(index) > CQ_INDEX_MASK / 2 {
            let detail = format!("the index is {index} after {} CQEs", cq.produced & CQ_INDEX_MASK);
            self.violations.push(Breach::new(Rule::CqConsumer, "CQ", cqn, detail));
        }
    }

    fn write_cqe(&mut self, cqn: u32, completion: &Completion) {
        let cq = &mut self.cqs[cqn];
        let (ring, mut cqe) = (cq.spec.ring, completion.cqe);
        let format = match completion.data {
            None => CqeFormat::Plain,
            Some(_) if completion.has_tag_header => CqeFormat::Scatter64,
            Some((_, ..=Cqe::SCATTER32_BYTES)) => CqeFormat::Scatter32,
            Some(_) => CqeFormat::Scatter64,
        };
        let owner = cq.produced & ring.count != 0;
        cqe.op_own = OpOwn::new(completion.opcode, format, completion.solicited, owner);
        if !completion.opcode.is_error() && self.config.has(Feature::Timestamps) {
            cqe.timestamp = Be64::new(self.clock.cycles());
        }
        trace!(self.config, "CQ {cqn:#x} entry {}: {cqe}", cq.produced);

        let (index, padded, compression) = (cq.produced, cq.spec.padded, cq.spec.compression);
        cq.produced = index.wrapping_add(1);
        self.stats.cqes += 1;
        self.stats.error_cqes += u64::from(completion.opcode.is_error());
        self.stats.scattered_cqes += u64::from(completion.data.is_some());
        let mut bytes = cqe.to_bytes();
        if let Some(mini_format) = compression {
            if self.runs.get_mut(&cqn).is_some_and(|run| run.extend(bytes)) {
                return;
            }
            self.close_run(cqn);
            if let Some(run) =
                Run::open(ring, mini_format, self.config.compress_sends, index, bytes)
            {
                self.runs.insert(cqn, run);
                return;
            }
        }

        let entry = ring.entry(index);
        if padded {
            self.dma.write(entry, &[0; CQE_BYTES]);
        }
        match completion.data {
            Some((data, len)) if format == CqeFormat::Scatter64 => {
                self.dma.write(entry, &data[..len])
            }
            Some((data, len)) => bytes[..len].copy_from_slice(&data[..len]),
            None => {}
        }
        store_cqe(&mut self.dma, entry, bytes);
    }

    fn close_run(&mut self, cqn: u32) {
        if let Some(run) = self.runs.remove(&cqn)
            && let Some(len) = run.write(&mut self.dma)
        {
            trace!(self.config, "CQ {cqn:#x} entry {}: a compressed run of {len}", run.start);
            self.stats.compressed_cqes += u64::from(len);
        }
    }

    /// Writes out every compressed run, at the end of a burst.
    pub(crate) fn close_runs(&mut self) {
        while let Some(&cqn) = self.runs.keys().next() {
            self.close_run(cqn);
        }
    }

    fn raise_event(&mut self, cqn: u32) {
        let cq = &mut self.cqs[cqn];
        (cq.armed, cq.events) = (None, cq.events.wrapping_add(1));
        self.stats.cq_events += 1;
        self.events.push(Event::Completion(cqn));
    }

    /// Acts on a store to the arm register of `page` for CQ `named`, and on any overwritten store.
    pub(super) fn arm(&mut self, page: u32, named: Option<u32>) {
        if let Some(cqn) = named
            && self.cqs.get(cqn).is_none_or(|cq| cq.spec.page != page)
        {
            let detail = "it was armed on a page that has no such CQ".into();
            self.violations.push(Breach::new(Rule::DoorbellPage, "CQ", cqn, detail));
        }
        for cqn in self.cqs.select(|cq| cq.spec.page == page && cq.spec.has_channel) {
            let cq = &mut self.cqs[cqn];
            let Ok(word) = self.dma.read_record(cq.spec.dbrec, DBREC_CQ_ARM) else { continue };
            let changed = std::mem::replace(&mut cq.arm_word, word) != word;
            if changed || named == Some(cqn) {
                self.arm_cq(cqn, word);
            }
        }
    }

    fn arm_cq(&mut self, cqn: u32, word: u32) {
        let cq = &mut self.cqs[cqn];
        let arm = Arm::from_doorbell(Be64::new(u64::from(word) << 32));
        trace!(self.config, "CQ {cqn:#x}: {:?}", Arm { cqn, ..arm });
        let detail = match cq.events.wrapping_sub(arm.sequence) & 3 {
            _ if word == NEVER_ARMED => "its doorbell record was not written".into(),
            0 => {
                let unpolled = cq.behind(arm.index);
                let solicited = cq.last_solicited.is_some_and(|end| cq.behind(end) < unpolled);
                // An arming for solicited completions does not cancel one for any completion.
                let solicited_only = arm.solicited_only && cq.armed != Some(false);
                cq.armed = Some(solicited_only);
                if solicited || (unpolled > 0 && !solicited_only) {
                    self.raise_event(cqn);
                }
                return;
            }
            // The program has yet to read the last event, which satisfies this arming too.
            1 => return,
            _ => format!("the sequence number is {}, not {}", arm.sequence, cq.events & 3),
        };
        self.violations.push(Breach::new(Rule::CqArm, "CQ", cqn, detail));
    }
}
