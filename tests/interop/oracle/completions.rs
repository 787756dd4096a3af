//! The same CQE through `ibv_poll_cq` and through our poller.

use mlx5_direct::{Completion, Operation, Sge, Status};
use mlx5_hwdefs::{Be32, CQE_BYTES, Cqe, CqeFormat, CqeOpcode, ErrCqe, GRH_BYTES, OpOwn, Syndrome};
use mlx5_testkit::pattern;

use super::libmlx5::{self, Area, SHIM};
use super::ours::Subject;
use super::rig::{Rig, assert_same, contents, run_and_undo};
use super::script::Report;

/// What both can say of a completion, in the numbers of verbs.
#[derive(Debug, PartialEq, Eq)]
enum Seen {
    Failed { status: u32, vendor: u32 },
    Sent { opcode: u32 },
    Fetched { opcode: u32, len: usize },
    Received { opcode: u32, len: usize, immediate: Option<u32>, sender: Option<[u32; 5]> },
}

impl Seen {
    fn from_upstream(wc: &libmlx5::Completion, is_datagram: bool) -> Self {
        let (opcode, len) = (wc.opcode, wc.len as usize);
        match opcode {
            _ if wc.status != 0 => Self::Failed { status: wc.status, vendor: wc.vendor },
            0 | 1 => Self::Sent { opcode },
            2..=4 => Self::Fetched { opcode, len },
            _ => Self::Received {
                opcode,
                len: len - usize::from(is_datagram) * GRH_BYTES,
                immediate: (wc.has_immediate != 0).then_some(wc.immediate),
                sender: is_datagram.then_some(wc.sender),
            },
        }
    }

    fn from_ours(completion: &Completion) -> Self {
        use Operation::*;
        let len = match completion.result() {
            Ok(len) => len,
            Err(failure) => {
                let (status, vendor) = (status(failure.status()), failure.vendor_syndrome().into());
                return Self::Failed { status, vendor };
            }
        };
        let sender = completion.sender().map(|from| {
            let (sl, path_bits) = (from.service_level.into(), from.path_bits.into());
            [from.qpn, from.lid.into(), sl, path_bits, from.has_grh.into()]
        });
        let immediate = completion.immediate();
        // `enum ibv_wc_opcode`.
        match completion.operation() {
            Send => Self::Sent { opcode: 0 },
            Write => Self::Sent { opcode: 1 },
            Read => Self::Fetched { opcode: 2, len },
            CompareSwap => Self::Fetched { opcode: 3, len },
            FetchAdd => Self::Fetched { opcode: 4, len },
            Receive => Self::Received { opcode: 128, len, immediate, sender },
            ReceiveWrite => Self::Received { opcode: 129, len, immediate, sender },
            operation => panic!("{operation} was never posted"),
        }
    }
}

/// `enum ibv_wc_status`.
fn status(status: Status) -> u32 {
    match status {
        Status::LocalLength => 1,
        Status::LocalQpOperation => 2,
        Status::LocalProtection => 4,
        Status::Flushed => 5,
        Status::MemoryWindowBind => 6,
        Status::BadResponse => 7,
        Status::LocalAccess => 8,
        Status::RemoteInvalidRequest => 9,
        Status::RemoteAccess => 10,
        Status::RemoteOperation => 11,
        Status::RetryExceeded => 12,
        Status::RnrRetryExceeded => 13,
        Status::RemoteAborted => 16,
        Status::General => 21,
        _ => panic!("{status:?} is new"),
    }
}

impl<T: Subject> Rig<T> {
    /// A CQE of this QP with noise in its other fields.
    pub(crate) fn cqe(&self, report: Report, opcode: CqeOpcode) -> Cqe {
        let solicited = opcode != CqeOpcode::REQ && report.noise & 1 == 1;
        Cqe {
            // libmlx5 finds the QP by its user index, and this is the context's only one.
            srqn_uidx: Be32::new(0),
            app: 0,
            sop_drop_qpn: Be32::new(self.qp.qpn()),
            op_own: OpOwn::new(opcode, CqeFormat::Plain, solicited, false),
            ..Cqe::from_bytes(pattern(report.noise, CQE_BYTES).try_into().unwrap())
        }
    }

