//! Connecting by IP address.

mod refusals;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::process::Command;
use std::thread;
use std::time::Duration;

use mlx5_direct::rdmacm::*;
use mlx5_direct::{Device, QpState, Rc, Route, Status};
use mlx5_emulator::{Emulator, Gid, LinkLayer, is_emulated};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    a_connection_carries_private_data_and_every_operation on guest(),
    one_listener_serves_many_and_they_outlive_it on guest(),
    either_end_disconnects_and_gets_its_buffers_back on guest(),
    a_dropped_connection_tells_its_peer on guest(),
);
cases!([direct]:
    roce_carries_every_operation = a_connection_carries_private_data_and_every_operation on roce(),
);
cases!([direct, softroce]: the_address_decides_the_gid on roce());

/// librdmacm keeps a device open from its first use on, which must not count as a case's leak.
fn guest() -> Emulator {
    if std::env::var_os(mlx5_testkit::softroce::IN_GUEST).is_some() || is_emulated() {
        let _ = Listener::bind(GUEST);
    }
    Emulator::new()
}

fn roce() -> Emulator {
    guest().link_layer(LinkLayer::Roce)
}

/// Changes the guest's network.
fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
}

fn resolve(listener: &Listener) -> Connector {
    Connector::resolve(listener.local_addr(), PATIENCE).unwrap()
}

fn request(listener: &mut Listener) -> Incoming {
    listener.next_request(PATIENCE).unwrap().expect("a request")
}

/// Runs the two sides at once.
fn both<C: Send, S>(client: impl FnOnce() -> C + Send, server: impl FnOnce() -> S) -> (C, S) {
    thread::scope(|scope| {
        let client = scope.spawn(client);
        let server = server();
        (client.join().unwrap(), server)
    })
}

/// Connects `a` to `b`, which `listener` takes.
fn join(listener: &mut Listener, a: &mut End<Rc>, b: &mut End<Rc>) -> (Connection, Connection) {
    let connector = resolve(listener);
    both(
        || connector.connect(a, b"", PATIENCE).unwrap(),
        || request(listener).accept(b, b"", PATIENCE).unwrap(),
    )
}

fn ends(rig: &Rig) -> (Listener, End<Rc>, End<Rc>) {
    (Listener::bind(GUEST).unwrap(), rig.end(|qp| qp), rig.end(|qp| qp))
}

fn a_connection_carries_private_data_and_every_operation(rig: &Rig) {
    let (mut listener, device) = (Listener::bind(GUEST).unwrap(), &*rig.device.info().name);
    let connector = Connector::resolve_from(GUEST, listener.local_addr(), PATIENCE).unwrap();
    assert_eq!((connector.device(), connector.route()), (device, Route::new().port(1)));
    let mut a = rig.end(|qp| qp.route(connector.route().traffic_class(104)));
    let mut b = rig.end(|qp| qp.read_depth(1));
    let (asked, answered) = (pattern(1, MAX_CONNECT_DATA), pattern(2, MAX_ACCEPT_DATA));

    let (client, server) = both(
        || connector.connect(&mut a, &asked, PATIENCE).unwrap(),
        || {
            assert!(is_readable(listener.as_fd(), PATIENCE));
            let incoming = request(&mut listener);
            assert_eq!((incoming.device(), incoming.route()), (device, Route::new().port(1)));
            assert_eq!((incoming.private_data(), incoming.peer_addr().ip()), (&*asked, GUEST.ip()));
            incoming.accept(&mut b, &answered, PATIENCE).unwrap()
        },
    );
    assert_eq!((client.private_data(), server.private_data()), (&*answered, &*asked));
    assert_eq!((client.peer_addr(), server.local_addr()), [listener.local_addr(); 2].into());
    assert_eq!(client.local_addr(), server.peer_addr());
    a.assert_reaches(&mut b);
    b.assert_reaches(&mut a);

    // Several packets each, so that both ends must agree on the MTU.
    let (target, data) = (rig.target(20_008), pattern(3, 20_000));
    for (round, end) in [&mut a, &mut b].into_iter().enumerate() {
        end.write(target.remote().at(8)).buffer(rig.filled(&data)).unwrap();
        end.read(target.remote().at(8)).into_buffer(rig.buffer(data.len()), data.len()).unwrap();
        end.fetch_add(target.remote(), 1).into_buffer(rig.buffer(8)).unwrap();
        let done = end.finish();
        assert_eq!((contents(&done[1]), done[2].fetched()), (data.clone(), Some(round as u64)));
    }
}

