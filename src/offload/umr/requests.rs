//! The requests that change a key.
//!
//! They change the key's own record too, which a chain could not take back, so a chain has none.
//! The send queue fences the request after one.

#![allow(unsafe_code)]

use std::{fmt, iter};

use mlx5_hwdefs::{MkeyAccess, MkeyContextSeg, MkeyMask, Opcode, UmrCtrlSeg, UmrFlags};

use super::layout::FROZEN;
use super::{IndirectKey, Key, Layout, MemoryKey, Window};
use crate::hw::Segment;
use crate::qp::kind;
use crate::queue::{SendQueue, Writer, verbs};
use crate::{Access, Connected, Operation, Piece, PostError, QueuePair, Rc, RemoteRegion, Request};

/// The mapping, binding or invalidation of a key.
pub struct Change<'q> {
    key: &'q mut Key,
    action: Action<'q>,
}

#[derive(Clone, Copy, Debug)]
enum Action<'q> {
    /// With the most pieces that the key takes.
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
        Request {
            wqe: self.start(operation, Opcode::UMR, Self::ANY, &[]),
            kind: Change { key, action },
        }
    }
}

impl<T: Connected, R> QueuePair<T, R> {
    /// Starts the binding of `window` to `piece`, for this QP's peer alone and under a new key. The
    /// region must have [`Access::WINDOWS`], and the QP must be built with
    /// [`windows`](crate::QpBuilder::windows).
    pub fn bind<'q>(
        &'q mut self,
        window: &'q mut Window,
        piece: Piece<'q>,
        access: Access,
    ) -> Request<'q, Change<'q>> {
        self.writer().change(&mut window.key, Action::Bind(piece, access))
    }

    /// Starts the invalidation of a window or an indirect key. Add a [fence](Request::fence) if an
    /// earlier READ may still be filling it.
    pub fn invalidate<'q>(&'q mut self, key: &'q mut impl MemoryKey) -> Request<'q, Change<'q>> {
        self.writer().change(key.key().0, Action::Invalidate)
    }
}

impl<R> QueuePair<Rc, R> {
    /// Starts the mapping of `key` to `layout`, in place of what it mapped before. `access` is what
    /// peers may do through it, whatever they may do to its regions. The QP must be built with
    /// [`indirect_keys`](crate::QpBuilder::indirect_keys).
    ///
    /// Let the requests that use the key complete first: one that is resent takes the new mapping.
    pub fn map<'q>(
        &'q mut self,
        key: &'q mut IndirectKey,
        layout: Layout<'q>,
        access: Access,
    ) -> Request<'q, Change<'q>> {
        self.writer().change(&mut key.key, Action::Map(layout, access, key.pieces))
    }

    /// Starts a SEND that also invalidates a window of the peer's, which its completion shows as
    /// [`invalidated`](crate::Completion::invalidated).
    #[inline(always)]
    pub fn send_invalidating(&mut self, window: RemoteRegion) -> Request<'_, kind::Plain> {
        let mut wqe = self.writer().start(Operation::Send, Opcode::SEND_INVAL, Writer::ANY, &[]);
        wqe.set_immediate(window.rkey());
        Request { wqe, kind: kind::Plain }
    }
}

/// The parts of a UMR before its translation list, and what it makes of the key.
struct Plan {
    flags: UmrFlags,
    mask: MkeyMask,
    context: MkeyContextSeg,
    token: RemoteRegion,
}

impl<'q> Request<'q, Change<'q>> {
    /// Posts it. Unlike other requests it allocates, to remember the regions.
    pub fn post(self) -> Result<(), PostError> {
        let Self { mut wqe, kind: Change { key, action } } = self;
        let seq = wqe.seq();
        let layout = action.layout();
        wqe.check_domain(key.domain)?;
        layout.pieces().try_for_each(|piece| wqe.check_domain(piece.domain))?;
        key.mappings.check_turn(wqe.sq.queue())?;
        let Plan { flags, mask, context, token } = action.plan(key, wqe.sq)?;

        let entries = layout.translation().count();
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
        wqe.set_immediate(key.token.rkey());
        key.mappings.note_borrow();
        // SAFETY: the key is kept until the request has been retired, and the regions for as long
        // as the device may have this mapping. It gives no right to write what is frozen.
        unsafe { wqe.reborrow().post_umr(ctrl.into_iter().chain(context).chain(list)) }?;

        let regions = layout.pieces().map(|piece| piece.registration.clone());
        key.mappings.push(wqe.sq.queue(), seq, regions.collect());
        (key.token, key.is_writable) = (token, is_writable(&layout));
        key.was_aliased |= layout.start().is_some();
        Ok(())
    }
}

