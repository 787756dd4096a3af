//! Turning a `struct mlx5d_send` into calls of the driver's request builder.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use mlx5_direct::{
    Dc, Destination, PostError, PostSend, Rc, RemoteRegion, Request, Sge, Uc, Ud, kind,
};

use crate::destination::mlx5d_destination;
use crate::error::Result;
use crate::memory::mlx5d_sge;
use crate::send::*;

/// The most ranges of an inline request.
const PIECES: usize = 32;
const FLAGS: u16 =
    MLX5D_SEND_FENCE | MLX5D_SEND_SIGNALED | MLX5D_SEND_SOLICITED | MLX5D_SEND_INLINE;
const NO_SUCH_OPCODE: PostError =
    PostError::Unsupported("the QP's transport lacks this opcode: use RC or DC");
/// The driver's own words would name a fix that C lacks.
const NO_ATOMICS: PostError = PostError::Unsupported(
    "this device has no atomics, or replies big-endian, which only the Rust API can correct",
);

/// Starts each kind of request on a transport. An opcode that the transport lacks is refused.
pub(crate) trait Opcodes: Sized {
    fn send<'q>(
        queue: &'q mut impl PostSend<Self>,
        to: To<'q>,
    ) -> Result<Request<'q, kind::Message>>;

    fn write<'q>(_: &'q mut impl PostSend<Self>, _: To<'q>) -> Result<Request<'q, kind::Message>> {
        refuse(NO_SUCH_OPCODE)
    }

    fn read<'q>(_: &'q mut impl PostSend<Self>, _: To<'q>) -> Result<Request<'q, kind::Read>> {
        refuse(NO_SUCH_OPCODE)
    }

    fn atomic<'q>(_: &'q mut impl PostSend<Self>, _: To<'q>) -> Result<Request<'q, kind::Atomic>> {
        refuse(NO_SUCH_OPCODE)
    }
}

/// A request whose `destination`, if its transport uses that, is null or live.
#[derive(Clone, Copy)]
pub(crate) struct To<'q>(&'q mlx5d_send);

impl<'q> To<'q> {
    /// C names no bounds, so only the peer's device checks them.
    #[inline(always)]
    fn remote(self) -> RemoteRegion {
        RemoteRegion::new(self.0.remote_addr, u32::MAX.into(), self.0.rkey)
    }

    #[inline(always)]
    fn destination(self) -> Option<&'q mlx5d_destination> {
        // SAFETY: the destination is null or live.
        unsafe { self.0.destination.as_ref() }
    }

    #[inline(always)]
    fn ud(self) -> Result<&'q Destination> {
        match self.destination() {
            Some(mlx5d_destination::Ud(destination)) => Ok(destination),
            _ => refuse(PostError::Invalid("`destination` must be one that a UD QP has made")),
        }
    }

    #[inline(always)]
    fn dc(self) -> Result<&'q Destination<Dc>> {
        match self.destination() {
            Some(mlx5d_destination::Dc(destination)) => Ok(destination),
            _ => refuse(PostError::Invalid("`destination` must be one that a DC QP has made")),
        }
    }
}

/// Implements the listed operations for a transport.
macro_rules! opcodes {
    ($transport:ty: |$queue:ident, $to:ident| $($method:ident -> $kind:ident $body:block)+) => {
        impl Opcodes for $transport {
            $(#[inline(always)]
            #[allow(unused_variables)]
            fn $method<'q>($queue: &'q mut impl PostSend<Self>, $to: To<'q>) -> Result<Request<'q, kind::$kind>> {
                Ok($body)
            })+
        }
    };
}

macro_rules! atomic {
    ($queue:expr, $to:ident) => {
        match $to.0.opcode {
            MLX5D_WR_ATOMIC_FETCH_AND_ADD => $queue.fetch_add($to.remote(), $to.0.compare_add),
            _ => $queue.compare_swap($to.remote(), $to.0.compare_add, $to.0.swap),
        }
    };
}

opcodes!(Rc: |queue, to|
    send -> Message { queue.send() }
    write -> Message { queue.write(to.remote()) }
    read -> Read { queue.read(to.remote()) }
    atomic -> Atomic { atomic!(queue, to) }
);
opcodes!(Uc: |queue, to|
    send -> Message { queue.send() }
    write -> Message { queue.write(to.remote()) }
);
opcodes!(Ud: |queue, to|
    send -> Message { queue.send_to(to.ud()?) }
);
opcodes!(Dc: |queue, to|
    send -> Message { queue.to(to.dc()?).send() }
    write -> Message { queue.to(to.dc()?).write(to.remote()) }
    read -> Read { queue.to(to.dc()?).read(to.remote()) }
    atomic -> Atomic { atomic!(queue.to(to.dc()?), to) }
);

