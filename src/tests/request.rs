//! An arbitrary send request: how to post it, why it may be refused, and what its WQE must hold.

use mlx5_hwdefs::{
    AtomicSeg, CtrlFlags, DS_BYTES, DataSeg, InlineSeg, Opcode, Payload, RaddrSeg, Wqe,
};

use super::model::{Outcome, Posted, UNSUPPORTED};
use super::{Input, memory};
use crate::device::AtomicReplies;
use crate::error::{Operation, PostError};
use crate::memory::{Buffer, DomainId, Refused, RemoteRegion, Sge};
use crate::qp::{Request, kind};
use crate::queue::{SendLimits, Writer};

/// How a request names its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Inline,
    /// Inline, in three pieces that are split at these offsets.
    Pieces(usize, usize),
    /// Inline, written in place into this many bytes.
    InPlace(usize),
    Buffer,
    Raw,
}

#[derive(Debug)]
pub(super) struct Spec {
    pub(super) id: u64,
    pub(super) operation: Operation,
    pub(super) form: Form,
    pub(super) signaled: bool,
    flags: CtrlFlags,
    immediate: Option<u32>,
    remote: RemoteRegion,
    operands: AtomicSeg,
    inline: Vec<u8>,
    /// The gather or scatter list, with its empty entries.
    pub(super) list: Vec<Sge>,
    /// The length of the message.
    pub(super) len: u64,
    is_foreign: bool,
}

impl Spec {
    pub(super) fn empty(id: u64, operation: Operation) -> Self {
        Self {
            id,
            operation,
            form: Form::Raw,
            signaled: true,
            flags: CtrlFlags::empty(),
            immediate: None,
            remote: RemoteRegion::new(0, 0, 0),
            operands: AtomicSeg::default(),
            inline: Vec::new(),
            list: Vec::new(),
            len: 0,
            is_foreign: false,
        }
    }

    #[cfg(test)]
    pub(super) fn inline(id: u64, operation: Operation, inline: Vec<u8>, form: Form) -> Self {
        let (len, remote) = (inline.len() as u64, RemoteRegion::new(8, u64::MAX >> 8, 1));
        Self { form, inline, len, remote, ..Self::empty(id, operation) }
    }

    /// Generates a request, and the buffers behind its list.
    pub(super) fn arbitrary(
        input: &mut Input,
        id: u64,
        limits: &SendLimits,
        domain: DomainId,
    ) -> (Self, Option<Buffer>) {
        use Operation::{CompareSwap, FetchAdd, Nop, Read, Send, Write};
        let operation =
            input.pick(&[Send, Send, Send, Write, Write, Read, Read, CompareSwap, FetchAdd, Nop]);
        let mut spec = Self { signaled: input.one_in(3), ..Self::empty(id, operation) };
        if operation == Nop {
            return (spec, None);
        }
        spec.form = input.pick(&[Form::Buffer, Form::Raw]);
        spec.is_foreign = spec.form == Form::Buffer && input.one_in(40);
        let domain = if spec.is_foreign { DomainId::unique() } else { domain };
        let buffer = match operation {
            Send | Write => spec.arbitrary_message(input, limits, domain),
            _ => spec.arbitrary_reply(input, limits, domain),
        };
        spec.flags.set(CtrlFlags::FENCE, input.one_in(4));
        let compare = if operation == Operation::FetchAdd { 0 } else { input.random() };
        spec.operands = AtomicSeg::new(input.random(), compare);
        let misalignment = if input.one_in(30) { 4 } else { 0 };
        let addr = input.random() % (1 << 56) * 8 + misalignment;
        let room = spec.len.saturating_sub(input.one_in(30).into());
        spec.remote = RemoteRegion::new(addr, room, input.random() as u32);
        (spec, buffer)
    }

    fn arbitrary_message(
        &mut self,
        input: &mut Input,
        limits: &SendLimits,
        domain: DomainId,
    ) -> Option<Buffer> {
        let (room, mut buffer) = (input.size(limits.inline), None);
        let mut inline = room;
        match input.within(0..=6) {
            0 | 1 => self.form = Form::Inline,
            2 => {
                self.form = Form::Pieces(input.within(0..=room / 2), input.within(room / 2..=room))
            }
            3 => (self.form, inline) = (Form::InPlace(room), input.size(room)),
            4 => {}
            _ => inline = 0,
        }
        if self.form == Form::Buffer {
            let count = input.size(limits.sges).max(1);
            buffer = memory::buffers(input, count, domain);
            self.list = memory::list(buffer.as_ref()).map(Buffer::sge).collect();
        } else if self.form == Form::Raw {
            for _ in 0..input.size(limits.sges) {
                let len = input.pick(&[1, 2, 9, 0, 50, 0, 300, 7, 8, 5, limits.message, u32::MAX]);
                self.list.push(Sge::new(input.random(), len, input.random() as u32));
            }
        }
        self.is_foreign &= buffer.is_some();
        self.inline = input.bytes(inline);
        self.len = inline as u64 + memory::total(&self.list);
        self.immediate = input.one_in(3).then(|| input.random() as u32);
        self.flags.set(CtrlFlags::SOLICITED, input.one_in(4));
        buffer
    }

