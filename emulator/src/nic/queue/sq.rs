//! The send ring: fetching WQEs, checking their framing, and holding them until they retire.

use mlx5_hwdefs::doorbell::DBREC_SEND;
use mlx5_hwdefs::{
    CtrlSeg, DS_BYTES, DecodeError, EthSeg, MAX_DS, Opcode, Payload, Transport, WQEBB_BYTES, Wqe,
    WqeDump, wqebbs,
};

use super::Ring;
use crate::config::Config;
use crate::nic::memory::dma::{Dma, Extent, Unmapped};
use crate::nic::rules::{Breach, Checked, Rule, ensure};

/// Room for any WQE, joined if it wraps.
pub(crate) type WqeBuffer = [u8; wqebbs(MAX_DS) * WQEBB_BYTES];
pub(crate) const EMPTY_WQE: WqeBuffer = [0; size_of::<WqeBuffer>()];

/// The fence mode, in the flags of a control segment.
const FENCE_BITS: u8 = 0xe0;
/// The size of the largest READ, whatever that of other WQEs: 512 bytes.
const MAX_READ_DS: u32 = 32;
/// The size of a control segment and an address vector.
const DATAGRAM_DS: u32 = 4;

/// Indexes count WQEBBs from the QP's start and never wrap:
/// `retired <= executed <= fetched <= retired + ring.count`.
#[derive(Debug)]
pub(crate) struct SendQueue {
    qpn: u32,
    transport: Transport,
    ring: Ring,
    dbrec: Extent,
    /// The producer counter of a managed queue, which overrides the record.
    pub enabled: Option<u16>,
    /// The ring as each block was when it was published. The NIC runs these bytes.
    shadow: Vec<u8>,
    pub fetched: u64,
    pub executed: u64,
    retired: u64,
    /// Where the last UMR fetched ends.
    umr_end: u64,
    /// A doorbell has come that may be this queue's.
    pub doorbell_pending: bool,
    /// The last fetch read all that was published. A dying process loses its memory first.
    pub up_to_date: bool,
    /// The WQE that fails for a violation. No later one is checked.
    pub violation_at: Option<u64>,
    /// The rules that a WQE has broken and still run, one bit each. Each is reported once.
    tolerated: u32,
}

impl SendQueue {
    pub(crate) fn new(qpn: u32, transport: Transport, ring: Ring, dbrec: Extent) -> Self {
        Self {
            qpn,
            transport,
            ring,
            dbrec,
            enabled: None,
            shadow: vec![0; ring.memory.len as usize],
            fetched: 0,
            executed: 0,
            retired: 0,
            umr_end: 0,
            doorbell_pending: false,
            up_to_date: false,
            violation_at: None,
            tolerated: 0,
        }
    }

    pub(crate) fn blocks(&self) -> u64 {
        self.ring.count.into()
    }

    pub(crate) fn has_work(&self) -> bool {
        self.executed < self.fetched
    }

    fn offset(&self, index: u64) -> usize {
        (index & (self.blocks() - 1)) as usize * WQEBB_BYTES
    }

