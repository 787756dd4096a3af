//! The list of a tag-matching SRQ, and its phase.

use std::collections::VecDeque;

use mlx5_hwdefs::{DataSeg, Rendezvous, TmFlags, TmOp, TmWqe};

/// The most tags in a list.
pub(crate) const MAX_TAGS: u32 = 127;
/// The longest rendezvous request that the NIC serves itself.
pub(crate) const MAX_RENDEZVOUS_HEADER: u32 = 64;

/// A tag that waits for its message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tag {
    pub index: u16,
    tag: u64,
    mask: u64,
    pub buffer: Option<DataSeg>,
}

impl Tag {
    pub(crate) fn capacity(&self) -> u64 {
        self.buffer.map_or(0, |segment| segment.bytes().into())
    }
}

/// The next step of a rendezvous that has matched a tag.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Transfer {
    Read(Tag, Rendezvous),
    Finish(Rendezvous),
}

#[derive(Debug)]
pub(crate) struct TagList {
    /// Where list operations and all receives complete.
    pub cq: u32,
    /// Oldest first.
    tags: VecDeque<Tag>,
    /// How many tags can match. The others were appended while `reported` was behind `phase`.
    live: usize,
    /// By index, the entries that are in the list or whose data is on its way.
    in_use: Vec<bool>,
    /// The entry that the next append fills.
    next: u16,
    /// The unexpected messages so far.
    pub phase: u16,
    /// How many unexpected messages software has reported as handled.
    reported: u16,
}

impl TagList {
    /// The kernel rounds the list up to a power of two above `max_tags`.
    pub(crate) fn new(cq: u32, max_tags: u32) -> Self {
        let in_use = vec![false; (max_tags as usize + 1).next_power_of_two()];
        Self { cq, tags: VecDeque::new(), live: 0, in_use, next: 0, phase: 0, reported: 0 }
    }

    /// Runs an operation, and returns whether it succeeded. `None` if the operation is unknown, or
    /// names an entry that does not exist or is still in use.
    pub(crate) fn apply(&mut self, TmWqe { seg, buffer }: TmWqe) -> Option<bool> {
        let index = seg.index.get();
        let exists = usize::from(index) < self.in_use.len();
        let succeeded = match seg.opcode {
            TmOp::NOP => true,
            TmOp::APPEND if exists && !self.in_use[usize::from(self.next)] => {
                let index = std::mem::replace(&mut self.next, index);
                self.in_use[usize::from(index)] = true;
                let (tag, mask) = (seg.append_tag.get(), seg.append_mask.get());
                let buffer = buffer.filter(|segment| !segment.is_terminator());
                self.tags.push_back(Tag { index, tag, mask, buffer });
                true
            }
            TmOp::REMOVE if exists => {
                let found = self.unlink(index);
                if found {
                    self.release(index);
                }
                found
            }
            _ => return None,
        };
        if seg.flags.contains(TmFlags::COUNT) {
            self.reported = seg.sw_cnt.get();
        }
        if self.reported == self.phase {
            self.live = self.tags.len();
        }
        Some(succeeded)
    }

    /// The oldest tag that takes a message of this tag. It stays in the list.
    pub(crate) fn find(&self, incoming: u64) -> Option<Tag> {
        self.tags.iter().take(self.live).find(|tag| incoming & tag.mask == tag.tag).copied()
    }

    /// Takes an entry out of the list, if it is there. It stays in use.
    pub(crate) fn unlink(&mut self, index: u16) -> bool {
        let position = self.tags.iter().position(|tag| tag.index == index);
        self.live -= usize::from(position.is_some_and(|position| position < self.live));
        position.and_then(|position| self.tags.remove(position)).is_some()
    }

    pub(crate) fn release(&mut self, index: u16) {
        self.in_use[usize::from(index)] = false;
    }
}
