//! Jobs whose ranks are threads.

use std::fmt::Debug;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use mlx5_direct::{Backend, Device, ProtectionDomain};
use mlx5_emulator::Emulator;
pub(crate) use mlx5_testkit::PATIENCE;
use mlx5_transport::job::{Bootstrap, Job, JobBuilder, Place};
use mlx5_transport::links::Link;
use mlx5_transport::{Error, ErrorKind, Result};

/// A link and a back end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Variant(pub(crate) Link, pub(crate) Backend);

pub(crate) const VARIANTS: [Variant; 5] = [
    Variant(Link::Rc, Backend::Direct),
    Variant(Link::Ud, Backend::Direct),
    Variant(Link::Dc, Backend::Direct),
    Variant(Link::Rc, Backend::Verbs),
    Variant(Link::Ud, Backend::Verbs),
];
pub(crate) const RC: Variant = VARIANTS[0];
pub(crate) const UD: Variant = VARIANTS[1];

/// Runs `body` for every link and back end, under one emulator.
pub(crate) fn every_variant(body: impl Fn(Variant)) {
    Emulator::new().pedantic(true).test(|_| {
        for variant in VARIANTS {
            println!("{variant:?}");
            body(variant);
        }
    });
}

pub(crate) fn domain(backend: Backend) -> ProtectionDomain {
    Device::options().backend(backend).open().unwrap().protection_domain().unwrap()
}

/// One for each rank, with an all-gather in memory.
pub(crate) fn bootstraps(size: usize) -> Vec<Bootstrap> {
    let shared = Arc::new((Mutex::new(vec![None; size]), Condvar::new()));
    let bootstrap = |rank: usize| {
        let shared = shared.clone();
        Bootstrap::custom(rank, size, move |bytes| {
            let mut table = shared.0.lock().unwrap();
            table[rank] = Some(bytes.to_vec());
            shared.1.notify_all();
            let (table, _) = shared
                .1
                .wait_timeout_while(table, PATIENCE, |table| table.contains(&None))
                .unwrap();
            Ok(table.iter().flatten().cloned().collect())
        })
    };
    (0..size).map(bootstrap).collect::<Result<_>>().unwrap()
}

impl Variant {
    pub(crate) fn builder(self, bootstrap: Bootstrap) -> JobBuilder {
        Job::builder()
            .bootstrap(bootstrap)
            .pd(&domain(self.1))
            .link(self.0)
            .timeout(PATIENCE)
            .spin(Duration::ZERO)
    }

    /// Runs `body` on each rank, which then leaves.
    pub(crate) fn run(self, size: usize, body: impl Fn(&mut Job) + Sync) {
        self.run_with(
            size,
            |_, builder| builder,
            |mut job| {
                body(&mut job);
                job.leave().unwrap();
            },
        );
    }

    pub(crate) fn run_with(
        self,
        size: usize,
        configure: impl Fn(usize, JobBuilder) -> JobBuilder + Sync,
        body: impl Fn(Job) + Sync,
    ) {
        let (configure, body) = (&configure, &body);
        thread::scope(|scope| {
            for bootstrap in bootstraps(size) {
                scope.spawn(move || {
                    body(configure(bootstrap.rank(), self.builder(bootstrap)).join().unwrap())
                });
            }
        });
    }
}

pub(crate) fn read(job: &mut Job, from: Place, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    job.read(from, &mut bytes).unwrap();
    bytes
}

/// Bytes that are not 0, and do not repeat at any power of two.
pub(crate) fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + 31 * seed) % 251 + 1) as u8).collect()
}

#[track_caller]
pub(crate) fn assert_error<T: Debug>(outcome: Result<T>, kind: ErrorKind, phrase: &str) -> Error {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(phrase), "{error:?}");
    error
}
