use proptest::collection::vec;
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::fabric::{Fabric, LIMITS, endpoint};
use super::*;
use crate::links::budget::Budget;
use crate::links::{Endpoint, LinkError};
use crate::messages::engine::Engine;
use crate::messages::matcher::{Posted, Unexpected};
use crate::messages::packet::{Pull, Status, id};
use crate::messages::pattern::Envelope;
use crate::messages::request::Requests;

/// Runs the matcher and two plain lists on one script, and compares them.
fn match_beside_lists(script: &[u8]) {
    let mut script = Script(script.iter());
    let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
    let mut receives: Vec<(Receive, u32)> = Vec::new();
    let mut nodes = Requests::new(0);
    let mut messages: Vec<(Message, u32)> = Vec::new();
    for n in 0..script.0.len() as u32 / 4 {
        match script.below(16) {
            0..7 => {
                let (source, tag) = (script.below(NODES), script.below(8) as u64);
                let message = Message { source, tag, bytes: Vec::new() };
                let envelope = Envelope { peer: endpoint(source), tag, len: 0 };
                let due = receives.iter().position(|it| it.0.accepts(&message));
                let seen = (n % 8 == 0).then(|| posted.find(&mut nodes, &envelope));
                let found = posted.take(&mut nodes, &envelope);
                assert!(seen.is_none_or(|seen| seen == found));
                assert_eq!(found, due.map(|at| receives.remove(at).1));
                if found.is_none() {
                    unexpected.push(envelope, n);
                    messages.push((message, n));
                }
            }
            7..14 => {
                let receive = script.receive(true);
                let pattern = pattern(&receive);
                let due = messages.iter().position(|it| receive.accepts(&it.0));
                let found = unexpected.find(&pattern).map(|key| unexpected.remove(key).1);
                assert_eq!(found, due.map(|at| messages.remove(at).1));
                if found.is_none() {
                    let key = nodes.add_receive(&pattern, n.into(), Payload::default()).key;
                    posted.push(&mut nodes, key, &pattern);
                    receives.push((receive, key));
                }
            }
            14 if !receives.is_empty() => {
                posted.remove(&mut nodes, receives.remove(script.below(receives.len())).1);
            }
            _ => {}
        }
    }
}

proptest! {
    #[test]
    fn the_matcher_agrees_with_plain_lists(script in vec(any::<u8>(), 0..2000)) {
        match_beside_lists(&script);
    }

    #[test]
    fn the_protocols_keep_the_order_of_mpi(script in vec(any::<u8>(), 0..1200)) {
        run(&script, false);
    }

    #[test]
    fn a_faulty_peer_harms_no_other(script in vec(any::<u8>(), 0..800)) {
        run(&script, true);
    }

    #[test]
    fn any_packets_are_survived(bytes in vec(prop_oneof![Just(0), 0..9u8, any::<u8>()], 0..400)) {
        take_packets(&bytes);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100_000))]

    #[test]
    #[ignore = "long"]
    fn full_protocol_sweep(script in vec(any::<u8>(), 0..2000), faulty: bool) {
        run(&script, faulty);
    }
}

fn post(fabric: &mut Fabric, pattern: Pattern) -> Request {
    fabric.engines[0].recv(&mut fabric.ports[0], pattern, Payload::Bytes(vec![0; 700]))
}

fn send(fabric: &mut Fabric, from: usize, to: usize, tag: u64, len: usize) -> Option<Request> {
    let (engine, port) = (&mut fabric.engines[from], &mut fabric.ports[from]);
    engine.send_borrowed(port, endpoint(to), tag, &[&vec![1; len]]).unwrap()
}

#[test]
fn a_receiver_that_keeps_posting_still_reaches_the_end_of_a_growing_backlog() {
    let mut fabric = Fabric::new();
    (0..100).for_each(|_| _ = send(&mut fabric, 1, 0, 1, 8));
    send(&mut fabric, 1, 0, 2, 8);
    fabric.settle();
    let wanted = post(&mut fabric, Pattern::tag(2));
    let arrived = (0..1000).any(|_| {
        _ = post(&mut fabric, Pattern::tag(3));
        (0..10).for_each(|_| _ = send(&mut fabric, 1, 0, 1, 8));
        fabric.step();
        fabric.engines[0].requests.test(wanted).unwrap().is_some()
    });
    assert!(arrived);
}

