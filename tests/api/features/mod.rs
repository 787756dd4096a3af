//! The optional features, which the crate's dev-dependency on itself turns on.

#[cfg(feature = "rdmacm")]
mod rdmacm;
#[cfg(feature = "serde")]
mod serde;
#[cfg(feature = "tokio")]
mod tokio;
