//! The UMR requests, which change an mkey.
//!
//! A UMR also changes the driver's record of the mkey. A failed `Chain` could not undo that, so a
//! `Chain` takes no UMRs. The send queue fences the request that follows a UMR.

#![allow(unsafe_code)]

use std::{fmt, iter};

use mlx5_hwdefs::{MkeyAccess, MkeyContextSeg, MkeyMask, Opcode, UmrCtrlSeg, UmrFlags};

use super::layout::FROZEN;
use super::{IndirectKey, Key, Layout, MemoryKey, Window};
use crate::error::Operation;
use crate::error::PostError::{self, Invalid, Unsupported};
use crate::hw::Segment;
use crate::memory::{Access, Piece, RemoteRegion};
use crate::qp::{Connected, QueuePair, Rc, Request, kind};
use crate::queue::{SendQueue, Writer, verbs};

/// Marks a UMR request: the mapping, binding or invalidation of an mkey.
pub struct Change<'q> {
    key: &'q mut Key,
    action: Action<'q>,
}

#[derive(Clone, Copy, Debug)]
enum Action<'q> {
    /// The last field is the most pieces that the mkey can map.
    Map(Layout<'q>, Access, usize),
    Bind(Piece<'q>, Access),
    Invalidate,
}

impl fmt::Debug for Change<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.action.fmt(f)
    }
}

impl<'q> Writer<'q> {
    fn change(self, key: &'q mut Key, action: Action<'q>) -> Request<'q, Change<'q>> {
        let operation = match action {
            Action::Map(..) => Operation::Map,
            Action::Bind(..) => Operation::Bind,
            Action::Invalidate => Operation::Invalidate,
        };
        let wqe = self.start(operation, Opcode::UMR, Self::ANY, &[]);
        Request { wqe, kind: Change { key, action } }
    }
}

impl<T: Connected, R> QueuePair<T, R> {
    /// Starts binding `window` to `piece` under a new rkey, as `IBV_WR_BIND_MW` does. Only this
    /// QP's peer can use the window. The region must have [`Access::WINDOWS`], and the QP must be
    /// built with [`windows`](crate::QpBuilder::windows).
    #[doc(alias("IBV_WR_BIND_MW", "ibv_wr_bind_mw"))]
    pub fn bind<'q>(
        &'q mut self,
        window: &'q mut Window,
        piece: Piece<'q>,
        access: Access,
    ) -> Request<'q, Change<'q>> {
        self.writer().change(&mut window.key, Action::Bind(piece, access))
    }

    /// Starts invalidating a memory window or an indirect key, as `IBV_WR_LOCAL_INV` does. Add a
    /// [fence](Request::fence) if an earlier READ may still be writing through the mkey.
    #[doc(alias("IBV_WR_LOCAL_INV", "ibv_wr_local_inv"))]
    pub fn invalidate<'q>(&'q mut self, key: &'q mut impl MemoryKey) -> Request<'q, Change<'q>> {
        self.writer().change(key.key().0, Action::Invalidate)
    }
}

impl<R> QueuePair<Rc, R> {
    /// Starts replacing the layout of `key`, as `mlx5dv_wr_mkey_configure` does. `access` is what
    /// peers may do through the key, whatever the access flags of its regions. The QP must be built
    /// with [`indirect_keys`](crate::QpBuilder::indirect_keys).
    ///
    /// Let requests that use the key complete first, because a retry would use the new mapping.
    #[doc(alias = "mlx5dv_wr_mkey_configure")]
    pub fn map<'q>(
        &'q mut self,
        key: &'q mut IndirectKey,
        layout: Layout<'q>,
        access: Access,
    ) -> Request<'q, Change<'q>> {
        self.writer().change(&mut key.key, Action::Map(layout, access, key.pieces))
    }

    /// Starts a SEND that invalidates a memory window of the peer, as `IBV_WR_SEND_WITH_INV` does.
    /// The peer's completion reports the rkey as [`invalidated`](crate::Completion::invalidated).
    #[doc(alias("IBV_WR_SEND_WITH_INV", "ibv_wr_send_inv"))]
    #[inline(always)]
    pub fn send_invalidating(&mut self, window: RemoteRegion) -> Request<'_, kind::Plain> {
        let mut wqe = self.writer().start(Operation::Send, Opcode::SEND_INVAL, Writer::ANY, &[]);
        wqe.set_immediate(window.rkey());
        Request { wqe, kind: kind::Plain }
    }
}

