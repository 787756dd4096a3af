//! Where a datagram goes.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use mlx5_hwdefs::{AddressVector, DS_BYTES};

use crate::domain::{DomainId, Lent};
use crate::route::Egress;
use crate::sys::Ah;
use crate::{Address, Error, ProtectionDomain, Result, Route, fallback};

/// An address handle, with the QP and Q_Key behind it. Any UD QP of its protection domain and port
/// can send to it. Clones share the handle, and it may be dropped with sends in flight.
#[derive(Clone)]
pub struct Destination {
    pub(crate) av: [[u8; DS_BYTES]; 3],
    pub(crate) domain: DomainId,
    pub(crate) mtu: u32,
    peer: Address,
    ah: Arc<Lent<Ah>>,
}

impl Destination {
    pub(crate) fn new(pd: &ProtectionDomain, egress: &Egress, peer: &Address) -> Result<Self> {
        let failed = |error| {
            Error::os(
                format_args!("make an address handle for {} from {egress}", peer.describe()),
                error,
            )
        };
        let ah = Ah::new(pd.raw(), egress.towards(peer)?).map_err(failed)?;
        let av: AddressVector = match pd.device().direct() {
            Some(mlx5) => ah.export(mlx5).map_err(failed)?,
            None => fallback::address_vector(&ah),
        };
        let ah = pd.lend(ah);
        // The direct path copies the vector into the WQE, and needs the handle no more.
        if pd.device().direct().is_none() {
            ah.note_borrow();
        }
        Ok(Self {
            av: zerocopy::transmute!(av.with_destination(peer.qpn(), peer.qkey())),
            domain: pd.id(),
            mtu: egress.mtu.min(peer.mtu()).bytes(),
            peer: *peer,
            ah: Arc::new(ah),
        })
    }

    /// The address that it was made from.
    pub fn address(&self) -> Address {
        self.peer
    }

    /// The `struct ibv_ah *`.
    pub fn as_raw(&self) -> *mut c_void {
        self.ah.as_ptr().cast()
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Destination").field(&self.peer).finish()
    }
}

impl ProtectionDomain {
    /// Makes a destination on a route of its own, such as another service level.
    /// [`QueuePair::destination`](crate::QueuePair::destination) takes the QP's route.
    pub fn destination(&self, route: Route, peer: &Address) -> Result<Destination> {
        Destination::new(self, &route.resolve(self.device())?, peer)
    }
}
