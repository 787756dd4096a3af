//! Address handles, for UD and DC.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use mlx5_direct::{Dc, Destination};

use crate::address::mlx5d_address;
use crate::arguments::{create, destroy, raw, required};
use crate::error::Code;
use crate::qp::{Qp, mlx5d_qp, send_half_ref};
use crate::verbs::ibv_ah;

/// An address handle (`ibv_ah`) with its remote QP: where a datagram or a DC request goes. Any QP
/// of the same transport, PD and port can use it.
pub enum mlx5d_destination {
    /// A UD QP.
    Ud(Destination),
    /// A DC target.
    Dc(Destination<Dc>),
}

/// Makes a destination for `peer`, on the route of a UD QP or a DC initiator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_destination_create(
    qp: *const mlx5d_qp,
    peer: Option<&mlx5d_address>,
    out: Option<&mut MaybeUninit<*mut mlx5d_destination>>,
) -> c_int {
    create(out, || {
        // SAFETY: this thread has the send half.
        let (qp, peer) = (unsafe { send_half_ref(qp) }?, required(peer, "peer")?.parse()?);
        match qp {
            Qp::Ud(qp) => Ok(mlx5d_destination::Ud(qp.destination(&peer)?)),
            Qp::Dc(qp) => Ok(mlx5d_destination::Dc(qp.destination(&peer)?)),
            _ => Err(Code::invalid("an RC or UC QP has no destinations: connect it")),
        }
    })
}

/// Destroys it. Requests to it may still be in flight.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_destination_destroy(destination: Option<Box<mlx5d_destination>>) {
    destroy(destination);
}

/// Returns the `ibv_ah`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_destination_raw(destination: Option<&mlx5d_destination>) -> *mut ibv_ah {
    raw(destination, |destination| match destination {
        mlx5d_destination::Ud(destination) => destination.as_raw(),
        mlx5d_destination::Dc(destination) => destination.as_raw(),
    })
}
