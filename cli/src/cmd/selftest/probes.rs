//! What a device does with requests that the driver never makes.
//!
//! A probe passes whatever it finds, unless the driver relies on another answer.

use std::convert::identity;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Access, CompletionChannel, Event, Rc, Region, Shared, Ud};
use mlx5_hwdefs::{Cqe, DS_BYTES, GRH_BYTES, Opcode, Syndrome, WaitEnableSeg};

use super::bare::{self, Bare};
use super::errors::with_stale_key;
use super::rig::{End, QUIET, Rig, Skip, connect, contents, poll, same};

/// Offsets in a WQE.
const OPCODE: usize = 3;
const DS: usize = 7;
const RESERVED: std::ops::Range<usize> = 8..11;
const RADDR_LOW_BYTE: usize = DS_BYTES + 7;
const WRITE_DATA: usize = 2 * DS_BYTES + 4;
const DATAGRAM_LENGTH: usize = 4 * DS_BYTES;

const PAYLOAD: &[u8; 8] = b"the ring";

/// A bare QP whose WQE is a signalled inline write to `target`.
struct Writer {
    bare: Bare<Rc>,
    peer: End<Rc>,
    target: Region<Shared>,
}

impl Writer {
    fn new(rig: &Rig) -> Result<Self> {
        Self::on(rig.rc()?)
    }

    fn on([mut a, peer]: [End<Rc>; 2]) -> Result<Self> {
        let target = peer.side.region(&[0; 8])?;
        a.qp.write(target.remote()).signaled(0).inline(PAYLOAD)?;
        Ok(Self { bare: Bare::new(a)?, peer, target })
    }

    fn with_blueflame(rig: &Rig) -> Result<Self> {
        let writer = Self::new(rig)?;
        ensure!(writer.bare.has_blueflame(), Skip::new("the QP has no BlueFlame"));
        Ok(writer)
    }

    fn with_channel(rig: &Rig) -> Result<(Self, CompletionChannel)> {
        let channel = rig.requester.pd.device().completion_channel()?;
        let mut a = rig.requester.end_on(|cq| cq.channel(&channel), identity)?;
        let mut b = rig.responder.end(identity)?;
        connect(&mut a.qp, &mut b.qp)?;
        Ok((Self::on([a, b])?, channel))
    }
}

fn outcome(cqe: Cqe) -> String {
    cqe.error().map_or("success".into(), |error| {
        let (syndrome, vendor) = (error.syndrome, error.vendor_syndrome);
        let name = syndrome.name().unwrap_or("unknown");
        format!("syndrome {:#04x} ({name}), vendor {vendor:#04x}", syndrome.0)
    })
}

fn answer<T>(bare: &mut Bare<T>) -> Result<String> {
    Ok(bare.side().clone().soon(|| Ok(bare.poll()))?.map_or("no CQE".into(), outcome))
}

fn succeeded(cqe: Cqe) -> Result<()> {
    ensure!(cqe.error().is_none(), "a sound write gets {}", outcome(cqe));
    Ok(())
}

/// Gives the published WQE's CQE, and whether it came before the QP's own doorbell.
fn before_doorbell(bare: &mut Bare<Rc>) -> Result<(Cqe, bool)> {
    if let Some(cqe) = bare.side().clone().watch(QUIET, || Ok(bare.poll()))? {
        return Ok((cqe, true));
    }
    bare.ring();
    Ok((bare.next()?, false))
}

/// Posts the write once `spoil` has changed it.
fn spoilt(rig: &Rig, what: &str, spoil: impl FnOnce(&mut Bare<Rc>)) -> Result<String> {
    let mut writer = Writer::new(rig)?;
    spoil(&mut writer.bare);
    writer.bare.post();
    Ok(format!("{what} gets {}", answer(&mut writer.bare)?))
}

pub(super) fn doorbell_needed(rig: &Rig) -> Result<String> {
    let mut writer = Writer::new(rig)?;
    writer.bare.publish();
    let (cqe, early) = before_doorbell(&mut writer.bare)?;
    succeeded(cqe)?;
    Ok(format!("a published WQE {} its doorbell", if early { "ran before" } else { "waited for" }))
}

