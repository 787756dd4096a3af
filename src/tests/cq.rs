//! A real poller, and the device's side of its ring.

use std::ops::Range;
use std::sync::Arc;

use mlx5_hwdefs::doorbell::{CQ_INDEX_MASK, DBREC_CQ_CONSUMER};
use mlx5_hwdefs::{Be16, Be32, CQE_BYTES, Cqe, CqeFormat, CqeOpcode, ErrCqe, MiniCqe, OpOwn};
use zerocopy::IntoBytes;

use super::books::Cause;
use super::plain::Plain;
use super::{Dice, plain};
use crate::hw::CqRing;
use crate::memory::Sge;
use crate::queue::{Accounting, Clock, CqShared, CqSpace, Poller, Source};
use crate::sys::os::Notifier;

pub(super) struct CqShape {
    pub(super) entries: u32,
    pub(super) entry_bytes: u32,
    pub(super) compressed: bool,
    pub(super) batch: u32,
    pub(super) accounting: Accounting,
    /// The first consumer index.
    pub(super) start: u64,
    pub(super) clock: Option<Clock>,
    pub(super) sleeper: Option<Arc<Notifier>>,
}

impl CqShape {
    pub(super) fn roll(dice: &mut Dice) -> Self {
        use Accounting::{Credits, Reserved, Unchecked};
        let (entry_bytes, compressed) = dice.pick(&[(64, false), (128, false), (64, true)]);
        Self {
            accounting: dice.pick(&[Reserved, Credits, Reserved, Credits, Reserved, Unchecked]),
            entries: dice.pick(&[32, 16, 16, 64]),
            entry_bytes,
            compressed,
            batch: dice.pick(&[4, 1, 7, 2, 8]),
            start: dice.before_wrap(&[0, 16, 24, 32]),
            clock: None,
            sleeper: None,
        }
    }

    /// The poller rounds its batch down to a power of two.
    pub(super) fn whole_batch(&self) -> u32 {
        1 << self.batch.ilog2()
    }

    /// All that the ring allows, so that a slip of one overruns it.
    pub(super) fn capacity(&self) -> u32 {
        self.entries - 1 - self.whole_batch()
    }
}

pub(super) struct Cq {
    pub(super) shared: Arc<CqShared>,
    pub(super) shape: CqShape,
    /// The ring, and the doorbell record.
    memory: Arc<[Plain; 2]>,
    pub(super) produced: u64,
    /// The entries that each compressed run took.
    runs: Vec<Range<u64>>,
}

impl Cq {
    pub(super) fn new(mut shape: CqShape) -> (Self, Poller) {
        let bytes = (shape.entries * shape.entry_bytes) as usize;
        let memory = Arc::new([Plain::new(bytes, 0), Plain::new(8, 0)]);
        // SAFETY: the shared part keeps the memory, and the poller the shared part.
        let (ring, record) = unsafe {
            let ring = CqRing::new(memory[0].ptr().as_ptr(), shape.entries, shape.entry_bytes);
            ring.unwrap().invalidate(0, shape.entries as usize);
            (ring.unwrap(), memory[1].record(DBREC_CQ_CONSUMER))
        };
        let source = Source::Ring {
            ring,
            is_compressed: shape.compressed,
            _memory: Box::new(memory.clone()),
        };
        let space = CqSpace::new(shape.capacity(), shape.accounting);
        let shared = Arc::new(CqShared::new(source, space, shape.sleeper.clone()));
        let mut poller = Poller::new(shared.clone(), Some(record), shape.batch, shape.clock.take());
        poller.start_at(shape.start);
        assert!(!shared.space.has_credits() || shared.space.take(shape.start));
        (Self { shared, produced: shape.start, shape, memory, runs: Vec::new() }, poller)
    }

    /// The entries that the doorbell record has not released.
    pub(super) fn unreleased(&self) -> u32 {
        let consumed = self.memory[1].word(DBREC_CQ_CONSUMER);
        assert!(consumed <= CQ_INDEX_MASK, "the consumer index has over 24 bits");
        (self.produced as u32).wrapping_sub(consumed) & CQ_INDEX_MASK
    }

    pub(super) fn released(&self) -> u64 {
        self.produced - u64::from(self.unreleased())
    }

    /// Checks what the poller shows between two polls, when it has `consumed` CQEs.
    pub(super) fn audit(&self, poller: &Poller, consumed: u64) {
        assert_eq!(
            (poller.consumed(), poller.entry_bytes() as u32),
            (consumed, self.shape.entry_bytes)
        );
        // A run leaves the ring whole.
        let run = self.runs.iter().rfind(|run| run.contains(&consumed));
        let released = self.released();
        match run {
            Some(run) => assert!(released == run.end || [released, consumed] == [run.start; 2]),
            None => assert_eq!(released, consumed),
        }
        if !self.shape.compressed {
            let had = [0, 1, self.shape.entries.into()].map(|more: u64| self.produced + more);
            assert_eq!(had.map(|cqes| self.shared.has_produced(cqes)), [true, false, false]);
        }
    }

