//! Acting on doorbells, and checking them against the send ring.
//!
//! Every check here must hold under any interleaving with a correct program. They rest on one
//! ordering: the program writes the doorbell record before the register, and the NIC reads the
//! register before the record. So any word from a register belongs to a WQE that has been fetched.

use mlx5_hwdefs::{DS_BYTES, WqeDump};

use super::{AsyncEvent, Nic};
use crate::config::trace;
use crate::nic::queue::qp::Qp;
use crate::nic::queue::sq::{EMPTY_WQE, SendQueue};
use crate::nic::queue::uar::{BLANK, Doorbell, HALF_BYTES, Located};
use crate::nic::rules::{Breach, Rule};

/// The UAR pages that a hurried round polls.
const PAGES_PER_ROUND: usize = 128;

impl Nic {
    /// Polls every UAR page once, or in a hurry the next few. Returns whether any had been written.
    pub(crate) fn take_doorbells(&mut self) -> bool {
        let (first, most) =
            if self.hurried { (self.next_page, PAGES_PER_ROUND) } else { (0, usize::MAX) };
        let mut pages = self.uars.iter_mut_from(first);
        let live =
            (&mut pages).take(most).filter(|(_, page)| self.devices[page.device].health.runs());
        let written: Vec<u32> = live.filter_map(|(id, page)| page.latch().then_some(id)).collect();
        self.next_page = { pages }.next().map_or(0, |(id, _)| id);
        written.iter().for_each(|page| self.serve_page(*page));
        !written.is_empty()
    }

    /// Notes a doorbell for a QP, and fetches its new WQEs if its state allows.
    pub(crate) fn ring(&mut self, qpn: u32) {
        let qp = &mut self.qps[qpn];
        let Some(sq) = &mut qp.sq else { return };
        sq.doorbell_pending = true;
        if !qp.state.sends() {
            return;
        }
        let is_intact = sq.fetch(&mut self.dma, &self.config, &mut self.violations);
        if sq.has_work() {
            self.busy.insert(qpn);
        }
        if !is_intact {
            self.fail_qp(qpn, Some(AsyncEvent::QpFatal));
        }
    }

    fn serve_page(&mut self, id: u32) {
        let page = &mut self.uars[id];
        let (pending, armed) = (std::mem::take(&mut page.pending), page.armed.take());
        let mut registers = std::mem::take(&mut page.discarded);
        if std::mem::take(&mut page.arm_discarded) || armed.is_some() {
            self.arm(id, armed.map(|arm| arm.cqn));
        }

        let halves = || pending.iter().enumerate();
        let doorbells = || halves().filter_map(|(half, words)| Some((half, words.as_deref()?)));
        let on_page = |qp: &Qp| qp.spec.page == Some(id);
        for (half, doorbell) in doorbells() {
            registers |= 1 << (half / 2);
            if let Some(qp) = self.qps.get_mut(doorbell.ctrl().qpn()).filter(|qp| on_page(qp)) {
                qp.registers |= 1 << (half / 2);
            }
        }

        // A doorbell may have overwritten that of any QP that uses its register, or whose
        // register is not known yet.
        let known = self.violations.len();
        for nth in 0..self.uars[id].qps.len() {
            let qpn = self.uars[id].qps[nth];
            let used = self.qps[qpn].registers;
            if registers != 0 && (used == 0 || used & registers != 0) {
                self.ring(qpn);
            }
        }

        for (half, doorbell) in doorbells() {
            let ctrl = doorbell.ctrl();
            if self.qps.get(ctrl.qpn()).is_some_and(on_page) {
                let checked = self.check_doorbell(id, half, doorbell);
                self.violations.extend(checked.err());
            } else if self.violations.len() == known {
                // Otherwise the doorbell only repeats the wrong QP number of a reported WQE.
                let detail = format!("its doorbell ({ctrl}) came to a page that has no such QP");
                self.violations.push(Breach::new(Rule::DoorbellPage, "QP", ctrl.qpn(), detail));
                let device = self.uars[id].device;
                if self.qps.get(ctrl.qpn()).is_some_and(|qp| qp.spec.device == device) {
                    self.ring(ctrl.qpn());
                }
            }
        }
    }

