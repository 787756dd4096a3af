//! The Links layer on the emulator's two back ends, and on Soft-RoCE.

#[macro_use]
mod support;

mod connecting;
mod crowding;
mod delivery;
mod devices;
mod ending;
mod flow;
mod hostile;
mod memory;
mod messages;
mod outages;
mod sleeping;
