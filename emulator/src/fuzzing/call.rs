//! Building the bytes of an ioctl, as libibverbs does.

use zerocopy::IntoBytes;

use super::guest::BASE;
use crate::kernel::abi::{self, CORE_IN, CORE_OUT, Command, UHW_IN, UHW_OUT, WRITE_CMD};

/// Where the ioctl is placed, and where its replies go.
pub(super) const CALL: u64 = BASE;
pub(super) const REPLY: u64 = BASE + 0x800;
pub(super) const DRIVER_REPLY: u64 = BASE + 0xc00;

/// One attribute of an ioctl.
#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    Value(u64),
    Input(&'a [u8]),
    Output(u64, u16),
}

/// The bytes of an ioctl that lies at `CALL`: header, attributes, then inputs.
pub(super) fn ioctl(object_id: u16, method_id: u16, parts: &[(u16, Part)]) -> Vec<u8> {
    let length = size_of::<abi::IoctlHeader>() + parts.len() * size_of::<abi::Attr>();
    let (num_attrs, length) = (parts.len() as u16, length as u16);
    let header = abi::IoctlHeader { length, object_id, method_id, num_attrs, ..Default::default() };
    let (mut bytes, mut inputs) = (header.as_bytes().to_vec(), Vec::<u8>::new());
    for &(attr_id, part) in parts {
        let (len, mut data) = match part {
            Part::Value(value) => (8, value),
            Part::Output(addr, len) => (len, addr),
            Part::Input(input) => {
                (input.len() as u16, CALL + u64::from(length) + inputs.len() as u64)
            }
        };
        match part {
            Part::Input(input) if len <= 8 => {
                data.as_mut_bytes()[..input.len()].copy_from_slice(input)
            }
            Part::Input(input) => inputs.extend(input),
            _ => {}
        }
        bytes.extend(abi::Attr { attr_id, len, data, ..Default::default() }.as_bytes());
    }
    bytes.extend(inputs);
    bytes
}

pub(super) fn legacy(command: Command, core: &[u8], driver: &[u8]) -> Vec<u8> {
    let parts = [
        (WRITE_CMD, Part::Value(command as u64)),
        (CORE_IN, Part::Input(core)),
        (UHW_IN, Part::Input(driver)),
        (CORE_OUT, Part::Output(REPLY, 320)),
        (UHW_OUT, Part::Output(DRIVER_REPLY, 80)),
    ];
    ioctl(0, 0, &parts)
}
