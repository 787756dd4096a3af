//! Why a run failed.

use std::ffi::OsString;
use std::io;
use std::time::Duration;

use crate::nic::rules::Breach;

/// The reason why a program did not run to its end under the emulator.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range.
    #[error("{0}")]
    Config(String),
    /// The program could not be started.
    #[error("cannot run {}: {source}", program.display())]
    #[non_exhaustive]
    Spawn {
        /// The program's name.
        program: OsString,
        /// The operating system's error.
        source: io::Error,
    },
    /// The system refused the seccomp filter.
    #[error(
        "cannot install a seccomp filter with a listener: {0}; the emulator needs Linux 5.9 or \
         later, and a container must allow the seccomp system call \
         (docker run --security-opt seccomp=unconfined)"
    )]
    Seccomp(#[source] io::Error),
    /// The system refused access to the program's memory.
    #[error("cannot reach the program's memory: {source}; {advice}")]
    #[non_exhaustive]
    Ptrace {
        /// The operating system's error.
        source: io::Error,
        /// The advice on how to allow the access.
        advice: &'static str,
    },
    /// The process is under an emulator already, and can be under only one seccomp listener.
    #[error(
        "this process is under an emulator or another seccomp listener already, and they do not \
         nest; give the settings to the outer one, or run without it"
    )]
    Nested,
    /// The program broke a hardware rule, and was stopped.
    #[error(transparent)]
    Breach(Breach),
    /// The program outlived its [`timeout`](crate::Emulator::timeout), and was stopped.
    #[error("the program was still running after {0:?}")]
    TimedOut(Duration),
    /// Some other system call failed.
    #[error("cannot {action}: {source}")]
    #[non_exhaustive]
    System {
        /// The purpose of the system call.
        action: &'static str,
        /// The operating system's error.
        source: io::Error,
    },
    /// A [named fabric](crate::Emulator::fabric) has refused the program, or has stopped.
    #[error("fabric {name}: {reason}")]
    #[non_exhaustive]
    Fabric {
        /// The fabric's name.
        name: String,
        /// The reason for the refusal or the stop.
        reason: String,
    },
}

pub(crate) trait Context<T> {
    /// Turns a failure into an [`Error::System`].
    fn context(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::System { action, source: source.into() })
    }
}
