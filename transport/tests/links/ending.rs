//! Flush, close, and peers that die.

use std::time::{Duration, Instant};

use mlx5_direct::{Access, RemoteRegion};
use mlx5_emulator::Emulator;
use mlx5_transport::links::{Atomic, Endpoint, Event, Link, LinkError, MemoryId, Piece, Span};

use crate::support::*;

cases!(everywhere: a_handler_flushes_and_closes);
cases!(every_link: an_abort_ends_every_request);
cases!([ud]: with_loss = a_handler_flushes_and_closes on Emulator::new().loss(0.15).reordering(0.2));
cases!(remote:
    a_close_flushes_both_directions,
    a_flush_waits_for_the_wire,
    a_dropped_worker_says_so,
    a_dead_peer_ends_its_requests_and_the_others_carry_on on Emulator::new().devices(2),
    a_silent_peer_is_reported_after_the_time_out,
    without_keep_alive_an_idle_peer_may_be_silent,
    a_failed_datagram_qp_is_revived,
);
cases!([ud]: a_peer_that_never_answers_times_out);

/// B closes from the handler of the last message, and A has flushed from that of the first answer.
fn a_handler_flushes_and_closes(rig: &Rig) {
    let mut pair = rig.pair();
    (0..100).for_each(|header| pair.a.send(pair.ab, 0, header, &[0; 300]).unwrap());
    let step = |Node { worker, seen }: &mut Node| {
        worker.progress(|worker, event| {
            if let Event::Message(message) = &event {
                let (endpoint, header) = (message.endpoint(), message.header());
                if message.id() == 0 {
                    worker.send(endpoint, 1, header, &[]).unwrap();
                }
                match (message.id(), header) {
                    (1, 0) => worker.flush_all(1),
                    (0, 50) => worker.flush(endpoint, 2).unwrap(),
                    (0, 99) => {
                        worker.close(endpoint, 3).unwrap();
                        assert_eq!(worker.send_short(endpoint, 0, 0, &[]), Err(LinkError::Closed));
                        assert_eq!(worker.close(endpoint, 4), Err(LinkError::Closed));
                    }
                    _ => {}
                }
            }
            seen.note(event);
        })
    };
    run(|| {
        let work = step(&mut pair.a) + step(pair.b());
        (!pair.a.seen.closed.is_empty() && !pair.b().seen.closed.is_empty(), work)
    });
    let answers = pair.a.seen.messages.iter().filter(|message| message.1 == 1);
    assert_eq!(answers.map(|message| message.2).collect::<Vec<_>>(), (0..100).collect::<Vec<_>>());
    assert_eq!(pair.a.seen.closed, [(pair.ab, LinkError::Closed)]);
    let results = [pair.a.seen.result(1), pair.b().seen.result(2), pair.b().seen.result(3)];
    assert_eq!(results, [Some(Ok(0)); 3]);
}

fn a_close_flushes_both_directions(rig: &Rig) {
    for both_close in [false, true] {
        let mut pair = rig.pair_of(rig.builder().window(8));
        let (ab, ba, bytes) = (pair.ab, pair.ba, pattern(1, 100_000));
        let (target, remote) = pair.a.expose_all(&[0; 100_000]);
        pair.a.pause(ab);
        (0..100).for_each(|header| pair.b().send(ba, 0, header, &[]).unwrap());
        pair.b().put_bytes(ba, remote, &bytes).unwrap();
        if both_close {
            pair.b().close(ba, 2).unwrap();
        }
        pair.a.send(ab, 0, 7, &[]).unwrap();
        pair.a.close(ab, 1).unwrap();
        let address = pair.b().address();
        assert!(pair.a.connect(&address).unwrap_err().to_string().contains("is closing"));

        assert_eq!(pair.done(1), Ok(0));
        assert!(
            pair.a.seen.headers() == (0..100).collect::<Vec<_>>() && pair.a.bytes(target) == bytes
        );
        pair.until(|_, b| !b.seen.closed.is_empty());
        let seen = &pair.b().seen;
        assert_eq!((seen.headers(), seen.result(2)), (vec![7], both_close.then_some(Ok(0))));
        assert_eq!(seen.closed, [(ba, LinkError::Closed)]);
    }
}

