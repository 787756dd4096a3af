//! Serving the system calls that the filter hands over.

use std::ffi::CStr;
use std::sync::Once;

use rustix::io::{Errno, Result};

use super::host::Linux;
use super::memory::Process;
use super::seccomp::Syscall;
use super::{sys, sysfs};
use crate::config::report;
use crate::kernel::Kernel;

const DEVICE_PREFIX: &str = "/dev/infiniband/uverbs";

/// Why the emulator cannot access a process's memory, and what to do about it.
pub(crate) const PTRACE_ADVICE: &str = "the emulator needs the right to ptrace its own children: \
    set kernel.yama.ptrace_scope to 0 or 1, or in a container allow process_vm_readv and \
    process_vm_writev (docker run --cap-add=SYS_PTRACE)";

/// Serves one call, or returns `None` if it concerns no emulated device. `before_command` runs
/// first if the call is a uverbs command.
pub(super) fn serve(
    kernel: &mut Kernel<Linux>,
    syscall: Syscall,
    before_command: impl FnOnce(&mut Kernel<Linux>),
) -> Option<Result<u32>> {
    kernel.host.syscall = Some(syscall);
    let [first, second, third, ..] = syscall.args;
    let nic = &kernel.nic;
    let named = |path: &str| {
        let device = path.strip_prefix(DEVICE_PREFIX)?.parse().ok();
        let device = device.filter(|device| *device < nic.config.devices)?;
        Some(if nic.has_device(device) { Ok(device) } else { Err(Errno::NOENT) })
    };
    let at_path = |addr| named(&read_path(&syscall, addr)?);
    let stat = |device: usize, buffer| {
        let bytes = sys::device_stat(sysfs::MAJOR, sysfs::FIRST_MINOR + device as u32);
        let written = Process(syscall.tid).write_some(&[(buffer, bytes.len())], &bytes);
        written.map(|_| 0).map_err(sys::errno)
    };
    Some(match syscall.number {
        libc::SYS_ioctl => {
            let (context, _) = kernel.host.find_device(first as i32)?;
            before_command(kernel);
            let space = kernel.host.space_of(syscall.tid, &mut kernel.nic.dma);
            space.and_then(|space| kernel.ioctl(context, space, third)).map(|()| 0)
        }
        libc::SYS_openat => at_path(second)?.and_then(|device| open(kernel, &syscall, device)),
        libc::SYS_newfstatat => {
            // With a null or empty path, the call is about the descriptor.
            match if second == 0 { String::new() } else { read_path(&syscall, second)? }.as_str() {
                "" => stat(kernel.host.find_device(first as i32)?.1, third),
                path => named(path)?.and_then(|device| stat(device, third)),
            }
        }
        libc::SYS_fstat => stat(kernel.host.find_device(first as i32)?.1, second),
        libc::SYS_faccessat => at_path(second)?.map(|_| 0),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_stat => at_path(first)?.and_then(|device| stat(device, second)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_access => at_path(first)?.map(|_| 0),
        _ => return None,
    })
}

/// A path, if it is short enough to be a device's. The read may stop at an unmapped page.
fn read_path(syscall: &Syscall, addr: u64) -> Option<String> {
    let mut bytes = [0; DEVICE_PREFIX.len() + 4];
    let read = Process(syscall.tid).read_some(addr, &mut bytes);
    // A process that has made itself undumpable, or is no longer a descendant, is out of reach.
    if read == Err(nix::Error::EPERM) {
        static WARNED: Once = Once::new();
        let tid = syscall.tid;
        WARNED.call_once(|| report(format!("process {tid} will see no device; {PTRACE_ADVICE}")));
    }
    Some(CStr::from_bytes_until_nul(&bytes[..read.ok()?]).ok()?.to_str().ok()?.to_owned())
}

fn open(kernel: &mut Kernel<Linux>, syscall: &Syscall, device: usize) -> Result<u32> {
    let space = kernel.host.space_of(syscall.tid, &mut kernel.nic.dma)?;
    let context = kernel.open_context(device, space);
    kernel.host.open_device(context, device).inspect_err(|_| kernel.close_context(context))
}
