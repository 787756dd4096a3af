//! The capture file: classic pcap, with times in nanoseconds.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use zerocopy::IntoBytes;

pub(super) fn create(path: &Path) -> io::Result<File> {
    const NANOSECOND_MAGIC: u32 = 0xa1b2_3c4d;
    const VERSION: [u16; 2] = [2, 4];
    const SNAP_LENGTH: u32 = 1 << 16;
    const ETHERNET: u32 = 1;
    let header = [NANOSECOND_MAGIC, zerocopy::transmute!(VERSION), 0, 0, SNAP_LENGTH, ETHERNET];
    let mut file = File::create(path)?;
    file.write_all(header.as_bytes()).map(|()| file)
}

/// Appends in one write, so that the file can be read while the program runs.
pub(super) fn append(file: &mut File, frames: Vec<(Duration, Vec<u8>)>) -> io::Result<()> {
    let mut bytes = Vec::new();
    for (time, frame) in frames {
        let len = frame.len() as u32;
        bytes.extend([time.as_secs() as u32, time.subsec_nanos(), len, len].as_bytes());
        bytes.extend(frame);
    }
    file.write_all(&bytes)
}
