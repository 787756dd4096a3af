//! Peers that die, leave or break the protocol.

use std::time::Duration;

use mlx5_direct::Access;
use mlx5_transport::links::LinkError;
use mlx5_transport::messages::{Data, MessageError, Pattern, Sent};

use crate::support::*;

cases!(between_peers:
    each_request_of_a_dead_peer_fails_and_the_others_carry_on,
    messages_outlive_a_close_and_a_new_endpoint_starts_afresh,
    a_peer_that_breaks_the_protocol_is_cut_off,
);
cases!([rc, ud]: a_receive_alone_notices_a_silent_peer, a_flush_reports_a_send_that_was_lost);
cases!([rc, ud]: a_flush_reports_what_was_lost_before_it);
cases!([rc, dc]: a_region_of_another_domain_is_pulled);
cases!([rc, rc_verbs]: a_failed_read_gives_the_region_back);

fn each_request_of_a_dead_peer_fails_and_the_others_carry_on(rig: &Rig) {
    let mut net = rig.net(3);
    let [sound, doomed, back] = [net.open(0, 1), net.open(0, 2), net.open(2, 0)];
    [4, 5].into_iter().for_each(|tag| net.send(2, back, tag, &[0; 20_000]));
    net.send(2, back, 6, b"last words");
    net.until(|net| net[0].probe(Pattern::tag(6)));

    // The peer stands still, and so each request stays in the state that it starts in.
    let mut dying = net.0.pop().unwrap();
    let mut requests = vec![
        net[0].recv(Pattern::tag(1).source(doomed), vec![0; 8]),
        net[0].recv(Pattern::masked(1, 1 << 40 | 1).source(doomed), vec![0; 20_000]),
        net[0].recv(Pattern::masked(1 << 40, 1 << 40).source(doomed), vec![0; 8]),
        net[0].send(doomed, 1, &[0; 20_000]).unwrap().unwrap(),
    ];
    requests.extend((0..40).filter_map(|_| net[0].send(doomed, 1, &[0; 8000]).unwrap()));
    let from_anyone = net[0].recv(Pattern::tag(9), vec![0; 8]);
    let to_another = net[0].send(sound, 1, &pattern(0, 20_000)).unwrap().unwrap();
    dying.links_mut().abort(back);

    let failed = |result| matches!(result, Err(MessageError::Link(LinkError::Reset)));
    let first = net.until(|net| {
        dying.progress();
        net[0].test(requests[0]).unwrap()
    });
    assert!(failed(first.result()), "{first:?}");
    for &request in &requests[1..] {
        assert!(failed(net[0].test(request).unwrap().unwrap().result()));
    }
    for pattern in [Pattern::tag(4), Pattern::tag(7).source(doomed)] {
        let late = net[0].recv(pattern, vec![0; 20_000]);
        assert!(failed(net[0].test(late).unwrap().unwrap().result()));
    }
    assert!(matches!(net[0].send(doomed, 0, b""), Err(MessageError::Link(LinkError::Reset))));
    let Sent::Done(refused) = net[0].send_owned(doomed, 0, vec![1, 2]) else { panic!("it went") };
    assert!(failed(refused.result()));
    assert!(matches!(refused.into_data(), Data::Bytes(it) if it == [1, 2]));

    assert_eq!(net.recv(0, Pattern::any().source(doomed), 16), b"last words");
    assert!(net.recv(1, Pattern::any(), 20_000) == pattern(0, 20_000));
    net.wait(0, to_another).result().unwrap();
    let to = net.endpoint(1, 0);
    net.send(1, to, 9, b"alive");
    assert_eq!(net.wait(0, from_anyone).into_vec().unwrap(), b"alive");
}

fn a_receive_alone_notices_a_silent_peer(rig: &Rig) {
    let mut net = rig.net_with(2, rig.builder().timeout(Duration::from_secs(2)));
    let peer = net.open(0, 1);
    net.open(1, 0);
    rig.nic.link_down(1);
    let receive = net[0].recv(Pattern::any().source(peer), vec![0; 8]);
    let outcome = net[0].wait(receive, PATIENCE).unwrap().result();
    assert!(matches!(outcome, Err(MessageError::Link(LinkError::TimedOut | LinkError::Device(_)))));
}

fn a_flush_reports_a_send_that_was_lost(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    net.send(0, to, 1, &[0; 20_000]);
    assert!(matches!(net[0].flush(Duration::from_millis(5)), Err(MessageError::TimedOut(_))));
    net[0].links_mut().abort(to);
    assert!(matches!(net[0].flush(PATIENCE), Err(MessageError::Link(LinkError::Aborted))));
    net[0].flush(PATIENCE).unwrap();
}

