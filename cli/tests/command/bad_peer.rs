//! `pingpong` against peers that are silent, foreign, mismatched, dying or wrong.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use mlx5_direct::{Address, Buffer, Device, Mtu};
use mlx5_emulator::Emulator;
use mlx5_testkit::net::listener;
use mlx5_testkit::process::{Outcome, Process, run, wait_for};

const OURS: &str = "mlx5-direct pingpong";
const RECORD: &str = "0001:000abc:000001:00000000000000000000000000000000\0";

/// Starts our client, and returns the server's end of its connection.
fn client(flags: &str) -> (Process, TcpStream) {
    let (listener, port) = listener();
    let client = Process::start(&format!("{OURS} {flags} -p {port} 127.0.0.1"));
    (client, listener.accept().unwrap().0)
}

fn server(flags: &str) -> (Process, TcpStream) {
    let (server, port) = Process::serve(&format!("{OURS} {flags}"));
    (server, TcpStream::connect(("127.0.0.1", port)).unwrap())
}

#[test]
fn a_silent_peer() {
    Emulator::new().pedantic(true).test(|_| {
        run(&format!("{OURS} --bind 127.0.0.1 -p 0 --timeout 0.2")).refuses(1, "no client called");
        for (ours, mut peer) in [server("--timeout 3"), client("--timeout 3")] {
            peer.write_all(b"0001:").unwrap();
            ours.finish().refuses(1, "did not finish the handshake within 3s");
        }
    });
}

#[test]
fn a_foreign_peer() {
    Emulator::new().pedantic(true).test(|_| {
        for start in [server, client] {
            for (bytes, phrase) in [
                (&b"GET / HTTP/1.1\r\n\r\n"[..], "is not a pingpong program: it sent \"GET /"),
                (&[0xff; 52], "is not a pingpong program"),
                (RECORD.replace("abc", "+bc").as_bytes(), "is not a pingpong program"),
                (&RECORD.as_bytes()[..20], "hung up"),
                (RECORD.replace("0001:000", "0000:000").as_bytes(), "needs the peer's LID"),
            ] {
                let (ours, mut peer) = start("");
                peer.write_all(bytes).unwrap();
                // This fails only if ours has closed its end already.
                let _ = peer.shutdown(Shutdown::Write);
                ours.finish().refuses(1, phrase);
            }
        }
    });
}

/// These wait out their time-outs side by side.
#[test]
fn a_peer_whose_qp_is_not_there() {
    Emulator::new().pedantic(true).test(|_| {
        let cases = [
            ("", "round 1 of 1000: send 0 on QP"),
            ("--transport uc --timeout 2", "nothing came from the peer"),
            ("--transport ud --timeout 2 -e", "nothing came from the peer"),
        ];
        let started = cases.map(|(flags, phrase)| {
            let (ours, mut peer) = client(flags);
            peer.write_all(RECORD.as_bytes()).unwrap();
            (ours, peer, phrase)
        });
        for (ours, _peer, phrase) in started {
            ours.finish().refuses(1, phrase);
        }
    });
}

#[test]
fn a_peer_that_dies() {
    Emulator::new().pedantic(true).test(|nic| {
        let survivors = [("-e --backend verbs", false), ("", true)].map(|(flags, server_dies)| {
            let line = format!("{OURS} -n 4000000000 --timeout 3 {flags}");
            let (server, port) = Process::serve(&line);
            let before = nic.stats().wqes;
            let client = Process::start(&format!("{line} -p {port} 127.0.0.1"));
            wait_for("traffic", || (nic.stats().wqes > before + 10).then_some(()));
            // The other process is killed as it is dropped.
            if server_dies { client } else { server }
        });
        for survivor in survivors {
            survivor.finish().refuses(1, " of 4000000000: ");
        }
    });
}

#[test]
fn a_peer_with_another_size() {
    Emulator::new().pedantic(true).test(|_| {
        for (size, phrase) in
            [(99, "sent 99 bytes, not 100: give both the same -s"), (200, "length")]
        {
            let (server, port) = Process::serve(&format!("{OURS} -s 100"));
            let _client = Process::start(&format!("{OURS} -s {size} -p {port} 127.0.0.1"));
            server.finish().refuses(1, phrase);
        }
    });
}

/// Serves our client with what `answer` makes of each round's message.
fn serve_with(rounds: u64, mut answer: impl FnMut(u64, &mut Buffer)) -> Outcome {
    let device = Device::open_default().unwrap();
    let pd = device.protection_domain().unwrap();
    let mut cq = device.completion_queue(256).unwrap();
    let mut qp = pd.rc(&cq).build().unwrap();
    qp.refill((0..).zip(pd.buffers(rounds as usize, 4096).unwrap())).unwrap();

    let (ours, mut socket) = client("-n 5");
    let mut record = [0; RECORD.len()];
    socket.read_exact(&mut record).unwrap();
    let record = str::from_utf8(&record).unwrap();
    let field = |index| u32::from_str_radix(record.split(':').nth(index).unwrap(), 16).unwrap();
    qp.connect(&Address::new(field(1), field(2)).with_lid(1).with_mtu(Mtu::B1024)).unwrap();
    let reply = format!("0001:{:06x}:{:06x}:{:032}\0", qp.qpn(), qp.address().psn(), 0);
    socket.write_all(reply.as_bytes()).unwrap();

    for round in 0..rounds {
        let mut message = wait_for("a message", || {
            let mut message = None;
            cq.poll_at_most(1, |done| {
                message = Some(done).filter(|done| done.operation().is_receive())
            });
            message?.into_buffer()
        });
        answer(round, &mut message);
        qp.send().buffer(message).unwrap();
        qp.ring();
    }
    ours.finish()
}

#[test]
fn a_server_that_does_not_echo() {
    Emulator::new().pedantic(true).test(|_| {
        serve_with(5, |_, _| {}).says(&["5 messages checked"]);
        serve_with(3, |round, message| message[4095] ^= u8::from(round == 2))
            .refuses(1, "round 3 of 5: the echo is not what was sent: byte 4095 of 4096");
        let mut first = None;
        serve_with(2, |_, message| {
            let first = first.get_or_insert_with(|| message.to_vec());
            message.copy_from_slice(first);
        })
        .refuses(1, "round 2 of 5: the echo is not what was sent");
    });
}
