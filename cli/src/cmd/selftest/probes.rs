//! What a device does with requests that the driver never makes.
//!
//! A probe passes whatever it finds, unless the driver relies on another answer.

use std::convert::identity;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Access, CompletionChannel, CqBuilder, Event, Rc, Region, Shared, Ud};
use mlx5_hwdefs::{Cqe, DS_BYTES, GRH_BYTES, Opcode, Syndrome, WaitEnableSeg};

use super::raw::{self, RawQp};
use super::rig::{QUIET, Rig, endpoint, skip, with_stale_rkey};
use crate::common::endpoint::{Endpoint, connect, contents, poll};
use crate::common::pattern::ensure_eq;

/// Offsets in a WQE.
const OPCODE: usize = 3;
const DS: usize = 7;
const RESERVED: std::ops::Range<usize> = 8..11;
const RADDR_LOW_BYTE: usize = DS_BYTES + 7;
const WRITE_DATA: usize = 2 * DS_BYTES + 4;
const DATAGRAM_LENGTH: usize = 4 * DS_BYTES;

const PAYLOAD: &[u8; 8] = b"the ring";

/// A raw QP whose WQE is a signalled inline write to `target`.
struct Writer {
    raw: RawQp<Rc>,
    peer: Endpoint<Rc>,
    target: Region<Shared>,
}

impl Writer {
    fn new(rig: &Rig) -> Result<Self> {
        Self::on(rig.rc()?)
    }

    fn on([mut a, peer]: [Endpoint<Rc>; 2]) -> Result<Self> {
        let target = peer.iface.region(&[0; 8])?;
        a.qp.write(target.remote()).signaled(0).inline(PAYLOAD)?;
        Ok(Self { raw: RawQp::new(a)?, peer, target })
    }

    fn with_blueflame(rig: &Rig) -> Result<Self> {
        let writer = Self::new(rig)?;
        ensure!(writer.raw.has_blueflame(), skip("the QP has no BlueFlame"));
        Ok(writer)
    }

    fn with_channel(rig: &Rig) -> Result<(Self, CompletionChannel)> {
        let channel = rig.requester.device().completion_channel()?;
        let ends = rig.pair_on([&|cq: CqBuilder| cq.channel(&channel), &identity], identity)?;
        Ok((Self::on(ends)?, channel))
    }
}

fn outcome(cqe: Cqe) -> String {
    cqe.error().map_or("success".into(), |error| {
        let (syndrome, vendor) = (error.syndrome, error.vendor_syndrome);
        let name = syndrome.name().unwrap_or("unknown");
        format!("syndrome {:#04x} ({name}), vendor {vendor:#04x}", syndrome.0)
    })
}

fn next_outcome<T>(rig: &Rig, raw: &mut RawQp<T>) -> Result<String> {
    Ok(rig.soon(|| Ok(raw.poll()))?.map_or("no CQE".into(), outcome))
}

fn succeeded(cqe: Cqe) -> Result<()> {
    ensure!(cqe.error().is_none(), "a valid write gets {}", outcome(cqe));
    Ok(())
}

/// Returns the published WQE's CQE, and whether it came before the QP's own doorbell.
fn before_doorbell(raw: &mut RawQp<Rc>) -> Result<(Cqe, bool)> {
    if let Some(cqe) = raw.endpoint().iface.deadline.poll_for(QUIET, || Ok(raw.poll()))? {
        return Ok((cqe, true));
    }
    raw.ring();
    Ok((raw.next()?, false))
}

/// Posts the write once `corrupt` has changed it.
fn corrupted(rig: &Rig, what: &str, corrupt: impl FnOnce(&mut RawQp<Rc>)) -> Result<String> {
    let mut writer = Writer::new(rig)?;
    corrupt(&mut writer.raw);
    writer.raw.post();
    Ok(format!("{what} gets {}", next_outcome(rig, &mut writer.raw)?))
}

pub(super) fn doorbell_needed(rig: &Rig) -> Result<String> {
    let mut writer = Writer::new(rig)?;
    writer.raw.publish();
    let (cqe, early) = before_doorbell(&mut writer.raw)?;
    succeeded(cqe)?;
    Ok(format!("a published WQE {} its doorbell", if early { "ran before" } else { "waited for" }))
}