fn a_flush_reports_what_was_lost_before_it(rig: &Rig) {
    let mut net = rig.net(3);
    let lose = |net: &mut Net, to| {
        net[0].links_mut().abort(to);
        net[0].progress();
        assert!(matches!(net[0].flush(PATIENCE), Err(MessageError::Link(LinkError::Aborted))));
        net[0].flush(PATIENCE).unwrap();
    };
    // A detached send, of which nothing else tells.
    let to = net.open(0, 1);
    net.send(0, to, 1, &[0; 20_000]);
    lose(&mut net, to);

    // A flush that has timed out, here because the peer never answers the handshake.
    let to = net.endpoint(0, 2);
    assert!(matches!(net[0].flush(Duration::from_millis(5)), Err(MessageError::TimedOut(_))));
    lose(&mut net, to);
}

fn messages_outlive_a_close_and_a_new_endpoint_starts_afresh(rig: &Rig) {
    let mut net = rig.net(2);
    let (old, old_source) = (net.open(0, 1), net.endpoint(1, 0));
    assert_eq!(net[0].send(old, 1, b"before").unwrap(), None);
    let unheard = net[0].send(old, 2, &[0; 20_000]).unwrap().unwrap();
    let watch = net[1].recv(Pattern::tag(3).source(old_source), Vec::<u8>::new());
    net[0].close(old).unwrap();
    for (node, request) in [(0, unheard), (1, watch)] {
        let outcome = net.wait(node, request).result();
        assert!(matches!(outcome, Err(MessageError::Link(LinkError::Closed))), "{outcome:?}");
    }

    let new = net.open(0, 1);
    net.send(0, new, 1, b"after");
    assert!(matches!(net[0].send(old, 1, b""), Err(MessageError::Link(LinkError::Closed))));
    let new_source = net.endpoint(1, 0);
    assert_eq!(net.recv(1, Pattern::tag(1).source(new_source), 8), b"after");
    assert_eq!(net.recv(1, Pattern::tag(1).source(old_source), 8), b"before");
}

fn a_peer_that_breaks_the_protocol_is_cut_off(rig: &Rig) {
    let mut net = rig.net(3);
    let [sound, rude] = [net.open(1, 0), net.open(2, 0)];
    let source = net.endpoint(0, 2);
    let ours = net[0].recv(Pattern::tag(1).source(source), vec![0; 8]);
    let theirs = net[2].recv(Pattern::any().source(rude), vec![0; 8]);
    // Eager messages that no credit pays for.
    (0..70).for_each(|_| net[2].links_mut().send(rude, 0, 0, &[0; 4000]).unwrap());

    let error = net.wait(0, ours).result().unwrap_err();
    assert_eq!(error.to_string(), "the peer was cut off, because it sent more than its credit");
    assert!(net[0].unexpected_bytes() <= 256 << 10);
    assert!(matches!(net.wait(2, theirs).result(), Err(MessageError::Link(_))));
    net.send(1, sound, 1, b"fine");
    assert_eq!(net.recv(0, Pattern::tag(1), 8), b"fine");
}

fn a_failed_read_gives_the_region_back(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    // The key means nothing to the sender's QP.
    let source = rig.pd(0).frozen(vec![1; 50_000], Access::REMOTE_READ).unwrap();
    let (remote, [len, send]) = (source.remote(), [50_000_u64, 0].map(u64::to_le_bytes));
    let [readable, rkey] = [1, remote.rkey()].map(u32::to_le_bytes);
    let announcement = [&len[..], &send, &readable, &rkey, &remote.addr().to_le_bytes()].concat();
    net[0].links_mut().send(to, 3, 0, &announcement).unwrap();
    let watch = net[0].recv(Pattern::any().source(to), vec![0; 8]);
    let sink = net[1].links().pd().shared(vec![0; 50_000], Access::empty()).unwrap();
    let receive = net[1].recv(Pattern::any(), sink);
    let failed = net.wait(1, receive);
    assert!(
        matches!(failed.result(), Err(MessageError::Link(LinkError::RemoteAccess))),
        "{failed:?}"
    );
    assert!(matches!(failed.into_data(), Data::Region(region, _) if region.len() == 50_000));
    assert!(net.wait(0, watch).result().is_err());
}

fn a_region_of_another_domain_is_pulled(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    let source = rig.pd(2).frozen(pattern(1, 50_000), Access::REMOTE_READ).unwrap();
    let send = net[0].send_frozen(to, 0, &source, 0..50_000).unwrap().unwrap();
    let sink = net[1].links().pd().shared(vec![0; 50_000], Access::empty()).unwrap();
    let receive = net[1].recv(Pattern::any(), sink);
    assert!(net.wait(1, receive).into_vec().unwrap() == pattern(1, 50_000));
    net.wait(0, send).result().unwrap();
}
