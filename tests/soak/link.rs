//! One connection of the soak: its traffic, its faults and its end.

use std::time::Duration;

use mlx5_direct::{
    Buffer, Operation, PostError, QpState, QueuePair, Rc, Region, RemoteRegion, Shared,
};
use mlx5_emulator::Fault;
use mlx5_testkit::driver::{Variant, connect};

use super::flow::{Data, Flow, Request, offset};
use super::{Common, MAX_LEN, one_in};

const MAX_INLINE: usize = 128;
/// A target holds a word for atomics, and then what was last written.
const WORD_BYTES: u64 = 8;

/// A QP, and the memory that it works on at its peer.
struct Side {
    qp: QueuePair<Rc>,
    target: Region<Shared>,
    flow: usize,
    word: u64,
    written: (u32, usize),
    /// A resent READ runs again, so a write must wait for those before it.
    needs_fence: bool,
}

pub(super) struct Link {
    sides: [Side; 2],
    is_doomed: bool,
}

impl Link {
    pub(super) fn new(common: &mut Common) -> Self {
        let sides = [(); 2].map(|()| {
            let Common { rig, rng, cqs, srq, .. } = common;
            let builder =
                rig.pd.rc(&cqs[rng.usize(..3)]).send_sges(2).recv_sges(2).max_inline(MAX_INLINE);
            let builder = builder.send_depth(1 + rng.usize(..40)).recv_depth(1 + rng.usize(..24));
            let builder = builder.blueflame(rng.bool()).scatter_to_cqe(rng.bool());
            // The emulator's clock is exact, and the guest's is at the mercy of its host.
            let builder =
                builder.ack_timeout(if rig.variant == Variant::SoftRoce { 18 } else { 8 });
            let builder = match srq {
                Some(srq) if one_in(rng, 4) => builder.srq(srq),
                _ => builder.recv_cq(&cqs[rng.usize(..2)]),
            };
            let (qp, target) =
                (builder.build().unwrap(), rig.target(WORD_BYTES as usize + MAX_LEN));
            Side { qp, target, flow: 0, word: 0, written: (0, 0), needs_fence: false }
        });
        let mut link = Self { sides, is_doomed: false };
        link.connect(common);
        link
    }

    fn connect(&mut self, common: &mut Common) {
        let [a, b] = &mut self.sides;
        connect(&mut a.qp, &mut b.qp);
        let qpns = self.sides.each_ref().map(|side| side.qp.qpn());
        for (side, peer) in self.sides.iter_mut().zip([qpns[1], qpns[0]]) {
            side.target.write(0, &[0; WORD_BYTES as usize]).unwrap();
            (side.flow, side.word, side.written) = (common.model.flows.len(), 0, (0, 0));
            common.model.flows.push(Flow::new(side.qp.qpn(), peer));
        }
        self.is_doomed = false;
    }

    pub(super) fn is_doomed(&self) -> bool {
        self.is_doomed
    }

    pub(super) fn refill(&mut self, common: &mut Common) {
        let Common { model, pool, srq, .. } = common;
        let mut receives = std::iter::repeat_with(|| {
            let mut buffer = pool.get().unwrap();
            buffer.link(pool.get().unwrap());
            model.next_receive += 1;
            model.receives.insert(model.next_receive);
            (model.next_receive, buffer)
        });
        for Side { qp, .. } in &mut self.sides {
            if qp.limits().recv_depth == 0 {
                srq.as_mut().unwrap().refill(&mut receives).unwrap();
            } else if qp.state() == QpState::Ready {
                qp.refill(&mut receives).unwrap();
            }
        }
    }

    /// Posts a burst from one side.
    pub(super) fn post(&mut self, common: &mut Common) {
        let side = &mut self.sides[common.rng.usize(..2)];
        for _ in 0..=common.rng.usize(..8) {
            match side.post(common, side.target.remote()) {
                Err(PostError::WrongState(QpState::Failed)) if self.is_doomed => {}
                Err(error) => assert!(error.is_retryable(), "{error}"),
                Ok(()) => {}
            }
        }
        // Credits come back only from what has been rung.
        if !one_in(&mut common.rng, 8) || side.qp.send_free() == 0 {
            side.qp.ring();
        }
    }

    pub(super) fn strike(&mut self, common: &mut Common) {
        common.model.tally.faults += 1;
        let (which, is_emulated) = (common.rng.usize(..2), common.rig.variant != Variant::SoftRoce);
        let qpn = self.sides[which].qp.qpn();
        let kind = common.rng.usize(..if is_emulated { 7 } else { 3 });
        if kind == 6 {
            let faults = [
                Fault::Lose,
                Fault::LoseAck,
                Fault::Duplicate,
                Fault::Delay(Duration::from_millis(1)),
            ];
            return common.rig.nic().inject(qpn, 0, faults[common.rng.usize(..faults.len())]);
        }
        self.doom(common);
        let side = &mut self.sides[which];
        match kind {
            0 => self.renew(common),
            1 => side.qp.abort().unwrap(),
            2 | 3 => {
                // The next request that reaches for the peer's memory fails, if there is room for it.
                let real = side.target.remote();
                let _ = side.post(common, RemoteRegion::new(real.addr(), real.len(), !real.rkey()));
                side.qp.ring();
            }
            _ => common.rig.nic().fail_qp(qpn),
        }
    }

    fn doom(&mut self, common: &mut Common) {
        self.is_doomed = true;
        self.sides.iter().for_each(|side| common.model.flows[side.flow].is_doomed = true);
    }

