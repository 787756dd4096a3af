//! DC, masked atomics, UMR and Ethernet, as the bytes that the device must see and as text.
//!
//! The masked atomics follow UCX's `uct_rc_mlx5_txqp_dptr_post`, and the multi-packet send DPDK's
//! `mlx5_tx_burst_empw_simple`. The rest follow libmlx5's `qp.c`.

use mlx5_hwdefs::Transport::{Dc, Ethernet, Rc};
use mlx5_hwdefs::*;

use crate::hex;

const RADDR: &str = "00000000 00001000 00000077 00000000";
const DATA: &str = "00000008 00000055 00000000 00002000";

fn ctrl(opcode: Opcode, ds: u8, imm: u32) -> CtrlSeg {
    CtrlSeg::new(opcode, 0, 0x42, ds, CtrlFlags::empty(), imm)
}

fn zeros(bytes: usize) -> String {
    "00".repeat(bytes)
}

/// Holds the WQE made of `segments` against its golden bytes, and against its text.
#[track_caller]
fn assert_wqe(transport: Transport, segments: &[&[u8]], golden: &str, text: &str) {
    let bytes = segments.concat();
    assert_eq!(bytes, hex(golden));
    let dump = WqeDump(&bytes, transport);
    assert_eq!(dump.to_string(), text);
    assert_eq!(format!("{dump:#}"), text.replace("; ", "\n  "));
}

#[test]
fn a_dc_request_names_its_target_and_key() {
    let av = AddressVector { rlid: Be16::new(7), ..AddressVector::default() };
    let av = av.with_dc_target(0x12_3456, 0x0102_0304_0506_0708);
    assert_wqe(
        Dc,
        &[&ctrl(Opcode::RDMA_READ, 6, 0).to_bytes(), &av.to_bytes(), &hex(RADDR), &hex(DATA)],
        &format!(
            "00000010 00004206 00000000 00000000 01020304 05060708 80123456 00000007 {} {RADDR} {DATA}",
            zeros(32)
        ),
        "RDMA_READ qpn=0x42 index=0 ds=6; to dctn=0x123456 dc_key=0x102030405060708 lid=0x7 sl=0; \
         remote addr=0x1000 rkey=0x77; data addr=0x2000 len=8 lkey=0x55",
    );
}

#[test]
fn masked_atomics() {
    let (cs, fa) = (Opcode::ATOMIC_MASKED_CS, Opcode::ATOMIC_MASKED_FA);
    let (narrow, wide) = (MaskedAtomic::OPMOD_32, MaskedAtomic::OPMOD_64);
    let swap = "swap=0x1 compare=0x2 swap_mask=0x3 compare_mask=0x4";
    for (ctrl, operands, golden_ctrl, golden, text) in [
        (
            ctrl(cs, 4, 0).with_opmod(narrow),
            &MaskedCs32Seg::new(1, 2, 3, 4).to_bytes()[..],
            "08000014 00004204",
            "00000001 00000002 00000003 00000004",
            format!("bytes=4 {swap}"),
        ),
        (
            ctrl(cs, 5, 0).with_opmod(wide),
            &MaskedCs64Seg::new(1, 2, 3, 4).to_bytes(),
            "09000014 00004205",
            "00000000 00000001 00000000 00000002 00000000 00000003 00000000 00000004",
            format!("bytes=8 {swap}"),
        ),
        (
            ctrl(fa, 4, 0).with_opmod(0xff).with_opmod(narrow),
            &MaskedFa32Seg::new(1, 2).to_bytes(),
            "08000015 00004204",
            "00000001 00000002 00000000 00000000",
            "bytes=4 add=0x1 boundary=0x2".into(),
        ),
        (
            ctrl(fa, 4, 0).with_opmod(wide),
            &MaskedFa64Seg::new(1, 2).to_bytes(),
            "09000015 00004204",
            "00000000 00000001 00000000 00000002",
            "bytes=8 add=0x1 boundary=0x2".into(),
        ),
    ] {
        assert_wqe(
            Rc,
            &[&ctrl.to_bytes(), &hex(RADDR), operands, &hex(DATA)],
            &format!("{golden_ctrl} 00000000 00000000 {RADDR} {golden} {DATA}"),
            &format!(
                "{ctrl}; remote addr=0x1000 rkey=0x77; masked {text}; data addr=0x2000 len=8 lkey=0x55"
            ),
        );
    }
}

