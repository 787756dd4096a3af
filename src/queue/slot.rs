//! The shadow ring: what the driver remembers of each request, at the index that its CQE will
//! carry.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use mlx5_hwdefs::CtrlFlags;

use crate::error::Operation;
use crate::memory::Buffer;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct SlotFlags: u8 {
        /// A buffer moved in with this request.
        const BUFFER = 1;
        /// The buffer gets an atomic's reply in big-endian.
        const SWAP = 1 << 2;
        /// The memory is a region's, which other threads may be reading.
        const REGION = 1 << 4;
        /// The caller asked for a completion of this send request.
        const SIGNALED = CtrlFlags::SIGNALED.bits();
        /// The device fills several SGEs, which are among the queue's targets.
        const LIST = 1 << 6;
    }
}

impl SlotFlags {
    /// Takes `SIGNALED` from a control segment's flags. The other flags that a caller can set come
    /// along, and mean nothing here.
    #[inline(always)]
    pub(crate) fn from_ctrl(flags: CtrlFlags) -> Self {
        const SETTABLE: CtrlFlags =
            CtrlFlags::SIGNALED.union(CtrlFlags::SOLICITED).union(CtrlFlags::FENCE);
        const { assert!(Self::all().bits() & SETTABLE.bits() == Self::SIGNALED.bits()) };
        Self::from_bits_retain(flags.bits())
    }

    /// Whether the success of this send request yields no completion.
    #[inline(always)]
    pub(crate) fn is_quiet(self) -> bool {
        !self.intersects(Self::SIGNALED | Self::BUFFER)
    }
}

/// What a completion must report of its request, and a CQE does not carry.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Metadata {
    pub(crate) id: u64,
    /// A send request's length, or a receive's capacity. A receive into linked buffers has 0 here,
    /// so that the test for a message that is too long sends that receive to the slow path too.
    pub(crate) len: u32,
    pub(crate) operation: Operation,
    pub(crate) flags: SlotFlags,
    /// The low bits of a sequence number. From there to this one, all requests are
    /// [quiet](SlotFlags::is_quiet).
    pub(crate) quiet_from: u16,
}

/// What a slot keeps of its request's memory.
pub(crate) enum SlotMemory {
    Nothing,
    Buffer(Buffer),
    /// Where the CPU copies data that arrives inside the CQE, for a request of one SGE.
    Target(usize),
}

impl SlotMemory {
    #[inline(always)]
    pub(super) fn into_buffer(self) -> Option<Buffer> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }
}

/// [`SlotMemory`] in one word. [`SlotFlags::BUFFER`] tells which field is valid.
union MemoryWord {
    buffer: ManuallyDrop<Option<Buffer>>,
    target: usize,
}

/// The slot of one WQEBB or one receive entry.
///
/// The poster owns a slot until it publishes the request, and the poller from then until it retires
/// the request. Only the sequence number may be read without owning the slot.
#[repr(C, align(32))]
pub(crate) struct Slot {
    seq: AtomicU64,
    metadata: UnsafeCell<Metadata>,
    memory: UnsafeCell<MemoryWord>,
}

// SAFETY: every access to a cell demands that the caller own the slot.
unsafe impl Sync for Slot {}

impl Slot {
    /// Above every sequence number, so a free slot is never taken for an outstanding one.
    pub(crate) const FREE: u64 = u64::MAX;

    fn free() -> Self {
        let (operation, flags) = (Operation::Nop, SlotFlags::empty());
        let metadata = Metadata { id: 0, len: 0, operation, flags, quiet_from: 0 };
        Self {
            seq: Self::FREE.into(),
            metadata: metadata.into(),
            memory: MemoryWord { target: 0 }.into(),
        }
    }

    /// The sequence number of the last request that was put here, or [`Slot::FREE`].
    #[inline(always)]
    pub(crate) fn seq(&self) -> u64 {
        self.seq.load(Acquire)
    }

    /// # Safety
    /// The caller must be the poster, and the slot's last request must have been retired. The flags
    /// must lack [`SlotFlags::BUFFER`].
    #[inline(always)]
    pub(crate) unsafe fn fill(&self, seq: u64, mut metadata: Metadata, memory: SlotMemory) {
        if matches!(memory, SlotMemory::Buffer(_)) {
            metadata.flags |= SlotFlags::BUFFER;
        }
        // SAFETY: the slot is the caller's. Retiring took its buffer, so there is none to drop.
        unsafe {
            self.metadata.get().write(metadata);
            match memory {
                SlotMemory::Nothing => {}
                SlotMemory::Buffer(buffer) => {
                    (*self.memory.get()).buffer = ManuallyDrop::new(Some(buffer))
                }
                SlotMemory::Target(target) => (*self.memory.get()).target = target,
            }
        }
        self.seq.store(seq, Release);
    }

