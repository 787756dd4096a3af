//! The libibverbs objects that can be adopted, or that a `_raw` call returns. The header only
//! declares them, so it needs no other header and the compiler still tells them apart.

#![allow(missing_docs)]

pub struct ibv_ah(());
pub struct ibv_comp_channel(());
pub struct ibv_context(());
pub struct ibv_cq(());
pub struct ibv_mr(());
pub struct ibv_pd(());
pub struct ibv_qp(());
pub struct ibv_srq(());