#[test]
fn a_window_is_bound_and_invalidated() {
    let flags = UmrFlags::INLINE | UmrFlags::TRANSLATION_OFFSET;
    let mask = MkeyMask::FREE | MkeyMask::KEY | MkeyMask::QPN;
    let bind_mask = mask | MkeyMask::LEN | MkeyMask::START_ADDR | MkeyMask::ACCESS;
    assert_wqe(
        Rc,
        &[
            &ctrl(Opcode::UMR, 12, 0x7700).to_bytes(),
            &UmrCtrlSeg::new(flags | UmrFlags::CHECK_FREE, 1, bind_mask).to_bytes(),
            &MkeyContextSeg::new(MkeyAccess::REMOTE_WRITE, 0x42, 1, 0x2000, 8).to_bytes(),
            &KlmSeg::new(0x2000, 8, 0x55).to_bytes(),
            &[0; 48],
        ],
        &format!(
            "00000025 0000420c 00000000 00007700 b0000000 00040000 00000000 203c6041 {0}
             00002000 00004201 00000000 00000000 00000000 00002000 00000000 00000008 {0}
             {DATA} {1}",
            zeros(32),
            zeros(48)
        ),
        "UMR qpn=0x42 index=0 ds=12 key=0x7700; umr flags=TRANSLATION_OFFSET | CHECK_FREE | INLINE \
         mask=LEN | START_ADDR | KEY | QPN | LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE | ATOMIC | FREE; \
         mkey free=0 key=0x1 qpn=0x42 start=0x2000 len=8 access=REMOTE_WRITE; \
         klm addr=0x2000 len=8 lkey=0x55",
    );
    assert_wqe(
        Dc,
        &[
            &ctrl(Opcode::UMR, 8, 0x7701).to_bytes(),
            &UmrCtrlSeg::new(flags | UmrFlags::CHECK_QPN, 0, mask).to_bytes(),
            &MkeyContextSeg::INVALID.to_bytes(),
        ],
        &format!(
            "00000025 00004208 00000000 00007701 98000000 00000000 00000000 20006000 {}
             40000000 ffffff00 {}",
            zeros(32),
            zeros(56)
        ),
        "UMR qpn=0x42 index=0 ds=8 key=0x7701; umr flags=CHECK_QPN | TRANSLATION_OFFSET | INLINE \
         mask=KEY | QPN | FREE; mkey free=1 key=0x0 qpn=0xffffff",
    );
}

#[test]
fn an_interleaved_layout_opens_with_its_header() {
    let context = MkeyContextSeg::new(MkeyAccess::empty(), MkeyContextSeg::ANY_QP, 0, 0, 30);
    assert_wqe(
        Rc,
        &[
            &ctrl(Opcode::UMR, 12, 0x7700).to_bytes(),
            &UmrCtrlSeg::new(UmrFlags::INLINE, 3, MkeyMask::LEN | MkeyMask::ATOMIC).to_bytes(),
            &context.to_bytes(),
            &RepeatHeaderSeg::new(10, 3, 2).to_bytes(),
            &RepeatEntrySeg::new(0x2000, 8, 0x108, 0x55).to_bytes(),
            &RepeatEntrySeg::new(0x3000, 2, 2, 0x66).to_bytes(),
            &[0; 16],
        ],
        &format!(
            "00000025 0000420c 00000000 00007700 80000000 00040000 00000000 00200001 {0}
             00000000 ffffff00 00000000 00000000 00000000 00000000 00000000 0000001e {0}
             0000000a 00000400 00000003 00000002 01080008 00000055 00000000 00002000
             00020002 00000066 00000000 00003000 {1}",
            zeros(32),
            zeros(16)
        ),
        "UMR qpn=0x42 index=0 ds=12 key=0x7700; umr flags=INLINE mask=LEN | ATOMIC; \
         mkey len=30 access=none; repeat count=3 cycle=10; \
         entry addr=0x2000 len=8 stride=264 lkey=0x55; entry addr=0x3000 len=2 stride=2 lkey=0x66",
    );
    assert_eq!([0, 1, 4, 5].map(UmrCtrlSeg::list_ds), [0, 4, 4, 8]);
}

