//! The baseline: `ibv_post_send`, `ibv_post_recv` and `ibv_poll_cq`, with nothing of the driver.
//!
//! They are inline functions of `<infiniband/verbs.h>` that call through the context, so the
//! layouts here are ABI.

#![allow(unsafe_code)]

mod rpc;

use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::ptr::null_mut;
use std::{io, slice};

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Backend, RemoteRegion};

use super::cost::{BATCH, Path};
use super::peer::Peer;

pub(super) use rpc::BareServer;

const IBV_SEND_SIGNALED: u32 = 1 << 1;
const IBV_SEND_INLINE: u32 = 1 << 3;
const IBV_WR_RDMA_WRITE: u32 = 0;
const IBV_WC_SUCCESS: u32 = 0;

type PollCq = unsafe extern "C" fn(*mut c_void, c_int, *mut WorkCompletion) -> c_int;
type PostSend = unsafe extern "C" fn(*mut c_void, *mut WorkRequest, *mut *mut WorkRequest) -> c_int;
type PostRecv = unsafe extern "C" fn(*mut c_void, *mut Receive, *mut *mut Receive) -> c_int;

/// The start of `struct ibv_context`.
#[repr(C)]
struct Operations {
    _before: [*const c_void; 12],
    poll_cq: PollCq,
    _between: [*const c_void; 13],
    post_send: PostSend,
    post_recv: PostRecv,
}

/// `struct ibv_sge`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Sge {
    addr: u64,
    length: u32,
    lkey: u32,
}

/// `struct ibv_send_wr`, as a SEND or an RDMA WRITE uses it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct WorkRequest {
    wr_id: u64,
    next: *mut WorkRequest,
    sg_list: *mut Sge,
    num_sge: c_int,
    opcode: u32,
    send_flags: u32,
    imm_data: u32,
    remote_addr: u64,
    rkey: u32,
    _rest: [u32; 19],
}

/// `struct ibv_recv_wr`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Receive {
    wr_id: u64,
    next: *mut Receive,
    sg_list: *mut Sge,
    num_sge: c_int,
}

/// `struct ibv_wc`.
#[repr(C)]
struct WorkCompletion {
    wr_id: u64,
    status: u32,
    opcode: MaybeUninit<u32>,
    _vendor_err: MaybeUninit<u32>,
    byte_len: MaybeUninit<u32>,
    _rest: [MaybeUninit<u32>; 6],
}

const _: () = assert!(size_of::<WorkRequest>() == 128 && offset_of!(WorkRequest, rkey) == 48);
const _: () = assert!(size_of::<WorkCompletion>() == 48 && size_of::<Receive>() == 32);

#[inline]
fn posted(what: &str, errno: c_int) -> Result<()> {
    ensure!(errno == 0, "ibv_post_{what} failed: {}", io::Error::from_raw_os_error(errno));
    Ok(())
}

/// Gives libmlx5 its best setting. Call it before any thread starts, and use verbs from one only.
pub(super) fn drop_locks() {
    // SAFETY: `demo` calls this first, while the process has one thread.
    unsafe { std::env::set_var("MLX5_SINGLE_THREADED", "1") };
}

/// A connected QP that the driver has made on verbs, and never posts to or polls.
pub(super) struct Bare {
    qp: *mut c_void,
    cq: *mut c_void,
    owner: Peer,
    poll_cq: PollCq,
    post_send: PostSend,
    post_recv: PostRecv,
    /// Linked and filled once, as perftest does. A post changes only ids and payloads.
    chain: *mut Chain,
}

#[derive(Default)]
struct Chain {
    requests: [WorkRequest; BATCH],
    sges: [Sge; BATCH],
    payloads: [u64; BATCH],
}

impl Bare {
    pub(super) fn new(peer: Peer, to: RemoteRegion) -> Self {
        let device = peer.pd.device();
        assert_eq!(device.backend(), Backend::Verbs, "the provider must still own the rings");
        // SAFETY: the context is open, and starts with these members.
        let &Operations { poll_cq, post_send, post_recv, .. } = unsafe { &*device.as_raw().cast() };
        let chain = Box::into_raw(Box::<Chain>::default());
        for i in 0..BATCH {
            // SAFETY: `chain` is live, and is only ever reached through this pointer.
            unsafe {
                let addr = (&raw const (*chain).payloads[i]).expose_provenance() as u64;
                (*chain).sges[i] = Sge { addr, length: 8, lkey: 0 };
                (*chain).requests[i] = WorkRequest {
                    next: if i + 1 < BATCH {
                        &raw mut (*chain).requests[i + 1]
                    } else {
                        null_mut()
                    },
                    sg_list: &raw mut (*chain).sges[i],
                    num_sge: 1,
                    opcode: IBV_WR_RDMA_WRITE,
                    send_flags: IBV_SEND_SIGNALED | IBV_SEND_INLINE,
                    remote_addr: to.addr(),
                    rkey: to.rkey(),
                    ..Default::default()
                };
            }
        }
        let (qp, cq) = (peer.qp.as_raw(), peer.cq.as_raw());
        Self { qp, cq, owner: peer, poll_cq, post_send, post_recv, chain }
    }

    #[inline]
    fn poll_into<'a>(
        &mut self,
        room: &'a mut MaybeUninit<[WorkCompletion; BATCH]>,
    ) -> Result<&'a [WorkCompletion]> {
        let completions = room.as_mut_ptr().cast();
        // SAFETY: the CQ is live, nobody else polls it, and there is room for `BATCH` entries.
        let count = unsafe { (self.poll_cq)(self.cq, BATCH as c_int, completions) };
        let count = usize::try_from(count).ok().context("ibv_poll_cq failed")?;
        // SAFETY: the provider has written the id and the status of this many.
        Ok(unsafe { slice::from_raw_parts(completions, count) })
    }
}

impl Path for Bare {
    #[inline]
    fn post<const N: usize>(&mut self, first: u64) -> Result<()> {
        let (chain, start) = (self.chain, BATCH - N);
        // SAFETY: the chain is live, and its last `N` requests are a list whose data is inline, so
        // nothing points into it after the call. The QP is live, and nobody else posts to it.
        let errno = unsafe {
            for (i, id) in (start..BATCH).zip(first..) {
                ((*chain).requests[i].wr_id, (*chain).payloads[i]) = (id, id);
            }
            let list = &raw mut (*chain).requests[start];
            (self.post_send)(self.qp, list, &mut null_mut())
        };
        posted("send", errno)
    }

    #[inline]
    fn poll(&mut self, sum: &mut u64) -> Result<usize> {
        let mut room = MaybeUninit::uninit();
        let completions = self.poll_into(&mut room)?;
        for completion in completions {
            *sum += if completion.status == IBV_WC_SUCCESS { completion.wr_id } else { 0 };
        }
        Ok(completions.len())
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw`, and this is its last use.
        drop(unsafe { Box::from_raw(self.chain) });
    }
}
