//! Showing a process a memlock limit above its hard one, which only a privileged user could set.

use rustix::io::{Errno, Result};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use zerocopy::IntoBytes;

use super::host::Linux;
use super::paths;
use super::seccomp::Syscall;
use super::sys::read_memory;
use crate::kernel::{Host, Kernel};

/// Serves a `prlimit` of the caller's own `RLIMIT_MEMLOCK`, or returns `None` if Linux should.
pub(super) fn serve(kernel: &Kernel<Linux>, syscall: &Syscall) -> Option<Result<u32>> {
    let [_, _, new, old, ..] = syscall.args;
    let hard = getrlimit(Resource::Memlock).maximum?;
    let limit = kernel.nic.config.memlock_limit.filter(|limit| *limit > hard)?;
    let before = [kernel.host.lowered_memlock_limit().unwrap_or(limit), limit];
    if new != 0 {
        let [soft, maximum]: [u64; 2] = read_memory(syscall.tid, new)?;
        if soft > maximum || maximum > limit {
            return Some(Err(if soft > maximum { Errno::INVAL } else { Errno::PERM }));
        }
        let real = Rlimit { current: Some(soft.min(hard)), maximum: Some(maximum.min(hard)) };
        if let Err(errno) = prlimit(Pid::from_raw(syscall.tid), Resource::Memlock, real) {
            return Some(Err(errno));
        }
    }
    Some(if old == 0 { Ok(0) } else { paths::reply(syscall, old, before.as_bytes()) })
}
