//! Creating a QP, and putting its queues together.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use mlx5_hwdefs::doorbell::{DBREC_RECV, DBREC_SEND};
use mlx5_hwdefs::{GRH_BYTES, QUEUE_NUMBER_MASK, Transport, WQEBB_BYTES};

use super::builder::Settings;
use super::control::Control;
use super::queues::Core;
use super::size::{QpSize, negotiate};
use super::transport::qp_type;
use crate::cq::CqHandle;
use crate::device::{AtomicReplies, Egress};
use crate::error::{Error, ErrorKind, Result, at_most};
use crate::hw::{DoorbellRecord, Register, RegisterLock, Ring};
use crate::queue::verbs::{RecvTranslator, SendTranslator, WqeReader};
use crate::queue::{
    CqSpace, Doorbell, RecvBackend, RecvLayout, RecvQueue, Reservation, Role, SendBackend,
    SendLimits, SendQueue, SharedState, WorkQueue,
};
use crate::sys::{Ah, Mlx5, ParentDomain, Qp, QpSpec, ThreadDomain};

/// Creates a QP on the register `own`, or else on a shared one.
pub(super) fn build(mut settings: Settings, own: Option<Arc<ThreadDomain>>) -> Result<Core> {
    let (device, shares_register) = (settings.pd.device().clone(), own.is_none());
    // Without a thread domain the provider chooses a register, which others may ring unlocked.
    let parent = settings.pd.on_register(own);
    settings.blueflame = Some(parent.is_ok() && settings.blueflame != Some(false));
    settings.cross_channel_rights = false;
    // On verbs libmlx5 would copy the data to the SGE's address, which need not be the CPU's.
    settings.scatter_to_cqe =
        Some(settings.scatter_to_cqe == Some(true) && device.direct().is_some());
    let (spec, egress) = (settings.check(parent.ok())?, settings.egress()?);
    let (raw, size) = negotiate(&settings, &spec).map_err(|error| match error.kind() {
        ErrorKind::OutOfMemory => device.blame_uar_pages("make a QP", error),
        _ => error,
    })?;
    let mut core = assemble(settings, raw, size, egress, shares_register)?;
    core.control.initialise()?;
    Ok(core)
}

impl Settings {
    pub(super) fn has_receive_queue(&self) -> bool {
        self.srq.is_none() && self.transport != Transport::Dc
    }

    pub(super) fn recv_cq(&self) -> &CqHandle {
        self.srq.as_ref().map(|srq| &srq.cq).or(self.recv_cq.as_ref()).unwrap_or(&self.send_cq)
    }

    pub(super) fn recv_role(&self, recv_depth: usize) -> Role {
        match &self.srq {
            Some(srq) => Role::SrqMember(srq.reservation.queue.clone()),
            None if self.transport == Transport::Ethernet && recv_depth != 0 => Role::EthernetRq,
            None => Role::Rq,
        }
    }

    /// The space of the send CQ and of the receive CQ.
    pub(super) fn spaces(&self) -> [&CqSpace; 2] {
        [&self.send_cq.shared.space, &self.recv_cq().shared.space]
    }

    pub(super) fn check(&self, thread_domain: Option<Arc<ParentDomain>>) -> Result<QpSpec> {
        let (device, reliability) = (self.pd.device(), self.reliability);
        if !self.send_cq.device.is(device) || !self.recv_cq().device.is(device) {
            return Err(Error::invalid("the CQ belongs to another device than the QP"));
        }
        if let Some(srq) = &self.srq {
            if srq.pd.id() != self.pd.id() {
                return Err(Error::invalid(
                    "the SRQ belongs to another protection domain than the QP",
                ));
            }
            if self.recv_cq.as_ref().is_some_and(|cq| !Arc::ptr_eq(&cq.raw, &srq.cq.raw)) {
                return Err(Error::invalid(
                    "a QP with an SRQ receives in the SRQ's CQ: leave recv_cq out",
                ));
            }
        }
        self.check_offloads()?;
        let specification = "the InfiniBand specification";
        at_most("psn", self.psn.unwrap_or(0), QUEUE_NUMBER_MASK, specification)?;
        at_most("ack_timeout", reliability.ack_timeout, 31, specification)?;
        at_most("retries", reliability.retries, 7, specification)?;
        at_most("rnr_retries", reliability.rnr_retries, 7, specification)?;
        at_most("rnr_timer", reliability.rnr_timer, 31, specification)?;
        at_most(
            "read_depth",
            reliability.read_depth.unwrap_or(0),
            device.info().max_read_depth,
            &device.info().name,
        )?;
        if reliability.read_depth == Some(0) {
            return Err(Error::invalid(
                "read_depth must be at least 1, or a READ would never leave",
            ));
        }
        Ok(QpSpec {
            qp_type: qp_type(self.transport),
            srq: self.srq.as_ref().map(|srq| srq.raw.clone()),
            send_cq: self.send_cq.raw.clone(),
            recv_cq: self.recv_cq().raw.clone(),
            thread_domain,
            pd: self.pd.raw().clone(),
        })
    }

