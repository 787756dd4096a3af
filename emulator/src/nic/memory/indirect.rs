//! Indirect keys, which stand for pieces of other keys, and the UMRs that change them.
//!
//! A memory window is an indirect key with room for one piece. The keys in a list are looked up
//! each time that it is used, so a list outlives them harmlessly.

use mlx5_hwdefs::{Be32, Be64, MkeyAccess, MkeyContextSeg, MkeyMask, Translation, Umr, UmrFlags};

use super::access::{Access, Accessor, Span, offset_in};

/// Each access flag, the bit that makes a UMR change it, and its bit in a key's context.
const FLAGS: [(Access, MkeyMask, MkeyAccess); 4] = [
    (Access::LOCAL_WRITE, MkeyMask::LOCAL_WRITE, MkeyAccess::LOCAL_WRITE),
    (Access::REMOTE_READ, MkeyMask::REMOTE_READ, MkeyAccess::REMOTE_READ),
    (Access::REMOTE_WRITE, MkeyMask::REMOTE_WRITE, MkeyAccess::REMOTE_WRITE),
    (Access::REMOTE_ATOMIC, MkeyMask::ATOMIC, MkeyAccess::ATOMIC),
];

/// One entry of a list. In cycle N it maps `len` bytes from `addr + N * stride`.
#[derive(Clone, Copy, Debug)]
struct Entry {
    key: u32,
    addr: u64,
    len: u64,
    stride: u64,
}

/// Takes the key and the span of each piece in turn, and stops the walk by returning `None`.
type Visitor<'a> = &'a mut dyn FnMut(u32, Span) -> Option<()>;

/// A translation list. A plain one has a single cycle.
#[derive(Debug, Default)]
struct Layout {
    /// Empty entries are left out.
    entries: Vec<Entry>,
    cycle_bytes: u64,
    cycles: u64,
}

impl Layout {
    fn new(translation: Translation) -> Result<Self, &'static str> {
        let entry = |key: Be32, addr: Be64, len: u32, stride: u16| Entry {
            key: key.get(),
            addr: addr.get(),
            len: len.into(),
            stride: stride.into(),
        };
        let (mut entries, header): (Vec<_>, _) = match translation {
            Translation::List(klms) => {
                (klms.map(|klm| entry(klm.mkey, klm.addr, klm.byte_count.get(), 0)).collect(), None)
            }
            Translation::Interleaved(header, segments) => {
                let entries = segments.map(|seg| {
                    entry(seg.mkey, seg.addr, seg.byte_count.get().into(), seg.stride.get())
                });
                (entries.collect(), Some(header))
            }
        };
        entries.retain(|entry| entry.len > 0);
        let cycle_bytes = entries.iter().map(|entry| entry.len).sum();
        if header.is_some_and(|header| u64::from(header.byte_count.get()) != cycle_bytes) {
            return Err("the entries do not add up to the header's cycle");
        }
        let cycles = header.map_or(1, |header| header.repeat_count.get().into());
        Ok(Self { entries, cycle_bytes, cycles })
    }

    /// Visits each piece of `len` bytes at `offset`.
    fn walk(&self, offset: u64, mut len: u64, visit: Visitor) -> Option<()> {
        let first = offset.checked_div(self.cycle_bytes)?;
        let mut skip = offset % self.cycle_bytes;
        for cycle in first..self.cycles {
            for entry in &self.entries {
                if skip >= entry.len {
                    skip -= entry.len;
                    continue;
                }
                let addr = entry.addr.checked_add(cycle * entry.stride + skip)?;
                let piece = len.min(entry.len - std::mem::take(&mut skip));
                visit(entry.key, (addr, piece))?;
                len -= piece;
                if len == 0 {
                    return Some(());
                }
            }
        }
        // The key claims more bytes than its list has.
        None
    }
}

