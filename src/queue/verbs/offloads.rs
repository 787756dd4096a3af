//! Reading back the WQEs of windows and of raw Ethernet.

use std::{array, ptr};

use mlx5_hwdefs::{ChecksumFlags, CtrlSeg, EthSeg, KlmSeg, MkeyAccess, MkeyContextSeg, Umr};

use super::WqeReader;
use crate::hw::Segment;
use crate::memory::Registration;
use crate::sys::KeyHandle;
use crate::sys::verbs::*;

/// The objects that verbs needs for a bind, to go in the padding after the WQE's one KLM.
pub(crate) fn bind_objects(window: &KeyHandle, region: &Registration) -> Segment {
    zerocopy::transmute!([
        window.as_window().expose_provenance(),
        region.as_raw().expose_provenance()
    ])
}

impl WqeReader {
    /// Fills in a bind or an invalidation, and returns its opcode.
    ///
    /// # Safety
    /// The WQE writer must have written the WQE, and the request must be posted before another is
    /// read.
    pub(super) unsafe fn umr(&self, wqe: &[Segment], request: &mut ibv_send_wr) -> u32 {
        let ctrl = CtrlSeg::from_bytes(wqe[0]);
        let context: [Segment; 4] = array::from_fn(|ds| wqe[Umr::FIXED_DS - 4 + ds]);
        let (context, key): (MkeyContextSeg, _) = (zerocopy::transmute!(context), ctrl.imm.get());
        if context.is_free() {
            request.imm_data = key;
            return IBV_WR_LOCAL_INV;
        }
        let klm = KlmSeg::from_bytes(wqe[Umr::FIXED_DS]);
        let [window, region]: [usize; 2] = zerocopy::transmute!(wqe[Umr::FIXED_DS + 1]);
        let mw = ptr::with_exposed_provenance_mut::<ibv_mw>(window);
        // Providers take the current rkey from the `ibv_mw`, and leave it to us to update that.
        // SAFETY: the window is kept until the request has been retired, and only one QP at a time
        // has requests on it.
        unsafe { (*mw).rkey = key };
        let access_flags = [
            (MkeyAccess::REMOTE_READ, IBV_ACCESS_REMOTE_READ),
            (MkeyAccess::REMOTE_WRITE, IBV_ACCESS_REMOTE_WRITE),
            (MkeyAccess::ATOMIC, IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let granted =
            access_flags.into_iter().filter(|&(access, _)| context.access.contains(access));
        let bind_info = ibv_mw_bind_info {
            mr: ptr::with_exposed_provenance_mut(region),
            addr: klm.addr.get(),
            length: klm.byte_count.get().into(),
            mw_access_flags: granted.fold(0, |flags, (_, flag)| flags | flag),
        };
        // Soft-RoCE refuses a bind that has an immediate.
        request.imm_data = 0;
        request.bind_mw = BindMw { mw, rkey: key & !0xff | u32::from(context.key()), bind_info };
        IBV_WR_BIND_MW
    }

    /// Makes a frame's header the first SGE, and returns the ds at which the rest starts.
    ///
    /// # Safety
    /// The WQE writer must have written the WQE, and the request's list must have room for it.
    pub(super) unsafe fn frame(&self, wqe: &[Segment], request: &mut ibv_send_wr) -> usize {
        let segment = EthSeg::from_bytes(wqe[1]);
        let len = segment.inline_hdr_sz.get();
        let header = wqe[1..].as_flattened()[EthSeg::HEADER_OFFSET..].as_ptr();
        if segment.cs_flags != ChecksumFlags::empty() {
            request.send_flags |= IBV_SEND_IP_CSUM;
        }
        let addr = header.expose_provenance() as u64;
        // SAFETY: the caller vouches for the room.
        unsafe {
            request.sg_list.write(ibv_sge { addr, length: len.into(), lkey: self.memory.lkey })
        };
        1 + EthSeg::ds(len.into())
    }
}
