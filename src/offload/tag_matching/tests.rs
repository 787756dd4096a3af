//! The matcher's state against a device that writes anything at all.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Weak;

use mlx5_hwdefs::{
    Be16, Be32, Cqe, CqeFormat, CqeOpcode, OpOwn, Syndrome, TmCqe, TmEvent, Tmh, TmhOp,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::list::List;
use super::matching::{Matching, Outcome};
use super::{Peer, Received, TagEvent};
use crate::error::Operation;
use crate::memory::buffer::BufferLayout;
use crate::memory::{Buffer, DomainId, Registration};
use crate::queue::{Completion, TagCqe};

const TAGS: u16 = 3;
const PEER: Peer = Peer { slot: 0, serial: 1 };

/// Most fields are near what a device would write, so that the CQE gets past the first check.
fn random_cqe(roll: [u8; 10], noise: [u8; 64]) -> (Cqe, [u8; 64]) {
    let [_, opcode, event, index, len, format, header, tag, success, raw] = roll;
    if raw < 16 {
        return (Cqe::from_bytes(noise), noise);
    }
    let (event, index) = (TmEvent(event % 13), Be16::new((index % 5).into()));
    let tmh = Tmh::new(TmhOp(header % 4), 0, (tag % 2).into()).to_bytes();
    let (opcode, start) = match event {
        _ if opcode < 8 => (CqeOpcode::RESP_ERR, tmh),
        TmEvent::APPEND | TmEvent::REMOVE | TmEvent::NOP => {
            (CqeOpcode::NO_PACKET, TmCqe::new(success > 64, (tag % 4).into()).to_bytes())
        }
        _ => (CqeOpcode::RESP_SEND, tmh),
    };
    let cqe = Cqe {
        app_info: index,
        wqe_counter: index,
        byte_cnt: Be32::new(if len < 240 { u32::from(len) / 3 } else { u32::MAX }),
        op_own: OpOwn(opcode.0 << 4 | [8, 8, 4, 0, 12][usize::from(format) % 5]),
        ..Cqe::default()
    };
    let mut scattered = noise;
    scattered[..tmh.len()].copy_from_slice(&tmh);
    (cqe.with_tm_event(event, start), scattered)
}

/// Stands in for the poller, which retires a posted buffer for a receive that names no tag.
fn polled((cqe, data): (Cqe, [u8; 64]), posted: &mut VecDeque<Buffer>) -> TagCqe {
    let (opcode, len) = (cqe.op_own.opcode(), cqe.byte_cnt.get());
    let takes_buffer = opcode == CqeOpcode::RESP_ERR
        || opcode.is_receive() && !cqe.tm_event().is_some_and(TmEvent::names_tag);
    let completion = takes_buffer.then(|| posted.pop_front()).flatten().map(|mut buffer| {
        let fits = data.get(..len as usize).is_some_and(|data| buffer.scatter(data));
        let completion = Completion::new(0, 0, Operation::Receive, len, Some(buffer));
        if fits { completion } else { completion.failed(Syndrome::LOCAL_LENGTH, 0) }
    });
    let scattered = (cqe.op_own.format() == CqeFormat::Scatter64).then_some(data);
    TagCqe { cqe, scattered, completion }
}

fn collect(matching: &mut Matching, back: &mut Vec<Buffer>) {
    while let Some(outcome) = matching.outcomes.pop_front() {
        back.extend(match outcome {
            Outcome::Event(TagEvent::Received(receive)) | Outcome::Read(receive, _) => {
                Some(receive.buffer)
            }
            Outcome::Event(TagEvent::Untagged(_, buffer)) => Some(buffer),
            Outcome::Unmatched(message, is_counted) => {
                matching.match_in_software(message, is_counted).map(|message| message.buffer)
            }
            _ => None,
        });
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(0x7461_6773),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_cqes_leave_every_buffer_to_come_back_once(
        script in vec(any::<[u8; 10]>(), 0..200),
        noise in any::<[u8; 64]>(),
    ) {
        let memory = Registration::unregistered(vec![0; 16 * 64].into(), 1);
        let mut ours = BufferLayout::plain(48, 64).split(memory, DomainId::unique(), Weak::new());
        let addresses = |buffers: &[Buffer]| {
            buffers.iter().map(|buffer| buffer.scatter_sge().addr).collect::<BTreeSet<_>>()
        };
        let (all, mut matching) = (addresses(&ours), Matching::new(TAGS));
        for (serial, roll) in (0..).zip(script) {
            match (roll[0] % 16, ours.pop()) {
                (0..=2, Some(buffer)) => {
                    let (pattern, receive) = ((0, (roll[1] % 2).into()), Received::new(0, buffer));
                    let refused = matching.list.append(pattern, receive, serial % 2).err();
                    ours.extend(refused.map(|receive| receive.buffer));
                }
                (3..=4, Some(buffer)) => matching.unposted.push_back(buffer),
                (step, buffer) => {
                    ours.extend(buffer);
                    match step {
                        5 => _ = matching.list.remove((roll[1] % 5).into(), serial % 2),
                        6 if roll[1] < 64 => matching.cancel_from(PEER),
                        _ => {
                            let polled = polled(random_cqe(roll, noise), &mut matching.unposted);
                            matching.handle(polled, (roll[0] >= 16).then_some(PEER));
                        }
                    }
                }
            }
            collect(&mut matching, &mut ours);
            while matching.list.next_unposted().is_some() {}
            // The command QP's send queue is sized by this bound.
            prop_assert!(matching.list.operations() <= List::max_operations(TAGS.into()));
            prop_assert!(matching.list.free() <= TAGS.into());
        }
        matching.end_all();
        collect(&mut matching, &mut ours);
        ours.extend(matching.unposted);
        prop_assert_eq!((ours.len(), addresses(&ours)), (all.len(), all));
    }
}
