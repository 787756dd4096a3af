//! Standing between a program and Linux. All system calls, and all `unsafe`, are in here.

// What the layer above uses too.
pub(crate) mod control;
pub(crate) mod error;

// Talking to the members of a named fabric.
mod messages;

mod lender;

// Wrappers of system calls, and the files that the emulator writes.
mod maps;
mod memory;
mod pcap;
mod seccomp;
mod signals;
mod sys;
mod sysfs;

// How those files look.
mod stat;

// Keeping signals from failing calls.
mod interrupted;

mod chdir;
mod tracer;

// Showing the files to a program.
mod paths;

// The kernel layer's view of real processes.
mod host;

// Serving a program, and cleaning up after it.
mod breaches;
mod members;
mod memlock;
mod orphans;

mod neighbours;
mod program;
mod rdma_cm;

mod calls;
mod supervisor;

pub(crate) mod launch;
pub(crate) mod named;