    /// Resets or drops both QPs with their work in flight, and connects again.
    pub(super) fn renew(&mut self, common: &mut Common) {
        if common.rng.bool() {
            self.sides.iter_mut().for_each(|side| side.qp.reset().unwrap());
            self.connect(common);
            common.model.tally.resets += 1;
        } else {
            *self = Self::new(common);
            common.model.tally.rebuilds += 1;
        }
    }

    /// Pushes what is outstanding on, and returns whether all has completed and arrived.
    pub(super) fn wind_down(&mut self, common: &mut Common) -> bool {
        self.refill(common);
        self.sides.iter_mut().fold(true, |idle, Side { qp, flow, .. }| {
            assert!(qp.signal_tail().err().is_none_or(|error| error.is_retryable()));
            idle && qp.send_outstanding() == 0 && common.model.flows[*flow].is_delivered()
        })
    }
}

impl Side {
    /// Posts one random request, and tells the model if it was accepted.
    fn post(&mut self, common: &mut Common, remote: RemoteRegion) -> Result<(), PostError> {
        let (serial, rng) = (common.model.next_serial(), &mut common.rng);
        let mut request = Request {
            serial,
            operation: Operation::Nop,
            len: 0,
            is_signaled: one_in(rng, 4),
            has_buffer: false,
            has_immediate: false,
            reply: Data::None,
        };
        match rng.usize(..16) {
            0..6 => self.message(common, &mut request, None)?,
            6..11 => self.message(common, &mut request, Some(remote.at(WORD_BYTES)))?,
            11..13 => self.read(common, &mut request, remote.at(WORD_BYTES))?,
            13..15 => self.atomic(common, &mut request, remote)?,
            _ => label(self.qp.nop(), &request).post()?,
        }
        common.model.post(self.flow, request);
        Ok(())
    }

    /// A SEND, or with `remote` a WRITE.
    fn message(
        &mut self,
        common: &mut Common,
        request: &mut Request,
        remote: Option<RemoteRegion>,
    ) -> Result<(), PostError> {
        let Common { rng, pool, source, .. } = common;
        let (form, name) = (rng.usize(..4), request.serial.to_ne_bytes());
        request.has_immediate = one_in(rng, 3);
        let header = if remote.is_none() && !request.has_immediate { &name[..] } else { &[] };
        let len = rng.usize(..if form < 2 { MAX_INLINE } else { MAX_LEN } - header.len() + 1);
        let (start, middle) = (offset(request.serial), offset(request.serial) + len / 2);
        let (front, back) = (&source[start..middle], &source[middle..start + len]);
        request.operation = if remote.is_some() { Operation::Write } else { Operation::Send };
        (request.len, request.has_buffer) = (header.len() + len, form == 3);

        let builder = match remote {
            Some(remote) if self.needs_fence => self.qp.write(remote).fence(),
            Some(remote) => self.qp.write(remote),
            None => self.qp.send(),
        };
        let builder = label(builder, request);
        let builder =
            if request.has_immediate { builder.immediate(request.serial) } else { builder };
        match form {
            0 => builder.inline_pieces(&[header, front, back])?,
            1 => builder.inline_with(request.len, |room| {
                room[..header.len()].copy_from_slice(header);
                room[header.len()..].copy_from_slice(&source[start..start + len]);
                room.len()
            })?,
            2 => builder
                .header(header)
                .gather(&[source.slice(start..middle)?, source.slice(middle..start + len)?])?,
            _ => {
                let [mut first, second] = [front, back].map(|part| {
                    let mut buffer = pool.get().unwrap();
                    buffer.extend_from_slice(part).unwrap();
                    buffer
                });
                first.link(second);
                builder.header(header).buffer(first).map_err(|refused| refused.error())?;
            }
        }
        if remote.is_some() {
            (self.written, self.needs_fence) = ((request.serial, len), false);
        }
        Ok(())
    }

    /// Reads back the last write.
    fn read(
        &mut self,
        common: &mut Common,
        request: &mut Request,
        remote: RemoteRegion,
    ) -> Result<(), PostError> {
        let ((serial, len), mut buffer): (_, Buffer) = (self.written, common.pool.get().unwrap());
        buffer.link(common.pool.get().unwrap());
        let reply = Data::Source(serial, len);
        *request = Request { operation: Operation::Read, len, has_buffer: true, reply, ..*request };
        // Soft-RoCE hangs if it must resend a fenced request after a later READ has left. It loses
        // no packet here, and so runs no READ twice.
        self.needs_fence = common.rig.variant != Variant::SoftRoce;
        label(self.qp.read(remote), request)
            .into_buffer(buffer, len)
            .map_err(|refused| refused.error())
    }

    fn atomic(
        &mut self,
        common: &mut Common,
        request: &mut Request,
        remote: RemoteRegion,
    ) -> Result<(), PostError> {
        let (old, value) = (self.word, u64::from(request.serial));
        let (operation, builder, new) = match common.rng.usize(..3) {
            0 => (Operation::CompareSwap, self.qp.compare_swap(remote, old, value), value),
            1 => (Operation::CompareSwap, self.qp.compare_swap(remote, !old, value), old),
            _ => (Operation::FetchAdd, self.qp.fetch_add(remote, value), old + value),
        };
        *request =
            Request { operation, len: 8, has_buffer: true, reply: Data::Word(old), ..*request };
        let posted = label(builder, request).into_buffer(common.pool.get().unwrap());
        posted.map(|()| self.word = new).map_err(|refused| refused.error())
    }
}

fn label<'q, K>(
    builder: mlx5_direct::Request<'q, K>,
    request: &Request,
) -> mlx5_direct::Request<'q, K> {
    let id = request.serial.into();
    if request.is_signaled { builder.signaled(id) } else { builder.id(id) }
}
