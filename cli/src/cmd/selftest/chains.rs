//! Cross-channel chains, run by the host and by the NIC.

use anyhow::{Context, Result, ensure};
use mlx5_direct::cross_channel::{Calc, Engine, Operand};
use mlx5_direct::{Completion, Rc};

use super::rig::{QUIET, Rig, endpoint};
use crate::common::cross_channel::ManagedQp;
use crate::common::endpoint::{DEPTH, Endpoint, poll};
use crate::common::pattern::{data, ensure_data, ensure_eq};

/// A managed QP, and its peer.
struct Pair {
    queues: ManagedQp,
    peer: Endpoint<Rc>,
}

impl Pair {
    fn new(rig: &Rig, engine: Engine) -> Result<Self> {
        let (iface, cq) = (&rig.requester, rig.requester.device().cq_builder());
        let mut queues = ManagedQp::new(iface, cq, engine, (DEPTH, DEPTH), |qp| qp.send_sges(3))?;
        ensure_eq("the engine", queues.manager.engine(), engine)?;
        let mut peer = endpoint(&rig.responder, |qp| qp)?;
        queues.qp()?.connect(&peer.qp.address())?;
        peer.qp.connect(&queues.qp()?.address())?;
        Ok(Self { queues, peer })
    }

    /// Runs the chains, and returns the id of a step or a request that asked for a completion.
    fn progress(&mut self) -> Result<Option<u64>> {
        self.queues.manager.progress();
        let Some(completion) = poll(&mut self.queues.send_cq)? else { return Ok(None) };
        completion.result()?;
        Ok(Some(completion.id()))
    }

    /// Runs the chains, and polls the peer.
    fn poll_peer(&mut self) -> Result<Option<Completion>> {
        self.progress()?;
        poll(&mut self.peer.cq)
    }

    fn peer_receives(&mut self, expected: &[u8]) -> Result<()> {
        ensure_data(&self.peer.iface.deadline.until(|| self.poll_peer())?, expected)
    }

    fn peer_receives_nothing(&mut self) -> Result<()> {
        let early = self.peer.iface.deadline.poll_for(QUIET, || self.poll_peer())?;
        ensure!(early.is_none(), "a send ran before it was enabled");
        Ok(())
    }
}

fn relay(rig: &Rig, engine: Engine) -> Result<String> {
    let (mut pair, bytes) = (Pair::new(rig, engine)?, data(1, 48));
    let (qpn, relayed) = (pair.queues.qpn, rig.requester.region(&[0; 48])?);
    pair.queues.qp()?.receive_into(0, relayed.sink(..)?)?;
    pair.queues.qp()?.send().gather(&[relayed.slice(..)?])?;
    let chain = pair.queues.manager.chain().enable_receives(qpn, 1);
    chain.wait(&pair.queues.recv_cq, 1).enable_sends(qpn, 1).post()?;
    pair.peer.qp.receive(1, rig.responder.pd.buffer(48)?)?;
    pair.peer_receives_nothing()?;
    pair.peer.qp.send().inline(&bytes)?;
    pair.peer.qp.ring();
    pair.peer_receives(&bytes)?;
    rig.ensure_memory(&relayed, &bytes)?;
    Ok("a receive releases the send that relays it".into())
}

pub(super) fn on_the_host(rig: &Rig) -> Result<String> {
    relay(rig, Engine::Host)
}

pub(super) fn on_the_nic(rig: &Rig) -> Result<String> {
    relay(rig, Engine::Nic)
}

pub(super) fn errors_count(rig: &Rig) -> Result<String> {
    let mut pair = Pair::new(rig, Engine::Nic)?;
    pair.queues.qp()?.receive(0, rig.requester.pd.buffer(1)?)?;
    let chain = pair.queues.manager.chain().enable_receives(pair.queues.qpn, 1);
    chain.wait(&pair.queues.recv_cq, 1).signaled(1).post()?;
    pair.peer.qp.send().signaled(1).inline(&[0; 64])?;
    pair.peer.failed(1)?;
    rig.deadline.until(|| pair.progress()).context("an error CQE did not end a WAIT")?;
    Ok("an error CQE ends a WAIT".into())
}

pub(super) fn enable_in_blocks(rig: &Rig) -> Result<String> {
    let mut pair = Pair::new(rig, Engine::Nic)?;
    let messages = [1, 2, 3].map(|seed| data(seed, 60));
    for (id, bytes) in (0..).zip(&messages) {
        pair.queues.qp()?.send().inline(bytes)?;
        pair.peer.qp.receive(id, rig.responder.pd.buffer(60)?)?;
    }
    for bytes in &messages {
        pair.peer_receives_nothing()?;
        pair.queues.manager.chain().enable_sends(pair.queues.qpn, 1).post()?;
        pair.peer_receives(bytes)?;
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
    let mut pair = Pair::new(rig, Engine::Nic)?;
    for (calc, expected) in cases {
        let operand = |at: usize| match calc {
            Calc::AddFloats => Operand::from(floats[at]).to_bytes(),
            Calc::MaxLocation => Operand::from(integers[at]).at(at as u64).to_bytes(),
            _ => Operand::from(integers[at]).to_bytes(),
        };
        let operands = rig.requester.region(&[0, 1, 2].map(operand).concat())?;
        pair.peer.qp.receive(0, rig.responder.pd.buffer(Operand::BYTES)?)?;
        pair.queues.qp()?.calc(calc, &operands, &[0, 16, 32][..OPERANDS]).send()?;
        pair.queues.manager.chain().enable_sends(pair.queues.qpn, 1).post()?;
        pair.peer_receives(&expected.to_bytes()).with_context(|| format!("in {calc:?}"))?;
    }
    Ok(format!("each CALC is right on {OPERANDS} operands"))
}
