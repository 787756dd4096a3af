//! The same requests through both drivers, and the bytes that they leave.

use std::ops::Range;
use std::ptr;

use mlx5_direct::Operation::{self, CompareSwap, FetchAdd, Read, Write};
use mlx5_direct::{Buffer, Destination, Refused, Region, Request, Sge, Shared};
use mlx5_hwdefs::{Be16, Be32, CqeOpcode, CtrlSeg, DS_BYTES, Opcode, WQEBB_BYTES};
use mlx5_testkit::pattern;
use mlx5_testkit::verbs::{flag, op};

use super::libmlx5::{self, SHIM};
use super::ours::{Starter, Subject};
use super::rig::{Rig, assert_same, contents, run_and_undo};
use super::script::{Form, PART_BYTES, Report, Send};

/// A request within the QP's limits, with its memory.
struct Prepared {
    send: Send,
    id: u64,
    /// Whether it gets a CQE, asked for or not.
    has_cqe: bool,
    inline: Vec<u8>,
    buffers: Option<Buffer>,
}

pub(crate) struct Outstanding {
    send: Send,
    id: u64,
    has_cqe: bool,
    counter: u16,
    opcode: Opcode,
}

fn has_reply(operation: Operation) -> bool {
    matches!(operation, Read | CompareSwap | FetchAdd)
}

/// The value of `enum ibv_wr_opcode`.
pub(crate) fn wr_opcode(operation: Operation, has_immediate: bool) -> u64 {
    match (operation, has_immediate) {
        (Read, _) => op::READ,
        (CompareSwap, _) => op::COMPARE_SWAP,
        (FetchAdd, _) => op::FETCH_ADD,
        (Write, false) => op::WRITE,
        (Write, true) => op::WRITE_IMM,
        (_, false) => op::SEND,
        (_, true) => op::SEND_IMM,
    }
}

impl Prepared {
    fn for_libmlx5(&self, ah: libmlx5::Handle, (remote_qpn, qkey): (u32, u32)) -> libmlx5::Request {
        let Send { immediate, remote, operands, ref list, .. } = self.send;
        let flags = [
            (self.send.fence, flag::FENCE),
            (self.has_cqe, flag::SIGNALED),
            (self.send.solicited, flag::SOLICITED),
            (self.send.form.is_inline(), flag::INLINE),
        ];
        libmlx5::Request {
            id: self.id,
            remote_addr: remote.0,
            compare_add: operands.0,
            swap: operands.1,
            ah,
            opcode: wr_opcode(self.send.operation, immediate.is_some()) as u32,
            flags: flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| *flag as u32).sum(),
            immediate: immediate.unwrap_or(0),
            rkey: remote.1,
            remote_qpn,
            qkey,
            count: list.len() as u32,
            list: std::array::from_fn(|i| list.get(i).copied().unwrap_or(Sge::new(0, 0, 0))),
        }
    }

    fn flagged<'q, K>(&self, request: Request<'q, K>) -> Request<'q, K> {
        let request = if self.send.fence { request.fence() } else { request };
        if self.send.signaled { request.signaled(self.id) } else { request.id(self.id) }
    }

    fn post(
        &mut self,
        qp: &mut dyn Starter,
        to: &Destination,
        region: &Region<Shared>,
    ) -> Result<(), Refused> {
        let (buffers, send @ Send { list, form, .. }) = (self.buffers.take(), &self.send);
        let ranges = list.iter().map(|sge| {
            let start = (sge.addr - region.iova()) as usize;
            start..start + sge.len as usize
        });
        if send.operation == Read {
            let request = self.flagged(qp.fetch(send));
            return match (buffers, form) {
                (Some(buffers), _) => request.into_buffer(buffers, send.len()),
                // SAFETY: the region outlives the QP.
                (_, Form::Raw) => Ok(unsafe { request.scatter_raw(list) }?),
                _ => Ok(request
                    .scatter(&ranges.map(|r| region.sink(r)).collect::<Result<Vec<_>, _>>()?)?),
            };
        }
        if has_reply(send.operation) {
            let request = self.flagged(qp.atomic(send));
            return match buffers {
                Some(buffer) => request.into_buffer(buffer),
                // SAFETY: as above.
                None => Ok(unsafe { request.into_raw(list[0].addr, list[0].lkey) }?),
            };
        }
        let mut request = self.flagged(qp.message(send, to));
        if let Some(immediate) = send.immediate {
            request = request.immediate(immediate);
        }
        if send.solicited {
            request = request.solicited();
        }
        let mut inline = &self.inline[..];
        Ok(match form {
            Form::Inline => request.inline(inline),
            Form::Pieces => {
                let pieces = list.iter().map(|sge| inline.split_off(..sge.len as usize).unwrap());
                request.inline_pieces(&pieces.collect::<Vec<_>>())
            }
            Form::InPlace => request.inline_with(inline.len(), |room| {
                room.copy_from_slice(inline);
                room.len()
            }),
            Form::Buffers => return request.buffer(buffers.unwrap()),
            Form::Slices => {
                request.gather(&ranges.map(|r| region.slice(r)).collect::<Result<Vec<_>, _>>()?)
            }
            // SAFETY: the paused device never follows the list.
            Form::Raw => unsafe { request.gather_raw(list) },
        }?)
    }
}

