//! Packing blocks at the origin, and serving them at the target.

use mlx5_direct::{Region, Shared};
use zerocopy::{FromBytes, IntoBytes};

use super::layout::{Cursor, End, Layout};
use super::scale::Scale;
use super::wire::{Action, Record};
use crate::error::Result;

const RECORD: usize = size_of::<Record>();

const CHECKED: &str = "the range has been checked";

/// Copies out of a rank's part of a segment. The range must lie inside it.
pub(super) fn load(region: &Region<Shared>, offset: usize, out: &mut [u8]) {
    region.read(offset, out).expect(CHECKED);
}

/// Copies into a rank's part of a segment. The range must lie inside it.
pub(super) fn store(region: &mut Region<Shared>, offset: usize, bytes: &[u8]) {
    region.write(offset, bytes).expect(CHECKED);
}

fn append(region: &Region<Shared>, out: &mut Vec<u8>, offset: usize, len: usize) {
    let start = out.len();
    out.resize(start + len, 0);
    load(region, offset, &mut out[start..]);
}

/// What a transfer does.
#[derive(Clone, Copy, Debug)]
pub(super) enum Opcode {
    Put,
    Get,
    Accumulate(Scale),
}

impl Opcode {
    /// The end that is on the other rank.
    pub(super) fn remote(self) -> End {
        if matches!(self, Self::Get) { End::Source } else { End::Destination }
    }

    pub(super) fn action(self) -> Action {
        match self {
            Self::Put => Action::Put,
            Self::Get => Action::Get,
            Self::Accumulate(scale) => Action::Add(scale.number()),
        }
    }
}

/// The blocks of a transfer, whose bounds have been checked at both ends.
#[derive(Debug)]
pub(super) struct Blocks {
    pub(super) opcode: Opcode,
    pub(super) layout: Layout,
    /// The offsets in the two segments at which the layout starts.
    pub(super) local: usize,
    pub(super) remote: usize,
}

impl Blocks {
    /// Builds the next packet, so that it and its reply each fit in `room`. Returns the reply's
    /// length.
    pub(super) fn pack(
        &self,
        cursor: &mut Cursor,
        region: &Region<Shared>,
        room: usize,
        packet: &mut Vec<u8>,
    ) -> usize {
        let (room, remote) = (room.min(u16::MAX.into()), self.opcode.remote());
        let mut reply = 0;
        packet.clear();
        while let Some(left) = room.checked_sub(packet.len() + RECORD) {
            let left = match self.opcode {
                Opcode::Put => left,
                Opcode::Get => room - reply,
                Opcode::Accumulate(scale) => left - left % scale.size(),
            };
            let Some(run) = self.layout.take(cursor, usize::MAX, left) else { break };
            let record = Record {
                offset: ((self.remote + run.first.offset(remote)) as u64).into(),
                step: (run.step(remote) as u64).into(),
                len: (run.first.len as u16).into(),
                count: (run.count() as u16).into(),
            };
            packet.extend_from_slice(record.as_bytes());
            if let Opcode::Get = self.opcode {
                reply += run.len();
                continue;
            }
            let start = packet.len();
            for offset in run.offsets(End::Source) {
                append(region, packet, self.local + offset, run.first.len);
            }
            if let Opcode::Accumulate(scale) = self.opcode {
                scale.apply(&mut packet[start..]);
            }
        }
        reply
    }

    /// Scatters the reply to the get that was packed from `cursor` on.
    pub(super) fn unpack(&self, mut cursor: Cursor, region: &mut Region<Shared>, mut reply: &[u8]) {
        while let Some(run) = self.layout.take(&mut cursor, usize::MAX, reply.len()) {
            let (bytes, rest) = reply.split_at(run.len());
            for (offset, block) in run.offsets(End::Destination).zip(bytes.chunks(run.first.len)) {
                store(region, self.local + offset, block);
            }
            reply = rest;
        }
    }
}

/// A packet that no correct rank sends.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Malformed;

/// Does all that a packet asks, or nothing. `reply` becomes a get's bytes, at most `room` of them.
pub(super) fn serve(
    action: Action,
    packet: &[u8],
    region: &mut Region<Shared>,
    room: usize,
    reply: &mut Vec<u8>,
) -> Result<(), Malformed> {
    let (size, mut total) = (region.len() as u64, 0);
    records(action, packet, |record, _| {
        let (len, count) = (usize::from(record.len.get()), record.count.get());
        let last = record.step.get().checked_mul(count.checked_sub(1)?.into())?;
        let end = record.offset.get().checked_add(last)?.checked_add(len as u64)?;
        total += len * usize::from(count);
        let fits = match action {
            Action::Get => total <= room,
            Action::Put => true,
            Action::Add(number) => len.is_multiple_of(number.size()),
        };
        (len > 0 && end <= size && fits).then_some(())
    })?;

    reply.clear();
    records(action, packet, |record, bytes| {
        let len = usize::from(record.len.get());
        for index in 0..usize::from(record.count.get()) {
            let offset = record.offset.get() as usize + index * record.step.get() as usize;
            let block = || &bytes[index * len..][..len];
            match action {
                Action::Get => append(region, reply, offset, len),
                Action::Put => store(region, offset, block()),
                Action::Add(number) => {
                    append(region, reply, offset, len);
                    number.add(reply, block());
                    store(region, offset, reply);
                    reply.clear();
                }
            }
        }
        Some(())
    })
}