    #[inline(always)]
    pub(crate) fn clear(&self) {
        self.seq.store(Self::FREE, Release);
    }

    /// # Safety
    /// The caller must be the poster, or own the slot.
    #[inline(always)]
    pub(crate) unsafe fn metadata(&self) -> Metadata {
        // SAFETY: only the poster writes it, and only in a slot that it owns.
        unsafe { *self.metadata.get() }
    }

    /// # Safety
    /// The caller must own the slot while the result is used, and its buffer must not have been
    /// taken. The device must be done with the buffer, or never have been given it.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn buffer(&self) -> Option<&mut Buffer> {
        // SAFETY: passed on to the caller, and the flag tells the field.
        unsafe {
            let has_buffer = self.metadata().flags.contains(SlotFlags::BUFFER);
            has_buffer.then(|| (*(*self.memory.get()).buffer).as_mut().unwrap_unchecked())
        }
    }

    /// # Safety
    /// As for [`Slot::buffer`].
    #[inline(always)]
    pub(crate) unsafe fn take_buffer(&self) -> Option<Buffer> {
        // SAFETY: as in `buffer`.
        unsafe {
            self.buffer()?;
            Some((*(*self.memory.get()).buffer).take().unwrap_unchecked())
        }
    }

    /// # Safety
    /// The caller must own the slot, which must have been filled with [`SlotMemory::Target`].
    #[inline(always)]
    pub(crate) unsafe fn target(&self) -> usize {
        // SAFETY: passed on to the caller.
        unsafe { (*self.memory.get()).target }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.metadata.get_mut().flags.contains(SlotFlags::BUFFER) {
            // SAFETY: the flag tells the field.
            unsafe { ManuallyDrop::drop(&mut self.memory.get_mut().buffer) };
        }
    }
}

/// The slots of one ring. A reset starts the device's counter at 0 again, so the queue then takes
/// new slots.
#[derive(Clone)]
pub(crate) struct Slots(Arc<[Slot]>);

impl Slots {
    pub(crate) fn new(len: usize) -> Self {
        Self((0..len.next_power_of_two()).map(|_| Slot::free()).collect())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn get(&self, index: usize) -> &Slot {
        &self.0[index & (self.len() - 1)]
    }

    /// Every slot once, from `start` round the ring, each with its index.
    pub(crate) fn from(&self, start: usize) -> impl Iterator<Item = (usize, &Slot)> {
        (0..self.len()).map(move |i| start.wrapping_add(i)).map(|index| (index, self.get(index)))
    }

    pub(crate) fn view(&self) -> SlotsView {
        SlotsView { first: NonNull::from(&*self.0).cast(), mask: (self.len() - 1) * SLOT_BYTES }
    }
}

pub(crate) const SLOT_BYTES: usize = size_of::<Slot>();

/// [`Slots`] in the two words that the data path needs.
#[derive(Clone, Copy)]
pub(crate) struct SlotsView {
    first: NonNull<Slot>,
    /// The offset of the last slot, in bytes.
    mask: usize,
}

impl SlotsView {
    /// The slot that holds the byte at `offset`, modulo the array's size.
    ///
    /// # Safety
    /// The [`Slots`] must outlive the result.
    #[inline(always)]
    pub(crate) unsafe fn at<'a>(self, offset: usize) -> &'a Slot {
        // SAFETY: the mask leaves a multiple of a slot's size that is inside the array.
        unsafe { self.at_unmasked(offset & self.mask) }
    }

    /// # Safety
    /// As for [`SlotsView::at`], and a slot must start at `offset`.
    #[inline(always)]
    pub(crate) unsafe fn at_unmasked<'a>(self, offset: usize) -> &'a Slot {
        // SAFETY: passed on to the caller.
        unsafe { self.first.byte_add(offset).as_ref() }
    }

    pub(crate) fn as_ptr(self) -> *const Slot {
        self.first.as_ptr()
    }

    /// The offset of one of the view's slots.
    #[inline(always)]
    pub(crate) fn offset_of(self, slot: *const Slot) -> usize {
        slot.addr().wrapping_sub(self.first.addr().get())
    }
}