fn a_flush_waits_for_the_wire(rig: &Rig) {
    let mut pair = rig.pair();
    let (target, remote) = pair.b().expose_all(&[0; 8]);
    pair.a.flush_all(1);
    assert_eq!(pair.done(1), Ok(0));
    rig.nic().pause();
    pair.a.put_short(pair.ab, remote, &[1; 8]).unwrap();
    pair.a.flush(pair.ab, 2).unwrap();
    pair.a.flush_all(3);
    let is_over = elapsed(MOMENT);
    pair.until(|_, _| is_over());
    assert_eq!(pair.a.seen.done, []);
    rig.nic().resume();
    assert_eq!((pair.done(3), pair.done(2), pair.b().bytes(target)), (Ok(0), Ok(0), vec![1; 8]));
}

/// Makes requests 1 to 5, of every kind and more than the window holds.
fn load(node: &mut Node, endpoint: Endpoint, remote: RemoteRegion) -> MemoryId {
    let (memory, _) = node.expose(&[0; 4096], Access::empty());
    let piece = Piece::new(Span::new(memory, 0, 4096), remote);
    (0..3).for_each(|_| node.put_bytes(endpoint, remote, b"unsignalled").unwrap());
    node.put(endpoint, &[piece; 200], 1).unwrap();
    node.get(endpoint, &[piece], 2).unwrap();
    node.atomic(endpoint, remote, Atomic::FetchAdd(1), 3).unwrap();
    node.send_zero_copy(endpoint, 0, 0, &[], Span::new(memory, 0, 9), 4).unwrap();
    node.flush(endpoint, 5).unwrap();
    memory
}

fn an_abort_ends_every_request(rig: &Rig) {
    let mut pair = rig.pair();
    let (_, remote) = pair.b().expose_all(&[0; 4096]);
    let memory = load(&mut pair.a, pair.ab, remote);
    pair.a.abort(pair.ab);
    assert_eq!(pair.a.flush(pair.ab, 6), Err(LinkError::Aborted));
    pair.a.detach(memory).unwrap();
    pair.until(|a, b| !a.seen.closed.is_empty() && !b.seen.closed.is_empty());
    assert_eq!(pair.a.seen.done, [1, 2, 3, 4, 5].map(|token| (token, Err(LinkError::Aborted))));
    assert!(rig.link == Link::Loopback || pair.b().seen.closed[0].1 == LinkError::Reset);

    // The old handle does not reach the endpoint that takes its place.
    let address = pair.b().address();
    let heir = pair.a.connect(&address).unwrap();
    pair.a.flush(heir, 7).unwrap();
    assert_eq!((pair.done(7), heir.index()), (Ok(0), pair.ab.index()));
    assert_eq!(pair.a.send_short(pair.ab, 0, 0, &[]), Err(LinkError::Closed));
}

fn a_dropped_worker_says_so(rig: &Rig) {
    let Pair { mut a, b, ab, .. } = rig.pair();
    let mut b = b.unwrap();
    a.send(ab, 0, 0, b"the last").unwrap();
    b.until(|b| !b.seen.messages.is_empty());
    a.flush(ab, 1).unwrap();
    rig.nic().run_until_idle();
    drop(b);
    a.until(|a| !a.seen.closed.is_empty());
    assert_eq!((a.seen.done, a.seen.closed), (vec![(1, Ok(0))], vec![(ab, LinkError::Closed)]));
}

