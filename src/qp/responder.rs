//! A QP with no send queue. On a tag-matching SRQ, the device uses its send side for rendezvous.

use std::sync::Arc;

use super::control::Control;
use super::{QpBuilder, Rc};
use crate::device::{Address, Feature};
use crate::error::{Error, QpState, Result};
use crate::queue::{Reservation, SharedState, WorkQueue};
use crate::sys::Qp;
use crate::sys::verbs::{IBV_QPS_ERR, ibv_qp_cap};

/// An RC QP that only takes messages into its SRQ, and serves READs.
pub(crate) struct Responder(Control);

impl QpBuilder<Rc> {
    /// The builder must have an SRQ.
    pub(crate) fn build_responder(self) -> Result<Responder> {
        let settings = self.settings;
        // libmlx5 takes a register even for a QP that is never rung.
        let (spec, egress) =
            (settings.check(settings.pd.on_register(None).ok())?, settings.egress()?);
        let mlx5 = settings.pd.device().direct_for(Feature::TagMatching)?;
        let raw = Qp::new_mlx5(mlx5, spec, ibv_qp_cap::default(), settings.mlx5_flags(), false)
            .map_err(|error| {
                Error::os(format_args!("make a tag-matching QP on {egress}"), error)
            })?;
        let state = Arc::new(SharedState::new(QpState::Unconnected));
        let queue = WorkQueue::new(settings.recv_role(0), raw.number(), 0, state);
        let receives = Reservation::open(&settings.recv_cq().shared, queue, 0)?;
        let mut control = Control::new(Arc::new(raw), Arc::new(receives), egress, false, settings);
        control.initialise()?;
        Ok(Responder(control))
    }
}

impl Responder {
    pub(crate) fn address(&self) -> Address {
        self.0.address
    }

    pub(crate) fn connect(&mut self, peer: &Address) -> Result<()> {
        self.0.connect(peer, self.0.attr_for(peer)?, 0)
    }

    /// Whether the device has moved the QP to the error state, which it can do without a CQE.
    pub(crate) fn is_in_error(&self) -> bool {
        self.0.raw.query().is_ok_and(|(attr, _)| attr.qp_state == IBV_QPS_ERR)
    }

    /// Stops the QP, and returns the CQ index where its CQEs end.
    pub(crate) fn stop(&mut self) -> Result<u64> {
        self.0.stop().map(|()| self.0.receives.flush())
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.0.raw.is_inherited() || self.0.stop().is_err() {
            self.0.abandon();
        }
    }
}
