//! Addresses, and the destinations that are made from them.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::net::Ipv6Addr;

use mlx5_direct::{Address, Dc, Destination};

use crate::arguments::{array, create, destroy, raw, required, room};
use crate::error::{Code, Result, counting, status};
use crate::options::convert;
use crate::qp::{Qp, mlx5d_qp};
use crate::verbs::ibv_ah;

/// Room for any address as bytes.
pub const MLX5D_ADDRESS_BYTES: usize = 128;

/// Where a QP or a DC target is. Send it to the peer as bytes, or fill one from a handshake of your
/// own, with zeros in what does not apply.
#[repr(C)]
pub struct mlx5d_address {
    /// The port's GID; zeros for none.
    pub gid: [u8; 16],
    /// The key of a DC target.
    pub dc_key: u64,
    /// The QP's number: 24 bits.
    pub qpn: u32,
    /// The sequence number of its first packet: 24 bits.
    pub psn: u32,
    /// The Q_Key of a UD QP.
    pub qkey: u32,
    /// The largest MTU that it takes, in bytes. A connection uses the smaller of its two ends'.
    pub mtu: u16,
    /// The port's LID; 0 on RoCE.
    pub lid: u16,
    /// Must be zeros.
    pub reserved: [u64; 3],
}

impl mlx5d_address {
    pub(crate) fn new(address: Address) -> Self {
        Self {
            gid: address.gid().map_or([0; 16], |gid| gid.octets()),
            dc_key: address.dc_key(),
            qpn: address.qpn(),
            psn: address.psn(),
            qkey: address.qkey(),
            mtu: address.mtu().bytes() as u16,
            lid: address.lid(),
            reserved: [0; 3],
        }
    }

    pub(crate) fn parse(&self) -> Result<Address> {
        let address = Address::new(self.qpn, self.psn);
        if (address.qpn(), address.psn()) != (self.qpn, self.psn) {
            return Err(Code::invalid("the address's `qpn` or `psn` has more than 24 bits"));
        }
        if self.reserved != [0; 3] {
            return Err(Code::invalid("the address's `reserved` is not zeros: clear it first"));
        }
        let address = address.with_gid(Ipv6Addr::from(self.gid)).with_lid(self.lid);
        let mtu = convert(self.mtu.into(), "mtu")?;
        Ok(address.with_mtu(mtu).with_qkey(self.qkey).with_dc_key(self.dc_key))
    }
}

/// Where a datagram or a DC request goes. Any QP of the same transport, PD and port can use it.
pub enum mlx5d_destination {
    /// A UD QP.
    Ud(Destination),
    /// A DC target.
    Dc(Destination<Dc>),
}

/// Writes an address into `size` bytes, with a version and a checksum, and gives the number used.
/// They mean the same on any host, and to the Rust API.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_address_to_bytes(
    address: Option<&mlx5d_address>,
    bytes: *mut c_void,
    size: usize,
) -> c_int {
    counting(|| {
        let encoded = required(address, "address")?.parse()?.to_bytes();
        // SAFETY: the caller has `size` bytes there.
        let room = unsafe { room(bytes.cast::<u8>(), size, "bytes") }?;
        if size < encoded.len() {
            let message = format!("an address needs {} bytes, not {size}", encoded.len());
            return Err(Code::invalid(message));
        }
        room.iter_mut().zip(&encoded).for_each(|(to, &byte)| *to = MaybeUninit::new(byte));
        Ok(encoded.len())
    })
}

/// Reads exactly the bytes that mlx5d_address_to_bytes wrote, and refuses damaged ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_address_from_bytes(
    bytes: *const c_void,
    size: usize,
    address: Option<&mut MaybeUninit<mlx5d_address>>,
) -> c_int {
    status(|| {
        // SAFETY: the caller has `size` bytes there.
        let bytes = unsafe { array(bytes.cast(), size, "bytes") }?;
        required(address, "address")?.write(mlx5d_address::new(Address::from_bytes(bytes)?));
        Ok(())
    })
}

/// Makes a destination for `peer`, on the route of a UD QP or a DC initiator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_destination_create(
    qp: *const mlx5d_qp,
    peer: Option<&mlx5d_address>,
    out: Option<&mut MaybeUninit<*mut mlx5d_destination>>,
) -> c_int {
    // SAFETY: this thread has the send half.
    let qp = unsafe { mlx5d_qp::send_half_ref(qp) };
    create(out, || {
        let (qp, peer) = (required(qp, "qp")?, required(peer, "peer")?.parse()?);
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

/// Its verbs object.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_destination_raw(destination: Option<&mlx5d_destination>) -> *mut ibv_ah {
    raw(destination, |destination| match destination {
        mlx5d_destination::Ud(destination) => destination.as_raw(),
        mlx5d_destination::Dc(destination) => destination.as_raw(),
    })
}
