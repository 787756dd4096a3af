//! One path's engine for one case, and a round on it.

#![allow(unsafe_code)]

use std::array;
use std::ptr::NonNull;

use anyhow::{Context, Result, anyhow, ensure};
use mlx5_bench_loops::meter::{Meter, Rig};
use mlx5_bench_loops::nic::{Message, Nic};
use mlx5_bench_loops::peer::Peer;
use mlx5_bench_loops::{BATCH, ROUND};
use mlx5_direct::{Device, ProtectionDomain};
use mlx5_hwdefs::{CqeFormat, Opcode, Transport};
use zerocopy::IntoBytes;

use super::c::C;
use super::cases::{Case, Traffic};
use super::endpoint::{RcEndpoint, UdEndpoint};
use super::rust::Rust;
use super::storage::{Arena, Pooled};
use super::{BUFFER_BYTES, DEPTH, Engine, HEADER_BYTES, Header, MAX_INLINE, Step, body};
use crate::library::Library;

pub(crate) struct EngineRig {
    pub engine: Box<dyn Engine>,
    pub case: Case,
    nic: Nic,
    /// What [`Engine::sum`] must be once all CQEs have been polled.
    sum: u64,
    _owner: ProtectionDomain,
}

impl EngineRig {
    /// Returns `None` if the path has no engine. `owner` is on a new context.
    pub(crate) fn new(
        library: Library,
        path: &str,
        owner: ProtectionDomain,
        case: &Case,
        is_paused: bool,
    ) -> Result<Option<Self>> {
        // Dropping a QP with an SRQ waits for its last-WQE event, which a paused device never
        // raises. The driver does not wait on an adopted context, whose events it may not read.
        let context = NonNull::new(owner.device().as_raw()).context("the device has no context")?;
        // SAFETY: the owner is dropped last, here and in the rig.
        let device = unsafe { Device::options().backend(owner.device().backend()).adopt(context) }?;
        let (pd, mut peer) = (&device.protection_domain()?, Peer::new(case.transport, is_paused)?);
        let to = &mut peer;
        let mut engine: Box<dyn Engine> = match (path, case.transport == Transport::Ud) {
            ("direct" | "fallback", true) => {
                Box::new(Rust::<UdEndpoint, Pooled>::new(pd, case, to)?)
            }
            ("direct" | "fallback", _) => Box::new(Rust::<RcEndpoint, Pooled>::new(pd, case, to)?),
            ("raw", true) => Box::new(Rust::<UdEndpoint, Arena>::new(pd, case, to)?),
            ("raw", _) => Box::new(Rust::<RcEndpoint, Arena>::new(pd, case, to)?),
            _ => match C::new(library, path, pd, case, to)? {
                Some(engine) => Box::new(engine),
                None => return Ok(None),
            },
        };
        // SAFETY: the rig keeps the QP, and `ENVIRONMENT` sizes the CQEs.
        let nic = unsafe { Nic::new(library.export()?, &[engine.qp()], peer) }?;
        let mut rig = Self { engine, case: *case, nic, sum: 0, _owner: owner };
        rig.step(&mut Meter::default(), Step::Refill, &[case.header(0); DEPTH], BATCH)?;
        Ok(Some(rig))
    }

    fn step(&mut self, meter: &mut Meter, step: Step, of: &[Header], batch: usize) -> Result<()> {
        let (mut outcome, is_measured) = (Ok(()), self.case.measures.contains(&step));
        meter.run(is_measured, &mut || outcome = self.engine.run(step, of, batch));
        outcome.map_err(|error| anyhow!("{error}"))?;
        let has_polled = !matches!(step, Step::Send | Step::Refill);
        ensure!(!has_polled || self.engine.sum() == self.sum, "the wrong completions came back");
        Ok(())
    }

    /// Has the NIC take `count` sends.
    fn take(&mut self, count: usize, is_checking: bool) -> Result<()> {
        let (case, first) = (&self.case, self.nic.sent);
        let is_signaled = |id: &u64| id.is_multiple_of(case.signal_every as u64);
        self.sum += (first + 1..).take(count).filter(is_signaled).sum::<u64>();
        self.nic.take(count, is_checking, |nth| {
            let (header, is_signaled) = (case.header(nth), is_signaled(&(nth + 1)));
            let data = [header.as_bytes(), &body()[HEADER_BYTES..header.len as usize]].concat();
            let sges = usize::from(data.len() > MAX_INLINE);
            Message { opcode: Opcode::SEND, data, sges, offset: 0, is_signaled }
        })
    }

    /// Has `count` messages arrive. The receive queue must lack only `unpolled` receives.
    fn deliver(&mut self, count: usize, unpolled: usize) -> Result<()> {
        let headers = (self.nic.delivered..).take(count).map(|nth| self.case.header(nth));
        let headers: Vec<_> = headers.collect();
        let arrivals: Vec<_> = headers.iter().map(|it| (it.as_bytes(), it.len as usize)).collect();
        self.sum += headers.iter().map(|header| u64::from(header.len)).sum::<u64>();
        self.nic.deliver(&arrivals, DEPTH - unpolled, BUFFER_BYTES, CqeFormat::Plain)
    }
}

impl Rig for EngineRig {
    fn round(&mut self, meter: &mut Meter) -> Result<()> {
        let Case { traffic, batch, signal_every, is_cold, .. } = self.case;
        let all: [_; ROUND] = array::from_fn(|i| self.case.header(self.nic.sent + i as u64));
        match traffic {
            // The last response's CQE is reaped in the next round.
            Traffic::Rpc => {
                self.deliver(ROUND, 0)?;
                self.step(meter, Step::Serve, &all, batch)?;
                self.take(ROUND, meter.is_checking)
            }
            Traffic::Sends => {
                self.step(meter, Step::Send, &all, batch)?;
                self.take(ROUND, meter.is_checking)?;
                self.step(meter, Step::Reap, &all, batch.max(signal_every))
            }
            Traffic::Receives => {
                self.deliver(ROUND, 0)?;
                if is_cold {
                    self.nic.evict_cqes(ROUND);
                }
                self.step(meter, Step::Receive, &all, batch)?;
                self.step(meter, Step::Refill, &all, batch)
            }
            Traffic::Mixed => {
                let half = &all[..ROUND / 2];
                for (nth, send) in half.chunks(1).enumerate() {
                    self.step(meter, Step::Send, send, 1)?;
                    self.take(1, meter.is_checking)?;
                    self.deliver(1, nth)?;
                }
                self.step(meter, Step::Poll, &all, batch)?;
                self.step(meter, Step::Refill, half, batch)
            }
        }
    }
}
