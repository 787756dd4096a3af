//! The settings of a QP.

use std::marker::PhantomData;

use super::offloads::Offloads;
use super::register::{BlueFlameRegister, OwnRegister, SharedRegister};
use super::transport::{Dc, Ethernet, Rc, Reliable, Transport, Uc, Ud};
use super::{QueuePair, SharedReceiveQueue, SrqCore, create, transport};
use crate::cq::CqHandle;
use crate::device::{Address, Route};
use crate::error::{Error, Result};
use crate::memory::{Access, ProtectionDomain};

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) transport: mlx5_hwdefs::Transport,
    pub(super) pd: ProtectionDomain,
    pub(super) send_cq: CqHandle,
    pub(super) recv_cq: Option<CqHandle>,
    pub(super) srq: Option<SrqCore>,
    pub(super) send_depth: Option<usize>,
    pub(super) recv_depth: Option<usize>,
    pub(super) send_sges: usize,
    pub(super) recv_sges: usize,
    pub(super) max_inline: Option<usize>,
    pub(super) blueflame: Option<bool>,
    pub(super) scatter_to_cqe: Option<bool>,
    pub(super) assume_atomics: bool,
    /// What peers may do through the QP, at most.
    pub(super) remote_access: Access,
    pub(super) cross_channel_rights: bool,
    pub(super) route: Route,
    pub(super) psn: Option<u32>,
    pub(super) qkey: u32,
    pub(super) reliability: Reliability,
    pub(super) offloads: Offloads,
}

/// A reliable QP's timers and retry counts, in InfiniBand's codes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reliability {
    pub(super) ack_timeout: u8,
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
    pub(super) rnr_timer: u8,
    pub(super) read_depth: Option<u8>,
}

/// The settings of a [`QueuePair`], in place of `struct ibv_qp_init_attr` and `struct ibv_qp_attr`.
///
/// ```
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// let (sends, receives) = (device.completion_queue(256)?, device.completion_queue(512)?);
/// let builder = pd.rc(&sends).recv_cq(&receives).send_depth(256).recv_depth(512);
/// let qp = builder.send_sges(4).max_inline(128).retries(3).build()?;
/// assert_eq!(qp.limits().max_inline, 128);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ibv_qp_init_attr", "ibv_qp_attr"))]
#[derive(Clone, Debug)]
#[must_use]
pub struct QpBuilder<T> {
    pub(super) settings: Settings,
    transport: PhantomData<T>,
}

impl ProtectionDomain {
    /// Starts building a reliable connected QP (`IBV_QPT_RC`) that completes in `cq`.
    pub fn rc(&self, cq: impl AsRef<CqHandle>) -> QpBuilder<Rc> {
        self.qp(cq)
    }

    /// Starts building an unreliable connected QP (`IBV_QPT_UC`) that completes in `cq`.
    pub fn uc(&self, cq: impl AsRef<CqHandle>) -> QpBuilder<Uc> {
        self.qp(cq)
    }

    /// Starts building an unreliable datagram QP (`IBV_QPT_UD`) that completes in `cq`.
    pub fn ud(&self, cq: impl AsRef<CqHandle>) -> QpBuilder<Ud> {
        self.qp(cq)
    }

    /// Starts building a DC initiator (`MLX5DV_DCTYPE_DCI`) that completes in `cq`.
    pub fn dc(&self, cq: impl AsRef<CqHandle>) -> QpBuilder<Dc> {
        self.qp(cq)
    }

    /// Starts building a raw Ethernet QP (`IBV_QPT_RAW_PACKET`) that completes in `cq`.
    pub fn ethernet(&self, cq: impl AsRef<CqHandle>) -> QpBuilder<Ethernet> {
        self.qp(cq)
    }

    /// Starts building a QP of any transport that completes in `cq`, for `ibv_create_qp`.
    #[doc(alias("ibv_create_qp"))]
    pub fn qp<T: Transport>(&self, cq: impl AsRef<CqHandle>) -> QpBuilder<T> {
        let settings = Settings {
            transport: transport::kind::<T>(),
            pd: self.clone(),
            send_cq: cq.as_ref().clone(),
            recv_cq: None,
            srq: None,
            send_depth: None,
            recv_depth: None,
            send_sges: 1,
            recv_sges: 1,
            max_inline: None,
            blueflame: None,
            scatter_to_cqe: None,
            assume_atomics: false,
            remote_access: Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
            cross_channel_rights: false,
            route: Route::new(),
            psn: None,
            qkey: Address::DEFAULT_QKEY,
            reliability: Reliability {
                ack_timeout: 14,
                retries: 7,
                rnr_retries: 7,
                rnr_timer: 12,
                read_depth: None,
            },
            offloads: Offloads::default(),
        };
        QpBuilder { settings, transport: PhantomData }
    }
}

