//! Job-wide memory, with a thread for each rank.

mod atomics;
mod collectives;
mod copier;
mod failures;
mod rendezvous;
mod softroce;
mod support;
mod transfers;
