//! The life of a request: its pool, cancelling, waiting, and misuse.

use std::thread;
use std::time::Duration;

use mlx5_direct::Access;
use mlx5_testkit::heap;
use mlx5_transport::links::{Event, ProgressThread};
use mlx5_transport::messages::{Data, MessageError, Messenger, Pattern, Sent};

use crate::support::*;

static_assertions::assert_impl_all!(Messenger: Send);
static_assertions::assert_impl_all!(MessageError: Send, Sync, Clone);

cases!(every_link: only_what_the_peer_has_not_heard_of_is_cancelled);
cases!([loopback, rc, ud]: short_messages_make_no_request_and_allocate_nothing);
cases!(between_peers: blocking_calls_sleep_and_wake);
cases!([rc]:
    misuse_is_refused_and_the_memory_comes_back,
    other_layers_get_their_events,
    a_progress_thread_moves_a_long_message,
    a_forgotten_messenger_keeps_its_memory,
);

fn only_what_the_peer_has_not_heard_of_is_cancelled(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    let [first, second] = [1, 2].map(|n| net[1].recv(Pattern::tag(1), vec![n; 9000]));
    assert!(net[1].cancel(first) && !net[1].cancel(first));
    let cancelled = net[1].test(first).unwrap().unwrap();
    assert!(matches!(cancelled.result(), Err(MessageError::Cancelled)));
    assert!(matches!(cancelled.into_data(), Data::Bytes(it) if it == [1; 9000]));

    let announced = net[0].send(to, 1, &[7; 9000]).unwrap().unwrap();
    assert!(!net[0].cancel(announced));
    net.wait(0, announced).result().unwrap();
    assert!(!net[1].cancel(second));
    assert_eq!(net.wait(1, second).into_vec().unwrap(), [7; 9000]);

    (0..40).for_each(|_| net.send(0, to, 2, &[0; 8000]));
    let queued = net[0].send(to, 3, b"never").unwrap().unwrap();
    assert!(net[0].cancel(queued));
    net.send(0, to, 3, b"later");
    assert_eq!(net.recv(1, Pattern::tag(3), 5), b"later");
}

fn short_messages_make_no_request_and_allocate_nothing(rig: &Rig) {
    // On a loaded machine a timer could fire, and the first retransmission may grow a list.
    let never = Duration::from_secs(86_400);
    let mut net = rig.net_with(2, rig.builder().timeout(never).retransmit_after(never));
    let [to, back] = [net.open(0, 1), net.open(1, 0)];
    let mut room = Some(Data::Bytes(vec![0; 16]));
    let mut exchange = |rounds| {
        let before = heap::allocations();
        for (tag, (from, to)) in (0..rounds).zip([(0, to), (1, back)].into_iter().cycle()) {
            let receive = net[1 - from].recv(Pattern::tag(tag), room.take().unwrap());
            assert_eq!(net[from].send(to, tag, &[1; 16]).unwrap(), None);
            room = Some(net.wait(1 - from, receive).into_data());
        }
        heap::allocations() - before
    };
    // The first rounds grow the pools, and pass the first returns of credit.
    exchange(1200);
    assert_eq!(exchange(1200), 0);
    assert!(heap::bytes() > 0);
}

fn blocking_calls_sleep_and_wake(rig: &Rig) {
    let [mut client, mut server] = rig.net(2).0.try_into().unwrap();
    let to = client.connect(&server.address()).unwrap();
    let reply = client.recv(Pattern::tag(2).source(to), vec![0; 100_000]);
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        assert!(matches!(client.wait(reply, timeout), Err(MessageError::TimedOut(_))));
    }
    let server = thread::spawn(move || {
        let request = server.recv(Pattern::any(), vec![0; 100_000]);
        let call = server.wait_any(Duration::MAX).unwrap();
        assert_eq!(call.request(), Some(request));
        let _ = server.send_owned(call.result().unwrap().peer(), 2, call.into_data());
        server.flush(PATIENCE).unwrap();
    });
    client.send(to, 1, &pattern(0, 100_000)).unwrap();
    assert!(client.wait(reply, PATIENCE).unwrap().into_vec().unwrap() == pattern(0, 100_000));
    while !server.is_finished() {
        _ = client.wait_any(Duration::from_millis(1));
    }
    server.join().unwrap();
}

