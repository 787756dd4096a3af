//! What each loop case posts and polls, and which half of that is measured.

use mlx5_direct::{CompletionQueue, Dc, Destination, Ethernet, Pool, QueuePair, Rc, Ud};
use mlx5_hwdefs::{CqeFormat, Opcode, Transport};

use crate::BATCH;
use crate::direct::*;

#[derive(Clone, Copy)]
pub enum Post {
    Rc(fn(&mut QueuePair<Rc>, &mut Mem, u64)),
    Many(fn(&mut [QueuePair<Rc>], &mut Mem, u64)),
    Ud(fn(&mut QueuePair<Ud>, &Destination, &mut Mem, u64)),
    Dc(fn(&mut QueuePair<Dc>, &Destination<Dc>, &mut Mem, u64)),
    Ethernet(fn(&mut QueuePair<Ethernet>, &mut Mem, u64)),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measures {
    Post,
    Poll,
    Both,
}

/// Where a message's bytes are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Data {
    Inline,
    Sges(usize),
    /// In a pooled buffer, which holds the message's id.
    Pooled,
    /// They arrive, in a pooled buffer.
    Received,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    pub measures: Measures,
    /// The name of the C paths' function, without the path's prefix, and the driver's function.
    pub post: (&'static str, Post),
    pub poll: (&'static str, fn(&mut CompletionQueue, &mut Pool) -> u64),
    /// The messages in a round.
    pub messages: usize,
    pub opcode: Opcode,
    pub bytes: usize,
    pub data: Data,
    /// The messages to a doorbell.
    pub batch: usize,
    /// The messages to a CQE.
    pub signal_every: usize,
    pub qps: usize,
    pub depth: usize,
    pub format: CqeFormat,
}

/// All loop cases, with rounds of `N` messages.
pub fn all<const N: usize>() -> Vec<Case> {
    let named = |name, post| Case {
        name,
        measures: Measures::Post,
        post: (name, post),
        poll: ("poll16", poll_ids::<N, 1>),
        messages: N,
        opcode: Opcode::RDMA_WRITE,
        bytes: 8,
        data: Data::Inline,
        batch: 1,
        signal_every: 1,
        qps: 1,
        depth: 4 * N,
        format: CqeFormat::Plain,
    };
    let rc = |name, post| named(name, Post::Rc(post));
    let polled = |name, case| Case { name, measures: Measures::Poll, ..case };
    let send = |case| Case { opcode: Opcode::SEND, ..case };
    let gather = |sges, case| Case { bytes: 64, data: Data::Sges(sges), ..case };
    let batched = |signal_every, case| Case { batch: BATCH, signal_every, ..case };
    let both = |poll, case| Case { measures: Measures::Both, poll, ..case };

    let post_ring = rc("post_ring", write::<N, 8>);
    let atomic = Case { opcode: Opcode::ATOMIC_FA, ..rc("fetch_add", fetch_add::<N>) };
    let frames = send(gather(1, named("ethernet16", Post::Ethernet(ethernet16::<N>))));
    let pooled = Case { data: Data::Pooled, ..send(rc("pooled", pooled::<N>)) };
    let refill = Case { data: Data::Received, ..rc("refill", refill::<N>) };
    let refill = Case { poll: ("poll_receive", poll_receive::<N>), ..refill };
    let idle = Case { messages: 0, poll: ("poll_empty", poll_empty::<N>), ..rc("", |_, _, _| ()) };
    let shared = Case { depth: N, ..named("post_to_each", Post::Many(post_to_each::<N>)) };
    vec![
        post_ring,
        batched(1, rc("post_batch16", write_chains::<N, true>)),
        polled("poll16", post_ring),
        Case { bytes: 32, ..rc("inline32", write::<N, 32>) },
        Case { bytes: 64, ..rc("inline64", write::<N, 64>) },
        Case { bytes: 128, ..rc("inline128", write::<N, 128>) },
        Case { bytes: 220, ..rc("inline220", write::<N, 220>) },
        send(gather(1, rc("send_pointer", send_pointer::<N>))),
        send(gather(4, rc("gather4", gather4::<N>))),
        Case { opcode: Opcode::RDMA_READ, ..gather(1, rc("read", read::<N>)) },
        // The driver's replies come in pooled buffers, which C does not need.
        Case { data: Data::Sges(1), poll: ("poll16", poll_pooled::<N>), ..atomic },
        send(named("ud_send", Post::Ud(ud_send::<N>))),
        named("dc_write", Post::Dc(dc_write::<N>)),
        Case { poll: ("poll_bursts", poll_ids::<N, BATCH>), ..batched(BATCH, frames) },
        both(("poll_pooled", poll_pooled::<N>), batched(1, pooled)),
        both(("poll_one", poll_ids::<N, N>), batched(N, rc("signal64", write_chains::<N, false>))),
        refill,
        polled("poll_receive", refill),
        polled("poll_compressed", Case { format: CqeFormat::Compressed, ..refill }),
        polled("poll_empty", idle),
        polled("poll_qps1", shared),
        polled("poll_qps100", Case { qps: 100, ..shared }),
        polled("poll_qps1000", Case { qps: 1000, ..shared }),
    ]
}

impl Case {
    pub fn transport(&self) -> Transport {
        match self.post.1 {
            Post::Rc(_) | Post::Many(_) => Transport::Rc,
            Post::Ud(_) => Transport::Ud,
            Post::Dc(_) => Transport::Dc,
            Post::Ethernet(_) => Transport::Ethernet,
        }
    }

    /// The SGEs of one message.
    pub fn sges(&self) -> usize {
        match self.data {
            Data::Inline => 0,
            Data::Sges(count) => count,
            Data::Pooled | Data::Received => 1,
        }
    }

    pub fn max_inline(&self) -> usize {
        if self.data == Data::Inline { self.bytes } else { 0 }
    }

    pub fn recv_depth(&self) -> usize {
        if self.data == Data::Received { self.depth } else { 0 }
    }
}