impl<'q> Request<'q, Change<'q>> {
    /// Posts the UMR. Unlike other requests, a UMR allocates, to keep its regions registered.
    ///
    /// # Errors
    /// As for [every request](Request#errors), and:
    ///
    /// - [`Unsupported`](crate::PostError::Unsupported) if the QP was not built for this kind of
    ///   UMR.
    /// - [`TooManyPieces`](crate::PostError::TooManyPieces) if the layout has more pieces than the
    ///   key or the QP takes.
    /// - [`Invalid`](crate::PostError::Invalid) if the layout is empty or malformed, or its regions
    ///   cannot grant the access flags.
    ///
    /// A UMR is also `Invalid` while one for the same mkey is outstanding on another QP.
    pub fn post(self) -> Result<(), PostError> {
        let Self { mut wqe, kind: Change { key, action } } = self;
        let seq = wqe.seq();
        let layout = action.layout();
        wqe.check_domain(key.domain)?;
        layout.pieces().try_for_each(|piece| wqe.check_domain(piece.domain))?;
        key.mappings.check_queue(wqe.sq.queue())?;
        let (context, remote) = action.mkey_context(key, wqe.sq)?;

        let ((flags, mask), entries) = (action.control(key), layout.translation().count());
        let ctrl: [Segment; 3] = zerocopy::transmute!(UmrCtrlSeg::new(flags, entries, mask));
        let context: [Segment; 4] = zerocopy::transmute!(context);
        let objects = match action {
            Action::Bind(piece, _) if wqe.sq.is_verbs => {
                Some(verbs::bind_objects(key.mappings.handle(), piece.registration))
            }
            _ => None,
        };
        let padded = layout.translation().chain(objects).chain(iter::repeat(Segment::default()));
        let list = padded.take(UmrCtrlSeg::list_ds(entries));
        wqe.set_immediate(key.remote.rkey());
        // SAFETY: the mkey is kept until the request has been retired, and the regions for as long
        // as the device may have this mapping. No frozen region becomes writable.
        unsafe { wqe.reborrow().post_umr(ctrl.into_iter().chain(context).chain(list)) }?;
        key.mappings.borrows.add_until(wqe.sq.queue(), seq + 1);

        let regions = layout.pieces().map(|piece| piece.registration.clone());
        key.mappings.push(wqe.sq.queue(), seq, regions.collect());
        (key.remote, key.is_writable) = (remote, is_writable(&layout));
        key.was_aliased |= layout.start().is_some();
        Ok(())
    }
}

impl<'q> Action<'q> {
    fn layout(self) -> Layout<'q> {
        match self {
            Self::Map(layout, ..) => layout,
            Self::Bind(piece, _) => Layout::alias(piece, 0),
            Self::Invalidate => Layout::list(&[]),
        }
    }

    /// Returns the flags of the UMR control segment, and the fields of the mkey that it changes.
    fn control(self, key: &Key) -> (UmrFlags, MkeyMask) {
        let (mut flags, mut mask) = (UmrFlags::INLINE, MkeyMask::FREE | MkeyMask::KEY);
        match self {
            Self::Map(layout, ..) => {
                mask |= MkeyMask::LEN | MkeyMask::ACCESS;
                mask.set(MkeyMask::START_ADDR, layout.start().is_some() || key.was_aliased);
            }
            Self::Bind(..) => {
                flags |= UmrFlags::TRANSLATION_OFFSET | UmrFlags::CHECK_FREE;
                mask |= MkeyMask::QPN | MkeyMask::LEN | MkeyMask::START_ADDR | MkeyMask::ACCESS;
            }
            Self::Invalidate => {
                flags |= UmrFlags::TRANSLATION_OFFSET | UmrFlags::CHECK_QPN;
                mask |= MkeyMask::QPN;
            }
        }
        (flags, mask)
    }

    /// Checks the request. Returns the mkey's new context, and the range that peers then reach.
    fn mkey_context(
        self,
        key: &Key,
        sq: &SendQueue,
    ) -> Result<(MkeyContextSeg, RemoteRegion), PostError> {
        let (built_for, layout, rkey) = (sq.limits.offloads, self.layout(), key.remote.rkey());
        let (access, qpn, rkey) = match self {
            Self::Map(..) if built_for.pieces == 0 => {
                return Err(Unsupported("the QP maps no keys: build it with indirect_keys()"));
            }
            Self::Map(_, access, max_pieces) => {
                let (count, max) = (layout.pieces().count(), max_pieces.min(built_for.pieces));
                if count > max {
                    return Err(PostError::TooManyPieces { count, max });
                }
                (access, MkeyContextSeg::ANY_QP, rkey)
            }
            Self::Bind(..) if !built_for.windows => {
                return Err(Unsupported("the QP binds no windows: build it with windows()"));
            }
            Self::Bind(piece, _) if !piece.registration.takes_windows() => {
                let why = "the region takes no windows: register it with Access::WINDOWS";
                return Err(Invalid(why));
            }
            // The low byte changes, so that the rkey of the last binding no longer works.
            Self::Bind(_, access) => {
                (access, sq.queue().qpn, (rkey & !0xff) | (rkey.wrapping_add(1) & 0xff))
            }
            Self::Invalidate if !built_for.has_umr() => {
                let why = "the QP changes no keys: build it with windows() or indirect_keys()";
                return Err(Unsupported(why));
            }
            Self::Invalidate => {
                return Ok((MkeyContextSeg::INVALID, RemoteRegion::new(0, 0, rkey)));
            }
        };
        let (start, len) = (layout.start().unwrap_or(0), layout.check()?);
        let mut flags = remote_access(&layout, access)?;
        flags.set(MkeyAccess::LOCAL_WRITE, matches!(self, Self::Map(..)) && is_writable(&layout));
        let context = MkeyContextSeg::new(flags, qpn, rkey as u8, start, len);
        Ok((context, RemoteRegion::new(start, len, rkey)))
    }
}

fn is_writable(layout: &Layout<'_>) -> bool {
    layout.pieces().all(|piece| piece.registration.is_writable)
}

/// Converts `access` to the flags of an mkey, and refuses what `layout` cannot allow.
fn remote_access(layout: &Layout<'_>, access: Access) -> Result<MkeyAccess, PostError> {
    let writes = Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    if !(writes | Access::REMOTE_READ).contains(access) {
        return Err(Invalid("a key can grant only remote reads, writes and atomics"));
    }
    if access.intersects(writes) && !is_writable(layout) {
        return Err(FROZEN);
    }
    let mut flags = MkeyAccess::empty();
    flags.set(MkeyAccess::REMOTE_READ, access.contains(Access::REMOTE_READ));
    flags.set(MkeyAccess::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE));
    flags.set(MkeyAccess::ATOMIC, access.contains(Access::REMOTE_ATOMIC));
    Ok(flags)
}