    fn owner(&self) -> bool {
        self.produced / u64::from(self.shape.entries) % 2 == 1
    }

    fn offset(&self, index: u64) -> usize {
        (index % u64::from(self.shape.entries)) as usize * self.shape.entry_bytes as usize
    }

    /// Writes the next entry, with `half` before the CQE proper if there is room for it.
    pub(super) fn write(&mut self, mut cqe: Cqe, half: [u8; CQE_BYTES]) {
        let CqShape { entries, entry_bytes, .. } = self.shape;
        assert!(self.unreleased() < entries - 1, "the CQ is overrun");
        cqe.op_own = cqe.op_own.with_owner(self.owner());
        let entry = [half, cqe.to_bytes()].concat();
        self.memory[0]
            .write(self.offset(self.produced), &entry[entry.len() - entry_bytes as usize..]);
        self.produced += 1;
    }

    /// Writes a compressed run of messages with these lengths. `filler` pads its last array.
    pub(super) fn write_run(&mut self, title: Cqe, lens: &[u32], filler: u32) {
        let (start, len) = (self.produced, lens.len() as u32);
        assert!(self.unreleased() + len < self.shape.entries, "the CQ is overrun");
        for (first, lens) in (0..).step_by(8).zip(lens.chunks(8)) {
            let mini = |nth| MiniCqe::new(filler, lens.get(nth).copied().unwrap_or(filler));
            let array: [_; 8] = std::array::from_fn(mini);
            self.memory[0].write(self.offset(start + first.max(1)), array.as_bytes());
        }
        let op_own = title.op_own.with_format(CqeFormat::Compressed);
        self.write(Cqe { op_own, byte_cnt: Be32::new(len), ..title }, [0; CQE_BYTES]);
        self.produced = start + u64::from(len);
        self.runs.push(start..self.produced);
    }

    pub(super) fn write_error(&mut self, cqe: Cqe, (syndrome, vendor_syndrome): Cause) {
        let is_send = cqe.op_own.opcode() == CqeOpcode::REQ;
        let opcode = if is_send { CqeOpcode::REQ_ERR } else { CqeOpcode::RESP_ERR };
        // The format bits and the byte count of an error CQE are undefined, so it may look like a title.
        let op_own = OpOwn(opcode.0 << 4 | cqe.signature & 0xe);
        let byte_cnt = Be32::new(cqe.byte_cnt.get() % 8);
        let error = ErrCqe::from_bytes(Cqe { byte_cnt, ..cqe }.to_bytes());
        self.write(ErrCqe { syndrome, vendor_syndrome, op_own, ..error }.into(), [0; CQE_BYTES]);
    }

    /// Writes `data` to `list`, or if `scatters` and it fits into the CQE, and then the CQE.
    ///
    /// # Safety
    /// As for [`plain::scatter`].
    pub(super) unsafe fn deliver(&mut self, cqe: Cqe, list: &[Sge], data: &[u8], scatters: bool) {
        let (mut bytes, mut half) = (cqe.to_bytes(), [0xee; CQE_BYTES]);
        let format = match data.len() {
            len @ ..=32 if scatters => {
                bytes[..len].copy_from_slice(data);
                CqeFormat::Scatter32
            }
            len @ ..=64 if scatters && self.shape.entry_bytes == 128 => {
                half[..len].copy_from_slice(data);
                CqeFormat::Scatter64
            }
            _ => {
                // SAFETY: passed on to the caller.
                unsafe { plain::scatter(list, data) };
                CqeFormat::Plain
            }
        };
        let op_own = OpOwn::new(cqe.op_own.opcode(), format, cqe.op_own.solicited(), false);
        self.write(Cqe { op_own, ..Cqe::from_bytes(bytes) }, half);
    }
}

/// A CQE with noise in every field but these.
pub(super) fn noisy_cqe(dice: &mut Dice, opcode: CqeOpcode, qpn: u32, counter: u16) -> Cqe {
    let solicited = opcode != CqeOpcode::REQ && dice.noise().is_multiple_of(2);
    Cqe {
        sop_drop_qpn: Be32::new((dice.noise() as u32) << 24 | qpn),
        wqe_counter: Be16::new(counter),
        op_own: OpOwn::new(opcode, CqeFormat::Plain, solicited, false),
        ..Cqe::from_bytes(dice.bytes(CQE_BYTES).try_into().unwrap())
    }
}