#[test]
fn a_probe_does_not_report_what_a_late_receive_will_take() {
    let mut fabric = Fabric::new();
    (0..30).for_each(|_| _ = send(&mut fabric, 1, 0, 1, 8));
    (1..=2).for_each(|len| _ = send(&mut fabric, 1, 0, 2, len));
    fabric.settle();
    assert_eq!(fabric.engines[0].probe(Pattern::tag(2)), None);
    (0..4).for_each(|_| _ = fabric.step());
    _ = post(&mut fabric, Pattern::tag(2));
    let found = (0..1000).find_map(|_| {
        fabric.step();
        fabric.engines[0].probe(Pattern::tag(2))
    });
    assert_eq!(found.unwrap().len, 2);
}

#[test]
fn each_violation_is_named_and_aborts_only_its_sender() {
    /// Made from a send to that peer, and one to another.
    type Packets<'a> = &'a dyn Fn(Request, Request) -> Vec<(u8, u64, Vec<u8>)>;
    let first = |len: u32| (id::FIRST, 0, len.to_le_bytes().to_vec());
    let pull = |send: Request, len: u64| {
        let pull = Pull { receive: 0.into(), len: len.into() };
        (id::PULL, send.to_wire(), pull.as_bytes().to_vec())
    };
    let status = |answered, rewind| Status { credit: 0, answered, rewind }.header();
    let cases: [(&str, Packets); 14] = [
        ("later version", &|_, _| vec![(8, 0, vec![])]),
        ("malformed", &|_, _| vec![(id::ANNOUNCE, 0, vec![0; 31])]),
        ("malformed", &|_, _| vec![(id::STATUS, status(false, true) << 1, vec![])]),
        ("its credit", &|_, _| vec![first(u32::MAX)]),
        ("its credit", &|_, _| (0..5).map(|_| (id::WHOLE, 0, vec![])).collect()),
        ("middle of another", &|_, _| vec![first(9), first(9)]),
        ("past its message", &|_, _| vec![first(9), (id::MORE, 0, vec![0; 10])]),
        ("of no message", &|_, _| vec![(id::MORE, 0, vec![0])]),
        ("more than the message", &|own, _| vec![pull(own, 701)]),
        ("not offered", &|_, others| vec![pull(others, 1)]),
        ("not pulled", &|own, _| vec![(id::DATA, own.to_wire(), vec![0])]),
        ("more credit", &|_, _| vec![(id::STATUS, u32::MAX.into(), vec![])]),
        ("were not made", &|_, _| vec![(id::STATUS, status(true, false), vec![])]),
        ("out of turn", &|_, _| vec![(id::OFFERS, 1, vec![]), (id::OFFERS, 0, vec![])]),
    ];
    for (words, packets) in cases {
        let mut fabric = Fabric::new();
        let [own, others] = [1, 2].map(|to| send(&mut fabric, 0, to, 0, 700).unwrap());
        for (id, header, payload) in packets(own, others) {
            fabric.engines[0].on_packet(endpoint(1), id, header, &payload);
        }
        fabric.settle();
        let requests = &mut fabric.engines[0].requests;
        let error = requests.test(own).unwrap().expect(words).result().unwrap_err();
        assert!(error.to_string().contains(words), "{error}, not {words}");
        assert!(requests.test(others).unwrap().is_none());
        assert_eq!(fabric.ports[0].aborted, [false, true, false]);
    }
}

#[test]
fn the_messages_of_ended_peers_are_all_kept_and_count_against_the_budget() {
    let budget = Budget::new(1 << 20, usize::MAX);
    let mut engine = Engine::new(LIMITS, budget.clone(), 0);
    for generation in 1..=1000 {
        let peer = Endpoint::new(0, generation);
        engine.on_packet(peer, id::WHOLE, generation, &[]);
        engine.on_closed(peer, LinkError::Closed.into());
    }
    assert_eq!((engine.held, budget.held.get()), (256_000, 256_000));
    assert!((1..=1000).all(|tag| engine.probe(Pattern::tag(tag)).is_some()));
}
