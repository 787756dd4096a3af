//! Where a datagram or a DC request goes.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use mlx5_hwdefs::AddressVector;

use super::control::Control;
use super::{Dc, QueuePair, Ud};
use crate::device::{Address, Egress, Mtu, Route};
use crate::error::{Error, Result};
use crate::memory::ProtectionDomain;
use crate::queue::{Path, PdAndMtu, verbs};
use crate::sys::Ah;
use crate::sys::verbs::ibv_ah_attr;

/// The bit that marks a controlled Q_Key. In a request it stands for the sending QP's own Q_Key.
pub(super) const CONTROLLED_QKEY: u32 = 1 << 31;

/// An address handle (AH, `struct ibv_ah`), with the remote QP number and its Q_Key or DC key. Any
/// QP of the same transport, PD and port can send to the destination. Clones share the AH, and a
/// destination may be dropped with sends in flight.
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// let mut qp = pd.ud(&cq).build()?;
/// let destination = qp.destination(&qp.address())?; // here the QP is its own peer
///
/// qp.receive(0, pd.buffer(40 + 64)?)?; // 40 bytes for the GRH
/// qp.send_to(&destination).inline(b"hello")?;
/// qp.ring();
/// while cq.poll(|completion| assert_eq!(&completion.buffer().unwrap()[..], b"hello")) == 0 {}
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_ah", "AH"))]
#[derive(Clone)]
pub struct Destination<T = Ud> {
    pub(crate) path: Path,
    peer: Address,
    /// The route's MTU, whatever the peer's is.
    own_mtu: Mtu,
    is_direct: bool,
    transport: PhantomData<T>,
}

impl Destination {
    fn new(
        pd: &ProtectionDomain,
        egress: &Egress,
        peer: &Address,
        attr: ibv_ah_attr,
    ) -> Result<Self> {
        let ah = Ah::new(pd.raw(), attr).map_err(|error| {
            Error::os(
                format_args!("make an address handle for {} from {egress}", peer.describe()),
                error,
            )
        })?;
        Self::wrap(pd, egress, peer, ah)
    }

    pub(super) fn wrap(
        pd: &ProtectionDomain,
        egress: &Egress,
        peer: &Address,
        ah: Ah,
    ) -> Result<Self> {
        let failed = |error| Error::os("export an address handle", error);
        let av: AddressVector = match pd.device().direct() {
            Some(mlx5) => ah.export(mlx5).map_err(failed)?,
            None => verbs::address_vector(&ah, peer),
        };
        let (key, is_direct) = (verbs::ah_key(&ah), pd.device().direct().is_some());
        let ah = Arc::new(pd.defer_drop(ah, key));
        let path = Path {
            av: zerocopy::transmute!(av.with_destination(peer.qpn(), peer.qkey())),
            pd_and_mtu: PdAndMtu::new(pd.id(), egress.mtu.bytes()),
            mtu: egress.mtu.min(peer.mtu()).bytes(),
            ah_id: ah.borrows.id,
            ah: Some(ah),
        };
        Ok(Self { path, peer: *peer, own_mtu: egress.mtu, is_direct, transport: PhantomData })
    }
}

impl<T> Destination<T> {
    /// Returns a destination for a DC target on the same remote port as this destination. The two
    /// share the AH, so this call makes no allocation and no system call. The target's MTU must not
    /// be below the route's.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the target is on another port, or its
    /// MTU is below the route's.
    pub fn with_dc_target(&self, target: &Address) -> Result<Destination<Dc>> {
        if (target.lid(), target.gid()) != (self.peer.lid(), self.peer.gid()) {
            return Err(Error::invalid(format!(
                "{} is not on the port of {}: make it a destination of its own",
                target.describe(),
                self.peer.describe()
            )));
        }
        // An initiator has one MTU for all its targets, and a packet that is too long fails the
        // initiator.
        if target.mtu() < self.own_mtu {
            return Err(Error::invalid(format!(
                "{} cannot take packets of {} bytes: give the initiator's route the target's MTU",
                target.describe(),
                self.own_mtu.bytes()
            )));
        }
        let av: AddressVector = zerocopy::transmute!(self.path.av);
        let av = zerocopy::transmute!(av.with_dc_target(target.qpn(), target.dc_key()));
        let path = Path {
            av,
            pd_and_mtu: PdAndMtu::new(self.path.pd_and_mtu.domain(), PdAndMtu::DC),
            ..self.path.clone()
        };
        let (own_mtu, is_direct) = (self.own_mtu, self.is_direct);
        Ok(Destination { path, peer: *target, own_mtu, is_direct, transport: PhantomData })
    }

