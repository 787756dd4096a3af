//! User-mode memory registration: the WQE that binds, lays out or invalidates a key.
//!
//! A UMR is a control segment, whose last word is the key, then a [`UmrCtrlSeg`], a [`MkeyContextSeg`]
//! and a translation list padded with zeros to whole blocks.

use core::fmt;

use crate::wqe::separator;
use crate::{
    Be16, Be32, Be64, DS_BYTES, DecodeError, Opcode, QUEUE_NUMBER_MASK, Translation, WQEBB_BYTES,
    wqebbs,
};

flags! {
    /// The flags of a UMR control segment, which say how the UMR is carried out.
    UmrFlags: u8 {
        /// Fail unless the key belongs to the QP that posts this.
        const CHECK_QPN = 0x08;
        /// The translation offset is valid.
        const TRANSLATION_OFFSET = 0x10;
        /// Fail unless the key is free.
        const CHECK_FREE = 0x20;
        /// The translation list is in the WQE.
        const INLINE = 0x80;
    }
}

flags! {
    /// The fields of a key's context that a UMR changes. The device ignores the others.
    MkeyMask: u64 {
        /// The UMR changes the mkey's length.
        const LEN = 1 << 0;
        /// The UMR changes the mkey's start address.
        const START_ADDR = 1 << 6;
        /// The key's low byte.
        const KEY = 1 << 13;
        /// The QP that the key belongs to.
        const QPN = 1 << 14;
        /// The access flag for local writes.
        const LOCAL_WRITE = 1 << 18;
        /// The access flag for remote reads.
        const REMOTE_READ = 1 << 19;
        /// The access flag for remote writes.
        const REMOTE_WRITE = 1 << 20;
        /// The access flag for remote atomics.
        const ATOMIC = 1 << 21;
        /// Whether the key is free.
        const FREE = 1 << 29;
    }
}

impl MkeyMask {
    /// All four access flags.
    pub const ACCESS: Self =
        Self::LOCAL_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_WRITE).union(Self::ATOMIC);
}

flags! {
    /// The access flags of an mkey.
    MkeyAccess: u8 {
        /// The mkey allows local reads.
        const LOCAL_READ = 0x04;
        /// The mkey allows local writes.
        const LOCAL_WRITE = 0x08;
        /// The mkey allows a peer's READs.
        const REMOTE_READ = 0x10;
        /// The mkey allows a peer's WRITEs.
        const REMOTE_WRITE = 0x20;
        /// The mkey allows a peer's atomics.
        const ATOMIC = 0x40;
    }
}

layout! {
    /// The UMR control segment (`mlx5_wqe_umr_ctrl_seg`): what a UMR changes, and the size of its
    /// list. With the control segment it fills one block.
    #[doc(alias = "mlx5_wqe_umr_ctrl_seg")]
    UmrCtrlSeg[48] {
        /// How the UMR is carried out.
        flags @ 0: UmrFlags,
        /// Reserved, and always zero.
        reserved0 @ 1: [u8; 3],
        /// The size of the translation list in ds, padding included.
        klm_octowords @ 4: Be16,
        /// Where in the key's own list this one goes.
        translation_offset @ 6: Be16,
        /// The fields of the mkey that change, as a [`MkeyMask`].
        mkey_mask @ 8: Be64,
        /// Reserved, and always zero.
        reserved1 @ 16: [u8; 32],
    }
}

impl UmrCtrlSeg {
    /// Returns the segment before a list of `entries`, counting a repeat header and not the
    /// padding.
    #[inline]
    pub const fn new(flags: UmrFlags, entries: usize, mask: MkeyMask) -> Self {
        Self {
            flags,
            reserved0: [0; 3],
            klm_octowords: Be16::new(Self::list_ds(entries) as u16),
            translation_offset: Be16::new(0),
            mkey_mask: Be64::new(mask.bits()),
            reserved1: [0; 32],
        }
    }

    /// Returns the ds that a list of `entries` takes, padding included.
    #[inline]
    pub const fn list_ds(entries: usize) -> usize {
        wqebbs(entries) * (WQEBB_BYTES / DS_BYTES)
    }

    /// Returns the fields that change.
    #[inline]
    pub const fn mask(&self) -> MkeyMask {
        MkeyMask::from_bits_retain(self.mkey_mask.get())
    }
}

