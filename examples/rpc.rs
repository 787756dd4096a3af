//! A small RPC engine for one thread. Each session is an RC QP, and all sessions share one CQ, one
//! SRQ and one pool of buffers. It has no `unsafe`, and allocates nothing for a call.
//!
//! Without a card: `mlx5-direct emulate -- cargo run --example rpc`.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use mlx5_direct::{
    Address, Buffer, CompletionQueue, Device, Failure, Pool, ProtectionDomain, QueuePair, Rc,
    SharedReceiveQueue,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const MAX_SESSIONS: usize = 4;
/// The most calls of one session that await their replies.
const MAX_CALLS: usize = 16;
const MAX_PAYLOAD: usize = 1024;
const MAX_INLINE: usize = 64;
const SEND_DEPTH: usize = 32;
const SRQ_DEPTH: usize = 64;

/// A message starts with a little-endian `u64`: the call's number, and this bit in a reply.
const REPLY: u64 = 1 << 63;
const HEADER: usize = size_of::<u64>();

/// What [`Engine::progress`] reports.
enum Event<'a> {
    /// A peer has called. The handler turns the request into the reply, in place.
    Request(&'a mut Buffer),
    /// A call of ours has returned.
    Reply { call: u64, payload: &'a [u8] },
    /// A session has failed and is gone. Its calls get no reply.
    Closed(Failure),
}

struct Session {
    qp: QueuePair<Rc>,
    /// The messages that wait for a free slot in the send queue.
    outbox: VecDeque<Buffer>,
    calls: usize,
}

impl Session {
    fn enqueue(&mut self, header: u64, mut message: Buffer) -> Result {
        if message.len() > MAX_PAYLOAD {
            return Err(format!("a payload can have at most {MAX_PAYLOAD} bytes").into());
        }
        message.prepend(&header.to_le_bytes())?;
        self.outbox.push_back(message);
        Ok(())
    }

    /// Posts as many messages as fit, and rings one doorbell for all of them.
    fn flush(&mut self, pool: &mut Pool) -> Result {
        while self.qp.send_free() > 0
            && let Some(message) = self.outbox.pop_front()
        {
            if message.len() <= MAX_INLINE {
                // The WQE has a copy of the bytes, so the buffer is free at once.
                self.qp.send().inline(&message)?;
                pool.put(message);
            } else {
                // The buffer moves into the queue, and comes back in the completion.
                self.qp.send().signaled(0).buffer(message)?;
            }
        }
        self.qp.ring();
        Ok(())
    }
}

struct Engine {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    srq: SharedReceiveQueue,
    pool: Pool,
    /// The sessions by QP number, which is how a completion names its QP.
    sessions: HashMap<u32, Session>,
    next_call: u64,
}

impl Engine {
    fn new(device: &Device) -> Result<Self> {
        let pd = device.protection_domain()?;
        // Each queue reserves a CQ entry for every request that it can hold.
        let cq = device.completion_queue(SRQ_DEPTH + MAX_SESSIONS * SEND_DEPTH)?;
        let mut srq = pd.srq(&cq).depth(SRQ_DEPTH).build()?;
        // Enough for the SRQ, and for each session's send queue, calls and replies. A peer that
        // ignores `MAX_CALLS` can empty the pool but not grow it.
        // That peer's sends then get RNR NAKs.
        let buffers = SRQ_DEPTH + MAX_SESSIONS * (SEND_DEPTH + 2 * MAX_CALLS);
        let mut pool = pd.pool(HEADER + MAX_PAYLOAD).headroom(HEADER).chunk(buffers).build()?;
        srq.refill_from(&mut pool, SRQ_DEPTH)?;
        Ok(Self { pd, cq, srq, pool, sessions: HashMap::new(), next_call: 0 })
    }

    /// Opens a session. Returns its number, and the address that the peer connects to.
    fn open(&mut self) -> Result<(u32, Address)> {
        let builder = self.pd.rc(&self.cq).srq(&self.srq);
        let qp = builder.send_depth(SEND_DEPTH).max_inline(MAX_INLINE).build()?;
        let (session, address) = (qp.qpn(), qp.address());
        let outbox = VecDeque::with_capacity(2 * MAX_CALLS);
        self.sessions.insert(session, Session { qp, outbox, calls: 0 });
        Ok((session, address))
    }

    fn connect(&mut self, session: u32, peer: &Address) -> Result {
        Ok(self.sessions.get_mut(&session).ok_or("no such session")?.qp.connect(peer)?)
    }

    /// Queues a call and returns its number, or `None` if earlier calls must return first.
    fn call(&mut self, session: u32, payload: &[u8]) -> Result<Option<u64>> {
        let session = self.sessions.get_mut(&session).ok_or("no such session")?;
        if session.calls == MAX_CALLS {
            return Ok(None);
        }
        let Some(mut message) = self.pool.try_get() else { return Ok(None) };
        message.extend_from_slice(payload)?;
        self.next_call += 1;
        session.enqueue(self.next_call, message)?;
        session.calls += 1;
        Ok(Some(self.next_call))
    }

    /// Handles one batch of completions, posts receives again, and sends what is queued. Returns
    /// the number of completions, and never waits.
    fn progress(&mut self, mut handle: impl FnMut(Event<'_>)) -> Result<usize> {
        let Self { cq, srq, pool, sessions, .. } = self;
        let polled = cq.try_poll(usize::MAX, |completion| -> Result {
            let (qpn, operation) = (completion.qpn(), completion.operation());
            // The first failure closes the session. Those after it are its flushed requests.
            if let Err(failure) = completion.result()
                && sessions.remove(&qpn).is_some()
            {
                handle(Event::Closed(failure));
            }
            let Some(mut buffer) = completion.into_buffer() else { return Ok(()) };
            let header = buffer.first_chunk().copied().map(u64::from_le_bytes);
            if operation.is_receive()
                && let (Some(header), Some(session)) = (header, sessions.get_mut(&qpn))
            {
                buffer.advance(HEADER);
                if header & REPLY == 0 {
                    handle(Event::Request(&mut buffer));
                    return session.enqueue(header | REPLY, buffer);
                }
                session.calls = session.calls.saturating_sub(1);
                handle(Event::Reply { call: header & !REPLY, payload: &buffer });
            }
            pool.put(buffer);
            Ok(())
        })?;
        srq.refill_from(pool, srq.free())?;
        sessions.values_mut().try_for_each(|session| session.flush(pool))?;
        Ok(polled)
    }
}

/// Opens a session at each end, and returns the client's. Two processes would exchange the
/// addresses as text, as the `kv` example does.
fn pair(client: &mut Engine, server: &mut Engine) -> Result<u32> {
    let ((ours, our_address), (theirs, their_address)) = (client.open()?, server.open()?);
    server.connect(theirs, &our_address)?;
    client.connect(ours, &their_address)?;
    Ok(ours)
}

fn main() -> Result {
    const CALLS: usize = 200;
    let device = Device::open_default()?;
    let (mut client, mut server) = (Engine::new(&device)?, Engine::new(&device)?);
    let sessions = [pair(&mut client, &mut server)?, pair(&mut client, &mut server)?];

    // The payloads run from empty, through inline sizes, to nearly the largest.
    let payload = |index: usize| "hello".repeat(index);
    let (mut sent, mut expected) = (0, HashMap::new());
    let deadline = Instant::now() + Duration::from_secs(60);
    while sent < CALLS || !expected.is_empty() {
        while sent < CALLS
            && let Some(call) = client.call(sessions[sent % 2], payload(sent).as_bytes())?
        {
            expected.insert(call, payload(sent).to_uppercase().into_bytes());
            sent += 1;
        }
        let mut handle = |event: Event<'_>| match event {
            Event::Request(message) => message.make_ascii_uppercase(),
            Event::Reply { call, payload } => assert_eq!(expected.remove(&call).unwrap(), payload),
            Event::Closed(failure) => panic!("{failure}"),
        };
        if client.progress(&mut handle)? + server.progress(&mut handle)? == 0 {
            if Instant::now() > deadline {
                return Err(format!("{} calls got no reply", expected.len()).into());
            }
            // An emulated card needs a core too. With a real one, spin.
            std::thread::yield_now();
        }
    }
    println!("{CALLS} calls returned on {}", device.info().name);
    Ok(())
}

#[test]
fn it_runs_on_both_back_ends() {
    for backend in ["direct", "verbs"] {
        let emulator = mlx5_emulator::Emulator::new().env("MLX5_DIRECT_BACKEND", backend);
        emulator.pedantic(true).test(|_| main().unwrap());
    }
}

#[test]
fn a_dead_peer_closes_only_its_session_and_no_buffer_is_lost() {
    mlx5_emulator::Emulator::new().pedantic(true).test(|nic| {
        let device = Device::open_default().unwrap();
        let [mut client, mut server] = [(); 2].map(|()| Engine::new(&device).unwrap());
        let [dead, live] = [(); 2].map(|()| pair(&mut client, &mut server).unwrap());
        let free = client.pool.stats().free;
        assert!(client.call(live, &[0; MAX_PAYLOAD + 1]).is_err());

        nic.pause();
        nic.drop_traffic(dead, true);
        while client.call(dead, &[0; MAX_PAYLOAD]).unwrap().is_some() {}
        let answered = client.call(live, b"ping").unwrap().unwrap();
        let (mut closed, mut replies) = (Vec::new(), Vec::new());
        for _ in 0..4 {
            let mut handle = |event: Event<'_>| match event {
                Event::Request(_) => {}
                Event::Reply { call, payload } => replies.push((call, payload.to_vec())),
                Event::Closed(failure) => closed.push(failure.qpn()),
            };
            client.progress(&mut handle).unwrap();
            server.progress(&mut handle).unwrap();
            nic.advance(Duration::from_secs(10));
        }
        assert_eq!((closed, replies), (vec![dead], vec![(answered, b"ping".to_vec())]));
        assert_eq!(client.pool.stats().free, free);
    });
}
