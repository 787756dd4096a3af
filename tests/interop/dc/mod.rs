//! DC between this driver and upstream libmlx5, each on a device of its own.

mod peer;

use mlx5_direct::{Dc, Mtu, Route};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;

use self::peer::{DcPeer, Opcode};

cases!([direct]:
    our_initiator_uses_a_libmlx5_target on Emulator::new().devices(2),
    our_initiator_uses_a_libmlx5_target_on_roce = our_initiator_uses_a_libmlx5_target on ethernet(),
    a_libmlx5_initiator_uses_our_target on Emulator::new().devices(2),
    a_libmlx5_initiator_uses_our_target_on_roce = a_libmlx5_initiator_uses_our_target on ethernet(),
);

/// Its halves differ, and so do its two byte orders.
const KEY: u64 = 0x0102_0304_0506_0708;

fn route() -> Route {
    Route::new().mtu(Mtu::B1024)
}

fn our_initiator_uses_a_libmlx5_target(rig: &Rig) {
    let (mut peer, mut a) =
        (DcPeer::open(rig, KEY), rig.end::<Dc>(|qp| qp.route(route()).ack_timeout(8)));
    let (to, remote, bytes) =
        (a.destination(&peer.address()).unwrap(), peer.remote(), pattern(1, 3000));
    peer.receive();
    a.to(&to).send().immediate(7).buffer(rig.filled(&bytes)).unwrap();
    a.finish();
    let got = peer.outcome();
    assert_eq!((got.status, got.len, got.immediate), (0, 3000, 7));
    assert_eq!(peer.memory()[..3000], bytes);

    a.to(&to).write(remote).inline(&40u64.to_ne_bytes()).unwrap();
    a.to(&to).fetch_add(remote, 2).into_buffer(rig.buffer(8)).unwrap();
    a.to(&to).compare_swap(remote, 42, 5).into_buffer(rig.buffer(8)).unwrap();
    a.to(&to).read(remote.at(8)).into_buffer(rig.buffer(2992), 2992).unwrap();
    let done = a.finish();
    assert_eq!((done[0].fetched(), done[1].fetched()), (Some(40), Some(42)));
    assert_eq!(
        (&contents(&done[2])[..], &peer.memory()[..8]),
        (&bytes[8..], &5u64.to_ne_bytes()[..])
    );

    let wrong = a.destination(&peer.address().with_dc_key(KEY.swap_bytes())).unwrap();
    a.to(&wrong).write(remote).inline(&[9]).unwrap();
    a.ring();
    assert!(a.one().result().is_err());
    assert_eq!(peer.memory()[..8], 5u64.to_ne_bytes());
    peer.close();
}

fn a_libmlx5_initiator_uses_our_target(rig: &Rig) {
    let (mut peer, mut server, memory) =
        (DcPeer::open(rig, 0), DcServer::new(rig), rig.target(3000));
    server.target = rig.pd.dc_target(&server.srq).key(KEY).route(route()).build().unwrap();
    let (to, remote, bytes) = (server.target.address(), memory.remote(), pattern(2, 3000));
    peer.memory()[..3000].copy_from_slice(&bytes);
    server.srq.receive(1, rig.buffer(4096)).unwrap();
    assert_eq!(peer.run(&to, Opcode::SendWithImmediate, remote, [7, 0]).status, 0);
    let got = one(&mut server.cq);
    assert_eq!((got.id(), got.immediate(), &contents(&got)), (1, Some(7), &bytes));

    assert_eq!(peer.run(&to, Opcode::Write, remote, [0; 2]).status, 0);
    assert_eq!(bytes_at(&memory, 0, 3000), bytes);
    let first = memory.load_acquire(0).unwrap();
    for (opcode, operands, fetched) in [
        (Opcode::CompareSwap, [first, 40], first),
        (Opcode::FetchAdd, [2, 0], 40),
        (Opcode::Read, [0; 2], 42),
    ] {
        assert_eq!(peer.run(&to, opcode, remote.take(8), operands).status, 0);
        assert_eq!(peer.memory()[..8], fetched.to_ne_bytes());
    }

    peer.memory().fill(9);
    assert_ne!(
        peer.run(&to.with_dc_key(KEY.swap_bytes()), Opcode::Write, remote, [0; 2]).status,
        0
    );
    assert_eq!(memory.load_acquire(0), Ok(42));
    peer.close();
}
