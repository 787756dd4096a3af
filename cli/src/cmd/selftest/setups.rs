//! What the driver assumes of doorbell registers, adopted QPs, datagrams and GIDs.

use std::collections::BTreeMap;
use std::convert::identity;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use mlx5_direct::{GidKind, Rc, Route, Ud};
use mlx5_hwdefs::GRH_BYTES;

use super::raw;
use super::rig::{QUIET, Rig, endpoint, send_checked, skip};
use crate::common::endpoint::{Endpoint, connect, poll};
use crate::common::pattern::{data, ensure_data};

pub(super) fn uar_pages(rig: &Rig) -> Result<String> {
    const PAIRS: u64 = 20;
    let _first = rig.rc()?;
    let taken = raw::ThreadDomains::take_all(&rig.requester)?;
    let mut pairs = Vec::new();
    for id in 0..PAIRS {
        let mut ends = rig.rc().with_context(|| format!("after {} QPs", 2 * id))?;
        send_checked(&mut ends, id, 8)?;
        pairs.push(ends);
    }
    Ok(format!("{} thread domains took every page, and {} more QPs work", taken.len(), 2 * PAIRS))
}

/// Each write has a doorbell of its own, and the next waits for it, so a lost doorbell stalls.
pub(super) fn shared_register(rig: &Rig) -> Result<String> {
    const THREADS: usize = 3;
    const WRITES: u64 = 300;
    let mut by_register = BTreeMap::<_, Vec<_>>::new();
    // The first few QPs of a context get a register each.
    let sharing = (0..64).find_map(|_| {
        let pair = rig.pair::<Rc>(|qp| qp.send_depth(4).recv_depth(1));
        let add = |ends: [Endpoint<Rc>; 2]| {
            let pairs = by_register.entry(raw::register_of(&ends[0])?).or_default();
            pairs.push(ends);
            Ok((pairs.len() == THREADS).then(|| std::mem::take(pairs)))
        };
        pair.and_then(add).transpose()
    });
    let write = |[mut a, b]: [Endpoint<Rc>; 2]| {
        let bytes = data(1, 8 * WRITES as usize);
        let target = b.iface.region(&vec![0; bytes.len()])?;
        for (id, word) in (0..).zip(bytes.chunks(8)) {
            a.qp.write(target.remote().at(8 * id)).signaled(id).inline(word)?;
            a.done(id).with_context(|| format!("after doorbell {id}"))?;
        }
        rig.ensure_memory(&target, &bytes)
    };
    let pairs = sharing.ok_or(skip("no QPs shared a register"))??;
    thread::scope(|scope| {
        let threads = Vec::from_iter(pairs.into_iter().map(|ends| scope.spawn(|| write(ends))));
        threads.into_iter().try_for_each(|it| it.join().map_err(|_| anyhow!("it panicked"))?)
    })?;
    Ok(format!("{THREADS} threads rang one register {WRITES} times each, and lost no doorbell"))
}

/// Stopping a QP on an SRQ waits only a short while for this event.
pub(super) fn last_wqe(rig: &Rig) -> Result<String> {
    let (iface, cq) = (&rig.requester, rig.requester.cq()?);
    let srq = iface.pd.srq(&cq).depth(4).build()?;
    let mut qp = iface.pd.rc(&cq).route(iface.route).send_depth(1).srq(&srq).build()?;
    qp.connect(&qp.address())?;
    raw::move_to_error(&qp)?;
    // The emulator may have to wait for a CPU.
    let limit = if mlx5_emulator::is_emulated() { Duration::MAX } else { QUIET };
    let event = rig.deadline.poll_for(limit, || raw::take_last_wqe_event(iface))?;
    ensure!(event.is_some(), "the event had not come after {QUIET:?}");
    Ok("an idle QP on an SRQ reports its last WQE as soon as it has failed".into())
}

pub(super) fn signal_all(rig: &Rig) -> Result<String> {
    let mut b = endpoint::<Rc>(&rig.responder, identity)?;
    let target = b.iface.region(&[0; 8])?;
    raw::with_sq_sig_all(&rig.requester, |a| {
        connect(&mut a.qp, &mut b.qp)?;
        (0..3).try_for_each(|id| a.qp.write(target.remote()).id(id).empty())?;
        // Without the last, a missing completion would show only as a time-out.
        a.qp.write(target.remote()).signaled(3).empty()?;
        (0..4).try_for_each(|id| a.done(id).map(drop))?;
        Ok("an adopted QP with sq_sig_all completes each unsignalled write".into())
    })
}

