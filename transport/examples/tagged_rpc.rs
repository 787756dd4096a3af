//! A small RPC server, which keeps strings by key, and its client.
//!
//! `tagged_rpc serve` prints an address, and `tagged_rpc call ADDRESS` calls the server that has
//! it. With no arguments, both run here. Without a card:
//! `mlx5-direct emulate -- cargo run -p mlx5-transport --example tagged_rpc`.

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use mlx5_direct::Device;
use mlx5_transport::links::{Endpoint, Worker, WorkerAddress};
use mlx5_transport::messages::{Data, MessageError, Messenger, Pattern, Request, Sent};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

// A call's tag holds its method in the low byte, and its number above that. The reply has the same
// tag with `REPLY` set, and `FAILED` too if its bytes are an error message.
const REPLY: u64 = 1 << 63;
const FAILED: u64 = 1 << 62;
const PUT: u8 = 1;
const GET: u8 = 2;
const STOP: u8 = 3;

const MAX_LEN: usize = 1 << 20;
/// A client that leaves more replies than this untaken is dropped.
const MAX_UNTAKEN: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(60);

fn messenger() -> Result<Messenger> {
    let pd = Device::open_default()?.protection_domain()?;
    Ok(Messenger::new(Worker::builder().build(&pd)?))
}

type Store = HashMap<String, String>;

fn handle(store: &mut Store, method: u8, argument: &[u8]) -> Result<Vec<u8>> {
    let argument = str::from_utf8(argument)?;
    match method {
        PUT => {
            let (key, value) = argument.split_once('=').ok_or("put takes KEY=VALUE")?;
            store.insert(key.into(), value.into());
            Ok(Vec::new())
        }
        GET => Ok(store.get(argument).ok_or("no such key")?.as_bytes().to_vec()),
        STOP => Ok(Vec::new()),
        _ => Err("no such method".into()),
    }
}

/// Serves any number of clients, until one says stop. It never connects: they do.
fn serve(mut messenger: Messenger) -> Result<()> {
    let calls = Pattern::masked(0, REPLY);
    // Several receives, so that a long call on its way holds up no other.
    for _ in 0..8 {
        _ = messenger.recv(calls, vec![0; MAX_LEN]);
    }
    let (mut store, mut replies) = (Store::new(), HashMap::<Request, Endpoint>::new());
    loop {
        let done = messenger.wait_any(Duration::MAX)?;
        if done.request().is_some_and(|request| replies.remove(&request).is_some()) {
            continue;
        }
        let (result, room) = (done.result(), done.into_data());
        let answer = match (result, &room) {
            (Ok(call), Data::Bytes(bytes)) => {
                Some((call, handle(&mut store, call.tag() as u8, &bytes[..call.len()])))
            }
            (Err(MessageError::Truncated { envelope, .. }), _) => {
                Some((envelope, Err("the call is too long".into())))
            }
            _ => None, // The client died in the middle of its call.
        };
        _ = messenger.recv(calls, room);

        let Some((call, answer)) = answer else { continue };
        let (client, tag) = (call.peer(), call.tag() | REPLY);
        let sent = match answer {
            Ok(bytes) => messenger.send_owned(client, tag, bytes),
            Err(error) => {
                messenger.send_owned(client, tag | FAILED, error.to_string().into_bytes())
            }
        };
        if let Sent::Pending(request) = sent {
            replies.insert(request, client);
            if replies.values().filter(|&&other| other == client).count() > MAX_UNTAKEN {
                messenger.links_mut().abort(client);
            }
        }
        if call.tag() as u8 == STOP {
            return match messenger.flush(TIMEOUT) {
                // A client that left without its reply is no failure of ours.
                Ok(()) | Err(MessageError::Link(_)) => Ok(()),
                Err(error) => Err(error.into()),
            };
        }
    }
}

struct Client {
    messenger: Messenger,
    server: Endpoint,
    calls: u64,
}

impl Client {
    fn connect(address: &WorkerAddress) -> Result<Self> {
        let mut messenger = messenger()?;
        Ok(Self { server: messenger.connect(address)?, messenger, calls: 0 })
    }

    /// Starts a call. Any number can be open, and they can be finished in any order.
    fn start(&mut self, method: u8, argument: &str) -> Result<Request> {
        self.calls += 1;
        let tag = self.calls << 8 | u64::from(method);
        // If the server dies, the receive says so, since it names its source.
        if let Some(send) = self.messenger.send(self.server, tag, argument.as_bytes())? {
            self.messenger.detach(send);
        }
        let reply = Pattern::masked(tag | REPLY, !FAILED).source(self.server);
        Ok(self.messenger.recv(reply, vec![0; MAX_LEN]))
    }

    fn finish(&mut self, call: Request) -> Result<String> {
        let reply = self.messenger.wait(call, TIMEOUT)?;
        let failed = reply.result()?.tag() & FAILED != 0;
        let text = String::from_utf8(reply.into_vec()?)?;
        if failed { Err(text.into()) } else { Ok(text) }
    }

    fn call(&mut self, method: u8, argument: &str) -> Result<String> {
        let call = self.start(method, argument)?;
        self.finish(call)
    }
}

fn exercise(address: &WorkerAddress) -> Result<()> {
    let mut client = Client::connect(address)?;
    let novel = "all work and no play ".repeat(20_000);
    client.call(PUT, "greeting=hello")?;
    client.call(PUT, &format!("novel={novel}"))?;

    let (long, short) = (client.start(GET, "novel")?, client.start(GET, "greeting")?);
    assert_eq!(client.finish(short)?, "hello");
    assert!(client.finish(long)? == novel);
    for (argument, error) in
        [("x".into(), "no such key"), (novel.repeat(3), "the call is too long")]
    {
        assert_eq!(client.call(GET, &argument).unwrap_err().to_string(), error);
    }
    println!("6 calls over {}", client.messenger.links().link(client.server).ok_or("it has gone")?);
    client.call(STOP, "")?;

    // The server waits to hear that its last reply has arrived, and then leaves.
    let gone = client.messenger.recv(Pattern::any().source(client.server), vec![0; 0]);
    client.messenger.wait(gone, TIMEOUT)?;
    Ok(())
}

fn run(arguments: &[&str]) -> Result<()> {
    match arguments {
        ["serve"] => {
            let messenger = messenger()?;
            println!("{}", messenger.address());
            serve(messenger)
        }
        ["call", address] => exercise(&address.parse()?),
        [] => {
            let messenger = messenger()?;
            let address = messenger.address();
            let server = thread::spawn(|| serve(messenger));
            exercise(&address)?;
            server.join().expect("the server panicked")
        }
        _ => Err("usage: tagged_rpc [serve | call ADDRESS]".into()),
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    run(&arguments.iter().map(String::as_str).collect::<Vec<_>>())
}

#[test]
fn it_runs() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|_| run(&[]).unwrap());
}
