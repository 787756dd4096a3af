//! The addresses that peers exchange.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::net::Ipv6Addr;

use mlx5_direct::Address;

use crate::arguments::{array, out_array, required};
use crate::error::{Result, counting, ensure, status};
use crate::options::convert;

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
    /// The PSN of its first packet: 24 bits.
    pub psn: u32,
    /// The Q_Key of a UD QP.
    pub qkey: u32,
    /// The QP's largest MTU, in bytes. A connection uses the smaller MTU of its two ends.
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
        let fits = (address.qpn(), address.psn()) == (self.qpn, self.psn);
        ensure!(fits, "the address's `qpn` or `psn` has more than 24 bits");
        ensure!(self.reserved == [0; 3], "the address's `reserved` is not zeros: clear it first");
        let address = address.with_gid(Ipv6Addr::from(self.gid)).with_lid(self.lid);
        let mtu = convert(self.mtu.into(), "mtu")?;
        Ok(address.with_mtu(mtu).with_qkey(self.qkey).with_dc_key(self.dc_key))
    }
}

/// Writes an address into `size` bytes, with a version and a checksum, and returns the number used.
/// The bytes mean the same on any host, and to the Rust API.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_address_to_bytes(
    address: Option<&mlx5d_address>,
    bytes: *mut c_void,
    size: usize,
) -> c_int {
    counting(|| {
        let encoded = required(address, "address")?.parse()?.to_bytes();
        // SAFETY: the caller has `size` bytes there.
        let room = unsafe { out_array(bytes.cast::<u8>(), size, "bytes") }?;
        let needed = encoded.len();
        ensure!(size >= needed, "an address needs {needed} bytes, not {size}");
        room.iter_mut().zip(&encoded).for_each(|(to, &byte)| *to = MaybeUninit::new(byte));
        Ok(needed)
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
