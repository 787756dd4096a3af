//! What a key allows, and who asks to use one.

bitflags::bitflags! {
    /// With the values of `ibv_access_flags`. A local read needs no flag.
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

/// Who uses a key, and for what.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Accessor {
    pub pd: u32,
    /// The QP that a peer's request came to. A type 2 window serves only the QP that bound it.
    pub responder: Option<u32>,
    pub access: Access,
    /// How many indirect keys have led here.
    pub depth: u32,
}

impl Accessor {
    pub(crate) fn local(pd: u32, writes: bool) -> Self {
        let access = if writes { Access::LOCAL_WRITE } else { Access::empty() };
        Self { pd, responder: None, access, depth: 0 }
    }

    pub(super) fn writes(self) -> bool {
        self.access.intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
    }

    /// What an indirect key needs of the keys that it lists: only their local access flags count.
    pub(super) fn inner(self) -> Self {
        Self { depth: self.depth + 1, ..Self::local(self.pd, self.writes()) }
    }
}

/// An address and a length.
pub(crate) type Span = (u64, u64);

/// Where a span starts within `outer`, unless it runs out of `outer`.
pub(crate) fn offset_in(outer: Span, (addr, len): Span) -> Option<u64> {
    let offset = addr.checked_sub(outer.0)?;
    (offset.checked_add(len)? <= outer.1).then_some(offset)
}