layout! {
    /// The new state of an mkey (`mlx5_wqe_mkey_context_seg`).
    #[doc(alias = "mlx5_wqe_mkey_context_seg")]
    MkeyContextSeg[64] {
        /// Bit 6 says that the key is free, and so allows nothing.
        free @ 0: u8,
        /// Reserved, and always zero.
        reserved0 @ 1: u8,
        /// The mkey's access flags.
        access @ 2: MkeyAccess,
        /// Reserved, and always zero.
        reserved1 @ 3: u8,
        /// The QP that the key belongs to (24 bits) and the key's low byte.
        qpn_mkey @ 4: Be32,
        /// Reserved, and always zero.
        reserved2 @ 8: [u8; 8],
        /// The address of the key's first byte.
        start_addr @ 16: Be64,
        /// The bytes that the key covers.
        len @ 24: Be64,
        /// Reserved, and always zero.
        reserved3 @ 32: [u8; 32],
    }
}

impl MkeyContextSeg {
    const FREE: u8 = 0x40;
    /// The QP number of a key that belongs to no one QP.
    pub const ANY_QP: u32 = QUEUE_NUMBER_MASK;
    /// The context that frees a key.
    pub const INVALID: Self =
        Self { free: Self::FREE, ..Self::new(MkeyAccess::empty(), Self::ANY_QP, 0, 0, 0) };

    /// Returns the context of a key in use. `key` is its new low byte.
    #[inline]
    pub const fn new(access: MkeyAccess, qpn: u32, key: u8, start_addr: u64, len: u64) -> Self {
        Self {
            access,
            qpn_mkey: Be32::new(qpn << 8 | key as u32),
            start_addr: Be64::new(start_addr),
            len: Be64::new(len),
            ..Self::from_bytes([0; 64])
        }
    }

    /// Returns whether the key becomes free.
    #[inline]
    pub const fn is_free(&self) -> bool {
        self.free & Self::FREE != 0
    }

    /// Returns the QP that the key belongs to.
    #[inline]
    pub const fn qpn(&self) -> u32 {
        self.qpn_mkey.get() >> 8
    }

    /// Returns the key's low byte.
    #[inline]
    pub const fn key(&self) -> u8 {
        self.qpn_mkey.get() as u8
    }
}

/// The decoded body of a UMR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Umr<'a> {
    ctrl: &'a [u8; 48],
    context: &'a [u8; 64],
    list: &'a [u8],
}

impl<'a> Umr<'a> {
    /// The ds of a UMR before its list, the control segment included.
    pub const FIXED_DS: usize = 8;

    /// Decodes what follows the control segment. The list must be inline.
    pub(crate) fn parse(body: &'a [u8]) -> Result<Self, DecodeError> {
        let (ctrl, after) = body.split_first_chunk().ok_or(DecodeError::TooFewDs)?;
        let (context, list) = after.split_first_chunk().ok_or(DecodeError::TooFewDs)?;
        let seg = UmrCtrlSeg::from_bytes(*ctrl);
        if !seg.flags.contains(UmrFlags::INLINE) {
            return Err(DecodeError::Opcode(Opcode::UMR));
        }
        let len = usize::from(seg.klm_octowords.get()) * DS_BYTES;
        let list = list.get(..len).ok_or(DecodeError::TooFewDs)?;
        Translation::parse(list)?;
        Ok(Self { ctrl, context, list })
    }

    /// Returns the control segment, which says what changes.
    #[inline]
    pub const fn ctrl(&self) -> UmrCtrlSeg {
        UmrCtrlSeg::from_bytes(*self.ctrl)
    }

    /// Returns the mkey's new context. Only the fields in the mask mean anything.
    #[inline]
    pub const fn context(&self) -> MkeyContextSeg {
        MkeyContextSeg::from_bytes(*self.context)
    }

    /// Returns the memory that the key stands for.
    pub fn translation(&self) -> Translation<'a> {
        Translation::parse(self.list).unwrap_or_default()
    }
}

impl fmt::Display for Umr<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ctrl, context, separator) = (self.ctrl(), self.context(), separator(f));
        let mask = ctrl.mask();
        write!(f, "umr flags={} mask={mask}{separator}mkey", ctrl.flags)?;
        if mask.contains(MkeyMask::FREE) {
            write!(f, " free={}", u8::from(context.is_free()))?;
        }
        for (field, name, value) in [
            (MkeyMask::KEY, "key", context.key().into()),
            (MkeyMask::QPN, "qpn", context.qpn().into()),
            (MkeyMask::START_ADDR, "start", context.start_addr.get()),
        ] {
            if mask.contains(field) {
                write!(f, " {name}={value:#x}")?;
            }
        }
        if mask.contains(MkeyMask::LEN) {
            write!(f, " len={}", context.len.get())?;
        }
        if mask.intersects(MkeyMask::ACCESS) {
            write!(f, " access={}", context.access)?;
        }
        match self.translation() {
            Translation::List(mut klms) => klms.try_for_each(|klm| write!(f, "{separator}{klm}")),
            Translation::Interleaved(header, mut entries) => {
                write!(f, "{separator}{header}")?;
                entries.try_for_each(|entry| write!(f, "{separator}{entry}"))
            }
        }
    }
}
