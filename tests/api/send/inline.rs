//! Inline data in each form, wherever in the ring it falls.

use std::ops::Range;

use mlx5_direct::{Frozen, PostError, Rc, Region, Request, Transport, Ud, kind};
use mlx5_testkit::driver::*;

cases!([direct, verbs, softroce]:
    sends_cross_the_end_of_the_ring_at_every_block,
    writes_cross_the_end_of_the_ring_at_every_block,
    datagrams_cross_the_end_of_the_ring_at_every_block,
    every_length_arrives_intact,
    a_header_goes_before_a_buffer_or_a_list,
    writing_in_place_commits_only_what_was_written,
);
cases!([verbs, softroce]:
    a_device_without_inline_support_takes_every_length = every_length_arrives_intact
        on Setup::lacking("inline"),
    a_device_without_inline_support_takes_data_that_wraps =
        sends_cross_the_end_of_the_ring_at_every_block on Setup::lacking("inline"),
);

/// A WQE with this much has up to four blocks, so a queue of depth 4 has a ring of 16.
const MAX: usize = 172;
const DEPTH: usize = 4;
const RING_BLOCKS: usize = 16;
const FORMS: usize = 4;

/// A range of a region, and one of the forms in which to post it.
struct Message<'a> {
    source: &'a Region<Frozen>,
    range: Range<usize>,
    form: usize,
}

impl<'a> Message<'a> {
    fn bytes(&self) -> &'a [u8] {
        &self.source[self.range.clone()]
    }

    fn post(&self, request: Request<'a, kind::Message>) {
        let bytes = self.bytes();
        let (front, back) = bytes.split_at(bytes.len() / 3);
        let header = bytes.len().saturating_sub(5);
        let payload = self.source.slice(self.range.start + header..self.range.end).unwrap();
        let posted = match self.form {
            0 => request.inline(bytes),
            1 => request.inline_pieces(&[front, &[], &back[..front.len()], &back[front.len()..]]),
            2 => request.inline_with(MAX.max(bytes.len()), |room| {
                room[..bytes.len()].copy_from_slice(bytes);
                bytes.len()
            }),
            _ => request.header(&bytes[..header]).gather(&[payload]),
        };
        posted.unwrap();
    }
}

/// Has `transfer` post each form so that the ring ends after each of its blocks. WQEs start on a
/// block, so there is no other offset. `prefix` is the bytes before the inline segment.
fn sweep<T: Nop>(
    rig: &Rig,
    end: &mut End<T>,
    prefix: usize,
    mut transfer: impl FnMut(&mut End<T>, &Message) -> Vec<u8>,
) {
    let (source, mut start) = (rig.frozen(&pattern(0, 1024)), 0);
    let edge = 64 - (prefix + 4) % 64;
    for form in 0..FORMS {
        for len in [edge, edge + 1, edge + 65, MAX] {
            for before_the_end in 1..=4 {
                pad(end, RING_BLOCKS - before_the_end);
                start += 7;
                let message = Message { source: &source, range: start..start + len, form };
                let arrived = transfer(end, &message);
                assert_eq!(
                    arrived,
                    message.bytes(),
                    "form {form}, {before_the_end} before the end"
                );
            }
        }
    }
}

trait Nop: Transport + Sized {
    fn nop(end: &mut End<Self>) -> Result<(), PostError>;
}

impl Nop for Rc {
    fn nop(end: &mut End<Self>) -> Result<(), PostError> {
        end.nop().post()
    }
}

impl Nop for Ud {
    fn nop(end: &mut End<Self>) -> Result<(), PostError> {
        end.nop().post()
    }
}

/// Posts NOPs until the next WQE will start at `block`.
fn pad<T: Nop>(end: &mut End<T>, block: usize) {
    loop {
        eventually(|| {
            end.cq.poll(|completion| panic!("{completion:?}"));
            T::nop(end).ok()
        });
        let nop = end.outstanding_wqes().pop().unwrap();
        let index = usize::from(ctrl(&nop).index());
        end.ring();
        if (index + 1) % RING_BLOCKS == block {
            return eventually(|| {
                end.cq.poll(|completion| panic!("{completion:?}"));
                (end.send_free() > 0).then_some(())
            });
        }
    }
}

