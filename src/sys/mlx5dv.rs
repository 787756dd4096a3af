//! What we use of `<infiniband/mlx5dv.h>`.

#![allow(non_camel_case_types)]

use std::ffi::c_void;

use super::verbs::{ibv_ah, ibv_cq, ibv_qp, ibv_srq};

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
        skipped = "": [u64; 3],
    };
    struct mlx5dv_cq_init_attr {
        comp_mask: u64,
        cqe_comp_res_format: u8,
        flags: u32,
        cqe_size: u16,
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
    }
    u32 {
        MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 1 << 3,
    }
}
