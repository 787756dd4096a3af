//! How the firmware's commands and replies are laid out, and how it refuses one.

use rustix::io::Errno;

/// Every command and reply starts with a header of this size.
pub(super) const HEADER_BYTES: usize = 16;
pub(super) const OPCODE: Field = Field(0, 16);
pub(super) const OP_MOD: Field = Field(0x30, 16);
/// The number of the object that a command names, or that its reply announces.
pub(super) const NUMBER: Field = Field(0x48, 24);
pub(super) const STATUS: Field = Field(0, 8);

/// The offset and the width of a field, in bits from the top of the first word, as in `mlx5_ifc.h`.
/// None crosses a 32-bit word.
#[derive(Clone, Copy)]
pub(super) struct Field(pub usize, pub usize);

impl Field {
    fn shift(self) -> usize {
        32 - self.0 % 32 - self.1
    }

    pub(super) fn set(self, bytes: &mut [u8], value: u32) {
        let word = &mut bytes.as_chunks_mut().0[self.0 / 32];
        *word = (u32::from_be_bytes(*word) | value << self.shift()).to_be_bytes();
    }
}

/// A command, or a structure within one. What lies past its end reads as zero.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    /// The structure that starts at bit `offset`.
    pub(super) fn at(self, offset: usize) -> Self {
        Self(self.0.get(offset / 8..).unwrap_or_default())
    }

    /// The `N` bytes at bit `offset`.
    pub(super) fn bytes<const N: usize>(self, offset: usize) -> [u8; N] {
        self.at(offset).0.first_chunk().copied().unwrap_or([0; N])
    }

    pub(super) fn get(self, field: Field) -> u32 {
        u32::from_be_bytes(self.bytes(field.0 / 32 * 32)) >> field.shift()
            & u32::MAX >> (32 - field.1)
    }

    pub(super) fn has(self, field: Field) -> bool {
        self.get(field) != 0
    }

    /// The 64-bit field at bit `offset`.
    pub(super) fn wide(self, offset: usize) -> u64 {
        u64::from_be_bytes(self.bytes(offset))
    }
}

/// A reply whose structure at bit `offset` has these fields, and zeros elsewhere.
pub(super) fn reply_with(offset: usize, fields: &[(Field, u32)]) -> Vec<u8> {
    let words = fields.iter().map(|(field, _)| field.0 / 32 + 1).max().unwrap_or(0);
    let mut reply = vec![0; offset / 8 + 4 * words];
    fields.iter().for_each(|(field, value)| field.set(&mut reply[offset / 8..], *value));
    reply
}

/// The status of a command that the firmware refuses.
#[derive(Clone, Copy, Debug)]
pub(super) enum Status {
    Parameter = 0x03,
    Resource = 0x05,
    QpState = 0x10,
    InputLength = 0x50,
}

/// Why a command fails. The firmware's reason is for the trace, since syndromes are not published.
pub(super) enum Refusal {
    Kernel(Errno),
    Firmware(Status, &'static str),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Kernel(errno)
    }
}

pub(super) type Answer<T> = Result<T, Refusal>;

/// Refuses a command for a bad parameter unless `condition` holds.
pub(super) fn require(condition: bool, why: &'static str) -> Answer<()> {
    if condition { Ok(()) } else { Err(Refusal::Firmware(Status::Parameter, why)) }
}

/// Refuses a command for what a card may have and the emulator lacks, unless `condition` holds.
pub(super) fn supported(condition: bool) -> Answer<()> {
    if condition { Ok(()) } else { Err(Errno::OPNOTSUPP.into()) }
}
