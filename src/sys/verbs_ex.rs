//! What the offloads use of `<infiniband/verbs.h>`.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_uint, c_void};

use super::verbs::{ibv_context, ibv_cq, ibv_device_attr, ibv_mr, ibv_pd, ibv_srq_attr};

pub type Read<T> = Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>;

c_structs! {
    struct ibv_device_attr_ex {
        orig_attr: ibv_device_attr,
        skipped0 = "": [u64; 4],
        completion_timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        max_tso = "tso_caps.max_tso": u32,
        tso_qp_types = "tso_caps.supported_qpts": u32,
        skipped1 = "": [u32; 13],
        max_rndv_hdr_size = "tm_caps.max_rndv_hdr_size": u32,
        max_num_tags = "tm_caps.max_num_tags": u32,
        tm_flags = "tm_caps.flags": u32,
        max_tm_ops = "tm_caps.max_ops": u32,
        max_tm_sge = "tm_caps.max_sge": u32,
    } ">=";
    struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: c_uint,
        pd: *mut ibv_pd,
        xrcd: *mut c_void,
        cq: *mut ibv_cq,
        max_num_tags = "tm_cap.max_num_tags": u32,
        max_ops = "tm_cap.max_ops": u32,
    };
    struct ibv_cq_ex {
        context: *mut ibv_context,
        skipped0 = "": [*mut c_void; 2],
        skipped1 = "": [u32; 2],
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        skipped2 = "": [u32; 3],
        status: c_uint,
        wr_id: u64,
        start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
        next_poll: Read<c_int>,
        end_poll: Read<()>,
        read_opcode: Read<c_uint>,
        read_vendor_err: Read<u32>,
        read_byte_len: Read<u32>,
        read_imm_data: Read<u32>,
        read_qp_num: Read<u32>,
        read_src_qp: Read<u32>,
        read_wc_flags: Read<c_uint>,
        read_slid: Read<u32>,
        read_sl: Read<u8>,
        read_dlid_path_bits: Read<u8>,
        read_completion_ts: Read<u64>,
        skipped3 = "": [usize; 3],
        read_completion_wallclock_ns: Read<u64>,
    } ">=";
    struct ibv_poll_cq_attr {
        comp_mask: u32,
    };
    struct ibv_mw {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        rkey: u32,
    } ">=";
    struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: c_uint,
    };
    struct ibv_flow {
        comp_mask: u32,
        context: *mut ibv_context,
    } ">=";
    struct ibv_flow_attr {
        comp_mask: u32,
        kind = "type": c_uint,
        size: u16,
        priority: u16,
        num_of_specs: u8,
        port: u8,
        flags: u32,
    };
    struct ibv_flow_eth_filter {
        dst_mac: [u8; 6],
        src_mac: [u8; 6],
        ether_type: u16,
        vlan_tag: u16,
    };
    struct ibv_flow_spec_eth {
        kind = "type": c_uint,
        size: u16,
        val: ibv_flow_eth_filter,
        mask: ibv_flow_eth_filter,
    };
    struct ibv_flow_ipv4_filter {
        src_ip: u32,
        dst_ip: u32,
    };
    struct ibv_flow_spec_ipv4 {
        kind = "type": c_uint,
        size: u16,
        val: ibv_flow_ipv4_filter,
        mask: ibv_flow_ipv4_filter,
    };
    struct ibv_flow_ipv6_filter {
        src_ip: [u8; 16],
        dst_ip: [u8; 16],
        flow_label: u32,
        skipped = "": [u8; 4],
    };
    struct ibv_flow_spec_ipv6 {
        kind = "type": c_uint,
        size: u16,
        val: ibv_flow_ipv6_filter,
        mask: ibv_flow_ipv6_filter,
    };
    struct ibv_flow_tcp_udp_filter {
        dst_port: u16,
        src_port: u16,
    };
    struct ibv_flow_spec_tcp_udp {
        kind = "type": c_uint,
        size: u16,
        val: ibv_flow_tcp_udp_filter,
        mask: ibv_flow_tcp_udp_filter,
    };
}

c_constants! {
    c_uint {
        IBV_SRQT_TM = 2,
        IBV_SRQ_INIT_ATTR_TYPE = 1,
        IBV_SRQ_INIT_ATTR_PD = 1 << 1,
        IBV_SRQ_INIT_ATTR_CQ = 1 << 3,
        IBV_SRQ_INIT_ATTR_TM = 1 << 4,
        IBV_TM_CAP_RC = 1,
        IBV_ACCESS_MW_BIND = 1 << 4,
        IBV_DEVICE_MEM_WINDOW_TYPE_2A = 1 << 23,
        IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
        IBV_DEVICE_RAW_IP_CSUM = 1 << 26,
        IBV_MW_TYPE_2 = 2,
        IBV_QPT_RAW_PACKET = 8,
        IBV_QPT_DRIVER = 0xff,
        IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_SEND_IP_CSUM = 1 << 4,
        IBV_WC_RECV = 1 << 7,
        IBV_WC_IP_CSUM_OK = 1 << 2,
        IBV_WC_WITH_INV = 1 << 3,
        IBV_FLOW_ATTR_NORMAL = 0,
        IBV_FLOW_ATTR_ALL_DEFAULT = 1,
        IBV_FLOW_ATTR_SNIFFER = 3,
        IBV_FLOW_SPEC_ETH = 0x20,
        IBV_FLOW_SPEC_IPV4 = 0x30,
        IBV_FLOW_SPEC_IPV6 = 0x31,
        IBV_FLOW_SPEC_TCP = 0x40,
        IBV_FLOW_SPEC_UDP = 0x41,
    }
    u64 {
        IBV_WC_STANDARD_FLAGS = 0x7f,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK = 1 << 11,
    }
}
