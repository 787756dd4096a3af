//! **Experimental.** Cross-channel chains: requests that are posted now, and released when
//! completions arrive.
//!
//! Verbs cannot create a QP on which the device runs these chains, so the host runs them unless you
//! adopt such a QP. The WQEs for the device have run only on the emulator.
//!
//! A [`Manager`] owns a management QP and any number of [managed](Managed) QPs, which hold back
//! whatever is posted to them. A chain of [`Steps`] on the management QP waits for CQs and releases
//! those requests, in order. Either [`Engine`] runs the chain, with the same results.
//!
//! ```no_run
//! use mlx5_direct::cross_channel::{Calc, Manager, Operand};
//! use mlx5_direct::*;
//!
//! /// Answers the peer's next number with that number plus one.
//! fn answer(
//!     pd: ProtectionDomain,
//!     qp: QueuePair<Rc>,
//!     cq: CompletionQueue,
//! ) -> Result<(), Box<dyn std::error::Error>> {
//!     let mut steps = pd.device().completion_queue(16)?;
//!     let mut manager = Manager::new(pd.rc(&steps).send_depth(16).recv_depth(0).build()?)?;
//!     let qpn = manager.manage(qp)?;
//!     let mut numbers = pd.shared(Memory::zeroed(32)?, Access::empty())?;
//!     numbers.write(16, &Operand::from(1i64).to_bytes())?;
//!
//!     let mut qp = manager.qp(qpn)?;
//!     qp.receive_into(0, numbers.sink(..16)?)?;
//!     qp.calc(Calc::AddIntegers, &numbers, &[0, 16]).send()?;
//!     manager.chain().enable_receives(qpn, 1).wait(&cq, 1).enable_sends(qpn, 1).post()?;
//!     Ok(manager.drain(&mut steps, std::time::Duration::from_secs(1), drop)?)
//! }
//! ```

mod calc;
mod managed;
mod manager;
mod steps;

use std::fmt;

pub use calc::{Calc, CalcRequest, Operand};
pub use managed::Managed;
pub use manager::Manager;
pub use steps::Steps;

use crate::device::{Device, Feature};
use crate::error::{ErrorKind, Result};
use crate::qp::PROBE_TIMEOUT;
use crate::util::display;

/// The engine that runs a [`Manager`]'s chains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// The device, with no help from the CPU. This engine needs the direct path, and adopted QPs
    /// that have the [`cd_master` and `cd_slave_*` bits](crate::QpBuilder::cross_channel_rights).
    Nic,
    /// This crate, within the calls that post and poll.
    Host,
}

display! { Engine { Nic => "NIC", Host => "host" } }

/// Posts one WAIT to find out whether a plain QP has the `cd_master` bit, which no query reports.
pub(crate) fn probe(device: &Device) -> Result<()> {
    let (pd, mut cq) = (device.protection_domain()?, device.completion_queue(1)?);
    let qp = pd.rc(&cq).send_depth(1).recv_depth(0).blueflame(false).build()?;
    let mut manager = Manager::with_engine(Engine::Nic, qp)?;
    let refusal = |why: &dyn fmt::Display| Feature::CrossChannel.refusal(device, why);
    manager.chain().wait(&cq, 0).post().map_err(|error| refusal(&error))?;
    manager.drain(&mut cq, PROBE_TIMEOUT, drop).map_err(|error| match error.failure() {
        Some(_) => refusal(&"verbs does not grant them, so the host runs chains"),
        None if error.kind() == ErrorKind::TimedOut => {
            refusal(&"their probe in loopback timed out: ask again")
        }
        None => error,
    })
}
