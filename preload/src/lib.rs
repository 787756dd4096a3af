//! `libmlx5direct-verbs.so`: takes over the data path of an unchanged verbs program's mlx5 queues.
//!
//! libmlx5 still makes every object. This library replaces the functions that post and poll, and
//! works on libmlx5's own rings with the driver's rings, doorbells and segment encoders. A work
//! queue is either ours or left to libmlx5. A CQ may serve both kinds, since the two libraries share
//! its consumer index.
//!
//! Every hook is as unsafe as the verb that it replaces, and has that verb's preconditions.
//!
//! | Modules | Hold |
//! |---|---|
//! | `report`, `lock`, `shuffle`, `attach`, `table` | the report at exit, byte swaps, and how a verb finds and locks our state |
//! | `library`, `layout`, `context` | what is known of libmlx5, of a device and of a context |
//! | `scatter`, `sq`, `umr`, `rq`, `srq`, `cq` | the queues |
//! | `qp`, `sharing`, `stop` | a QP, which queues are left to libmlx5, and resetting or destroying one |
//! | `wc`, `wr`, `poll_ex` | a work completion's fields, and the verbs of extended QPs and CQs |
//! | `state` | making our state for an object of libmlx5 |
//! | `post`, `poll` | the classic verbs of the data path |
//! | `setup`, `mlx5dv`, `hooks` | the verbs that make, stop and export queues, and how all are installed |

#![allow(unsafe_code)]

// From the lowest layer to the highest, which `tests/layers.rs` enforces.
mod report;

mod lock;

mod shuffle;

mod attach;

mod table;

mod library;

mod layout;

mod context;

mod scatter;

mod sq;

mod umr;

mod rq;

mod srq;

mod cq;

mod qp;

mod sharing;

mod stop;

mod wc;

mod wr;

mod poll_ex;

mod state;

mod post;

mod poll;

mod setup;

mod mlx5dv;

mod hooks;
