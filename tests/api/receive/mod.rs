//! Posting receives, to an RQ or an SRQ.

mod refill;
mod split;
