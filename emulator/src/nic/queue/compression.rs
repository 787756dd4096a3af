//! Basic CQE compression: receives that complete together, and differ only in their lengths, share
//! one title.
//!
//! A run stays open while its sender's turn lasts. Its slots count as produced at once, but the
//! program sees none of them until the title is written, last.

use mlx5_hwdefs::{Be32, CQE_BYTES, Cqe, CqeFormat, MiniCqe};
use zerocopy::IntoBytes;

use super::Ring;
use super::cq::{MiniFormat, store_cqe};
use crate::nic::memory::dma::Dma;

/// The most completions in a run.
pub(crate) const MAX_RUN: u32 = 64;

/// Where a CQE has a frame's checksum, within `reserved1`.
pub(crate) const CHECKSUM: std::ops::Range<usize> = 2..4;

impl MiniFormat {
    fn mini(self, cqe: &Cqe) -> MiniCqe {
        let checksum = u32::from_be_bytes(cqe.reserved1) << 16;
        let info = match self {
            Self::Hash => 0,
            Self::Checksum => checksum,
            Self::ChecksumAndIndex => checksum | u32::from(cqe.wqe_counter.get()),
        };
        MiniCqe::new(info, cqe.byte_cnt.get())
    }
}

#[derive(Debug)]
pub(crate) struct Run {
    ring: Ring,
    format: MiniFormat,
    /// The index of the title's slot.
    pub start: u32,
    first: Cqe,
    minis: Vec<MiniCqe>,
}

impl Run {
    /// A run of one CQE, at index `start`, if such a CQE can be compressed.
    pub(crate) fn open(ring: Ring, format: MiniFormat, start: u32, first: Cqe) -> Option<Self> {
        let eligible = first.op_own.opcode().is_receive()
            && first.op_own.format() == CqeFormat::Plain
            && first.app == 0;
        eligible.then(|| Self { ring, format, start, first, minis: vec![format.mini(&first)] })
    }

    /// Adds `cqe`, if there is room and software would rebuild it from the title and a mini CQE.
    pub(crate) fn extend(&mut self, cqe: &Cqe) -> bool {
        let (len, mini) = (self.minis.len() as u32, self.format.mini(cqe));
        let mut next = self.first.expand(len, mini);
        next.op_own = next.op_own.with_owner(cqe.op_own.owner());
        next.reserved1[CHECKSUM].copy_from_slice(&cqe.reserved1[CHECKSUM]);
        let fits = next == *cqe && len < MAX_RUN.min(self.ring.count - 1);
        self.minis.extend(fits.then_some(mini));
        fits
    }

    /// Writes the run. Returns its title, unless it is so short that it was written plain.
    pub(crate) fn write(&self, dma: &mut Dma) -> Option<Cqe> {
        let (len, mut title) = (self.minis.len() as u32, self.first);
        if len >= Cqe::MIN_RUN {
            let per_array = MiniCqe::PER_ARRAY as usize;
            for (nth, minis) in (0..).step_by(per_array).zip(self.minis.chunks(per_array)) {
                let entry = self.ring.entry(self.start.wrapping_add(MiniCqe::position(nth).0));
                let mut array = [0; CQE_BYTES];
                array[..size_of_val(minis)].copy_from_slice(minis.as_bytes());
                dma.write(entry.slice(entry.len - CQE_BYTES as u64, CQE_BYTES as u64), &array);
            }
            title.byte_cnt = Be32::new(len);
            title.op_own = title.op_own.with_format(CqeFormat::Compressed);
        }
        store_cqe(dma, self.ring.entry(self.start), title.to_bytes());
        title.run_len().map(|_| title)
    }
}
