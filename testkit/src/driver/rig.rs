//! An open device, and shortcuts for making queues and memory on it.

use std::ops::{Deref, DerefMut};

use mlx5_direct::{
    Access, Backend, Buffer, Completion, CompletionQueue, Connected, Dc, DcTarget, Destination,
    Device, DeviceOptions, Event, Frozen, Memory, ProtectionDomain, QpBuilder, QueuePair, Rc,
    Region, RemoteRegion, Shared, SharedReceiveQueue, Transport,
};
use mlx5_emulator::Nic;

use super::{MOMENT, PATIENCE, Variant, eventually, ids, one, take};

pub struct Rig<'a> {
    pub variant: Variant,
    pub device: Device,
    pub pd: ProtectionDomain,
    nic: Option<&'a Nic>,
    /// The contexts that a library opened before the case, and never closes.
    pub(super) kept_contexts: usize,
}

impl<'a> Rig<'a> {
    pub(super) fn new(variant: Variant, nic: Option<&'a Nic>) -> Self {
        Self::with_device(variant, nic, options(variant).open().unwrap())
    }

    fn with_device(variant: Variant, nic: Option<&'a Nic>, device: Device) -> Self {
        let backend = if variant == Variant::Direct { Backend::Direct } else { Backend::Verbs };
        assert_eq!(device.backend(), backend, "{}", device.backend_reason());
        Self { variant, pd: device.protection_domain().unwrap(), device, nic, kept_contexts: 0 }
    }

    /// Another rig on the same device, with a context of its own.
    pub fn again(&self) -> Self {
        Self::new(self.variant, self.nic)
    }

    /// A rig on the emulator's second device.
    pub fn second(&self) -> Self {
        Self::with_device(self.variant, self.nic, self.options().name("mlx5_1").open().unwrap())
    }

    /// Closing a context frees what is left in it, so leaks show only before that.
    pub fn assert_nothing_is_left(&self, rigs: usize) {
        let Some(nic) = self.nic else { return };
        // A region that was dropped while borrowed goes with the domain's next registration.
        drop(self.pd.buffer(1));
        let left = nic.stats().objects;
        let others = [left.mrs, left.ahs, left.cqs, left.qps, left.srqs, left.channels];
        let others = (others, [left.mws, left.mkeys, left.flows]);
        assert_eq!(
            (left.contexts, left.pds, others),
            (rigs + self.kept_contexts, rigs, ([0; 6], [0; 3])),
            "leak: {left:?}"
        );
    }

    /// The options that open a device for this rig's variant.
    pub fn options(&self) -> DeviceOptions {
        options(self.variant)
    }

    #[track_caller]
    pub fn nic(&self) -> &Nic {
        self.nic.expect("this case needs the emulator")
    }

    /// Lets the device finish what it can, before a look at what must not have happened.
    pub fn settle(&self) {
        self.nic.map_or_else(|| std::thread::sleep(MOMENT), Nic::run_until_idle);
    }

    #[track_caller]
    pub fn assert_idle(&self, cq: &mut CompletionQueue) {
        self.settle();
        let mut unexpected = Vec::new();
        cq.poll(|completion| unexpected.push(completion));
        assert!(unexpected.is_empty(), "{unexpected:?}");
        assert_eq!((cq.counters().strays, cq.counters().poll_errors), (0, 0));
    }

    /// Reads events until `event` comes.
    #[track_caller]
    pub fn await_event(&self, event: Event) {
        eventually(|| self.device.next_event(MOMENT).unwrap().filter(|&next| next == event));
    }

    pub fn cq(&self, entries: usize) -> CompletionQueue {
        self.device.completion_queue(entries).unwrap()
    }

    /// A QP with a CQ of its own.
    #[track_caller]
    pub fn end<T: Transport>(&self, tune: impl Fn(QpBuilder<T>) -> QpBuilder<T>) -> End<T> {
        self.end_on(self.cq(1024), tune)
    }

    #[track_caller]
    pub fn end_on<T: Transport>(
        &self,
        cq: CompletionQueue,
        tune: impl Fn(QpBuilder<T>) -> QpBuilder<T>,
    ) -> End<T> {
        End { qp: tune(self.pd.qp(&cq)).build().unwrap(), cq }
    }

    /// Two ends that are connected to each other.
    #[track_caller]
    pub fn pair<T: Connected>(
        &self,
        tune: impl Fn(QpBuilder<T>) -> QpBuilder<T>,
    ) -> (End<T>, End<T>) {
        let (mut a, mut b) = (self.end(&tune), self.end(&tune));
        connect(&mut a, &mut b);
        (a, b)
    }

