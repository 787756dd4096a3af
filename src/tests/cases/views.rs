//! The views of device memory: which shapes they refuse, and that they touch no other byte.

use crate::hw::{self, CqRing, Ring};
use crate::queue::RecvLayout;
use crate::tests::memory::HeapMemory;

#[test]
fn a_ring_of_an_unknown_shape_is_refused() {
    let memory = HeapMemory::new(1024, 0);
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
    assert!(RecvLayout { sges: 4, linked: false, ..layout }.holds(1));
    assert!(
        !RecvLayout { sges: 4, ..layout }.holds(1) && !RecvLayout { stride: 96, ..layout }.holds(1)
    );
}

#[test]
fn a_receive_wqe_has_the_smallest_stride_that_holds_its_list() {
    let memory = HeapMemory::new(1024, 0);
    // SAFETY: the layouts are dropped first.
    let ring = unsafe { memory.ring() };
    for (sges, linked) in (1..=30).flat_map(|sges| [(sges, false), (sges, true)]) {
        let smallest =
            (1..=1024).find(|&stride| RecvLayout { ring, stride, linked, sges }.holds(1));
        assert_eq!(Some(RecvLayout::stride_for(sges, linked)), smallest, "{sges} SGEs");
    }
}

#[test]
fn copies_take_any_alignment_and_length() {
    let bytes: Vec<u8> = (1..=27).collect();
    for (offset, len) in (0..9).flat_map(|offset| (0..=bytes.len()).map(move |len| (offset, len))) {
        let (memory, mut back, mut expected) = (HeapMemory::new(64, 0), vec![0; len], vec![0; 64]);
        // SAFETY: the range is inside the memory.
        unsafe {
            hw::copy_in(&bytes[..len], memory.ptr().as_ptr().add(offset));
            hw::copy_out(memory.ptr().as_ptr().add(offset), &mut back);
        }
        expected[offset..offset + len].copy_from_slice(&bytes[..len]);
        assert_eq!((memory.read(0, 64), &back[..]), (expected, &bytes[..len]));
    }
}