pub(super) fn doorbell_page(rig: &Rig) -> Result<String> {
    let Writer { mut raw, mut peer, target: _target } = Writer::new(rig)?;
    peer.qp.nop().post()?;
    let other_context = RawQp::new(peer)?;
    raw.publish();
    other_context.store(&raw.wqe[..8]);
    let (cqe, early) = before_doorbell(&mut raw)?;
    succeeded(cqe)?;
    Ok(format!("a doorbell on another page was {}", if early { "obeyed" } else { "dropped" }))
}

pub(super) fn blueflame_copy(rig: &Rig) -> Result<String> {
    const TRIES: usize = 16;
    const COPIED: &[u8; 8] = b"the copy";
    let Writer { raw, target, .. } = &mut Writer::with_blueflame(rig)?;
    let mut copies = 0;
    for _ in 0..TRIES {
        target.write(0, &[0; 8])?;
        raw.publish();
        let mut copy = raw.wqe.clone();
        copy[WRITE_DATA..][..8].copy_from_slice(COPIED);
        raw.store(&copy);
        raw.switch_halves();
        let cqe = raw.next()?;
        if cqe.error().is_some() {
            return Ok(format!("a copy that differs from the ring gets {}", outcome(cqe)));
        }
        let written =
            rig.deadline.until(|| Ok(Some(contents(target)?).filter(|now| !now.contains(&0))))?;
        ensure!(
            written == COPIED || written == PAYLOAD,
            "{written:x?} is neither the copy nor the ring"
        );
        copies += usize::from(written == COPIED);
    }
    Ok(format!("the device used the copy, and not the ring, {copies} times of {TRIES}"))
}

pub(super) fn blueflame_half(rig: &Rig) -> Result<String> {
    const COPIES: usize = 32;
    let Writer { raw, .. } = &mut Writer::with_blueflame(rig)?;
    for _ in 0..COPIES {
        raw.publish();
        raw.store(&raw.wqe);
    }
    let mut good = 0;
    while good < COPIES && rig.soon(|| Ok(raw.poll()))?.is_some_and(|cqe| cqe.error().is_none()) {
        good += 1;
    }
    Ok(format!("{good} of {COPIES} copies in a row to one half succeeded"))
}

pub(super) fn wqe_size(rig: &Rig) -> Result<String> {
    corrupted(rig, "a write of one ds", |raw| raw.wqe[DS] = 1)
}

pub(super) fn wqe_reserved(rig: &Rig) -> Result<String> {
    corrupted(rig, "a write with bytes 8 to 10 set", |raw| raw.wqe[RESERVED].fill(0xff))
}

pub(super) fn inline_reply(rig: &Rig) -> Result<String> {
    corrupted(rig, "an inline read", |raw| raw.wqe[OPCODE] = Opcode::RDMA_READ.0)
}

pub(super) fn cross_rights(rig: &Rig) -> Result<String> {
    corrupted(rig, "a WAIT on a plain QP", |raw| {
        (raw.wqe[OPCODE], raw.wqe[DS]) = (Opcode::WAIT.0, 2);
        let reached = WaitEnableSeg::wait(raw.cq().cqn, 0);
        raw.wqe.splice(DS_BYTES.., reached.to_bytes());
    })
}

pub(super) fn wqe_state(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.rc()?;
    let region = b.iface.region(&[0; 8])?;
    a.qp.write(with_stale_rkey(region.remote())).signaled(0).inline(PAYLOAD)?;
    let mut raw = RawQp::new(a)?;
    raw.post();
    raw.next()?.error().context("a write with a stale key succeeded")?;
    // Entering the error state flushes the queue, so wait until that is over.
    ensure!(rig.deadline.poll_for(QUIET, || Ok(raw.poll()))?.is_none(), "one WQE had two CQEs");
    raw.publish();
    let (cqe, early) = before_doorbell(&mut raw)?;
    ensure_eq("the syndrome", cqe.error().map(|error| error.syndrome), Some(Syndrome::FLUSHED))?;
    Ok(format!(
        "a failed QP flushed a new WQE {} a doorbell",
        if early { "without" } else { "only after" }
    ))
}

pub(super) fn datagram_size(rig: &Rig) -> Result<String> {
    let (mut a, mut b) =
        (endpoint::<Ud>(&rig.requester, identity)?, endpoint::<Ud>(&rig.responder, identity)?);
    let (to, len) = (a.qp.destination(&b.qp.address())?, a.qp.address().mtu().bytes() + 1);
    let source = a.iface.region(&vec![0; len as usize])?;
    b.qp.receive(0, b.iface.pd.buffer(GRH_BYTES + len as usize)?)?;
    a.qp.send_to(&to).signaled(0).gather(&[source.slice(..1)?])?;
    let mut raw = RawQp::new(a)?;
    raw.wqe[DATAGRAM_LENGTH..][..4].copy_from_slice(&len.to_be_bytes());
    raw.post();
    let sent = next_outcome(rig, &mut raw)?;
    let arrived = match rig.deadline.poll_for(QUIET, || poll(&mut b.cq))? {
        Some(received) => {
            format!("the receive gave {:?}", received.result().map_err(|failure| failure.status()))
        }
        None => "nothing arrived".into(),
    };
    Ok(format!("a datagram above the MTU gets {sent}, and {arrived}"))
}

