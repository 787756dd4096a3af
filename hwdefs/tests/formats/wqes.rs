//! Decoding and printing WQEs.

use mlx5_hwdefs::Transport::{Rc, Uc, Ud};
use mlx5_hwdefs::{DecodeError, Opcode, Wqe, WqeDump};

use crate::hex;

const RADDR: &str = "00000000 00001000 00000077 00000000";
const DATA: &str = "00000008 00000055 00000000 00002000";

#[test]
fn each_kind_of_wqe_prints_its_segments() {
    let short_av = "00000011 00000000 00000099 03000007";
    let inline = "80000005 68656c6c 6fffffff ffffffff";
    for (transport, text, expected) in [
        (
            Uc,
            format!("00000709 00004204 0000000a 00000000 {RADDR} {inline} {DATA}"),
            "RDMA_WRITE_IMM qpn=0x42 index=7 ds=4 flags=SOLICITED | SIGNALED imm=0x0; \
             remote addr=0x1000 rkey=0x77; inline len=5 68656c6c 6f; data addr=0x2000 len=8 lkey=0x55",
        ),
        (
            Rc,
            format!("00000011 00004204 00000000 00000000 {RADDR} {:016x}{:016x} {DATA}", 2, 1),
            "ATOMIC_CS qpn=0x42 index=0 ds=4; remote addr=0x1000 rkey=0x77; \
             atomic swap_add=0x2 compare=0x1; data addr=0x2000 len=8 lkey=0x55",
        ),
        (
            Ud,
            format!(
                "0000000a 00004203 00000000 00000000 {short_av} {:08x}{:08x}{:016x}",
                0, 0x100, 0
            ),
            "SEND qpn=0x42 index=0 ds=3; to qpn=0x99 qkey=0x11 lid=0x7 sl=3; end of list",
        ),
        // The body of a NOP is skipped, whatever it holds.
        (
            Ud,
            format!("09000000 00004202 00000040 00000005 {}", "ff".repeat(16)),
            "NOP qpn=0x42 index=0 ds=2 opmod=0x9 flags=0x40 imm=0x5",
        ),
    ] {
        let bytes = hex(&text);
        let dump = WqeDump(&bytes, transport);
        assert_eq!(dump.to_string(), expected);
        assert_eq!(format!("{dump:#}"), expected.replace("; ", "\n  "));
    }
    assert_eq!(format!("{Rc} {Uc} {Ud}"), "RC UC UD");
}

#[test]
fn each_fault_is_named() {
    let ctrl = |opcode: u8, ds: u8| format!("000000{opcode:02x} 000042{ds:02x} 00000000 00000000");
    let long_av = "00000011 00000000 80000099 00000007";
    for (transport, text, expected, message) in [
        (Rc, "00".repeat(15), DecodeError::Truncated { needed: 16 }, "before its 16 bytes end"),
        (Rc, ctrl(0x0a, 3) + DATA, DecodeError::Truncated { needed: 48 }, "before its 48 bytes"),
        (Rc, ctrl(0x0a, 0), DecodeError::TooFewDs, "ds is too small"),
        (Rc, ctrl(0x08, 1) + RADDR, DecodeError::TooFewDs, "ds is too small"),
        (Rc, ctrl(0x12, 2) + RADDR, DecodeError::TooFewDs, "ds is too small"),
        (Ud, ctrl(0x0a, 3) + long_av + DATA, DecodeError::TooFewDs, "ds is too small"),
        (Uc, ctrl(0x10, 2) + RADDR, DecodeError::Opcode(Opcode::RDMA_READ), "RDMA_READ cannot"),
        (
            Rc,
            ctrl(0x0a, 2) + "8000000d" + &"00".repeat(28),
            DecodeError::InlineOverrun { len: 13 },
            "13 inline bytes run past",
        ),
    ] {
        assert_eq!(Wqe::parse(&hex(&text), transport), Err(expected), "{text}");
        assert!(expected.to_string().contains(message), "{expected}");
    }
}

#[test]
fn a_malformed_wqe_prints_its_own_bytes_and_no_more() {
    let bytes = hex(&format!("00000012 00004202 00000000 00000000 {RADDR} {DATA}"));
    assert_eq!(
        WqeDump(&bytes, Rc).to_string(),
        format!(
            "ATOMIC_FA qpn=0x42 index=0 ds=2; malformed: ds is too small for the operation's \
             segments; bytes 00000012 00004202 00000000 00000000; bytes {RADDR}"
        )
    );
    let cut_off = "malformed: cut off before its 16 bytes end; bytes 0102";
    assert_eq!(WqeDump(&[1, 2], Rc).to_string(), cut_off);
}
