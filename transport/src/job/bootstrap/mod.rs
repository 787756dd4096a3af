//! How the ranks of a job find each other, before any RDMA.

mod pmix;
mod rendezvous;

mod launcher;

use std::time::Duration;
use std::{env, fmt};

use self::rendezvous::Master;
use crate::error::{Error, ErrorKind, Result};
use crate::wait::Deadline;

/// The most ranks in a job.
const MAX_RANKS: usize = 1 << 16;
/// The most bytes that one rank adds to an all-gather.
const MAX_CONTRIBUTION: usize = 4096;

type Cause = Box<dyn std::error::Error + Send + Sync>;
type AllGather = Box<dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>, Cause> + Send>;
/// Each rank's bytes, or `None` for a rank that has not joined.
type Table = Vec<Option<Vec<u8>>>;

/// A process's rank, the size of its job, and a way to exchange addresses.
pub struct Bootstrap {
    rank: usize,
    size: usize,
    launcher: &'static str,
    service: Service,
}

/// How addresses are exchanged.
enum Service {
    Alone,
    /// `otherwise` is used if the library cannot be loaded.
    Pmix {
        otherwise: Option<Master>,
    },
    Master(Master),
    Custom(AllGather),
}

impl Bootstrap {
    /// Reads what torchrun, mpirun or srun has put in the environment, in that order. A process
    /// that none of them started is a job of one.
    ///
    /// # Errors
    /// [`Environment`](crate::ErrorKind::Environment) if the launcher's variables are incomplete,
    /// or contradict each other.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| Some(env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// Reads the launcher's variables as [`from_env`](Self::from_env) does, through `lookup`.
    ///
    /// # Errors
    /// [`Environment`](crate::ErrorKind::Environment) if the launcher's variables are incomplete,
    /// or contradict each other.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        launcher::detect(&lookup)
    }

    /// Uses the caller's all-gather, such as MPI's. It is passed this rank's bytes, and must return
    /// every rank's in order. Bounding its wait is up to the caller.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `rank` is below `size`, and `size`
    /// is at most 65,536.
    pub fn custom(
        rank: usize,
        size: usize,
        all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, Cause> + Send + 'static,
    ) -> Result<Self> {
        if rank >= size || size > MAX_RANKS {
            return Err(Error::invalid(format_args!(
                "there is no rank {rank} of {size}: a job has 1 to {MAX_RANKS} ranks, counted from 0"
            )));
        }
        Ok(Self { rank, size, launcher: "custom", service: Service::Custom(Box::new(all_gather)) })
    }

    /// Returns this process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Returns the number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the launcher whose variables were read: `torchrun`, `mpirun`, `srun`, or else `none`
    /// or `custom`.
    pub fn launcher(&self) -> &'static str {
        self.launcher
    }

    /// Gathers every rank's bytes, up to 4096 from each. All ranks must call it.
    ///
    /// # Errors
    /// - [`Absent`](crate::ErrorKind::Absent) names the ranks that have not called within
    ///   `timeout`. Finding them can take a few seconds more.
    /// - [`Exchange`](crate::ErrorKind::Exchange) if PMIx, the rendezvous or the caller's
    ///   all-gather fails.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `bytes` is too long.
    pub fn all_gather(&mut self, bytes: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        let (rank, size, len) = (self.rank, self.size, bytes.len());
        if len > MAX_CONTRIBUTION {
            let message =
                format!("{len} bytes are above an all-gather's limit of {MAX_CONTRIBUTION}");
            return Err(Error::invalid(message));
        }
        let call = Call { rank, size, bytes, deadline: Deadline::after(timeout) };
        let all = match &mut self.service {
            Service::Alone => vec![bytes.to_vec()],
            Service::Master(master) => master.all_gather(call)?,
            Service::Pmix { otherwise } => match (pmix::load(), otherwise) {
                (Ok(library), _) => library.all_gather(call)?,
                (Err(_), Some(master)) => master.all_gather(call)?,
                (Err(error), None) => return Err(error),
            },
            Service::Custom(all_gather) => all_gather(bytes)
                .map_err(|cause| failed(format_args!("the caller's all-gather failed: {cause}")))?,
        };
        if all.len() != size || all[rank] != bytes {
            return Err(failed(format_args!(
                "the all-gather gave {} entries: it must give {size}, with this rank's own at index {rank}",
                all.len()
            )));
        }
        Ok(all)
    }
}

impl fmt::Debug for Bootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bootstrap")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("launcher", &self.launcher)
            .finish_non_exhaustive()
    }
}

/// One rank's part in an all-gather.
#[derive(Clone, Copy)]
struct Call<'a> {
    rank: usize,
    size: usize,
    bytes: &'a [u8],
    deadline: Deadline,
}

impl Call<'_> {
    /// Returns the table's entries, or an error that names the ranks that have none.
    fn complete(&self, table: Table) -> Result<Vec<Vec<u8>>> {
        let absent: Vec<_> = (0..table.len()).filter(|&rank| table[rank].is_none()).collect();
        if absent.is_empty() {
            return Ok(table.into_iter().flatten().collect());
        }
        let (size, timeout) = (self.size, self.deadline.timeout);
        let predicate = format!(
            "of {size} never joined (the time-out is {timeout:?}): see whether every process started"
        );
        Err(Error::of_ranks(ErrorKind::Absent, absent, predicate))
    }
}

fn failed(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Exchange, message)
}