pub(super) fn doorbell_page(rig: &Rig) -> Result<String> {
    let Writer { mut bare, mut peer, target: _target } = Writer::new(rig)?;
    peer.qp.nop().post()?;
    let other_context = Bare::new(peer)?;
    bare.publish();
    other_context.store(&bare.wqe[..8]);
    let (cqe, early) = before_doorbell(&mut bare)?;
    succeeded(cqe)?;
    Ok(format!("a doorbell on another page was {}", if early { "obeyed" } else { "dropped" }))
}

pub(super) fn blueflame_copy(rig: &Rig) -> Result<String> {
    const TRIES: usize = 16;
    const COPIED: &[u8; 8] = b"the copy";
    let Writer { mut bare, peer, mut target } = Writer::with_blueflame(rig)?;
    let mut copies = 0;
    for _ in 0..TRIES {
        target.write(0, &[0; 8])?;
        bare.publish();
        let mut copy = bare.wqe.clone();
        copy[WRITE_DATA..][..8].copy_from_slice(COPIED);
        bare.store(&copy);
        bare.switch_halves();
        let cqe = bare.next()?;
        if cqe.error().is_some() {
            return Ok(format!("a copy that differs from the ring gets {}", outcome(cqe)));
        }
        let landed =
            peer.side.until(|| Ok(Some(contents(&target)?).filter(|now| !now.contains(&0))))?;
        ensure!(
            landed == COPIED || landed == PAYLOAD,
            "{landed:x?} is neither the copy nor the ring"
        );
        copies += usize::from(landed == COPIED);
    }
    Ok(format!("the device used the copy, and not the ring, {copies} times of {TRIES}"))
}

pub(super) fn blueflame_half(rig: &Rig) -> Result<String> {
    const COPIES: usize = 32;
    let Writer { mut bare, peer: _peer, target: _target } = Writer::with_blueflame(rig)?;
    for _ in 0..COPIES {
        bare.publish();
        bare.store(&bare.wqe);
    }
    let mut good = 0;
    while good < COPIES
        && rig.requester.soon(|| Ok(bare.poll()))?.is_some_and(|cqe| cqe.error().is_none())
    {
        good += 1;
    }
    Ok(format!("{good} of {COPIES} copies in a row to one half succeeded"))
}

pub(super) fn wqe_size(rig: &Rig) -> Result<String> {
    spoilt(rig, "a write of one ds", |bare| bare.wqe[DS] = 1)
}

pub(super) fn wqe_reserved(rig: &Rig) -> Result<String> {
    spoilt(rig, "a write with bytes 8 to 10 set", |bare| bare.wqe[RESERVED].fill(0xff))
}

pub(super) fn inline_reply(rig: &Rig) -> Result<String> {
    spoilt(rig, "an inline read", |bare| bare.wqe[OPCODE] = Opcode::RDMA_READ.0)
}

pub(super) fn cross_rights(rig: &Rig) -> Result<String> {
    spoilt(rig, "a WAIT on a plain QP", |bare| {
        (bare.wqe[OPCODE], bare.wqe[DS]) = (Opcode::WAIT.0, 2);
        let reached = WaitEnableSeg::wait(bare.cqn(), 0);
        bare.wqe.splice(DS_BYTES.., reached.to_bytes());
    })
}

pub(super) fn wqe_state(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.rc()?;
    let region = b.side.region(&[0; 8])?;
    a.qp.write(with_stale_key(region.remote())).signaled(0).inline(PAYLOAD)?;
    let mut bare = Bare::new(a)?;
    bare.post();
    bare.next()?.error().context("a write with a stale key succeeded")?;
    // The move to the error state flushes what it finds, so that must be over.
    ensure!(b.side.watch(QUIET, || Ok(bare.poll()))?.is_none(), "one WQE had two CQEs");
    bare.publish();
    let (cqe, early) = before_doorbell(&mut bare)?;
    same("the syndrome", cqe.error().map(|error| error.syndrome), Some(Syndrome::FLUSHED))?;
    Ok(format!(
        "a failed QP flushed a new WQE {} a doorbell",
        if early { "without" } else { "only after" }
    ))
}

