//! The QP state machine of the InfiniBand specification, with the attributes of each transition.

use mlx5_hwdefs::Transport;

use crate::nic::queue::qp::QpSpec;
use crate::nic::queue::qp::State::{self, Error, Init, Reset, Rtr, Rts, Sqd, Sqe};

bitflags::bitflags! {
    /// With the values of `ibv_qp_attr_mask`. Alternate paths and rate limits are absent.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Mask: u32 {
        const STATE = 1;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const DEST_QPN = 1 << 20;
    }
}

const RETRIES: Mask =
    Mask::TIMEOUT.union(Mask::RETRY_CNT).union(Mask::RNR_RETRY).union(Mask::MAX_QP_RD_ATOMIC);
const RESPONDER: Mask = Mask::MAX_DEST_RD_ATOMIC.union(Mask::MIN_RNR_TIMER);

/// The required and the optional attributes of a transition, or `None` if it is illegal.
fn attributes(transport: Transport, from: State, to: State) -> Option<(Mask, Mask)> {
    let none = Mask::empty();
    let rc = |mask| if transport == Transport::Rc { mask } else { none };
    let connected = |mask| if transport == Transport::Ud { none } else { mask };
    // Who may reach the QP.
    let access = if transport == Transport::Ud { Mask::QKEY } else { Mask::ACCESS_FLAGS };
    let placement = Mask::PKEY_INDEX | Mask::PORT | access;
    let running =
        Mask::CUR_STATE | access | connected(Mask::PATH_MIG_STATE) | rc(Mask::MIN_RNR_TIMER);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (placement, none),
        (Init, Init) => (none, placement),
        (Init, Rtr) => {
            let peer = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
            (connected(peer) | rc(RESPONDER), Mask::PKEY_INDEX | access)
        }
        (Rtr, Rts) => (Mask::SQ_PSN | rc(RETRIES), running),
        (Rts | Sqd, Rts) => (none, running),
        (Rts, Sqd) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (Sqe, Rts) => (none, Mask::CUR_STATE | access),
        _ => return None,
    })
}

/// The same for a DC initiator, whose transitions are the kernel's own.
fn initiator_attributes(from: State, to: State) -> Option<(Mask, Mask)> {
    let (required, optional) = match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (Mask::empty(), Mask::empty()),
        (Reset, Init) => (Mask::PKEY_INDEX | Mask::PORT, Mask::empty()),
        (Init, Init) => (Mask::empty(), Mask::PKEY_INDEX | Mask::PORT),
        (Init, Rtr) => (Mask::PATH_MTU, Mask::PKEY_INDEX | Mask::AV),
        (Rtr, Rts) => (Mask::SQ_PSN | RETRIES, Mask::MIN_RNR_TIMER),
        (Rts, Rts) => (Mask::empty(), Mask::MIN_RNR_TIMER),
        _ => return None,
    };
    Some((required | Mask::STATE, optional))
}

/// The same for a DC target, which goes to RTR and stays there until it is destroyed.
fn target_attributes(from: State, to: State) -> Option<(Mask, Mask)> {
    let required = match (from, to) {
        (Reset, Init) => Mask::ACCESS_FLAGS | Mask::PKEY_INDEX | Mask::PORT,
        (Init, Rtr) => Mask::MIN_RNR_TIMER | Mask::AV | Mask::PATH_MTU,
        _ => return None,
    };
    Some((required | Mask::STATE, Mask::empty()))
}

/// The same for an XRC QP, which has the attributes of one side of an RC QP.
fn xrc_attributes(is_target: bool, from: State, to: State) -> Option<(Mask, Mask)> {
    let (required, optional) = attributes(Transport::Rc, from, to)?;
    let other_side = if is_target { RETRIES - Mask::TIMEOUT } else { RESPONDER };
    Some((required - other_side, optional - other_side))
}

/// The same for a raw packet QP, which has nothing but a port.
fn ethernet_attributes(from: State, to: State) -> Option<(Mask, Mask)> {
    let (required, _) = attributes(Transport::Ud, from, to)?;
    Some((required & Mask::PORT, Mask::empty()))
}

/// Checks a transition and its attribute mask. The error is for the trace.
pub(super) fn check(spec: &QpSpec, from: State, to: State, mask: Mask) -> Result<(), String> {
    let step = || format!("{from:?} to {to:?} on {}", spec.transport);
    let masks = match spec.transport {
        Transport::Dc if spec.dc_key.is_some() => target_attributes(from, to),
        Transport::Dc => initiator_attributes(from, to),
        Transport::Ethernet => ethernet_attributes(from, to),
        Transport::Xrc => xrc_attributes(spec.xrcd.is_some(), from, to),
        transport => attributes(transport, from, to),
    };
    let (required, optional) = masks.ok_or_else(|| format!("no step from {}", step()))?;
    let (missing, extra) = (required - mask, mask - required - optional - Mask::STATE);
    if missing.is_empty() && extra.is_empty() {
        Ok(())
    } else {
        Err(format!("{} lacks {missing:?} and may not have {extra:?}", step()))
    }
}
