//! An open device, and short ways to make queues and memory on it.

use std::ops::{Deref, DerefMut};

use mlx5_direct::{
    Access, Backend, Buffer, Completion, CompletionQueue, Connected, Device, DeviceOptions, Event,
    Frozen, Memory, ProtectionDomain, QpBuilder, QueuePair, Rc, Region, Shared, Transport,
};
use mlx5_emulator::Nic;

use super::{MOMENT, PATIENCE, Way, eventually, one, take};

pub(crate) struct Rig<'a> {
    pub(crate) way: Way,
    pub(crate) device: Device,
    pub(crate) pd: ProtectionDomain,
    nic: Option<&'a Nic>,
}

impl<'a> Rig<'a> {
    pub(super) fn new(way: Way, nic: Option<&'a Nic>) -> Self {
        Self::with_device(way, nic, options(way).open().unwrap())
    }

    fn with_device(way: Way, nic: Option<&'a Nic>, device: Device) -> Self {
        let backend = if way == Way::Direct { Backend::Direct } else { Backend::Verbs };
        assert_eq!(device.backend(), backend, "{}", device.backend_reason());
        Self { way, pd: device.protection_domain().unwrap(), device, nic }
    }

    /// Another rig on the same device, with a context of its own.
    pub(crate) fn again(&self) -> Self {
        Self::new(self.way, self.nic)
    }

    /// A rig on the emulator's second device.
    pub(crate) fn second(&self) -> Self {
        Self::with_device(self.way, self.nic, self.options().name("mlx5_1").open().unwrap())
    }

    /// Closing a context frees what is left in it, so leaks show only before that.
    pub(crate) fn assert_nothing_is_left(&self, rigs: usize) {
        let Some(nic) = self.nic else { return };
        // A region that was dropped while borrowed goes with the domain's next registration.
        drop(self.pd.buffer(1));
        let left = nic.stats().objects;
        let others = [left.mrs, left.ahs, left.cqs, left.qps, left.srqs, left.channels];
        let others = (others, [left.mws, left.mkeys, left.flows]);
        assert_eq!(
            (left.contexts, left.pds, others),
            (rigs, rigs, ([0; 6], [0; 3])),
            "leak: {left:?}"
        );
    }

    /// The options that open a device this way.
    pub(crate) fn options(&self) -> DeviceOptions {
        options(self.way)
    }

    #[track_caller]
    pub(crate) fn nic(&self) -> &Nic {
        self.nic.expect("this case needs the emulator")
    }

    /// Lets the device finish what it can, before a look at what must not have happened.
    pub(crate) fn settle(&self) {
        self.nic.map_or_else(|| std::thread::sleep(MOMENT), Nic::run_until_idle);
    }

    #[track_caller]
    pub(crate) fn assert_idle(&self, cq: &mut CompletionQueue) {
        self.settle();
        let mut unexpected = Vec::new();
        cq.poll(|completion| unexpected.push(completion));
        assert!(unexpected.is_empty(), "{unexpected:?}");
        assert_eq!((cq.counters().strays, cq.counters().poll_errors), (0, 0));
    }

    /// Reads events until `event` comes.
    #[track_caller]
    pub(crate) fn await_event(&self, event: Event) {
        eventually(|| self.device.next_event(MOMENT).unwrap().filter(|&next| next == event));
    }

    pub(crate) fn cq(&self, entries: usize) -> CompletionQueue {
        self.device.completion_queue(entries).unwrap()
    }

    /// A QP with a CQ of its own.
    #[track_caller]
    pub(crate) fn end<T: Transport>(&self, tune: impl Fn(QpBuilder<T>) -> QpBuilder<T>) -> End<T> {
        self.end_on(self.cq(1024), tune)
    }

    #[track_caller]
    pub(crate) fn end_on<T: Transport>(
        &self,
        cq: CompletionQueue,
        tune: impl Fn(QpBuilder<T>) -> QpBuilder<T>,
    ) -> End<T> {
        End { qp: tune(self.pd.qp(&cq)).build().unwrap(), cq }
    }

