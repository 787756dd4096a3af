//! Address handles, for UD and DC, and multicast groups.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use mlx5_direct::{Address, Dc, Destination, QueuePair, Ud};

use crate::address::mlx5d_address;
use crate::arguments::{create, destroy, raw, required};
use crate::error::{Code, ensure, status};
use crate::qp::{Qp, mlx5d_qp, send_half, send_half_ref};
use crate::verbs::ibv_ah;

const CONNECTED: &str = "an RC or UC QP has no destinations: connect it";

/// The `qpn` in the address of a multicast group. Since version 4.
pub const MLX5D_MULTICAST_QPN: u32 = 0xff_ffff;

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
            _ => Err(Code::invalid(CONNECTED)),
        }
    })
}

/// Adopts an AH of the QP's PD as the way to the QP or DC target `remote_qpn`, and never destroys
/// it. `key` is the Q_Key on UD, and the target's key on DC. The AH must stay until the handle has
/// been destroyed and its requests have completed. Since version 3.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_destination_adopt(
    ibv_ah: Option<NonNull<ibv_ah>>,
    qp: *const mlx5d_qp,
    remote_qpn: u32,
    key: u64,
    out: Option<&mut MaybeUninit<*mut mlx5d_destination>>,
) -> c_int {
    create(out, || {
        let (ah, peer) = (required(ibv_ah, "ibv_ah")?.cast(), Address::new(remote_qpn, 0));
        ensure!(peer.qpn() == remote_qpn, "`remote_qpn` has more than 24 bits");
        // SAFETY: this thread has the send half, and the caller keeps the rule above.
        unsafe {
            match send_half_ref(qp)? {
                Qp::Ud(qp) => {
                    ensure!(key <= u32::MAX.into(), "`key` has more than the 32 bits of a Q_Key");
                    Ok(mlx5d_destination::Ud(
                        qp.adopt_destination(ah, &peer.with_qkey(key as u32))?,
                    ))
                }
                Qp::Dc(qp) => {
                    Ok(mlx5d_destination::Dc(qp.adopt_destination(ah, &peer.with_dc_key(key))?))
                }
                _ => Err(Code::invalid(CONNECTED)),
            }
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

/// The body of attaching and detaching.
///
/// # Safety
/// As for [`send_half`].
unsafe fn change_groups(
    qp: *mut mlx5d_qp,
    group: Option<&mlx5d_address>,
    change: fn(&mut QueuePair<Ud>, &Address) -> mlx5_direct::Result<()>,
) -> c_int {
    // SAFETY: passed on to the caller.
    status(|| match unsafe { send_half(qp) }? {
        Qp::Ud(qp) => Ok(change(qp, &required(group, "group")?.parse()?)?),
        _ => Err(Code::invalid("only a UD QP can be in a multicast group")),
    })
}

/// Has a UD QP receive what is sent to a group, until it is detached or destroyed, as
/// ibv_attach_mcast does. This does not join the group in the network. Since version 4.
///
/// A group's address has its `gid`, on InfiniBand its `lid`, the `qkey` of its QPs, an `mtu` and
/// MLX5D_MULTICAST_QPN. A destination for that address sends to the group.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_attach_multicast(
    qp: *mut mlx5d_qp,
    group: Option<&mlx5d_address>,
) -> c_int {
    // SAFETY: this thread has the send half.
    unsafe { change_groups(qp, group, QueuePair::attach_multicast) }
}

/// Undoes mlx5d_qp_attach_multicast. Since version 4.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_qp_detach_multicast(
    qp: *mut mlx5d_qp,
    group: Option<&mlx5d_address>,
) -> c_int {
    // SAFETY: this thread has the send half.
    unsafe { change_groups(qp, group, QueuePair::detach_multicast) }
}