impl Send {
    fn len(&self) -> usize {
        self.list.iter().map(|sge| sge.len as usize).sum()
    }
}

impl<T: Subject> Rig<T> {
    fn prepare(&mut self, send: &Send) -> Prepared {
        let (mut send, id, mut inline, mut buffers) = (send.clone(), self.next_id(), vec![], None);
        let has_reply = has_reply(send.operation);
        send.list.truncate(self.shape.sges);
        let mut lens: Vec<_> =
            send.list.iter().map(|sge| PART_BYTES.min(sge.len as usize)).collect();
        if has_reply {
            (send.immediate, send.solicited) = (None, false);
            send.form = if send.form.is_inline() { Form::Buffers } else { send.form };
        }
        if has_reply && send.operation != Read {
            lens = vec![8];
        }
        match send.form {
            form if form.is_inline() => {
                inline = pattern(send.operands.0, send.len().min(self.shape.inline));
                let mut rest = &inline[..];
                for sge in &mut send.list {
                    let piece = rest.split_off(..rest.len().min(sge.len as usize)).unwrap();
                    *sge =
                        Sge::new(piece.as_ptr().expose_provenance() as u64, piece.len() as u32, 0);
                }
            }
            Form::Buffers => {
                lens.resize(lens.len().max(1), 0);
                if has_reply {
                    // A reply fills each buffer before it goes on to the next.
                    lens.iter_mut().rev().skip(1).for_each(|len| *len = PART_BYTES);
                }
                send.list =
                    buffers.insert(self.take_buffers(&lens)).list().map(Buffer::sge).collect();
            }
            Form::Raw if !has_reply => {}
            _ => send.list = self.ranges(&lens),
        }
        // libmlx5 is asked for the signals that we add by ourselves.
        self.unsignaled += 1;
        let has_cqe = send.signaled
            || self.unsignaled >= self.shape.depth.div_ceil(2)
            || has_reply && self.shape.adopted;
        self.unsignaled *= usize::from(!has_cqe);
        Prepared { send, id, has_cqe, inline, buffers }
    }

