//! A key-value store in two processes: a PUT is a SEND, and a GET is an RDMA READ that the server
//! never sees. Addresses go over TCP, a line each.
//!
//! `kv server ADDRESS:PORT` serves one client, and `kv client ADDRESS:PORT` is that client. With no
//! arguments it runs both, as threads.
//! Without a card: `mlx5-direct emulate -- cargo run --example kv`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::str::FromStr;
use std::time::{Duration, Instant};

use mlx5_direct::{
    Access, Buffer, Completion, CompletionChannel, CompletionQueue, Device, Memory,
    ProtectionDomain, QueuePair, Rc, RemoteRegion, Wait,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PATIENCE: Duration = Duration::from_secs(60);
/// A key is one byte, and names a slot. That holds the value's length in one byte, then the value.
const SLOT: usize = 64;

/// What both ends have.
struct End {
    pd: ProtectionDomain,
    channel: CompletionChannel,
    cq: CompletionQueue,
    qp: QueuePair<Rc>,
    tcp: BufReader<TcpStream>,
}

impl End {
    fn connect(tcp: TcpStream) -> Result<Self> {
        let device = Device::open_default()?;
        let pd = device.protection_domain()?;
        let channel = device.completion_channel()?;
        // The CQ needs an entry for each send and each receive.
        let cq = device.cq_builder().channel(&channel).build(16 + 16)?;
        let qp = pd.rc(&cq).send_depth(16).recv_depth(16).max_inline(1 + SLOT).build()?;
        tcp.set_read_timeout(Some(PATIENCE))?;
        let mut end = Self { pd, channel, cq, qp, tcp: BufReader::new(tcp) };
        writeln!(end.tcp.get_ref(), "{}", end.qp.address())?;
        let peer = end.read_line()?;
        end.qp.connect(&peer)?;
        Ok(end)
    }

    fn read_line<T: FromStr<Err = mlx5_direct::Error>>(&mut self) -> Result<T> {
        let mut line = String::new();
        self.tcp.by_ref().take(1024).read_line(&mut line)?;
        Ok(line.parse()?)
    }

    /// Rings, and sleeps until the next completion.
    fn next(&mut self) -> Result<Completion> {
        self.qp.ring();
        let (mut next, start) = (None, Instant::now());
        loop {
            self.cq.poll_at_most(1, |completion| next = Some(completion));
            if let Some(completion) = next {
                completion.result()?;
                return Ok(completion);
            }
            let wait = Wait::up_to(PATIENCE.saturating_sub(start.elapsed()));
            if !self.channel.wait(&mut [&mut self.cq], wait)? {
                return Err("the peer is silent".into());
            }
        }
    }

    fn next_buffer(&mut self) -> Result<Buffer> {
        Ok(self.next()?.into_buffer().ok_or("a completion had no buffer")?)
    }
}

fn server(listener: &TcpListener) -> Result {
    let mut end = End::connect(listener.accept()?.0)?;
    let mut table = end.pd.shared(Memory::zeroed(256 * SLOT)?, Access::REMOTE_READ)?;
    end.qp.receive(0, end.pd.buffer(1 + SLOT)?)?;
    // This also tells the client that the QP is connected, and has a receive.
    writeln!(end.tcp.get_ref(), "{}", table.remote())?;
    loop {
        let message = end.next_buffer()?;
        // An empty message says goodbye.
        let Some((&key, slot)) = message.split_first() else { break };
        table.write(usize::from(key) * SLOT, slot)?;
        end.qp.receive(0, message)?;
        end.qp.send().empty()?;
    }
    // The QP must live until the client has its last acknowledgement, and so hangs up.
    end.tcp.fill_buf()?;
    Ok(())
}

struct Client {
    end: End,
    table: RemoteRegion,
}

impl Client {
    fn put(&mut self, key: u8, value: &[u8]) -> Result {
        self.end.qp.receive_empty(0)?;
        self.end.qp.send().inline_pieces(&[&[key, value.len().try_into()?], value])?;
        // The server's answer: the value is in the table, so no GET can find half of it.
        self.end.next().map(drop)
    }

    /// Gives `buffer` back, with the value as its contents.
    fn get(&mut self, key: u8, buffer: Buffer) -> Result<Buffer> {
        let slot = self.table.at(u64::from(key) * SLOT as u64);
        self.end.qp.read(slot).signaled(0).into_buffer(buffer, SLOT)?;
        let mut buffer = self.end.next_buffer()?;
        buffer.set_len(1 + usize::from(buffer[0]))?;
        buffer.advance(1);
        Ok(buffer)
    }
}

fn client(server: &str) -> Result {
    let mut end = End::connect(TcpStream::connect(server)?)?;
    let (table, mut buffer) = (end.read_line()?, end.pd.buffer(SLOT)?);
    let mut client = Client { end, table };
    for (key, value) in [(7, "hello"), (8, "world"), (7, "bye")] {
        client.put(key, value.as_bytes())?;
    }
    for (key, expected) in [(7, "bye"), (8, "world"), (9, "")] {
        buffer = client.get(key, buffer)?;
        assert_eq!(&buffer[..], expected.as_bytes());
        println!("GET {key}: {expected:?}");
    }
    let End { qp, cq, .. } = &mut client.end;
    qp.send().empty()?;
    Ok(qp.drain(cq, PATIENCE, drop)?)
}

fn both() -> Result {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    let server = std::thread::spawn(move || server(&listener));
    client(&address)?;
    server.join().map_err(|_| "the server panicked")?
}

fn main() -> Result {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => both(),
        [role, address] if role == "server" => server(&TcpListener::bind(address)?),
        [role, address] if role == "client" => client(address),
        _ => Err("usage: kv [server|client ADDRESS:PORT]".into()),
    }
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| both().unwrap());
}
