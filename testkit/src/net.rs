//! TCP ports on loopback.

use std::fs;
use std::net::TcpListener;

/// `MASTER_PORT` and the ports after it that a job may try.
const BLOCK: u16 = 16;

pub fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// A port that was free a moment ago.
pub fn free_port() -> u16 {
    listener().1
}

/// An upstream server accepts only one connection, so it cannot be probed by connecting.
pub fn is_listening(port: u16) -> bool {
    const TCP_LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    let listens = |socket: &str| {
        let fields: Vec<_> = socket.split_whitespace().collect();
        fields[1].ends_with(&suffix) && fields[3] == TCP_LISTEN
    };
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).any(listens)
}

/// A `MASTER_PORT` that is taken, as torchrun's is, with free ports after it.
///
/// It starts a block below the ephemeral range, so holding it keeps other tests out of the block.
pub fn taken_master_port() -> (TcpListener, u16) {
    let bind = |port: u16| TcpListener::bind(("127.0.0.1", port)).ok();
    let mut blocks =
        (0..256).map(|block| 22000 + BLOCK * ((std::process::id() + block) % 256) as u16);
    let claim = |port| {
        let listener = bind(port)?;
        (port + 1..port + BLOCK).all(|next| bind(next).is_some()).then_some((listener, port))
    };
    blocks.find_map(claim).expect("a block of free ports")
}
