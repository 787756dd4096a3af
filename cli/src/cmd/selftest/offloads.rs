//! DC, masked atomics and timestamps.

use std::convert::identity;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{Access, CqBuilder, Dc, Rc, Status};

use super::rig::{QUIET, Rig, endpoint, send_checked};
use crate::common::endpoint::poll;
use crate::common::pattern::{data, ensure_data, ensure_eq};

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
