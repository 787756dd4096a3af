//! The WQEs that libmlx5 cannot post, against the layouts in UCX's `rc_mlx5.inl` and DPDK's `mlx5_tx.h`.

use mlx5_direct::{Address, Dc, Ethernet, QueuePair, RemoteRegion};
use mlx5_testkit::driver::*;

cases!([direct]:
    masked_atomics,
    a_nop_on_dc_has_an_address_vector,
    a_multi_packet_send on ethernet(),
);

/// The last WQE in hex, without its index and QP number.
fn last_wqe<T>(qp: &QueuePair<T>) -> String {
    let mut bytes = qp.outstanding_wqes().pop().unwrap().bytes().to_vec();
    bytes[1..3].fill(0);
    bytes[4..7].fill(0);
    let word = |word: &[u8]| format!("{:08x}", u32::from_be_bytes(word.try_into().unwrap()));
    bytes.chunks(4).map(word).collect::<Vec<_>>().join(" ")
}

fn data(buffer: &mlx5_direct::Buffer, len: usize) -> String {
    let sge = buffer.sge();
    format!("{len:08x} {:08x} {:08x} {:08x}", sge.lkey, sge.addr >> 32, sge.addr as u32)
}

fn masked_atomics(rig: &Rig) {
    let ((mut a, _b), at) = (rig.rc(|qp| qp.masked_atomics()), RemoteRegion::new(0x1000, 8, 0x77));
    let cases = [
        (4, "08000014 00000004", "00000003 00000001 00000004 00000002"),
        (
            8,
            "09000014 00000005",
            "00000000 00000003 00000000 00000001 00000000 00000004 00000000 00000002",
        ),
        (4, "08000015 00000004", "00000001 00000002 00000000 00000000"),
        (8, "09000015 00000004", "00000000 00000001 00000000 00000002"),
        (4, "08000014 00000004", "00000001 00000000 ffffffff 00000000"),
    ];
    for (case, (len, ctrl, operands)) in cases.into_iter().enumerate() {
        let request = match case {
            0 => a.masked_compare_swap(at, (1u32, 2), (3, 4)),
            1 => a.masked_compare_swap(at, (1u64, 2), (3, 4)),
            2 => a.masked_fetch_add(at, 1u32, 2),
            3 => a.masked_fetch_add(at, 1u64, 2),
            _ => a.swap(at, 1u32),
        };
        let buffer = rig.buffer(8);
        let reply = data(&buffer, len);
        request.signaled(0).into_buffer(buffer).unwrap();
        let raddr = "00000000 00001000 00000077 00000000";
        assert_eq!(last_wqe(&a), format!("{ctrl} 00000008 00000000 {raddr} {operands} {reply}"));
    }
}

fn a_nop_on_dc_has_an_address_vector(rig: &Rig) {
    let mut a = rig.end::<Dc>(|qp| qp);
    let to = a
        .destination(&Address::new(0x12_3456, 0).with_lid(7).with_dc_key(0x0102_0304_0506_0708))
        .unwrap();
    let expected = "00000000 00000004 00000008 00000000 01020304 05060708 80123456 00000007";
    a.to(&to).nop().signaled(0).post().unwrap();
    assert!(last_wqe(&a).starts_with(expected), "{}", last_wqe(&a));
    // So has the one that the driver posts to signal a tail.
    a.to(&to).nop().post().unwrap();
    a.signal_tail().unwrap();
    assert_eq!(a.outstanding_wqes().len(), 3);
    assert!(last_wqe(&a).starts_with(expected), "{}", last_wqe(&a));
}

fn a_multi_packet_send(rig: &Rig) {
    let mut a = rig.end::<Ethernet>(|qp| qp.multi_packet().send_sges(2));
    let (mut list, second) = (rig.filled(&[0; 60]), rig.filled(&[0; 61]));
    let frames = format!("{} {}", data(&list, 60), data(&second, 61));
    list.link(second);
    a.send_frames().checksums().buffers(list).unwrap();
    let start = "00000029 00000004 00000000 00000000 00000000 c0000000 00000000 00000000";
    assert_eq!(last_wqe(&a), format!("{start} {frames}"));

    a.send_frames().inline(&[&[0x11; 28], &[0x22; 28]]).unwrap();
    let start = "00000029 00000006 00000000 00000000 00000000 00000000 00000000 00000000";
    let frames = [" 11111111", " 22222222"].map(|word| format!("8000001c{}", word.repeat(7)));
    assert_eq!(last_wqe(&a), format!("{start} {}", frames.join(" ")));
}
