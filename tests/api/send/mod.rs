//! Posting send requests.

mod chains;
mod datagrams;
mod doorbells;
mod generic;
mod inline;
mod multicast;
mod operations;
mod refusals;
mod registers;
mod signalling;