    /// The offsets and lengths in the ring of the blocks from `start` to `end`.
    fn spans(&self, start: u64, end: u64) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (offset, len) = (self.offset(start), (end - start) as usize * WQEBB_BYTES);
        let first = len.min(self.ring.memory.len as usize - offset);
        [(offset, first), (0, len - first)].into_iter().filter(|(_, len)| *len > 0)
    }

    pub(crate) fn ctrl(&self, index: u64) -> CtrlSeg {
        let bytes = self.shadow[self.offset(index)..].first_chunk();
        CtrlSeg::from_bytes(bytes.copied().unwrap_or_default())
    }

    /// Where the WQE at `index` ends. A malformed one is cut to what was published.
    pub(crate) fn end_of(&self, index: u64) -> u64 {
        self.fetched.min(index + wqebbs(self.ctrl(index).ds()).max(1) as u64)
    }

    /// The whole blocks of the WQE at `index`.
    pub(crate) fn wqe<'a>(&self, index: u64, buffer: &'a mut WqeBuffer) -> &'a [u8] {
        self.join(&self.shadow, index, buffer)
    }

    fn join<'a>(&self, ring: &[u8], index: u64, buffer: &'a mut WqeBuffer) -> &'a [u8] {
        let mut filled = 0;
        for (offset, len) in self.spans(index, self.end_of(index)) {
            buffer[filled..][..len].copy_from_slice(&ring[offset..][..len]);
            filled += len;
        }
        &buffer[..filled]
    }

    /// Reads the blocks from `start` to `end` into the same places of `copy`.
    fn read_into(
        &self,
        dma: &mut Dma,
        start: u64,
        end: u64,
        copy: &mut [u8],
    ) -> Result<(), Unmapped> {
        self.spans(start, end).try_for_each(|(offset, len)| {
            let blocks = self.ring.memory.slice(offset as u64, len as u64);
            dma.read_fresh(blocks, &mut copy[offset..][..len])
        })
    }

    /// A report on the WQE at `index`, or on the queue if that is where the fetched ones end.
    #[cold]
    pub(crate) fn violation(&self, rule: Rule, index: u64, mut detail: String) -> Breach {
        if index < self.fetched {
            let mut buffer = EMPTY_WQE;
            let wqe = WqeDump(self.wqe(index, &mut buffer), self.transport);
            detail += &format!("\n  the WQE at block {}: {wqe:#}", index as u16);
        }
        Breach::new(rule, "QP", self.qpn, detail)
    }

    /// Takes in the WQEs that the doorbell record has come to cover. Returns false if the ring has
    /// overrun, so that no WQE can be trusted.
    pub(crate) fn fetch(
        &mut self,
        dma: &mut Dma,
        config: &Config,
        broken: &mut Vec<Breach>,
    ) -> bool {
        (self.doorbell_pending, self.up_to_date) = (false, false);
        let Ok(published) = dma.read_record(self.dbrec, DBREC_SEND) else { return true };
        let (start, published) = (self.fetched, self.enabled.map_or(published, u32::from));
        let end = start + u64::from((published as u16).wrapping_sub(start as u16));
        let (live, blocks) = (end - self.retired, self.blocks());
        if live > blocks {
            if self.violation_at.is_some() {
                return true;
            }
            let detail =
                format!("producer {published} makes {live} live blocks in a ring of {blocks}");
            broken.push(self.violation(Rule::SqOverrun, self.retired, detail));
            if config.strict || end - self.executed > blocks {
                self.violation_at = Some(self.retired);
                return false;
            }
            self.retired = self.executed;
        }
        let mut shadow = std::mem::take(&mut self.shadow);
        let read = self.read_into(dma, start, end, &mut shadow);
        self.shadow = shadow;
        if read.is_err() {
            return true;
        }
        (self.fetched, self.up_to_date) = (end, true);

        let (mut index, mut buffer) = (start, EMPTY_WQE);
        while index < end && self.violation_at.is_none() {
            if let Err((rule, detail)) = self.check(index, self.wqe(index, &mut buffer), config) {
                broken.push(self.violation(rule, index, detail));
                if rule == Rule::DoorbellRecord {
                    // The WQE runs once the rest of it is published.
                    (self.fetched, self.up_to_date) = (index, false);
                    break;
                } else if rule == Rule::WqeSize || config.strict && rule.is_confirmed() {
                    self.violation_at = Some(index);
                } else {
                    self.tolerated |= 1 << rule as u32;
                }
            }
            let is_umr = self.ctrl(index).opcode() == Opcode::UMR;
            index = self.end_of(index);
            if is_umr {
                self.umr_end = index;
            }
        }
        true
    }

    fn check(&self, index: u64, bytes: &[u8], config: &Config) -> Checked {
        macro_rules! require {
            ($condition:expr, $rule:expr, $($detail:tt)+) => {
                ensure!($condition || self.tolerated & 1 << $rule as u32 != 0, $rule, $($detail)+)
            };
        }
        let ctrl = self.ctrl(index);
        let ds = ctrl.qpn_ds.get() & 0xff;
        let (says, qpn) = (ctrl.index(), ctrl.qpn());
        require!(says == index as u16, Rule::WqeIndex, "it says {says}, not {}", index as u16);
        require!(qpn == self.qpn, Rule::WqeQpn, "it names QP {qpn:#x}");
        let largest = if ctrl.opcode() == Opcode::RDMA_READ { MAX_READ_DS } else { MAX_DS as u32 };
        let most = (config.max_wqe_size / DS_BYTES as u32).min(largest);
        let least =
            if config.cautious && self.transport == Transport::Ud { DATAGRAM_DS } else { 1 };
        ensure!(
            (least..=most).contains(&ds),
            Rule::WqeSize,
            "ds is {ds}, outside {least} to {most}"
        );
        let lacks_header = |wqe: &Wqe| {
            let needed = wqe.message_len().min(EthSeg::L2_INLINE_BYTES as u64);
            wqe.eth.is_some_and(|eth| (eth.header.len() as u64) < needed)
        };
        let is_empty =
            |payload| matches!(payload, Payload::Pointer(seg) if seg.byte_count.get() == 0);
        match Wqe::parse(bytes, self.transport) {
            Ok(wqe) => {
                require!(!wqe.segments().any(is_empty), Rule::DataLength, "this WQE has one");
                let has_header = !config.inline_headers || !lacks_header(&wqe);
                require!(has_header, Rule::EthInline, "this WQE has fewer");
            }
            Err(DecodeError::Truncated { .. }) => {
                let producer = self.fetched as u16;
                return Err((Rule::DoorbellRecord, format!("producer {producer} is inside a WQE")));
            }
            // An operation that the transport lacks is well framed, and gets an error CQE.
            Err(DecodeError::Opcode(_)) => {}
            Err(error) => return Err((Rule::WqeSize, error.to_string())),
        }
        let follows_umr = index == self.umr_end && self.retired < index;
        let has_fence = ctrl.flags.bits() & FENCE_BITS != 0;
        require!(has_fence || !follows_umr, Rule::UmrFence, "this WQE has none");
        // perftest numbers the streams of an initiator that has none, so a card must ignore them.
        let stream_ok = ctrl.dci_stream == [0; 2] || self.transport == Transport::Dc;
        let zeroed = ctrl.signature == 0 && stream_ok;
        require!(zeroed, Rule::WqeReserved, "bytes 8 to 10 are {:02x?}", &bytes[8..11]);
        Ok(())
    }

    /// Frees the blocks before `end`, and checks that they stayed as they were published.
    /// No CQE for them may be visible yet.
    pub(crate) fn retire(
        &mut self,
        dma: &mut Dma,
        end: u64,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Breach> {
        // An overrun that was let pass has freed blocks whose CQEs were still to come.
        let end = end.max(self.retired);
        let mut index = std::mem::replace(&mut self.retired, end);
        scratch.resize(scratch.len().max(self.shadow.len()), 0);
        if self.violation_at.is_some() || self.read_into(dma, index, end, scratch).is_err() {
            return Ok(());
        }
        let same = |(offset, len)| scratch[offset..][..len] == self.shadow[offset..][..len];
        if self.spans(index, end).all(same) {
            return Ok(());
        }
        let (mut then, mut now) = (EMPTY_WQE, EMPTY_WQE);
        while index < end {
            let len = self.ctrl(index).ds() * DS_BYTES;
            let now = self.join(scratch, index, &mut now);
            if self.wqe(index, &mut then).get(..len) != now.get(..len) {
                let detail = format!("it has become {}", WqeDump(now, self.transport));
                return Err(self.violation(Rule::WqeLive, index, detail));
            }
            index = self.end_of(index);
        }
        Ok(())
    }
}
