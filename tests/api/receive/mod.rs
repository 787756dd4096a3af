//! Posting receives, to an RQ or an SRQ.

mod iova;
mod refill;
mod split;
