//! The replies to `stat` and `statx`.

use std::fs::Metadata;
use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Statx, StatxFlags, major, makedev, minor};

use super::sysfs::Node;

#[derive(Clone, Copy, Debug)]
pub(super) enum Format {
    Stat,
    Statx,
}

/// The bytes of a structure with these fields set, and the others zero.
macro_rules! bytes {
    ($type:ty { $($($field:ident).+: $value:expr,)+ }) => {{
        let mut bytes = vec![0; size_of::<$type>()];
        $(
            let value = $value.to_ne_bytes();
            bytes[offset_of!($type, $($field).+)..][..value.len()].copy_from_slice(&value);
        )+
        bytes
    }};
}

/// Describes a file. One that stands for a `node` is a character device that anyone may use.
pub(super) fn describe(format: Format, file: &Metadata, node: Option<Node>) -> Vec<u8> {
    let (mode, size) = match node {
        Some(_) => (libc::S_IFCHR | 0o666, 0),
        None if file.is_file() => (libc::S_IFREG | 0o444, file.size()),
        None => (file.mode(), file.size()),
    };
    let rdev = node.map_or((0, 0), Node::numbers);
    match format {
        Format::Stat => bytes!(libc::stat {
            st_dev: file.dev(),
            st_ino: file.ino(),
            st_mode: mode,
            st_nlink: file.nlink() as libc::nlink_t,
            st_rdev: makedev(rdev.0, rdev.1),
            st_size: size,
            st_blksize: file.blksize() as libc::blksize_t,
            st_mtime: file.mtime(),
        }),
        Format::Statx => bytes!(Statx {
            stx_mask: StatxFlags::BASIC_STATS.bits(),
            stx_dev_major: major(file.dev()),
            stx_dev_minor: minor(file.dev()),
            stx_ino: file.ino(),
            stx_mode: mode as u16,
            stx_nlink: file.nlink() as u32,
            stx_rdev_major: rdev.0,
            stx_rdev_minor: rdev.1,
            stx_size: size,
            stx_blksize: file.blksize() as u32,
            stx_mtime.tv_sec: file.mtime(),
        }),
    }
}