pub(super) fn atomic_alignment(rig: &Rig) -> Result<String> {
    rig.require_atomics()?;
    let [mut a, b] = rig.rc()?;
    let words = b.iface.region_with(&[0; 16], Access::REMOTE_ATOMIC)?;
    a.qp.fetch_add(words.remote(), 1).signaled(0).into_buffer(a.iface.pd.buffer(8)?)?;
    let mut raw = RawQp::new(a)?;
    raw.wqe[RADDR_LOW_BYTE] += 4;
    raw.post();
    Ok(format!("an atomic at offset 4 gets {}", next_outcome(rig, &mut raw)?))
}

pub(super) fn atomic_order(rig: &Rig) -> Result<String> {
    const WORD: u64 = 0x0102_0304_0506_0708;
    rig.require_atomics()?;
    let mut b = endpoint::<Rc>(&rig.responder, identity)?;
    let word = b.iface.region_with(&WORD.to_ne_bytes(), Access::REMOTE_ATOMIC)?;
    raw::with_sq_sig_all(&rig.requester, |a| {
        connect(&mut a.qp, &mut b.qp)?;
        let (sender, traces) = mpsc::channel();
        a.cq.trace(move |cqe| drop(sender.send(cqe.to_string())));
        a.qp.fetch_add(word.remote(), 1).signaled(1).into_buffer(a.iface.pd.buffer(8)?)?;
        ensure_eq("the old value", a.done(1)?.fetched(), Some(WORD))?;
        let is_inside = traces.try_recv()?.contains("data-in-CQE");
        ensure!(is_inside, skip("the device did not put the reply inside its CQE"));
        Ok("a reply inside a CQE has the byte order of one in memory".into())
    })
}

pub(super) fn cq_overrun(rig: &Rig) -> Result<String> {
    let Writer { raw, .. } = &mut Writer::new(rig)?;
    let (entries, overrun) = (raw.cq().cqe_cnt, Event::CqFailed(raw.endpoint().cq.id()));
    for held in 0..=entries + 1 {
        raw.post();
        let cqe = rig.deadline.until(|| {
            let has_failed =
                rig.requester.device().next_event(Default::default())? == Some(overrun);
            Ok(if has_failed { Some(None) } else { raw.poll().map(Some) })
        })?;
        let Some(cqe) = cqe else {
            ensure!(held + 1 >= entries, "a CQ of {entries} entries overran at {held}");
            return Ok(format!("a CQ of {entries} entries held {held}, and then failed"));
        };
        succeeded(cqe)?;
    }
    Ok(format!("a CQ of {entries} entries was overwritten, with no event"))
}

fn has_events(raw: &RawQp<Rc>, channel: &mut CompletionChannel, count: u64) -> Result<Option<()>> {
    channel.acknowledge()?;
    Ok((raw.endpoint().cq.counters().events >= count).then_some(()))
}

pub(super) fn arm_behind(rig: &Rig) -> Result<String> {
    let (Writer { raw, .. }, channel) = &mut Writer::with_channel(rig)?;
    raw.post();
    succeeded(raw.next()?)?;
    raw.arm(0, 0);
    let event = rig.soon(|| has_events(raw, channel, 1))?;
    Ok(format!("arming behind the producer {}", event.map_or("did not fire", |()| "fired at once")))
}

pub(super) fn arm_stale(rig: &Rig) -> Result<String> {
    let (Writer { raw, .. }, channel) = &mut Writer::with_channel(rig)?;
    raw.arm(0, 0);
    raw.post();
    rig.deadline.until(|| has_events(raw, channel, 1))?;
    succeeded(raw.next()?)?;
    raw.arm(0, 1);
    raw.post();
    succeeded(raw.next()?)?;
    let event = rig.deadline.poll_for(QUIET, || has_events(raw, channel, 2))?;
    Ok(format!("a stale sequence number was {}", event.map_or("ignored", |()| "obeyed")))
}