    /// Two ends that are connected to each other.
    #[track_caller]
    pub(crate) fn pair<T: Connected>(
        &self,
        tune: impl Fn(QpBuilder<T>) -> QpBuilder<T>,
    ) -> (End<T>, End<T>) {
        let (mut a, mut b) = (self.end(&tune), self.end(&tune));
        connect(&mut a, &mut b);
        (a, b)
    }

    #[track_caller]
    pub(crate) fn rc(&self, tune: impl Fn(QpBuilder<Rc>) -> QpBuilder<Rc>) -> (End<Rc>, End<Rc>) {
        self.pair(tune)
    }

    pub(crate) fn buffer(&self, capacity: usize) -> Buffer {
        self.pd.buffer(capacity).unwrap()
    }

    pub(crate) fn filled(&self, contents: &[u8]) -> Buffer {
        let mut buffer = self.buffer(contents.len().max(1));
        buffer.extend_from_slice(contents).unwrap();
        buffer
    }

    /// Buffers of these capacities, linked.
    pub(crate) fn list(&self, capacities: &[usize]) -> Buffer {
        let mut list = self.buffer(capacities[0]);
        capacities[1..].iter().for_each(|&capacity| list.link(self.buffer(capacity)));
        list
    }

    /// Zeros that peers may do anything to.
    pub(crate) fn target(&self, len: usize) -> Region<Shared> {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        self.pd.shared(Memory::zeroed(len).unwrap(), access).unwrap()
    }

    /// Bytes that peers may read.
    pub(crate) fn frozen(&self, bytes: &[u8]) -> Region<Frozen> {
        self.pd.frozen(bytes.to_vec(), Access::REMOTE_READ).unwrap()
    }
}

fn options(way: Way) -> DeviceOptions {
    match way {
        Way::Verbs => Device::options().backend(Backend::Verbs),
        Way::Direct | Way::SoftRoce => Device::options(),
    }
}

#[track_caller]
pub(crate) fn connect<T: Connected, A, B>(a: &mut QueuePair<T, A>, b: &mut QueuePair<T, B>) {
    a.connect(&b.address()).unwrap();
    b.connect(&a.address()).unwrap();
}

/// An RC QP that is its own peer.
#[track_caller]
pub(crate) fn looped(builder: QpBuilder<Rc>) -> QueuePair<Rc> {
    let mut qp = builder.build().unwrap();
    qp.connect(&qp.address()).unwrap();
    qp
}

/// A QP and its CQ. It derefs to the QP.
pub(crate) struct End<T> {
    pub(crate) qp: QueuePair<T>,
    pub(crate) cq: CompletionQueue,
}

impl<T> End<T> {
    #[track_caller]
    pub(crate) fn take(&mut self, count: usize) -> Vec<Completion> {
        take(&mut self.cq, count)
    }

    #[track_caller]
    pub(crate) fn one(&mut self) -> Completion {
        one(&mut self.cq)
    }

    /// Rings, and gives the completions until every send request has ended well.
    #[track_caller]
    pub(crate) fn finish(&mut self) -> Vec<Completion> {
        let mut all = Vec::new();
        self.qp.drain(&mut self.cq, PATIENCE, |completion| all.push(completion)).unwrap();
        all
    }
}

impl<T: Connected> End<T> {
    /// Asserts that a message gets from here to `peer`, with no other completion at either end.
    #[track_caller]
    pub(crate) fn assert_reaches(&mut self, peer: &mut Self) {
        peer.receive_empty(900).unwrap();
        self.send().immediate(902).signaled(901).empty().unwrap();
        assert_eq!(super::ids(&self.finish()), [901]);
        let received = peer.one();
        assert_eq!(
            (received.id(), received.result(), received.immediate()),
            (900, Ok(0), Some(902))
        );
    }
}

impl<T> Deref for End<T> {
    type Target = QueuePair<T>;

    fn deref(&self) -> &QueuePair<T> {
        &self.qp
    }
}

impl<T> DerefMut for End<T> {
    fn deref_mut(&mut self) -> &mut QueuePair<T> {
        &mut self.qp
    }
}
