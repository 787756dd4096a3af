//! One path's queues for one case of the driver, and a round on them.

#![allow(unsafe_code)]

use mlx5_direct::{Backend, Feature, ProtectionDomain};
use mlx5_hwdefs::{Opcode, Transport};

use super::baselines::{self, Baseline, Functions};
use super::cases::{Case, Measures};
use super::check::Check;
use super::driver::Driver;
use super::library::Library;
use super::meter::{Contender, Meter};
use super::nic::Nic;
use super::path::Path;
use super::site::{Kit, Peer};
use super::{Device, ROUND, Result};

pub(super) struct Rig {
    path: Box<dyn Path>,
    nic: Nic,
    kit: Kit,
    peer: Peer,
    case: Case,
    device: Device,
    next_id: u64,
}

/// A context of its own, on which only `fallback` leaves the rings to libmlx5.
pub(super) fn open(path: &str) -> Result<ProtectionDomain> {
    let backend = if path == "fallback" { Backend::Verbs } else { Backend::Direct };
    Ok(mlx5_direct::Device::options().backend(backend).open()?.protection_domain()?)
}

/// Says why, if the device cannot do the case.
pub(super) fn require(pd: &ProtectionDomain, case: &Case) -> Result<()> {
    match case.transport() {
        Transport::Dc => pd.device().require(Feature::Dc)?,
        Transport::Ethernet => pd.device().require(Feature::MultiPacketSend)?,
        _ if case.compressed => pd.device().require(Feature::CqeCompression)?,
        _ if case.opcode == Opcode::ATOMIC_FA && !pd.device().has_atomics() => {
            return Err("the device has no atomics".into());
        }
        _ => {}
    }
    Ok(())
}

impl Rig {
    /// Gives `None` if the path cannot do the case.
    pub(super) fn new(
        library: Library,
        device: Device,
        case: &Case,
        name: &str,
    ) -> Result<Option<Self>> {
        let functions = Functions::find(library, name, case);
        if functions.is_none() && !matches!(name, "direct" | "fallback") {
            return Ok(None);
        }
        let pd = open(name)?;
        if require(&pd, case).is_err() {
            return Ok(None);
        }
        let mut peer = Peer::new(case)?;
        let kit = Kit::new(&pd, case, &peer)?;
        let mut path: Box<dyn Path> = match functions {
            None => Box::new(Driver::new(&pd, case, &mut peer)?),
            Some(functions) => {
                let mut baseline = Baseline::new((library, functions), &pd, case, &kit, &peer)?;
                for nth in 0..case.qps {
                    // SAFETY: the QP is live, and the CQEs' size is set in `main`.
                    let qpn = unsafe { baselines::rings(library, baseline.qps()[nth]) }?.qpn;
                    baseline.queues.connect(nth, peer.accept(qpn)?.qpn())?;
                }
                Box::new(baseline)
            }
        };
        // SAFETY: as above, and the rig keeps the QPs.
        let rings = path.as_mut().qps().iter().map(|&qp| unsafe { baselines::rings(library, qp) });
        let nic = Nic::new(device == Device::Paused, rings.collect::<Result<_>>()?);
        Ok(Some(Self { path, nic, kit, peer, case: *case, device, next_id: 0 }))
    }
}

impl Contender for Rig {
    fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let Self { path, nic, kit, peer, case, device, next_id } = self;
        let id = std::mem::replace(next_id, *next_id + ROUND as u64);
        if *device != Device::Paused {
            peer.before_round(case)?;
        }
        meter.run(case.measures != Measures::Poll, &mut || path.post(kit, id));
        if *device != Device::Paused {
            peer.serve_round(case)?;
        }
        let mut check = meter.is_checking().then(|| Check::new(case, kit, peer.address(), id));
        nic.complete(case, check.as_mut())?;
        check.map_or(Ok(()), Check::finish)?;

        let mut sum = 0;
        meter.run(case.measures != Measures::Post, &mut || sum = path.poll(kit));
        if sum == case.sum(id) { Ok(()) } else { Err("the wrong completions came back".into()) }
    }
}
