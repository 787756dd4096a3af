//! What a check runs on: two fresh contexts of one device, and a deadline.

use std::convert::identity;
use std::error::Error;
use std::fmt::{self, Display};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::{
    Access, Backend, Buffer, Completion, CompletionQueue, Connected, CqBuilder, DeviceOptions,
    ErrorKind, Failure, Feature, Memory, ProtectionDomain, QpBuilder, QueuePair, Rc, Region, Route,
    Shared, Transport,
};

use crate::common::pattern;
use crate::common::wait::Patience;

/// The depth of every queue.
pub(super) const DEPTH: usize = 64;
/// How long something must fail to happen.
pub(super) const QUIET: Duration = Duration::from_millis(100);
const SOON: Duration = Duration::from_secs(2);

/// Why a check does not apply.
#[derive(Debug)]
pub(super) struct Skip(String);

impl Skip {
    pub(super) fn new(why: impl Display) -> Self {
        Self(why.to_string())
    }
}

impl Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for Skip {}

#[derive(Debug)]
pub(super) struct TimedOut(pub(super) Duration);

impl Display for TimedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the device had not finished after {:?}", self.0)
    }
}

impl Error for TimedOut {}

pub(super) struct Rig {
    pub(super) requester: Side,
    pub(super) responder: Side,
    pub(super) is_mlx5: bool,
}

impl Rig {
    pub(super) fn open(
        options: &DeviceOptions,
        [requester, responder]: [Backend; 2],
        route: Route,
        timeout: Duration,
        is_mlx5: bool,
    ) -> Result<Self> {
        let patience = Patience::new(timeout);
        let side = |backend| -> Result<Side> {
            let pd = options.clone().backend(backend).open()?.protection_domain()?;
            Ok(Side { pd, route, patience })
        };
        Ok(Self { requester: side(requester)?, responder: side(responder)?, is_mlx5 })
    }

    pub(super) fn require(&self, feature: Feature) -> Result<()> {
        let sides = [&self.requester, &self.responder];
        Ok(sides
            .iter()
            .try_for_each(|side| side.pd.device().require(feature))
            .map_err(Skip::new)?)
    }

    pub(super) fn require_atomics(&self) -> Result<()> {
        let has = [&self.requester, &self.responder].map(|side| side.pd.device().has_atomics());
        ensure!(has == [true; 2], Skip::new("the device offers no atomics"));
        Ok(())
    }

    pub(super) fn rc(&self) -> Result<[End<Rc>; 2]> {
        self.pair(identity)
    }

    /// The requester and the responder, connected.
    pub(super) fn pair<T: Connected>(&self, qp: impl Tune<QpBuilder<T>>) -> Result<[End<T>; 2]> {
        self.pair_on(identity, qp)
    }

    pub(super) fn pair_on<T: Connected>(
        &self,
        cq: impl Tune<CqBuilder>,
        qp: impl Tune<QpBuilder<T>>,
    ) -> Result<[End<T>; 2]> {
        let (mut a, mut b) = (self.requester.end_on(&cq, &qp)?, self.responder.end_on(&cq, &qp)?);
        connect(&mut a.qp, &mut b.qp)?;
        Ok([a, b])
    }
}

/// Changes a builder's settings.
pub(super) trait Tune<B>: Fn(B) -> B {}

impl<B, F: Fn(B) -> B> Tune<B> for F {}

pub(super) fn connect<T: Connected, R>(
    a: &mut QueuePair<T, R>,
    b: &mut QueuePair<T>,
) -> Result<()> {
    a.connect(&b.address())?;
    Ok(b.connect(&a.address())?)
}

/// One context.
#[derive(Clone)]
pub(super) struct Side {
    pub(super) pd: ProtectionDomain,
    pub(super) route: Route,
    pub(super) patience: Patience,
}

impl Side {
    pub(super) fn cq(&self) -> Result<CompletionQueue> {
        Ok(self.pd.device().completion_queue(2 * DEPTH)?)
    }

    pub(super) fn qp<T: Transport>(&self, cq: &CompletionQueue) -> QpBuilder<T> {
        self.pd.qp(cq).route(self.route).send_depth(DEPTH).recv_depth(DEPTH)
    }

    pub(super) fn end<T: Transport>(&self, qp: impl Tune<QpBuilder<T>>) -> Result<End<T>> {
        self.end_on(identity, qp)
    }

    pub(super) fn end_on<T: Transport>(
        &self,
        cq: impl Tune<CqBuilder>,
        qp: impl Tune<QpBuilder<T>>,
    ) -> Result<End<T>> {
        let cq = cq(self.pd.device().cq_builder()).build(2 * DEPTH)?;
        match qp(self.qp(&cq)).build() {
            Err(error) if error.kind() == ErrorKind::Unsupported => bail!(Skip::new(error)),
            qp => Ok(End { qp: qp?, cq, side: self.clone() }),
        }
    }

