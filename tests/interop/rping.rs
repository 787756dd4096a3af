//! Connecting by IP address, against upstream `rping` in both roles.
//!
//! In a ping the client sends the address and rkey of its text, which the server reads, and then
//! those of a buffer that the server writes the text to. The server answers each with a message.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use mlx5_direct::rdmacm::{Connector, Listener};
use mlx5_direct::{ErrorKind, Rc, RemoteRegion};
use mlx5_emulator::Emulator;
use mlx5_testkit::driver::*;
use mlx5_testkit::softroce::IN_GUEST;

cases!([direct, softroce]: rping_is_the_client on guest(), rping_is_the_server on guest());

const PINGS: usize = 3;
/// Above the MTU.
const SIZE: usize = 6000;

/// librdmacm keeps a device open from its first use on, which must not count as a case's leak.
fn guest() -> Emulator {
    if env::var_os(IN_GUEST).is_some() || mlx5_emulator::is_emulated() {
        let _ = Listener::bind(GUEST);
    }
    Emulator::new()
}

fn rping(role: &str, address: SocketAddr) -> Child {
    let (ip, port) = (address.ip(), address.port());
    let arguments = format!("60 rping {role} -a {ip} -p {port} -C {PINGS} -S {SIZE} -v -V");
    let mut command = Command::new("timeout");
    command.args(arguments.split(' ')).stdout(Stdio::piped()).spawn().unwrap()
}

fn printed(rping: Child) -> String {
    let output = rping.wait_with_output().unwrap();
    assert!(output.status.success(), "rping, from rdmacm-utils, ended with {}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

/// Sends 16 bytes, with a receive ready for the answer.
fn send(rig: &Rig, end: &mut End<Rc>, message: &[u8]) {
    end.receive(0, rig.buffer(16)).unwrap();
    end.send().inline(message).unwrap();
    end.ring();
}

fn next_region(end: &mut End<Rc>) -> RemoteRegion {
    let message = contents(&end.one());
    let (addr, rest) = message.split_first_chunk().unwrap();
    let (&[rkey, len], []) = rest.as_chunks::<4>() else { panic!("{message:?}") };
    RemoteRegion::new(
        u64::from_be_bytes(*addr),
        u32::from_be_bytes(len).into(),
        u32::from_be_bytes(rkey),
    )
}

fn message(region: RemoteRegion) -> Vec<u8> {
    let len = region.len() as u32;
    [&region.addr().to_be_bytes()[..], &region.rkey().to_be_bytes(), &len.to_be_bytes()].concat()
}

fn rping_is_the_client(rig: &Rig) {
    let (mut listener, mut end) = (Listener::bind(GUEST).unwrap(), rig.end(|qp| qp));
    let client = rping("-c", listener.local_addr());
    end.receive(0, rig.buffer(16)).unwrap();
    let request = listener.next_request(PATIENCE).unwrap().expect("a request");
    let mut connection = request.accept(&mut end, b"", PATIENCE).unwrap();
    for ping in 0..PINGS {
        let source = next_region(&mut end);
        end.read(source).signaled(1).into_buffer(rig.buffer(SIZE), SIZE).unwrap();
        end.ring();
        let text = contents(&end.one());
        assert!(text.starts_with(format!("rdma-ping-{ping}: ").as_bytes()));
        send(rig, &mut end, &[0; 16]);

        let sink = next_region(&mut end);
        end.write(sink).signaled(2).buffer(rig.filled(&text)).unwrap();
        end.ring();
        end.one().result().unwrap();
        send(rig, &mut end, &[0; 16]);
    }
    assert!(connection.wait_closed(PATIENCE).unwrap());
    // It prints a ping only after it has compared the echo with the text.
    assert_eq!(printed(client).matches("ping data: rdma-ping-").count(), PINGS);
}

fn rping_is_the_server(rig: &Rig) {
    let (address, mut end) = (SocketAddr::new(GUEST.ip(), 7174), rig.end(|qp| qp));
    let server = rping("-s", address);
    let connection = eventually(|| {
        match Connector::resolve(address, PATIENCE).unwrap().connect(&mut end, b"", PATIENCE) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                thread::sleep(MOMENT);
                None
            }
            result => Some(result.unwrap()),
        }
    });
    let text = |ping| format!("{ping:~>width$}", width = SIZE - 1);
    for ping in 0..PINGS {
        let (source, sink) = (rig.frozen((text(ping) + "\0").as_bytes()), rig.target(SIZE));
        for region in [source.remote(), sink.remote()] {
            send(rig, &mut end, &message(region));
            assert_eq!(end.one().result(), Ok(16));
        }
        assert_eq!(bytes_at(&sink, 0, SIZE), *source);
    }
    connection.disconnect(&mut end, PATIENCE).unwrap();
    let lines: String =
        (0..PINGS).map(|ping| format!("server ping data: {}\n", text(ping))).collect();
    assert!(printed(server).starts_with(&lines));
}
