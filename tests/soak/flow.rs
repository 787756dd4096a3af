//! The model: what each completion must be.

use std::collections::{HashSet, VecDeque};

use mlx5_direct::{Completion, Operation};
use mlx5_testkit::driver::{contents, status};

use super::{MAX_LEN, Tally};

pub(super) const SOURCE_BYTES: usize = 1 << 14;

/// What a request brings back, or a message carries.
#[derive(Clone, Copy, Debug)]
pub(super) enum Data {
    None,
    /// This many bytes of the source, from the place that a serial number picks.
    Source(u32, usize),
    Word(u64),
}

/// A send request. Its id is its serial number, which is unique in the run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) serial: u32,
    pub(super) operation: Operation,
    pub(super) len: usize,
    pub(super) is_signaled: bool,
    pub(super) has_buffer: bool,
    pub(super) has_immediate: bool,
    pub(super) reply: Data,
}

impl Request {
    fn is_reported(&self) -> bool {
        self.is_signaled || self.has_buffer
    }

    fn takes_a_receive(&self) -> bool {
        self.operation == Operation::Send || self.has_immediate
    }
}

/// One direction of one connection, from its connect to its reset or drop.
#[derive(Debug, Default)]
pub(super) struct Flow {
    pub(super) sender: u32,
    pub(super) receiver: u32,
    /// Whether requests may fail, because of a fault or a teardown.
    pub(super) is_doomed: bool,
    has_failed: bool,
    outstanding: VecDeque<Request>,
    unreceived: VecDeque<Request>,
    /// The newest message that the sender has seen acknowledged.
    acknowledged: Option<u32>,
}

impl Flow {
    pub(super) fn new(sender: u32, receiver: u32) -> Self {
        Self { sender, receiver, ..Self::default() }
    }

    /// Whether every message has arrived.
    pub(super) fn is_delivered(&self) -> bool {
        self.unreceived.is_empty()
    }
}

pub(super) struct Model {
    source: Vec<u8>,
    pub(super) flows: Vec<Flow>,
    /// The flow of each serial number.
    owners: Vec<u32>,
    pub(super) receives: HashSet<u64>,
    pub(super) next_receive: u64,
    pub(super) tally: Tally,
}

/// Where in the source the bytes of a request start.
pub(super) fn offset(serial: u32) -> usize {
    serial as usize * 61 % (SOURCE_BYTES - MAX_LEN)
}

impl Model {
    pub(super) fn new(source: Vec<u8>) -> Self {
        let (flows, owners, receives, tally) = Default::default();
        Self { source, flows, owners, receives, next_receive: 0, tally }
    }

    /// Serial numbers start at 1, since the driver's own NOPs have id 0.
    pub(super) fn next_serial(&self) -> u32 {
        self.owners.len() as u32 + 1
    }

    pub(super) fn post(&mut self, flow: usize, request: Request) {
        assert_eq!(request.serial, self.next_serial());
        self.owners.push(flow as u32);
        self.flows[flow].outstanding.push_back(request);
        if request.takes_a_receive() {
            self.flows[flow].unreceived.push_back(request);
        }
        self.tally.posted += 1;
    }

    pub(super) fn complete(&mut self, completion: &Completion) {
        if completion.operation().is_receive() {
            self.receive(completion);
        } else {
            self.retire(completion);
        }
    }

    fn retire(&mut self, completion: &Completion) {
        let flow = &mut self.flows[self.owners[completion.id() as usize - 1] as usize];
        let failed = status(completion).is_some();
        assert!(if failed { flow.is_doomed } else { !flow.has_failed }, "{completion:?}");
        let request = loop {
            let request = flow.outstanding.pop_front();
            let request = request.unwrap_or_else(|| panic!("repeated: {completion:?}"));
            let is_this = u64::from(request.serial) == completion.id();
            assert!(is_this || !request.is_reported() && !flow.has_failed, "lost: {request:?}");
            if !(is_this && failed) {
                self.tally.succeeded += 1;
                flow.acknowledged =
                    request.takes_a_receive().then_some(request.serial).or(flow.acknowledged);
            }
            if is_this {
                break request;
            }
        };
        let seen = (completion.qpn(), completion.operation(), completion.buffer().is_some());
        assert_eq!(seen, (flow.sender, request.operation, request.has_buffer), "{request:?}");
        if failed {
            flow.has_failed = true;
            return self.tally.failed += 1;
        }
        assert!(request.is_reported() && completion.result() == Ok(request.len), "{request:?}");
        match request.reply {
            Data::None => {}
            Data::Source(serial, len) => {
                assert_eq!(
                    contents(completion),
                    self.source[offset(serial)..][..len],
                    "{request:?}"
                );
            }
            Data::Word(word) => assert_eq!(completion.fetched(), Some(word), "{request:?}"),
        }
    }

    /// A message names itself in its immediate, or else in its first four bytes.
    fn receive(&mut self, completion: &Completion) {
        assert!(self.receives.remove(&completion.id()), "repeated: {completion:?}");
        assert!(completion.buffer().is_some(), "{completion:?}");
        if completion.result().is_err() {
            return;
        }
        let bytes = contents(completion);
        let (serial, payload) = match (completion.immediate(), bytes.split_first_chunk()) {
            (None, Some((serial, payload))) => (u32::from_ne_bytes(*serial), payload),
            (immediate, _) => (immediate.unwrap(), &bytes[..]),
        };
        let flow = &mut self.flows[self.owners[serial as usize - 1] as usize];
        let request = flow.unreceived.pop_front();
        let request = request.unwrap_or_else(|| panic!("repeated: {completion:?}"));
        let seen = (serial, completion.qpn(), completion.result());
        assert_eq!(seen, (request.serial, flow.receiver, Ok(request.len)), "{request:?}");
        let is_send = request.operation == Operation::Send;
        assert_eq!(bytes.len(), if is_send { request.len } else { 0 }, "{request:?}");
        assert_eq!(payload, &self.source[offset(serial)..][..payload.len()], "{request:?}");
        self.tally.received += 1;
    }

    pub(super) fn assert_settled(&self) {
        assert!(self.receives.is_empty(), "receives never came back: {:?}", self.receives);
        for flow in &self.flows {
            // Requests that succeeded silently may be left, if nothing was reported after them.
            let lost =
                flow.outstanding.iter().find(|request| request.is_reported() || flow.has_failed);
            assert!(lost.is_none(), "lost: {lost:?}");
            let missing =
                flow.unreceived.front().filter(|message| Some(message.serial) <= flow.acknowledged);
            assert!(missing.is_none(), "acknowledged, but never received: {missing:?}");
        }
    }
}
