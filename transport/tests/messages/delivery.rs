//! What a success promises when a peer leaves, and what a dead device ends.

use mlx5_direct::{Access, Memory};
use mlx5_emulator::Fault;
use mlx5_testkit::driver::packets::word;
use mlx5_transport::messages::{Data, MessageError, Messenger, Pattern, Sent};

use crate::support::*;

cases!([rc, dc, ud]:
    a_receive_fails_if_its_source_was_given_back_and_the_reset_lost,
    a_dead_device_ends_requests_and_wakes_a_waiter,
);
cases!([dc, ud]: what_departed_clients_flushed_is_kept);
cases!([rc, ud]: receiving_in_reverse_takes_linear_work);

fn a_receive_fails_if_its_source_was_given_back_and_the_reset_lost(rig: &Rig) {
    const LEN: usize = 1 << 16;
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    let region = net[0].links().pd().shared(vec![1; LEN], Access::REMOTE_READ).unwrap();
    let Sent::Pending(send) = net[0].send_owned(to, 1, region) else { panic!("it went at once") };
    net.until(|net| net[1].probe(Pattern::tag(1)));
    net.until(|net| {
        rig.nic.run_until_idle();
        (net.progress() == 0).then_some(())
    });

    rig.nic.inject(word(&net[0].address().to_bytes(), 26) as u32, 0, Fault::Lose);
    net[0].links_mut().abort(to);
    let sent = net[0].wait(send, PATIENCE).unwrap();
    assert!(sent.result().is_err());
    let Data::Region(mut region, _) = sent.into_data() else { panic!("it was a region") };
    region.write(0, &[2; LEN / 2]).unwrap();

    let room = net[1].links().pd().shared(Memory::zeroed(LEN).unwrap(), Access::empty()).unwrap();
    let receive = net[1].recv(Pattern::tag(1), room);
    let result = net.wait(1, receive).result();
    assert!(matches!(result, Err(MessageError::Link(_))), "{result:?}");
}

/// Together the clients leave far more than one peer may hold.
fn what_departed_clients_flushed_is_kept(rig: &Rig) {
    const CLIENTS: u64 = 100;
    const EACH: u64 = 7;
    let small = rig.builder().dc_initiators(1).send_depth(16).recv_depth(8);
    let root = rig.builder().build(&rig.pd(0)).unwrap();
    let root = Messenger::builder().unexpected_limit(64 << 10).build(root).unwrap();
    // A client that connects again is a new peer, and is quicker than a new worker.
    let mut net = Net(vec![root, Messenger::new(small.build(&rig.pd(1)).unwrap())]);
    let message = pattern(1, 8000);
    for client in 0..CLIENTS {
        let to = net.endpoint(1, 0);
        let tags = client * EACH..(client + 1) * EACH;
        let sends: Vec<_> =
            tags.filter_map(|tag| net[1].send(to, tag, &message).unwrap()).collect();
        sends.into_iter().for_each(|send| _ = net.wait(1, send).result().unwrap());
        net[1].close(to).unwrap();
        net.until(|net| net[1].links().peer(to).is_none().then_some(()));
    }
    for tag in 0..CLIENTS * EACH {
        assert!(net[0].probe(Pattern::tag(tag)).is_some(), "message {tag} was dropped");
        assert!(net.recv(0, Pattern::tag(tag), 8000) == message);
    }
}

fn a_dead_device_ends_requests_and_wakes_a_waiter(rig: &Rig) {
    let mut net = rig.net_with(2, rig.builder().timeout(10 * PATIENCE));
    let to = net.open(0, 1);
    let send = net[0].send(to, 1, &[0; 100_000]).unwrap().unwrap();
    let [named, any] =
        [Pattern::tag(2).source(to), Pattern::any()].map(|it| net[0].recv(it, vec![0; 8]));
    // The server has no request but a receive from any source.
    _ = net[1].recv(Pattern::tag(3), vec![0; 8]);
    rig.nic.kill_device(0);
    let [send, named] = [send, named].map(|request| net.wait(0, request).result());
    for result in [send, named, net[0].wait(any, PATIENCE).and_then(|done| done.result())] {
        assert!(matches!(result, Err(MessageError::Device(_))), "{result:?}");
    }
    let result = std::thread::scope(|scope| {
        scope.spawn(|| rig.nic.fail_device(1));
        net[1].wait_any(PATIENCE).and_then(|done| done.result())
    });
    assert!(matches!(result, Err(MessageError::Device(_))), "{result:?}");
}

/// The messages are 8 times what the default limit holds at first.
fn receiving_in_reverse_takes_linear_work(rig: &Rig) {
    const MESSAGES: u64 = 8000;
    // A retransmission would count as work.
    let mut net = rig.net_with(2, rig.builder().retransmit_after(PATIENCE / 100));
    let to = net.open(0, 1);
    let before = rig.nic.stats().wqes;
    (0..MESSAGES).for_each(|tag| net.send(0, to, tag, &tag.to_le_bytes()));
    for tag in (0..MESSAGES).rev() {
        assert_eq!(net.recv(1, Pattern::tag(tag), 8), tag.to_le_bytes());
    }
    let wqes = rig.nic.stats().wqes - before;
    assert!(wqes < 2 * MESSAGES, "{wqes} WQEs");
}
