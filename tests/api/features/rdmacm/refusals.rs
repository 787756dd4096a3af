//! Every way that a connection is not made, and waits that run out.

use mlx5_direct::{ErrorKind, Result};

use super::*;

cases!([direct, softroce]:
    a_rejection_carries_private_data_and_leaves_the_qp_usable on guest(),
    a_silent_peer_is_a_time_out_at_each_step on guest(),
    a_port_is_taken_or_has_no_listener on guest(),
    misuse_is_refused_before_the_qp_changes on guest(),
);
cases!([softroce]: an_address_needs_an_rdma_device on guest());

#[test]
fn a_host_without_a_manager_is_told_what_it_lacks() {
    Setup::from(Emulator::new()).emulate(|nic| {
        nic.unplug(0);
        let error = Listener::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap_err();
        assert_mentions(error, &["connection manager", "rdma_ucm"]);
    });
}

#[test]
fn a_host_without_the_library_is_told_its_package() {
    Setup::lacking("librdmacm.so.1").emulate(|_| {
        let listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into());
        assert_error(listener, ErrorKind::MissingLibrary, &["librdmacm1"]);
    });
}

/// Has `answer` meet a request of `a`, which must come back rejected. Returns the private data.
fn rejected(listener: &mut Listener, a: &mut End<Rc>, answer: impl FnOnce(Incoming)) -> Vec<u8> {
    let connector = resolve(listener);
    let (result, ()) = both(|| connector.connect(a, b"", PATIENCE), || answer(request(listener)));
    let error = result.unwrap_err();
    assert_eq!((error.kind(), a.state()), (ErrorKind::Rejected, QpState::Unconnected), "{error}");
    error.private_data().unwrap().to_vec()
}

fn a_rejection_carries_private_data_and_leaves_the_qp_usable(rig: &Rig) {
    let (mut listener, mut a, mut b) = ends(rig);
    let reason = pattern(1, MAX_REJECT_DATA);
    assert_eq!(
        rejected(&mut listener, &mut a, |incoming| incoming.reject(&reason).unwrap()),
        reason
    );
    assert_eq!(rejected(&mut listener, &mut a, drop), [0; MAX_REJECT_DATA]);
    let _connections = join(&mut listener, &mut a, &mut b);
    a.assert_reaches(&mut b);
}

fn a_silent_peer_is_a_time_out_at_each_step(rig: &Rig) {
    let ((mut listener, mut a, mut b), kind) = (ends(rig), ErrorKind::TimedOut);
    assert!(listener.next_request(MOMENT).unwrap().is_none());

    // A client that is too quick to give up may not even have asked.
    let mut patience = MOMENT;
    let late = eventually(|| {
        patience *= 2;
        assert_error(resolve(&listener).connect(&mut a, b"", patience), kind, &["did not answer"]);
        listener.next_request(patience).unwrap()
    });
    assert_eq!(a.state(), QpState::Unconnected);
    assert_error(late.accept(&mut b, b"", MOMENT), kind, &["accept 192.0.2.1"]);
    b.reset().unwrap();

    let mut listener = Listener::bind(GUEST).unwrap();
    let (client, mut server) = join(&mut listener, &mut a, &mut b);
    assert_error(client.disconnect(&mut a, MOMENT), kind, &["this end is closed"]);
    assert_eq!(a.state(), QpState::Failed);
    assert!(server.wait_closed(PATIENCE).unwrap());
}

fn a_port_is_taken_or_has_no_listener(rig: &Rig) {
    let (listener, mut a, _) = ends(rig);
    assert_error(Listener::bind(listener.local_addr()), ErrorKind::Os, &["another port"]);
    let connector = resolve(&listener);
    drop(listener);
    let result = connector.connect(&mut a, b"", Duration::MAX);
    assert_error(result, ErrorKind::NotFound, &["192.0.2.1", "nothing listens"]);
}

fn an_address_needs_an_rdma_device(_: &Rig) {
    ip("link add plain0 up type dummy");
    ip("address add 198.51.100.1/32 dev plain0");
    let plain = SocketAddr::from(([198, 51, 100, 1], 7471));
    let parts = ["198.51.100.1:7471", "RDMA port"];
    assert_error(Listener::bind(plain), ErrorKind::Os, &parts);
    assert_error(Connector::resolve(plain, PATIENCE), ErrorKind::Os, &parts);
    assert_error(Connector::resolve_from(plain, GUEST, PATIENCE), ErrorKind::Os, &parts);
    ip("link delete plain0");
}

fn misuse_is_refused_before_the_qp_changes(rig: &Rig) {
    #[track_caller]
    fn assert_too_long<T: std::fmt::Debug>(result: Result<T>, max: usize) {
        assert_error(result, ErrorKind::Limit, &["private data", &format!("at most {max}")]);
    }
    let (mut listener, mut a, mut b) = ends(rig);
    let result = resolve(&listener).connect(&mut a, &[0; MAX_CONNECT_DATA + 1], PATIENCE);
    assert_too_long(result, MAX_CONNECT_DATA);
    rejected(&mut listener, &mut a, |incoming| {
        let result = incoming.accept(&mut b, &[0; MAX_ACCEPT_DATA + 1], PATIENCE);
        assert_too_long(result, MAX_ACCEPT_DATA);
    });
    rejected(&mut listener, &mut a, |incoming| {
        assert_too_long(incoming.reject(&[0; MAX_REJECT_DATA + 1]), MAX_REJECT_DATA);
    });

    let (client, _server) = join(&mut listener, &mut a, &mut b);
    let again = resolve(&listener).connect(&mut a, b"", PATIENCE);
    assert_error(again, ErrorKind::WrongState, &["connected already"]);
    assert_error(client.disconnect(&mut b, PATIENCE), ErrorKind::InvalidInput, &["left running"]);
    a.assert_reaches(&mut b);
}
