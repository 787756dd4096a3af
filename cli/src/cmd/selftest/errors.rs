//! Requests that must fail, and recovery from them.

use std::convert::identity;

use anyhow::{Result, ensure};
use mlx5_direct::{Failure, Rc, RemoteRegion, Sge, Status};

use super::rig::{KEY_VARIANT, Rig, endpoint, send_checked, with_stale_rkey};
use crate::common::endpoint::{Endpoint, connect};
use crate::common::pattern::ensure_eq;

/// A device other than mlx5 may report another status, as Soft-RoCE does.
fn check_status(rig: &Rig, failure: Failure, expected: Status) -> Result<String> {
    let status = failure.status();
    let is_correct = status == expected || !rig.is_mlx5 && status != Status::Flushed;
    ensure!(is_correct, "the status is not {expected:?}: {failure}");
    Ok(format!("{status:?}"))
}

/// An unsignalled write to `target` must fail, and flush the request behind it.
fn failing_write(rig: &Rig, a: &mut Endpoint<Rc>, target: RemoteRegion) -> Result<String> {
    a.qp.write(target).id(1).inline(&[0xff; 8])?;
    a.qp.nop().signaled(2).post()?;
    let status = check_status(rig, a.failed(1)?, Status::RemoteAccess)?;
    ensure_eq("the next request's status", a.failed(2)?.status(), Status::Flushed)?;
    Ok(format!("{status}, and the next request is flushed"))
}

pub(super) fn bad_rkey(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.rc()?;
    let region = b.iface.region(&[0; 8])?;
    let seen = failing_write(rig, &mut a, with_stale_rkey(region.remote()))?;
    rig.ensure_memory(&region, &[0; 8])?;
    Ok(seen)
}

pub(super) fn out_of_range(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.rc()?;
    let region = b.iface.region(&[0; 64])?;
    let remote = region.remote();
    failing_write(rig, &mut a, RemoteRegion::new(remote.addr() + 57, 8, remote.rkey()))
}

#[allow(unsafe_code)]
pub(super) fn bad_lkey(rig: &Rig) -> Result<String> {
    let source = rig.requester.region(&[1; 8])?;
    let [mut a, b] = rig.rc()?;
    let target = b.iface.region(&[0; 8])?;
    let entry = Sge::new(source.iova(), 8, source.lkey() ^ KEY_VARIANT);
    // SAFETY: the device can only read the entry, whose memory outlives the QP.
    unsafe { a.qp.write(target.remote()).signaled(1).gather_raw(&[entry]) }?;
    check_status(rig, a.failed(1)?, Status::LocalProtection)
}

pub(super) fn short_receive(rig: &Rig) -> Result<String> {
    let [mut a, mut b] = rig.rc()?;
    b.qp.receive(1, b.iface.pd.buffer(100)?)?;
    a.qp.send().signaled(1).buffer(a.iface.buffer(&[1; 101])?)?;
    let sent = check_status(rig, a.failed(1)?, Status::RemoteInvalidRequest)?;
    let received = check_status(rig, b.failed(1)?, Status::LocalLength)?;
    Ok(format!("{sent} at the requester, {received} at the responder"))
}

pub(super) fn no_receive(rig: &Rig) -> Result<String> {
    let [mut a, _b] = rig.pair::<Rc>(|qp| qp.rnr_retries(1).rnr_timer(1))?;
    a.qp.send().signaled(1).empty()?;
    check_status(rig, a.failed(1)?, Status::RnrRetryExceeded)
}

pub(super) fn no_peer(rig: &Rig) -> Result<String> {
    let mut a = endpoint::<Rc>(&rig.requester, |qp| qp.ack_timeout(10).retries(1))?;
    let unconnected = endpoint::<Rc>(&rig.responder, identity)?;
    a.qp.connect(&unconnected.qp.address())?;
    a.qp.send().signaled(1).empty()?;
    check_status(rig, a.failed(1)?, Status::RetryExceeded)
}

pub(super) fn reset(rig: &Rig) -> Result<String> {
    let mut ends = rig.rc()?;
    let region = rig.responder.region(&[0; 8])?;
    for id in 10..13 {
        send_checked(&mut ends, id, 20)?;
        let [a, b] = &mut ends;
        b.qp.receive_empty(id)?;
        failing_write(rig, a, with_stale_rkey(region.remote()))?;
        a.qp.reset()?;
        b.qp.reset()?;
        ensure_eq("an unused receive's status", b.failed(id)?.status(), Status::Flushed)?;
        connect(&mut a.qp, &mut b.qp)?;
    }
    send_checked(&mut ends, 13, 20)?;
    Ok("a failed pair works again, three times over".into())
}
