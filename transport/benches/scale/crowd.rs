//! Any number of peers, played one after another on the same QPs. A worker for each would take
//! minutes to make.

use mlx5_direct::{
    Address, CompletionQueue, Dc, DcTarget, Destination, Pool, ProtectionDomain, QueuePair,
    SharedReceiveQueue, Ud,
};
use mlx5_emulator::Nic;
use mlx5_testkit::driver::packets::{ACK, FIRST, HELLO, Handshake, MESSAGE, packet, status, word};
use mlx5_transport::links::{Endpoint, Event, Link};
use mlx5_transport::messages::{Messenger, Pattern};

use crate::Result;

const RECEIVES: usize = 16;

pub(crate) struct Crowd {
    ud: QueuePair<Ud>,
    dci: QueuePair<Dc>,
    _dct: DcTarget,
    srq: SharedReceiveQueue,
    cq: CompletionQueue,
    pool: Pool,
    hub: Destination,
    /// The peer that is being played.
    peer: Handshake,
    /// The hub's handshake to it.
    hello: Vec<u8>,
    /// How many of the hub's messages it has had.
    received: u32,
}

impl Crowd {
    pub(crate) fn new(pd: &ProtectionDomain, hub: &Messenger, link: Link) -> Result<Self> {
        let cq = pd.device().completion_queue(1024)?;
        let (ud, srq) = (pd.ud(&cq).max_inline(128).build()?, pd.srq(&cq).build()?);
        let (dci, dct) = (pd.dc(&cq).build()?, pd.dc_target(&srq).build()?);
        let address = hub.address().to_bytes();
        let place = Address::new(word(&address, 26) as u32, 0).with_lid(word(&address, 30) as u16);
        let dc = (link == Link::Dc).then(|| dct.address());
        Ok(Self {
            hub: ud.destination(&place)?,
            peer: Handshake {
                id: 0,
                target: hub.address().id(),
                epoch: 1,
                ud: ud.address(),
                rc: None,
                dc,
            },
            pool: pd.pool(256).build()?,
            hello: Vec::new(),
            received: 0,
            _dct: dct,
            ud,
            dci,
            srq,
            cq,
        })
    }

    /// Has a new peer connect, and a tagged message go each way. Returns the hub's endpoint.
    pub(crate) fn join(&mut self, nic: &Nic, hub: &mut Messenger) -> Result<Endpoint> {
        (self.peer.id, self.peer.epoch, self.received) = (self.peer.id + 1, self.peer.epoch + 1, 0);
        self.hello.clear();
        self.datagram(&self.peer.hello(0, false))?;
        self.until(nic, hub, |crowd, _, _| !crowd.hello.is_empty())?;
        let to = word(&self.hello, 16);
        self.datagram(&self.peer.hello(to, true))?;
        self.until(nic, hub, |_, _, events| events > 0)?;

        let message = packet(to, [MESSAGE, 0], [FIRST; 2], 0, &[0; 16]);
        if self.peer.dc.is_some() {
            let target = Address::new(word(&self.hello, 89) as u32, 0);
            let target =
                target.with_lid(self.hub.address().lid()).with_dc_key(word(&self.hello, 93));
            self.dci.to(&self.hub.with_dc_target(&target)?).send().inline(&message)?;
            self.dci.ring();
        } else {
            self.datagram(&message)?;
        }
        self.until(nic, hub, |_, hub, _| hub.probe(Pattern::tag(0)).is_some())?;
        let receive = hub.recv(Pattern::tag(0), vec![0; 16]);
        let endpoint = hub.test(receive)?.ok_or("the message has gone")?.result()?.peer();

        hub.send(endpoint, 0, &[0; 16])?.into_iter().for_each(|send| hub.detach(send));
        hub.links_mut().flush(endpoint, 1 << 63)?;
        self.until(nic, hub, |crowd, _, events| events > 0 && crowd.received > 0)?;
        Ok(endpoint)
    }

    fn datagram(&mut self, bytes: &[u8]) -> Result<()> {
        self.ud.send_to(&self.hub).inline(bytes)?;
        self.ud.ring();
        Ok(())
    }

    /// `done` is also given the number of connections and flushes that the hub has seen meanwhile.
    fn until(
        &mut self,
        nic: &Nic,
        hub: &mut Messenger,
        done: impl Fn(&Self, &mut Messenger, usize) -> bool,
    ) -> Result<()> {
        let mut events = 0;
        for _ in 0..1000 {
            self.ud.refill_from(&mut self.pool, RECEIVES)?;
            self.srq.refill_from(&mut self.pool, RECEIVES)?;
            nic.run_until_idle();
            hub.progress_with(|_, event| {
                let counts =
                    matches!(event, Event::Connected(_) | Event::Done { result: Ok(_), .. });
                events += usize::from(counts);
            });
            self.answer()?;
            if done(self, hub, events) {
                return Ok(());
            }
        }
        Err("the hub did not answer".into())
    }

    /// Acknowledges the messages for the present peer. Nothing is lost, so the newest shows their number.
    fn answer(&mut self) -> Result<()> {
        let (from, before) = (self.peer.epoch << 16, self.received);
        self.cq.poll(|completion| {
            let Some(bytes) = completion.into_buffer() else { return };
            match bytes[1] {
                _ if word(&bytes, 0) >> 16 << 16 != from => {}
                HELLO => self.hello = bytes.to_vec(),
                MESSAGE => {
                    let number = (word(&bytes, 8) as u32).wrapping_sub(FIRST);
                    self.received = self.received.max(number + 1);
                }
                _ => {}
            }
            self.pool.put(bytes);
        });
        if self.received == before {
            return Ok(());
        }
        self.datagram(&status(word(&self.hello, 16), from, ACK, self.received))
    }
}
