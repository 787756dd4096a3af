//! Two builds of the transport talk. `scripts/test-release` builds this program on the last release
//! and on today's crates, so it uses only the API of that release.
//!
//! `talk LINK PROGRAM` starts the other build, which connects to it. Both ends then do the same.

use std::process::Command;
use std::time::{Duration, Instant};

use mlx5_direct::{Access, Device, Memory, RemoteRegion};
use mlx5_transport::links::{Atomic, Endpoint, Event, LinkError, Piece, Span, Worker};
use mlx5_transport::messages::{Data, Messenger, Pattern, Sent};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PATIENCE: Duration = Duration::from_secs(60);
const AM_ID: u8 = 16;
const TOKEN: u64 = 1 << 63;
/// Several windows of messages, and several times a peer's credit.
const MESSAGES: u64 = 400;
/// Short, whole, in fragments, and by rendezvous.
const LENGTHS: [usize; 6] = [0, 16, 1000, 8000, 8193, 70_000];
const EXPOSED: usize = 50_000;

fn contents(seed: u64, len: usize) -> Vec<u8> {
    (0..len as u64).map(|at| ((seed + at) % 251) as u8).collect()
}

struct End {
    messenger: Messenger,
    peer: Option<Endpoint>,
    active_messages: u64,
    done: Option<std::result::Result<u64, LinkError>>,
    closed: Option<LinkError>,
}

impl End {
    fn until<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> Result<T> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if let Some(value) = attempt(self) {
                return Ok(value);
            }
            let work = self.messenger.progress_with(|_, event| match event {
                Event::Connected(endpoint) => self.peer = Some(endpoint),
                Event::Message(it) => {
                    let number = self.active_messages;
                    assert!(
                        it.header() == number && it.payload() == contents(number, number as usize)
                    );
                    self.active_messages += 1;
                }
                Event::Done { result, .. } => self.done = Some(result),
                Event::Closed { cause, .. } => self.closed = Some(cause),
                _ => {}
            });
            if work == 0 {
                self.messenger.links_mut().wait(Duration::from_millis(1))?;
            }
        }
        Err(format!("the peer did not answer within {PATIENCE:?}").into())
    }

    fn request(
        &mut self,
        call: impl FnOnce(&mut Worker) -> std::result::Result<(), LinkError>,
    ) -> Result<u64> {
        call(self.messenger.links_mut())?;
        Ok(self.until(|end| end.done.take())??)
    }

    fn send(&mut self, to: Endpoint, tag: u64, data: impl Into<Data>) -> Result<()> {
        match self.messenger.send_owned(to, tag, data) {
            Sent::Done(sent) => _ = sent.result()?,
            Sent::Pending(request) => self.messenger.detach(request),
        }
        Ok(())
    }

    fn recv(&mut self, tag: u64, room: impl Into<Data>) -> Result<Vec<u8>> {
        let request = self.messenger.recv(Pattern::tag(tag), room);
        Ok(self.until(|end| end.messenger.test(request).transpose())??.into_vec()?)
    }

    fn links(&mut self, peer: Endpoint) -> Result<()> {
        let worker = self.messenger.links_mut();
        for number in 0..MESSAGES {
            worker.send(peer, AM_ID, number, &contents(number, number as usize))?;
        }
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let exposed = worker.pd().shared(Memory::zeroed(8 + EXPOSED)?, access)?;
        let ours = exposed.remote();
        worker.attach(exposed);
        let sink = worker.attach(worker.pd().shared(Memory::zeroed(EXPOSED)?, Access::empty())?);
        self.send(peer, u64::MAX, ours.to_bytes())?;
        let word = RemoteRegion::from_bytes(&self.recv(u64::MAX, vec![0; 100])?)?;

        let (bytes, pieces) =
            (contents(1, EXPOSED), [Piece::new(Span::new(sink, 0, EXPOSED), word.at(8))]);
        self.messenger.links_mut().put_bytes(peer, word.at(8), &bytes)?;
        self.request(|worker| worker.get(peer, &pieces, TOKEN))?;
        let mut found = vec![0; EXPOSED];
        self.messenger.links().shared(sink).ok_or("the memory has gone")?.read(0, &mut found)?;
        assert!(found == bytes, "the get did not find what was put");
        let swap = Atomic::CompareSwap { expected: 5, new: 9 };
        for (atomic, old) in [(Atomic::FetchAdd(5), 0), (swap, 5), (Atomic::FetchAdd(0), 9)] {
            assert_eq!(self.request(|worker| worker.atomic(peer, word, atomic, TOKEN))?, old);
        }
        self.request(|worker| worker.flush(peer, TOKEN))?;
        self.until(|end| (end.active_messages == MESSAGES).then_some(()))
    }

    /// Some are received before older ones that wait for credit, so their senders must offer them.
    fn tagged_messages(&mut self, peer: Endpoint) -> Result<()> {
        let pd = self.messenger.links().pd().clone();
        let len = |tag: u64| LENGTHS[tag as usize % LENGTHS.len()];
        let data = |tag: u64, bytes: Vec<u8>| -> Result<Data> {
            let in_region = tag % 60 == 5;
            Ok(if in_region { pd.shared(bytes, Access::REMOTE_READ)?.into() } else { bytes.into() })
        };
        for tag in 0..MESSAGES {
            self.send(peer, tag, data(tag, contents(tag, len(tag)))?)?;
        }
        for tag in (MESSAGES - 30..MESSAGES).rev().chain(0..MESSAGES - 30) {
            let found = self.recv(tag, data(tag, vec![0; len(tag)])?)?;
            assert!(found == contents(tag, len(tag)), "message {tag} is wrong");
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [link, other] = &arguments[..] else { return Err("usage: talk LINK PROGRAM".into()) };
    let pd = Device::open_default()?.protection_domain()?;
    let messenger = Messenger::new(Worker::builder().links(&[link.parse()?]).build(&pd)?);
    let mut end = End { messenger, peer: None, active_messages: 0, done: None, closed: None };
    let child = match other.parse() {
        Ok(address) => end.messenger.connect(&address).map(|_| None)?,
        Err(_) => {
            Some(Command::new(other).args([link, &end.messenger.address().to_string()]).spawn()?)
        }
    };
    let peer = end.until(|end| end.peer)?;
    end.links(peer)?;
    end.tagged_messages(peer)?;
    let counters = end.messenger.links().counters();
    assert_eq!(counters.malformed, 0, "the peer sent what this build cannot read");

    // The end that connected closes, once the other has received all.
    match child {
        Some(_) => end.send(peer, MESSAGES, Vec::<u8>::new())?,
        None => {
            end.recv(MESSAGES, Vec::<u8>::new())?;
            end.request(|worker| worker.close(peer, TOKEN))?;
        }
    }
    assert_eq!(end.until(|end| end.closed)?, LinkError::Closed);
    match child.map(|mut child| child.wait()).transpose()? {
        Some(status) if !status.success() => Err(format!("{other} failed: {status}").into()),
        _ => Ok(()),
    }
}