    #[track_caller]
    pub fn rc(&self, tune: impl Fn(QpBuilder<Rc>) -> QpBuilder<Rc>) -> (End<Rc>, End<Rc>) {
        self.pair(tune)
    }

    pub fn buffer(&self, capacity: usize) -> Buffer {
        self.pd.buffer(capacity).unwrap()
    }

    pub fn filled(&self, contents: &[u8]) -> Buffer {
        let mut buffer = self.buffer(contents.len().max(1));
        buffer.extend_from_slice(contents).unwrap();
        buffer
    }

    /// Buffers of these capacities, linked.
    pub fn list(&self, capacities: &[usize]) -> Buffer {
        let mut list = self.buffer(capacities[0]);
        capacities[1..].iter().for_each(|&capacity| list.link(self.buffer(capacity)));
        list
    }

    /// Zeros that peers may do anything to.
    pub fn target(&self, len: usize) -> Region<Shared> {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        self.pd.shared(Memory::zeroed(len).unwrap(), access).unwrap()
    }

    /// An address and an rkey that are no longer registered.
    pub fn deregistered(&self) -> RemoteRegion {
        self.target(64).remote()
    }

    /// Bytes that peers may read.
    pub fn frozen(&self, bytes: &[u8]) -> Region<Frozen> {
        self.pd.frozen(bytes.to_vec(), Access::REMOTE_READ).unwrap()
    }
}

fn options(variant: Variant) -> DeviceOptions {
    match variant {
        Variant::Verbs => Device::options().backend(Backend::Verbs),
        Variant::Direct | Variant::SoftRoce => Device::options(),
    }
}

#[track_caller]
pub fn connect<T: Connected, A, B>(a: &mut QueuePair<T, A>, b: &mut QueuePair<T, B>) {
    a.connect(&b.address()).unwrap();
    b.connect(&a.address()).unwrap();
}

/// An RC QP that is its own peer.
#[track_caller]
pub fn looped(builder: QpBuilder<Rc>) -> QueuePair<Rc> {
    let mut qp = builder.build().unwrap();
    qp.connect(&qp.address()).unwrap();
    qp
}

/// A QP and its CQ. It derefs to the QP.
pub struct End<T> {
    pub qp: QueuePair<T>,
    pub cq: CompletionQueue,
}

impl<T> End<T> {
    #[track_caller]
    pub fn take(&mut self, count: usize) -> Vec<Completion> {
        take(&mut self.cq, count)
    }

    #[track_caller]
    pub fn one(&mut self) -> Completion {
        one(&mut self.cq)
    }

    /// Rings, and returns the completions until every send request has ended well.
    #[track_caller]
    pub fn finish(&mut self) -> Vec<Completion> {
        let mut all = Vec::new();
        self.qp.drain(&mut self.cq, PATIENCE, |completion| all.push(completion)).unwrap();
        all
    }
}

impl<T: Connected> End<T> {
    /// Asserts that a message gets from here to `peer`, with no other completion at either end.
    #[track_caller]
    pub fn assert_reaches(&mut self, peer: &mut Self) {
        peer.receive_empty(900).unwrap();
        self.send().immediate(902).signaled(901).empty().unwrap();
        assert_eq!(ids(&self.finish()), [901]);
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

/// A DC target with an SRQ and a CQ of its own.
pub struct DcServer {
    pub target: DcTarget,
    pub srq: SharedReceiveQueue,
    pub cq: CompletionQueue,
}

impl DcServer {
    pub fn new(rig: &Rig) -> Self {
        let cq = rig.cq(256);
        let srq = rig.pd.srq(&cq).depth(128).build().unwrap();
        Self { target: rig.pd.dc_target(&srq).build().unwrap(), srq, cq }
    }

    pub fn destination(&self, initiator: &End<Dc>) -> Destination<Dc> {
        initiator.destination(&self.target.address()).unwrap()
    }

    #[track_caller]
    pub fn assert_receives_from(&mut self, initiator: &mut End<Dc>) {
        let to = self.destination(initiator);
        self.srq.receive_empty(900).unwrap();
        initiator.to(&to).send().immediate(902).signaled(901).empty().unwrap();
        assert_eq!(ids(&initiator.finish()), [901]);
        let received = one(&mut self.cq);
        assert_eq!(
            (received.id(), received.result(), received.immediate()),
            (900, Ok(0), Some(902))
        );
    }
}
