//! Each kind of operation once, with its result verified, and one WQE with its CQE.

use std::sync::mpsc;

use anyhow::{Context, Result};
use mlx5_direct::{Access, Backend, Rc};

use crate::common::endpoint::{Endpoint, contents};
use crate::common::pattern::{compare, data, ensure_data, ensure_eq};

const LEN: usize = 16 << 10;

type Peer = Endpoint<Rc>;
type Step = fn(&mut Peer, &mut Peer) -> Result<String>;

pub(super) fn run([a, b]: &mut [Peer; 2]) -> Result<()> {
    let steps: [(&str, Step); 4] =
        [("send", send), ("write", write), ("read", read), ("atomics", atomics)];
    for (name, step) in steps {
        let outcome = step(a, b).with_context(|| format!("the {name} step failed"))?;
        say!("  {name:<8} {outcome}")?;
        a.iface.deadline.restart();
        b.iface.deadline.restart();
    }
    show_wqe(a, b)
}

fn send(a: &mut Peer, b: &mut Peer) -> Result<String> {
    let (hello, reply) = (b"hello, peer", data(1, LEN));
    b.qp.receive(1, b.iface.pd.buffer(64)?)?;
    a.qp.send().immediate(0xfeed).signaled(2).inline(hello)?;
    a.done(2)?;
    let received = b.done(1)?;
    ensure_data(&received, hello)?;
    ensure_eq("the immediate", received.immediate(), Some(0xfeed))?;

    a.qp.receive(3, a.iface.pd.buffer(LEN)?)?;
    b.qp.send().signaled(4).buffer(b.iface.buffer(&reply)?)?;
    b.done(4)?;
    ensure_data(&a.done(3)?, &reply)?;
    Ok(format!("ok: {} bytes inline with an immediate, and {LEN} back", hello.len()))
}

fn write(a: &mut Peer, b: &mut Peer) -> Result<String> {
    const HEADER: usize = 16;
    let (bytes, region) = (data(2, LEN), b.iface.region(&[0; LEN])?);
    let (header, payload) = bytes.split_at(HEADER);
    a.qp.write(region.remote()).signaled(5).header(header).buffer(a.iface.buffer(payload)?)?;
    a.done(5)?;
    // The acknowledgement can overtake the data on its way to memory. A receive's CQE cannot.
    b.qp.receive_empty(6)?;
    a.qp.write(region.remote()).immediate(0).signaled(7).empty()?;
    a.done(7)?;
    b.done(6)?;
    compare(&contents(&region)?, &bytes).context("the peer's memory is wrong")?;
    Ok(format!("ok: an inline header of {HEADER} bytes and {} more, in one WQE", payload.len()))
}

fn read(a: &mut Peer, b: &mut Peer) -> Result<String> {
    let bytes = data(3, LEN);
    let region = b.iface.region(&bytes)?;
    a.qp.read(region.remote()).signaled(8).into_buffer(a.iface.pd.buffer(LEN)?, LEN)?;
    ensure_data(&a.done(8)?, &bytes)?;
    Ok(format!("ok: {LEN} bytes of the peer's memory"))
}

fn atomics(a: &mut Peer, b: &mut Peer) -> Result<String> {
    if !a.iface.device().has_atomics() {
        return Ok("skipped: the device has none".into());
    }
    let word = b.iface.region_with(&40u64.to_ne_bytes(), Access::REMOTE_ATOMIC)?;
    a.qp.fetch_add(word.remote(), 2).signaled(9).into_buffer(a.iface.pd.buffer(8)?)?;
    a.qp.compare_swap(word.remote(), 42, 7).signaled(10).into_buffer(a.iface.pd.buffer(8)?)?;
    a.qp.compare_swap(word.remote(), 42, 0).signaled(11).into_buffer(a.iface.pd.buffer(8)?)?;
    for (id, expected) in (9..).zip([40, 42, 7]) {
        ensure_eq("the old value", a.done(id)?.fetched(), Some(expected))?;
    }
    ensure_eq("the last value", word.load_acquire(0)?, 7)?;
    Ok("ok: fetch-add took 40 to 42, compare-swap 42 to 7, and a second one left it".into())
}

fn show_wqe(a: &mut Peer, b: &Peer) -> Result<()> {
    let region = b.iface.region(&[0; 128])?;
    let ((wqe_sender, wqes), (cqe_sender, cqes)) = (mpsc::channel(), mpsc::channel());
    a.qp.trace(move |wqe| drop(wqe_sender.send(format!("{wqe:#}"))));
    a.cq.trace(move |cqe| drop(cqe_sender.send(format!("{cqe}"))));
    a.qp.write(region.remote().at(64)).signaled(12).inline(b"hello")?;
    a.done(12)?;
    a.qp.untrace();
    a.cq.untrace();

    let (posted, origin) = match a.iface.device().backend() {
        Backend::Direct => (format!("rung by {}", a.qp.doorbell()), "that the device wrote"),
        _ => ("then turned into a work request".into(), "made from its work completion"),
    };
    say!("\nOne WQE as it lies in the send ring, {posted}:\n")?;
    wqes.try_recv()?.lines().try_for_each(|line| say!("  {line}"))?;
    say!("\nThe CQE {origin}:\n\n  {}", cqes.try_recv()?)
}
