//! DC, masked atomics and timestamps.

use std::convert::identity;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    Access, CqBuilder, Dc, DcTarget, ErrorKind, Feature, PostError, QpBuilder, Rc, Status,
};

use super::rig::{QUIET, Rig, endpoint, send_checked, skip};
use crate::common::endpoint::{DEPTH, Endpoint, Iface, contents, poll};
use crate::common::pattern::{compare, data, ensure_data, ensure_eq};

pub(super) fn dc(rig: &Rig) -> Result<String> {
    let (mut a, b) = (endpoint::<Dc>(&rig.requester, |qp| qp.recv_depth(0))?, &rig.responder);
    let mut cq = b.cq()?;
    let mut srq = b.pd.srq(&cq).depth(4).build()?;
    let target = || b.pd.dc_target(&srq).route(b.route).build();
    let targets = [target()?, target()?];
    for (id, target) in (0..4).zip(targets.iter().cycle()) {
        let (to, bytes) = (a.qp.destination(&target.address())?, data(id, 5000));
        let region = b.region(&[0; 5000])?;
        srq.receive(id, b.pd.buffer(64)?)?;
        a.qp.to(&to).write(region.remote()).signaled(1).buffer(a.iface.buffer(&bytes)?)?;
        a.qp.to(&to)
            .read(region.remote())
            .signaled(2)
            .into_buffer(a.iface.pd.buffer(5000)?, 5000)?;
        a.qp.to(&to).send().signaled(3).inline(&bytes[..40])?;
        a.done(1)?;
        ensure_data(&a.done(2)?, &bytes)?;
        a.done(3)?;
        let received = rig.deadline.until(|| poll(&mut cq))?;
        ensure_data(&received, &bytes[..40])?;
        rig.ensure_memory(&region, &bytes)?;
        ensure_eq("the target", received.qpn(), target.qpn())?;
    }
    Ok("writes, reads and sends, to two targets in turn".into())
}

fn target_on(iface: &Iface) -> Result<DcTarget> {
    let srq = iface.pd.srq(&iface.cq()?).depth(4).build()?;
    Ok(iface.pd.dc_target(&srq).route(iface.route).build()?)
}

pub(super) fn dc_target(rig: &Rig) -> Result<String> {
    let target = target_on(&rig.responder).context("the device reports DC, but has no target")?;
    let (mut a, bytes) = (endpoint::<Dc>(&rig.requester, |qp| qp.recv_depth(0))?, data(1, 8));
    let (to, region) = (a.qp.destination(&target.address())?, rig.responder.region(&[0; 8])?);
    a.qp.to(&to).write(region.remote()).signaled(1).inline(&bytes)?;
    a.done(1)?;
    rig.ensure_memory(&region, &bytes)?;
    Ok("the device reports DC, and a target reaches RTR and takes a write".into())
}

pub(super) fn dc_on_a_bond(rig: &Rig) -> Result<String> {
    endpoint::<Dc>(&rig.requester, |qp| qp.recv_depth(0))?;
    let why = "it needs a device that grants DC initiators and refuses targets, as some bonds do";
    ensure!(target_on(&rig.responder).is_err(), skip(why));
    ensure!(!rig.responder.device().has(Feature::Dc), "DC is reported, but a target is refused");
    Ok("the device grants an initiator and refuses a target, and DC is not reported".into())
}

/// Builds a DC initiator with the largest of `values` that the driver takes.
fn largest<V: Copy>(
    iface: &Iface,
    values: impl DoubleEndedIterator<Item = V>,
    set: impl Fn(QpBuilder<Dc>, V) -> QpBuilder<Dc>,
) -> Result<(Endpoint<Dc>, V)> {
    for value in values.rev() {
        match iface.endpoint(iface.cq()?, |qp| set(qp.recv_depth(0), value)) {
            Err(error) if error.kind() == ErrorKind::Limit => {}
            built => return Ok((built?, value)),
        }
    }
    anyhow::bail!("no DC initiator could be made")
}

pub(super) fn dc_longest_read(rig: &Rig) -> Result<String> {
    let most = rig.requester.device().info().max_sges as usize;
    let (mut a, sges) = largest(&rig.requester, 1..=most, QpBuilder::send_sges)?;
    let (target, bytes) = (target_on(&rig.responder)?, data(1, 8 * sges));
    let (to, source) = (a.qp.destination(&target.address())?, rig.responder.region(&bytes)?);
    let sink = a.iface.region(&vec![0; bytes.len()])?;
    let list = (0..sges).map(|nth| sink.sink(8 * nth..8 * nth + 8));
    let mut list = list.collect::<Result<Vec<_>, _>>()?;
    loop {
        match a.qp.to(&to).read(source.remote()).signaled(1).scatter(&list) {
            Err(PostError::TooManySges { max, .. }) if max < list.len() => list.truncate(max),
            posted => break posted?,
        }
    }
    a.done(1).with_context(|| format!("in a READ into {} SGEs", list.len()))?;
    compare(&contents(&sink)?[..8 * list.len()], &bytes[..8 * list.len()])?;
    Ok(format!("the longest READ that the driver posts has {} SGEs, and works", list.len()))
}

