//! Serving the system calls that the filter traps.

use rustix::io::Errno;

use super::host::Linux;
use super::seccomp::{Answer, Trap};
use super::{sys, sysfs};
use crate::config::report;
use crate::kernel::Kernel;

const DEVICE_PREFIX: &str = "/dev/infiniband/uverbs";

/// Why the emulator cannot reach into a process, and what to do about it.
pub(crate) const PTRACE_ADVICE: &str = "the emulator needs the right to ptrace its own children: \
    set kernel.yama.ptrace_scope to 0 or 1, or in a container allow process_vm_readv and \
    process_vm_writev (docker run --cap-add=SYS_PTRACE)";

/// What a path or a descriptor names.
#[derive(Clone, Copy)]
enum Subject {
    Path(u64),
    Descriptor(u64),
    /// The path, or if that is empty the descriptor.
    Either(u64, u64),
}

/// Serves one call. `before_command` runs first if the call is one that changes a device.
pub(super) fn serve(
    kernel: &mut Kernel<Linux>,
    trap: Trap,
    before_command: impl FnOnce(&mut Kernel<Linux>),
) -> Answer {
    kernel.host().trap = Some(trap);
    let [first, second, third, ..] = trap.args;
    let result = match trap.call {
        libc::SYS_ioctl => {
            kernel.host().find_device(first as i32).map(|(context, _)| context).map(|context| {
                before_command(kernel);
                let space = kernel.host().space_of(trap.tid)?;
                kernel.ioctl(context, space, third).map(|()| 0)
            })
        }
        libc::SYS_openat => {
            device(kernel, &trap, Subject::Path(second)).map(|device| open(kernel, &trap, device))
        }
        libc::SYS_newfstatat => stat(kernel, &trap, Subject::Either(first, second), third),
        libc::SYS_fstat => stat(kernel, &trap, Subject::Descriptor(first), second),
        libc::SYS_faccessat => device(kernel, &trap, Subject::Path(second)).map(|_| Ok(0)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_stat => stat(kernel, &trap, Subject::Path(first), second),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_access => device(kernel, &trap, Subject::Path(first)).map(|_| Ok(0)),
        _ => None,
    };
    result.map_or(Answer::Continue, Answer::Return)
}

/// The emulated device that `subject` names, if any.
fn device(kernel: &mut Kernel<Linux>, trap: &Trap, subject: Subject) -> Option<usize> {
    let (fd, path) = match subject {
        Subject::Path(path) => (None, read_path(trap, path)?),
        Subject::Descriptor(fd) | Subject::Either(fd, 0) => (Some(fd), String::new()),
        Subject::Either(fd, path) => (Some(fd), read_path(trap, path)?),
    };
    if path.is_empty() {
        return kernel.host().find_device(fd? as i32).map(|(_, file)| file.device);
    }
    let device = path.strip_prefix(DEVICE_PREFIX)?.parse().ok()?;
    (device < kernel.nic.config.devices).then_some(device)
}

/// A path, if it is short enough to be a device's. The read may stop at an unmapped page.
fn read_path(trap: &Trap, addr: u64) -> Option<String> {
    let mut bytes = [0; DEVICE_PREFIX.len() + 4];
    let len = sys::read_process(trap.tid, addr, &mut bytes)
        .inspect_err(|errno| warn_once(trap, *errno))
        .ok()?;
    Some(std::ffi::CStr::from_bytes_until_nul(&bytes[..len]).ok()?.to_str().ok()?.to_owned())
}

/// A process that has made itself undumpable, or left our family, is out of reach.
fn warn_once(trap: &Trap, errno: Errno) {
    static WARNED: std::sync::Once = std::sync::Once::new();
    if errno == Errno::PERM {
        WARNED.call_once(|| {
            report(format_args!("process {} will see no device; {PTRACE_ADVICE}", trap.tid))
        });
    }
}

fn open(kernel: &mut Kernel<Linux>, trap: &Trap, device: usize) -> Result<u32, Errno> {
    let space = kernel.host().space_of(trap.tid)?;
    let context = kernel.open_context(device, space);
    kernel.host().open_device(context, device).inspect_err(|_| kernel.close_context(context))
}

fn stat(
    kernel: &mut Kernel<Linux>,
    trap: &Trap,
    subject: Subject,
    buffer: u64,
) -> Option<Result<u32, Errno>> {
    let bytes =
        sys::device_stat(sysfs::MAJOR, sysfs::FIRST_MINOR + device(kernel, trap, subject)? as u32);
    Some(sys::write_process(trap.tid, &[(buffer, bytes.len())], &bytes).map(|_| 0))
}