    fn send_limits(&self, size: &QpSize, egress: &Egress) -> SendLimits {
        let device = self.pd.device();
        // The device's limit is what fits a READ's 512 bytes on RC. On DC the address vector takes
        // some of those.
        let av_ds = SendLimits::prefix_ds(self.transport) - SendLimits::prefix_ds(Transport::Rc);
        let read_sges = (device.info().max_read_sges as usize).saturating_sub(av_ds);
        SendLimits {
            inline: size.limits.max_inline,
            sges: size.limits.send_sges,
            read_sges: size.limits.send_sges.min(read_sges.max(1)),
            sges_after_header: size.sges_after_header,
            ds: size.ds,
            message: match self.transport {
                Transport::Ud => egress.mtu.bytes(),
                _ => egress.port.max_message.min(i32::MAX as u32),
            },
            atomics: match self.transport {
                _ if self.assume_atomics => AtomicReplies::HostOrder,
                transport if transport.is_reliable() => device.atomic_replies(),
                _ => AtomicReplies::None,
            },
            offloads: self.offload_limits(),
        }
    }
}

/// What differs between the back ends.
struct Rings {
    send: Ring,
    backend: SendBackend,
    recv: Option<(RecvLayout, RecvBackend)>,
    /// The lock of the register, if other QPs share it.
    lock: Option<Arc<RegisterLock>>,
}

pub(super) fn assemble(
    settings: Settings,
    raw: Qp,
    size: QpSize,
    egress: Egress,
    shares_register: bool,
) -> Result<Core> {
    let (pd, raw, limits) = (&settings.pd, Arc::new(raw), size.limits);
    let send_limits = settings.send_limits(&size, &egress);
    let rings = match pd.device().direct() {
        Some(mlx5) => export(mlx5, &settings, &raw, &size, &send_limits, shares_register)?,
        None => translate(&settings, &raw, &size, &send_limits, &egress, shares_register)?,
    };

    let [space, recv_space] = settings.spaces();
    let both = (limits.send_depth + limits.recv_depth) as u64;
    if std::ptr::eq(space, recv_space) && both > space.reservable() {
        return Err(space.too_small(both));
    }
    let (state, is_direct) = (Arc::new(SharedState::of(&raw)), pd.device().direct().is_some());
    let may_scatter = is_direct && settings.scatter_to_cqe != Some(false);
    let mut sends =
        WorkQueue::new(Role::Sq, raw.number(), rings.send.size() / WQEBB_BYTES, state.clone());
    // The device scatters replies only on a QP that was created to allow that, and ours is not.
    if may_scatter && raw.is_adopted() {
        sends.expect_scatter(limits.send_depth, limits.send_sges, Some(pd.clone()));
    }
    let role = settings.recv_role(limits.recv_depth);
    let entries = rings.recv.as_ref().map_or(0, |(layout, _)| layout.entries());
    let mut receives = WorkQueue::new(role, raw.number(), entries, state);
    if settings.transport == Transport::Ud {
        receives.grh_bytes = GRH_BYTES as u32;
    }
    if may_scatter {
        receives.expect_scatter(limits.recv_depth, limits.recv_sges, Some(pd.clone()));
    }
    let recv_cq = &settings.recv_cq().shared;
    let sends = Reservation::open(&settings.send_cq.shared, sends, limits.send_depth as u32)?;
    let receives = Arc::new(Reservation::open(recv_cq, receives, limits.recv_depth as u32)?);

    let mut sq =
        SendQueue::new(rings.send, rings.backend, sends, send_limits, settings.transport, pd.id());
    if let Some(lock) = rings.lock {
        sq.share_register(lock);
    }
    let rq = rings
        .recv
        .map(|(layout, backend)| RecvQueue::new(layout, receives.clone(), backend, pd.id()));
    let control = Control::new(raw, receives, egress, send_limits.has_atomics(), settings);
    Ok(Core { sq, rq, taken: None, limits, control })
}

