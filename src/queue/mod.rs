//! The data path: writing WQEs, ringing doorbells and turning CQEs into completions.
//!
//! A post goes through [`send`], [`wqe`] and [`doorbell`], or through [`recv`] and [`entries`]. It
//! leaves a [`slot`] for the poller. A poll goes through [`poll`], which finds the queue in the
//! [`table`] and has [`retire`] complete the request in that slot. Errors and control messages are left
//! to [`resolve`]. On other devices, [`verbs`] posts the same requests and retires the same slots.

mod admit;
mod clock;
mod completion;
mod compression;
mod control;
mod doorbell;
mod entries;
mod limits;
mod path;
mod poll;
mod recv;
mod reservation;
mod resolve;
mod retire;
mod send;
mod send_buffer;
mod slot;
mod space;
mod state;
mod success;
mod table;
mod trace;
pub(crate) mod verbs;
mod work_queue;
mod wqe;

pub(crate) use clock::Clock;
pub(crate) use completion::Carrier;
pub use completion::{Checksums, Completion, Sender};
pub(crate) use control::{CqShared, Source};
pub(crate) use doorbell::{Doorbell, Ringer};
pub(crate) use entries::RecvLayout;
pub(crate) use limits::{OffloadLimits, SendLimits};
pub(crate) use path::{Origin, Path};
pub(crate) use poll::Poller;
pub(crate) use recv::{Publisher, RecvQueue};
pub use reservation::QueueCounters;
pub(crate) use reservation::Reservation;
pub(crate) use send::SendQueue;
pub use send_buffer::SendBuffer;
pub(crate) use slot::SlotFlags;
pub(crate) use space::{Accounting, CqSpace};
pub(crate) use state::SharedState;
pub(crate) use trace::Tracer;
pub use trace::{CqeTrace, WqeTrace};
pub(crate) use work_queue::{Direction, Role, WorkQueue};
pub(crate) use wqe::{Data, Part, Via, Wqe, Writer};