    /// A buffer that holds `bytes`.
    pub(super) fn buffer(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.pd.buffer(bytes.len().max(1))?;
        buffer.extend_from_slice(bytes)?;
        Ok(buffer)
    }

    /// A region that holds `bytes`, and that the peer may read and write.
    pub(super) fn region(&self, bytes: &[u8]) -> Result<Region<Shared>> {
        self.region_with(bytes, Access::REMOTE_READ | Access::REMOTE_WRITE)
    }

    pub(super) fn region_with(&self, bytes: &[u8], access: Access) -> Result<Region<Shared>> {
        let mut region = self.pd.shared(Memory::zeroed(bytes.len())?, access)?;
        region.write(0, bytes)?;
        Ok(region)
    }

    /// Calls `look` until it finds something.
    pub(super) fn until<V>(&self, mut look: impl FnMut() -> Result<Option<V>>) -> Result<V> {
        loop {
            if let Some(found) = look()? {
                return Ok(found);
            }
            ensure!(self.patience.pause(), TimedOut(self.patience.timeout()));
        }
    }

    /// As [`until`](Self::until), but after `time` nothing is an answer too.
    pub(super) fn watch<V>(
        &self,
        time: Duration,
        mut look: impl FnMut() -> Result<Option<V>>,
    ) -> Result<Option<V>> {
        let start = Instant::now();
        self.until(|| {
            let is_last = start.elapsed() > time;
            Ok(look()?.map(Some).or(is_last.then_some(None)))
        })
    }

    /// As [`watch`](Self::watch), for what a card does at once or never. The emulator always
    /// answers, but may have to wait for a CPU.
    pub(super) fn soon<V>(&self, look: impl FnMut() -> Result<Option<V>>) -> Result<Option<V>> {
        self.watch(if mlx5_emulator::is_emulated() { Duration::MAX } else { SOON }, look)
    }

    pub(super) fn next(&self, cq: &mut CompletionQueue) -> Result<Completion> {
        self.until(|| poll(cq))
    }

    /// Waits for `region` to hold `expected`: an acknowledgement can overtake its data.
    pub(super) fn landed(&self, region: &Region<Shared>, expected: &[u8]) -> Result<()> {
        let same = || Ok((contents(region)? == expected).then_some(()));
        self.watch(QUIET, same)?;
        pattern::compare(&contents(region)?, expected).context("the memory is wrong")
    }
}

pub(super) fn poll(cq: &mut CompletionQueue) -> Result<Option<Completion>> {
    let mut next = None;
    cq.poll_at_most(1, |completion| next = Some(completion));
    ensure!(cq.counters().strays == 0, "a CQE named no outstanding request");
    Ok(next)
}

/// A QP with a CQ of its own.
pub(super) struct End<T> {
    pub(super) qp: QueuePair<T>,
    pub(super) cq: CompletionQueue,
    pub(super) side: Side,
}

impl<T> End<T> {
    /// Rings, and waits for the next completion, which must have this id.
    fn next(&mut self, id: u64) -> Result<Completion> {
        self.qp.ring();
        let completion = self.side.next(&mut self.cq)?;
        if completion.id() != id {
            completion.result()?;
            bail!("request {} completed in place of {id}", completion.id());
        }
        Ok(completion)
    }

    pub(super) fn done(&mut self, id: u64) -> Result<Completion> {
        let completion = self.next(id)?;
        completion.result()?;
        Ok(completion)
    }

    pub(super) fn failed(&mut self, id: u64) -> Result<Failure> {
        self.next(id)?.result().err().with_context(|| format!("request {id} did not fail"))
    }
}

/// `len` bytes that differ from seed to seed.
pub(super) fn data(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    pattern::fill(&mut bytes, seed);
    bytes
}

pub(super) fn contents(region: &Region<Shared>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes)?;
    Ok(bytes)
}

/// The request succeeded, and its buffers hold `expected`.
pub(super) fn holds(completion: &Completion, expected: &[u8]) -> Result<()> {
    let len = completion.result()?;
    ensure!(len == expected.len(), "{len} bytes arrived, not {}", expected.len());
    let pieces: Vec<&[u8]> =
        completion.buffer().into_iter().flat_map(Buffer::list).map(|piece| &piece[..]).collect();
    pattern::compare(&pieces.concat(), expected).context("the data is wrong")
}

pub(super) fn same<V: PartialEq + fmt::Debug>(what: &str, got: V, expected: V) -> Result<()> {
    ensure!(got == expected, "{what} is {got:x?}, not {expected:x?}");
    Ok(())
}

/// One inline send, there and checked.
pub(super) fn exchange(
    a: &mut End<Rc>,
    b: &mut End<Rc>,
    seed: u64,
    len: usize,
) -> Result<Completion> {
    let bytes = data(seed, len);
    b.qp.receive(seed, b.side.pd.buffer(len.max(1))?)?;
    a.qp.send().signaled(seed).inline(&bytes)?;
    a.done(seed)?;
    let received = b.done(seed)?;
    holds(&received, &bytes)?;
    Ok(received)
}
