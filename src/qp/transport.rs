//! The transports, as types, so that an operation does not compile on a transport that lacks it.

use mlx5_hwdefs::Transport as Kind;

use crate::sys::verbs::*;

mod sealed {
    pub trait Sealed {
        const KIND: super::Kind;
    }
}

/// The transport of a QP, as `enum ibv_qp_type`: [`Rc`], [`Uc`], [`Ud`], [`Dc`] or [`Ethernet`].
#[doc(alias = "ibv_qp_type")]
pub trait Transport: sealed::Sealed + Send + 'static {}

/// A transport with one peer: [`Rc`] or [`Uc`].
pub trait Connected: Transport {}

/// A transport whose requests are acknowledged: [`Rc`] or [`Dc`].
pub trait Reliable: Transport {}

macro_rules! transports {
    ($($(#[$doc:meta])* $name:ident $(: $($class:ident),+)?;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}

        impl sealed::Sealed for $name {
            const KIND: Kind = Kind::$name;
        }

        impl Transport for $name {}
        $($(impl $class for $name {})+)?
    )+};
}

transports! {
    /// The reliable connected transport (`IBV_QPT_RC`): SENDs, WRITEs, READs and atomics,
    /// acknowledged and in order.
    #[doc(alias = "IBV_QPT_RC")]
    Rc: Connected, Reliable;
    /// The unreliable connected transport (`IBV_QPT_UC`): SENDs and WRITEs, which may be lost.
    #[doc(alias = "IBV_QPT_UC")]
    Uc: Connected;
    /// The unreliable datagram transport (`IBV_QPT_UD`): SENDs of one packet to any peer, which may
    /// be lost.
    #[doc(alias = "IBV_QPT_UD")]
    Ud;
    /// The dynamically connected transport's initiator (`MLX5DV_DCTYPE_DCI`): every request of RC,
    /// [to](crate::QueuePair::to) any number of [targets](crate::DcTarget). An initiator takes no
    /// receives.
    ///
    /// A wrong DC key or a dead target fails the initiator, and flushes its requests to other
    /// targets too. A [reset](crate::QueuePair::reset) makes the initiator ready again.
    #[doc(alias("MLX5DV_DCTYPE_DCI", "DCI"))]
    Dc: Reliable;
    /// The raw Ethernet transport (`IBV_QPT_RAW_PACKET`): whole frames, which may be lost. The QP
    /// receives the frames that a [rule](crate::QueuePair::steer) steers to it. Creating the QP
    /// takes `CAP_NET_RAW`.
    ///
    /// A frame's CQE does not name its QP, so a CQ can take the receives of only one Ethernet QP.
    #[doc(alias = "IBV_QPT_RAW_PACKET")]
    Ethernet;
}

pub(crate) fn kind<T: Transport>() -> Kind {
    T::KIND
}

/// The value of `enum ibv_qp_type`.
pub(super) fn qp_type(kind: Kind) -> u32 {
    match kind {
        Kind::Rc => IBV_QPT_RC,
        Kind::Uc => IBV_QPT_UC,
        Kind::Dc => IBV_QPT_DRIVER,
        Kind::Ethernet => IBV_QPT_RAW_PACKET,
        _ => IBV_QPT_UD,
    }
}
