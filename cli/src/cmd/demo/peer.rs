//! One of the demo's two peers.

use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5_direct::{
    Access, Completion, CompletionQueue, Device, Memory, ProtectionDomain, QueuePair, Rc, Region,
    Route, Shared,
};

use crate::common::wait::Patience;

pub(super) const TIMEOUT: Duration = Duration::from_secs(20);
pub(super) const REGION_BYTES: usize = 16 << 10;
const SEND_DEPTH: usize = 128;
const RECV_DEPTH: usize = 64;

pub(super) struct Peer {
    pub(super) pd: ProtectionDomain,
    pub(super) cq: CompletionQueue,
    pub(super) qp: QueuePair<Rc>,
    /// What the other peer may read and write.
    pub(super) region: Region<Shared>,
}

/// Makes a peer on each device, and connects them.
pub(super) fn pair(devices: [&Device; 2], route: Route) -> Result<[Peer; 2]> {
    let (mut a, mut b) = (Peer::new(devices[0], route)?, Peer::new(devices[1], route)?);
    a.qp.connect(&b.qp.address())?;
    b.qp.connect(&a.qp.address())?;
    Ok([a, b])
}

impl Peer {
    fn new(device: &Device, route: Route) -> Result<Self> {
        let pd = device.protection_domain()?;
        let cq = device.completion_queue(SEND_DEPTH + RECV_DEPTH)?;
        let qp = pd.rc(&cq).route(route).send_depth(SEND_DEPTH).recv_depth(RECV_DEPTH).build()?;
        let mut access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        access.set(Access::REMOTE_ATOMIC, device.has_atomics());
        let region = pd.shared(Memory::zeroed(REGION_BYTES)?, access)?;
        Ok(Self { pd, cq, qp, region })
    }

    /// Rings, and waits for the next completion, which must be a success.
    pub(super) fn complete(&mut self) -> Result<Completion> {
        self.qp.ring();
        let mut next = None;
        until(|| Ok(self.cq.poll_at_most(1, |completion| next = Some(completion)) == 1))?;
        let completion = next.expect("the poll gave one");
        completion.result()?;
        Ok(completion)
    }
}

/// Calls `done` until it gives `true`.
pub(super) fn until(mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let patience = Patience::new(TIMEOUT);
    while !done()? {
        ensure!(patience.pause(), "the device completed nothing for {TIMEOUT:?}");
    }
    Ok(())
}
