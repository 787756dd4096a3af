//! The byte order of an atomic's reply.
//!
//! An mlx5 device that can only reply big-endian is reported by the kernel as having no atomics,
//! just like one that has none. One fetch-add on a looped-back QP tells the two apart.

use std::time::Duration;

use crate::{Access, Device, Memory};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AtomicReplies {
    None,
    HostOrder,
    BigEndian,
}

const PATTERN: u64 = 0x0102_0304_0506_0708;
const TIMEOUT: Duration = Duration::from_secs(2);

/// Gives `None` if the probe could not be run, so that a later call tries again.
pub(crate) fn probe(device: &Device) -> Option<AtomicReplies> {
    let pd = device.protection_domain().ok()?;
    let mut cq = device.completion_queue(2).ok()?;
    let mut qp = pd.rc(&cq).send_depth(2).recv_depth(0).retries(1).assume_atomics().build().ok()?;
    let Ok(mut target) = pd.shared(Memory::zeroed(8).ok()?, Access::REMOTE_ATOMIC) else {
        return Some(AtomicReplies::None);
    };
    target.write(0, &PATTERN.to_ne_bytes()).ok()?;
    qp.connect(&qp.address()).ok()?;
    qp.fetch_add(target.remote().at(0), 1).into_buffer(pd.buffer(8).ok()?).ok()?;

    let mut reply = None;
    let drained = qp.drain(&mut cq, TIMEOUT, |completion| reply = completion.fetched());
    if drained.is_err_and(|error| error.failure().is_none()) {
        return None;
    }
    Some(match (reply, target.load_acquire(0)) {
        (_, sum) if sum != Ok(PATTERN + 1) => AtomicReplies::None,
        (Some(PATTERN), _) => AtomicReplies::HostOrder,
        (Some(reply), _) if u64::from_be(reply) == PATTERN => AtomicReplies::BigEndian,
        _ => AtomicReplies::None,
    })
}
