//! Serving the system calls that the filter hands over.

use std::fs;

use rustix::io::Result;

use super::host::Linux;
use super::neighbours::Neighbours;
use super::paths::{self, Action, Overlay, PathCall};
use super::rdma_cm::CmFiles;
use super::seccomp::Syscall;
use super::sysfs::Node;
use super::{memlock, stat, tracer};
use crate::kernel::Kernel;

pub(super) enum Outcome {
    /// The call's result, or `None` if Linux should execute it.
    Done(Option<Result<u32>>),
    /// The call waits for an event of the CM, which will respond to it.
    Waits,
}

/// All that serves a call besides the kernel layer.
pub(super) struct Calls {
    pub overlay: Overlay,
    pub cm: CmFiles,
    pub neighbours: Neighbours,
}

impl Calls {
    /// Serves one call. `before_command` runs first if it is a command to uverbs or to the CM.
    pub(super) fn serve(
        &mut self,
        kernel: &mut Kernel<Linux>,
        syscall: &Syscall,
        before_command: impl FnOnce(&mut Kernel<Linux>),
    ) -> Outcome {
        kernel.host.syscall = Some(syscall.clone());
        let (fd, request) = (syscall.args[0] as i32, syscall.args[2]);
        Outcome::Done(match syscall.number {
            libc::SYS_ioctl => kernel.host.find_device(fd).map(|(context, _)| {
                before_command(kernel);
                let space = kernel.host.space_of(syscall.tid, &mut kernel.nic.dma)?;
                kernel.ioctl(context, space, request).map(|()| 0)
            }),
            libc::SYS_write => {
                let Some(channel) = self.cm.find_channel(syscall, fd) else {
                    return Outcome::Done(None);
                };
                before_command(kernel);
                let Some(result) = self.cm.write(&kernel.nic, channel, syscall) else {
                    return Outcome::Waits;
                };
                Some(result)
            }
            libc::SYS_connect => {
                self.neighbours.check_connect(syscall);
                None
            }
            libc::SYS_rt_sigaction => {
                tracer::before_sigaction(syscall.tid, syscall.args[1]);
                None
            }
            libc::SYS_prlimit64 => memlock::serve(kernel, syscall),
            _ => self.serve_path(kernel, syscall),
        })
    }

    fn serve_path(&mut self, kernel: &mut Kernel<Linux>, syscall: &Syscall) -> Option<Result<u32>> {
        let call = PathCall::read(syscall)?;
        if let (Action::Stat(format, addr), true) = (call.action, call.path.as_os_str().is_empty())
        {
            let cm = self.cm.find_channel(syscall, call.dir).map(|_| Node::RdmaCm);
            let node = cm.or_else(|| Some(Node::Uverbs(kernel.host.find_device(call.dir)?.1)))?;
            let file = fs::metadata(syscall.path_of(call.dir)).ok()?;
            return Some(paths::reply(syscall, addr, &stat::describe(format, &file, Some(node))));
        }
        let served =
            self.overlay.find(syscall, &call)?.and_then(|found| match (call.action, found.node) {
                (Action::Open(_), Some(Node::Uverbs(device))) => open(kernel, syscall, device),
                (Action::Open(_), Some(Node::RdmaCm)) => self.cm.open(&mut kernel.host, syscall),
                _ => self.overlay.serve(syscall, &call, found),
            });
        Some(served)
    }
}

fn open(kernel: &mut Kernel<Linux>, syscall: &Syscall, device: usize) -> Result<u32> {
    let space = kernel.host.space_of(syscall.tid, &mut kernel.nic.dma)?;
    let context = kernel.open_context(device, space);
    kernel.host.open_device(context, device).inspect_err(|_| kernel.close_context(context))
}