    /// Posts as much of `batch` as completions can make room for, through each driver in turn.
    pub(crate) fn send(&mut self, batch: &[Send], chained: bool, through_wr: bool) {
        while self.qp.send_free() < batch.len() && self.sends.iter().any(|sent| sent.has_cqe) {
            self.complete(Report::default());
        }
        let room = self.qp.send_free();
        let mut batch: Vec<_> = batch.iter().take(room).map(|send| self.prepare(send)).collect();
        let ah = if self.is_datagram() { self.ah } else { ptr::null_mut() };
        let requests: Vec<_> =
            batch.iter().map(|next| next.for_libmlx5(ah, self.shape.peer)).collect();
        assert!((1..=libmlx5::MAX_BATCH).contains(&requests.len()));

        let areas = [self.rings.sq, self.rings.register, self.rings.qp_record];
        let (old_ring, old_register) = (self.rings.sq.read(), self.rings.register.read());
        let (raw, through_wr) = (self.qp.as_raw(), through_wr && self.shape.adopted);
        let post = if through_wr { SHIM.wr } else { SHIM.post_send };
        // SAFETY: the requests and their inline data are alive.
        let post = || assert_eq!(unsafe { post(raw, requests.as_ptr(), requests.len()) }, 0);
        let mut theirs = run_and_undo(&areas, post);
        let (to, region) = (&self.destination, &self.region);
        let mut build =
            |qp: &mut dyn Starter| batch.iter_mut().try_for_each(|next| next.post(qp, to, region));
        T::post(&mut self.qp, chained, &mut build).unwrap();
        self.qp.ring();
        let ours = contents(&areas);

        let [ring, register, record] = &mut theirs[..] else { unreachable!() };
        let is_alone = batch.len() == 1;
        for Prepared { send, id, has_cqe, inline, .. } in batch {
            let start = self.blocks * WQEBB_BYTES % ring.len();
            let ctrl = CtrlSeg::from_bytes(*ring[start..].first_chunk().unwrap());
            let end = ctrl.ds() * DS_BYTES;
            // Which half was rung, if the WQE may have been copied there.
            let half = (is_alone && register.len() > WQEBB_BYTES && end <= register.len() / 2)
                .then(|| self.doorbells % 2 * register.len() / 2);
            let padding = inline_padding(inline.len(), end);
            let is_fetch_add = send.operation == FetchAdd;
            // Difference 1: bytes that mean nothing, and that libmlx5 leaves as they are. We clear
            // them, but the padding of a staged WQE has leftovers of another.
            let unused = [
                Some(padding.clone()),
                is_fetch_add.then_some(40..48),
                (through_wr && send.immediate.is_none()).then_some(12..16),
            ];
            for byte in unused.into_iter().flatten().flatten() {
                let offset = (start + byte) % ring.len();
                assert_eq!(ring[offset], old_ring[offset], "libmlx5 wrote it");
                ring[offset] = if padding.contains(&byte) { ours[0][offset] } else { 0 };
                half.filter(|_| ctrl.ds() > 1).inspect(|half| register[half + byte] = ring[offset]);
            }
            if let Some(half) = half.filter(|_| ctrl.ds() == 1) {
                // Difference 2: a lone control segment goes by BlueFlame.
                let rest = half + 8..half + WQEBB_BYTES;
                assert_eq!(register[rest.clone()], old_register[rest.clone()]);
                register[rest].copy_from_slice(&ring[start + 8..start + WQEBB_BYTES]);
            }
            self.blocks += end.div_ceil(WQEBB_BYTES);
            let (counter, opcode) = (ctrl.index(), ctrl.opcode());
            self.sends.push_back(Outstanding { send, id, has_cqe, counter, opcode });
        }
        self.doorbells += 1;
        assert_same("the send ring", &ours[0], ring);
        assert_same("the register", &ours[1], register);
        assert_same("the doorbell record", &ours[2], record);
        assert_eq!(record[4..], u32::from(self.blocks as u16).to_be_bytes());
    }

    /// Completes the oldest request that has a CQE due, or fails the oldest of all.
    pub(crate) fn complete(&mut self, report: Report) {
        let is_next = |sent: &Outstanding| sent.has_cqe || report.error.is_some();
        let Some(earlier) = self.sends.iter().position(is_next) else { return };
        let Outstanding { send, id, counter, opcode, .. } =
            self.sends.drain(..=earlier).next_back().unwrap();
        let mut cqe = self.cqe(report, CqeOpcode::REQ);
        cqe.sop_drop_qpn = Be32::new(u32::from(opcode.0) << 24 | self.qp.qpn());
        cqe.wqe_counter = Be16::new(counter);
        if send.operation == Read {
            cqe.byte_cnt = Be32::new(send.len() as u32);
        }
        let scatters = report.scatters && self.shape.adopted && has_reply(send.operation);
        let data = scatters.then(|| (&send.list[..], send.len()));
        self.poll_both(report, [cqe; 2], data, id, send.signaled);
    }
}

/// The padding after `len` inline bytes, in a WQE that ends with them at `end`.
pub(crate) fn inline_padding(len: usize, end: usize) -> Range<usize> {
    if len == 0 { 0..0 } else { end - (len + 4).wrapping_neg() % DS_BYTES..end }
}