/// # Safety
/// The request's pointers must be null or valid, and its memory must stay as `mlx5d_qp_post` says.
#[inline(always)]
pub(crate) unsafe fn post<T: Opcodes>(queue: &mut impl PostSend<T>, send: &mlx5d_send) -> Result {
    let (to, is_inline) = (To(send), send.flags & MLX5D_SEND_INLINE != 0);
    // SAFETY: passed on to the caller.
    unsafe {
        match send.opcode {
            MLX5D_WR_RDMA_WRITE | MLX5D_WR_RDMA_WRITE_WITH_IMM => {
                post_message(T::write(queue, to)?, send)
            }
            MLX5D_WR_SEND | MLX5D_WR_SEND_WITH_IMM => post_message(T::send(queue, to)?, send),
            opcode if opcode > MLX5D_WR_ATOMIC_FETCH_AND_ADD => {
                refuse(PostError::Invalid("`opcode` is not an MLX5D_WR_*"))
            }
            _ if is_inline => refuse(PostError::Invalid("a READ or an atomic cannot be inline")),
            MLX5D_WR_RDMA_READ => match (flag(T::read(queue, to)?, send)?, send.num_sge) {
                (request, 0) => Ok(request.scatter_raw(&[send.data.sge()])?),
                (request, _) => Ok(request.scatter_raw(mlx5d_sge::list(sg_list(send)?))?),
            },
            _ => {
                let list =
                    if send.num_sge == 0 { slice::from_ref(&send.data) } else { sg_list(send)? };
                let &[Sge { addr, len: 8, lkey }] = mlx5d_sge::list(list) else {
                    return refuse(PostError::Invalid(
                        "an atomic needs one range of 8 bytes for the old value",
                    ));
                };
                match flag(T::atomic(queue, to)?, send)?.into_raw(addr, lkey) {
                    Ok(()) => Ok(()),
                    Err(PostError::Unsupported(_)) => refuse(NO_ATOMICS),
                    Err(error) => refuse(error),
                }
            }
        }
    }
}

/// Turns an error into its code where it arises, so that no path carries the fields of an error.
#[inline(always)]
fn refuse<T>(error: PostError) -> Result<T> {
    Err(error.into())
}

/// # Safety
/// As for [`post`].
#[inline(always)]
unsafe fn sg_list(send: &mlx5d_send) -> Result<&[mlx5d_sge]> {
    if send.sg_list.is_null() {
        return refuse(PostError::Invalid("`sg_list` is null"));
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { slice::from_raw_parts(send.sg_list, send.num_sge as usize) })
}

/// # Safety
/// As for [`post`].
#[inline(always)]
unsafe fn post_message(request: Request<'_, kind::Message>, send: &mlx5d_send) -> Result {
    let mut request = signal(request, send);
    // One test for all that most requests lack. The opcodes with an immediate are the odd ones.
    let pair = |opcode: u16, flags: u16| u32::from(opcode) | u32::from(flags) << u16::BITS;
    if pair(send.opcode, send.flags) & pair(1, !(MLX5D_SEND_SIGNALED | MLX5D_SEND_INLINE)) != 0 {
        if send.flags & !(MLX5D_SEND_SIGNALED | MLX5D_SEND_INLINE) != 0 {
            request = fence(request, send)?;
        }
        if send.flags & MLX5D_SEND_SOLICITED != 0 {
            request = request.solicited();
        }
        if send.opcode & 1 != 0 {
            request = request.immediate(u32::from_be(send.imm_data));
        }
    }
    // SAFETY: passed on to the caller.
    unsafe {
        match (send.flags & MLX5D_SEND_INLINE != 0, send.num_sge) {
            (false, 0) => request.gather_raw(&[send.data.sge()])?,
            (false, _) => request.gather_raw(mlx5d_sge::list(sg_list(send)?))?,
            (true, 0) => request.inline(bytes(send.data)?)?,
            (true, _) => {
                let (list, mut pieces) = (sg_list(send)?, [MaybeUninit::uninit(); PIECES]);
                if list.len() > PIECES {
                    return refuse(PostError::TooManySges { count: list.len(), max: PIECES });
                }
                for (piece, &range) in pieces.iter_mut().zip(list) {
                    piece.write(bytes(range)?);
                }
                request.inline_pieces(slice::from_raw_parts(pieces.as_ptr().cast(), list.len()))?;
            }
        }
    }
    Ok(())
}

#[inline(always)]
fn flag<'q, K>(request: Request<'q, K>, send: &mlx5d_send) -> Result<Request<'q, K>> {
    let request = signal(request, send);
    if send.flags & !MLX5D_SEND_SIGNALED == 0 { Ok(request) } else { fence(request, send) }
}

/// Only a request with a rare flag comes here, so this is also where unknown flags are refused.
#[cold]
#[inline(always)]
fn fence<'q, K>(request: Request<'q, K>, send: &mlx5d_send) -> Result<Request<'q, K>> {
    if send.flags & !FLAGS != 0 {
        return refuse(PostError::Invalid("`flags` has bits that are no MLX5D_SEND_*"));
    }
    Ok(if send.flags & MLX5D_SEND_FENCE == 0 { request } else { request.fence() })
}

#[inline(always)]
fn signal<'q, K>(request: Request<'q, K>, send: &mlx5d_send) -> Request<'q, K> {
    match send.flags & MLX5D_SEND_SIGNALED {
        0 => request.id(send.wr_id),
        _ => request.signaled(send.wr_id),
    }
}

/// # Safety
/// Unless it is empty or at address 0, the range must be readable while the result is used.
#[inline(always)]
unsafe fn bytes<'a>(range: mlx5d_sge) -> Result<&'a [u8]> {
    match (range.addr as usize, range.length as usize) {
        (0, 0) => Ok(&[]),
        (0, _) => refuse(PostError::Invalid("the address of inline data is null")),
        (addr, len) => {
            // SAFETY: passed on to the caller.
            Ok(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(addr), len) })
        }
    }
}
