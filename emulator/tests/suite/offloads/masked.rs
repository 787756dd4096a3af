//! Masked atomics.

use mlx5_emulator::{Atomics, Fault};
use mlx5_hwdefs::{Opcode, RaddrSeg};
use mlx5_testkit::verbs::status::{LOC_LEN_ERR, REM_INV_REQ_ERR, SUCCESS};

use crate::pair::{End, paused};

pub(super) const ADD: Opcode = Opcode::ATOMIC_MASKED_FA;
const SWAP: Opcode = Opcode::ATOMIC_MASKED_CS;

/// Posts an atomic on the `size` bytes at `offset` of the peer's buffer, with room for `room`.
pub(super) fn post(
    end: &End,
    opcode: Opcode,
    [size, room]: [usize; 2],
    offset: u64,
    operands: &[u64],
) {
    let mut body = RaddrSeg::new(end.peer.buffer + offset, end.peer.key as u32).to_bytes().to_vec();
    body.extend(operands.iter().flat_map(|operand| operand.to_be_bytes()[8 - size..].to_vec()));
    body.resize(body.len().next_multiple_of(16), 0);
    body.extend(end.data_seg(0, room));
    end.post_raw(opcode, 8 | (size.ilog2() - 2) as u8, &body);
}

#[test]
fn each_acts_on_its_bits_and_replies_in_the_devices_order() {
    // The size, the word before, the operands, and the word after.
    let cases: [(Opcode, usize, u64, &[u64], u64); 8] = [
        (ADD, 4, 0x0102_03ff, &[1, 0], 0x0102_0400),
        (ADD, 4, 0xffff_ffff, &[2, 0], 1),
        (ADD, 4, 0x01ff_80ff, &[0x0101_8001, 0x8080_8080], 0x0200_0000),
        (ADD, 8, 0x7_ffff_ffff, &[0x1_0000_0002, 1 << 31], 0x8_0000_0001),
        (SWAP, 4, 0x1122_3344, &[0xaaaa_aaaa, 0x0000_0044, 0xff00_0000, 0xff], 0xaa22_3344),
        (SWAP, 4, 0x1122_3344, &[0xaaaa_aaaa, 0x0000_0045, 0xff00_0000, 0xff], 0x1122_3344),
        (SWAP, 8, 0x1122_3344_5566_7788, &[5, 0, !0, 0], 5),
        (SWAP, 8, 1 << 63 | 6, &[5, 6, !0, !0], 1 << 63 | 6),
    ];
    for atomics in [Atomics::HostOrder, Atomics::BigEndianAdvertised] {
        paused().atomics(atomics).test(|nic| {
            let (a, b) = End::dv_pair();
            for (opcode, size, before, operands, after) in cases {
                let word = |value: u64| match size {
                    4 => [(value as u32).to_ne_bytes(), [0xee; 4]].concat(),
                    _ => value.to_ne_bytes().to_vec(),
                };
                b.write(8, &word(before));
                // The second attempt must not act again.
                nic.inject(a.qpn, 0, Fault::LoseAck);
                post(&a, opcode, [size; 2], 8, operands);
                assert_eq!((a.outcome(nic), b.read(8, 8)), (SUCCESS, word(after)), "{operands:x?}");
                let reply = match (size, atomics) {
                    (8, Atomics::HostOrder) => word(before),
                    _ => before.to_be_bytes()[8 - size..].to_vec(),
                };
                assert_eq!(a.read(0, size as u64), reply);
            }
        });
    }
}

#[test]
fn the_word_is_aligned_and_the_reply_fits_it() {
    paused().test(|nic| {
        let (mut a, mut b) = End::dv_pair();
        for (sizes, offset, status) in [
            ([4, 4], 4, SUCCESS),
            ([4, 4], 2, REM_INV_REQ_ERR),
            ([8, 8], 4, REM_INV_REQ_ERR),
            ([4, 8], 0, LOC_LEN_ERR),
        ] {
            post(&a, ADD, sizes, offset, &[1, 0]);
            assert_eq!(a.outcome(nic), status, "{sizes:?} at {offset}");
            a.reconnect_dv(&mut b);
        }
    });
}
