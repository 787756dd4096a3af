//! A correct program must never be reported, wherever the NIC catches it.
//!
//! The program here moves one store at a time, and does so between the NIC's own accesses too.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use mlx5_hwdefs::doorbell::UAR_BLUEFLAME;
use mlx5_hwdefs::{Cqe, CqeOpcode, CtrlFlags, CtrlSeg, OpOwn, Opcode, wqebbs};

use super::fixture::{CQ_DEPTH, DEPTH, Fixture, Qp, Queue};
use super::guest::Memory;
use crate::config::Config;
use crate::nic::queue::uar::{HALF_BYTES, UarWords};

enum Store {
    Memory(u64, Vec<u8>),
    Register(usize, u64),
}

struct Sender {
    qp: Queue,
    head: u16,
    tail: u16,
    /// The start and end of each WQE in flight.
    in_flight: VecDeque<(u16, u16)>,
}

struct Program {
    rng: fastrand::Rng,
    page: Rc<UarWords>,
    cq: Queue,
    consumed: u32,
    /// They share one register.
    senders: Vec<Sender>,
    half: usize,
    stores: VecDeque<Store>,
    left: u32,
}

impl Program {
    fn run(&mut self, memory: &mut Memory) {
        let most = [1, 3, 20, 400][self.rng.usize(..4)];
        for _ in 0..self.rng.usize(..=most) {
            match self.stores.pop_front() {
                Some(Store::Memory(addr, bytes)) => memory.put(addr, &bytes),
                Some(Store::Register(word, value)) => {
                    self.page[word].store(value, Ordering::Relaxed)
                }
                None => self.post(),
            }
            self.poll(memory);
        }
    }

    fn poll(&mut self, memory: &mut Memory) {
        let entry = self.cq.ring + u64::from(self.consumed % CQ_DEPTH) * 128 + 64;
        let cqe = Cqe::from_bytes(memory.get(entry, 64).unwrap().try_into().unwrap());
        if cqe.op_own.is_ready(self.consumed, CQ_DEPTH) {
            assert_eq!(cqe.op_own.opcode(), CqeOpcode::REQ, "{cqe}");
            let sender =
                self.senders.iter_mut().find(|sender| sender.qp.number == cqe.qpn()).unwrap();
            let (start, end) = sender.in_flight.pop_front().unwrap();
            assert_eq!(start, cqe.wqe_counter.get());
            sender.tail = end;
            self.consumed += 1;
            memory.put(self.cq.dbrec, &self.consumed.to_be_bytes());
        }
    }

    /// Queues the stores of a few NOPs with random bodies, and of their doorbell.
    fn post(&mut self) {
        let which = self.rng.usize(..self.senders.len());
        let (sender, mut wqes) = (&mut self.senders[which], Vec::new());
        for _ in 0..[1, 1, 1, 2, 9][self.rng.usize(..5)] {
            let ds = [1, 2, 4, 5, 16, 17][self.rng.usize(..6)];
            let end = sender.head.wrapping_add(wqebbs(ds) as u16);
            if self.left == 0 || u32::from(end.wrapping_sub(sender.tail)) > DEPTH {
                break;
            }
            let ctrl = CtrlSeg::new(
                Opcode::NOP,
                sender.head,
                sender.qp.number,
                ds as u8,
                CtrlFlags::SIGNALED,
                0,
            );
            let mut wqe = ctrl.to_bytes().to_vec();
            wqe.resize_with(ds * 16, || self.rng.u8(..));
            for (index, block) in (0..).zip(wqe.chunks(64)) {
                self.stores.push_back(Store::Memory(
                    sender.qp.send_block(sender.head.wrapping_add(index)),
                    block.into(),
                ));
            }
            sender.in_flight.push_back((sender.head, end));
            (sender.head, self.left) = (end, self.left - 1);
            wqes.push(wqe);
        }
        let Some(mut copy) = wqes.pop() else { return };
        self.stores.push_back(Store::Memory(
            sender.qp.dbrec + 4,
            u32::from(sender.head).to_be_bytes().into(),
        ));
        let blueflame = wqes.is_empty() && copy.len() <= HALF_BYTES && self.rng.u8(..) < 180;
        copy.resize_with(if blueflame { copy.len().next_multiple_of(64) } else { 8 }, || {
            self.rng.u8(..)
        });
        let first = (UAR_BLUEFLAME + self.half * HALF_BYTES) / 8;
        let words = (first..).zip(copy.as_chunks().0);
        self.stores
            .extend(words.map(|(word, bytes)| Store::Register(word, u64::from_ne_bytes(*bytes))));
        self.half ^= 1;
    }
}

fn race(seed: u64, qps: usize, wqes: u32) {
    let mut fixture = Fixture::new(Config::default());
    let cq = fixture.cq;
    (1..=u64::from(CQ_DEPTH))
        .for_each(|entry| fixture.ram().memory.put(cq.ring + entry * 128 - 1, &[OpOwn::FRESH.0]));
    let sender =
        |&Qp { queue: qp, .. }| Sender { qp, head: 0, tail: 0, in_flight: VecDeque::new() };
    let program = Rc::new(RefCell::new(Program {
        rng: fastrand::Rng::with_seed(seed),
        page: Rc::clone(&fixture.kernel.host.pages[0]),
        cq,
        consumed: 0,
        senders: fixture.qps[..qps].iter().map(sender).collect(),
        half: 0,
        stores: VecDeque::new(),
        left: wqes,
    }));
    let meanwhile = Rc::clone(&program);
    fixture.ram().meanwhile = Some(Box::new(move |memory| meanwhile.borrow_mut().run(memory)));

    for _ in 0..wqes * 100 {
        if program.borrow().consumed == wqes {
            break;
        }
        program.borrow_mut().run(&mut fixture.ram().memory);
        fixture.kernel.nic.run_round();
        if let Some(violation) = fixture.kernel.nic.violations.first() {
            panic!("seed {seed}: {violation}");
        }
    }
    assert_eq!(program.borrow().consumed, wqes, "seed {seed}: a doorbell was lost");
}

#[test]
fn a_register_of_its_own_is_never_reported() {
    race(0, 1, 70_000);
    (1..200).for_each(|seed| race(seed, 1, 500));
}

#[test]
fn a_shared_register_is_never_reported_and_loses_no_doorbell() {
    (0..200).for_each(|seed| race(seed, 3, 500));
}
