//! One path's engine for one case, and a round on it.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use mlx5_direct::ProtectionDomain;
use mlx5_hwdefs::Transport;

use super::super::library::Library;
use super::super::meter::{Contender, Meter};
use super::super::rig::open;
use super::super::rings::Rings;
use super::super::site::beside;
use super::super::{BATCH, Device};
use super::c::C;
use super::cases::{Case, Traffic};
use super::nic::Nic;
use super::rust::Rust;
use super::store::{Arena, Pooled};
use super::wire::{Connection, Datagrams, Wire};
use super::{DEPTH, Engine, Header, ROUND, Result, Step};

pub(crate) struct Rig {
    pub(crate) engine: Box<dyn Engine>,
    pub(crate) case: Case,
    nic: Nic,
    _contexts: [ProtectionDomain; 2],
}

/// A PD on the context of `owner`, adopted. Dropping a QP with an SRQ waits for its last-WQE event,
/// which a paused device never raises, but not if the context's events are another's to read.
///
/// # Safety
/// `owner` must outlive the PD and all that is made from it.
unsafe fn adopt(owner: &ProtectionDomain) -> Result<ProtectionDomain> {
    let context = NonNull::new(owner.device().as_raw()).ok_or("the device has no context")?;
    let options = mlx5_direct::Device::options().backend(owner.device().backend());
    // SAFETY: passed on to the caller.
    Ok(unsafe { options.adopt(context) }?.protection_domain()?)
}

impl Rig {
    /// Gives `None` if the path has no engine.
    pub(crate) fn new(
        library: Library,
        device: Device,
        case: &Case,
        path: &str,
    ) -> Result<Option<Self>> {
        match case.transport {
            Transport::Ud => Self::on::<Datagrams>(library, device, case, path),
            _ => Self::on::<Connection>(library, device, case, path),
        }
    }

    fn on<W: Wire>(
        library: Library,
        device: Device,
        case: &Case,
        path: &str,
    ) -> Result<Option<Self>> {
        let contexts = [open(path)?, open("direct")?];
        // SAFETY: the contexts are dropped last, here and in the rig.
        let (pd, peer_pd) = unsafe { (adopt(&contexts[0])?, adopt(&contexts[1])?) };
        let mut peer_case = *case;
        (peer_case.traffic, peer_case.signal_every) = (Traffic::Mixed, 1);
        let mut peer = Rust::<W, Pooled>::new(&peer_pd, &peer_case)?;
        let address = peer.address();
        let mut engine: Box<dyn Engine> = match path {
            "direct" | "fallback" => Box::new(Rust::<W, Pooled>::new(&pd, case)?),
            "raw" => Box::new(Rust::<W, Arena>::new(&pd, case)?),
            _ => match C::new(library, path, &pd, case, (&peer_pd, address))? {
                Some(engine) => Box::new(engine),
                None => return Ok(None),
            },
        };
        // SAFETY: the types are those in c/rings.c. The rig keeps the QP, and the CQEs' size is set
        // in `main`.
        let mut export = |name| unsafe { Rings::export(library.get(name), engine.qp()) };
        let rings = [export("export_rings")?, export("export_receive_rings")?];
        engine.connect(&address)?;
        peer.connect(&beside(address, rings[0].qpn))?;
        (0..DEPTH / BATCH).try_for_each(|_| engine.refill(BATCH))?;
        peer.refill(DEPTH)?;
        let peer = (device != Device::Paused).then(|| Box::new(peer) as _);
        let nic = Nic::new(rings, peer, address.qpn());
        Ok(Some(Self { engine, case: *case, nic, _contexts: contexts }))
    }
}

impl Contender for Rig {
    fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let Self { engine, case, nic, .. } = self;
        let messages: [Header; ROUND] = std::array::from_fn(|i| case.header(nic.sent + i as u64));
        let (is_checking, batch) = (meter.is_checking(), case.batch);
        // Runs a step, and gives the engine's sum.
        let mut run = |step, messages: &[Header], batch| {
            let mut outcome = Ok(());
            let work = &mut || outcome = engine.run(step, messages, batch);
            meter.run(case.measures.contains(&step), work);
            outcome.map(|()| engine.sum())
        };
        let (polled, due) = match case.traffic {
            // The last response's CQE is reaped in the next round.
            Traffic::Rpc => {
                nic.deliver(case, ROUND, 0)?;
                let sums = (run(Step::Serve, &messages, batch)?, nic.sum);
                nic.take(case, ROUND, is_checking)?;
                sums
            }
            Traffic::Sends => {
                run(Step::Send, &messages, batch)?;
                nic.take(case, ROUND, is_checking)?;
                (run(Step::Reap, &messages, batch.max(case.signal_every))?, nic.sum)
            }
            Traffic::Receives => {
                nic.deliver(case, ROUND, 0)?;
                if case.is_cold {
                    nic.flush_cqes(ROUND);
                }
                run(Step::Receive, &messages, batch)?;
                (run(Step::Refill, &messages, batch)?, nic.sum)
            }
            Traffic::Mixed => {
                let half = &messages[..ROUND / 2];
                for (nth, send) in half.chunks(1).enumerate() {
                    run(Step::Send, send, 1)?;
                    nic.take(case, 1, is_checking)?;
                    nic.deliver(case, 1, nth)?;
                }
                run(Step::Poll, &messages, batch)?;
                (run(Step::Refill, half, batch)?, nic.sum)
            }
        };
        if polled == due { Ok(()) } else { Err("the wrong completions came back".into()) }
    }
}
