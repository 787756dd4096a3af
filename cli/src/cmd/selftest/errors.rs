//! Requests that must fail, and the way back.

use std::convert::identity;

use anyhow::{Result, ensure};
use mlx5_direct::{Failure, Rc, RemoteRegion, Sge, Status};

use super::rig::{End, Rig, connect, exchange, same};

/// The part of a key that changes when its number is used again.
const VARIANT: u32 = 0xff;

/// Another vendor's device may name a fault otherwise, as Soft-RoCE does.
fn judge(rig: &Rig, failure: Failure, expected: Status) -> Result<String> {
    let status = failure.status();
    let is_right = status == expected || !rig.is_mlx5 && status != Status::Flushed;
    ensure!(is_right, "the status is not {expected:?}: {failure}");
    Ok(format!("{status:?}"))
}

pub(super) fn with_stale_key(remote: RemoteRegion) -> RemoteRegion {
    RemoteRegion::new(remote.addr(), remote.len(), remote.rkey() ^ VARIANT)
}

/// An unsignalled write to `target` must fail, and flush the request behind it.
fn refused(rig: &Rig, a: &mut End<Rc>, target: RemoteRegion) -> Result<String> {
    a.qp.write(target).id(1).inline(&[0xff; 8])?;
    a.qp.nop().signaled(2).post()?;
    let status = judge(rig, a.failed(1)?, Status::RemoteAccess)?;
    same("the next request's status", a.failed(2)?.status(), Status::Flushed)?;
    Ok(format!("{status}, and the next request is flushed"))
}

pub(super) fn bad_rkey(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.rc()?;
    let region = b.side.region(&[0; 8])?;
    let seen = refused(rig, &mut a, with_stale_key(region.remote()))?;
    b.side.landed(&region, &[0; 8])?;
    Ok(seen)
}

pub(super) fn out_of_range(rig: &Rig) -> Result<String> {
    let [mut a, b] = rig.rc()?;
    let region = b.side.region(&[0; 64])?;
    let remote = region.remote();
    refused(rig, &mut a, RemoteRegion::new(remote.addr() + 57, 8, remote.rkey()))
}

#[allow(unsafe_code)]
pub(super) fn bad_lkey(rig: &Rig) -> Result<String> {
    let source = rig.requester.region(&[1; 8])?;
    let [mut a, b] = rig.rc()?;
    let target = b.side.region(&[0; 8])?;
    let entry = Sge::new(source.iova(), 8, source.lkey() ^ VARIANT);
    // SAFETY: the device can only read the entry, whose memory outlives the QP.
    unsafe { a.qp.write(target.remote()).signaled(1).gather_raw(&[entry]) }?;
    judge(rig, a.failed(1)?, Status::LocalProtection)
}

pub(super) fn short_receive(rig: &Rig) -> Result<String> {
    let [mut a, mut b] = rig.rc()?;
    b.qp.receive(1, b.side.pd.buffer(100)?)?;
    a.qp.send().signaled(1).buffer(a.side.buffer(&[1; 101])?)?;
    let sent = judge(rig, a.failed(1)?, Status::RemoteInvalidRequest)?;
    let received = judge(rig, b.failed(1)?, Status::LocalLength)?;
    Ok(format!("{sent} at the requester, {received} at the responder"))
}

pub(super) fn no_receive(rig: &Rig) -> Result<String> {
    let [mut a, _b] = rig.pair::<Rc>(|qp| qp.rnr_retries(1).rnr_timer(1))?;
    a.qp.send().signaled(1).empty()?;
    judge(rig, a.failed(1)?, Status::RnrRetryExceeded)
}

pub(super) fn no_peer(rig: &Rig) -> Result<String> {
    let mut a = rig.requester.end::<Rc>(|qp| qp.ack_timeout(10).retries(1))?;
    let unconnected = rig.responder.end::<Rc>(identity)?;
    a.qp.connect(&unconnected.qp.address())?;
    a.qp.send().signaled(1).empty()?;
    judge(rig, a.failed(1)?, Status::RetryExceeded)
}

pub(super) fn reset(rig: &Rig) -> Result<String> {
    let [mut a, mut b] = rig.rc()?;
    let region = b.side.region(&[0; 8])?;
    for id in 10..13 {
        exchange(&mut a, &mut b, id, 20)?;
        b.qp.receive_empty(id)?;
        refused(rig, &mut a, with_stale_key(region.remote()))?;
        a.qp.reset()?;
        b.qp.reset()?;
        same("an unused receive's status", b.failed(id)?.status(), Status::Flushed)?;
        connect(&mut a.qp, &mut b.qp)?;
    }
    exchange(&mut a, &mut b, 13, 20)?;
    Ok("a failed pair works again, three times over".into())
}