fn records(
    action: Action,
    mut packet: &[u8],
    mut visit: impl FnMut(Record, &[u8]) -> Option<()>,
) -> Result<(), Malformed> {
    while !packet.is_empty() {
        let (record, rest) = Record::read_from_prefix(packet).map_err(|_| Malformed)?;
        let len = usize::from(record.len.get()) * usize::from(record.count.get());
        let (bytes, rest) =
            rest.split_at_checked(if action == Action::Get { 0 } else { len }).ok_or(Malformed)?;
        visit(record, bytes).ok_or(Malformed)?;
        packet = rest;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use mlx5_direct::{Access, Device, Memory};
    use mlx5_emulator::Emulator;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::job::wire::{ACTIONS, Request};

    /// Runs `body` with a region of `len` zeros.
    fn with_region(len: usize, body: impl Fn(Region<Shared>)) {
        Emulator::new().pedantic(true).test(|_| {
            let pd = Device::open_default().unwrap().protection_domain().unwrap();
            body(pd.shared(Memory::zeroed(len).unwrap(), Access::empty()).unwrap());
        });
    }

    fn wide() -> impl Strategy<Value = u64> {
        prop_oneof![8 => 0..70_u64, 1 => u64::MAX - 70.., 1 => Just(1 << 63)]
    }

    fn narrow() -> impl Strategy<Value = u16> {
        prop_oneof![20 => 0..9_u16, 1 => Just(u16::MAX)]
    }

    /// Records near the edges of their fields, with the end of the packet sometimes cut off.
    fn packets() -> impl Strategy<Value = (Action, Vec<u8>)> {
        let records = vec((wide(), wide(), narrow(), narrow()), 0..4);
        let cut = prop_oneof![3 => Just(0), 1 => 0..30_usize];
        (select(&ACTIONS[..]), records, cut).prop_map(|(action, records, cut)| {
            let mut packet = Vec::new();
            for (offset, step, len, count) in records {
                let bytes = usize::from(len) * usize::from(count);
                let (offset, step, len, count) =
                    (offset.into(), step.into(), len.into(), count.into());
                packet.extend(Record { offset, step, len, count }.as_bytes());
                if action != Action::Get {
                    packet.resize(packet.len() + bytes.min(100), 1);
                }
            }
            packet.truncate(packet.len().saturating_sub(cut));
            (action, packet)
        })
    }

    #[test]
    fn no_packet_panics_or_is_half_served() {
        with_region(128, |region| {
            let region = RefCell::new(region);
            proptest!(ProptestConfig::with_cases(5000), |((action, packet) in packets())| {
                let (region, mut reply) = (&mut *region.borrow_mut(), Vec::new());
                store(region, 0, &[0; 128]);
                match serve(action, &packet, region, 40, &mut reply) {
                    Ok(()) => assert!(reply.len() <= 40 && (reply.is_empty() || action == Action::Get)),
                    Err(Malformed) => {
                        let mut bytes = [1; 128];
                        load(region, 0, &mut bytes);
                        assert_eq!(bytes, [0; 128]);
                    }
                }
            });
        });
    }

    #[test]
    fn the_last_byte_can_be_reached_and_the_next_cannot() {
        with_region(16, |mut region| {
            for (offset, expected) in [(2, Ok(())), (3, Err(Malformed))] {
                let record = Record {
                    offset: offset.into(),
                    step: 5.into(),
                    len: 4.into(),
                    count: 3.into(),
                };
                let served =
                    serve(Action::Get, record.as_bytes(), &mut region, 12, &mut Vec::new());
                assert_eq!(served, expected);
            }
        });
    }

    #[test]
    fn a_request_survives_its_header() {
        for action in ACTIONS {
            let request = Request { slot: u32::MAX, action, wants_reply: action == Action::Get };
            assert_eq!(Request::decode(request.encode()), Some(request));
        }
    }

    #[test]
    fn a_header_with_an_unknown_action_is_refused() {
        let header = |action| Request { slot: 0, action, wants_reply: false }.encode();
        let [.., previous, last] = ACTIONS.map(header);
        assert_eq!(Request::decode(last + (last - previous)), None);
    }
}