    fn arbitrary_reply(
        &mut self,
        input: &mut Input,
        limits: &SendLimits,
        domain: DomainId,
    ) -> Option<Buffer> {
        let most = if self.is_atomic() { 1 } else { limits.read_sges };
        let count = input.size(most).max(1);
        let buffer = memory::buffers(input, count, domain);
        self.list = memory::list(buffer.as_ref()).map(Buffer::scatter_sge).collect();
        // An atomic's reply cannot be split.
        let room = memory::total(&self.list[..if self.is_atomic() { 1 } else { count }]);
        self.len = if self.is_atomic() { 8 } else { input.size(room as usize) as u64 };
        if self.len > room || self.is_atomic() && count > 1 {
            self.form = Form::Buffer;
        }
        let mut left = self.len.min(room) as u32;
        for sge in &mut self.list {
            sge.len = sge.len.min(left);
            left -= sge.len;
        }
        buffer
    }

    pub(super) fn is_atomic(&self) -> bool {
        matches!(self.operation, Operation::CompareSwap | Operation::FetchAdd)
    }

    pub(super) fn has_reply(&self) -> bool {
        self.is_atomic() || self.operation == Operation::Read
    }

    fn raddr(&self) -> Option<RaddrSeg> {
        (self.has_reply() || self.operation == Operation::Write)
            .then(|| RaddrSeg::new(self.remote.addr(), self.remote.rkey()))
    }

    /// Returns every reason to refuse the request, apart from the queue's state and free slots.
    pub(super) fn refusals(&self, limits: &SendLimits) -> Vec<PostError> {
        use PostError::*;
        let (count, mut len, mut inline) = (self.list.len(), self.len, self.inline.len());
        let written = inline;
        if let Form::InPlace(max) = self.form {
            (len, inline) = (max as u64, max);
        }
        let sges = if self.operation == Operation::Read { limits.read_sges } else { limits.sges };
        let ds_left = limits.ds.saturating_sub(1 + self.raddr().iter().len() + count);
        let beside_list = (ds_left * DS_BYTES).saturating_sub(size_of::<InlineSeg>());
        let (local, remote) = (memory::total(&self.list), self.remote.len());
        let replies = limits.atomics == AtomicReplies::HostOrder
            || limits.atomics == AtomicReplies::BigEndian && self.form == Form::Buffer;
        let refusals = [
            (written > inline, InlineTooLong { len: written, max: inline }),
            (inline > limits.inline, InlineTooLong { len: inline, max: limits.inline }),
            (count > 0 && inline > beside_list, InlineTooLong { len: inline, max: beside_list }),
            (count > sges, TooManySges { count, max: sges }),
            (len > limits.message.into(), MessageTooLong { len, max: limits.message }),
            (self.has_reply() && len > local, OutOfBounds { len, room: local }),
            (self.raddr().is_some() && len > remote, OutOfBounds { len, room: remote }),
            (self.is_atomic() && !self.remote.addr().is_multiple_of(8), Misaligned),
            (self.is_atomic() && !replies, UNSUPPORTED),
            (self.is_foreign, WrongDomain),
        ];
        refusals.into_iter().filter_map(|(applies, fault)| applies.then_some(fault)).collect()
    }

    /// Returns the request's entry in the model. For a raw list, the entry takes over `buffer`.
    pub(super) fn entry(&self, queue: usize, qpn: u32, buffer: &mut Option<Buffer>) -> Posted {
        let raw_memory = buffer.take_if(|_| self.form == Form::Raw);
        let outcome = Outcome {
            id: self.id,
            qpn,
            operation: self.operation,
            result: Ok(self.len as usize),
            immediate: None,
            sender: None,
            lkeys: memory::lkeys(buffer.as_ref()),
            contents: memory::contents(buffer.as_ref()),
        };
        Posted {
            reported: self.signaled || buffer.is_some(),
            ..Posted::new(queue, outcome, raw_memory)
        }
    }