fn the_address_decides_the_gid(rig: &Rig) {
    let set = |is_there: bool| match rig.variant {
        Variant::SoftRoce if is_there => ip("address add 2001:db8::1/64 dev roce0 nodad"),
        Variant::SoftRoce => ip("address del 2001:db8::1/64 dev roce0"),
        _ => rig.nic().set_gid(0, 1, 4, is_there.then_some(Gid::Ipv6V2)),
    };
    set(true);
    let gid = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
    let has_gid = || rig.device.port(1).unwrap().gids.iter().any(|entry| entry.gid == gid);
    eventually(|| has_gid().then_some(()));

    let (_, mut a, mut b) = ends(rig);
    assert_ne!(a.address().gid(), Some(gid));
    let _connections = join(&mut Listener::bind((gid, 0).into()).unwrap(), &mut a, &mut b);
    assert_eq!([a.address().gid(), b.address().gid()], [Some(gid); 2]);
    a.assert_reaches(&mut b);
    b.assert_reaches(&mut a);

    set(false);
    eventually(|| (!has_gid()).then_some(()));
}

fn one_listener_serves_many_and_they_outlive_it(rig: &Rig) {
    let mut listener = Listener::bind((Ipv4Addr::UNSPECIFIED, 0).into()).unwrap();
    let address = SocketAddr::new(GUEST.ip(), listener.local_addr().port());
    let mut pairs: Vec<_> = (0..4).map(|_| (rig.end(|qp| qp), rig.end(|qp| qp))).collect();
    let (clients, mut servers): (Vec<_>, Vec<_>) = pairs.iter_mut().map(|(a, b)| (a, b)).unzip();
    let _connections = thread::scope(|scope| {
        let connect = |(index, end): (u8, &mut End<Rc>)| {
            Connector::resolve(address, PATIENCE).unwrap().connect(end, &[index], PATIENCE).unwrap()
        };
        let clients: Vec<_> = (0..).zip(clients).map(|c| scope.spawn(move || connect(c))).collect();
        let requests: Vec<_> = (0..4).map(|_| request(&mut listener)).collect();
        drop(listener);
        let accept = |incoming: Incoming| {
            let index = usize::from(incoming.private_data()[0]);
            incoming.accept(servers[index], b"", PATIENCE).unwrap()
        };
        let mut connections: Vec<_> = requests.into_iter().rev().map(accept).collect();
        connections.extend(clients.into_iter().map(|client| client.join().unwrap()));
        connections
    });
    pairs.iter_mut().for_each(|(a, b)| a.assert_reaches(b));
}

fn either_end_disconnects_and_gets_its_buffers_back(rig: &Rig) {
    let (mut listener, mut a, mut b) = ends(rig);
    for client_leaves in [true, false] {
        let (client, server) = join(&mut listener, &mut a, &mut b);
        a.assert_reaches(&mut b);
        a.receive(1, rig.buffer(8)).unwrap();
        b.receive(2, rig.buffer(8)).unwrap();
        let mut sides = [(client, &mut a), (server, &mut b)];
        sides.rotate_left(client_leaves.into());
        let [(mut stays, staying), (leaves, leaving)] = sides;
        assert!(!stays.wait_closed(MOMENT).unwrap());
        let (left, ()) = both(
            || leaves.disconnect(leaving, PATIENCE),
            || {
                assert!(
                    is_readable(stays.as_fd(), PATIENCE) && stays.wait_closed(PATIENCE).unwrap()
                )
            },
        );
        left.unwrap();
        stays.disconnect(staying, Duration::ZERO).unwrap();
        for end in [&mut a, &mut b] {
            let flushed = end.one();
            assert!(status(&flushed) == Some(Status::Flushed) && flushed.buffer().is_some());
            end.reset().unwrap();
        }
    }
}

fn a_dropped_connection_tells_its_peer(rig: &Rig) {
    let (mut listener, mut a, mut b) = ends(rig);
    let (client, mut server) = join(&mut listener, &mut a, &mut b);
    drop(client);
    assert!(server.wait_closed(PATIENCE).unwrap() && server.wait_closed(Duration::ZERO).unwrap());
    assert_eq!([a.state(), b.state()], [QpState::Ready; 2]);
}

#[test]
fn an_unplug_ends_connections_and_listeners() {
    Setup::from(Emulator::new()).emulate(|nic| {
        let device = Device::open("mlx5_0").unwrap();
        let (pd, cq) =
            (device.protection_domain().unwrap(), device.completion_queue(1024).unwrap());
        let [mut a, mut b] = [(); 2].map(|()| pd.rc(&cq).build().unwrap());
        let mut listener = Listener::bind(GUEST).unwrap();
        let connector = resolve(&listener);
        let (mut client, mut server) = both(
            || connector.connect(&mut a, b"", PATIENCE).unwrap(),
            || request(&mut listener).accept(&mut b, b"", PATIENCE).unwrap(),
        );
        nic.unplug(0);
        assert!(client.wait_closed(PATIENCE).unwrap() && server.wait_closed(PATIENCE).unwrap());
        assert_mentions(listener.next_request(PATIENCE).unwrap_err(), &["the device was removed"]);
    });
}
