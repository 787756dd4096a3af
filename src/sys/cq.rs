//! CQs.

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::context::export;
use super::handle::{Handle, check, clear_errno, unsupported};
use super::mlx5dv::*;
use super::verbs::*;
use super::{Channel, Context, Mlx5};

/// The time that a provider's extended CQ gives with each completion.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timestamps {
    WallClock,
    Cycles,
}

impl Timestamps {
    fn wc_flags(self) -> u64 {
        IBV_WC_STANDARD_FLAGS
            | match self {
                Self::WallClock => IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
                Self::Cycles => IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
            }
    }
}

/// Which call makes a CQ.
#[derive(Clone, Copy)]
pub(crate) enum CqKind {
    Plain,
    Timestamped(Timestamps),
    /// Without `cqe_size` the library chooses.
    Mlx5 {
        mlx5: &'static Mlx5,
        cqe_size: Option<u16>,
        compressed: bool,
        cycles: bool,
    },
}

pub(crate) struct Cq {
    handle: Handle<ibv_cq>,
    /// Present if it is to be read with [`Cq::poll_timestamped`].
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
        let mut attr = ibv_cq_init_attr_ex {
            cqe: entries,
            channel: channel.as_ref().map_or(ptr::null_mut(), |channel| channel.as_ptr()),
            ..Default::default()
        };
        clear_errno();
        // SAFETY: the context and the channel are live, and the CQ keeps them so. An `ibv_cq_ex`
        // starts with an `ibv_cq`.
        let handle = unsafe {
            let cq = match kind {
                CqKind::Plain => (verbs.ibv_create_cq)(
                    raw,
                    entries.cast_signed(),
                    ptr::null_mut(),
                    attr.channel,
                    0,
                ),
                CqKind::Timestamped(stamps) => {
                    let create = context.extension().and_then(|extension| extension.create_cq_ex);
                    attr.wc_flags = stamps.wc_flags();
                    create.ok_or_else(unsupported)?(raw, &mut attr).cast()
                }
                CqKind::Mlx5 { mlx5, cqe_size, compressed, cycles } => {
                    let mut dv = mlx5dv_cq_init_attr::default();
                    if let Some(cqe_size) = cqe_size {
                        (dv.comp_mask, dv.cqe_size) = (MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, cqe_size);
                    }
                    if compressed {
                        dv.comp_mask |= MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE;
                        dv.cqe_comp_res_format = MLX5DV_CQE_RES_FORMAT_HASH;
                    }
                    if cycles {
                        attr.wc_flags = Timestamps::Cycles.wc_flags();
                    }
                    (mlx5.mlx5dv_create_cq)(raw, &mut attr, &mut dv).cast()
                }
            };
            Handle::own(cq, verbs.ibv_destroy_cq)
        }?;
        let stamps = if let CqKind::Timestamped(stamps) = kind { Some(stamps) } else { None };
        Ok(Self { handle, stamps, _channel: channel, context })
    }

    /// Gives `None` if the CQ belongs to another context, or not to the given channel.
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

    /// The completions that it can hold.
    pub(crate) fn entries(&self) -> u32 {
        // SAFETY: the CQ is live.
        unsafe { (*self.as_ptr()).cqe }.cast_unsigned()
    }

    /// From now on libmlx5 leaves the ring alone. `mlx5` must drive this device.
    pub(crate) fn export(&self, mlx5: &Mlx5) -> io::Result<mlx5dv_cq> {
        let mut out = mlx5dv_cq::default();
        let objects = mlx5dv_obj { cq_in: self.as_ptr(), cq_out: &mut out, ..Default::default() };
        // SAFETY: the CQ is live and `out` is zeroed.
        unsafe { export(mlx5, objects, MLX5DV_OBJ_CQ) }.map(|()| out)
    }

    /// `ibv_poll_cq`. Not for an exported CQ.
    #[inline]
    pub(crate) fn poll(&self, completions: &mut [ibv_wc]) -> Option<usize> {
        // Cutting bits off can only ask for fewer.
        let room = completions.len() as c_int & c_int::MAX;
        // SAFETY: the CQ and its context are live, and the slice has `room` entries.
        let count = unsafe {
            (*self.context.as_ptr()).poll_cq?(self.as_ptr(), room, completions.as_mut_ptr())
        };
        Some(count.cast_unsigned() as usize).filter(|&count| count <= completions.len())
    }

    /// As [`Cq::poll`], through the extended interface, and with the time of each completion.
    pub(crate) fn poll_timestamped<'a>(
        &self,
        completions: &'a mut [ibv_wc],
        times: &mut [u64],
    ) -> Option<&'a [ibv_wc]> {
        let (cq, stamps, mut count) = (self.as_ptr().cast::<ibv_cq_ex>(), self.stamps?, 0);
        // SAFETY: a CQ with stamps is an extended one, and is live. The calls go in the order that
        // ibv_create_cq_ex(3) gives.
        unsafe {
            let (start, next, end) = ((*cq).start_poll?, (*cq).next_poll?, (*cq).end_poll?);
            for (completion, time) in completions.iter_mut().zip(times) {
                match if count == 0 {
                    start(cq, &mut ibv_poll_cq_attr::default())
                } else {
                    next(cq)
                } {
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

    /// `ibv_req_notify_cq`. Not for an exported CQ.
    pub(crate) fn request_event(&self, solicited_only: bool) -> io::Result<()> {
        // SAFETY: the CQ and its context are live.
        let result = unsafe {
            (*self.context.as_ptr())
                .req_notify_cq
                .map(|arm| arm(self.as_ptr(), solicited_only.into()))
        };
        check(result.unwrap_or(libc::EOPNOTSUPP))
    }
}

/// # Safety
/// `cq` must be an extended CQ that was made with `stamps`, and be at a completion.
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
