//! The driver's copy of the device's list: who owns each entry, and which operations are under way.

use std::collections::VecDeque;

use mlx5_hwdefs::{DataSeg, TmOp, TmWqe};

use super::{Received, Unexpected};

/// The most unexpected messages that go unreported, as in libmlx5. The count has 16 bits.
const MAX_UNREPORTED: u16 = 0x3fff;

#[derive(Debug)]
pub(super) enum Phase {
    /// The tag waits for a message.
    Listed,
    /// A remove is outstanding: for the caller, or to give the tag to a message that came
    /// unexpected.
    Removing(Option<Unexpected>),
    /// A message has matched, and its data is on the way. With `true`, only the headers of a
    /// rendezvous will arrive.
    Matched(bool),
}

/// A tag whose buffer the device may write.
#[derive(Debug)]
pub(super) struct Tag {
    pub(super) receive: Received,
    pub(super) phase: Phase,
    serial: u64,
}

#[derive(Debug, Default)]
struct Entry {
    tag: Option<Tag>,
    /// The entry's outstanding operations. The entry is free only when it has no operation and no
    /// tag.
    operations: u8,
}

/// A listed tag, in the form that unexpected messages are compared with.
#[derive(Clone, Copy, Debug)]
struct Pattern {
    tag: u64,
    mask: u64,
    index: u16,
}

#[derive(Clone, Copy, Debug)]
struct ListOperation {
    wqe: TmWqe,
    entry: Option<u16>,
}

#[derive(Debug)]
pub(super) struct List {
    entries: Box<[Entry]>,
    /// The free entries. One always stays, since an append names the entry after its own.
    free: VecDeque<u16>,
    /// The tags in [`Phase::Listed`], oldest first.
    listed: VecDeque<Pattern>,
    /// The outstanding operations, oldest first. The last `unposted` are not in the send queue yet.
    operations: VecDeque<ListOperation>,
    unposted: usize,
    /// The number of unexpected messages that have been compared with every tag.
    handled: u16,
    /// The value of `handled` that the newest operation reports.
    reported: u16,
    /// Whether the device may be holding tags back until an operation reports the right count.
    out_of_sync: bool,
}

impl List {
    pub(super) fn new(tags: u16) -> Self {
        Self {
            entries: (0..=tags).map(|_| Entry::default()).collect(),
            free: (0..=tags).collect(),
            listed: VecDeque::with_capacity(tags.into()),
            operations: VecDeque::with_capacity(Self::max_operations(tags.into())),
            unposted: 0,
            handled: 0,
            reported: 0,
            out_of_sync: false,
        }
    }

    /// Each tag may have an append and a remove outstanding, and one more operation may report the
    /// count.
    pub(super) const fn max_operations(tags: usize) -> usize {
        2 * tags + 1
    }

    #[cfg(test)]
    pub(super) fn operations(&self) -> usize {
        self.operations.len()
    }

    pub(super) fn free(&self) -> usize {
        self.free.len() - 1
    }

    /// Returns the entry's index, or the receive if the list is full.
    pub(super) fn append(
        &mut self,
        (tag, mask): (u64, u64),
        receive: Received,
        serial: u64,
    ) -> Result<u16, Received> {
        let (Some(&index), Some(&next)) = (self.free.front(), self.free.get(1)) else {
            return Err(receive);
        };
        self.free.pop_front();
        // No source says whether the device masks the list's tag too, so it is masked here.
        let (tag, buffer): (_, DataSeg) = (tag & mask, receive.buffer.scatter_sge().segment());
        self.entries[usize::from(index)].tag = Some(Tag { receive, phase: Phase::Listed, serial });
        self.listed.push_back(Pattern { tag, mask, index });
        self.start(TmWqe::append(next, tag, mask, buffer), Some(index));
        Ok(index)
    }

    /// Starts to remove a tag, if it is still waiting.
    pub(super) fn remove(&mut self, index: u16, serial: u64) -> bool {
        let waits = |tag: &mut Tag| tag.serial == serial && matches!(tag.phase, Phase::Listed);
        let waits = self.tag(index).is_some_and(waits);
        if waits {
            self.start_remove(index, None);
        }
        waits
    }

