//! Completion queues.

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::context::export;
use super::handle::{Handle, check, unsupported};
use super::mlx5dv::*;
use super::verbs::*;
use super::{Channel, Context, Mlx5};

/// The clock of the timestamps that a provider's extended CQ reports.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum Timestamps {
    WallClock = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    Cycles = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
}

/// Selects the call that creates a CQ.
#[derive(Clone, Copy)]
pub(crate) enum CqKind {
    Plain,
    Timestamped(Timestamps),
    /// `mlx5dv_create_cq`. If `cqe_size` is `None`, libmlx5 chooses the size.
    Mlx5 {
        mlx5: &'static Mlx5,
        cqe_size: Option<u16>,
        compressed: bool,
        cycles: bool,
    },
}

pub(crate) struct Cq {
    handle: Handle<ibv_cq>,
    /// Set if the CQ must be polled with [`Cq::poll_timestamped`].
    pub(crate) stamps: Option<Timestamps>,
    _channel: Option<Arc<Channel>>,
    pub(crate) context: Arc<Context>,
}

impl Cq {
    pub(crate) fn new(
        context: Arc<Context>,
        entries: u32,
        channel: Option<Arc<Channel>>,
        kind: CqKind,
    ) -> io::Result<Self> {
        let (verbs, raw) = (context.verbs, context.as_ptr());
        let events = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.as_ptr());
        let mut attr = ibv_cq_init_attr_ex { cqe: entries, channel: events, ..Default::default() };
        let (destroy, mut stamps) = (verbs.ibv_destroy_cq, None);
        let handle = match kind {
            CqKind::Plain => {
                let (create, cqe) = (verbs.ibv_create_cq, entries.cast_signed());
                // SAFETY: the context and the channel are live, and the CQ keeps them so.
                unsafe { Handle::create(destroy, || create(raw, cqe, ptr::null_mut(), events, 0)) }
            }
            CqKind::Timestamped(clock) => {
                let create = context.extension().and_then(|extension| extension.create_cq_ex);
                let create = create.ok_or_else(unsupported)?;
                (stamps, attr.wc_flags) = (Some(clock), IBV_WC_STANDARD_FLAGS | clock as u64);
                // SAFETY: as above, and an `ibv_cq_ex` starts with an `ibv_cq`.
                unsafe { Handle::create(destroy, || create(raw, &mut attr).cast()) }
            }
            CqKind::Mlx5 { mlx5, cqe_size, compressed, cycles } => {
                let (create, mut dv) = (mlx5.mlx5dv_create_cq, mlx5dv_cq_init_attr::default());
                if let Some(cqe_size) = cqe_size {
                    (dv.comp_mask, dv.cqe_size) = (MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, cqe_size);
                }
                if compressed {
                    dv.comp_mask |= MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE;
                    dv.cqe_comp_res_format = MLX5DV_CQE_RES_FORMAT_HASH;
                }
                if cycles {
                    attr.wc_flags = IBV_WC_STANDARD_FLAGS | Timestamps::Cycles as u64;
                }
                // SAFETY: as above.
                unsafe { Handle::create(destroy, || create(raw, &mut attr, &mut dv).cast()) }
            }
        }?;
        Ok(Self { handle, stamps, _channel: channel, context })
    }

    /// Returns `None` if the CQ belongs to another context or another channel.
    ///
    /// # Safety
    /// `cq` must be a CQ that outlives the result.
    pub(crate) unsafe fn adopt(
        context: Arc<Context>,
        channel: Option<Arc<Channel>>,
        cq: NonNull<ibv_cq>,
    ) -> Option<Self> {
        // SAFETY: passed on to the caller.
        let (handle, raw) = unsafe { (Handle::adopt(cq), cq.read()) };
        let fits = raw.context == context.as_ptr()
            && channel.as_ref().is_none_or(|c| c.as_ptr() == raw.channel);
        fits.then(|| Self { handle, stamps: None, _channel: channel, context })
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut ibv_cq {
        self.handle.as_ptr()
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.handle.is_inherited()
    }

    /// Returns the number of completions that the CQ can hold.
    pub(crate) fn entries(&self) -> u32 {
        // SAFETY: the CQ is live.
        unsafe { (*self.as_ptr()).cqe }.cast_unsigned()
    }

    /// Returns the number of the CQ's events that have been acknowledged. Nothing may be
    /// acknowledging one meanwhile.
    pub(crate) fn events(&self) -> u32 {
        // SAFETY: the CQ is live.
        unsafe { (*self.as_ptr()).comp_events_completed }
    }

    /// Takes the ring over from libmlx5. `mlx5` must drive this device.
    pub(crate) fn export(&self, mlx5: &Mlx5) -> io::Result<mlx5dv_cq> {
        let mut out = mlx5dv_cq::default();
        let objects = mlx5dv_obj { cq_in: self.as_ptr(), cq_out: &mut out, ..Default::default() };
        // SAFETY: the CQ is live and `out` is zeroed.
        unsafe { export(mlx5, objects, MLX5DV_OBJ_CQ) }.map(|()| out)
    }

    /// Calls `ibv_poll_cq`. The CQ must not have been exported.
    #[inline]
    pub(crate) fn poll(&self, completions: &mut [ibv_wc]) -> Option<usize> {
        // Truncating the length can only lower it.
        let room = completions.len() as c_int & c_int::MAX;
        // SAFETY: the CQ and its context are live, and the slice has `room` entries.
        let count = unsafe {
            (*self.context.as_ptr()).poll_cq?(self.as_ptr(), room, completions.as_mut_ptr())
        };
        Some(count.cast_unsigned() as usize).filter(|&count| count <= completions.len())
    }

    /// Polls through the extended interface, and stores each completion's timestamp in `times`.
    pub(crate) fn poll_timestamped<'a>(
        &self,
        completions: &'a mut [ibv_wc],
        times: &mut [u64],
    ) -> Option<&'a [ibv_wc]> {
        let (cq, stamps, mut count) = (self.as_ptr().cast::<ibv_cq_ex>(), self.stamps?, 0);
        // SAFETY: a CQ with timestamps is an extended CQ, and is live. The calls follow the order
        // in ibv_create_cq_ex(3).
        unsafe {
            let (start, next, end) = ((*cq).start_poll?, (*cq).next_poll?, (*cq).end_poll?);
            for (completion, time) in completions.iter_mut().zip(times) {
                let result = if count == 0 { start(cq, &mut Default::default()) } else { next(cq) };
                match result {
                    0 => (*completion, *time) = current(cq, stamps),
                    errno if errno == libc::ENOENT || count != 0 => break,
                    _ => return None,
                }
                count += 1;
            }
            if count != 0 {
                end(cq);
            }
        }
        completions.get(..count)
    }

    /// Calls `ibv_req_notify_cq`. The CQ must not have been exported.
    pub(crate) fn request_event(&self, solicited_only: bool) -> io::Result<()> {
        // SAFETY: the CQ and its context are live.
        unsafe {
            let arm = (*self.context.as_ptr()).req_notify_cq.ok_or_else(unsupported)?;
            check(arm(self.as_ptr(), solicited_only.into()))
        }
    }
}