pub(super) fn datagram_size(rig: &Rig) -> Result<String> {
    let (mut a, mut b) = (rig.requester.end::<Ud>(identity)?, rig.responder.end::<Ud>(identity)?);
    let (to, len) = (a.qp.destination(&b.qp.address())?, a.qp.address().mtu().bytes() + 1);
    let source = a.side.region(&vec![0; len as usize])?;
    b.qp.receive(0, b.side.pd.buffer(GRH_BYTES + len as usize)?)?;
    a.qp.send_to(&to).signaled(0).gather(&[source.slice(..1)?])?;
    let mut bare = Bare::new(a)?;
    bare.wqe[DATAGRAM_LENGTH..][..4].copy_from_slice(&len.to_be_bytes());
    bare.post();
    let sent = answer(&mut bare)?;
    let arrived = match b.side.watch(QUIET, || poll(&mut b.cq))? {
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
    let words = b.side.region_with(&[0; 16], Access::REMOTE_ATOMIC)?;
    a.qp.fetch_add(words.remote(), 1).signaled(0).into_buffer(a.side.pd.buffer(8)?)?;
    let mut bare = Bare::new(a)?;
    bare.wqe[RADDR_LOW_BYTE] += 4;
    bare.post();
    Ok(format!("an atomic at offset 4 gets {}", answer(&mut bare)?))
}

pub(super) fn atomic_order(rig: &Rig) -> Result<String> {
    const WORD: u64 = 0x0102_0304_0506_0708;
    rig.require_atomics()?;
    let mut b = rig.responder.end::<Rc>(identity)?;
    let word = b.side.region_with(&WORD.to_ne_bytes(), Access::REMOTE_ATOMIC)?;
    bare::with_scattered_replies(&rig.requester, |a| {
        connect(&mut a.qp, &mut b.qp)?;
        let (sender, traces) = mpsc::channel();
        a.cq.trace(move |cqe| drop(sender.send(cqe.to_string())));
        a.qp.fetch_add(word.remote(), 1).signaled(1).into_buffer(a.side.pd.buffer(8)?)?;
        same("the old value", a.done(1)?.fetched(), Some(WORD))?;
        let is_inside = traces.try_recv()?.contains("data-in-CQE");
        ensure!(is_inside, Skip::new("the device did not put the reply inside its CQE"));
        Ok("a reply inside a CQE has the byte order of one in memory".into())
    })
}

pub(super) fn cq_overrun(rig: &Rig) -> Result<String> {
    let Writer { mut bare, peer: _peer, target: _target } = Writer::new(rig)?;
    let (side, entries, overrun) =
        (&rig.requester, bare.cq_entries(), Event::CqFailed(bare.cq().id()));
    for held in 0..=entries + 1 {
        bare.post();
        let cqe = side.until(|| {
            let has_failed = side.pd.device().next_event(Default::default())? == Some(overrun);
            Ok(if has_failed { Some(None) } else { bare.poll().map(Some) })
        })?;
        let Some(cqe) = cqe else {
            ensure!(held + 1 >= entries, "a CQ of {entries} entries overran at {held}");
            return Ok(format!("a CQ of {entries} entries held {held}, and then failed"));
        };
        succeeded(cqe)?;
    }
    Ok(format!("a CQ of {entries} entries was overwritten, with no event"))
}

fn has_events(bare: &Bare<Rc>, channel: &mut CompletionChannel, count: u64) -> Result<Option<()>> {
    channel.acknowledge()?;
    Ok((bare.cq().counters().events >= count).then_some(()))
}

pub(super) fn arm_behind(rig: &Rig) -> Result<String> {
    let (Writer { mut bare, peer, target: _target }, mut channel) = Writer::with_channel(rig)?;
    bare.post();
    succeeded(bare.next()?)?;
    bare.arm(0, 0);
    let event = peer.side.soon(|| has_events(&bare, &mut channel, 1))?;
    Ok(format!("arming behind the producer {}", event.map_or("did not fire", |()| "fired at once")))
}

pub(super) fn arm_stale(rig: &Rig) -> Result<String> {
    let (Writer { mut bare, peer, target: _target }, mut channel) = Writer::with_channel(rig)?;
    bare.arm(0, 0);
    bare.post();
    peer.side.until(|| has_events(&bare, &mut channel, 1))?;
    succeeded(bare.next()?)?;
    bare.arm(0, 1);
    bare.post();
    succeeded(bare.next()?)?;
    let event = peer.side.watch(QUIET, || has_events(&bare, &mut channel, 2))?;
    Ok(format!("a stale sequence number was {}", event.map_or("ignored", |()| "obeyed")))
}