    /// Gives `message` to the oldest tag that matches it. Returns the message if no tag does.
    ///
    /// Such a tag was appended after the message had passed, with a count that lacks it. So the
    /// device holds it back, and its remove is in the ring before any count that would release it.
    pub(super) fn claim(&mut self, message: Unexpected) -> Option<Unexpected> {
        let incoming = message.envelope.tag;
        match self.listed.iter().find(|pattern| incoming & pattern.mask == pattern.tag) {
            Some(&Pattern { index, .. }) => {
                self.start_remove(index, Some(message));
                None
            }
            None => Some(message),
        }
    }

    fn start_remove(&mut self, index: u16, message: Option<Unexpected>) {
        self.advance(index, Phase::Removing(message));
        self.start(TmWqe::remove(index), Some(index));
    }

    /// Moves a tag to `phase`, and returns the message that had claimed the tag.
    pub(super) fn advance(&mut self, index: u16, phase: Phase) -> Option<Unexpected> {
        match std::mem::replace(&mut self.tag(index)?.phase, phase) {
            Phase::Listed => {
                let position = self.listed.iter().position(|pattern| pattern.index == index)?;
                self.listed.remove(position);
                None
            }
            Phase::Removing(message) => message,
            Phase::Matched(_) => None,
        }
    }

    /// Notes that an unexpected message has been through [`List::claim`].
    pub(super) fn count_unexpected(&mut self) {
        self.handled = self.handled.wrapping_add(1);
        self.report_if_due();
    }

    /// Every operation reports the count, so a NOP is posted for that only when no other operation
    /// is outstanding.
    fn report_if_due(&mut self) {
        let unreported = self.handled.wrapping_sub(self.reported);
        let due = unreported > if self.out_of_sync { 0 } else { MAX_UNREPORTED };
        if due && self.operations.is_empty() {
            self.start(TmWqe::nop(), None);
        }
    }

    fn start(&mut self, wqe: TmWqe, entry: Option<u16>) {
        entry.into_iter().for_each(|index| self.entries[usize::from(index)].operations += 1);
        self.operations.push_back(ListOperation { wqe: wqe.reporting(self.handled), entry });
        (self.reported, self.unposted) = (self.handled, self.unposted + 1);
    }

    /// The next operation for the send queue.
    pub(super) fn next_unposted(&mut self) -> Option<TmWqe> {
        let wqe = self.operations.get(self.operations.len() - self.unposted)?.wqe;
        self.unposted -= 1;
        Some(wqe)
    }

    /// Ends the oldest operation, or returns `None` if that is not `op`. The inner value is the tag
    /// that the operation removed.
    pub(super) fn complete(
        &mut self,
        op: TmOp,
        succeeded: bool,
        phase: u16,
    ) -> Option<Option<Tag>> {
        let is_posted = self.operations.len() > self.unposted;
        let ListOperation { wqe, entry } =
            *self.operations.front().filter(|oldest| is_posted && oldest.wqe.seg.opcode == op)?;
        self.operations.pop_front();
        let is_in_sync = wqe.seg.sw_cnt.get() == phase;
        self.out_of_sync = !is_in_sync && (self.out_of_sync || op == TmOp::APPEND);
        self.report_if_due();

        let Some(index) = entry else { return Some(None) };
        // A remove fails if a message came first. That message's CQEs then end the tag.
        let removed = |tag: &mut Tag| {
            op == TmOp::REMOVE && succeeded && matches!(tag.phase, Phase::Removing(_))
        };
        let entry = &mut self.entries[usize::from(index)];
        entry.operations -= 1;
        let tag = entry.tag.take_if(removed);
        self.free_if_idle(index);
        Some(tag)
    }

    pub(super) fn tag(&mut self, index: u16) -> Option<&mut Tag> {
        self.entries.get_mut(usize::from(index))?.tag.as_mut()
    }

    /// Takes a tag that is past [`Phase::Listed`], and that the device has done with.
    pub(super) fn take(&mut self, index: u16) -> Option<Tag> {
        let tag = self.entries.get_mut(usize::from(index))?.tag.take()?;
        self.free_if_idle(index);
        Some(tag)
    }

    fn free_if_idle(&mut self, index: u16) {
        if let Entry { tag: None, operations: 0 } = self.entries[usize::from(index)] {
            self.free.push_back(index);
        }
    }

    /// Leaks the tags' buffers, which the device may still write.
    pub(super) fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.entries));
    }

    pub(super) fn indexes(&self) -> impl Iterator<Item = u16> + use<> {
        (0..self.entries.len()).map(|index| index as u16)
    }
}
