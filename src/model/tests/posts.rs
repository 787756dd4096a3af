//! Requests that a script seldom or never posts.

use mlx5_hwdefs::{MAX_DS, WQEBB_BYTES};

use super::*;
use crate::model::request::Form;
use crate::model::send::UNWRITTEN;
use crate::queue::SendLimits;

/// Those that lie well before the ring's end are written in place, and the others are staged.
#[test]
fn inline_data_of_every_length_lands_in_its_own_blocks_wherever_the_ring_ends() {
    const RING_BLOCKS: usize = 64;
    const LONGEST: usize = (MAX_DS - 2) * 16 - 4;
    for len in 1..=LONGEST {
        let (operation, prefix) = [(Operation::Send, 20), (Operation::Write, 36)][len % 2];
        let blocks = (prefix + len).div_ceil(WQEBB_BYTES);
        let form = [Form::Inline, Form::Pieces(len / 3, len / 3), Form::InPlace(len)][len % 3];
        // The last place that is not staged, and each place where the ring's end can cut it.
        for start in [RING_BLOCKS - 16, RING_BLOCKS - 1 - len % blocks] {
            let (mut world, _poller) = World::new(cq_shape());
            let shape = SendShape::roll(&mut Dice::default());
            let limits = SendLimits { inline: LONGEST, ds: MAX_DS, ..shape.limits };
            let shape = SendShape { limits, start: (0, start as u16 - 1), ..shape };
            world.create_as(QPN, false, shape, Some(RecvShape::roll(&mut Dice::default())));
            // A queue's first request is always staged.
            world.send(QPN, Operation::Nop);
            let spec = Spec::inline(7, operation, Dice::default().bytes(len), form);
            let sender = &mut world.qps.get_mut(&QPN).unwrap().sender;
            assert!(sender.post_spec(&mut world.books, spec));
            sender.ring(&mut world.books, 0);

            let others = (RING_BLOCKS - 1 - blocks) * WQEBB_BYTES;
            let rest = sender.ring.read((start + blocks) * WQEBB_BYTES, others);
            assert!(rest == vec![UNWRITTEN; others], "{len} bytes at block {start}");
        }
    }
}