pub(super) fn dc_read_depth(rig: &Rig) -> Result<String> {
    const LEN: usize = 4096;
    let most = rig.requester.device().info().max_read_depth;
    let (mut a, depth) = largest(&rig.requester, 1..=most, QpBuilder::read_depth)?;
    let (target, bytes) = (target_on(&rig.responder)?, data(1, LEN));
    let (to, source) = (a.qp.destination(&target.address())?, rig.responder.region(&bytes)?);
    for (id, buffer) in (0..).zip(a.iface.pd.buffers(DEPTH, LEN)?) {
        a.qp.to(&to).read(source.remote()).signaled(id).into_buffer(buffer, LEN)?;
    }
    (0..DEPTH as u64).try_for_each(|id| ensure_data(&a.done(id)?, &bytes))?;
    Ok(format!("{DEPTH} READs at once work at the highest read depth, {depth}"))
}

pub(super) fn wrong_dc_key(rig: &Rig) -> Result<String> {
    let mut a = endpoint::<Dc>(&rig.requester, |qp| qp.recv_depth(0).retries(1))?;
    let (b, cq) = (&rig.responder, rig.responder.cq()?);
    let target = b.pd.dc_target(&b.pd.srq(&cq).depth(4).build()?).route(b.route).key(1).build()?;
    let (to, region) = (a.qp.destination(&target.address().with_dc_key(2))?, b.region(&[0; 8])?);
    a.qp.to(&to).write(region.remote()).signaled(1).inline(&[1; 8])?;
    let failure = a.failed(1)?;
    ensure!(failure.status() != Status::Flushed, "{failure}");
    rig.ensure_memory(&region, &[0; 8])?;
    Ok(format!("a wrong key gets syndrome {:#04x}, {:?}", failure.syndrome(), failure.status()))
}

pub(super) fn masked_atomics(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.pair::<Rc>(|qp| qp.masked_atomics())?;
    let words = b.iface.region_with(&[0; 16], Access::REMOTE_ATOMIC)?;
    let (wide, narrow, reply) =
        (words.remote(), words.remote().at(8), || rig.requester.pd.buffer(8));
    a.qp.swap(wide, 0x0102_0304_0506_0708u64).signaled(0).into_buffer(reply()?)?;
    a.qp.masked_compare_swap(wide, (0xf08u64, 0xff), (!0, 0xff00))
        .signaled(1)
        .into_buffer(reply()?)?;
    a.qp.masked_compare_swap(wide, (0u64, 0xff), (0, !0)).signaled(2).into_buffer(reply()?)?;
    a.qp.swap(narrow, 0x0102_0304u32).signaled(3).into_buffer(reply()?)?;
    a.qp.masked_compare_swap(narrow, (4u32, 0xff), (0, 0xff00)).signaled(4).into_buffer(reply()?)?;
    a.qp.masked_fetch_add(narrow, 0xffu32, 0).signaled(5).into_buffer(reply()?)?;
    let old = [0, 0x0102_0304_0506_0708, 0x0102_0304_0506_ff08, 0, 0x0102_0304, 0x0102_0004];
    for (id, old) in (0..).zip(old) {
        ensure_eq("the old value", a.done(id)?.fetched(), Some(old))?;
    }
    rig.ensure_memory(&words, &[old[2], 0x0102_0103].map(u64::to_le_bytes).concat())?;
    Ok("swap, compare-swap and fetch-add, of 4 and 8 bytes".into())
}

pub(super) fn boundaries(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.pair::<Rc>(|qp| qp.masked_atomics())?;
    let word = b.iface.region_with(&0x00ff_007f_00ffu64.to_ne_bytes(), Access::REMOTE_ATOMIC)?;
    // A carry must enter bit 23, and cannot leave bit 7. Bit 39 is no boundary.
    let add = a.qp.masked_fetch_add(word.remote(), 0x0001_0001_0001u64, 0x0080_0080);
    add.signaled(1).into_buffer(a.iface.pd.buffer(8)?)?;
    a.done(1)?;
    rig.ensure_memory(&word, &0x0100_0080_0000u64.to_ne_bytes())?;
    Ok("a boundary bit stops the carry out of itself".into())
}

pub(super) fn timestamps(rig: &Rig) -> Result<String> {
    let mut ends = rig.pair_on([&CqBuilder::timestamps; 2], identity)?;
    let start = Instant::now();
    let first = send_checked(&mut ends, 1, 8)?.timestamp().context("a receive has no stamp")?;
    ensure!(
        rig.deadline.poll_for(QUIET, || poll(&mut ends[1].cq))?.is_none(),
        "a receive completed twice"
    );
    let second = send_checked(&mut ends, 2, 8)?.timestamp().context("a receive has no stamp")?;
    // The stamps must be at least the pause apart, and at most the whole check.
    let (apart, whole) = (u128::from(second.wrapping_sub(first)), start.elapsed());
    ensure!(
        (QUIET.as_nanos() * 9 / 10..whole.as_nanos() * 11 / 10).contains(&apart),
        "stamps {first} and {second} were taken between {QUIET:?} and {whole:?} apart"
    );
    Ok("the device's clock keeps pace with the host's".into())
}
