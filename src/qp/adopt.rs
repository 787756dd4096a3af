//! Taking over the QPs and address handles that an application created.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;

use mlx5_hwdefs::Transport;
use mlx5_hwdefs::doorbell::{DBREC_RECV, DBREC_SEND};

use super::builder::Settings;
use super::control::Control;
use super::create::assemble;
use super::queues::Core;
use super::register::OwnRegister;
use super::size::QpSize;
use super::{Dc, Destination, QpBuilder, QueuePair, Ud};
use crate::device::{Address, Mtu, allows_blueflame};
use crate::error::{Error, ErrorKind, Result};
use crate::hw::DoorbellRecord;
use crate::sys::verbs::*;
use crate::sys::{Ah, Qp};

impl<T> QpBuilder<T> {
    /// Adopts an application's `struct ibv_qp *`, and never destroys it. The QP's CQs and SRQ must
    /// be the builder's. Dropping the result resets the QP, so that buffers in flight are safe.
    ///
    /// The QP may be in RESET, INIT, RTR or RTS, and the application may go on calling
    /// `ibv_modify_qp`. But it must call [`reset`](QueuePair::reset) in place of a move to RESET, or
    /// beside it. A QP that needs no peer goes to RTS here, and at each reset. Only a UD QP or a DC
    /// initiator in INIT waits for the application's calls, until its first doorbell or until it is
    /// asked for its address.
    ///
    /// The limits are the QP's own, but for a smaller depth set here. Verbs rounds depths up, so a
    /// depth that is not set is lowered, by less than half, if the CQ is too small for it, and the
    /// send depth first. If the QP was created with `sq_sig_all`, every request yields a completion.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the QP's type, context, CQs or SRQ are
    ///   not the builder's, or it has no send queue.
    /// - [`WrongState`](crate::ErrorKind::WrongState) if the QP is in another state than those
    ///   above, or has been posted to.
    /// - [`Limit`](crate::ErrorKind::Limit) if a CQ has too few free entries for the QP's depths.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the QP's rings are too small for the
    ///   builder's offloads.
    ///
    /// # Safety
    /// - The QP must be in the builder's PD, and have no signatures and no out-of-order receives. A
    ///   QP of type `IBV_QPT_DRIVER` must be a DC initiator.
    /// - Nothing may have been posted to the QP since it was made or reset. On mlx5 that is checked.
    /// - If the QP has an SRQ, then between the QP's RTR and this call the SRQ's CQ must not be
    ///   polled, and none of that CQ's queues stopped. Adopting the QP in INIT is simplest.
    /// - Until the result is dropped the QP must stay alive, and only this crate may post to it.
    /// - With `blueflame(true)`, nothing may be posted through verbs to a QP that shares the doorbell
    ///   register. Those are the QPs of its thread domain, or else the context's QPs that have none.
    /// - With `scatter_to_cqe(false)`, the QP must have been created so.
    pub unsafe fn adopt(self, qp: NonNull<c_void>) -> Result<QueuePair<T>> {
        // SAFETY: passed on to the caller.
        let raw = unsafe { Qp::adopt(self.settings.check(None)?, qp.cast()) }.map_err(|part| {
            Error::invalid(format!(
                "the QP's {part} is not the builder's: adopt that, and pass it in"
            ))
        })?;
        Ok(QueuePair::new(take_over(self.settings, raw)?, OwnRegister::default()))
    }
}

