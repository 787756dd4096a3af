//! What surrounds a path's queues: its memory, and a peer on another context of the same device.

use std::time::Duration;

use mlx5_direct::{
    Access, Address, CompletionQueue, DcTarget, Device, Frozen, Memory, Pool, ProtectionDomain,
    QueuePair, Rc, Region, RemoteRegion, Shared, Ud,
};
use mlx5_hwdefs::{Opcode, Transport};

use super::cases::{Case, Data, received_len};
use super::{PATIENCE, ROUND, Result};

const REGION_BYTES: usize = 256 * ROUND;
pub(super) const BUFFER_BYTES: usize = 64;
/// From and to one made-up station, with an EtherType for experiments, so a switch drops the frame.
const FRAME_HEADER: [u8; 14] = [2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 1, 0x88, 0xb5];

/// A path's memory. Message `i` of `n` bytes is at `i * n` in each region.
pub(super) struct Kit {
    pub(super) payload: Region<Frozen>,
    pub(super) sink: Region<Shared>,
    pub(super) pool: Pool,
    pub(super) remote: RemoteRegion,
}

impl Kit {
    pub(super) fn new(pd: &ProtectionDomain, case: &Case, peer: &Peer) -> Result<Self> {
        let mut payload = Memory::zeroed(REGION_BYTES)?;
        for (word, i) in payload.as_mut_slice().as_chunks_mut().0.iter_mut().zip(1_u64..) {
            *word = i.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_ne_bytes();
        }
        if case.transport() == Transport::Ethernet {
            for frame in payload.as_mut_slice().chunks_mut(case.bytes) {
                frame[..FRAME_HEADER.len()].copy_from_slice(&FRAME_HEADER);
            }
        }
        Ok(Self {
            payload: pd.frozen(payload, Access::empty())?,
            sink: pd.shared(Memory::zeroed(REGION_BYTES)?, Access::empty())?,
            pool: pd.pool(BUFFER_BYTES).chunk(ROUND).quota(ROUND).build()?,
            remote: peer.region.remote(),
        })
    }
}

/// The other end. It has work to do only if the device is running.
pub(super) struct Peer {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    region: Region<Shared>,
    pool: Pool,
    pub(super) model: QueuePair<Rc>,
    connected: Vec<QueuePair<Rc>>,
    datagrams: QueuePair<Ud>,
    target: Option<DcTarget>,
}

impl Peer {
    pub(super) fn new(case: &Case) -> Result<Self> {
        let device = Device::open_default()?;
        let (pd, cq) = (device.protection_domain()?, device.completion_queue(4096)?);
        let mut access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        access.set(Access::REMOTE_ATOMIC, case.opcode == Opcode::ATOMIC_FA);
        let target = match case.transport() {
            Transport::Dc => Some(pd.dc_target(&pd.srq(&cq).depth(1).build()?).build()?),
            _ => None,
        };
        Ok(Self {
            region: pd.shared(Memory::zeroed(REGION_BYTES)?, access)?,
            pool: pd.pool(2 * BUFFER_BYTES).chunk(ROUND).build()?,
            datagrams: pd.ud(&cq).send_depth(1).recv_depth(ROUND).blueflame(false).build()?,
            connected: Vec::new(),
            model: model(&pd)?,
            target,
            cq,
            pd,
        })
    }

    /// Where a datagram or a DC request goes.
    pub(super) fn address(&self) -> Address {
        self.target.as_ref().map_or(self.datagrams.address(), DcTarget::address)
    }

    /// Connects a new QP to the QP `qpn`, which starts at PSN 0, and gives its address.
    pub(super) fn accept(&mut self, qpn: u32) -> Result<Address> {
        let depth = if self.connected.is_empty() { ROUND } else { 1 };
        let builder = self.pd.rc(&self.cq).send_depth(depth).recv_depth(depth);
        let mut qp = builder.psn(0).blueflame(false).build()?;
        let here = qp.address();
        qp.connect(&beside(here, qpn))?;
        self.connected.push(qp);
        Ok(here)
    }

    /// Posts the receives that a round needs.
    pub(super) fn before_round(&mut self, case: &Case) -> Result<()> {
        match (case.opcode, case.transport()) {
            (Opcode::SEND, Transport::Rc) => {
                self.connected[0].refill_from(&mut self.pool, ROUND)?
            }
            (Opcode::SEND, Transport::Ud) => self.datagrams.refill_from(&mut self.pool, ROUND)?,
            _ => 0,
        };
        Ok(())
    }

    /// Sends the messages that a round receives, or takes those that it has sent.
    pub(super) fn serve_round(&mut self, case: &Case) -> Result<()> {
        if case.data == Data::Received {
            let qp = &mut self.connected[0];
            for nth in 0..ROUND {
                qp.send().inline(&[0; BUFFER_BYTES][..received_len(nth)])?;
            }
            qp.drain(&mut self.cq, PATIENCE, drop)?;
        } else if case.opcode == Opcode::SEND && case.transport() != Transport::Ethernet {
            let mut arrived = 0;
            until("the peer's receives", PATIENCE, || {
                self.cq.poll(|completion| {
                    arrived += usize::from(completion.result().is_ok_and(|len| len == case.bytes));
                    completion.into_buffer().into_iter().for_each(|buffer| self.pool.put(buffer));
                });
                arrived == ROUND
            })?;
        }
        Ok(())
    }
}

/// A QP that is connected to itself, for the C paths to copy its route.
pub(super) fn model(pd: &ProtectionDomain) -> Result<QueuePair<Rc>> {
    let cq = pd.device().completion_queue(1)?;
    let mut qp = pd.rc(&cq).send_depth(1).recv_depth(0).blueflame(false).build()?;
    qp.connect(&qp.address())?;
    Ok(qp)
}

/// The address of the QP `qpn`, which starts at PSN 0 and has the port and the Q_Key of `here`.
pub(super) fn beside(here: Address, qpn: u32) -> Address {
    let there = Address::new(qpn, 0).with_lid(here.lid()).with_mtu(here.mtu());
    here.gid().map_or(there, |gid| there.with_gid(gid)).with_qkey(here.qkey())
}

pub(super) fn until(what: &str, most: Duration, mut done: impl FnMut() -> bool) -> Result<()> {
    let start = std::time::Instant::now();
    while !done() {
        if start.elapsed() > most {
            return Err(format!("{what} did not complete in {most:?}").into());
        }
        std::thread::yield_now();
    }
    Ok(())
}