fn sends_cross_the_end_of_the_ring_at_every_block(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.send_depth(DEPTH).max_inline(MAX));
    let mut pool = rig.pd.pool(MAX).build().unwrap();
    sweep(rig, &mut a, 16, |a, message| {
        b.receive(0, pool.get().unwrap()).unwrap();
        message.post(a.send());
        a.ring();
        contents(&b.one())
    });
}

fn writes_cross_the_end_of_the_ring_at_every_block(rig: &Rig) {
    let ((mut a, _b), target) =
        (rig.rc(|qp| qp.send_depth(DEPTH).max_inline(MAX)), rig.target(MAX));
    sweep(rig, &mut a, 32, |a, message| {
        message.post(a.write(target.remote()).signaled(0));
        a.ring();
        bytes_at(&target, 0, a.one().result().unwrap())
    });
}

fn datagrams_cross_the_end_of_the_ring_at_every_block(rig: &Rig) {
    let (mut a, mut b) =
        (rig.end::<Ud>(|qp| qp.send_depth(DEPTH).max_inline(MAX)), rig.end::<Ud>(|qp| qp));
    let (to, mut pool) =
        (a.destination(&b.address()).unwrap(), rig.pd.pool(MAX + 40).build().unwrap());
    sweep(rig, &mut a, 64, |a, message| {
        b.receive(0, pool.get().unwrap()).unwrap();
        message.post(a.send_to(&to));
        a.ring();
        contents(&b.one())
    });
}

fn every_length_arrives_intact(rig: &Rig) {
    const LONGEST: usize = 300;
    let (mut a, mut b) = rig.rc(|qp| qp.send_depth(8).max_inline(LONGEST));
    let (source, mut pool) = (rig.frozen(&pattern(1, 1024)), rig.pd.pool(LONGEST).build().unwrap());
    for len in 0..=LONGEST {
        let messages: [_; FORMS] = std::array::from_fn(|form| Message {
            source: &source,
            range: len + form..2 * len + form,
            form,
        });
        assert_eq!(b.refill_from(&mut pool, FORMS).unwrap(), FORMS);
        messages.iter().for_each(|message| message.post(a.send()));
        a.finish();
        for (message, arrived) in messages.iter().zip(b.take(FORMS)) {
            assert_eq!(contents(&arrived), message.bytes(), "form {}", message.form);
        }
    }
}

fn a_header_goes_before_a_buffer_or_a_list(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.max_inline(40).send_sges(2));
    let (header, source, target) = (pattern(2, 40), rig.frozen(&pattern(3, 5000)), rig.target(64));
    (0..2).for_each(|id| b.receive(id, rig.buffer(6000)).unwrap());
    let halves = [source.slice(..2500).unwrap(), source.slice(2500..).unwrap()];
    a.send().signaled(0).header(&header).gather(&halves).unwrap();
    a.send().signaled(1).header(&header).gather(&[]).unwrap();
    a.write(target.remote()).header(b"head, ").buffer(rig.filled(b"body")).unwrap();

    let sent = a.finish();
    assert_eq!(sent.iter().map(|c| c.result().unwrap()).collect::<Vec<_>>(), [5040, 40, 10]);
    assert_eq!(contents(&sent[2]), b"body");
    assert_eq!(contents(&b.one()), [&header, &source[..]].concat());
    assert_eq!(contents(&b.one()), header);
    assert_eq!(bytes_at(&target, 0, 11), b"head, body\0");
}

fn writing_in_place_commits_only_what_was_written(rig: &Rig) {
    let (mut a, mut b) = rig.rc(|qp| qp.max_inline(200));
    (0..2).for_each(|id| b.receive(id, rig.buffer(256)).unwrap());
    let fill = |len| {
        move |room: &mut [u8]| {
            assert_eq!(room.len(), 200);
            room.fill(0xee);
            len
        }
    };
    let overclaimed = a.send().inline_with(200, fill(201));
    assert_eq!(overclaimed, Err(PostError::InlineTooLong { len: 201, max: 200 }));
    a.send().inline_with(200, fill(3)).unwrap();
    a.send().inline_with(200, fill(0)).unwrap();
    let sizes: Vec<_> = a.outstanding_wqes().iter().map(|wqe| wqe.bytes().len()).collect();
    assert_eq!(sizes, [32, 16]);
    a.finish();
    assert_eq!(b.take(2).iter().map(contents).collect::<Vec<_>>(), [vec![0xee; 3], vec![]]);
}
