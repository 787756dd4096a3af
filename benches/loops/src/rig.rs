//! One path's queues for one loop case, and a round on them.

#![allow(unsafe_code)]

use std::ffi::c_void;

use anyhow::{Result, ensure};
use mlx5_direct::{Access, Memory, ProtectionDomain};
use mlx5_hwdefs::Transport;

use crate::ROUND;
use crate::cases::{Case, Data, Measures};
use crate::direct::Mem;
use crate::meter::{Meter, Rig};
use crate::nic::{Message, Nic};
use crate::peer::{Peer, REGION_BYTES};
use crate::rings::Export;

pub const BUFFER_BYTES: usize = 64;
/// From and to one made-up station, with an EtherType for experiments, so a switch drops the frame.
const FRAME_HEADER: [u8; 14] = [2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 1, 0x88, 0xb5];

/// Posts a round, whose first id it is given.
pub type PostRound = Box<dyn FnMut(&mut Mem, u64)>;

/// One way to do a case. The closures own the queues.
pub struct Path {
    pub post: PostRound,
    pub poll: Box<dyn FnMut(&mut Mem) -> u64>,
    /// Each `struct ibv_qp *`, in the order of creation.
    pub qps: Vec<*mut c_void>,
}

pub struct LoopRig {
    path: Path,
    pub nic: Nic,
    mem: Mem,
    case: Case,
}

impl LoopRig {
    /// # Safety
    /// The path that `make` returns must suit [`Nic::new`].
    pub unsafe fn new(
        pd: &ProtectionDomain,
        case: &Case,
        export: Export,
        is_paused: bool,
        make: impl FnOnce(&Mem, &mut Peer) -> Result<Path>,
    ) -> Result<Self> {
        let mut peer = Peer::new(case.transport(), is_paused)?;
        let mut payload = Memory::zeroed(REGION_BYTES)?;
        fastrand::Rng::with_seed(0).fill(payload.as_mut_slice());
        if case.transport() == Transport::Ethernet {
            for frame in payload.as_mut_slice().chunks_mut(case.bytes) {
                frame[..FRAME_HEADER.len()].copy_from_slice(&FRAME_HEADER);
            }
        }
        let mem = Mem {
            payload: pd.frozen(payload, Access::empty())?,
            sink: pd.shared(Memory::zeroed(REGION_BYTES)?, Access::empty())?,
            pool: pd.pool(BUFFER_BYTES).chunk(ROUND).quota(ROUND).build()?,
            remote: peer.region.remote(),
        };
        let path = make(&mem, &mut peer)?;
        // SAFETY: passed on to the caller. The rig keeps the QPs.
        let nic = unsafe { Nic::new(export, &path.qps, peer) }?;
        Ok(Self { path, nic, mem, case: *case })
    }
}

impl Rig for LoopRig {
    fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let Self { path, nic, mem, case } = self;
        let first_id = nic.sent;
        meter.run(case.measures != Measures::Poll, &mut || (path.post)(mem, first_id));

        let is_signaled = |id: &u64| (id + 1).is_multiple_of(case.signal_every as u64);
        let expected: u64 = if case.data == Data::Received {
            let arrivals: Vec<_> = (1..=case.messages).map(|len| (&[][..], len)).collect();
            nic.deliver(&arrivals, case.messages, BUFFER_BYTES, case.format)?;
            (1..=case.messages as u64).sum()
        } else {
            nic.take(case.messages, meter.is_checking, |id| {
                let (opcode, offset) = (case.opcode, (id - first_id) as usize * case.bytes);
                let data = match case.data {
                    Data::Pooled => id.to_ne_bytes().to_vec(),
                    _ => mem.payload[offset..][..case.bytes].to_vec(),
                };
                Message { opcode, data, sges: case.sges(), offset, is_signaled: is_signaled(&id) }
            })?;
            (first_id..nic.sent).filter(is_signaled).sum()
        };

        let mut sum = 0;
        meter.run(case.measures != Measures::Post, &mut || sum = (path.poll)(mem));
        ensure!(sum == expected, "the wrong completions came back");
        Ok(())
    }
}
