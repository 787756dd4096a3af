//! Inline data of every length, from every block of a ring.

use mlx5_hwdefs::{DS_BYTES, InlineSeg, MAX_DS, WQEBB_BYTES};

use super::Ring;

/// The smallest ring that holds the largest WQE.
const RING_BYTES: usize = 1024;
const HEADER: usize = size_of::<InlineSeg>();
const UNTOUCHED: u8 = 0xff;

#[repr(align(64))]
struct Blocks([u8; RING_BYTES]);

/// `store` must leave an inline segment at a ds of the WQE at an offset, and touch no other segment.
fn sweep(store: impl Fn(Ring, usize, usize, &[u8])) {
    let (source, untouched): (Vec<u8>, _) =
        ((1..UNTOUCHED).cycle().take(RING_BYTES).collect(), [UNTOUCHED; RING_BYTES]);
    // That of a send, a write, a datagram and a DC write.
    for ds in [1, 2, 4, 5] {
        for len in 1..=(MAX_DS - ds) * DS_BYTES - HEADER {
            let header = (0x8000_0000 | len as u32).to_be_bytes();
            for wqe in (RING_BYTES..2 * RING_BYTES).step_by(WQEBB_BYTES) {
                let mut blocks = Blocks(untouched);
                // SAFETY: the ring is used only in the next line.
                let ring = unsafe { Ring::new(blocks.0.as_mut_ptr(), RING_BYTES) }.unwrap();
                store(ring, wqe, ds, &source[..len]);

                let (after, before) = blocks.0.split_at((wqe + ds * DS_BYTES) % RING_BYTES);
                let bytes = [before, after].concat();
                let (segments, rest) = bytes.split_at((HEADER + len).next_multiple_of(DS_BYTES));
                assert_eq!(
                    (&segments[..HEADER], &segments[HEADER..][..len], rest),
                    (&header[..], &source[..len], &untouched[..rest.len()]),
                    "{len} bytes at ds {ds} of the WQE at {wqe}"
                );
            }
        }
    }
}

#[test]
fn inline_bytes_land_in_their_segments() {
    sweep(|ring, wqe, ds, bytes| ring.store_inline(wqe, ds, &[bytes]));
}

#[test]
fn inline_pieces_land_in_their_segments() {
    sweep(|ring, wqe, ds, bytes| {
        let (front, back) = bytes.split_at(bytes.len() / 3);
        ring.store_inline(wqe, ds, &[front, &[], back]);
    });
}
