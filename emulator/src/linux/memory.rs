//! The address spaces of real processes and files.

use std::cell::RefCell;
use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use super::lender::Lender;
use crate::nic::memory::dma::{AddressSpace, Unmapped};

/// Why the emulator cannot access a process's memory, and what to do about it.
pub(super) const PTRACE_ADVICE: &str = "the emulator needs the right to ptrace its own children: \
    set kernel.yama.ptrace_scope to 0 or 1, or in a container allow process_vm_readv and \
    process_vm_writev (docker run --cap-add=SYS_PTRACE)";

/// A process or thread under the filter, which is therefore not the emulator's own. It is dropped
/// at the first poll after it ends, long before Linux can hand its number out again.
pub(super) struct Process {
    pid: i32,
    /// The member that started it, on a named fabric.
    lender: Option<Rc<Lender>>,
    /// Its `/proc/PID/mem`, once Linux has refused direct access.
    lent: RefCell<Option<File>>,
}

impl Process {
    pub(super) fn new(pid: i32, lender: Option<Rc<Lender>>) -> Self {
        Self { pid, lender, lent: RefCell::new(None) }
    }

    /// Moves bytes `directly`, or else `through` the file. Returns how many.
    fn access<T>(
        &self,
        mut bytes: T,
        directly: impl FnOnce(&mut T) -> nix::Result<usize>,
        through: impl Fn(&mut T, &File) -> std::io::Result<usize>,
    ) -> nix::Result<usize> {
        let Some(lender) = &self.lender else { return directly(&mut bytes) };
        let mut lent = self.lent.borrow_mut();
        let known = match &*lent {
            // The file has nothing left once the process has called `exec`.
            Some(file) => Some(through(&mut bytes, file).map_err(|_| nix::Error::EFAULT))
                .filter(|it| *it != Ok(0)),
            None => Some(directly(&mut bytes)).filter(|it| *it != Err(nix::Error::EPERM)),
        };
        known.unwrap_or_else(|| {
            let file = lent.insert(lender.borrow_memory(self.pid)?);
            through(&mut bytes, file).map_err(|_| nix::Error::EFAULT)
        })
    }

    /// Returns how many bytes were mapped.
    pub(super) fn read_some(&self, addr: u64, into: &mut [u8]) -> nix::Result<usize> {
        if into.is_empty() {
            return Ok(0);
        }
        let (pid, remote) =
            (Pid::from_raw(self.pid), RemoteIoVec { base: addr as usize, len: into.len() });
        self.access(
            into,
            |into| process_vm_readv(pid, &mut [IoSliceMut::new(into)], &[remote]),
            |into, file| file.read_at(into, addr),
        )
    }

    /// Writes up to the first unmapped byte. Returns how many bytes.
    pub(super) fn write_some(&self, ranges: &[(u64, usize)], bytes: &[u8]) -> nix::Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        let remote = ranges.iter().map(|&(addr, len)| RemoteIoVec { base: addr as usize, len });
        let pid = Pid::from_raw(self.pid);
        self.access(
            bytes,
            |bytes| process_vm_writev(pid, &[IoSlice::new(bytes)], &Vec::from_iter(remote)),
            |bytes, file| write_ranges(file, ranges, bytes),
        )
    }
}

/// As `process_vm_writev`, which fails only if it can write nothing.
fn write_ranges(file: &File, ranges: &[(u64, usize)], bytes: &[u8]) -> std::io::Result<usize> {
    let mut written = 0;
    for &(addr, len) in ranges {
        let piece = bytes[written..].get(..len).unwrap_or(&bytes[written..]);
        let done = file
            .write_at(piece, addr)
            .or_else(|error| if written == 0 { Err(error) } else { Ok(0) })?;
        written += done;
        if done < len {
            break;
        }
    }
    Ok(written)
}

impl AddressSpace for Process {
    fn is_mapped(&self, range: Range<u64>, writable: bool) -> bool {
        super::maps::is_mapped(self.pid, range, writable)
    }

    fn read(&self, addr: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        if self.read_some(addr, into) == Ok(into.len()) { Ok(()) } else { Err(Unmapped) }
    }

    fn write(&self, mut ranges: &[(u64, usize)], mut bytes: &[u8]) {
        while !ranges.is_empty() {
            let mut written = match self.write_some(ranges, bytes) {
                Ok(written) if written < bytes.len() => written,
                Err(nix::Error::EFAULT) => 0,
                _ => return,
            };
            // Goes on after the range in which the write stopped.
            while let Some(&(_, len)) = ranges.split_off_first() {
                bytes = &bytes[len..];
                if written < len.max(1) {
                    break;
                }
                written -= len;
            }
        }
    }
}

impl AddressSpace for File {
    fn read(&self, addr: u64, into: &mut [u8]) -> Result<(), Unmapped> {
        self.read_exact_at(into, addr).map_err(|_| Unmapped)
    }

    fn write(&self, ranges: &[(u64, usize)], mut bytes: &[u8]) {
        for &(addr, len) in ranges {
            let _ = self.write_all_at(bytes.split_off(..len).unwrap_or_default(), addr);
        }
    }
}