impl<'q> Action<'q> {
    fn layout(self) -> Layout<'q> {
        match self {
            Self::Map(layout, ..) => layout,
            Self::Bind(piece, _) => Layout::window(piece),
            Self::Invalidate => Layout::list(&[]),
        }
    }

    fn plan(self, key: &Key, queue: &SendQueue) -> Result<Plan, PostError> {
        let (built_for, layout, rkey) = (queue.limits.offloads, self.layout(), key.token.rkey());
        let (start, identity) = (layout.start().unwrap_or(0), MkeyMask::FREE | MkeyMask::KEY);
        let refuse = |why| Err(PostError::Unsupported(why));
        match self {
            Self::Map(..) if built_for.pieces == 0 => {
                refuse("the QP maps no keys: build it with indirect_keys()")
            }
            Self::Map(_, access, most) => {
                let (count, max) = (layout.pieces().count(), most.min(built_for.pieces));
                if count > max {
                    return Err(PostError::TooManyPieces { count, max });
                }
                let (len, mut rights) = (layout.check()?, rights(&layout, access)?);
                rights.set(MkeyAccess::LOCAL_WRITE, is_writable(&layout));
                let mut mask = identity | MkeyMask::LEN | MkeyMask::ACCESS;
                mask.set(MkeyMask::START_ADDR, layout.start().is_some() || key.was_aliased);
                let context =
                    MkeyContextSeg::new(rights, MkeyContextSeg::ANY_QP, rkey as u8, start, len);
                Ok(Plan {
                    flags: UmrFlags::INLINE,
                    mask,
                    context,
                    token: RemoteRegion::new(start, len, rkey),
                })
            }
            Self::Bind(..) if !built_for.windows => {
                refuse("the QP binds no windows: build it with windows()")
            }
            Self::Bind(piece, _) if !piece.registration.takes_windows() => Err(PostError::Invalid(
                "the region takes no windows: register it with Access::WINDOWS",
            )),
            Self::Bind(_, access) => {
                // A new low byte, so that the token of the last binding opens nothing.
                let (len, tag) = (layout.check()?, (rkey as u8).wrapping_add(1));
                Ok(Plan {
                    flags: UmrFlags::INLINE | UmrFlags::TRANSLATION_OFFSET | UmrFlags::CHECK_FREE,
                    mask: identity
                        | MkeyMask::QPN
                        | MkeyMask::LEN
                        | MkeyMask::START_ADDR
                        | MkeyMask::ACCESS,
                    context: MkeyContextSeg::new(
                        rights(&layout, access)?,
                        queue.queue().qpn,
                        tag,
                        start,
                        len,
                    ),
                    token: RemoteRegion::new(start, len, rkey & !0xff | u32::from(tag)),
                })
            }
            Self::Invalidate if !built_for.has_umr() => {
                refuse("the QP changes no keys: build it with windows() or indirect_keys()")
            }
            Self::Invalidate => Ok(Plan {
                flags: UmrFlags::INLINE | UmrFlags::TRANSLATION_OFFSET | UmrFlags::CHECK_QPN,
                mask: identity | MkeyMask::QPN,
                context: MkeyContextSeg::INVALID,
                token: RemoteRegion::new(0, 0, rkey),
            }),
        }
    }
}

fn is_writable(layout: &Layout<'_>) -> bool {
    layout.pieces().all(|piece| piece.registration.is_writable)
}

/// What `access` lets peers do to `layout`.
fn rights(layout: &Layout<'_>, access: Access) -> Result<MkeyAccess, PostError> {
    let writes = Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    if !(writes | Access::REMOTE_READ).contains(access) {
        return Err(PostError::Invalid("a key can grant only remote reads, writes and atomics"));
    }
    if access.intersects(writes) && !is_writable(layout) {
        return Err(FROZEN);
    }
    let mut rights = MkeyAccess::empty();
    rights.set(MkeyAccess::REMOTE_READ, access.contains(Access::REMOTE_READ));
    rights.set(MkeyAccess::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE));
    rights.set(MkeyAccess::ATOMIC, access.contains(Access::REMOTE_ATOMIC));
    Ok(rights)
}