    /// Returns the address that the destination was made from.
    pub fn address(&self) -> Address {
        self.peer
    }

    /// Destroys the AH where sending does not need it, which is on the direct path. That saves
    /// about 200 bytes of heap for each peer, and on RoCE an object in the kernel.
    #[must_use]
    pub fn compact(mut self) -> Self {
        self.path.ah.take_if(|_| self.is_direct);
        self
    }

    /// Returns the `struct ibv_ah *`; null if [`compact`](Self::compact) has destroyed it.
    pub fn as_raw(&self) -> *mut c_void {
        self.path.ah.as_ref().map_or(std::ptr::null_mut(), |ah| ah.as_ptr().cast())
    }
}

impl<T> fmt::Debug for Destination<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Destination").field(&self.peer).finish()
    }
}

impl ProtectionDomain {
    /// Creates a destination, as `ibv_create_ah` does, on a route of its own, such as another
    /// service level. [`QueuePair::destination`](crate::QueuePair::destination) takes the QP's
    /// route.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) or [`PortDown`](crate::ErrorKind::PortDown) if the
    /// route names no usable port or GID, [`InvalidInput`](crate::ErrorKind::InvalidInput) if the
    /// route cannot reach `peer`, and [`Os`](crate::ErrorKind::Os) if the AH cannot be created.
    #[doc(alias("ibv_create_ah"))]
    pub fn destination(&self, route: Route, peer: &Address) -> Result<Destination> {
        let egress = route.resolve(self.device())?;
        Destination::new(self, &egress, peer, egress.datagram_ah_attr(peer)?)
    }
}

impl<R> QueuePair<Ud, R> {
    /// Creates a destination for `peer` on this QP's route, as `ibv_create_ah` does. On RoCE, a
    /// route that names no GID takes one of the peer's IP version.
    ///
    /// A datagram whose Q_Key has bit 31 set carries this QP's own Q_Key instead. So such a Q_Key
    /// is refused, unless it is this QP's own, or the bare `0x8000_0000` that asks for that.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for such a Q_Key, or if the route cannot
    /// reach `peer`, and [`Os`](crate::ErrorKind::Os) if the AH cannot be created.
    #[doc(alias("ibv_create_ah"))]
    pub fn destination(&self, peer: &Address) -> Result<Destination> {
        let Control { settings, egress, .. } = &self.core.control;
        if peer.qkey() > CONTROLLED_QKEY && peer.qkey() != settings.qkey {
            return Err(Error::invalid(format!(
                "the Q_Key {:#x} of {} has bit 31 set, so datagrams would carry this QP's own \
                 Q_Key {:#x}: give both QPs the same one, or clear that bit",
                peer.qkey(),
                peer.describe(),
                settings.qkey
            )));
        }
        Destination::new(&settings.pd, egress, peer, egress.datagram_ah_attr(peer)?)
    }
}

impl<R> QueuePair<Dc, R> {
    /// Creates a destination for the DC target at `target` on this QP's route, as `ibv_create_ah`
    /// does.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the route cannot reach the target or has
    /// a larger MTU, and [`Os`](crate::ErrorKind::Os) if the AH cannot be created.
    pub fn destination(&self, target: &Address) -> Result<Destination<Dc>> {
        let Control { settings, egress, .. } = &self.core.control;
        Destination::new(&settings.pd, egress, target, egress.ah_attr(target)?)?
            .with_dc_target(target)
    }
}
