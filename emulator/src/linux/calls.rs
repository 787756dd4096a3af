//! Serving the system calls that the filter hands over.

use std::fs;

use rustix::io::Result;

use super::host::Linux;
use super::paths::{self, Action, Overlay, PathCall};
use super::seccomp::Syscall;
use super::stat;
use super::sysfs::Node;
use crate::kernel::Kernel;

/// Serves one call, or returns `None` if Linux should. `before_command` runs first if the call is a
/// uverbs command.
pub(super) fn serve(
    kernel: &mut Kernel<Linux>,
    overlay: &mut Overlay,
    syscall: &Syscall,
    before_command: impl FnOnce(&mut Kernel<Linux>),
) -> Option<Result<u32>> {
    kernel.host.syscall = Some(syscall.clone());
    if syscall.number == libc::SYS_ioctl {
        let [fd, _, request, ..] = syscall.args;
        let (context, _) = kernel.host.find_device(fd as i32)?;
        before_command(kernel);
        let space = kernel.host.space_of(syscall.tid, &mut kernel.nic.dma);
        return Some(space.and_then(|space| kernel.ioctl(context, space, request)).map(|()| 0));
    }
    let call = PathCall::read(syscall)?;
    if let (Action::Stat(format, addr), true) = (call.action, call.path.as_os_str().is_empty()) {
        let node = Node::Uverbs(kernel.host.find_device(call.dir)?.1);
        let file = fs::metadata(syscall.path_of(call.dir)).ok()?;
        return Some(paths::reply(syscall, addr, &stat::describe(format, &file, Some(node))));
    }
    let served = overlay.find(syscall, &call)?.and_then(|found| match (call.action, found.node) {
        (Action::Open(_), Some(Node::Uverbs(device))) => open(kernel, syscall, device).map(Some),
        _ => overlay.serve(syscall, &call, found),
    });
    served.transpose()
}

fn open(kernel: &mut Kernel<Linux>, syscall: &Syscall, device: usize) -> Result<u32> {
    let space = kernel.host.space_of(syscall.tid, &mut kernel.nic.dma)?;
    let context = kernel.open_context(device, space);
    kernel.host.open_device(context, device).inspect_err(|_| kernel.close_context(context))
}
