//! Basic CQE compression: completions that come together share one title, and have 8 bytes each.
//!
//! Nothing upstream that runs here can read a run, so this file alone judges the driver's decoding.
//! It therefore works on bytes, from Linux's `mlx5_cqe64` and `mlx5_mini_cqe8`, and takes nothing
//! about a run from `mlx5-hwdefs`.
//!
//! A run stays open while its sender's turn lasts. Its slots count as produced at once, but the
//! program sees none of them until the title is written, last.

use std::ops::Range;

use super::Ring;
use super::cq::{CqeBytes, MiniFormat, store_cqe};
use crate::nic::memory::dma::Dma;

/// The most completions in a run.
pub(crate) const MAX_RUN: u32 = 64;

/// The fields of a CQE.
const CHECKSUM: Range<usize> = 20..22;
const APP: usize = 40;
const BYTE_CNT: Range<usize> = 44..48;
const WQE_OPCODE: usize = 56;
const WQE_COUNTER: Range<usize> = 60..62;
const OP_OWN: usize = 63;
/// The parts of `op_own`. A title has both format bits set.
const OWNER: u8 = 1;
const FORMAT: u8 = 0xc;
const REQUESTER: u8 = 0;
const RESPONDER: Range<u8> = 1..5;

type Mini = [u8; 8];

fn opcode(cqe: &CqeBytes) -> u8 {
    cqe[OP_OWN] >> 4
}

fn counter(cqe: &CqeBytes) -> u16 {
    u16::from_be_bytes([cqe[WQE_COUNTER.start], cqe[WQE_COUNTER.start + 1]])
}

fn mini(cqe: &CqeBytes, format: MiniFormat) -> Mini {
    let (checksum, counter) = (&cqe[CHECKSUM], &cqe[WQE_COUNTER]);
    let info = match format {
        _ if opcode(cqe) == REQUESTER => [counter[0], counter[1], cqe[WQE_OPCODE], 0],
        MiniFormat::Hash => [0; 4],
        MiniFormat::Checksum => [checksum[0], checksum[1], 0, 0],
        MiniFormat::ChecksumAndIndex => [checksum[0], checksum[1], counter[0], counter[1]],
    };
    let mut mini = Mini::default();
    mini[..4].copy_from_slice(&info);
    mini[4..].copy_from_slice(&cqe[BYTE_CNT]);
    mini
}

/// What all the completions of a run must have in common.
fn common(mut cqe: CqeBytes) -> CqeBytes {
    [CHECKSUM, BYTE_CNT, WQE_COUNTER].into_iter().for_each(|field| cqe[field].fill(0));
    cqe[OP_OWN] &= !OWNER;
    if opcode(&cqe) == REQUESTER {
        cqe[WQE_OPCODE] = 0;
    }
    cqe
}

#[derive(Debug)]
pub(crate) struct Run {
    ring: Ring,
    format: MiniFormat,
    /// The index of the title's slot.
    pub start: u32,
    first: CqeBytes,
    minis: Vec<Mini>,
}

impl Run {
    /// A run of one CQE, at index `start`, if such a CQE can be compressed. That of a send can only
    /// if `sends` says so.
    pub(crate) fn open(
        ring: Ring,
        format: MiniFormat,
        sends: bool,
        start: u32,
        first: CqeBytes,
    ) -> Option<Self> {
        let eligible = (RESPONDER.contains(&opcode(&first))
            || sends && opcode(&first) == REQUESTER)
            && first[OP_OWN] & FORMAT == 0
            && first[APP] == 0;
        eligible.then(|| Self { ring, format, start, first, minis: vec![mini(&first, format)] })
    }

    /// Adds `cqe`, if there is room and software could rebuild it. Software finds the counter of a
    /// receive by counting, so a gap ends the run, as one in an SRQ's indexes does.
    pub(crate) fn extend(&mut self, cqe: CqeBytes) -> bool {
        let len = self.minis.len() as u32;
        let follows = counter(&cqe) == counter(&self.first).wrapping_add(len as u16);
        let fits = common(cqe) == common(self.first)
            && (follows || opcode(&cqe) == REQUESTER)
            && len < MAX_RUN.min(self.ring.count - 1);
        self.minis.extend(fits.then(|| mini(&cqe, self.format)));
        fits
    }

    /// Writes the run. Returns its length, unless it is one CQE, which is written plain.
    pub(crate) fn write(&self, dma: &mut Dma) -> Option<u32> {
        let (len, mut title) = (self.minis.len() as u32, self.first);
        if len > 1 {
            // The first array follows the title. Each other one has the slot of its first completion.
            for (first, minis) in (0..).step_by(8).zip(self.minis.chunks(8)) {
                let entry = self.ring.entry(self.start.wrapping_add(u32::max(first, 1)));
                let (mut array, size) = ([Mini::default(); 8], size_of::<CqeBytes>() as u64);
                array[..minis.len()].copy_from_slice(minis);
                dma.write(entry.slice(entry.len - size, size), array.as_flattened());
            }
            title[BYTE_CNT].copy_from_slice(&len.to_be_bytes());
            title[OP_OWN] |= FORMAT;
        }
        store_cqe(dma, self.ring.entry(self.start), title);
        (len > 1).then_some(len)
    }
}
