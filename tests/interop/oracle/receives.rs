//! The same receives through both drivers, and the bytes that they leave.

use mlx5_direct::{Buffer, Sge};
use mlx5_hwdefs::{Be16, Be32, CqeOpcode, DS_BYTES, GRH_BYTES, SrqNextSeg};

use super::libmlx5::{Rings, SHIM};
use super::ours::Subject;
use super::rig::{Rig, assert_same, contents, run_and_undo};
use super::script::{PART_BYTES, Report};

struct Outstanding {
    id: u64,
    list: Vec<Sge>,
    /// Its entry with libmlx5, and with us.
    entries: [u16; 2],
}

pub(crate) struct Receives {
    outstanding: Vec<Outstanding>,
    pub(crate) posted: usize,
    /// The entry that a device would read next, with libmlx5 and with us.
    next: [u16; 2],
    /// libmlx5 keeps an SRQ's free list in the ring, so it needs a copy of its own.
    upstream_ring: Vec<u8>,
}

impl Receives {
    pub(crate) fn new(rings: &Rings) -> Self {
        Self { outstanding: Vec::new(), posted: 0, next: [0; 2], upstream_ring: rings.rq.read() }
    }
}

impl<T: Subject> Rig<T> {
    /// Runs `act` on libmlx5's copy of the SRQ, if there is one.
    pub(crate) fn on_upstream_ring(&mut self, act: impl FnOnce()) {
        if self.srq.is_none() {
            return act();
        }
        let (ring, copy) = (self.rings.rq, &mut self.receives.upstream_ring);
        let act = || {
            ring.write(0, copy);
            act();
        };
        *copy = run_and_undo(&[ring], act).remove(0);
    }

    pub(crate) fn receive(&mut self, lens: &[usize], raw: bool) {
        if self.receives.outstanding.len() == self.shape.depth {
            self.arrive(Report { entry: self.cqes, ..Report::default() });
        }
        let (id, mut lens) = (self.next_id(), lens[..lens.len().min(self.shape.sges)].to_vec());
        if self.is_datagram() {
            lens.splice(..lens.len().min(1), [PART_BYTES]);
        }
        let buffers =
            (!raw && !lens.is_empty()).then(|| self.take_buffers(&vec![PART_BYTES; lens.len()]));
        let list = match &buffers {
            Some(buffers) => buffers.list().map(Buffer::sge).collect(),
            None => self.ranges(&lens),
        };
        // Difference 3: on an SRQ, libmlx5 would write an empty entry, which means 2 GiB.
        let mut upstream_list = list.clone();
        upstream_list.retain(|sge| sge.len != 0 || self.srq.is_none());

        let (areas, qp) =
            ([self.rings.rq, self.rings.qp_record, self.rings.srq_record], self.qp.as_raw());
        let (first, count) = (upstream_list.as_ptr(), upstream_list.len() as i32);
        // SAFETY: the list is alive.
        let post = || assert_eq!(unsafe { (SHIM.post_recv)(qp, id, first, count) }, 0);
        let theirs = run_and_undo(&areas, || self.on_upstream_ring(post));
        // SAFETY: the region outlives the queues.
        unsafe {
            match (&mut self.srq, buffers) {
                (Some(srq), Some(buffers)) => srq.receive(id, buffers).unwrap(),
                (Some(srq), None) => srq.receive_raw(id, &list).unwrap(),
                (None, Some(buffers)) => self.qp.receive(id, buffers).unwrap(),
                (None, None) => self.qp.receive_raw(id, &list).unwrap(),
            }
        }
        let ours = contents(&areas);
        assert_same("the doorbell record", &ours[1..].concat(), &theirs[1..].concat());

        let Receives { outstanding, posted, next, upstream_ring } = &mut self.receives;
        let (entries, stride) = (*next, self.rings.rq_stride);
        *posted += 1;
        if self.srq.is_none() {
            assert_same("the receive ring", &ours[0], &theirs[0]);
            *next = [*posted as u16; 2];
        } else {
            // Difference 4: once entries have been freed, each links them in its own order.
            if *posted == outstanding.len() + 1 {
                assert_same(
                    "the SRQ",
                    &ours[0][..*posted * stride],
                    &upstream_ring[..*posted * stride],
                );
            }
            let used = (stride / DS_BYTES).min(upstream_list.len() + 2) * DS_BYTES;
            let [theirs, ours] = [(&*upstream_ring, 0), (&ours[0], 1)].map(|(ring, side)| {
                let mut entry = ring[usize::from(entries[side]) * stride..][..used].to_vec();
                next[side] =
                    SrqNextSeg::from_bytes(*entry.first_chunk().unwrap()).next_wqe_index.get();
                entry[2..4].fill(0);
                entry
            });
            assert_same("the SRQ entry", &ours, &theirs);
        }
        outstanding.push(Outstanding { id, list, entries });
    }

    /// Completes or fails the oldest receive, or any of an SRQ.
    pub(crate) fn arrive(&mut self, report: Report) {
        let outstanding = &mut self.receives.outstanding;
        let Some(any) = report.entry.checked_rem(outstanding.len()) else { return };
        let Outstanding { id, list, entries } =
            outstanding.remove(if self.srq.is_some() { any } else { 0 });
        use CqeOpcode as Op;
        let opcodes = [Op::RESP_SEND, Op::RESP_SEND_IMM, Op::RESP_SEND_INVAL, Op::RESP_WRITE_IMM];
        let (opcode, least) = match self.is_datagram() {
            true => (opcodes[report.opcode % 2], GRH_BYTES),
            false => (opcodes[report.opcode], 0),
        };
        let is_write = opcode == Op::RESP_WRITE_IMM;
        let room =
            if is_write { usize::MAX } else { list.iter().map(|sge| sge.len as usize).sum() };
        let (len, mut cqe) = (report.len.clamp(least, room), self.cqe(report, opcode));
        cqe.byte_cnt = Be32::new(len as u32);
        let cqes = entries.map(|entry| mlx5_hwdefs::Cqe { wqe_counter: Be16::new(entry), ..cqe });
        let scatters = report.scatters && !is_write && !self.is_datagram();
        self.poll_both(report, cqes, scatters.then_some((&list, len)), id, true);
    }
}
