//! Keeping one end's queues full, and taking the results that arrive.
//!
//! A turn is one chain: wait for the peer's message, enable the receives for its next, and enable
//! the CALC that answers. The CALC's first operand is the slot that the message is received into.

use anyhow::{Result, ensure};
use mlx5_direct::cross_channel::{Calc, Operand};
use mlx5_direct::{Access, Address, Completion, Memory, Region, Shared};

use super::Args;
use super::queues::{Queues, STEPS_PER_ROUND};
use crate::common::wait::Patience;

/// The ids of receives.
const RESULT: u64 = 0;
const PADDING: u64 = 1;

pub(super) struct Rally {
    queues: Queues,
    calc: Calc,
    /// A slot for each round's result, and then the operands.
    numbers: Region<Shared>,
    /// Where the operands are. The first is replaced at each turn.
    offsets: Vec<usize>,
    /// Sent from and received into. Its bytes mean nothing.
    padding: Option<Region<Shared>>,
    /// The results that come before this end's first turn: 1 for a server.
    lag: u64,
    iters: u64,
    waits: bool,
    /// The rounds whose receives were posted, the turns that were posted, and the results taken.
    expected: u64,
    turns: u64,
    taken: u64,
    patience: Patience,
}

impl Rally {
    pub(super) fn new(
        args: &Args,
        calc: Calc,
        operands: &[Operand],
        queues: Queues,
    ) -> Result<Self> {
        let region =
            |len| Ok::<_, anyhow::Error>(queues.pd.shared(Memory::zeroed(len)?, Access::empty())?);
        let slots = queues.rounds..queues.rounds + operands.len();
        let mut numbers = region(slots.end * Operand::BYTES)?;
        let offsets: Vec<_> = slots.map(|slot| slot * Operand::BYTES).collect();
        for (&offset, operand) in offsets.iter().zip(operands) {
            numbers.write(offset, &operand.to_bytes())?;
        }
        let padding = (queues.messages > 1).then(|| region(args.size - Operand::BYTES));
        Ok(Self {
            padding: padding.transpose()?,
            queues,
            calc,
            numbers,
            offsets,
            lag: args.peer.socket.host.is_none().into(),
            iters: args.peer.iters.into(),
            waits: args.wait_cq,
            expected: 0,
            turns: 0,
            taken: 0,
            patience: Patience::new(args.peer.socket.timeout()),
        })
    }

    /// Connects, and gets ready for the peer's first message.
    pub(super) fn connect(&mut self, peer: &Address) -> Result<()> {
        self.post_receives()?;
        let Queues { manager, qpn, .. } = &mut self.queues;
        let mut qp = manager.qp(*qpn)?;
        qp.connect(peer)?;
        let receives = qp.held_receives();
        Ok(manager.chain().enable_receives(*qpn, receives).post()?)
    }

    fn slot(&self, round: u64) -> usize {
        (round % self.queues.rounds as u64) as usize * Operand::BYTES
    }

    /// A slot is free once its result is taken, since the next cannot come before the answer left.
    fn post_receives(&mut self) -> Result<()> {
        while self.expected < self.iters.min(self.taken + self.queues.rounds as u64) {
            let slot = self.slot(self.expected);
            let mut qp = self.queues.manager.qp(self.queues.qpn)?;
            if let Some(padding) = &self.padding {
                qp.receive_into(PADDING, padding.sink(..)?)?;
            }
            qp.receive_into(RESULT, self.numbers.sink(slot..slot + Operand::BYTES)?)?;
            self.expected += 1;
        }
        Ok(())
    }

    /// Posts the next turn, and gives `false` if it is too early for that.
    fn post_turn(&mut self) -> Result<bool> {
        let (arrived, qpn, messages) =
            (self.turns + self.lag, self.queues.qpn, self.queues.messages);
        let is_due = self.turns < self.iters
            && (self.waits || self.taken >= arrived)
            && self.expected >= self.iters.min(arrived + 1)
            && self.queues.manager.management_qp().send_free() >= STEPS_PER_ROUND
            && self.queues.manager.qp(qpn)?.send_free() >= messages;
        if !is_due {
            return Ok(false);
        }
        if let Some(round) = arrived.checked_sub(1) {
            self.offsets[0] = self.slot(round);
        }
        let mut qp = self.queues.manager.qp(qpn)?;
        if let Some(padding) = &self.padding {
            qp.send().gather(&[padding.slice(..)?])?;
        }
        qp.calc(self.calc, &self.numbers, &self.offsets).send()?;
        let receives = qp.held_receives();

        let mut chain = self.queues.manager.chain();
        if self.waits {
            chain = chain.wait(&self.queues.arrivals, arrived * messages as u64);
        }
        chain.enable_receives(qpn, receives).enable_sends(qpn, messages).post()?;
        self.turns += 1;
        Ok(true)
    }

    pub(super) fn next_result(&mut self) -> Result<Operand> {
        self.patience.restart();
        loop {
            let Some(arrival) = self.progress()? else { continue };
            let wanted = match &self.padding {
                Some(padding) if arrival.id() == PADDING => padding.len(),
                _ => Operand::BYTES,
            };
            let len = arrival.result()?;
            ensure!(len == wanted, "the peer sent {len} bytes where {wanted} were due");
            if arrival.id() == RESULT {
                let mut bytes = [0; Operand::BYTES];
                self.numbers.read(self.slot(self.taken), &mut bytes)?;
                self.taken += 1;
                return Ok(Operand::from_bytes(bytes));
            }
        }
    }

    /// Waits until the last answer has left.
    pub(super) fn finish(&mut self) -> Result<()> {
        self.patience.restart();
        while self.turns < self.iters
            || self.queues.manager.qp(self.queues.qpn)?.send_outstanding() > 0
        {
            self.progress()?;
        }
        Ok(())
    }

    /// Posts what there is room for. Then it takes one arrival, or waits a while for any completion.
    fn progress(&mut self) -> Result<Option<Completion>> {
        self.post_receives()?;
        while self.post_turn()? {}

        let Queues { manager, qpn, arrivals, departures, channel, .. } = &mut self.queues;
        let (mut arrival, cqes) = (None, departures.counters().cqes);
        arrivals.poll_at_most(1, |completion| arrival = Some(completion));
        manager.poll(departures, drop);
        manager.qp(*qpn)?.check()?;
        manager.management_qp().check()?;
        // A silent CQE makes room too.
        if arrival.is_none() && departures.counters().cqes == cqes {
            ensure!(
                self.patience.idle(channel.as_mut(), &mut [arrivals, departures])?,
                "nothing came from the peer for {:?}: it has stopped",
                self.patience.timeout()
            );
        }
        Ok(arrival)
    }
}
