//! The send side of a tag-matching QP without a send queue, which belongs to the NIC.
//!
//! Its READs and "finished" messages are ordinary requests, with their PSNs, retries and faults. So
//! they are made into WQEs, and run as a program's are.

use mlx5_hwdefs::{
    CtrlFlags, CtrlSeg, DS_BYTES, DataSeg, InlineSeg, Opcode, RaddrSeg, Rendezvous, TmEvent,
};

use super::requester::Requester;
use crate::nic::device::{AsyncEvent, Nic};
use crate::nic::offload::tag_matching::Matcher;
use crate::nic::queue::cq::Completion;
use crate::nic::queue::tag_list::Transfer;

/// The opcode that turns a rendezvous request into its answer (`IBV_TMH_FIN`).
const RENDEZVOUS_FINISHED: u8 = 2;

fn wqe_of(step: Transfer, qpn: u32) -> Vec<u8> {
    let (opcode, mut body) = match step {
        Transfer::Read(tag, Rendezvous { rvh, .. }) => {
            let raddr = RaddrSeg::new(rvh.va.get(), rvh.rkey.get()).to_bytes();
            let buffer = tag.buffer.filter(|_| rvh.len.get() != 0);
            let data = buffer.map(|seg| DataSeg { byte_count: rvh.len, ..seg }.to_bytes());
            (Opcode::RDMA_READ, [&raddr[..], data.as_slice().as_flattened()].concat())
        }
        Transfer::Finish(request) => {
            let mut message = request.to_bytes();
            message[0] = RENDEZVOUS_FINISHED;
            let inline = InlineSeg::new(message.len() as u32).to_bytes();
            (Opcode::SEND, [&inline[..], &message].concat())
        }
    };
    body.resize(body.len().next_multiple_of(DS_BYTES), 0);
    let ds = 1 + (body.len() / DS_BYTES) as u8;
    [&CtrlSeg::new(opcode, 0, qpn, ds, CtrlFlags::empty(), 0).to_bytes()[..], &body].concat()
}

/// Runs or cancels up to `most` steps of a QP's rendezvous. Returns how many it tried.
pub(crate) fn run(nic: &mut Nic, qpn: u32, most: usize) -> usize {
    for tried in 0..most {
        let qp = &nic.qps[qpn];
        let Some(&step) = qp.transfers.front().filter(|_| qp.can_send(nic.now)) else {
            return tried;
        };
        let result = Requester { nic, qpn }.attempt(Some(&wqe_of(step, qpn)), None);
        let Some(result) = result else { continue };
        nic.qps[qpn].transfers.pop_front();
        if result.is_err() {
            nic.fail_qp(qpn, Some(AsyncEvent::QpFatal));
        }
        match step {
            Transfer::Read(tag, request) if result.is_ok() => {
                nic.stats.rendezvous_reads += 1;
                nic.qps[qpn].transfers.push_front(Transfer::Finish(request));
                let completion = Completion::of_len(request.rvh.len.get().into());
                Matcher { nic, qpn }.report(tag, TmEvent::EXPECTED, None, completion);
            }
            Transfer::Read(tag, _) => Matcher { nic, qpn }.cancel(tag),
            Transfer::Finish(_) => {}
        }
    }
    most
}
