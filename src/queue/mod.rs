//! The data path: writing WQEs, ringing doorbells and turning CQEs into completions.
//!
//! A send is written by [`wqe`] and rung by [`doorbell`]. A receive goes through [`recv`] and
//! [`entries`]. Each post fills a [`slot`] for the poller. [`poll`] reads a CQE, finds its QP in
//! the [`table`], and has [`retire`] complete the request in the slot that the CQE names. The slow
//! paths are in [`admit`] and [`resolve`]. On other devices, [`verbs`] posts the same requests and
//! retires the same slots.

mod admit;
mod borrows;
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
mod scatter;
mod send;
mod send_buffer;
mod slot;
mod space;
mod state;
mod table;
mod tag_matching;
mod trace;
pub(crate) mod verbs;
mod work_queue;
mod wqe;

pub(crate) use clock::Clock;
use completion::Carrier;
pub use completion::{Checksums, Completion, Sender};
pub(crate) use control::{CqShared, Source};
pub(crate) use doorbell::{Doorbell, SendBackend};
pub(crate) use entries::RecvLayout;
pub(crate) use limits::{OffloadLimits, SendLimits};
pub(crate) use path::{Path, PdAndMtu};
pub(crate) use poll::Poller;
pub(crate) use recv::{RecvBackend, RecvQueue};
pub use reservation::QueueCounters;
pub(crate) use reservation::Reservation;
pub(crate) use send::SendQueue;
pub use send_buffer::SendBuffer;
pub(crate) use slot::SlotFlags;
pub(crate) use space::{Accounting, CqSpace};
pub(crate) use state::SharedState;
pub(crate) use tag_matching::TagCqe;
pub(crate) use trace::Tracer;
pub use trace::{CqeTrace, WqeTrace};
pub(crate) use work_queue::{Direction, Role, WorkQueue};
pub(crate) use wqe::{Data, Part, Via, Wqe, Writer};
