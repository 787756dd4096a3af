//! Binding and invalidating a memory window.

use std::ffi::c_int;

use mlx5_direct::ffi::hw::Segment;
use mlx5_direct::ffi::*;
use mlx5_hwdefs::{
    Be32, CtrlFlags, DS_BYTES, KlmSeg, MkeyAccess, MkeyContextSeg, MkeyMask, UmrCtrlSeg, UmrFlags,
};

use crate::sq::{Sq, Wqe};

/// A change of a window. A range of no bytes invalidates the window.
pub(crate) struct Bind {
    rkey: u32,
    new_rkey: u32,
    is_type_2: bool,
    range: ibv_mw_bind_info,
    wc_opcode: u32,
}

impl Bind {
    pub(crate) fn window(rkey: u32, new_rkey: u32, mw_type: u32, range: ibv_mw_bind_info) -> Self {
        Self {
            rkey,
            new_rkey,
            is_type_2: mw_type == IBV_MW_TYPE_2,
            range,
            wc_opcode: IBV_WC_BIND_MW,
        }
    }

    pub(crate) fn invalidate(rkey: u32) -> Self {
        Self {
            wc_opcode: IBV_WC_LOCAL_INV,
            ..Self::window(rkey, 0, IBV_MW_TYPE_2, ibv_mw_bind_info::default())
        }
    }

    /// Writes what follows the control segment, and fences the next request.
    ///
    /// # Safety
    /// A range with bytes must name a live MR.
    pub(crate) unsafe fn write(&self, sq: &Sq, wqe: &mut Wqe) -> Result<(), c_int> {
        let ibv_mw_bind_info { mr, addr, length, mw_access_flags } = self.range;
        wqe.set_immediate(Be32::new(self.rkey));
        if length > KlmSeg::MAX_LEN.into() {
            return Err(libc::EOPNOTSUPP);
        }
        let (binds, key) = (length != 0, self.new_rkey as u8);
        let mut flags = UmrFlags::INLINE | UmrFlags::TRANSLATION_OFFSET;
        flags.set(if binds { UmrFlags::CHECK_FREE } else { UmrFlags::CHECK_QPN }, self.is_type_2);
        let mut mask = MkeyMask::FREE | MkeyMask::KEY;
        mask.set(MkeyMask::QPN, self.is_type_2);
        mask.set(MkeyMask::LEN | MkeyMask::START_ADDR | MkeyMask::ACCESS, binds);
        let ctrl: [Segment; 3] = zerocopy::transmute!(UmrCtrlSeg::new(flags, binds.into(), mask));
        ctrl.into_iter().for_each(|segment| wqe.push(segment));

        let has = |flag| mw_access_flags & flag != 0;
        let mut access = MkeyAccess::empty();
        access.set(MkeyAccess::LOCAL_WRITE, has(IBV_ACCESS_LOCAL_WRITE));
        access.set(MkeyAccess::REMOTE_WRITE, has(IBV_ACCESS_REMOTE_WRITE));
        access.set(MkeyAccess::REMOTE_READ, has(IBV_ACCESS_REMOTE_READ));
        access.set(MkeyAccess::ATOMIC, has(IBV_ACCESS_REMOTE_ATOMIC));
        let qpn = if binds && self.is_type_2 { sq.qpn } else { MkeyContextSeg::ANY_QP };
        let start = if has(IBV_ACCESS_ZERO_BASED) { 0 } else { addr };
        let new = MkeyContextSeg::new(access, qpn, key, start, length);
        // The fields that the mask leaves out keep the ring's old bytes.
        let old: [Segment; 4] = std::array::from_fn(|at| sq.ring.load(wqe.end + at * DS_BYTES));
        let old = MkeyContextSeg { qpn_mkey: new.qpn_mkey, ..zerocopy::transmute!(old) };
        let MkeyContextSeg { free, access, start_addr, len, .. } = new;
        let context = match binds {
            true => MkeyContextSeg { free, access, start_addr, len, ..old },
            false => MkeyContextSeg { free: MkeyContextSeg::INVALID.free, ..old },
        };
        let context: [Segment; 4] = zerocopy::transmute!(context);
        context.into_iter().for_each(|segment| wqe.push(segment));

        if binds {
            // SAFETY: passed on to the caller.
            wqe.push(KlmSeg::new(addr, length as u32, unsafe { (*mr).lkey }).to_bytes());
            (1..UmrCtrlSeg::list_ds(1)).for_each(|_| wqe.push(Segment::default()));
        }
        sq.slot(wqe.start).umr_opcode.set(self.wc_opcode);
        sq.set_fence(CtrlFlags::SMALL_FENCE);
        Ok(())
    }
}
