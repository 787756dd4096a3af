//! Memory keys: what a WQE or a peer may touch.

use std::ops::Range;

use mlx5_hwdefs::DataSeg;
use smallvec::SmallVec;

use super::access::{Access, Accessor, Span, offset_in};
use super::dma::{Dma, Extent, Space};
use super::indirect::Indirect;
use crate::nic::table::Table;

/// The lkey of `ibv_alloc_null_mr`, which serves every PD and every address.
pub(crate) const NULL_KEY: u32 = 0x700;
/// How many indirect keys may lie between a WQE and its memory.
pub(crate) const MAX_INDIRECTION: u32 = 4;
/// The most pieces that indirect keys may cut one end of a message into.
pub(crate) const MAX_PIECES: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mr {
    /// Protection domains are numbered across the fabric, so this identifies the device too.
    pub pd: u32,
    pub access: Access,
    /// The address by which WQEs name the first byte.
    pub iova: u64,
    pub memory: Extent,
    /// Whether it is on demand, and has met neither a page fault nor a prefetch.
    pub is_cold: bool,
}

/// The memory behind a range of addresses, in order.
pub(crate) type Extents = SmallVec<[Extent; 2]>;

#[derive(Debug)]
enum Key {
    Mr(Mr),
    Indirect(Box<Indirect>),
}

/// Every key. A key is a 24-bit index above a low byte that must match too.
#[derive(Debug, Default)]
pub(crate) struct Keys(Table<Key>);

impl Keys {
    pub(crate) fn new() -> Self {
        // Low indexes stay unused: key 0x100 ends a scatter list, and 0x400 opens a repeat block.
        Self(Table::new(0x1000..1 << 24))
    }

    fn mr_key(index: u32) -> u32 {
        index << 8 | index.wrapping_mul(0x9d) & 0xff
    }

    pub(crate) fn insert(&mut self, mr: Mr) -> u32 {
        Self::mr_key(self.0.insert(|_| Key::Mr(mr)))
    }

    pub(crate) fn insert_indirect(&mut self, key: Indirect) -> u32 {
        let low_byte = key.low_byte;
        self.0.insert(|_| Key::Indirect(Box::new(key))) << 8 | u32::from(low_byte)
    }

    pub(crate) fn remove(&mut self, key: u32) {
        self.0.remove(key >> 8);
    }

    /// The MR of a key that is known to be a live MR's.
    pub(crate) fn mr(&mut self, key: u32) -> &mut Mr {
        match &mut self.0[key >> 8] {
            Key::Mr(mr) => mr,
            Key::Indirect(_) => unreachable!("an MR's handle holds an MR's key"),
        }
    }

    /// The indirect key of `pd` that has this index, whatever its low byte.
    pub(crate) fn indirect(&mut self, pd: u32, key: u32) -> Option<&mut Indirect> {
        match self.0.get_mut(key >> 8) {
            Some(Key::Indirect(indirect)) if indirect.pd == pd => Some(indirect),
            _ => None,
        }
    }

    /// How many MRs have `access`.
    pub(crate) fn count_mrs(&self, access: Access) -> usize {
        self.0.select(|key| matches!(key, Key::Mr(mr) if mr.access.contains(access))).len()
    }

    /// Whether `key` is that of an MR with relaxed ordering.
    pub(crate) fn is_relaxed(&self, key: u32) -> bool {
        matches!(self.0.get(key >> 8), Some(Key::Mr(mr)) if mr.access.contains(Access::RELAXED_ORDERING))
    }

    /// Whether `key` is that of a cold MR, which is then no longer cold.
    pub(crate) fn warm(&mut self, key: u32) -> bool {
        let Some(Key::Mr(mr)) = self.0.get_mut(key >> 8) else { return false };
        std::mem::take(&mut mr.is_cold)
    }

    /// Appends the memory behind `span` to `out`.
    fn resolve(
        &self,
        dma: &Dma,
        who: Accessor,
        key: u32,
        span: Span,
        out: &mut Extents,
    ) -> Option<()> {
        if key == NULL_KEY {
            let allowed = Access::LOCAL_WRITE.contains(who.access) && out.len() < MAX_PIECES;
            return allowed.then(|| out.push(Extent::new(Space::NULL, 0, span.1)));
        }
        match self.0.get(key >> 8)? {
            Key::Mr(mr) => {
                let memory = mr.memory.slice(offset_in((mr.iova, mr.memory.len), span)?, span.1);
                let allowed = Self::mr_key(key >> 8) == key
                    && mr.pd == who.pd
                    && mr.access.contains(who.access)
                    && out.len() < MAX_PIECES
                    && (!mr.access.contains(Access::ON_DEMAND)
                        || dma.is_mapped(memory, who.writes()));
                allowed.then(|| out.push(memory))
            }
            Key::Indirect(_) if who.depth == MAX_INDIRECTION => None,
            Key::Indirect(indirect) => indirect.walk(who, key, span, &mut |key, span| {
                self.resolve(dma, who.inner(), key, span, out)
            }),
        }
    }

    /// The memory behind `span`, unless the key is wrong or lacks the range or the access flag,
    /// or a page fault fails.
    pub(crate) fn translate(
        &self,
        dma: &Dma,
        who: Accessor,
        key: u32,
        span: Span,
    ) -> Option<Extents> {
        let mut extents = Extents::new();
        self.resolve(dma, who, key, span, &mut extents).map(|()| extents)
    }

    /// The writable memory behind bytes `wanted` of a scatter list. The rest goes unchecked.
    pub(crate) fn scatter(
        &self,
        dma: &Dma,
        pd: u32,
        list: &[DataSeg],
        wanted: Range<u64>,
    ) -> Option<Extents> {
        let (mut extents, mut start) = (Extents::new(), 0);
        for segment in list {
            let end = start + u64::from(segment.bytes());
            let (from, to) = (wanted.start.max(start), wanted.end.min(end));
            if from < to {
                let span = (segment.addr.get().checked_add(from - start)?, to - from);
                self.resolve(
                    dma,
                    Accessor::local(pd, true),
                    segment.lkey.get(),
                    span,
                    &mut extents,
                )?;
            }
            start = end;
        }
        Some(extents)
    }
}
