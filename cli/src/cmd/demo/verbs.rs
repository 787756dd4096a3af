//! The baseline: `ibv_post_send`, `ibv_post_recv` and `ibv_poll_cq`, with none of the driver's data
//! path. In C these are inline functions that call through the context, and so do we.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use anyhow::{Context, Result, ensure};
use mlx5_direct::ffi::*;
use mlx5_direct::{Backend, Rc, Region, RemoteRegion, Shared};

use super::workload::{self, BATCH, BUFFER_BYTES, ID_BYTES, ROUND, Server, Writer};
use crate::common::endpoint::Endpoint;

/// Turns libmlx5's locks off. Call this before any thread starts, and use verbs on one thread.
pub(super) fn disable_locks() {
    // SAFETY: `demo` calls this first, while the process has one thread.
    unsafe { std::env::set_var("MLX5_SINGLE_THREADED", "1") };
}

#[inline]
fn check_post(what: &str, errno: c_int) -> Result<()> {
    ensure!(errno == 0, "ibv_post_{what} failed: {}", io::Error::from_raw_os_error(errno));
    Ok(())
}

/// A connected QP that the driver has created on verbs, and never posts to or polls.
pub(super) struct VerbsQp {
    qp: *mut ibv_qp,
    cq: *mut ibv_cq,
    poll_cq: PollCq,
    post_send: PostSend,
    post_recv: PostRecv<ibv_qp>,
    completions: [ibv_wc; BATCH],
    owner: Endpoint<Rc>,
}

impl VerbsQp {
    pub(super) fn new(owner: Endpoint<Rc>) -> Result<Self> {
        let device = owner.iface.device();
        assert_eq!(device.backend(), Backend::Verbs, "the provider must still own the rings");
        let context = device.as_raw().cast::<ibv_context>();
        // SAFETY: the context is open, and its operations never change.
        let operations =
            unsafe { (*context).poll_cq.zip((*context).post_send).zip((*context).post_recv) };
        let ((poll_cq, post_send), post_recv) =
            operations.context("the provider has no data path")?;
        let (qp, cq) = (owner.qp.as_raw().cast(), owner.cq.as_raw().cast());
        Ok(Self { qp, cq, poll_cq, post_send, post_recv, completions: Default::default(), owner })
    }

    #[inline]
    fn poll(&mut self) -> Result<&[ibv_wc]> {
        // SAFETY: the CQ is live, nobody else polls it, and there is room for `BATCH` entries.
        let count =
            unsafe { (self.poll_cq)(self.cq, BATCH as c_int, self.completions.as_mut_ptr()) };
        self.completions.get(..count as usize).context("ibv_poll_cq failed")
    }
}

#[derive(Default)]
struct Write {
    wr: ibv_send_wr,
    sge: ibv_sge,
    payload: u64,
}

pub(super) struct VerbsWriter {
    pub(super) qp: VerbsQp,
    /// Linked and filled once, as in perftest. A post changes only ids and payloads. The list
    /// points into itself, so all access is by `as_mut_ptr`, which keeps those pointers valid.
    list: Vec<Write>,
}

impl VerbsWriter {
    pub(super) fn new(qp: VerbsQp, to: RemoteRegion) -> Self {
        let mut list = Vec::from_iter((0..BATCH).map(|_| Write::default()));
        let mut next = null_mut();
        for index in (0..BATCH).rev() {
            // SAFETY: the index is inside the list.
            unsafe {
                let write = list.as_mut_ptr().add(index);
                let addr = (&raw const (*write).payload).expose_provenance() as u64;
                (*write).sge = ibv_sge { addr, length: 8, lkey: 0 };
                (*write).wr = ibv_send_wr {
                    next,
                    sg_list: &raw mut (*write).sge,
                    num_sge: 1,
                    opcode: IBV_WR_RDMA_WRITE,
                    send_flags: IBV_SEND_SIGNALED | IBV_SEND_INLINE,
                    wr: SendTarget { rdma: RdmaTarget { remote_addr: to.addr(), rkey: to.rkey() } },
                    ..Default::default()
                };
                next = &raw mut (*write).wr;
            }
        }
        Self { qp, list }
    }
}

