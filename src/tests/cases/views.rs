//! The views of device memory: what they refuse, and that they touch no other byte.

use mlx5_hwdefs::Transport::{Dc, Ethernet, Rc, Uc, Ud};

use crate::hw::{self, CqRing, Ring};
use crate::queue::{RecvLayout, SendLimits};
use crate::tests::plain::Plain;

#[test]
fn a_ring_of_an_unknown_shape_is_refused() {
    let memory = Plain::new(1024, 0);
    let at = |offset| memory.ptr().as_ptr().wrapping_add(offset);
    // SAFETY: each range is inside the memory.
    let ring = |offset, size| unsafe { Ring::new(at(offset), size) }.is_some();
    assert!(ring(64, 64) && !ring(16, 64) && !ring(0, 32) && !ring(0, 192));
    // SAFETY: as above.
    let cq = |offset, entries, bytes| unsafe { CqRing::new(at(offset), entries, bytes) }.is_some();
    assert!(cq(64, 2, 128) && !cq(8, 2, 64) && !cq(0, 3, 64) && !cq(0, 2, 256));

    // SAFETY: the layout is dropped first.
    let layout = RecvLayout { ring: unsafe { memory.ring() }, stride: 64, linked: true, sges: 3 };
    assert!(layout.holds(16) && !layout.holds(17));
    assert!(
        !RecvLayout { sges: 4, ..layout }.holds(1) && !RecvLayout { stride: 96, ..layout }.holds(1)
    );
    let strides = [(1, false), (1, true), (2, true), (4, false), (4, true)];
    assert_eq!(
        strides.map(|(sges, linked)| RecvLayout::stride_for(sges, linked)),
        [16, 32, 64, 64, 128]
    );
}

#[test]
fn the_largest_wqe_has_room_for_its_data_or_an_atomic() {
    let sizes = [
        (Rc, 0, 1),
        (Rc, 12, 2),
        (Rc, 13, 2),
        (Ud, 0, 1),
        (Ud, 64, 3),
        (Uc, 0, 1),
        (Dc, 0, 1),
        (Ethernet, 0, 2),
    ];
    let ds = sizes.map(|(transport, inline, sges)| SendLimits::largest_ds(transport, inline, sges));
    assert_eq!(ds, [4, 5, 6, 5, 12, 4, 7, 5]);
}

#[test]
fn copies_take_any_alignment_and_length() {
    let bytes: Vec<u8> = (1..=27).collect();
    for (offset, len) in (0..9).flat_map(|offset| (0..=bytes.len()).map(move |len| (offset, len))) {
        let (memory, mut back, mut expected) = (Plain::new(64, 0), vec![0; len], vec![0; 64]);
        // SAFETY: the range is inside the memory.
        unsafe {
            hw::copy_in(&bytes[..len], memory.ptr().as_ptr().add(offset));
            hw::copy_out(memory.ptr().as_ptr().add(offset), &mut back);
        }
        expected[offset..offset + len].copy_from_slice(&bytes[..len]);
        assert_eq!((memory.read(0, 64), &back[..]), (expected, &bytes[..len]));
    }
}