/// # Safety
/// `cq` must be an extended CQ that was created with `stamps`, and a poll must be in progress.
unsafe fn current(cq: *mut ibv_cq_ex, stamps: Timestamps) -> (ibv_wc, u64) {
    // SAFETY: passed on to the caller. Only the fields that the completion has are read.
    unsafe {
        macro_rules! read {
            ($field:ident) => {
                (*cq).$field.map_or(0, |read| read(cq))
            };
        }
        let (wr_id, status) = ((*cq).wr_id, (*cq).status);
        let mut wc = ibv_wc { wr_id, status, qp_num: read!(read_qp_num), ..Default::default() };
        if status != IBV_WC_SUCCESS {
            return (ibv_wc { vendor_err: read!(read_vendor_err), ..wc }, 0);
        }
        (wc.opcode, wc.byte_len) = (read!(read_opcode), read!(read_byte_len));
        if wc.opcode & IBV_WC_RECV != 0 {
            (wc.wc_flags, wc.imm_data) = (read!(read_wc_flags), read!(read_imm_data));
            (wc.src_qp, wc.slid) = (read!(read_src_qp), read!(read_slid) as u16);
            (wc.sl, wc.dlid_path_bits) = (read!(read_sl), read!(read_dlid_path_bits));
        }
        match stamps {
            Timestamps::WallClock => (wc, read!(read_completion_wallclock_ns)),
            Timestamps::Cycles => (wc, read!(read_completion_ts)),
        }
    }
}