impl<T> QpBuilder<T> {
    pub(super) fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// Sets the number of send requests that can be outstanding, whatever their size:
    /// `max_send_wr`. Default 128.
    #[doc(alias("max_send_wr"))]
    pub fn send_depth(self, depth: usize) -> Self {
        self.with(|settings| settings.send_depth = Some(depth))
    }

    /// Sets the number of receives that can be posted, which may be 0: `max_recv_wr`. Default 128.
    #[doc(alias("max_recv_wr"))]
    pub fn recv_depth(self, depth: usize) -> Self {
        self.with(|settings| settings.recv_depth = Some(depth))
    }

    /// Sets the longest gather list, and a READ's longest scatter list: `max_send_sge`. Default 1.
    #[doc(alias("max_send_sge"))]
    pub fn send_sges(self, sges: usize) -> Self {
        self.with(|settings| settings.send_sges = sges.max(1))
    }

    /// Sets a receive's longest scatter list: `max_recv_sge`. Default 1.
    #[doc(alias("max_recv_sge"))]
    pub fn recv_sges(self, sges: usize) -> Self {
        self.with(|settings| settings.recv_sges = sges.max(1))
    }

    /// Sets the most inline bytes in a request: `max_inline_data`. By default 64, or what the
    /// device allows if that is less.
    #[doc(alias("max_inline_data"))]
    pub fn max_inline(self, bytes: usize) -> Self {
        self.with(|settings| settings.max_inline = Some(bytes))
    }

    /// Sets a CQ for receives (`recv_cq`) other than the one for sends.
    pub fn recv_cq(self, cq: impl AsRef<CqHandle>) -> Self {
        self.with(|settings| settings.recv_cq = Some(cq.as_ref().clone()))
    }

    /// Has the QP take its receives from an SRQ (`srq`). They complete in the SRQ's CQ.
    pub fn srq(self, srq: &SharedReceiveQueue) -> Self {
        self.with(|settings| settings.srq = Some(srq.core.clone()))
    }

    /// Sets the QP's port, source GID and quality of service.
    pub fn route(self, route: Route) -> Self {
        self.with(|settings| settings.route = route)
    }

    /// Sets the first packet's 24-bit sequence number (`sq_psn`). By default the PSN is random, and
    /// new at each reset.
    #[doc(alias("sq_psn"))]
    pub fn psn(self, psn: u32) -> Self {
        self.with(|settings| settings.psn = Some(psn))
    }

    /// Sets whether the QP uses BlueFlame. It is on by default, unless the QP is adopted, and
    /// `MLX5_SHUT_UP_BF=1` turns it off whatever is set here. [`QueuePair::doorbell`] tells the
    /// result.
    ///
    /// By default a device's first 8 QPs get a register each, and later QPs share a few registers
    /// under a lock. With `true` a QP that is built gets its own while the device has UAR pages left.
    pub fn blueflame(self, on: bool) -> Self {
        self.with(|settings| settings.blueflame = Some(on))
    }

    /// Lets an mlx5 device deliver a small message inside its CQE (scatter-to-CQE), which saves a
    /// DMA write. Polling then copies the bytes to the receive's memory, so the CPU must be able to
    /// write that memory. The default is off, but an adopted QP is assumed to have it on unless
    /// told otherwise here. A QP that is built on verbs never has it.
    pub fn scatter_to_cqe(self, on: bool) -> Self {
        self.with(|settings| settings.scatter_to_cqe = Some(on))
    }

    /// Creates the QP, as `ibv_create_qp` does, and moves it to INIT, where it takes receives. An
    /// RC or UC QP can send once it is connected, and a QP of another transport at once.
    ///
    /// # Errors
    /// - [`Limit`](crate::ErrorKind::Limit) if a depth, an SGE count or the inline size is above
    ///   the device's limit, or a CQ has too few free entries for the depths. The message names the
    ///   setting and its limit.
    /// - [`NotFound`](crate::ErrorKind::NotFound) or [`PortDown`](crate::ErrorKind::PortDown) if
    ///   the route names no usable port or GID.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the settings conflict, or a CQ or the
    ///   SRQ has another device or PD.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the device or the back end lacks the
    ///   transport or an offload.
    /// - [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the QP's rings cannot be pinned.
    pub fn build(self) -> Result<QueuePair<T>> {
        let own = self.settings.pd.device().own_register(self.settings.blueflame == Some(true));
        Ok(QueuePair::new(create::build(self.settings, own)?, OwnRegister::default()))
    }