impl Writer for VerbsWriter {
    #[inline]
    fn post<const N: usize>(&mut self, first: u64) -> Result<()> {
        // SAFETY: the last `N` requests are a list whose data is inline, so nothing points into it
        // after the call. The QP is live, and nobody else posts to it.
        let errno = unsafe {
            let list = self.list.as_mut_ptr().add(BATCH - N);
            for (index, id) in (0..N).zip(first..) {
                ((*list.add(index)).wr.wr_id, (*list.add(index)).payload) = (id, id);
            }
            (self.qp.post_send)(self.qp.qp, &raw mut (*list).wr, &mut null_mut())
        };
        check_post("send", errno)
    }

    #[inline]
    fn poll(&mut self, sum: &mut u64) -> Result<usize> {
        let completions = self.qp.poll()?;
        for wc in completions {
            *sum += if wc.status == IBV_WC_SUCCESS { wc.wr_id } else { 0 };
        }
        Ok(completions.len())
    }
}

pub(super) struct VerbsServer {
    qp: VerbsQp,
    /// A round of receive buffers, and then a round of responses. It is dropped after the QP.
    _region: Region<Shared>,
    /// Filled once. A post changes only addresses, lengths, flags and links.
    sends: [(ibv_send_wr, ibv_sge); BATCH],
    receives: [(ibv_recv_wr, ibv_sge); BATCH],
    responses: u64,
    max_inline: usize,
    answered: u64,
}

impl VerbsServer {
    pub(super) fn new(qp: VerbsQp) -> Result<Self> {
        let region = qp.owner.iface.region(&[0; 2 * ROUND as usize * BUFFER_BYTES])?;
        let start = region.iova();
        let sge = ibv_sge { addr: 0, length: BUFFER_BYTES as u32, lkey: region.lkey() };
        let send = ibv_send_wr { num_sge: 1, opcode: IBV_WR_SEND, ..Default::default() };
        let mut server = Self {
            sends: [(send, sge); BATCH],
            receives: [(ibv_recv_wr { num_sge: 1, ..Default::default() }, sge); BATCH],
            responses: start + ROUND * BUFFER_BYTES as u64,
            max_inline: workload::max_inline(&qp.owner),
            answered: 0,
            qp,
            _region: region,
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
        check_post("send", unsafe { (self.qp.post_send)(self.qp.qp, list, &mut null_mut()) })
    }

    fn post_receives(&mut self, count: usize) -> Result<()> {
        let list = self.receives[..count].iter_mut().rfold(null_mut(), |next, (receive, sge)| {
            (receive.next, receive.sg_list) = (next, sge);
            receive
        });
        // SAFETY: the list is live, and names only the region, which is dropped after the QP.
        check_post("recv", unsafe { (self.qp.post_recv)(self.qp.qp, list, &mut null_mut()) })
    }
}

impl Server for VerbsServer {
    #[inline(never)]
    fn serve(&mut self) -> Result<usize> {
        let completions = self.qp.poll()?;
        let (count, mut requests) = (completions.len(), 0);
        for wc in completions {
            ensure!(wc.status == IBV_WC_SUCCESS, "an RPC failed on bare verbs");
            if wc.opcode & IBV_WC_RECV == 0 {
                continue;
            }
            let (request, len) = (wc.wr_id, wc.byte_len);
            ensure!(len as usize >= ID_BYTES, "a request has no id");
            let response = self.responses + self.answered % ROUND * BUFFER_BYTES as u64;
            let [from, to] = [request, response].map(|at| with_exposed_provenance_mut(at as usize));
            // SAFETY: both are buffers of the region. The request has arrived, and the client has
            // received the response of the last round.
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
        Ok(count)
    }

    fn answered(&self) -> u64 {
        self.answered
    }
}