#[test]
fn a_frames_header_starts_inside_its_segment() {
    let header: Vec<u8> = (1..=19).collect();
    let seg = EthSeg::new(ChecksumFlags::L3 | ChecksumFlags::L4, 1460, 19).to_bytes();
    let seg = &seg[..EthSeg::HEADER_OFFSET];
    assert_wqe(
        Ethernet,
        &[&ctrl(Opcode::TSO, 5, 0).to_bytes(), seg, &header, &[0; 15], &hex(DATA)],
        &format!(
            "0000000e 00004205 00000000 00000000 00000000 c00005b4 00000000 00130102
             03040506 0708090a 0b0c0d0e 0f101112 13000000 00000000 00000000 00000000 {DATA}"
        ),
        "TSO qpn=0x42 index=0 ds=5; eth checksums=L3 | L4 mss=1460 header len=19 \
         01020304 05060708 090a0b0c 0d0e0f10 111213; data addr=0x2000 len=8 lkey=0x55",
    );
    assert_eq!([0, 2, 3, 18, 19].map(EthSeg::ds), [1, 1, 2, 2, 3]);
}

#[test]
fn a_multi_packet_send_has_a_segment_for_each_frame() {
    let seg = EthSeg::new(ChecksumFlags::empty(), 0, 0).to_bytes();
    assert_wqe(
        Ethernet,
        &[&ctrl(Opcode::ENHANCED_MPSW, 4, 0).to_bytes(), &seg, &hex(DATA), &hex(DATA)],
        &format!("00000029 00004204 00000000 00000000 {} {DATA} {DATA}", zeros(16)),
        "ENHANCED_MPSW qpn=0x42 index=0 ds=4; eth header len=0; \
         data addr=0x2000 len=8 lkey=0x55; data addr=0x2000 len=8 lkey=0x55",
    );
}

#[test]
fn each_fault_is_named() {
    use DecodeError::{InlineOverrun, TooFewDs};
    let (umr, cs) = (Opcode::UMR, Opcode::ATOMIC_MASKED_CS);
    let key = |start: &str| format!("{start} {}", zeros(104));
    let five_entries = key("80000000 00040000") + "00000001 00000400 00000001 00000005";
    for (transport, ctrl, body, expected) in [
        (Dc, ctrl(Opcode::SEND, 1, 0), String::new(), TooFewDs),
        (Rc, ctrl(cs, 3, 0).with_opmod(MaskedAtomic::OPMOD_64), String::new(), TooFewDs),
        (Rc, ctrl(cs, 9, 0).with_opmod(0x0a), String::new(), DecodeError::Opcode(cs)),
        (Rc, ctrl(umr, 7, 0), key("80000000 00000000"), TooFewDs),
        (Rc, ctrl(umr, 11, 0), key("80000000 00040000"), TooFewDs),
        (Rc, ctrl(umr, 12, 0), five_entries, TooFewDs),
        (Rc, ctrl(umr, 9, 0), key("00000000 00040000"), DecodeError::Opcode(umr)),
        (Ethernet, ctrl(Opcode::SEND, 1, 0), String::new(), TooFewDs),
        (Ethernet, ctrl(Opcode::SEND, 3, 0), zeros(12) + "0013", InlineOverrun { len: 19 }),
    ] {
        let bytes = [&ctrl.to_bytes()[..], &hex(&body), &[0; 256]].concat();
        assert_eq!(Wqe::parse(&bytes, transport), Err(expected), "{ctrl}");
    }
}