fn a_dead_peer_ends_its_requests_and_the_others_carry_on(rig: &Rig) {
    let timeout = Duration::from_secs(1);
    let builder = rig.builder().dc_initiators(1);
    let mut pair =
        Pair::connect(rig.node(builder.clone().timeout(timeout)), Some(rig.node(builder.clone())));
    let mut doomed = Node::new(builder.build(&rig.pd_on(1)).unwrap());
    let (_, remote) = doomed.expose_all(&[0; 4096]);
    let endpoint = pair.a.connect(&doomed.address()).unwrap();
    run_all(&mut [&mut pair.a, &mut doomed], |nodes| nodes[0].link(endpoint).is_some());

    rig.nic().link_down(1);
    let memory = load(&mut pair.a, endpoint, remote);
    (0..200).for_each(|header| pair.a.send(pair.ab, 0, header, &[]).unwrap());
    pair.a.flush_all(6);
    let cause = LinkError::TimedOut;
    assert_eq!(pair.done(6), Err(cause));
    assert_eq!(pair.a.seen.done, [1, 2, 3, 4, 5].map(|token| (token, Err(cause))));
    pair.a.detach(memory).unwrap();

    pair.a.close(pair.ab, 7).unwrap();
    assert_eq!((pair.done(7), pair.b().seen.headers()), (Ok(0), (0..200).collect()));
    assert_eq!(pair.a.seen.closed, [(endpoint, cause), (pair.ab, LinkError::Closed)]);
}

/// Long enough for a loaded machine to connect in.
const TIMEOUT: Duration = Duration::from_millis(500);

fn a_silent_peer_is_reported_after_the_time_out(rig: &Rig) {
    let mut pair =
        Pair::connect(rig.node(rig.builder().timeout(TIMEOUT)), Some(rig.node(rig.builder())));
    let (start, ba) = (Instant::now(), pair.ba);
    pair.b().send(ba, 0, 0, b"last words").unwrap();
    pair.a.until(|a| !a.seen.closed.is_empty());
    assert_eq!(pair.a.seen.closed, [(pair.ab, LinkError::TimedOut)]);
    assert!(start.elapsed() >= TIMEOUT);
    pair.until(|_, b| !b.seen.closed.is_empty());
    assert_eq!(pair.b().seen.closed, [(ba, LinkError::Reset)]);
}

fn without_keep_alive_an_idle_peer_may_be_silent(rig: &Rig) {
    let patient = rig.node(rig.builder().timeout(TIMEOUT).keep_alive(false).window(4));
    let mut pair = Pair::connect(patient, Some(rig.node(rig.builder())));
    let is_over = elapsed(TIMEOUT * 3 / 2);
    pair.a.until(|_| is_over());
    assert_eq!(pair.a.seen.closed, []);
    (0..5).for_each(|header| pair.a.send(pair.ab, 0, header, &[]).unwrap());
    pair.a.until(|a| a.seen.closed == [(pair.ab, LinkError::TimedOut)]);
}

fn a_peer_that_never_answers_times_out(rig: &Rig) {
    let (mut a, deaf) = (rig.node(rig.builder().timeout(TIMEOUT)), rig.node(rig.builder()));
    let endpoint = a.connect(&deaf.address()).unwrap();
    a.close(endpoint, 1).unwrap();
    a.until(|a| !a.seen.closed.is_empty());
    assert_eq!((a.seen.done, a.seen.connected), (vec![(1, Err(LinkError::TimedOut))], vec![]));
}

fn a_failed_datagram_qp_is_revived(rig: &Rig) {
    let mut pair = rig.pair();
    (0..300).for_each(|header| pair.a.send(pair.ab, 0, header, &[0; 200]).unwrap());
    rig.nic().fail_qp(raw_peer::word(&pair.a.address().to_bytes(), 26) as u32);
    pair.a.close(pair.ab, 1).unwrap();
    assert_eq!(pair.done(1), Ok(0));
    pair.until(|_, b| !b.seen.closed.is_empty());
    assert_eq!(pair.b().seen.headers(), (0..300).collect::<Vec<_>>());
}
