//! The liberties that harsh mode takes with one WQE.

use std::time::Duration;

use fastrand::Rng;

use super::message::Part;

/// No cut tears an aligned word.
const WORD: u64 = 8;

/// What becomes of a WQE. It depends only on the seed, the queue and the WQE's place in it, so a
/// WQE meets the same liberties however the programs are scheduled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Course {
    /// The pauses before the first part of the message, after that part, and before its last.
    pub pauses: [Duration; 3],
    pub reply_pause: Duration,
    pub cqe_pause: Duration,
    /// How many later requests may overtake a READ or an atomic.
    pub overtakers: u8,
    /// Whether a loss strikes the first packet to be placed, and not the last.
    pub loses_first: bool,
    /// Whether later WRITEs pass this one, if its MR has relaxed ordering.
    pub is_passed: bool,
    /// Chooses the part that is placed first. `None` is the end of the message.
    first: Option<u64>,
    backwards: bool,
    /// Chooses where the last packet is cut. `None` is before its last word.
    cut: Option<u64>,
}

/// Mostly 4 to 256 µs, now and then nothing, and seldom up to 4 ms.
fn pause(rng: &mut Rng) -> Duration {
    let least = 4 << rng.u32(..6);
    Duration::from_micros(match rng.u8(..) {
        0 => rng.u64(256..4096),
        1..32 => 0,
        _ => rng.u64(least..2 * least),
    })
}

impl Course {
    pub(crate) fn new(seed: u64, queue: u32, index: u64) -> Self {
        let mix = |bits| Rng::with_seed(bits).u64(..);
        let rng = &mut Rng::with_seed(mix(mix(mix(seed) ^ u64::from(queue)) ^ index));
        Self {
            pauses: [(); 3].map(|()| pause(rng)),
            reply_pause: pause(rng),
            cqe_pause: pause(rng),
            overtakers: rng.u8(..8),
            loses_first: rng.bool(),
            is_passed: rng.bool(),
            first: rng.bool().then(|| rng.u64(..)),
            backwards: rng.bool(),
            cut: rng.bool().then(|| rng.u64(..)),
        }
    }

    /// The `nth` part to be placed of a message of `len` bytes. Each packet is a part. Given the
    /// address that the message goes to, the last packet is two.
    pub(crate) fn part(&self, nth: u64, len: u64, mtu: u32, addr: Option<u64>) -> Part {
        let mtu = u64::from(mtu).max(WORD);
        let packets = len.div_ceil(mtu).max(1);
        let last_packet = (packets - 1) * mtu;
        let cut = addr.and_then(|addr| {
            let first = last_packet + WORD - addr.wrapping_add(last_packet) % WORD;
            let choices =
                Some(len.checked_sub(first)?.div_ceil(WORD)).filter(|count| *count > 0)?;
            Some(first + WORD * self.cut.map_or(choices - 1, |cut| cut % choices))
        });
        let count = packets + u64::from(cut.is_some());
        let (first, nth) = (self.first.map_or(count - 1, |first| first % count), nth % count);
        let index = (first + if self.backwards { count - nth } else { nth }) % count;
        let start_of = |index| match cut {
            _ if index < packets => index * mtu,
            Some(cut) if index == packets => cut,
            _ => len,
        };
        Part { bytes: start_of(index)..start_of(index + 1), left: count - 1 - nth }
    }
}

#[cfg(test)]
mod tests {
    use super::Course;

    #[test]
    fn the_parts_cover_a_message_once_and_tear_no_word_within_a_packet() {
        for index in 0..2000 {
            let (course, len, addr) = (Course::new(1, 2, index), index % 1100, index % 13);
            let part = |nth| course.part(nth, len, 256, Some(addr));
            let mut parts = Vec::from_iter((0..=part(0).left).map(|nth| part(nth).bytes));
            parts.sort_by_key(|bytes| bytes.start);
            let end = parts.into_iter().fold(0, |end, bytes| {
                assert!(bytes.start == end && (end % 256 == 0 || (addr + end) % 8 == 0));
                assert!((len.min(1)..=256).contains(&(bytes.end - end)));
                bytes.end
            });
            assert_eq!(end, len);
        }
    }
}