fn export(
    mlx5: &Mlx5,
    settings: &Settings,
    raw: &Qp,
    size: &QpSize,
    send_limits: &SendLimits,
    shares_register: bool,
) -> Result<Rings> {
    let (qp, limits) =
        (raw.export(mlx5).map_err(|error| Error::os("export a QP", error))?, size.limits);
    let lock = match qp.bf_size {
        // Stores to a page that is not write-combining need no lock. An adopted QP gets one of its
        // own, because a doorbell under a lock also checks that the QP has not been reset.
        0 => raw.is_adopted().then(Arc::default),
        _ => shares_register.then(|| RegisterLock::of(qp.bf_reg.addr())),
    };
    // SAFETY: libmlx5 keeps all this alive with the QP, which outlives its queues, and nothing else
    // posts to it. The register has one `Half`: in its lock, or else with the QP's owner.
    let views = || unsafe {
        let send = Ring::new(qp.sq_buf, qp.sq_wqe_cnt as usize * WQEBB_BYTES).filter(|ring| {
            qp.sq_stride as usize == WQEBB_BYTES
                && ring.size() >= send_limits.ring_bytes(limits.send_depth as u32)
        })?;
        let mut register = Register::new(NonNull::new(qp.bf_reg)?, qp.bf_size as usize);
        if settings.blueflame != Some(true) {
            register = register.without_blueflame();
        }
        let backend = SendBackend::Direct(Doorbell {
            record: DoorbellRecord::new(qp.dbrec, DBREC_SEND)?,
            register,
        });
        if limits.recv_depth == 0 {
            return Some(Rings { send, backend, recv: None, lock });
        }
        let stride = qp.rq_stride as usize;
        let ring = Ring::new(qp.rq_buf, qp.rq_wqe_cnt as usize * stride)?;
        let layout = RecvLayout { ring, stride, linked: false, sges: limits.recv_sges };
        let record = DoorbellRecord::new(qp.dbrec, DBREC_RECV)?;
        // The NIC itself enables the receives of a managed QP, whose record then stays at 0.
        let recv = match raw.is_adopted() && !settings.cross_channel_rights {
            true => Some((layout, RecvBackend::Adopted(record))),
            false => Some((layout, RecvBackend::Direct(record))),
        };
        layout.holds(limits.recv_depth).then_some(Rings { send, backend, recv, lock })
    };
    views().ok_or_else(|| {
        let message =
            "the QP's rings are too small for its settings, or of unknown layout: use verbs";
        Error::new(ErrorKind::Unsupported, message)
    })
}

fn translate(
    settings: &Settings,
    raw: &Arc<Qp>,
    size: &QpSize,
    send_limits: &SendLimits,
    egress: &Egress,
    shares_register: bool,
) -> Result<Rings> {
    let (pd, limits) = (&settings.pd, size.limits);
    let nop_ah = match settings.transport {
        Transport::Ud => {
            Some(Ah::new(pd.raw(), egress.ah_attr(&egress.address(0, 0))?).map_err(|error| {
                Error::os(format_args!("make an address handle on {egress}"), error)
            })?)
        }
        _ => None,
    };
    let bytes = send_limits.ring_bytes(limits.send_depth as u32);
    let reader = WqeReader::new(pd, bytes, size.device_inline, settings.transport, nop_ah)?;
    let send = reader.ring;
    // A bind takes the window's current rkey from the `ibv_mw`, which holds only one at a time.
    let max_list = if settings.offloads.windows { 1 } else { limits.send_depth };
    let translator = SendTranslator::new(raw, reader, max_list, limits.send_sges)?;
    let recv = (limits.recv_depth != 0)
        .then(|| RecvTranslator::for_qp(raw, limits.recv_depth, limits.recv_sges));
    // The provider takes no lock in a thread domain.
    let parent = raw.spec.thread_domain.as_ref().filter(|_| shares_register);
    let lock = parent.map(|parent| RegisterLock::of(Arc::as_ptr(&parent.thread_domain).addr()));
    let (backend, recv) = (SendBackend::Verbs(Box::new(translator)), recv.transpose()?);
    Ok(Rings { send, backend, recv, lock })
}
