//! The structures of the uverbs ABI and of its mlx5 extension, under the kernel's field names.
//!
//! Legacy commands that have a reply start with a `response` pointer, which the ioctl leaves unused.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

macro_rules! structs {
    ($($name:ident [$size:literal] { $($field:ident: $type:ty),+ $(,)? })+) => {$(
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(crate) struct $name { $(pub(crate) $field: $type),+ }
        const _: () = assert!(size_of::<$name>() == $size);
    )+};
}

structs! {
    IoctlHeader[24] {
        length: u16, object_id: u16, method_id: u16, num_attrs: u16, reserved1: u64,
        driver_id: u32, reserved2: u32,
    }
    Attr[16] { attr_id: u16, len: u16, flags: u16, attr_data: u16, data: u64 }
    AsyncEventDesc[16] { element: u64, event_type: u32, reserved: u32 }
    Handle[16] { response: u64, handle: u32, argument: u32 }

    AllocUcontext[32] {
        total_num_bfregs: u32, num_low_latency_bfregs: u32, flags: u32, comp_mask: u32,
        max_cqe_version: u8, reserved: [u8; 7], lib_caps: u64,
    }
    AllocUcontextResp[72] {
        qp_tab_size: u32, bf_reg_size: u32, tot_bfregs: u32, cache_line_size: u32,
        max_sq_desc_sz: u16, max_rq_desc_sz: u16, max_send_wqebb: u32, max_recv_wr: u32,
        max_srq_recv_wr: u32, num_ports: u16, flow_action_flags: u16, comp_mask: u32,
        response_length: u32, cqe_version: u8, cmds_supp_uhw: u8, eth_min_inline: u8,
        clock_info_versions: u8, hca_core_clock_offset: u64, log_uar_size: u32,
        num_uars_per_page: u32, num_dyn_bfregs: u32, dump_fill_mkey: u32,
    }
    QueryDeviceResp[176] {
        fw_ver: u64, node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32,
        max_mr: u32, max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32, absent1: [u32; 2],
        max_mw: u32, absent2: [u32; 2], max_mcast_grp: u32, max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32, max_ah: u32, absent3: [u32; 2],
        max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8, reserved: u32,
    }
    ExQueryDeviceResp[304] {
        base: QueryDeviceResp, comp_mask: u32, response_length: u32, odp_general_caps: u64,
        odp_transport_caps: [u32; 4],
        timestamp_mask: u64, hca_core_clock: u64, device_cap_flags_ex: u64, rss_caps: [u32; 4],
        max_wq_type_rq: u32, raw_packet_caps: u32, tm_caps: [u32; 6], absent: [u64; 2],
        xrc_odp_caps: u32, reserved: u32,
    }
    Mlx5QueryDeviceResp[64] {
        comp_mask: u32, response_length: u32, max_tso: u32, tso_supported_qpts: u32,
        rx_hash_fields_mask: u64, rx_hash_function: [u8; 8],
        cqe_comp_max_num: u32, cqe_comp_supported_format: u32,
        packet_pacing_caps: [u32; 4], support_multi_pkt_send_wqes: u32, flags: u32,
    }
    QueryPort[16] { response: u64, port_num: u8, reserved: [u8; 7] }
    QueryPortResp[40] {
        port_cap_flags: u32, max_msg_sz: u32, bad_pkey_cntr: u32, qkey_viol_cntr: u32,
        gid_tbl_len: u32, pkey_tbl_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8,
        active_mtu: u8, lmc: u8, max_vl_num: u8, sm_sl: u8, subnet_timeout: u8,
        init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8,
        flags: u8, reserved: u8,
    }
    GidEntry[32] { gid: [u8; 16], gid_index: u32, port_num: u32, gid_type: u32, netdev_ifindex: u32 }

    RegMr[40] { response: u64, start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32 }
    ReregMr[48] {
        response: u64, mr_handle: u32, flags: u32, start: u64, length: u64, hca_va: u64,
        pd_handle: u32, access_flags: u32,
    }
    Sge[16] { addr: u64, length: u32, lkey: u32 }
    AllocMw[16] { response: u64, pd_handle: u32, mw_type: u8, reserved: [u8; 3] }
    CreateAh[56] {
        response: u64, user_handle: u64, pd_handle: u32, reserved: u32, dgid: [u8; 16],
        flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, reserved1: u8,
        dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
        reserved2: u8,
    }
    Mlx5CreateAhResp[16] { response_length: u32, dmac: [u8; 6], reserved: [u8; 6] }

    CreateCq[24] { user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32, comp_mask: u32 }
    ExCreateCq[32] { base: CreateCq, flags: u32, reserved: u32 }
    Mlx5CreateCq[32] {
        buf_addr: u64, db_addr: u64, cqe_size: u32, cqe_comp_en: u8, cqe_comp_res_format: u8,
        flags: u16, uar_page_index: u16, reserved: [u8; 6],
    }
    Mlx5ResizeCq[16] { buf_addr: u64, cqe_size: u16, reserved: [u8; 6] }

    SrqAttr[16] { pd_handle: u32, max_wr: u32, max_sge: u32, srq_limit: u32 }
    CreateSrq[32] { response: u64, user_handle: u64, attr: SrqAttr }
    CreateXsrq[48] {
        response: u64, user_handle: u64, srq_type: u32, attr: SrqAttr, max_num_tags: u32,
        xrcd_handle: u32, cq_handle: u32,
    }
    Mlx5CreateSrq[24] { buf_addr: u64, db_addr: u64, flags: u32, reserved: u32 }
    ModifySrq[16] { srq_handle: u32, attr_mask: u32, max_wr: u32, srq_limit: u32 }

    QpCap[20] {
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32,
    }
    CreateQp[48] {
        user_handle: u64, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32,
        srq_handle: u32, cap: QpCap, sq_sig_all: u8, qp_type: u8, is_srq: u8, reserved: u8,
    }
    ExCreateQp[64] {
        base: CreateQp, comp_mask: u32, create_flags: u32, rwq_ind_tbl_handle: u32, source_qpn: u32,
    }
    ExCreateQpResp[40] {
        qp_handle: u32, qpn: u32, cap: QpCap, reserved: u32, comp_mask: u32, response_length: u32,
    }
    Mlx5CreateQp[48] {
        buf_addr: u64, db_addr: u64, sq_wqe_count: u32, rq_wqe_count: u32, rq_wqe_shift: u32,
        flags: u32, uidx: u32, bfreg_index: u32, sq_buf_addr_or_access_key: u64,
    }
    Mlx5CreateQpResp[32] {
        bfreg_index: u32, ece_options: u32, comp_mask: u32, tirn: u32, tisn: u32, rqn: u32,
        sqn: u32, reserved: u32,
    }
    QpDest[32] {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    QpSettings[40] {
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        pkey_index: u16, alt_pkey_index: u16, qp_state: u8, cur_qp_state: u8, path_mtu: u8,
        path_mig_state: u8, en_sqd_async_notify: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, sq_sig_all: u8, reserved: u8,
    }
    ModifyQp[112] { dest: QpDest, alt_dest: QpDest, qp_handle: u32, attr_mask: u32, settings: QpSettings }
    QueryQpResp[128] { dest: QpDest, alt_dest: QpDest, cap: QpCap, settings: QpSettings, reserved: u32 }
    AttachMcast[24] { gid: [u8; 16], qp_handle: u32, mlid: u16, reserved: u16 }
    OpenXrcd[16] { response: u64, fd: i32, oflags: u32 }
    OpenQp[32] {
        response: u64, user_handle: u64, xrcd_handle: u32, qpn: u32, qp_type: u8, reserved: [u8; 7],
    }

    CreateWq[40] {
        comp_mask: u32, wq_type: u32, user_handle: u64, pd_handle: u32, cq_handle: u32, max_wr: u32,
        max_sge: u32, create_flags: u32, reserved: u32,
    }
    Mlx5CreateWq[40] {
        buf_addr: u64, db_addr: u64, rq_wqe_count: u32, rq_wqe_shift: u32, user_index: u32,
        flags: u32, comp_mask: u32, reserved: u32,
    }
    ModifyWq[16] { attr_mask: u32, wq_handle: u32, wq_state: u32, curr_wq_state: u32 }
    Mlx5CreateQpRss[152] {
        rx_hash_fields_mask: u64, rx_hash_function: u8, rx_key_len: u8, reserved: [u8; 6],
        rx_hash_key: [[u8; 8]; 16], comp_mask: u32, flags: u32,
    }

    CreateFlow[24] {
        comp_mask: u32, qp_handle: u32, kind: u32, size: u16, priority: u16, num_of_specs: u8,
        reserved: [u8; 2], port: u8, flags: u32,
    }
    FlowSpec[8] { kind: u32, size: u16, reserved: u16 }
}

const EXTENDED: u64 = 1 << 31;

/// The number of an ioctl method. It lies above those of the legacy commands.
pub(crate) const fn method(object_id: u16, method_id: u16) -> u64 {
    1 << 32 | (object_id as u64) << 16 | method_id as u64
}

/// The method that wraps a legacy command.
pub(crate) const INVOKE_WRITE: u64 = method(0, 0);

/// The legacy commands and the ioctl methods that are served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u64)]
#[allow(dead_code, reason = "commands are read from their numbers")]
pub(crate) enum Command {
    QueryDevice = 1,
    QueryPort = 2,
    AllocPd = 3,
    DeallocPd = 4,
    CreateAh = 5,
    DestroyAh = 8,
    RegMr = 9,
    ReregMr = 11,
    DeregMr = 13,
    AllocMw = 14,
    DeallocMw = 16,
    CreateCompChannel = 17,
    CreateCq = 18,
    ResizeCq = 19,
    DestroyCq = 20,
    CreateQp = 24,
    QueryQp = 25,
    ModifyQp = 26,
    DestroyQp = 27,
    AttachMcast = 30,
    DetachMcast = 31,
    CreateSrq = 32,
    ModifySrq = 33,
    QuerySrq = 34,
    DestroySrq = 35,
    OpenXrcd = 37,
    CloseXrcd = 38,
    CreateXsrq = 39,
    OpenQp = 40,
    ExQueryDevice = EXTENDED | 1,
    ExCreateCq = EXTENDED | 18,
    ExCreateQp = EXTENDED | 24,
    ExModifyQp = EXTENDED | 26,
    CreateFlow = EXTENDED | 50,
    DestroyFlow = EXTENDED | 51,
    CreateWq = EXTENDED | 52,
    ModifyWq = EXTENDED | 53,
    DestroyWq = EXTENDED | 54,
    CreateRwqIndTable = EXTENDED | 55,
    DestroyRwqIndTable = EXTENDED | 56,
    GetContext = method(0, 3),
    QueryGidTable = method(0, 5),
    QueryGidEntry = method(0, 6),
    AdviseMr = method(7, 2),
    RegDmabufMr = method(7, 4),
    AllocAsyncEvent = method(16, 0),
    DevxOther = method(DRIVER_NS, DRIVER_NS),
    DevxQueryEqn = method(DRIVER_NS, DRIVER_NS + 2),
    DevxSubscribeEvent = method(DRIVER_NS, DRIVER_NS + 3),
    DevxCreate = method(DRIVER_NS + 1, DRIVER_NS),
    DevxDestroy = method(DRIVER_NS + 1, DRIVER_NS + 1),
    DevxModify = method(DRIVER_NS + 1, DRIVER_NS + 2),
    DevxQuery = method(DRIVER_NS + 1, DRIVER_NS + 3),
    DevxRegUmem = method(DRIVER_NS + 2, DRIVER_NS),
    DevxDeregUmem = method(DRIVER_NS + 2, DRIVER_NS + 1),
    DevxAllocEventChannel = method(DRIVER_NS + 5, DRIVER_NS),
    AllocUar = method(DRIVER_NS + 8, DRIVER_NS),
    DestroyUar = method(DRIVER_NS + 8, DRIVER_NS + 1),
}

/// The first id that belongs to the driver, among objects, methods and attributes alike.
pub(crate) const DRIVER_NS: u16 = 0x1000;
/// The attributes that carry the mlx5 part of a command and of its reply.
pub(crate) const UHW_IN: u16 = DRIVER_NS;
pub(crate) const UHW_OUT: u16 = DRIVER_NS + 1;
/// The attributes of the method that wraps a legacy command.
pub(crate) const CORE_IN: u16 = 0;
pub(crate) const CORE_OUT: u16 = 1;
pub(crate) const WRITE_CMD: u16 = 2;

/// The code of `ibv_mtu` for a size in bytes.
pub(crate) fn mtu_code(bytes: u32) -> u8 {
    bytes.checked_ilog2().map_or(0, |log| log as u8 - 7)
}
