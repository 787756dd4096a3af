//! MPI's ordering rules, over real links and across the protocols.

use mlx5_testkit::mpi::{self, Message, Receive};
use mlx5_transport::links::Link;
use mlx5_transport::messages::{Data, MessageError, Pattern};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};

use crate::support::*;

cases!(every_link: random_programs_keep_the_rules);

#[derive(Clone, Debug)]
enum Step {
    Send { source: usize, tag: u64, len: usize, copies: usize },
    Receive { source: Option<usize>, tag: u64, mask: u64, room: usize },
    Progress,
}

fn step() -> impl Strategy<Value = Step> {
    let len = select(&[0, 3, 96, 97, 5000, 8192, 8193, 20_000][..]);
    let mask = select(&[u64::MAX, u64::MAX, 0, 1, 6][..]);
    let room = select(&[20_000, 20_000, 20_000, 0, 4500][..]);
    let send = |(source, tag, len, copies)| Step::Send { source, tag, len, copies };
    let receive = |(source, tag, mask, room)| Step::Receive { source, tag, mask, room };
    prop_oneof![
        12 => (1..3usize, 0..8u64, len, Just(1)).prop_map(send),
        // More than the receiver will hold.
        1 => (1..3usize, 0..8u64, Just(8192), Just(33)).prop_map(send),
        12 => (prop::option::of(1..3usize), 0..8u64, mask, room).prop_map(receive),
        6 => Just(Step::Progress),
    ]
}

fn random_programs_keep_the_rules(rig: &Rig) {
    let net = std::cell::RefCell::new(rig.net(3));
    // A failure leaves the net in no state to shrink on.
    let config =
        Config { cases: 8, max_shrink_iters: 0, failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&vec(step(), 20..50), |steps| {
        run_program(&mut net.borrow_mut(), &steps, rig.link == Link::Loopback);
        Ok(())
    });
    outcome.unwrap();
}

fn run_program(net: &mut Net, steps: &[Step], one_source: bool) {
    let node = |source| if one_source { 1 } else { source };
    let sources = [1, 2].map(|source| net.endpoint(0, source));
    let (mut messages, mut receives) = (Vec::new(), Vec::new());
    let post = |net: &mut Net, source: Option<usize>, tag, mask, room| {
        let pattern = Pattern::masked(tag, mask);
        let pattern = source.map_or(pattern, |source| pattern.source(sources[source - 1]));
        let receive =
            Receive { source: source.map(node), tag, mask, capacity: room, matched: None };
        (receive, net[0].recv(pattern, vec![0; room]))
    };
    for step in steps {
        match *step {
            Step::Send { source, tag, len, copies } => (0..copies).for_each(|_| {
                let (to, bytes) = (net.endpoint(source, 0), pattern(messages.len() as u64, len));
                net.send(source, to, tag, &bytes);
                messages.push(Message { source: node(source), tag, bytes });
            }),
            Step::Receive { source, tag, mask, room } => {
                receives.push(post(net, source, tag, mask, room))
            }
            Step::Progress => {
                std::thread::yield_now();
                net.progress();
            }
        }
    }

    // Wildcards then take whatever is left, so the run has ended when every message is taken.
    let mut taken = 0;
    let mut collect = |net: &mut Net, receives: &mut [(Receive, _)]| {
        for (receive, request) in receives.iter_mut().filter(|it| it.0.matched.is_none()) {
            let Some(done) = net[0].test(*request).unwrap() else { continue };
            let (Ok(envelope) | Err(MessageError::Truncated { envelope, .. })) = done.result()
            else {
                panic!("{done:?}");
            };
            let Data::Bytes(mut bytes) = done.into_data() else { panic!("another kind") };
            bytes.truncate(envelope.len());
            let source = 1 + sources.iter().position(|&it| it == envelope.peer()).unwrap();
            receive.matched =
                Some((Message { source, tag: envelope.tag(), bytes }, envelope.len()));
            taken += 1;
        }
        taken
    };
    receives.extend((0..messages.len()).map(|_| post(net, None, 0, 0, 100)));
    net.until(|net| (collect(net, &mut receives) == messages.len()).then_some(()));
    for (_, request) in receives.iter().filter(|it| it.0.matched.is_none()) {
        assert!(net[0].cancel(*request));
        net[0].detach(*request);
    }
    let receives: Vec<_> = receives.into_iter().map(|it| it.0).collect();
    mpi::assert_ordered(messages, &receives);
    assert_eq!(net[0].unexpected_bytes(), 0);
}
