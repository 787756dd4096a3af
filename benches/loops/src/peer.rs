//! The remote end of a path's QPs, on another context of the same device.

use anyhow::{Context, Result};
use mlx5_direct::{
    Access, Address, CompletionQueue, DcTarget, Destination, Device, Memory, Operation, Pool,
    ProtectionDomain, QueuePair, Rc, Region, Shared, Ud,
};
use mlx5_hwdefs::Transport;

use crate::ROUND;

pub(crate) const REGION_BYTES: usize = 256 * ROUND;
/// Enough for any message and its GRH.
const BUFFER_BYTES: usize = 2048;

pub struct Peer {
    pub transport: Transport,
    /// On a paused device the peer has no work, and only lends its addresses.
    pub(crate) is_paused: bool,
    pub(crate) region: Region<Shared>,
    /// A QP that is connected to itself, whose port and path the C paths copy.
    pub template: QueuePair<Rc>,
    /// The bytes that have been sent to the peer, and that it has not yet received.
    pub(crate) bytes_due: usize,
    outstanding_sends: usize,
    rc: Vec<QueuePair<Rc>>,
    ud: QueuePair<Ud>,
    ah: Option<Destination>,
    dct: Option<DcTarget>,
    pool: Pool,
    cq: CompletionQueue,
    pd: ProtectionDomain,
}

impl Peer {
    pub fn new(transport: Transport, is_paused: bool) -> Result<Self> {
        let device = Device::open_default()?;
        let (pd, cq) = (device.protection_domain()?, device.completion_queue(4096)?);
        let mut access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        access.set(Access::REMOTE_ATOMIC, device.has_atomics());
        let mut template = pd.rc(&cq).send_depth(1).recv_depth(0).blueflame(false).build()?;
        template.connect(&template.address())?;
        let dct = || pd.dc_target(&pd.srq(&cq).depth(1).build()?).build();
        Ok(Self {
            transport,
            is_paused,
            region: pd.shared(Memory::zeroed(REGION_BYTES)?, access)?,
            template,
            bytes_due: 0,
            outstanding_sends: 0,
            rc: Vec::new(),
            ud: pd.ud(&cq).send_depth(ROUND).recv_depth(ROUND).blueflame(false).build()?,
            ah: None,
            dct: (transport == Transport::Dc).then(dct).transpose()?,
            pool: pd.pool(BUFFER_BYTES).chunk(ROUND).build()?,
            cq,
            pd,
        })
    }

    /// Where a datagram or a DC request goes.
    pub fn address(&self) -> Address {
        self.dct.as_ref().map_or(self.ud.address(), DcTarget::address)
    }

    /// Makes the remote end of QP `qpn`, and returns its address. Both ends start at PSN 0.
    pub fn accept(&mut self, qpn: u32) -> Result<Address> {
        let here = self.ud.address();
        let there = Address::new(qpn, 0).with_lid(here.lid()).with_mtu(here.mtu());
        let there = here.gid().map_or(there, |gid| there.with_gid(gid)).with_qkey(here.qkey());
        if self.transport != Transport::Rc {
            self.ah = Some(self.ud.destination(&there)?);
            return Ok(self.address());
        }
        let depth = if self.rc.is_empty() { ROUND } else { 1 };
        let builder = self.pd.rc(&self.cq).send_depth(depth).recv_depth(depth);
        let mut qp = builder.psn(0).blueflame(false).build()?;
        qp.connect(&there)?;
        let address = qp.address();
        self.rc.push(qp);
        Ok(address)
    }

    /// Posts a send of `len` bytes that start with `header`.
    pub(crate) fn send(&mut self, header: &[u8], len: usize) -> Result<()> {
        let mut buffer = self.pool.get()?;
        buffer.set_len(len)?;
        buffer[..header.len()].copy_from_slice(header);
        let request = match &self.ah {
            Some(ah) => self.ud.send_to(ah),
            None => self.rc[0].send(),
        };
        self.outstanding_sends += 1;
        Ok(request.signaled(0).buffer(buffer)?)
    }

    /// Rings, polls and reposts receives. Returns whether all sends and receives have completed.
    pub(crate) fn progress(&mut self) -> Result<bool> {
        let mut completions = Vec::new();
        self.cq.poll(|completion| completions.push(completion));
        for completion in completions {
            let len = completion.result()?;
            match completion.operation() {
                Operation::Receive => self.bytes_due -= len,
                _ => self.outstanding_sends -= 1,
            }
            self.pool.put(completion.into_buffer().context("a completion has no buffer")?);
        }
        if let Some(qp) = self.rc.first_mut() {
            qp.refill_from(&mut self.pool, ROUND)?;
            qp.ring();
        } else {
            self.ud.refill_from(&mut self.pool, ROUND)?;
            self.ud.ring();
        }
        Ok(self.bytes_due == 0 && self.outstanding_sends == 0)
    }
}
