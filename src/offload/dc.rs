//! DC targets.

use std::ffi::c_void;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use crate::device::{Address, Egress, Feature, Route};
use crate::error::{Error, ErrorKind, Operation, QpState, Result, at_most};
use crate::memory::ProtectionDomain;
use crate::qp::{DataOrder, SharedReceiveQueue, SrqCore};
use crate::queue::{Reservation, Role, SharedState, WorkQueue};
use crate::sys::verbs::*;
use crate::sys::{Qp, QpSpec};

/// Settings for a [`DcTarget`].
#[derive(Clone, Debug)]
#[must_use]
pub struct DcTargetBuilder {
    pd: ProtectionDomain,
    srq: SrqCore,
    key: Option<u64>,
    route: Route,
    rnr_timer: u8,
}

impl ProtectionDomain {
    /// Starts building a DC target on `srq`, for `mlx5dv_create_qp` with `MLX5DV_DCTYPE_DCT`.
    #[doc(alias = "MLX5DV_DCTYPE_DCT")]
    pub fn dc_target(&self, srq: &SharedReceiveQueue) -> DcTargetBuilder {
        let (pd, srq) = (self.clone(), srq.core.clone());
        DcTargetBuilder { pd, srq, key: None, route: Route::new(), rnr_timer: 12 }
    }
}

impl DcTargetBuilder {
    /// Sets the DC key (`dct_access_key`) that an initiator must present. By default it is random.
    /// The key guards against accidents only, because it crosses the wire in the clear.
    #[doc(alias = "dct_access_key")]
    pub fn key(self, key: u64) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Sets the port, the GID and the quality of service.
    pub fn route(self, route: Route) -> Self {
        Self { route, ..self }
    }

    /// Sets how long an initiator is told to wait when the SRQ is empty (`min_rnr_timer`), in the
    /// code of [`QpBuilder::rnr_timer`](crate::QpBuilder::rnr_timer).
    pub fn rnr_timer(self, code: u8) -> Self {
        Self { rnr_timer: code, ..self }
    }

    /// Creates the target, which serves requests at once.
    ///
    /// # Errors
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) on the verbs back end, or if the device has
    ///   no DC targets.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the SRQ belongs to another PD.
    /// - [`NotFound`](crate::ErrorKind::NotFound) or [`PortDown`](crate::ErrorKind::PortDown) if
    ///   the route names no usable port or GID.
    /// - [`Limit`](crate::ErrorKind::Limit) if `rnr_timer` is above 31.
    pub fn build(self) -> Result<DcTarget> {
        let Self { pd, srq, key, route, rnr_timer } = self;
        let device = pd.device();
        let mlx5 = device.direct_for(Feature::Dc)?;
        if srq.pd.id() != pd.id() {
            let why = "the SRQ belongs to another protection domain than the target";
            return Err(Error::invalid(why));
        }
        at_most("rnr_timer", rnr_timer, 31, "the InfiniBand specification")?;
        let egress = route.resolve(device)?;
        let failed = |error| Error::os(format_args!("make a DC target on {egress}"), error);

        let key = key.unwrap_or_else(|| RandomState::new().hash_one(()));
        let spec = QpSpec {
            qp_type: IBV_QPT_DRIVER,
            srq: Some(srq.raw.clone()),
            send_cq: srq.cq.raw.clone(),
            recv_cq: srq.cq.raw.clone(),
            thread_domain: None,
            pd: pd.raw().clone(),
        };
        let raw = Qp::new_dct(mlx5, spec, key).map_err(|error| match failed(error) {
            error if error.kind() == ErrorKind::Unsupported => {
                error.note("the device lacks DC, or its ports are bonded: use RC or UD")
            }
            error => error,
        })?;
        let atomics = if device.has_atomics() { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: egress.port.number,
            pkey_index: egress.pkey_index(),
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | atomics,
            ah_attr: egress.ah_attr(&egress.address(0, 0))?,
            path_mtu: egress.mtu.code(),
            min_rnr_timer: rnr_timer,
            ..Default::default()
        };
        raw.modify(attr, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS).map_err(failed)?;

        let reservation = Reservation::open_target(&srq.cq.shared, || {
            let to_rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
            raw.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attr }, to_rtr).map_err(failed)?;
            let (role, state) =
                (Role::SrqMember(srq.reservation.queue.clone()), SharedState::new(QpState::Ready));
            Ok(WorkQueue::new(role, raw.number(), 0, Arc::new(state)))
        })?;

        let address = egress.address(raw.number(), 0).with_dc_key(key);
        Ok(DcTarget { address, egress, live: Some((raw, reservation)), srq })
    }
}

/// A DC target (DCT), which serves any initiator that has its [address](Self::address). Sends go to
/// the target's SRQ, and writes, reads and atomics go to the MRs of its PD.
///
/// A target survives the failure of an initiator. Its completions do not name the sender.
///
/// ```
/// use mlx5_direct::{Access, Memory};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// let srq = pd.srq(&cq).build()?;
/// let target = pd.dc_target(&srq).build()?;
/// let region = pd.shared(Memory::zeroed(4096)?, Access::REMOTE_WRITE)?;
///
/// let mut initiator = pd.dc(&cq).build()?;
/// let destination = initiator.destination(&target.address())?;
/// initiator.to(&destination).write(region.remote()).inline(&7u64.to_ne_bytes())?;
/// initiator.drain(&mut cq, std::time::Duration::from_secs(30), drop)?;
/// assert_eq!(region.load_acquire(0)?, 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias = "DCT")]
pub struct DcTarget {
    address: Address,
    egress: Egress,
    /// `None` only during the drop.
    live: Option<(Qp, Reservation)>,
    srq: SrqCore,
}

impl DcTarget {
    /// Returns the target's address, which includes the DC key.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Returns whether the target's RoCE GID has left its index, as it may when the network
    /// interface goes down and up. A target answers from that index for life, so build another.
    pub fn is_stale(&self) -> bool {
        self.egress.has_moved()
    }

    /// Returns the DCT number, which completions report as their QP number.
    pub fn qpn(&self) -> u32 {
        self.address.qpn()
    }

    /// Asks in which order the data of initiators' requests lands, as
    /// [`QueuePair::data_in_order`](crate::QueuePair::data_in_order) does.
    pub fn data_in_order(&self, operation: Operation) -> DataOrder {
        self.live.as_ref().map_or(DataOrder::Unordered, |(raw, _)| DataOrder::query(raw, operation))
    }

    /// Returns the `struct ibv_qp *`.
    pub fn as_raw(&self) -> *mut c_void {
        self.live.as_ref().map_or(std::ptr::null_mut(), |(raw, _)| raw.as_ptr().cast())
    }
}

impl Drop for DcTarget {
    fn drop(&mut self) {
        let Some((raw, mut reservation)) = self.live.take() else { return };
        // A forked child must not lock: another thread may have held the lock at the fork.
        if raw.is_inherited() {
            reservation.abandon();
            return self.srq.reservation.abandon();
        }
        reservation.close(|| {
            let is_gone = raw.destroy();
            if !is_gone {
                // The device may still fill the SRQ's buffers.
                self.srq.reservation.abandon();
            }
            is_gone
        });
    }
}

impl fmt::Debug for DcTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DcTarget {{ qpn: {:#x} }}", self.qpn())
    }
}
