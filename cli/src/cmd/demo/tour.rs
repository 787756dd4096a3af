//! Each kind of operation once, with its result verified, and one WQE with its CQE.

use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Backend, Buffer, Completion};

use super::peer::{Peer, REGION_BYTES};

type Step = fn(&mut Peer, &mut Peer) -> Result<String>;

pub(super) fn run([a, b]: &mut [Peer; 2]) -> Result<()> {
    let steps: [(&str, Step); 4] =
        [("send", send), ("write", write), ("read", read), ("atomics", atomics)];
    say!("")?;
    for (name, step) in steps {
        let outcome = step(a, b).with_context(|| format!("the {name} step failed"))?;
        say!("  {name:<8} {outcome}")?;
    }
    show_wqe(a, b)
}

/// Bytes that differ from seed to seed, and do not repeat at a power of two.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((seed + at) % 251) as u8).collect()
}

fn buffer_of(peer: &Peer, bytes: &[u8]) -> Result<Buffer> {
    let mut buffer = peer.pd.buffer(bytes.len())?;
    buffer.extend_from_slice(bytes)?;
    Ok(buffer)
}

fn holds(completion: &Completion, bytes: &[u8]) -> bool {
    completion.buffer().is_some_and(|buffer| **buffer == *bytes)
}

fn send(a: &mut Peer, b: &mut Peer) -> Result<String> {
    let (greeting, reply) = (b"hello, peer", pattern(1, REGION_BYTES));
    b.qp.receive(1, b.pd.buffer(64)?)?;
    a.qp.send().immediate(0xfeed).signaled(2).inline(greeting)?;
    a.complete()?;
    let received = b.complete()?;
    ensure!(holds(&received, greeting), "the greeting arrived damaged");
    ensure!(received.immediate() == Some(0xfeed), "the immediate arrived damaged");

    a.qp.receive(3, a.pd.buffer(reply.len())?)?;
    let buffer = buffer_of(b, &reply)?;
    b.qp.send().signaled(4).buffer(buffer)?;
    b.complete()?;
    ensure!(holds(&a.complete()?, &reply), "the reply arrived damaged");
    Ok(format!("ok: {} bytes inline with an immediate, and {} back", greeting.len(), reply.len()))
}

fn write(a: &mut Peer, b: &mut Peer) -> Result<String> {
    let bytes = pattern(2, REGION_BYTES);
    let (header, payload) = bytes.split_at(16);
    let buffer = buffer_of(a, payload)?;
    a.qp.write(b.region.remote()).signaled(5).header(header).buffer(buffer)?;
    a.complete()?;
    // The acknowledgement can overtake the data on its way to memory. A receive's CQE cannot.
    b.qp.receive_empty(6)?;
    a.qp.write(b.region.remote()).immediate(0).signaled(7).empty()?;
    a.complete()?;
    b.complete()?;

    let mut landed = vec![0; bytes.len()];
    b.region.read(0, &mut landed)?;
    ensure!(landed == bytes, "the peer's memory does not hold what was written");
    Ok(format!(
        "ok: an inline header of {} bytes and {} more, in one WQE",
        header.len(),
        payload.len()
    ))
}

fn read(a: &mut Peer, b: &mut Peer) -> Result<String> {
    let bytes = pattern(3, REGION_BYTES);
    b.region.write(0, &bytes)?;
    a.qp.read(b.region.remote()).signaled(8).into_buffer(a.pd.buffer(bytes.len())?, bytes.len())?;
    ensure!(holds(&a.complete()?, &bytes), "what was read is not what the peer's memory holds");
    Ok(format!("ok: {} bytes of the peer's memory", bytes.len()))
}

fn atomics(a: &mut Peer, b: &mut Peer) -> Result<String> {
    if !a.pd.device().has_atomics() {
        return Ok("skipped: the device has none".into());
    }
    let word = b.region.remote();
    b.region.write(0, &40u64.to_ne_bytes())?;
    a.qp.fetch_add(word, 2).signaled(9).into_buffer(a.pd.buffer(8)?)?;
    a.qp.compare_swap(word, 42, 7).signaled(10).into_buffer(a.pd.buffer(8)?)?;
    a.qp.compare_swap(word, 42, 0).signaled(11).into_buffer(a.pd.buffer(8)?)?;
    for expected in [40, 42, 7] {
        let found = a.complete()?.fetched();
        ensure!(found == Some(expected), "an atomic found {found:?}, not {expected}");
    }
    ensure!(b.region.load_acquire(0)? == 7, "a compare-and-swap that did not match still swapped");
    Ok("ok: fetch-add took 40 to 42, compare-swap 42 to 7, and a second one left it".into())
}

fn show_wqe(a: &mut Peer, b: &Peer) -> Result<()> {
    let ((wqe_sender, wqes), (cqe_sender, cqes)) = (mpsc::channel(), mpsc::channel());
    a.qp.trace(move |wqe| drop(wqe_sender.send(format!("{wqe:#}"))));
    a.cq.trace(move |cqe| drop(cqe_sender.send(format!("{cqe}"))));
    a.qp.write(b.region.remote().at(64)).signaled(12).inline(b"hello")?;
    a.complete()?;
    a.qp.untrace();
    a.cq.untrace();

    let (wqe_fate, cqe_origin) = match a.pd.device().backend() {
        Backend::Direct => (format!("rung by {}", a.qp.doorbell()), "that the device wrote"),
        _ => ("then turned into a work request".into(), "made from its work completion"),
    };
    say!("\nOne WQE as it lies in the send ring, {wqe_fate}:\n")?;
    wqes.try_recv()?.lines().try_for_each(|line| say!("  {line}"))?;
    say!("\nThe CQE {cqe_origin}:\n\n  {}", cqes.try_recv()?)
}
