//! Random queues, and random things to do with them.

use mlx5_direct::{Operation, Sge};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::libmlx5::{MAX_BATCH, MAX_SGES, Route};

/// The bytes in each buffer, and in each entry of a list that the driver may follow.
pub(crate) const PART_BYTES: usize = 72;

#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) depth: usize,
    pub(crate) sges: usize,
    pub(crate) inline: usize,
    pub(crate) cqe_size: usize,
    pub(crate) has_srq: bool,
    /// Whether verbs makes the QP and we adopt it. Only such a QP has the `ibv_wr_*` calls.
    pub(crate) adopted: bool,
    /// Where datagrams go.
    pub(crate) route: Route,
    pub(crate) peer: (u32, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Inline,
    Pieces,
    InPlace,
    Buffers,
    Slices,
    Raw,
}

impl Form {
    pub(crate) fn is_inline(self) -> bool {
        matches!(self, Self::Inline | Self::Pieces | Self::InPlace)
    }
}

/// A send request, before it is cut down to the QP's limits.
#[derive(Clone, Debug)]
pub(crate) struct Send {
    pub(crate) operation: Operation,
    pub(crate) form: Form,
    pub(crate) signaled: bool,
    pub(crate) fence: bool,
    pub(crate) solicited: bool,
    pub(crate) immediate: Option<u32>,
    pub(crate) remote: (u64, u32),
    pub(crate) operands: (u64, u64),
    /// Only a raw gather list is used as it is. The other forms take just the lengths.
    pub(crate) list: Vec<Sge>,
}

/// What the device is to make of a CQE.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Report {
    /// Fills the data, and all the fields that nothing else sets.
    pub(crate) noise: u64,
    pub(crate) opcode: usize,
    pub(crate) len: usize,
    pub(crate) scatters: bool,
    /// Which of an SRQ's entries it names.
    pub(crate) entry: usize,
    /// The syndrome, and the vendor's.
    pub(crate) error: Option<(u8, u8)>,
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    /// Requests under one doorbell.
    Send {
        batch: Vec<Send>,
        chained: bool,
        through_wr: bool,
    },
    Complete(Report),
    /// Into buffers, or raw entries, of these lengths.
    Receive {
        lens: Vec<usize>,
        raw: bool,
    },
    Arrive(Report),
}

/// A random flow label, since with none libmlx5 draws a UDP port for each handle.
fn route() -> impl Strategy<Value = Route> {
    let fields = (1..1u32 << 20, 1..0xc000u16, 0..8u8, any::<([u8; 8], [u8; 2], bool)>());
    fields.prop_map(|(flow_label, lid, sl, (id, [traffic_class, hop_limit], has_grh))| {
        let gid = (0xfe80 << 112 | u128::from(u64::from_be_bytes(id))).to_be_bytes();
        Route { gid, flow_label, lid, has_grh, gid_index: 0, sl, traffic_class, hop_limit }
    })
}

prop_compose! {
    pub(crate) fn shape()(
        depth in select(&[1, 2, 3, 8, 13][..]),
        sges in 1..=MAX_SGES,
        inline in select(&[0, 12, 60, 220, 240][..]),
        cqe_size in select(&[64, 128][..]),
        (has_srq, adopted) in any::<(bool, bool)>(),
        route in route(),
        peer in (0..1u32 << 24, any::<u32>()),
    ) -> Shape {
        Shape { depth, sges, inline, cqe_size, has_srq, adopted, route, peer }
    }
}

fn sge() -> impl Strategy<Value = Sge> {
    let len = prop_oneof![1 => Just(0), 3 => 1..16u32, 3 => 1..80u32, 1 => 1..1000u32];
    (any::<u64>(), len, any::<u32>()).prop_map(|(addr, len, lkey)| Sge::new(addr, len, lkey))
}

prop_compose! {
    pub(crate) fn send(operations: &'static [Operation])(
        operation in select(operations),
        form in select(&[Form::Inline, Form::Pieces, Form::InPlace, Form::Buffers, Form::Slices, Form::Raw][..]),
        [signaled, fence, solicited] in any::<[bool; 3]>(),
        immediate in any::<Option<u32>>(),
        (addr, rkey) in (0..u64::MAX >> 4, any::<u32>()),
        operands in any::<(u64, u64)>(),
        list in vec(sge(), 0..=MAX_SGES),
    ) -> Send {
        let remote = (if matches!(operation, Operation::Write | Operation::Read) { addr << 3 | addr & 7 } else { addr << 3 }, rkey);
        Send { operation, form, signaled, fence, solicited, immediate, remote, operands, list }
    }
}

fn report() -> impl Strategy<Value = Report> {
    let fields =
        (any::<u64>(), 0..4usize, prop_oneof![0..=64usize, 0..300usize], any::<bool>(), 0..16usize);
    fields.prop_map(|(noise, opcode, len, scatters, entry)| Report {
        noise,
        opcode,
        len,
        scatters,
        entry,
        error: None,
    })
}

pub(crate) fn steps(operations: &'static [Operation]) -> impl Strategy<Value = Vec<Step>> {
    let batch = prop_oneof![vec(send(operations), 1), vec(send(operations), 1..=MAX_BATCH)];
    let step = prop_oneof![
        3 => (batch, any::<[bool; 2]>())
            .prop_map(|(batch, [chained, through_wr])| Step::Send { batch, chained, through_wr }),
        2 => report().prop_map(Step::Complete),
        2 => (vec(0..=PART_BYTES, 0..=MAX_SGES), any::<bool>())
            .prop_map(|(lens, raw)| Step::Receive { lens, raw }),
        2 => report().prop_map(Step::Arrive),
    ];
    vec(step, 1..150)
}