fn misuse_is_refused_and_the_memory_comes_back(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    let [taken, detached] = [(); 2].map(|()| net[0].recv(Pattern::any(), Vec::<u8>::new()));
    net[0].cancel(taken);
    assert_eq!(net[0].next_completed().unwrap().request(), Some(taken));
    net[0].detach(detached);
    let foreign = net[1].recv(Pattern::any(), Vec::<u8>::new());
    let heir = net[0].recv(Pattern::any(), Vec::<u8>::new());
    for request in [taken, detached, foreign] {
        assert!(matches!(net[0].wait(request, PATIENCE), Err(MessageError::UnknownRequest)));
    }
    assert!(!net[0].cancel(taken) && net[0].cancel(heir));

    let pd = net[0].links().pd().clone();
    #[allow(clippy::reversed_empty_ranges)]
    for range in [0..9, 5..4, usize::MAX..usize::MAX] {
        let data = Data::Region(pd.shared(vec![0; 8], Access::empty()).unwrap(), range.clone());
        let Sent::Done(refused) = net[0].send_owned(to, 0, data) else { panic!("it was sent") };
        assert!(refused.result().unwrap_err().to_string().contains("region of 8 bytes"));
        let receive = net[0].recv(Pattern::any(), refused.into_data());
        let refused = net[0].test(receive).unwrap().unwrap();
        assert!(matches!(refused.result(), Err(MessageError::Invalid(_))));
        assert!(matches!(refused.into_data(), Data::Region(..)));
        let frozen = pd.frozen(vec![0; 8], Access::empty()).unwrap();
        assert!(matches!(net[0].send_frozen(to, 0, &frozen, range), Err(MessageError::Invalid(_))));
    }
}

fn other_layers_get_their_events(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    let receive = net[1].recv(Pattern::any(), vec![0; 4]);
    net.send(0, to, 1, b"mine");
    net[0].links_mut().send(to, 16, 5, b"theirs").unwrap();
    net[0].links_mut().flush(to, 1 << 63).unwrap();
    let (mut seen, start) = (Vec::new(), std::time::Instant::now());
    while seen.len() < 2 && start.elapsed() < PATIENCE {
        for node in [0, 1] {
            net[node].progress_with(|_, event| match event {
                Event::Message(message) => seen.push(message.header()),
                Event::Done { token, .. } => seen.push(token),
                _ => {}
            });
        }
        thread::yield_now();
    }
    seen.sort_unstable();
    assert_eq!(seen, [5, 1 << 63]);
    assert_eq!(net.wait(1, receive).into_vec().unwrap(), b"mine");
}

fn a_progress_thread_moves_a_long_message(rig: &Rig) {
    let [sender, mut receiver] = rig.net(2).0.try_into().unwrap();
    let sender = ProgressThread::spawn(sender).unwrap();
    let to = sender.lock().connect(&receiver.address()).unwrap();
    sender.lock().send(to, 0, &pattern(0, 1 << 20)).unwrap();
    let receive = receiver.recv(Pattern::any(), vec![0; 1 << 20]);
    assert!(receiver.wait(receive, PATIENCE).unwrap().into_vec().unwrap() == pattern(0, 1 << 20));
}

fn a_forgotten_messenger_keeps_its_memory(rig: &Rig) {
    let mut net = rig.net(2);
    let to = net.open(0, 1);
    let source = net[0].links().pd().shared(pattern(0, 50_000), Access::REMOTE_READ).unwrap();
    std::mem::forget(net[0].send_owned(to, 0, source));
    net.until(|net| net[1].probe(Pattern::any()));
    std::mem::forget(net.0.remove(0));
    let sink = net[0].links().pd().shared(vec![0; 50_000], Access::empty()).unwrap();
    let receive = net[0].recv(Pattern::any(), sink);
    assert!(net.wait(0, receive).into_vec().unwrap() == pattern(0, 50_000));
}