    fn check_doorbell(&mut self, id: u32, half: usize, doorbell: &Doorbell) -> Result<(), Breach> {
        let (ctrl, qpn) = (doorbell.ctrl(), doorbell.ctrl().qpn());
        // Another QP's words in the register cannot be told from a bad copy.
        let shared = self.uars[id].qps.iter().any(|&other| {
            let qp = &self.qps[other];
            let posts = qp.sq.as_ref().is_some_and(|sq| sq.fetched > 0 || sq.doorbell_pending);
            other != qpn && posts && (qp.registers == 0 || qp.registers & 1 << (half / 2) != 0)
        });
        let (page, qp) = (&mut self.uars[id], &mut self.qps[qpn]);
        let previous = page.last[half].take().filter(|last| last.qpn == qpn);
        // A queue whose doorbell is still pending is not ready to send, and has fetched nothing.
        let is_current = |sq: &SendQueue| !sq.doorbell_pending && sq.up_to_date;
        let sq = qp.sq.as_ref().filter(|sq| is_current(sq) && sq.violation_at.is_none());
        let Some(sq) = sq else { return Ok(()) };
        // Code that runs on a GPU rings with the producer count and the QP's number alone.
        if ctrl.ds() == 0 {
            self.stats.plain_doorbells += 1;
            return Ok(());
        }
        let Some(index) = locate(sq, doorbell)? else { return Ok(()) };

        let mut buffer = EMPTY_WQE;
        let differing = differences(doorbell, &sq.wqe(index, &mut buffer)[..ctrl.ds() * DS_BYTES]);
        let blueflame = doorbell.0[1] != BLANK && differing == 0;
        page.last[half] = Some(Located { qpn, index, end: sq.end_of(index), blueflame });
        let kind = if blueflame { "BlueFlame" } else { "plain" };
        trace!(self.config, "QP {qpn:#x}: {kind} doorbell, index {}", ctrl.index());
        self.stats.blueflame_doorbells += u64::from(blueflame);
        self.stats.plain_doorbells += u64::from(!blueflame);

        if doorbell.has_body() && !page.write_combining {
            return Err(sq.violation(Rule::BlueFlamePage, index, "a WQE was copied to one".into()));
        }
        if shared {
            return Ok(());
        }
        let since = previous.map_or(0, |last| last.index);
        if differing != 0 && !is_leftover(sq, doorbell, differing, since, index) {
            let copy: Vec<u8> = doorbell.0.iter().flat_map(|word| word.to_ne_bytes()).collect();
            let detail = format!("the copy is {}", WqeDump(&copy, qp.spec.transport));
            return Err(sq.violation(Rule::BlueFlameCopy, index, detail));
        }
        // A body may be left from an earlier copy, so only the very next WQE is evidence.
        if blueflame && previous.is_some_and(|last| last.blueflame && last.end == index) {
            let detail = "this WQE was copied to the same half as the one before it".into();
            return Err(sq.violation(Rule::BlueFlameHalf, index, detail));
        }
        Ok(())
    }
}

/// Finds the WQE that a doorbell names. `None` if its blocks have been used again since.
fn locate(sq: &SendQueue, doorbell: &Doorbell) -> Result<Option<u64>, Breach> {
    let ctrl = doorbell.ctrl();
    let age = u64::from((sq.fetched as u16).wrapping_sub(ctrl.index()));
    let age = if age == 0 { 1 << 16 } else { age };
    // The NIC may have run a WQE on an earlier doorbell. It fetches at most twice more, a ring at
    // a time, before it sees that WQE's own doorbell.
    if age > sq.fetched.min(3 * sq.blocks()) {
        let detail =
            format!("the doorbell ({ctrl}) is not covered by producer {}", sq.fetched as u16);
        return Err(sq.violation(Rule::DoorbellRecord, sq.fetched, detail));
    }
    let index = sq.fetched - age;
    if age > sq.blocks() {
        Ok(None)
    } else if sq.ctrl(index).to_bytes()[..8] == ctrl.to_bytes()[..8]
        && (sq.end_of(index) - index) as usize == mlx5_hwdefs::wqebbs(ctrl.ds())
    {
        Ok(Some(index))
    } else {
        Err(sq.violation(Rule::DoorbellValue, index, format!("the doorbell is {ctrl}")))
    }
}

/// The words of a half that were written and differ from `wqe`, one bit each.
fn differences(doorbell: &Doorbell, wqe: &[u8]) -> u32 {
    let pairs = doorbell.0.iter().zip(wqe.as_chunks().0).enumerate();
    pairs
        .filter(|&(_, (&copy, &ring))| copy != BLANK && copy != u64::from_ne_bytes(ring))
        .fold(0, |words, (word, _)| words | 1 << word)
}

/// Whether copies of other WQEs, from `since` on, could have left all the differing `words`.
fn is_leftover(sq: &SendQueue, doorbell: &Doorbell, mut words: u32, since: u64, own: u64) -> bool {
    if sq.fetched - since > sq.blocks() {
        return true;
    }
    let (mut index, mut buffer) = (since, EMPTY_WQE);
    while index < sq.fetched && words != 0 {
        let wqe = sq.wqe(index, &mut buffer);
        let len = wqe.len().min(sq.ctrl(index).ds() * DS_BYTES);
        if index != own && len <= HALF_BYTES {
            // A copy is whole blocks, and may hold anything past the WQE's end.
            let copied = u32::MAX >> (32 - wqe.len() / 8);
            words &= !copied | differences(doorbell, &wqe[..len]);
        }
        index = sq.end_of(index);
    }
    words == 0
}
