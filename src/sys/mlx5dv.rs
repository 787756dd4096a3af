//! The part of `<infiniband/mlx5dv.h>` that the driver uses.

#![allow(non_camel_case_types)]

use std::ffi::c_void;

use mlx5_hwdefs::Syndrome;

use super::verbs::*;

c_structs! {
    struct mlx5dv_qp {
        dbrec: *mut u32,
        sq_buf = "sq.buf": *mut u8,
        sq_wqe_cnt = "sq.wqe_cnt": u32,
        sq_stride = "sq.stride": u32,
        rq_buf = "rq.buf": *mut u8,
        rq_wqe_cnt = "rq.wqe_cnt": u32,
        rq_stride = "rq.stride": u32,
        bf_reg = "bf.reg": *mut u8,
        bf_size = "bf.size": u32,
        comp_mask: u64,
        skipped = "": [u64; 4],
    };
    struct mlx5dv_cq {
        buf: *mut u8,
        dbrec: *mut u32,
        cqe_cnt: u32,
        cqe_size: u32,
        cq_uar: *mut u8,
        cqn: u32,
        comp_mask: u64,
    };
    struct mlx5dv_srq {
        buf: *mut u8,
        dbrec: *mut u32,
        stride: u32,
        head: u32,
        tail: u32,
        comp_mask: u64,
        srqn: u32,
    };
    struct mlx5dv_ah {
        av: *mut c_void,
        comp_mask: u64,
    };
    struct mlx5dv_obj {
        qp_in = "qp.in": *mut ibv_qp,
        qp_out = "qp.out": *mut mlx5dv_qp,
        cq_in = "cq.in": *mut ibv_cq,
        cq_out = "cq.out": *mut mlx5dv_cq,
        srq_in = "srq.in": *mut ibv_srq,
        srq_out = "srq.out": *mut mlx5dv_srq,
        skipped = "": [usize; 4],
        ah_in = "ah.in": *mut ibv_ah,
        ah_out = "ah.out": *mut mlx5dv_ah,
    } ">=";
    struct mlx5dv_qp_init_attr {
        comp_mask: u64,
        create_flags: u32,
        padding = "": u32,
        dc_type = "dc_init_attr.dc_type": u32,
        dct_access_key = "dc_init_attr.dct_access_key": u64,
        send_ops_flags: u64,
    };
    struct mlx5dv_cq_init_attr {
        comp_mask: u64,
        cqe_comp_res_format: u8,
        flags: u32,
        cqe_size: u16,
    };
    struct mlx5dv_context {
        version: u8,
        flags: u64,
        comp_mask: u64,
        max_compressed = "cqe_comp_caps.max_num": u32,
        compressed_formats = "cqe_comp_caps.supported_format": u32,
    } ">=";
    struct mlx5dv_clock_info {
        nsec: u64,
        last_cycles: u64,
        frac: u64,
        mult: u32,
        shift: u32,
        mask: u64,
    };
    struct mlx5dv_mkey_init_attr {
        pd: *mut ibv_pd,
        create_flags: u32,
        max_entries: u16,
    };
    struct mlx5dv_mkey {
        lkey: u32,
        rkey: u32,
    };
}

c_constants! {
    u64 {
        MLX5DV_OBJ_QP = 1,
        MLX5DV_OBJ_CQ = 1 << 1,
        MLX5DV_OBJ_SRQ = 1 << 2,
        MLX5DV_OBJ_AH = 1 << 5,
        MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1,
        MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE = 1 << 2,
        MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE = 1,
        MLX5DV_QP_INIT_ATTR_MASK_DC = 1 << 1,
        MLX5DV_CONTEXT_MASK_CQE_COMPRESION = 1,
        MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW = 1 << 3,
        MLX5DV_CONTEXT_FLAGS_CQE_V1 = 1,
        MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS = 1 << 7,
    }
    u32 {
        MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_UC = 1 << 1,
        MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_MC = 1 << 2,
        MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 1 << 3,
        MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE = 1 << 4,
        MLX5DV_DCTYPE_DCT = 1,
        MLX5DV_DCTYPE_DCI = 2,
        MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT = 1,
    }
    u8 {
        MLX5DV_CQE_RES_FORMAT_HASH = 1,
        MLX5_CQE_VENDOR_SYNDROME_ODP_PFAULT = 0x93,
    }
}

/// The `ibv_wc_status` that stands for each syndrome of an error CQE.
pub const SYNDROMES: [(u32, Syndrome); 13] = [
    (IBV_WC_LOC_LEN_ERR, Syndrome::LOCAL_LENGTH),
    (IBV_WC_LOC_QP_OP_ERR, Syndrome::LOCAL_QP_OPERATION),
    (IBV_WC_LOC_PROT_ERR, Syndrome::LOCAL_PROTECTION),
    (IBV_WC_WR_FLUSH_ERR, Syndrome::FLUSHED),
    (IBV_WC_MW_BIND_ERR, Syndrome::MW_BIND),
    (IBV_WC_BAD_RESP_ERR, Syndrome::BAD_RESPONSE),
    (IBV_WC_LOC_ACCESS_ERR, Syndrome::LOCAL_ACCESS),
    (IBV_WC_REM_INV_REQ_ERR, Syndrome::REMOTE_INVALID_REQUEST),
    (IBV_WC_REM_ACCESS_ERR, Syndrome::REMOTE_ACCESS),
    (IBV_WC_REM_OP_ERR, Syndrome::REMOTE_OPERATION),
    (IBV_WC_RETRY_EXC_ERR, Syndrome::RETRY_EXCEEDED),
    (IBV_WC_RNR_RETRY_EXC_ERR, Syndrome::RNR_RETRY_EXCEEDED),
    (IBV_WC_REM_ABORT_ERR, Syndrome::REMOTE_ABORTED),
];
