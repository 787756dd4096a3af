//! Checks the C declarations against the installed headers, with static assertions in C.

use std::ops::Range;

use memoffset::{offset_of, span_of};
use mlx5_testkit::c::static_assert;

use super::library::CompatPortAttr;
use super::verbs::{AtomicTarget, BindMw, ContextExtension, RdmaTarget, UdTarget};
use super::{Mlx5, Verbs, mlx5dv, verbs};

/// How C spells a type.
pub(super) trait CType {
    fn spelling() -> String;
}

macro_rules! spell {
    ($($type:ty = $spelling:literal,)+) => {
        $(impl CType for $type {
            fn spelling() -> String {
                $spelling.to_owned()
            }
        })+
    };
}

spell! {
    () = "void",
    std::ffi::c_void = "void",
    bool = "bool",
    u8 = "uint8_t",
    u16 = "uint16_t",
    i32 = "int",
    u32 = "uint32_t",
    u64 = "uint64_t",
    usize = "size_t",
    isize = "ssize_t",
    *const verbs::Gid = "const union ibv_gid *",
    CompatPortAttr = "struct _compat_ibv_port_attr",
}

impl<T: CType> CType for *mut T {
    fn spelling() -> String {
        T::spelling() + " *"
    }
}

pub(super) fn field(name: &str, path: &str, span: Range<usize>) -> Option<String> {
    let (offset, size) = (span.start, span.len());
    (!path.is_empty()).then(|| {
        format!("offsetof({name}, {path}) == {offset} && sizeof((({name} *)0)->{path}) == {size}")
    })
}

pub(super) fn prototype(name: &str, result: String, arguments: &[String]) -> String {
    let arguments = if arguments.is_empty() { "void".to_owned() } else { arguments.join(", ") };
    format!("__builtin_types_compatible_p(__typeof__({name}), {result}({arguments}))")
}

/// The unions and the back-to-front struct, which `c_structs!` cannot describe.
fn irregular_claims() -> Vec<String> {
    let mut claims = Vec::new();
    macro_rules! members {
        ($union:ident, $member:literal, $type:ident: $($field:ident)+) => {$(
            let (start, span) = (offset_of!(verbs::ibv_send_wr, $union), span_of!($type, $field));
            let path = concat!($member, ".", stringify!($field));
            claims.extend(field("struct ibv_send_wr", path, start + span.start..start + span.end));
        )+};
    }
    members!(wr, "wr.rdma", RdmaTarget: remote_addr rkey);
    members!(wr, "wr.atomic", AtomicTarget: remote_addr compare_add swap rkey);
    members!(wr, "wr.ud", UdTarget: ah remote_qpn remote_qkey);
    members!(bind_mw, "bind_mw", BindMw: mw rkey bind_info);

    macro_rules! builders {
        ($($field:ident)+) => {$(
            let (start, span) = (offset_of!(verbs::ibv_qp_ex, builders), span_of!(verbs::Builders, $field));
            claims.extend(field("struct ibv_qp_ex", stringify!($field), start + span.start..start + span.end));
        )+};
    }
    builders!(wr_atomic_cmp_swp wr_atomic_fetch_add wr_bind_mw wr_local_inv wr_rdma_read);
    builders!(wr_rdma_write wr_rdma_write_imm wr_send wr_send_imm wr_send_inv wr_set_ud_addr);
    builders!(wr_set_inline_data wr_set_inline_data_list wr_set_sge wr_set_sge_list);

    macro_rules! extension {
        ($($field:ident)+) => {$(
            claims.push(format!(
                "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {}) == {}",
                stringify!($field),
                size_of::<ContextExtension>() - offset_of!(ContextExtension, $field),
            ));
        )+};
    }
    extension!(alloc_parent_domain dealloc_td alloc_td create_cq_ex query_device_ex);
    extension!(alloc_null_mr destroy_wq modify_wq create_wq create_qp_ex);
    extension!(advise_mr ibv_destroy_flow ibv_create_flow create_srq_ex sz);
    claims
}

pub(super) fn assert_claims(header: &str, claims: &[String]) {
    static_assert(header, &[], claims).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn declarations_match_the_installed_headers() {
    let claims = [
        verbs::struct_claims(),
        verbs::constant_claims(),
        mlx5dv::struct_claims(),
        mlx5dv::constant_claims(),
        Verbs::claims(),
        Mlx5::claims(),
        irregular_claims(),
    ];
    assert_claims("infiniband/mlx5dv.h", &claims.concat());
}

#[test]
fn a_wrong_declaration_is_caught() {
    let wrong_field = field("struct ibv_sge", "lkey", 8..12).unwrap();
    let wrong_prototype = prototype("ibv_fork_init", "void".to_owned(), &[]);
    for claim in [wrong_field, wrong_prototype] {
        let errors = static_assert("infiniband/verbs.h", &[], std::slice::from_ref(&claim));
        assert!(errors.unwrap_err().contains("static assertion failed"), "{claim}");
    }
}

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "needs rdma-core for aarch64")]
fn every_symbol_resolves_at_its_pinned_version() {
    let verbs = Verbs::get().unwrap();
    assert!(verbs.ibv_reg_dmabuf_mr.is_some() && verbs.ibv_is_fork_initialized.is_some());
    assert!(verbs.ibv_query_qp_data_in_order.is_some());
    Mlx5::get().unwrap();
}