#[derive(Debug, Default)]
pub(crate) struct Indirect {
    pub pd: u32,
    pub low_byte: u8,
    /// The longest list that the key takes, in ds.
    capacity: u32,
    /// Whether a peer's send may invalidate the key.
    remote_invalidation: bool,
    free: bool,
    /// The QP that a type 2 window is bound to.
    qpn: Option<u32>,
    access: Access,
    start: u64,
    len: u64,
    layout: Layout,
}

impl Indirect {
    /// A free key.
    pub(crate) fn new(pd: u32, low_byte: u8, capacity: u32, remote_invalidation: bool) -> Self {
        Self { pd, low_byte, capacity, remote_invalidation, free: true, ..Self::default() }
    }

    /// Gives a free key a plain list, each entry of which is a span of another key.
    pub(crate) fn lay_out(
        &mut self,
        access: Access,
        span: Span,
        list: impl Iterator<Item = (u32, Span)>,
    ) {
        let entries = list.map(|(key, (addr, len))| Entry { key, addr, len, stride: 0 });
        let entries: Vec<_> = entries.filter(|entry| entry.len > 0).collect();
        let cycle_bytes = entries.iter().map(|entry| entry.len).sum();
        self.layout = Layout { entries, cycle_bytes, cycles: 1 };
        (self.free, self.access, (self.start, self.len)) = (false, access, span);
    }

    fn serves(&self, qpn: Option<u32>) -> bool {
        self.qpn.is_none() || self.qpn == qpn
    }

    /// Visits each piece behind `span`, if `who` may access it.
    pub(super) fn walk(&self, who: Accessor, key: u32, span: Span, visit: Visitor) -> Option<()> {
        let allowed = !self.free
            && self.low_byte == key as u8
            && self.pd == who.pd
            && self.serves(who.responder)
            && self.access.contains(who.access);
        let offset = offset_in((self.start, self.len), span).filter(|_| allowed)?;
        self.layout.walk(offset, span.1, visit)
    }

    /// Runs a UMR that QP `qpn` posted for `key`. An error changes nothing.
    pub(crate) fn change(&mut self, qpn: u32, key: u32, umr: &Umr) -> Result<(), &'static str> {
        let (ctrl, context) = (umr.ctrl(), umr.context());
        let (mask, list_ds) = (ctrl.mask(), u32::from(ctrl.klm_octowords.get()));
        let invalidates = ctrl.flags.contains(UmrFlags::CHECK_QPN) && !self.free;
        if ctrl.flags.contains(UmrFlags::CHECK_FREE) && !self.free {
            return Err("the key is not free");
        } else if invalidates && !self.serves(Some(qpn)) {
            return Err("the key is bound to another QP");
        } else if invalidates && self.low_byte != key as u8 {
            return Err("the key has another low byte");
        } else if list_ds > self.capacity {
            return Err("the list is longer than the key was made for");
        } else if ctrl.translation_offset.get() != 0 {
            return Err("a list must start at offset 0");
        } else if list_ds > 0 {
            self.layout = Layout::new(umr.translation())?;
        }

        if mask.contains(MkeyMask::FREE) {
            self.free = context.is_free();
        }
        if mask.contains(MkeyMask::KEY) {
            self.low_byte = context.key();
        }
        if mask.contains(MkeyMask::QPN) {
            self.qpn = Some(context.qpn()).filter(|qpn| *qpn != MkeyContextSeg::ANY_QP);
        }
        if mask.contains(MkeyMask::START_ADDR) {
            self.start = context.start_addr.get();
        }
        if mask.contains(MkeyMask::LEN) {
            self.len = context.len.get();
        }
        for (flag, _, bit) in FLAGS.into_iter().filter(|(_, field, _)| mask.contains(*field)) {
            self.access.set(flag, context.access.contains(bit));
        }
        Ok(())
    }

    /// Whether a send that arrives at QP `qpn` may invalidate this key, which it names as `key`.
    pub(crate) fn may_invalidate(&self, qpn: u32, key: u32) -> bool {
        self.remote_invalidation && self.low_byte == key as u8 && self.serves(Some(qpn))
    }

    pub(crate) fn invalidate(&mut self) {
        (self.free, self.qpn) = (true, None);
    }
}