#[test]
fn what_each_transport_carries() {
    let opcodes = |transport: Transport| {
        (0..=Opcode::ENHANCED_MPSW.0).filter(move |&code| transport.has(Opcode(code)))
    };
    assert!(opcodes(Ethernet).eq([0x00, 0x0a, 0x0e, 0x29]));
    assert!(
        opcodes(Dc).eq([0x00, 0x01, 0x08, 0x09, 0x0a, 0x0b, 0x10, 0x11, 0x12, 0x14, 0x15, 0x25])
    );
    assert_eq!(format!("{Dc}, {Ethernet}"), "DC, raw Ethernet");
}

#[test]
fn a_cqe_tells_of_its_frame() {
    let mut cqe = Cqe::default();
    let verdict = ChecksumVerdict::L2_OK | ChecksumVerdict::L4_OK;
    cqe.set_frame(verdict, L3Header::IPV4, L4Header::TCP_ACK_AND_DATA);
    assert_eq!(cqe.to_bytes()[28..30], [0x05, 0x48]);
    // The bits beside them say other things.
    (cqe.hds_ip_ext, cqe.l4_hdr_type_etc) = (0xfd, 0xa7);
    let read = (cqe.checksum_verdict(), cqe.l3_header(), cqe.l4_header());
    assert_eq!(read, (verdict, L3Header::IPV6, L4Header::UDP));
    assert!((0..8).filter(|&code| L4Header(code).is_tcp()).eq([1, 3, 4]));
}

#[test]
fn only_a_send_with_invalidate_names_a_key() {
    let cqe = |opcode| Cqe {
        imm_inval_pkey: Be32::new(0x7701),
        op_own: OpOwn::new(opcode, CqeFormat::Plain, false, false),
        ..Cqe::default()
    };
    assert_eq!(cqe(CqeOpcode::RESP_SEND_IMM).invalidated_key(), None);
    assert_eq!(
        cqe(CqeOpcode::RESP_SEND_INVAL).to_string(),
        "RESP_SEND_INVAL qpn=0x0 wqe_counter=0 bytes=0 invalidated=0x7701 owner=0"
    );
}

/// As Linux's `mlx5e_decompress_cqes_start` reads one.
#[test]
fn a_compressed_run_expands() {
    let positions = [0, 7, 8, 15, 16].map(MiniCqe::position);
    assert_eq!(positions, [(1, 0), (1, 7), (8, 0), (8, 7), (16, 0)]);
    let slot = crate::array(&format!("{} 01020304 000005ea", zeros(56)));
    assert_eq!(MiniCqe::array(slot)[7], MiniCqe::new(0x0102_0304, 1514));

    let title = Cqe::from_bytes(crate::array(&format!(
        "{} 00000009 {} 00000042 fffe002f",
        zeros(44),
        zeros(8)
    )));
    assert_eq!(title.run_len(), Some(9));
    let third = title.expand(2, MiniCqe::new(0, 1514));
    assert_eq!(third.to_string(), "RESP_SEND qpn=0x42 wqe_counter=0 bytes=1514 solicited owner=1");
    assert_eq!(third.run_len(), None);
    assert_eq!(Cqe { op_own: OpOwn(0xec), ..title }.run_len(), None, "an error has no format");

    // As UCX's `uct_ib_mlx5_iface_cqe_unzip_fill_unique` reads that of a send.
    let title =
        Cqe { op_own: OpOwn(0x0c), sop_drop_qpn: mlx5_hwdefs::Be32::new(0x0a00_0042), ..title };
    let read = title.expand(2, MiniCqe::new(0x1234_10ff, 8));
    assert_eq!((read.wqe_counter.get(), read.wqe_opcode()), (0x1234, Opcode::RDMA_READ));
    assert_eq!((read.qpn(), read.byte_cnt.get(), read.run_len()), (0x42, 8, None));
}
