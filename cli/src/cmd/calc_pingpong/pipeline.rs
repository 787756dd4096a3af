//! Keeps one end's receives and chains posted, and takes the results that arrive.
//!
//! Each round has one chain: wait for the peer's message, enable the receives for its next one, and
//! enable the CALC that answers. The CALC's first operand is the slot that receives the message.

use anyhow::{Result, ensure};
use mlx5_direct::cross_channel::{Calc, Engine, Operand};
use mlx5_direct::{Access, Address, Completion, Feature, Memory, Region, Shared};

use super::Args;
use crate::common::cross_channel::ManagedQp;
use crate::common::endpoint::Iface;
use crate::common::wait::Waiter;

const MAX_SLOTS: usize = 1024;
/// A WAIT, and an ENABLE for each direction.
const STEPS_PER_CHAIN: usize = 3;
/// The `wr_id`s of receives.
const RESULT: u64 = 0;
const PADDING: u64 = 1;

pub(super) struct Pipeline<'a> {
    args: &'a Args,
    calc: Calc,
    pub(super) queues: ManagedQp,
    waiter: Waiter,
    /// The rounds that can be posted ahead.
    slots: usize,
    /// A slot for the result of each of those rounds, and then the operands.
    numbers: Region<Shared>,
    /// Where the operands are. The first changes with each round.
    offsets: Vec<usize>,
    /// The rest of `-s`, which goes before each result in a message of its own.
    padding: Option<Region<Shared>>,
    /// The messages in each direction in a round.
    messages: usize,
    /// The rounds whose receives are posted, whose chains are posted, and whose results are taken.
    receives: u64,
    chains: u64,
    results: u64,
}

impl<'a> Pipeline<'a> {
    pub(super) fn new(
        args: &'a Args,
        iface: &Iface,
        calc: Calc,
        operands: &[Operand],
    ) -> Result<Self> {
        let (device, count) = (iface.device(), operands.len());
        let (name, max) = (&device.info().name, device.info().max_sges);
        ensure!(count <= max as usize, "-o has {count} operands: {name} takes up to {max}");
        let most = MAX_SLOTS.min(device.info().max_depth as usize / STEPS_PER_CHAIN);
        let slots = most.min(args.rx_depth.min(args.peer.iters) as usize);
        let padding = match args.size - Operand::BYTES {
            0 => None,
            len => Some(iface.pd.shared(Memory::zeroed(len)?, Access::empty())?),
        };
        let messages = 1 + usize::from(padding.is_some());
        let mut numbers = vec![[0; Operand::BYTES]; slots];
        numbers.extend(operands.iter().map(|operand| operand.to_bytes()));

        let depths = (slots * messages, slots * STEPS_PER_CHAIN);
        let engine = if device.has(Feature::CrossChannel) { Engine::Nic } else { Engine::Host };
        let waiter = iface.waiter(args.peer.events)?;
        let cq = waiter.cq_builder(device);
        Ok(Self {
            args,
            calc,
            queues: ManagedQp::new(iface, cq, engine, depths, |qp| {
                qp.max_inline(0).send_sges(count)
            })?,
            waiter,
            slots,
            numbers: iface.region_with(numbers.as_flattened(), Access::empty())?,
            offsets: (slots..slots + count).map(|slot| slot * Operand::BYTES).collect(),
            padding,
            messages,
            receives: 0,
            chains: 0,
            results: 0,
        })
    }

    /// Connects, and gets ready for the peer's first message.
    pub(super) fn connect(&mut self, peer: &Address) -> Result<()> {
        self.post_receives()?;
        let mut qp = self.queues.qp()?;
        qp.connect(peer)?;
        let receives = qp.held_receives();
        Ok(self.queues.manager.chain().enable_receives(self.queues.qpn, receives).post()?)
    }

    fn iters(&self) -> u64 {
        self.args.peer.iters.into()
    }

    fn slot(&self, round: u64) -> usize {
        (round % self.slots as u64) as usize * Operand::BYTES
    }

    /// A slot is free once its result is taken: the next result cannot come before our answer left.
    fn post_receives(&mut self) -> Result<()> {
        while self.receives < self.iters().min(self.results + self.slots as u64) {
            let (slot, mut qp) = (self.slot(self.receives), self.queues.qp()?);
            if let Some(padding) = &self.padding {
                qp.receive_into(PADDING, padding.sink(..)?)?;
            }
            qp.receive_into(RESULT, self.numbers.sink(slot..slot + Operand::BYTES)?)?;
            self.receives += 1;
        }
        Ok(())
    }

    /// Posts the next round's chain. Returns `false` if it is too early for that.
    fn post_chain(&mut self) -> Result<bool> {
        // The results that must arrive before the chain runs. The client sends first.
        let awaited = self.chains + u64::from(!self.args.peer.socket.is_client());
        let (qpn, messages) = (self.queues.qpn, self.messages);
        let is_due = self.chains < self.iters()
            && (self.args.wait_cq || self.results >= awaited)
            && self.receives >= self.iters().min(awaited + 1)
            && self.queues.manager.management_qp().send_free() >= STEPS_PER_CHAIN
            && self.queues.qp()?.send_free() >= messages;
        if !is_due {
            return Ok(false);
        }
        if let Some(round) = awaited.checked_sub(1) {
            self.offsets[0] = self.slot(round);
        }
        let mut qp = self.queues.qp()?;
        if let Some(padding) = &self.padding {
            qp.send().gather(&[padding.slice(..)?])?;
        }
        qp.calc(self.calc, &self.numbers, &self.offsets).send()?;
        let receives = qp.held_receives();

        let mut chain = self.queues.manager.chain();
        if self.args.wait_cq {
            chain = chain.wait(&self.queues.recv_cq, awaited * messages as u64);
        }
        chain.enable_receives(qpn, receives).enable_sends(qpn, messages).post()?;
        self.chains += 1;
        Ok(true)
    }

    pub(super) fn next_result(&mut self) -> Result<Operand> {
        self.waiter.deadline.restart();
        loop {
            let Some(received) = self.progress()? else { continue };
            let is_result = received.id() == RESULT;
            let wanted = if is_result { Operand::BYTES } else { self.args.size - Operand::BYTES };
            let len = received.result()?;
            ensure!(len == wanted, "the peer sent {len} bytes where {wanted} were due");
            if is_result {
                let mut bytes = [0; Operand::BYTES];
                self.numbers.read(self.slot(self.results), &mut bytes)?;
                self.results += 1;
                return Ok(Operand::from_bytes(bytes));
            }
        }
    }

    /// Waits for the last answer to complete.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.waiter.deadline.restart();
        while self.chains < self.iters() || self.queues.qp()?.send_outstanding() > 0 {
            self.progress()?;
        }
        Ok(())
    }

    /// Posts what there is room for. Then takes one receive, or waits a while for any completion.
    fn progress(&mut self) -> Result<Option<Completion>> {
        self.post_receives()?;
        while self.post_chain()? {}

        let ManagedQp { manager, qpn, recv_cq, send_cq, .. } = &mut self.queues;
        let (cqes, received) = (send_cq.counters().cqes, recv_cq.poll_one());
        manager.poll(send_cq, drop);
        manager.qp(*qpn)?.check()?;
        manager.management_qp().check()?;
        // A CQE that yields no completion is progress too, since it frees send slots.
        if received.is_none() && send_cq.counters().cqes == cqes {
            ensure!(
                self.waiter.idle(&mut [recv_cq, send_cq])?,
                "nothing came from the peer for {:?}: it has stopped",
                self.waiter.deadline.timeout
            );
        }
        Ok(received)
    }
}
