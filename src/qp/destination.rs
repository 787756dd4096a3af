//! Where a datagram or a DC request goes.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use mlx5_hwdefs::AddressVector;

use super::{Dc, Ud};
use crate::device::{Address, Egress, Mtu, Route};
use crate::error::{Error, Result};
use crate::memory::{Lent, ProtectionDomain};
use crate::queue::{Origin, Path, verbs};
use crate::sys::Ah;

/// An address handle, with the QP and the key behind it. Any QP of its transport, protection domain
/// and port can send to it. Clones share the handle, and it may be dropped with sends in flight.
#[derive(Clone)]
pub struct Destination<T = Ud> {
    pub(crate) path: Path,
    peer: Address,
    /// That of the route, whatever the peer's.
    own_mtu: Mtu,
    ah: Option<Arc<Lent<Ah>>>,
    is_direct: bool,
    transport: PhantomData<T>,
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
            None => verbs::address_vector(&ah, peer),
        };
        let ah = pd.lend(ah);
        // The direct path copies the vector into the WQE, and needs the handle no more.
        let is_direct = pd.device().direct().is_some();
        if !is_direct {
            ah.note_borrow();
        }
        let path = Path {
            av: zerocopy::transmute!(av.with_destination(peer.qpn(), peer.qkey())),
            origin: Origin::new(pd.id(), egress.mtu.bytes()),
            mtu: egress.mtu.min(peer.mtu()).bytes(),
        };
        let (own_mtu, ah) = (egress.mtu, Some(Arc::new(ah)));
        Ok(Self { path, peer: *peer, own_mtu, ah, is_direct, transport: PhantomData })
    }
}

impl<T> Destination<T> {
    /// A destination for a DC target on the same port as this one. It shares the address handle, so
    /// it takes no allocation and no system call. The target's MTU must not be below the route's.
    pub fn with_dc_target(&self, target: &Address) -> Result<Destination<Dc>> {
        if (target.lid(), target.gid()) != (self.peer.lid(), self.peer.gid()) {
            return Err(Error::invalid(format!(
                "{} is not on the port of {}: make it a destination of its own",
                target.describe(),
                self.peer.describe()
            )));
        }
        // An initiator has one MTU for all its targets, and a packet that is too long fails it.
        if target.mtu() < self.own_mtu {
            return Err(Error::invalid(format!(
                "{} cannot take packets of {} bytes: give the initiator's route the target's MTU",
                target.describe(),
                self.own_mtu.bytes()
            )));
        }
        let av: AddressVector = zerocopy::transmute!(self.path.av);
        let av = zerocopy::transmute!(av.with_dc_target(target.qpn(), target.dc_key()));
        let path =
            Path { av, origin: Origin::new(self.path.origin.domain(), Origin::DC), ..self.path };
        let (own_mtu, ah, is_direct) = (self.own_mtu, self.ah.clone(), self.is_direct);
        Ok(Destination { path, peer: *target, own_mtu, ah, is_direct, transport: PhantomData })
    }

    /// The address that it was made from.
    pub fn address(&self) -> Address {
        self.peer
    }

    /// Lets go of the address handle where sending does not need it, which is on the direct path.
    /// That saves about 200 bytes of heap for each peer, and on RoCE an object in the kernel.
    #[must_use]
    pub fn compact(self) -> Self {
        Self { ah: self.ah.filter(|_| !self.is_direct), ..self }
    }

    /// The `struct ibv_ah *`; null if [`compact`](Self::compact) has let go of it.
    pub fn as_raw(&self) -> *mut c_void {
        self.ah.as_ref().map_or(std::ptr::null_mut(), |ah| ah.as_ptr().cast())
    }
}

impl<T> fmt::Debug for Destination<T> {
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