    /// Creates a QP that shares a BlueFlame register with other QPs, as those of one thread domain
    /// (`struct ibv_td`) do. The QP needs that register to ring.
    ///
    /// # Errors
    /// As for [`build`](Self::build), and [`InvalidInput`](crate::ErrorKind::InvalidInput) if the
    /// register belongs to another PD.
    pub fn build_sharing(
        self,
        register: &BlueFlameRegister,
    ) -> Result<QueuePair<T, SharedRegister>> {
        let id = register.id.clone();
        if id.pd.id() != self.settings.pd.id() {
            return Err(Error::invalid(
                "the register belongs to another protection domain than the QP",
            ));
        }
        let core = create::build(self.settings, id.thread_domain.clone())?;
        Ok(QueuePair::new(core, SharedRegister(id)))
    }
}

impl<T: Reliable> QpBuilder<T> {
    /// Sets the wait for an acknowledgement (`timeout`) to 4.096 µs × 2^`exponent`: up to 31, and 0
    /// for ever. Default 14.
    #[doc(alias = "timeout")]
    pub fn ack_timeout(self, exponent: u8) -> Self {
        self.with(|settings| settings.reliability.ack_timeout = exponent)
    }

    /// Sets how often the QP resends after that time-out (`retry_cnt`): up to 7. Default 7.
    #[doc(alias("retry_cnt"))]
    pub fn retries(self, retries: u8) -> Self {
        self.with(|settings| settings.reliability.retries = retries)
    }

    /// Sets how often the QP resends when the peer has no receive posted (`rnr_retry`): up to 6,
    /// and 7 for ever. Default 7.
    #[doc(alias("rnr_retry"))]
    pub fn rnr_retries(self, retries: u8) -> Self {
        self.with(|settings| settings.reliability.rnr_retries = retries)
    }

    /// Sets how long the peer is told to wait when this QP has no receive (`min_rnr_timer`), as the
    /// specification's code: 1 is 0.01 ms, 31 is 492 ms and 0 is 655 ms. Default 12, which is 0.64
    /// ms.
    #[doc(alias("min_rnr_timer"))]
    pub fn rnr_timer(self, code: u8) -> Self {
        self.with(|settings| settings.reliability.rnr_timer = code)
    }

    /// Sets how many READs and atomics may be on the wire at once (`max_rd_atomic`), which the
    /// peer's device must be able to serve. By default 16, or what this device allows if that is
    /// less.
    #[doc(alias("max_rd_atomic"))]
    pub fn read_depth(self, depth: u8) -> Self {
        self.with(|settings| settings.reliability.read_depth = Some(depth))
    }

    pub(crate) fn remote_access(self, access: Access) -> Self {
        self.with(|settings| settings.remote_access = access)
    }

    /// Skips the probe for atomics, for the QP that runs that probe.
    pub(crate) fn assume_atomics(self) -> Self {
        self.with(|settings| settings.assume_atomics = true)
    }
}

impl QpBuilder<Rc> {
    /// Says that the QP to be [adopted](Self::adopt) was created with the cross-channel bits of the
    /// QP context, so that the NIC can run [chains](crate::cross_channel) on it: `cd_master`, and
    /// for a managed QP `cd_slave_send` and `cd_slave_receive` too. The setting has no effect on
    /// verbs, or on a QP that is built.
    ///
    /// Cross-channel is **experimental**.
    pub fn cross_channel_rights(self, granted: bool) -> Self {
        self.with(|settings| settings.cross_channel_rights = granted)
    }
}

impl QpBuilder<Ud> {
    /// Sets the Q_Key that datagrams for this QP must carry. Default [`Address::DEFAULT_QKEY`]. One
    /// with bit 31 set takes `CAP_NET_RAW`, and only a QP with the same Q_Key can send to it.
    pub fn qkey(self, qkey: u32) -> Self {
        self.with(|settings| settings.qkey = qkey)
    }
}