/// Sends a datagram that must be the next to arrive.
fn ensure_next(a: &mut Endpoint<Ud>, b: &mut Endpoint<Ud>, id: u64) -> Result<()> {
    let (to, bytes) = (a.qp.destination(&b.qp.address())?, data(id, 16));
    a.qp.send_to(&to).signaled(id).inline(&bytes)?;
    a.done(id)?;
    ensure_data(&b.done(id)?, &bytes)
}

pub(super) fn datagram_nop(rig: &Rig) -> Result<String> {
    let (mut a, mut b) =
        (endpoint::<Ud>(&rig.requester, identity)?, endpoint::<Ud>(&rig.responder, identity)?);
    b.qp.refill((0..).zip(b.iface.pd.buffers(3, GRH_BYTES + 16)?))?;
    for id in 0..2 {
        a.qp.nop().signaled(9).post()?;
        a.done(9).context("in a NOP")?;
        ensure_next(&mut a, &mut b, id)?;
    }
    a.qp.nop().post()?;
    a.qp.drain(&mut a.cq, rig.deadline.timeout, drop).context("in the driver's own NOP")?;
    ensure_next(&mut a, &mut b, 2)?;
    Ok("a NOP completes and sends nothing, before a datagram and after one".into())
}

pub(super) fn qkeys(rig: &Rig) -> Result<String> {
    const HIGHEST: u32 = i32::MAX as u32;
    const CONTROLLED: u32 = 1 << 31;
    let mut b = endpoint::<Ud>(&rig.responder, |qp| qp.qkey(HIGHEST))?;
    let mut a = endpoint::<Ud>(&rig.requester, |qp| qp.qkey(1))?;
    b.qp.refill((0..).zip(b.iface.pd.buffers(2, GRH_BYTES + 16)?))?;
    for qkey in [HIGHEST - 1, CONTROLLED] {
        let to = a.qp.destination(&b.qp.address().with_qkey(qkey))?;
        a.qp.send_to(&to).signaled(9).inline(b"wrong")?;
        a.done(9)?;
    }
    let stray = rig.deadline.poll_for(QUIET, || poll(&mut b.cq))?;
    ensure!(stray.is_none(), "a datagram with a wrong Q_Key arrived");
    ensure_next(&mut a, &mut b, 0)?;

    let mut same = endpoint::<Ud>(&rig.requester, |qp| qp.qkey(HIGHEST))?;
    let to = same.qp.destination(&b.qp.address().with_qkey(CONTROLLED))?;
    same.qp.send_to(&to).signaled(1).inline(b"own")?;
    same.done(1)?;
    ensure_data(&b.done(1).context("with bit 31 in place of the sender's Q_Key")?, b"own")?;
    Ok("only the receiver's Q_Key gets through, and bit 31 stands for the sender's own".into())
}

pub(super) fn ip_versions(rig: &Rig) -> Result<String> {
    let find = |is_ipv4| {
        let gids = rig.requester.port.gids.iter().filter(|gid| gid.kind == GidKind::RoceV2);
        gids.filter(|entry| entry.gid.to_ipv4_mapped().is_some() == is_ipv4)
            .map(|it| it.index)
            .next()
    };
    let (Some(ipv4), Some(ipv6)) = (find(true), find(false)) else {
        bail!(skip("it needs a RoCE v2 port with an IPv4 and an IPv6 address"));
    };
    let ends = |from, to| -> Result<[Endpoint<Rc>; 2]> {
        let on =
            |iface, index| endpoint(iface, |qp| qp.route(rig.requester.route.gid_index(index)));
        Ok([on(&rig.requester, from)?, on(&rig.responder, to)?])
    };
    for (index, version) in [(ipv4, "IPv4"), (ipv6, "IPv6")] {
        let [mut a, mut b] = ends(index, index)?;
        let sent = connect(&mut a.qp, &mut b.qp).and_then(|()| send_checked(&mut [a, b], 1, 8));
        sent.with_context(|| format!("over {version}"))?;

        // The sender names no GID, so its destination must choose one.
        let route = rig.responder.route.gid_index(index);
        let mut b = endpoint::<Ud>(&rig.responder, |qp| qp.route(route))?;
        let any_gid = Route::default().port(rig.requester.port.number);
        let mut a = endpoint::<Ud>(&rig.requester, |qp| qp.route(any_gid))?;
        b.qp.receive(1, b.iface.pd.buffer(GRH_BYTES + 16)?)?;
        ensure_next(&mut a, &mut b, 1).with_context(|| format!("in a datagram over {version}"))?;
    }
    let [mut a, b] = ends(ipv4, ipv6)?;
    ensure!(a.qp.connect(&b.qp.address()).is_err(), "an IPv4 GID was connected to an IPv6 one");
    Ok("IPv4 and IPv6 each carry a message and a datagram, and a mixed pair is refused".into())
}
