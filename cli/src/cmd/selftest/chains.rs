//! Cross-channel chains, run by the host and by the NIC.

use anyhow::{Context, Result, ensure};
use mlx5_direct::cross_channel::{Calc, Engine, Manager, Operand};
use mlx5_direct::{CompletionQueue, Rc};

use super::rig::{End, QUIET, Rig, connect, data, holds, poll, same};
use crate::common::application::{Application, Set};

/// A managed QP, and its peer. The fields drop in this order.
struct Bench {
    manager: Manager,
    qpn: u32,
    arrivals: CompletionQueue,
    departures: CompletionQueue,
    peer: End<Rc>,
    _application: Application,
}

impl Bench {
    fn new(rig: &Rig, engine: Engine) -> Result<Self> {
        let side = &rig.requester;
        let management = |departures: &CompletionQueue| side.qp(departures).recv_depth(0);
        let worker = |departures: &CompletionQueue, arrivals: &CompletionQueue| {
            side.qp(departures).recv_cq(arrivals).send_sges(3)
        };
        let (mut application, departures, arrivals) =
            (Application::default(), side.cq()?, side.cq()?);
        let mut set = Set {
            worker: worker(&departures, &arrivals).build()?,
            management: management(&departures).build()?,
            departures,
            arrivals,
        };
        if engine == Engine::Nic {
            set = application.lend(set, &side.pd.device().cq_builder(), worker, management)?;
        }
        let Set { mut worker, management, departures, arrivals } = set;
        let mut peer = rig.responder.end(|qp| qp)?;
        connect(&mut worker, &mut peer.qp)?;
        let mut manager = Manager::new(management)?;
        same("the engine", manager.engine(), engine)?;
        let qpn = manager.manage(worker)?;
        Ok(Self { manager, qpn, arrivals, departures, peer, _application: application })
    }

    /// Runs the chains, and gives the id of a step or a request that asked for a completion.
    fn progress(&mut self) -> Result<Option<u64>> {
        self.manager.progress();
        let Some(completion) = poll(&mut self.departures)? else { return Ok(None) };
        completion.result()?;
        Ok(Some(completion.id()))
    }

    fn peer_receives(&mut self, expected: &[u8]) -> Result<()> {
        let received = self.peer.side.clone().until(|| {
            self.progress()?;
            poll(&mut self.peer.cq)
        });
        holds(&received?, expected)
    }

    fn stays_held(&mut self) -> Result<()> {
        let early = self.peer.side.clone().watch(QUIET, || {
            self.progress()?;
            poll(&mut self.peer.cq)
        });
        ensure!(early?.is_none(), "a send ran before it was enabled");
        Ok(())
    }
}

fn relay(rig: &Rig, engine: Engine) -> Result<String> {
    let (mut bench, bytes) = (Bench::new(rig, engine)?, data(1, 48));
    let (qpn, relayed) = (bench.qpn, rig.requester.region(&[0; 48])?);
    bench.manager.qp(qpn)?.receive_into(0, relayed.sink(..)?)?;
    bench.manager.qp(qpn)?.send().gather(&[relayed.slice(..)?])?;
    let chain = bench.manager.chain().enable_receives(qpn, 1);
    chain.wait(&bench.arrivals, 1).enable_sends(qpn, 1).post()?;
    bench.peer.qp.receive(1, rig.responder.pd.buffer(48)?)?;
    bench.stays_held()?;
    bench.peer.qp.send().inline(&bytes)?;
    bench.peer.qp.ring();
    bench.peer_receives(&bytes)?;
    rig.requester.landed(&relayed, &bytes)?;
    Ok("a receive releases the send that relays it".into())
}

pub(super) fn on_the_host(rig: &Rig) -> Result<String> {
    relay(rig, Engine::Host)
}

pub(super) fn on_the_nic(rig: &Rig) -> Result<String> {
    relay(rig, Engine::Nic)
}

pub(super) fn errors_count(rig: &Rig) -> Result<String> {
    let mut bench = Bench::new(rig, Engine::Nic)?;
    bench.manager.qp(bench.qpn)?.receive(0, rig.requester.pd.buffer(1)?)?;
    let chain = bench.manager.chain().enable_receives(bench.qpn, 1);
    chain.wait(&bench.arrivals, 1).signaled(1).post()?;
    bench.peer.qp.send().signaled(1).inline(&[0; 64])?;
    bench.peer.failed(1)?;
    rig.requester.until(|| bench.progress()).context("an error CQE did not end a WAIT")?;
    Ok("an error CQE ends a WAIT".into())
}

pub(super) fn enable_in_blocks(rig: &Rig) -> Result<String> {
    let mut bench = Bench::new(rig, Engine::Nic)?;
    let messages = [1, 2, 3].map(|seed| data(seed, 60));
    for (id, bytes) in (0..).zip(&messages) {
        bench.manager.qp(bench.qpn)?.send().inline(bytes)?;
        bench.peer.qp.receive(id, rig.responder.pd.buffer(60)?)?;
    }
    for bytes in &messages {
        bench.stays_held()?;
        bench.manager.chain().enable_sends(bench.qpn, 1).post()?;
        bench.peer_receives(bytes)?;
    }
    Ok("WQEs of two blocks are released one by one".into())
}

pub(super) fn calc<const OPERANDS: usize>(rig: &Rig) -> Result<String> {
    let (integers, floats) = ([0x0ff0_u64, 0x3c3c, 0x1111], [1.5, 2.25, 4.0]);
    let fold = |join: fn(u64, u64) -> u64| {
        Operand::from(integers[1..OPERANDS].iter().copied().fold(integers[0], join))
    };
    let cases = [
        (Calc::AddIntegers, fold(|a, b| a + b)),
        (Calc::And, fold(|a, b| a & b)),
        (Calc::Or, fold(|a, b| a | b)),
        (Calc::Xor, fold(|a, b| a ^ b)),
        (Calc::MaxLocation, fold(u64::max).at(1)),
        (Calc::AddFloats, floats[..OPERANDS].iter().sum::<f64>().into()),
    ];
    let mut bench = Bench::new(rig, Engine::Nic)?;
    for (calc, expected) in cases {
        let operand = |at: usize| match calc {
            Calc::AddFloats => Operand::from(floats[at]).to_bytes(),
            Calc::MaxLocation => Operand::from(integers[at]).at(at as u64).to_bytes(),
            _ => Operand::from(integers[at]).to_bytes(),
        };
        let operands = rig.requester.region(&[0, 1, 2].map(operand).concat())?;
        bench.peer.qp.receive(0, rig.responder.pd.buffer(Operand::BYTES)?)?;
        bench.manager.qp(bench.qpn)?.calc(calc, &operands, &[0, 16, 32][..OPERANDS]).send()?;
        bench.manager.chain().enable_sends(bench.qpn, 1).post()?;
        bench.peer_receives(&expected.to_bytes()).with_context(|| format!("in {calc:?}"))?;
    }
    Ok(format!("each CALC is right on {OPERANDS} operands"))
}
