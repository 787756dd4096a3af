//! The address spaces of real processes and files.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use crate::nic::memory::dma::{AddressSpace, Unmapped};

/// Why the emulator cannot access a process's memory, and what to do about it.
pub(super) const PTRACE_ADVICE: &str = "the emulator needs the right to ptrace its own children: \
    set kernel.yama.ptrace_scope to 0 or 1, or in a container allow process_vm_readv and \
    process_vm_writev (docker run --cap-add=SYS_PTRACE)";

/// The ID of a process or thread under the filter, which is therefore not the emulator's own. It is
/// dropped at the first poll after it ends, long before Linux can hand its number out again.
pub(super) struct Process(pub i32);

impl Process {
    /// Returns how many bytes were mapped.
    pub(super) fn read_some(&self, addr: u64, into: &mut [u8]) -> nix::Result<usize> {
        let remote = RemoteIoVec { base: addr as usize, len: into.len() };
        process_vm_readv(Pid::from_raw(self.0), &mut [IoSliceMut::new(into)], &[remote])
    }

    /// Writes up to the first unmapped byte. Returns how many bytes.
    pub(super) fn write_some(&self, ranges: &[(u64, usize)], bytes: &[u8]) -> nix::Result<usize> {
        let remote = ranges.iter().map(|&(addr, len)| RemoteIoVec { base: addr as usize, len });
        process_vm_writev(Pid::from_raw(self.0), &[IoSlice::new(bytes)], &Vec::from_iter(remote))
    }
}

impl AddressSpace for Process {
    fn is_mapped(&self, range: Range<u64>, writable: bool) -> bool {
        super::maps::is_mapped(self.0, range, writable)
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
