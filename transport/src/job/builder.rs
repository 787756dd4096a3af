//! Joining a job.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use mlx5_direct::{Device, ProtectionDomain};

use super::bootstrap::Bootstrap;
use super::collective::Call;
use super::engine::{Engine, Peer, State};
use super::{Job, Runner, wire};
use crate::error::{Error, ErrorKind, Result};
use crate::links::{Link, ProgressThread, Worker, WorkerAddress, WorkerBuilder};
use crate::messages::Messenger;
use crate::wait;

/// The most pending requests to one rank. The job's own limits keep to about a third of this.
const MAX_PENDING: usize = 2048;

/// The settings of a [`Job`].
#[derive(Debug)]
#[must_use]
pub struct JobBuilder {
    bootstrap: Option<Bootstrap>,
    pd: Option<ProtectionDomain>,
    worker: WorkerBuilder,
    link: Option<Link>,
    timeout: Duration,
    spin: Duration,
    progress_thread: bool,
}

impl Job {
    /// Joins the job that the launcher started this process in, with the default settings.
    ///
    /// # Errors
    /// As for [`JobBuilder::join`].
    pub fn join() -> Result<Self> {
        Self::builder().join()
    }

    /// Starts building a job, from the default settings.
    pub fn builder() -> JobBuilder {
        JobBuilder {
            bootstrap: None,
            pd: None,
            worker: Worker::builder(),
            link: None,
            timeout: Duration::from_secs(300),
            spin: wait::SPIN,
            progress_thread: false,
        }
    }
}

impl JobBuilder {
    /// Sets how the ranks find each other. The default is [`Bootstrap::from_env`].
    pub fn bootstrap(self, bootstrap: Bootstrap) -> Self {
        Self { bootstrap: Some(bootstrap), ..self }
    }

    /// Sets the protection domain, and with it the device. The default is a new one on the default
    /// device.
    pub fn pd(self, pd: &ProtectionDomain) -> Self {
        Self { pd: Some(pd.clone()), ..self }
    }

    /// Sets the worker's settings, such as the route, and the silence after which a rank is taken
    /// for dead.
    pub fn worker(self, worker: WorkerBuilder) -> Self {
        Self { worker, ..self }
    }

    /// Uses this link to every other rank. By default each pair takes the best that both have.
    pub fn link(self, link: Link) -> Self {
        Self { link: Some(link), ..self }
    }

    /// Sets the longest wait for any one rank, or for the exchange of addresses. A call that waits
    /// for several ranks in turn allows this long for each. The default is 300 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets how long a wait polls with no event before it sleeps on a completion channel. The
    /// default is 50 µs, and [`Duration::MAX`] never sleeps.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// Has a thread serve the other ranks while this rank computes. Each call then takes a lock.
    pub fn progress_thread(self, on: bool) -> Self {
        Self { progress_thread: on, ..self }
    }

    /// Exchanges addresses, connects to every rank, and waits until all have done so.
    ///
    /// # Errors
    /// - [`Environment`](crate::ErrorKind::Environment) if the launcher's variables are incomplete.
    /// - [`Absent`](crate::ErrorKind::Absent) if some ranks do not join in time.
    /// - [`Exchange`](crate::ErrorKind::Exchange) if the exchange of addresses fails, or a rank
    ///   cannot be reached.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks the chosen link.
    /// - The driver's error if the device cannot be opened.
    pub fn join(self) -> Result<Job> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let mut bootstrap = self.bootstrap.map_or_else(Bootstrap::from_env, Ok)?;
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        let pd = self.pd.map_or_else(|| Device::open_default()?.protection_domain(), Ok)?;
        let mut worker = self.worker.max_pending(MAX_PENDING);
        if let Some(link) = self.link {
            worker = worker.links(&[Link::Loopback, link]).max_rc(size);
        }
        let links = worker.build(&pd)?;
        if let Some(link) = self.link.filter(|&link| !links.has_link(link)) {
            let name = &pd.device().info().name;
            let message = format!("{name} has no {link} link on this back end: choose another");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }

        let mut ours = vec![wire::VERSION, self.progress_thread.into()];
        ours.extend(links.address().to_bytes());
        let mut messages = Messenger::new(links);
        let mut peers = Vec::new();
        for (rank, theirs) in bootstrap.all_gather(&ours, self.timeout)?.iter().enumerate() {
            peers.push(connect_rank(&mut messages, theirs).map_err(|error| {
                Error::of_rank(ErrorKind::Exchange, rank, format!("cannot be reached: {error}"))
            })?);
        }
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let engine = Engine { messages, state: State::new(id, peers)? };
        let runner = match self.progress_thread {
            true => Runner::Thread(ProgressThread::spawn(engine)?),
            false => Runner::Caller(Box::new(engine)),
        };
        let (timeout, spin, process) = (self.timeout, self.spin, std::process::id());
        let mut job = Job { runner, id, process, rank, size, pd, timeout, spin, staging: None };
        // This has every endpoint carry a message each way.
        job.exchange(Call::Join.info(0))?;
        Ok(job)
    }
}

fn connect_rank(messages: &mut Messenger, entry: &[u8]) -> Result<Peer> {
    let [wire::VERSION, has_progress_thread, address @ ..] = entry else {
        return Err(Error::invalid("it speaks another version of the protocol"));
    };
    let endpoint = messages.connect(&WorkerAddress::from_bytes(address)?)?;
    Ok(Peer::new(endpoint, *has_progress_thread != 0))
}
