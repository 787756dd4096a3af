//! Reading and printing CQEs.

use mlx5_hwdefs::*;

use crate::array;

/// Both come from public bug reports: one printed by libmlx5, and one by DPDK.
#[test]
fn error_cqes_from_real_cards() {
    let libmlx5 = "00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000
                   00000002 00000000 00000000 00000000 00000000 00008813 10012abe 0dd0c1d3";
    let dpdk = "00736565 6e000000 00000000 00000000 00000000 00000000 00000000 00000000
                00000013 00000000 00000000 00000000 00000000 9d005304 0a001542 0019b0d2";
    let [read, send] = [libmlx5, dpdk].map(|text| Cqe::from_bytes(array(text)));
    let facts = |cqe: Cqe| {
        let error = cqe.error().unwrap();
        assert_eq!((Cqe::from(error), cqe.op_own.opcode()), (cqe, CqeOpcode::REQ_ERR));
        (error.syndrome, error.vendor_syndrome, cqe.wqe_opcode(), cqe.qpn(), cqe.wqe_counter.get())
    };
    assert_eq!(facts(read), (Syndrome::REMOTE_ACCESS, 0x88, Opcode::RDMA_READ, 0x01_2abe, 0x0dd0));
    assert_eq!(facts(send), (Syndrome::LOCAL_PROTECTION, 0x53, Opcode::SEND, 0x00_1542, 0x0019));
    assert_eq!(
        read.to_string(),
        "REQ_ERR qpn=0x12abe wqe_counter=3536 wqe=RDMA_READ syndrome=0x13 (remote access error) \
         vendor_syndrome=0x88 owner=1"
    );
}

/// Plays a device that goes round a ring of 8 entries, and flips the owner bit at each wrap.
#[test]
fn an_entry_is_ready_from_its_write_until_the_next_wrap_unless_it_is_fresh() {
    assert_eq!(OpOwn::FRESH, OpOwn(0xf0));
    for byte in (0..=255).map(OpOwn) {
        let is_valid = byte.opcode() != OpOwn::FRESH.opcode();
        // Two of these runs cross the wrap of the 24-bit and of the 32-bit consumer index.
        for mut index in [0, (1 << 24) - 16, u32::MAX - 15] {
            for owner in [false, true, false, true] {
                for _ in 0..8 {
                    let (written, old) = (byte.with_owner(owner), byte.with_owner(!owner));
                    assert_eq!(written.is_ready(index, 8), is_valid, "{written:?} at {index}");
                    assert!(!old.is_ready(index, 8), "{old:?} at {index}");
                    index = index.wrapping_add(1);
                }
            }
        }
    }
}

#[test]
fn the_last_byte_packs_and_unpacks() {
    assert_eq!(OpOwn::new(CqeOpcode::RESP_SEND, CqeFormat::Scatter64, true, false), OpOwn(0x2a));
    for byte in (0..=255).map(OpOwn) {
        let with_owner = |owner| OpOwn::new(byte.opcode(), byte.format(), byte.solicited(), owner);
        assert_eq!(with_owner(byte.owner()), byte);
        assert_eq!(
            [false, true].map(|owner| byte.with_owner(owner)),
            [false, true].map(with_owner)
        );
        let receives = [
            CqeOpcode::RESP_WRITE_IMM,
            CqeOpcode::RESP_SEND,
            CqeOpcode::RESP_SEND_IMM,
            CqeOpcode::RESP_SEND_INVAL,
        ];
        assert_eq!(byte.opcode().is_receive(), receives.contains(&byte.opcode()));
        let is_error = Cqe { op_own: byte, ..Cqe::default() }.error().is_some();
        assert_eq!(is_error, [CqeOpcode::REQ_ERR, CqeOpcode::RESP_ERR].contains(&byte.opcode()));
    }
}

#[test]
fn a_datagram_names_its_sender() {
    let fields = |word| {
        let cqe = Cqe { flags_rqpn: Be32::new(word), ..Cqe::default() };
        (cqe.has_grh(), cqe.sl(), cqe.source_qpn())
    };
    assert_eq!(fields(0x1512_3456), (true, 5, 0x12_3456));
    assert_eq!(fields(0x2000_0000), (true, 0, 0));
    assert_eq!(fields(0xcfff_ffff), (false, 15, 0xff_ffff));
}

#[test]
fn printing_shows_only_the_fields_that_are_valid() {
    let cqe = |source: &str, wqe_opcode: &str, op_own: &str| {
        let head = format!("{} 0007 {source} 00000000 00000000 0000beef", "00".repeat(22));
        let text = format!(
            "{head} 00000000 00000010 00000000 00000005 {wqe_opcode}000042 0003 00{op_own}"
        );
        Cqe::from_bytes(array(&text)).to_string().replace(" qpn=0x42 wqe_counter=3", " ...")
    };
    let (none, sender) = ("00000000", "00000099");
    for (printed, expected) in [
        (cqe(sender, "08", "00"), "REQ ... wqe=RDMA_WRITE owner=0"),
        (cqe(none, "10", "05"), "REQ ... wqe=RDMA_READ bytes=16 data-in-CQE owner=1"),
        (cqe(none, "10", "50"), "RESIZE_CQ ... owner=0"),
        (cqe(none, "00", "10"), "RESP_WRITE_IMM ... bytes=16 imm=0xbeef owner=0"),
        (cqe(sender, "00", "22"), "RESP_SEND ... bytes=16 from qpn=0x99 lid=0x7 solicited owner=0"),
        (cqe(sender, "00", "38"), "RESP_SEND_IMM ... bytes=16 imm=0xbeef data-in-CQE owner=0"),
        (cqe(none, "00", "2d"), "RESP_SEND compressed count=16 owner=1"),
        (
            cqe(none, "00", "e0"),
            "RESP_ERR ... syndrome=0x05 (work request flushed) vendor_syndrome=0x00 owner=0",
        ),
    ] {
        assert_eq!(printed, expected);
    }
}
