//! The baseline's RPC server. Its region has a round of receive buffers, and then one of responses.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use anyhow::{Result, ensure};

use super::super::cost::{BATCH, ROUND};
use super::super::peer::REGION_BYTES;
use super::super::rpc::{BUFFER_BYTES, ID_BYTES, Server, max_inline};
use super::{
    Bare, IBV_SEND_INLINE, IBV_SEND_SIGNALED, IBV_WC_SUCCESS, Receive, Sge, WorkRequest, posted,
};

const IBV_WR_SEND: u32 = 2;
const IBV_WC_RECV: u32 = 1 << 7;

const _: () = assert!(2 * ROUND as usize * BUFFER_BYTES <= REGION_BYTES);

pub(in super::super) struct BareServer {
    bare: Bare,
    /// Filled once. A post changes only addresses, lengths, flags and links.
    sends: [(WorkRequest, Sge); BATCH],
    receives: [(Receive, Sge); BATCH],
    responses: u64,
    max_inline: usize,
    answered: u64,
}

impl BareServer {
    pub(in super::super) fn new(bare: Bare) -> Result<Self> {
        let (start, lkey) = (bare.owner.region.iova(), bare.owner.region.lkey());
        let sge = Sge { addr: 0, length: BUFFER_BYTES as u32, lkey };
        let send = WorkRequest { num_sge: 1, opcode: IBV_WR_SEND, ..Default::default() };
        let mut server = Self {
            sends: [(send, sge); BATCH],
            receives: [(Receive { num_sge: 1, ..Default::default() }, sge); BATCH],
            responses: start + ROUND * BUFFER_BYTES as u64,
            max_inline: max_inline(&bare.owner),
            answered: 0,
            bare,
        };
        for buffer in (start..server.responses).step_by(BUFFER_BYTES) {
            (server.receives[0].0.wr_id, server.receives[0].1.addr) = (buffer, buffer);
            server.post_receives(1)?;
        }
        Ok(server)
    }

    fn post_sends(&mut self, count: usize) -> Result<()> {
        let list = self.sends[..count].iter_mut().rfold(null_mut(), |next, (send, sge)| {
            (send.next, send.sg_list) = (next, sge);
            send
        });
        // SAFETY: the list is live, and names only the region. Nobody else posts to the QP.
        posted("send", unsafe { (self.bare.post_send)(self.bare.qp, list, &mut null_mut()) })
    }

    fn post_receives(&mut self, count: usize) -> Result<()> {
        let list = self.receives[..count].iter_mut().rfold(null_mut(), |next, (receive, sge)| {
            (receive.next, receive.sg_list) = (next, sge);
            receive
        });
        // SAFETY: as for the sends. The region is dropped after the QP.
        posted("recv", unsafe { (self.bare.post_recv)(self.bare.qp, list, &mut null_mut()) })
    }
}

impl Server for BareServer {
    #[inline(never)]
    fn serve(&mut self) -> Result<usize> {
        let (mut room, mut requests) = (std::mem::MaybeUninit::uninit(), 0);
        let completions = self.bare.poll_into(&mut room)?;
        for completion in completions {
            ensure!(completion.status == IBV_WC_SUCCESS, "an RPC failed on bare verbs");
            // SAFETY: the provider writes the opcode of a success, and the length of a receive.
            let len = unsafe {
                if completion.opcode.assume_init() & IBV_WC_RECV == 0 {
                    continue;
                }
                completion.byte_len.assume_init()
            };
            ensure!(len as usize >= ID_BYTES, "a request has no id");
            let request = completion.wr_id;
            let response = self.responses + self.answered % ROUND * BUFFER_BYTES as u64;
            let [from, to] = [request, response].map(|at| with_exposed_provenance_mut(at as usize));
            // SAFETY: both are buffers of the region. The request has arrived, and the client has
            // had the response of the last round.
            unsafe { std::ptr::copy::<u64>(from, to, 1) };

            self.answered += 1;
            let signaled = if self.answered.is_multiple_of(ROUND) { IBV_SEND_SIGNALED } else { 0 };
            let inline = if len as usize <= self.max_inline { IBV_SEND_INLINE } else { 0 };
            let (send, sge) = &mut self.sends[requests];
            (send.send_flags, sge.addr, sge.length) = (signaled | inline, response, len);
            let (receive, sge) = &mut self.receives[requests];
            (receive.wr_id, sge.addr) = (request, request);
            requests += 1;
        }
        if requests > 0 {
            self.post_sends(requests)?;
            self.post_receives(requests)?;
        }
        Ok(completions.len())
    }

    fn answered(&self) -> u64 {
        self.answered
    }
}