fn take_over(mut settings: Settings, raw: Qp) -> Result<Core> {
    let (attr, init) = raw.query().map_err(|error| Error::os("query the QP", error))?;
    if attr.qp_state > IBV_QPS_RTS {
        let message = "only a QP in RESET, INIT, RTR or RTS can be adopted: reset it first";
        return Err(Error::new(ErrorKind::WrongState, message));
    }
    check_unused(&settings, &raw)?;
    settings.take_attributes(&attr);
    settings.blueflame = Some(settings.blueflame == Some(true) && allows_blueflame());
    let (size, egress) = (QpSize::adopted(&settings, attr.cap)?, settings.egress()?);
    let mut core = assemble(settings, raw, size, egress, true)?;
    if init.sq_sig_all != 0 {
        core.sq.complete_all();
    }
    match attr.qp_state {
        IBV_QPS_RESET => core.control.initialise()?,
        IBV_QPS_INIT => {
            let transport = core.control.settings.transport;
            core.control.starts_late = matches!(transport, Transport::Ud | Transport::Dc);
            core.control.resume_initialised()?;
        }
        IBV_QPS_RTR => core.control.set_psn(attr.sq_psn),
        _ => {
            core.control.set_psn(attr.sq_psn);
            core.control.state().connected();
        }
    }
    // libmlx5 writes the receive record of a raw Ethernet QP only at RTR.
    if core.control.settings.transport == Transport::Ethernet {
        check_unused(&core.control.settings, &core.control.raw)?;
    }
    Ok(core)
}

/// Refuses a QP whose doorbell record shows a post. Only libmlx5 exports the records.
fn check_unused(settings: &Settings, raw: &Qp) -> Result<()> {
    let exported = settings.pd.device().mlx5().and_then(|mlx5| raw.export(mlx5).ok());
    // SAFETY: libmlx5 keeps the record with the QP, and nothing posts meanwhile.
    let record = |word| unsafe { DoorbellRecord::new(exported.as_ref()?.dbrec, word) };
    if [DBREC_SEND, DBREC_RECV].into_iter().flat_map(record).all(|record| record.load() == 0) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::WrongState,
        "verbs has posted to the QP, and libmlx5 does not tell how far its queues are: adopt the QP \
         before its first post, or reset it first",
    ))
}

impl Settings {
    /// Takes the attributes that the application has set.
    fn take_attributes(&mut self, attr: &ibv_qp_attr) {
        if attr.qp_state >= IBV_QPS_INIT {
            self.route = self.route.port(attr.port_num);
            self.qkey = attr.qkey;
        }
        if attr.qp_state < IBV_QPS_RTR
            || matches!(self.transport, Transport::Ud | Transport::Ethernet)
        {
            return;
        }
        if let Some(mtu) = Mtu::from_code(attr.path_mtu) {
            self.route = self.route.mtu(mtu);
        }
        if attr.ah_attr.is_global != 0 {
            self.route = self.route.gid_index(attr.ah_attr.grh.sgid_index);
        }
    }
}

impl<R> QueuePair<Ud, R> {
    /// Adopts an application's `struct ibv_ah *` as the path to `peer`, and never destroys it. The
    /// AH holds the path, so `peer` needs only the QP number and the Q_Key.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the AH belongs to another context.
    ///
    /// # Safety
    /// The AH must be in this QP's PD. It must stay alive until the result and its clones have been
    /// dropped, and their requests have completed.
    pub unsafe fn adopt_destination(
        &self,
        ah: NonNull<c_void>,
        peer: &Address,
    ) -> Result<Destination> {
        // SAFETY: passed on to the caller.
        unsafe { destination(&self.core.control, ah, peer) }
    }
}

impl<R> QueuePair<Dc, R> {
    /// Adopts an application's `struct ibv_ah *` as the path to `target`, and never destroys it.
    /// The AH holds the path, so `target` needs only the DCT number and the DC key.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the AH belongs to another context, or
    /// the target's MTU is below the route's.
    ///
    /// # Safety
    /// The AH must be in this QP's PD, and stay alive until the result and its clones have been
    /// dropped.
    pub unsafe fn adopt_destination(
        &self,
        ah: NonNull<c_void>,
        target: &Address,
    ) -> Result<Destination<Dc>> {
        // SAFETY: passed on to the caller.
        unsafe { destination(&self.core.control, ah, target) }?.with_dc_target(target)
    }
}

/// # Safety
/// As for `adopt_destination`.
unsafe fn destination(qp: &Control, ah: NonNull<c_void>, peer: &Address) -> Result<Destination> {
    // SAFETY: passed on to the caller.
    let ah = unsafe { Ah::adopt(qp.settings.pd.raw(), ah.cast()) }
        .ok_or_else(|| Error::invalid("the AH belongs to another context than the QP"))?;
    Destination::wrap(&qp.settings.pd, &qp.egress, peer, ah)
}
