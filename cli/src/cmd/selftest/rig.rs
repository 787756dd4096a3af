//! What a check runs on: two fresh contexts of one device, and a deadline.

use std::convert::identity;
use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    Completion, Connected, CqBuilder, ErrorKind, QpBuilder, Rc, Region, RemoteRegion, Shared,
    Transport,
};

use crate::common::endpoint::{DEPTH, Endpoint, Iface, Tune, connect, contents};
use crate::common::pattern::{compare, data, ensure_data};
use crate::common::wait::Deadline;

/// How long a check waits to see that something does not happen.
pub(super) const QUIET: Duration = Duration::from_millis(100);
const SOON: Duration = Duration::from_secs(2);
/// The bits of an lkey or rkey that change when its index is reused.
pub(super) const KEY_VARIANT: u32 = 0xff;

/// Why a check does not apply.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Skip(String);

pub(super) fn skip(why: impl Display) -> Skip {
    Skip(why.to_string())
}

pub(super) struct Rig {
    pub(super) requester: Iface,
    pub(super) responder: Iface,
    pub(super) deadline: Deadline,
    pub(super) is_mlx5: bool,
}

impl Rig {
    pub(super) fn require_atomics(&self) -> Result<()> {
        let has = [&self.requester, &self.responder].map(|iface| iface.device().has_atomics());
        ensure!(has == [true; 2], skip("the device offers no atomics"));
        Ok(())
    }

    pub(super) fn rc(&self) -> Result<[Endpoint<Rc>; 2]> {
        self.pair(identity)
    }

    /// Returns a requester and a responder that are connected.
    pub(super) fn pair<T: Connected>(
        &self,
        qp: impl Tune<QpBuilder<T>>,
    ) -> Result<[Endpoint<T>; 2]> {
        self.pair_on([&identity; 2], qp)
    }

    /// Like [`pair`](Self::pair), with a change to each CQ.
    pub(super) fn pair_on<T: Connected>(
        &self,
        cqs: [&dyn Tune<CqBuilder>; 2],
        qp: impl Tune<QpBuilder<T>>,
    ) -> Result<[Endpoint<T>; 2]> {
        let mut a = endpoint_on(&self.requester, cqs[0], &qp)?;
        let mut b = endpoint_on(&self.responder, cqs[1], &qp)?;
        connect(&mut a.qp, &mut b.qp).map(|()| [a, b])
    }

    /// Polls for something that a card does at once or never. The emulator always answers, but may
    /// have to wait for a CPU.
    pub(super) fn soon<V>(&self, poll: impl FnMut() -> Result<Option<V>>) -> Result<Option<V>> {
        self.deadline
            .poll_for(if mlx5_emulator::is_emulated() { Duration::MAX } else { SOON }, poll)
    }

    /// Waits for `region` to hold `expected`, since an acknowledgement can overtake its data.
    pub(super) fn ensure_memory(&self, region: &Region<Shared>, expected: &[u8]) -> Result<()> {
        self.deadline.poll_for(QUIET, || Ok((contents(region)? == expected).then_some(())))?;
        compare(&contents(region)?, expected).context("the memory is wrong")
    }
}

/// Creates an endpoint, or skips the check if the device does not support such a QP.
pub(super) fn endpoint<T: Transport>(
    iface: &Iface,
    qp: impl Tune<QpBuilder<T>>,
) -> Result<Endpoint<T>> {
    endpoint_on(iface, identity, qp)
}

fn endpoint_on<T: Transport>(
    iface: &Iface,
    cq: impl Tune<CqBuilder>,
    qp: impl Tune<QpBuilder<T>>,
) -> Result<Endpoint<T>> {
    match iface.endpoint(cq(iface.device().cq_builder()).build(2 * DEPTH)?, qp) {
        Err(error) if error.kind() == ErrorKind::Unsupported => Err(skip(error).into()),
        endpoint => Ok(endpoint?),
    }
}

pub(super) fn with_stale_rkey(remote: RemoteRegion) -> RemoteRegion {
    RemoteRegion::new(remote.addr(), remote.len(), remote.rkey() ^ KEY_VARIANT)
}

/// Sends one inline message, checks it, and returns the receive's completion.
pub(super) fn send_checked(
    [a, b]: &mut [Endpoint<Rc>; 2],
    id: u64,
    len: usize,
) -> Result<Completion> {
    let bytes = data(id, len);
    b.qp.receive(id, b.iface.pd.buffer(len.max(1))?)?;
    a.qp.send().signaled(id).inline(&bytes)?;
    a.done(id)?;
    let received = b.done(id)?;
    ensure_data(&received, &bytes).map(|()| received)
}
