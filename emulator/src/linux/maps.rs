//! Whether a range of a process's memory is mapped, at a cost that does not grow with the number
//! of its mappings. A program with thousands of QPs has thousands of those.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{BufRead, BufReader, IoSliceMut};
use std::ops::Range;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

const PAGE: u64 = 4096;
/// The most ranges that one system call takes (`IOV_MAX`).
const MAX_RANGES: u64 = 1024;

pub(super) fn is_mapped(tid: i32, range: Range<u64>, writable: bool) -> bool {
    let Ok(maps) = File::open(format!("/proc/{tid}/maps")) else { return false };
    by_query(&maps, range.clone(), writable)
        .or_else(|| by_reading(tid, range.clone()).filter(|_| !writable))
        .unwrap_or_else(|| by_text(maps, range, writable))
}

/// Asks for each mapping in the range. `None` before Linux 6.11.
fn by_query(maps: &File, range: Range<u64>, writable: bool) -> Option<bool> {
    const PROCMAP_QUERY: u32 = 0xc068_6611;
    const READABLE: u64 = 1;
    const WRITABLE: u64 = 2;
    const VMA_END: usize = 4;
    let mut next = range.start;
    while next < range.end {
        // A `procmap_query` starts with its size, the flags that a mapping must have, and an address.
        let mut query = [0u64; 13];
        let flags = if writable { READABLE | WRITABLE } else { READABLE };
        (query[0], query[1], query[2]) = (size_of_val(&query) as u64, flags, next);
        // SAFETY: the array has the size of the structure, whose two pointers are null.
        let result = unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query) };
        match Errno::result(result) {
            Ok(_) => next = query[VMA_END],
            Err(Errno::ENOENT) => return Some(false),
            Err(_) => return None,
        }
    }
    Some(true)
}

/// Reads a byte of each page. `None` if there are too many.
fn by_reading(tid: i32, range: Range<u64>) -> Option<bool> {
    let pages = range.start / PAGE..range.end.div_ceil(PAGE);
    (pages.end - pages.start <= MAX_RANGES).then(|| {
        let remote =
            Vec::from_iter(pages.map(|page| RemoteIoVec { base: (page * PAGE) as _, len: 1 }));
        let mut bytes = vec![0; remote.len()];
        let into = &mut [IoSliceMut::new(&mut bytes)];
        process_vm_readv(Pid::from_raw(tid), into, &remote) == Ok(remote.len())
    })
}

/// Reads the list of mappings, as far as the range.
fn by_text(maps: File, range: Range<u64>, writable: bool) -> bool {
    let (needed, mut covered) = (if writable { "rw" } else { "r" }, range.start);
    for line in BufReader::new(maps).split(b'\n').map_while(Result::ok) {
        match mapping(&String::from_utf8_lossy(&line)) {
            Some((next, _)) if next.start > covered || covered >= range.end => break,
            Some((next, mode)) if mode.starts_with(needed) => covered = covered.max(next.end),
            _ => {}
        }
    }
    covered >= range.end
}

/// The range and the permissions in a line of `/proc/PID/maps`.
fn mapping(line: &str) -> Option<(Range<u64>, &str)> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, fields.next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_gives_the_same_answer() {
        let (pid, buffer) = (std::process::id() as i32, vec![1u8; 3 * PAGE as usize]);
        let (heap, constant) = (buffer.as_ptr() as u64, "constant".as_ptr() as u64);
        let maps = || File::open("/proc/self/maps").unwrap();
        for (range, readable, writable) in [
            (heap..heap + 3 * PAGE, true, true),
            (constant..constant + 8, true, false),
            (PAGE..PAGE + 1, false, false),
        ] {
            assert_eq!(by_reading(pid, range.clone()), Some(readable));
            for (writes, expected) in [(false, readable), (true, writable)] {
                assert_eq!(by_text(maps(), range.clone(), writes), expected);
                assert_eq!(is_mapped(pid, range.clone(), writes), expected);
            }
        }
    }
}
