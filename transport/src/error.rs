//! Errors outside the data path.

use std::fmt::{self, Debug, Display};
use std::ops::RangeInclusive;
use std::sync::Arc;

/// The result of a set-up call, or of a call on a job.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is out of range or does not fit with another, or the ranks disagree on a
    /// collective call.
    InvalidInput,
    /// The device, or the peer, lacks the feature.
    Unsupported,
    /// More was asked for than a setting or the device allows.
    Limit,
    /// Memory could not be allocated or registered, here or on another rank.
    OutOfMemory,
    /// A wait ran out of time.
    TimedOut,
    /// A peer or a rank has died, left or broken the protocol.
    PeerFailed,
    /// The launcher's variables are incomplete, or contradict each other.
    Environment,
    /// PMIx, the rendezvous or the caller's all-gather failed.
    Exchange,
    /// Some ranks never joined.
    Absent,
    /// The driver refused or the device failed, for the reason in the message.
    Device,
    /// The operating system refused.
    Os,
}

/// An error outside the data path. Its message names the cause and, where there is one, the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    message: String,
}

impl Error {
    /// Returns the kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the ranks of a job that caused the error, if any did.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Arc::new(Details { kind, ranks: Vec::new(), message: message.to_string() }))
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An error whose message is a list of `ranks`, followed by `predicate`.
    #[cold]
    pub(crate) fn of_ranks(kind: ErrorKind, ranks: Vec<usize>, predicate: impl Display) -> Self {
        let message = format!("{} {predicate}", Ranks(&ranks));
        Self(Arc::new(Details { kind, ranks, message }))
    }

    pub(crate) fn of_rank(kind: ErrorKind, rank: usize, predicate: impl Display) -> Self {
        Self::of_ranks(kind, vec![rank], predicate)
    }
}

/// Checks a builder's setting.
pub(crate) fn within<T: PartialOrd + Debug>(
    setting: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    Err(Error::invalid(format!("{setting} is {value:?}, but must be from {low:?} to {high:?}")))
}

impl From<mlx5_direct::Error> for Error {
    fn from(error: mlx5_direct::Error) -> Self {
        let kind = match error.kind() {
            mlx5_direct::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            mlx5_direct::ErrorKind::Unsupported => ErrorKind::Unsupported,
            mlx5_direct::ErrorKind::Limit => ErrorKind::Limit,
            mlx5_direct::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            mlx5_direct::ErrorKind::TimedOut => ErrorKind::TimedOut,
            _ => ErrorKind::Device,
        };
        Self::new(kind, error)
    }
}

impl From<mlx5_direct::RegisterError> for Error {
    fn from(error: mlx5_direct::RegisterError) -> Self {
        mlx5_direct::Error::from(error).into()
    }
}

impl From<mlx5_direct::PostError> for Error {
    fn from(error: mlx5_direct::PostError) -> Self {
        Self::invalid(error)
    }
}

/// Ascending ranks, as `rank 3` or `ranks 1, 4-7`.
struct Ranks<'a>(&'a [usize]);

impl Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.len() == 1 { "rank" } else { "ranks" })?;
        let mut separator = " ";
        for run in self.0.chunk_by(|a, b| a + 1 == *b) {
            match run {
                [first, .., last] => write!(f, "{separator}{first}-{last}")?,
                _ => write!(f, "{separator}{}", run[0])?,
            }
            separator = ", ";
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_listed_in_runs() {
        assert_eq!(Ranks(&[3]).to_string(), "rank 3");
        assert_eq!(Ranks(&[0, 2, 3, 4, 9]).to_string(), "ranks 0, 2-4, 9");
    }
}
