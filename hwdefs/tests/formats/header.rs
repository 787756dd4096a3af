//! Has the C compiler hold our constants and layouts against the installed `mlx5dv.h`.

use memoffset::span_of;
use mlx5_hwdefs::doorbell::*;
use mlx5_hwdefs::*;

/// The error has the compiler's diagnostics.
pub(crate) fn assert_in_c(claims: &[String]) -> Result<(), String> {
    mlx5_testkit::c::static_assert("infiniband/mlx5dv.h", &[], claims)
}

/// A name in C is ours unless another follows `as`.
macro_rules! c_name {
    ($ours:ident) => {
        stringify!($ours)
    };
    ($ours:ident $theirs:literal) => {
        $theirs
    };
}

#[test]
fn constants_are_the_headers() {
    let mut claims = Vec::new();
    let mut claim = |name: &str, value: usize| claims.push(format!("MLX5_{name} == {value}"));
    macro_rules! codes {
        ($type:ident, $form:literal: $($code:ident $(as $theirs:literal)?),+) => {
            $(claim(&format!($form, c_name!($code $($theirs)?)), $type::$code.0.into());)+
        };
    }
    codes!(Opcode, "OPCODE_{}": NOP, SEND_INVAL, RDMA_WRITE, RDMA_WRITE_IMM, SEND, SEND_IMM, TSO,
        RDMA_READ, ATOMIC_CS, ATOMIC_FA, ATOMIC_MASKED_CS, ATOMIC_MASKED_FA, UMR, TAG_MATCHING);
    codes!(CqeOpcode, "CQE_{}": REQ, RESP_WRITE_IMM as "RESP_WR_IMM", RESP_SEND, RESP_SEND_IMM,
        RESP_SEND_INVAL as "RESP_SEND_INV", RESIZE_CQ, NO_PACKET, SIG_ERR, REQ_ERR, RESP_ERR, INVALID);
    codes!(Syndrome, "CQE_SYNDROME_{}_ERR": LOCAL_LENGTH, LOCAL_QP_OPERATION as "LOCAL_QP_OP",
        LOCAL_PROTECTION as "LOCAL_PROT", FLUSHED as "WR_FLUSH", MW_BIND, BAD_RESPONSE as "BAD_RESP",
        LOCAL_ACCESS, REMOTE_INVALID_REQUEST as "REMOTE_INVAL_REQ", REMOTE_ACCESS,
        REMOTE_OPERATION as "REMOTE_OP", RETRY_EXCEEDED as "TRANSPORT_RETRY_EXC",
        RNR_RETRY_EXCEEDED as "RNR_RETRY_EXC", REMOTE_ABORTED);
    codes!(L3Header, "CQE_L3_HDR_TYPE_{}": NONE, IPV6, IPV4);

    macro_rules! flags {
        ($type:ident, $form:literal: $($flag:ident $(as $theirs:literal)?),+) => {
            $(claim(&format!($form, c_name!($flag $($theirs)?)), $type::$flag.bits() as usize);)+
        };
    }
    flags!(ChecksumFlags, "ETH_WQE_{}_CSUM": L3, L4);
    flags!(ChecksumVerdict, "CQE_{}": L2_OK, L3_OK, L4_OK);
    flags!(UmrFlags, "WQE_UMR_CTRL_FLAG_{}": INLINE, CHECK_FREE, CHECK_QPN,
        TRANSLATION_OFFSET as "TRNSLATION_OFFSET");
    flags!(MkeyMask, "WQE_UMR_CTRL_MKEY_MASK_{}": LEN, START_ADDR, KEY as "MKEY", QPN, FREE,
        LOCAL_WRITE as "ACCESS_LOCAL_WRITE", REMOTE_READ as "ACCESS_REMOTE_READ",
        REMOTE_WRITE as "ACCESS_REMOTE_WRITE", ATOMIC as "ACCESS_ATOMIC");
    flags!(MkeyAccess, "WQE_MKEY_CONTEXT_ACCESS_FLAGS_{}": LOCAL_READ, LOCAL_WRITE, REMOTE_READ,
        REMOTE_WRITE, ATOMIC);

    let op_own = |format, owner| OpOwn::new(CqeOpcode::REQ, format, false, owner).0.into();
    let arm = Arm { sequence: 0, solicited_only: true, index: 0, cqn: 0 };
    for (name, value) in [
        ("WQE_CTRL_CQ_UPDATE", CtrlFlags::SIGNALED.bits().into()),
        ("WQE_CTRL_SOLICITED", CtrlFlags::SOLICITED.bits().into()),
        ("WQE_CTRL_FENCE", CtrlFlags::FENCE.bits().into()),
        ("WQE_CTRL_INITIATOR_SMALL_FENCE", CtrlFlags::SMALL_FENCE.bits().into()),
        ("INLINE_SCATTER_32", op_own(CqeFormat::Scatter32, false)),
        ("INLINE_SCATTER_64", op_own(CqeFormat::Scatter64, false)),
        ("CQE_OWNER_MASK", op_own(CqeFormat::Plain, true)),
        ("INVALID_LKEY", DataSeg::TERMINATOR.lkey.get() as usize),
        ("INLINE_SEG", InlineSeg::new(0).byte_count.get() as usize),
        ("EXTENDED_UD_AV", AddressVector::default().with_destination(0, 0).dqp_dct.get() as usize),
        ("CQ_DB_REQ_NOT_SOL", arm.record().get() as usize),
        ("WQE_MKEY_CONTEXT_FREE", MkeyContextSeg::INVALID.free.into()),
        ("SEND_WQE_BB", WQEBB_BYTES),
        ("RCV_DBR", DBREC_RECV),
        ("SND_DBR", DBREC_SEND),
        ("CQ_DOORBELL", UAR_CQ_ARM),
    ] {
        claim(name, value);
    }
    claims.push(format!("sizeof(struct ibv_grh) == {GRH_BYTES}"));
    assert_in_c(&claims).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn layouts_are_the_headers() {
    let mut claims = Vec::new();
    macro_rules! layout {
        ($type:ident $(+ $more:literal)?, $c:literal: $($field:ident $(as $theirs:literal)?),+) => {
            claims.push(format!("sizeof(struct {}) == {}", $c, size_of::<$type>() $(+ $more)?));
            $(
                let (field, span) = (c_name!($field $($theirs)?), span_of!($type, $field));
                claims.push(format!("offsetof(struct {}, {field}) == {}", $c, span.start));
                claims.push(format!("sizeof(((struct {} *)0)->{field}) == {}", $c, span.len()));
            )+
        };
    }
    layout!(CtrlSeg, "mlx5_wqe_ctrl_seg": opmod_idx_opcode, qpn_ds, signature,
        dci_stream as "dci_stream_channel_id", flags as "fm_ce_se", imm);
    layout!(RaddrSeg, "mlx5_wqe_raddr_seg": addr as "raddr", rkey, reserved);
    layout!(DataSeg, "mlx5_wqe_data_seg": byte_count, lkey, addr);
    layout!(InlineSeg, "mlx5_wqe_inl_data_seg": byte_count);
    layout!(AtomicSeg, "mlx5_wqe_atomic_seg": swap_add, compare);
    layout!(SrqNextSeg, "mlx5_wqe_srq_next_seg": next_wqe_index, signature);
    layout!(AddressVector, "mlx5_wqe_av": qkey as "key.qkey.qkey", dqp_dct, stat_rate_sl, fl_mlid,
        rlid, rmac, tclass, hop_limit, grh_gid_fl, rgid);
    // The header's has room for 18 bytes of a frame, and ours for the first 2.
    layout!(EthSeg + 16, "mlx5_wqe_eth_seg": cs_flags, mss, inline_hdr_sz, inline_hdr_start);
    layout!(UmrCtrlSeg, "mlx5_wqe_umr_ctrl_seg": flags, klm_octowords, translation_offset, mkey_mask);
    layout!(MkeyContextSeg, "mlx5_wqe_mkey_context_seg": free, access as "access_flags", qpn_mkey,
        start_addr, len);
    layout!(KlmSeg, "mlx5_wqe_umr_klm_seg": byte_count, mkey, addr as "address");
    layout!(RepeatHeaderSeg, "mlx5_wqe_umr_repeat_block_seg": byte_count, op, repeat_count, num_ent);
    layout!(RepeatEntrySeg, "mlx5_wqe_umr_repeat_ent_seg": stride, byte_count, mkey as "memkey",
        addr as "va");
    layout!(ClockInfo, "mlx5dv_clock_info": nsec, last_cycles, frac, mult, shift, mask);
    layout!(Cqe, "mlx5_cqe64": ml_path, slid, flags_rqpn, hds_ip_ext, l4_hdr_type_etc, vlan_info,
        srqn_uidx, imm_inval_pkey, app, app_op, app_info, byte_cnt, timestamp, sop_drop_qpn,
        wqe_counter, signature, op_own);
    layout!(ErrCqe, "mlx5_err_cqe": srqn_uidx as "srqn", vendor_syndrome as "vendor_err_synd",
        syndrome, sop_drop_qpn as "s_wqe_opcode_qpn", wqe_counter, signature, op_own);
    assert_in_c(&claims).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn a_wrong_claim_is_caught() {
    let complaints = assert_in_c(&["MLX5_SND_DBR == 0".to_owned()]).unwrap_err();
    assert!(complaints.contains("static assertion failed"), "{complaints}");
}
