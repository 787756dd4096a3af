//! What must be known of libmlx5's objects that mlx5dv does not export.
//!
//! A QP's user index has a fixed place, which is checked. Each other offset is found on a CQ that the program never sees, by watching what libmlx5
//! does. If that fails, the device is left to libmlx5.

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use mlx5_direct::ffi::*;
use mlx5_hwdefs::AddressVector;

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// The word of a CQ that holds its consumer index. With that shared, libmlx5 can still poll the
    /// CQEs of the queues that it keeps, remove them, and resize the CQ.
    index: usize,
    /// The word and the bit with which `mlx5dv_init_obj` marks a CQ as exported. libmlx5 removes no
    /// CQE from such a CQ.
    exported: (usize, u32),
    /// The offset of the address vector in an AH.
    pub(crate) av: usize,
}

/// A CQ's words that [`Layout`] names.
pub(crate) struct CqWords {
    pub(crate) index: &'static AtomicU32,
    flags: &'static AtomicU32,
    exported: u32,
}

impl CqWords {
    pub(crate) fn is_exported(&self) -> bool {
        self.flags.load(Relaxed) & self.exported != 0
    }

    pub(crate) fn set_exported(&self, is_exported: bool) {
        if is_exported {
            self.flags.fetch_or(self.exported, Relaxed);
        } else {
            self.flags.fetch_and(!self.exported, Relaxed);
        }
    }
}

/// # Safety
/// The word must be inside a CQ that lives while the result is used.
unsafe fn word(cq: *mut ibv_cq, index: usize) -> &'static AtomicU32 {
    // SAFETY: passed on to the caller.
    unsafe { AtomicU32::from_ptr(cq.cast::<u32>().add(index)) }
}

/// # Safety
/// `cq` must be one of this libmlx5.
pub(crate) unsafe fn export_cq(mlx5: &Mlx5, cq: *mut ibv_cq) -> Option<mlx5dv_cq> {
    let mut out = mlx5dv_cq::default();
    let mut object = mlx5dv_obj { cq_in: cq, cq_out: &mut out, ..Default::default() };
    // SAFETY: passed on to the caller.
    (unsafe { (mlx5.mlx5dv_init_obj)(&mut object, MLX5DV_OBJ_CQ) } == 0).then_some(out)
}

/// The number by which a QP's CQEs name it. libmlx5's QP is one allocation, which starts with a type
/// of 0 and this number, and goes on with the `ibv_qp`.
///
/// # Safety
/// `qp` must be a live QP of libmlx5.
pub(crate) unsafe fn user_index(qp: *mut ibv_qp) -> Option<u32> {
    let start = qp.cast::<[u32; 2]>().wrapping_sub(1);
    // SAFETY: malloc's alignment shows that the allocation does not start with the `ibv_qp`.
    let [kind, uidx] = start.cast::<libc::max_align_t>().is_aligned().then(|| unsafe { *start })?;
    (kind == 0 && uidx < 1 << 24).then_some(uidx)
}

impl Layout {
    /// # Safety
    /// `context` must be an open context of this libmlx5, whose own functions are in `ops`.
    pub(crate) unsafe fn find(
        mlx5: &Mlx5,
        ops: &ibv_context,
        context: *mut ibv_context,
    ) -> Option<Self> {
        let (create, poll, destroy) = (ops.create_cq?, ops.poll_cq?, ops.destroy_cq?);
        // SAFETY: no other thread knows the CQ.
        unsafe {
            let cq = create(context, 1, ptr::null_mut(), 0);
            if cq.is_null() {
                return None;
            }
            let found = Self::find_in_cq(mlx5, poll, cq);
            destroy(cq);
            let (index, exported) = found?;
            Some(Self { index, exported, av: Self::find_av(mlx5, context)? })
        }
    }

    /// # Safety
    /// `cq` must be a new CQ that no other thread knows.
    unsafe fn find_in_cq(
        mlx5: &Mlx5,
        poll: PollCq,
        cq: *mut ibv_cq,
    ) -> Option<(usize, (usize, u32))> {
        // SAFETY: an `ibv_cq` starts the zeroed allocation that holds libmlx5's CQ.
        unsafe {
            let len = libc::malloc_usable_size(cq.cast()) / size_of::<u32>();
            let words = || (0..len).map(|at| word(cq, at).load(Relaxed)).collect::<Vec<_>>();
            let (before, export, after) = (words(), export_cq(mlx5, cq)?, words());
            let changes: Vec<_> = (0..len)
                .map(|at| (at, before[at] ^ after[at]))
                .filter(|change| change.1 != 0)
                .collect();
            let [exported] = changes[..] else { return None };

            // The index lies between the CQ's number and the address of its doorbell record.
            let address: [u32; 2] = zerocopy::transmute!(export.dbrec.addr());
            let record = after.windows(2).position(|words| words == address)?;
            let index = (record.checked_sub(3)?..record - 1)
                .find(|&at| after[at..at + 2] == [export.cqn, 0])?
                + 1;
            // A poll publishes the index, even if it asks for no completion.
            let is_published = [1, 0].into_iter().all(|value| {
                word(cq, index).store(value, Relaxed);
                poll(cq, 0, ptr::null_mut()) == 0 && export.dbrec.read_volatile() == value.to_be()
            });
            (is_published && exported.1.is_power_of_two()).then_some((index, exported))
        }
    }

    /// Exporting an AH only returns the address of its vector, so a blank AH serves.
    ///
    /// # Safety
    /// `context` must be an open context of this libmlx5.
    unsafe fn find_av(mlx5: &Mlx5, context: *mut ibv_context) -> Option<usize> {
        let mut blank = [ibv_ah::default(); 64];
        blank[0].context = context;
        let (ah, mut out) = (blank.as_mut_ptr(), mlx5dv_ah::default());
        let mut object = mlx5dv_obj { ah_in: ah, ah_out: &mut out, ..Default::default() };
        // SAFETY: the AH has its context, and is larger than libmlx5's.
        let status = unsafe { (mlx5.mlx5dv_init_obj)(&mut object, MLX5DV_OBJ_AH) };
        let offset = out.av.addr().wrapping_sub(ah.addr());
        (status == 0 && offset <= size_of_val(&blank) - size_of::<AddressVector>())
            .then_some(offset)
    }

    /// # Safety
    /// `cq` must be one of this libmlx5, and live while the result is used.
    pub(crate) unsafe fn words(&self, cq: *mut ibv_cq) -> CqWords {
        let (flags, exported) = self.exported;
        // SAFETY: every CQ is laid out as the one in which the words were found.
        unsafe { CqWords { index: word(cq, self.index), flags: word(cq, flags), exported } }
    }
}
