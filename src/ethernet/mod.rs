//! Raw Ethernet: sending whole frames, and steering received ones to a QP.

mod flow;
mod frames;

use std::sync::Arc;

pub use flow::{Flow, FlowRule};
pub(crate) use frames::kind;
use mlx5_hwdefs::ChecksumVerdict;

use crate::flags::flags;
use crate::sys::verbs::*;
use crate::sys::{Cq, CqKind, Qp, QpSpec};
use crate::{Device, Error, LinkLayer, Result};

flags! {
    /// The checksums of a received frame that the device has found right.
    ///
    /// A missing flag means wrong or not checked, so check that one in software. On verbs, both
    /// are set or neither, and only for IPv4.
    Checksums: u8 {
        /// The IP header is sound, and for IPv4 its checksum is right.
        IP = ChecksumVerdict::L3_OK.bits();
        /// The TCP or UDP checksum is right.
        L4 = ChecksumVerdict::L4_OK.bits();
    }
}

impl Checksums {
    #[inline(always)]
    pub(crate) fn new(verdict: u8) -> Self {
        Self(verdict & Self::all().0)
    }
}

/// Whether the device must find the L2 header of a frame inside its WQE. Only libmlx5 is told.
pub(crate) fn needs_inline_header(device: &Device) -> Result<bool> {
    let ethernet = device.ports()?.into_iter().find(|port| port.link_layer == LinkLayer::Ethernet);
    let Some(port) = ethernet else { return Ok(false) };
    if let Some(&answer) = device.probed().needs_inline_header.get() {
        return Ok(answer);
    }
    let pd = device.protection_domain()?;
    let trial = || {
        let cq = Arc::new(Cq::new(device.context().clone(), 1, None, CqKind::Plain)?);
        let spec = QpSpec {
            qp_type: IBV_QPT_RAW_PACKET,
            srq: None,
            send_cq: cq.clone(),
            recv_cq: cq,
            thread_domain: None,
            pd: pd.raw().clone(),
        };
        let qp =
            Qp::new(spec, ibv_qp_cap { max_send_wr: 1, max_send_sge: 1, ..Default::default() })?;
        let attr =
            ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num: port.number, ..Default::default() };
        qp.modify(attr, IBV_QP_PORT)?;
        [IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR]
            .into_iter()
            .try_for_each(|state| qp.set_state(state))?;
        qp.needs_inline_header()
    };
    let answer = trial()
        .map_err(|error| Error::os("try a raw Ethernet QP, which takes CAP_NET_RAW", error))?;
    Ok(*device.probed().needs_inline_header.get_or_init(|| answer))
}