    fn start<'q, K>(&self, request: Request<'q, K>) -> Request<'q, K> {
        let request = if self.signaled { request.signaled(self.id) } else { request.id(self.id) };
        if self.flags.contains(CtrlFlags::FENCE) { request.fence() } else { request }
    }

    /// # Safety
    /// The memory behind a raw scatter list must be kept until the request is retired.
    pub(super) unsafe fn post(
        &self,
        writer: Writer<'_>,
        buffer: Option<Buffer>,
    ) -> Result<(), Refused> {
        match (self.operation, buffer) {
            (Operation::Nop, _) => {
                Ok(self.start(Request { wqe: writer.nop(), kind: kind::Nop }).post()?)
            }
            (Operation::Send | Operation::Write, buffer) => self.post_message(writer, buffer),
            (Operation::Read, Some(buffer)) => {
                self.start(writer.read(self.remote)).into_buffer(buffer, self.len as usize)
            }
            (_, Some(buffer)) => self.start(self.atomic(writer)).into_buffer(buffer),
            // SAFETY: passed on to the caller.
            (Operation::Read, None) => unsafe {
                Ok(self.start(writer.read(self.remote)).scatter_raw(&self.list)?)
            },
            // SAFETY: passed on to the caller.
            (_, None) => unsafe {
                let Sge { addr, lkey, .. } = self.list[0];
                Ok(self.start(self.atomic(writer)).into_raw(addr, lkey)?)
            },
        }
    }

    fn atomic<'q>(&self, writer: Writer<'q>) -> Request<'q, kind::Atomic> {
        let (swap_add, compare) = (self.operands.swap_add.get(), self.operands.compare.get());
        match self.operation {
            Operation::FetchAdd => writer.fetch_add(self.remote, swap_add),
            _ => writer.compare_swap(self.remote, compare, swap_add),
        }
    }

    fn post_message(&self, writer: Writer<'_>, buffer: Option<Buffer>) -> Result<(), Refused> {
        let is_send = self.operation == Operation::Send;
        let request = if is_send { writer.send() } else { writer.write(self.remote) };
        let (mut request, inline) = (self.start(request), &self.inline[..]);
        if let Some(immediate) = self.immediate {
            request = request.immediate(immediate);
        }
        if self.flags.contains(CtrlFlags::SOLICITED) {
            request = request.solicited();
        }
        Ok(match self.form {
            Form::Inline => request.inline(inline),
            Form::Pieces(a, b) => {
                request.inline_pieces(&[&inline[..a], &inline[a..b], &inline[b..]])
            }
            Form::InPlace(max) => request.inline_with(max, |room| {
                assert_eq!(room.len(), max);
                room.fill(0xdd);
                room.iter_mut().zip(inline).for_each(|(to, from)| *to = *from);
                inline.len()
            }),
            Form::Buffer => return request.header(inline).buffer(buffer.unwrap()),
            // SAFETY: the scripted device never follows a gather list.
            Form::Raw => unsafe { request.header(inline).gather_raw(&self.list) },
        }?)
    }

    /// Checks that `wqe` is this request, and no more.
    pub(super) fn check(&self, wqe: &Wqe<'_>, has_cqe: bool) {
        let opcode = match (self.operation, self.immediate.is_some()) {
            (Operation::Send, false) => Opcode::SEND,
            (Operation::Send, true) => Opcode::SEND_IMM,
            (Operation::Write, false) => Opcode::RDMA_WRITE,
            (Operation::Write, true) => Opcode::RDMA_WRITE_IMM,
            (Operation::Read, _) => Opcode::RDMA_READ,
            (Operation::CompareSwap, _) => Opcode::ATOMIC_CS,
            (Operation::FetchAdd, _) => Opcode::ATOMIC_FA,
            _ => Opcode::NOP,
        };
        let flags = self.flags | if has_cqe { CtrlFlags::SIGNALED } else { CtrlFlags::empty() };
        let ctrl = wqe.ctrl;
        assert_eq!(
            (ctrl.opcode(), ctrl.flags, ctrl.imm.get()),
            (opcode, flags, self.immediate.unwrap_or(0))
        );
        assert_eq!((ctrl.opmod(), ctrl.signature, ctrl.dci_stream), (0, 0, [0; 2]));
        assert_eq!(
            (wqe.raddr, wqe.atomic),
            (self.raddr(), self.is_atomic().then_some(self.operands))
        );
        let inline = (!self.inline.is_empty()).then_some(Payload::Inline(&self.inline));
        let pointers = self.list.iter().filter(|sge| sge.len != 0);
        let pointers = pointers.map(|sge| DataSeg::new(sge.addr, sge.len, sge.lkey));
        let segments: Vec<_> = inline.into_iter().chain(pointers.map(Payload::Pointer)).collect();
        assert_eq!(wqe.segments().collect::<Vec<_>>(), segments);
        assert!(opcode != Opcode::NOP || ctrl.ds() == 1);
    }
}