    /// Writes the next entry of the CQ, with `data` in it.
    fn produce(&self, mut cqe: Cqe, data: Option<&[u8]>, error: Option<(u8, u8)>) {
        let (stride, mut opcode) = (self.rings.cq_stride, cqe.op_own.opcode());
        if let Some((syndrome, vendor_syndrome)) = error {
            opcode =
                if opcode == CqeOpcode::REQ { CqeOpcode::REQ_ERR } else { CqeOpcode::RESP_ERR };
            let (syndrome, rest) = (Syndrome(syndrome), ErrCqe::from_bytes(cqe.to_bytes()));
            cqe = ErrCqe { syndrome, vendor_syndrome, ..rest }.into();
        }
        let (format, offset) = match data.map(<[u8]>::len) {
            None => (CqeFormat::Plain, 0),
            Some(..=32) => (CqeFormat::Scatter32, stride - CQE_BYTES),
            Some(_) => (CqeFormat::Scatter64, 0),
        };
        let (pass, start) =
            (self.cqes * stride / self.rings.cq.len, self.cqes * stride % self.rings.cq.len);
        cqe.op_own = OpOwn::new(opcode, format, cqe.op_own.solicited(), pass % 2 == 1);
        self.rings.cq.write(start + stride - CQE_BYTES, &cqe.to_bytes());
        self.rings.cq.write(start + offset, data.unwrap_or_default());
    }

    /// Has libmlx5 poll the first CQE and us the second. They differ only in an SRQ's entry.
    /// `scatter` has a list and a length, for data to go inside the CQE if it fits.
    pub(crate) fn poll_both(
        &mut self,
        report: Report,
        cqes: [Cqe; 2],
        scatter: Option<(&[Sge], usize)>,
        id: u64,
        is_reported: bool,
    ) {
        let stride = self.rings.cq_stride;
        let scatter = scatter.filter(|&(_, len)| len <= stride / 2 && report.error.is_none());
        let data = scatter.map(|(_, len)| pattern(!report.noise, len));
        let list = scatter.map_or(&[][..], |(list, _)| list);
        // SAFETY: the list is posted, or once polled in the rig's hands.
        let mut areas: Vec<_> = list.iter().map(|sge| unsafe { Area::of(sge) }).collect();
        areas.iter().for_each(|area| area.write(0, &vec![0xee; area.len]));
        areas.push(self.rings.cq_record);

        self.produce(cqes[0], data.as_deref(), report.error);
        let (qp, mut wc) = (self.qp.as_raw(), libmlx5::Completion::default());
        // SAFETY: the QP is alive.
        let poll = || assert_eq!(unsafe { (SHIM.poll)(qp, &mut wc) }, 1);
        let mut theirs = run_and_undo(&areas, || self.on_upstream_ring(poll));
        assert_eq!((wc.id, wc.qpn), (id, self.qp.qpn()));

        self.produce(cqes[1], data.as_deref(), report.error);
        let (mut seen, mut has_buffer) = (None, false);
        self.cq.poll(|completion| {
            // The others only bring back the buffers of unsignalled requests.
            assert!(completion.id() == id || completion.buffer().is_some());
            if completion.id() == id {
                assert_eq!(completion.qpn(), wc.qpn);
                (seen, has_buffer) =
                    (Some(Seen::from_ours(&completion)), completion.buffer().is_some());
            }
            self.buffers
                .extend(completion.into_buffer().into_iter().flat_map(|list| list.into_list()));
        });
        self.cqes += 1;
        let is_shown = is_reported || has_buffer || report.error.is_some();
        assert_eq!(seen, is_shown.then(|| Seen::from_upstream(&wc, self.is_datagram())));

        let mut ours = contents(&areas);
        assert_same("the CQ's doorbell record", &ours.pop().unwrap(), &theirs.pop().unwrap());
        let (ours, mut expected) = (ours.concat(), data.unwrap_or_default());
        expected.resize(ours.len(), 0xee);
        assert_eq!(ours, expected, "data from inside the CQE");
        // Until rdma-core 64, libmlx5 takes a reply from the wrong half of a 128-byte entry.
        if cqes[0].op_own.opcode() != CqeOpcode::REQ || stride == CQE_BYTES {
            assert_same("data from inside the CQE", &ours, &theirs.concat());
        }
    }
}
