//! The transports, as types, so that an operation that one lacks does not compile.

use mlx5_hwdefs::Transport as Kind;

use crate::sys::verbs::{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};

mod sealed {
    pub trait Sealed {
        const KIND: super::Kind;
    }
}

/// [`Rc`], [`Uc`] or [`Ud`].
pub trait Transport: sealed::Sealed + Send + 'static {}

/// A transport with one peer: [`Rc`] or [`Uc`].
pub trait Connected: Transport {}

macro_rules! transports {
    ($($(#[$doc:meta])* $name:ident $(: $connected:ident)?;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}

        impl sealed::Sealed for $name {
            const KIND: Kind = Kind::$name;
        }

        impl Transport for $name {}
        $(impl $connected for $name {})?
    )+};
}

transports! {
    /// Reliable connected: sends, writes, reads and atomics, acknowledged and in order.
    Rc: Connected;
    /// Unreliable connected: sends and writes, which may be lost.
    Uc: Connected;
    /// Unreliable datagram: sends of one packet to any peer, which may be lost.
    Ud;
}

pub(super) fn kind<T: Transport>() -> Kind {
    T::KIND
}

/// The value of `enum ibv_qp_type`.
pub(super) fn qp_type(kind: Kind) -> u32 {
    match kind {
        Kind::Rc => IBV_QPT_RC,
        Kind::Uc => IBV_QPT_UC,
        _ => IBV_QPT_UD,
    }
}
