//! Memory keys: what a WQE or a peer may touch.

use mlx5_hwdefs::DataSeg;

use super::dma::Extent;
use crate::table::Table;

bitflags::bitflags! {
    /// Rights, with the values of `ibv_access_flags`. Reading locally needs none.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const MW_BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const HUGETLB = 1 << 7;
        const RELAXED_ORDERING = 1 << 20;
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    /// Protection domains are numbered across the fabric, so this settles the device too.
    pub pd: u32,
    pub access: Access,
    /// The address by which WQEs name the first byte.
    pub iova: u64,
    pub memory: Extent,
}

/// A key is wrong, or lacks the range or the right.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refused;

/// Regions by key. A key is a 24-bit index above a low byte that must match too.
#[derive(Debug)]
pub(crate) struct Keys(Table<Region>);

impl Keys {
    pub(crate) fn new() -> Self {
        // Low indexes stay unused: key 0x100 ends a scatter list.
        Self(Table::new(0x1000..1 << 24))
    }

    fn key(index: u32) -> u32 {
        index << 8 | index.wrapping_mul(0x9d) & 0xff
    }

    pub(crate) fn insert(&mut self, region: Region) -> u32 {
        Self::key(self.0.insert(|_| region))
    }

    pub(crate) fn remove(&mut self, key: u32) {
        self.0.remove(key >> 8);
    }

    /// The region of a key that is known to be live.
    pub(crate) fn region(&mut self, key: u32) -> &mut Region {
        &mut self.0[key >> 8]
    }

    pub(crate) fn regions(&self) -> impl Iterator<Item = &Region> {
        self.0.iter().map(|(_, region)| region)
    }

    /// The memory that `len` bytes at `addr` stand for, to a QP in `pd` that needs `access`.
    pub(crate) fn translate(
        &self,
        pd: u32,
        key: u32,
        (addr, len): (u64, u64),
        access: Access,
    ) -> Result<Extent, Refused> {
        let region = self.0.get(key >> 8).filter(|_| Self::key(key >> 8) == key).ok_or(Refused)?;
        let offset = addr.checked_sub(region.iova).ok_or(Refused)?;
        let inside = offset.checked_add(len).is_some_and(|end| end <= region.memory.len);
        if inside && region.pd == pd && region.access.contains(access) {
            Ok(region.memory.slice(offset, len))
        } else {
            Err(Refused)
        }
    }

    /// The writable memory behind bytes `wanted` of a scatter list. The rest goes unchecked.
    pub(crate) fn scatter(
        &self,
        pd: u32,
        list: &[DataSeg],
        wanted: std::ops::Range<u64>,
    ) -> Result<Vec<Extent>, Refused> {
        let (mut extents, mut start) = (Vec::new(), 0);
        for segment in list {
            let end = start + u64::from(segment.bytes());
            let (from, to) = (wanted.start.max(start), wanted.end.min(end));
            if from < to {
                let range =
                    (segment.addr.get().checked_add(from - start).ok_or(Refused)?, to - from);
                extents.push(self.translate(pd, segment.lkey.get(), range, Access::LOCAL_WRITE)?);
            }
            start = end;
        }
        Ok(extents)
    }
}
