//! The structures of `rdma_user_cm.h`, under the kernel's field names.

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident [$size:literal] { $($field:ident: $type:ty),+ $(,)? })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(super) struct $name { $(pub(super) $field: $type),+ }

        impl Default for $name {
            fn default() -> Self {
                const { assert!(size_of::<Self>() == $size) };
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )+};
}

pub(super) type Sockaddr = [u8; 128];

structs! {
    Header[8] { cmd: u32, in_len: u16, out_len: u16 }
    CreateId[24] { uid: u64, response: u64, ps: u16, qp_type: u8, reserved: [u8; 5] }
    /// Each command that names an ID or a group, takes one number and has a response.
    Question[16] { response: u64, id: u32, argument: u32 }
    /// Each command that names an ID, takes one number and has no response.
    Order[8] { id: u32, argument: u32 }
    Bind[136] { id: u32, addr_size: u16, reserved: u16, addr: Sockaddr }
    ResolveAddr[272] {
        id: u32, timeout_ms: u32, src_size: u16, dst_size: u16, reserved: u32,
        src_addr: Sockaddr, dst_addr: Sockaddr,
    }
    SetOption[24] { optval: u64, id: u32, level: u32, optname: u32, optlen: u32 }
    JoinMcast[152] {
        response: u64, uid: u64, id: u32, addr_size: u16, join_flags: u16, addr: Sockaddr,
    }
    WriteEvent[24] { id: u32, reserved: u32, event: u32, status: i32, arg: u64 }

    ConnParam[272] {
        qp_num: u32, qkey: u32, private_data: [u8; 256], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8,
        rnr_retry_count: u8, valid: u8,
    }
    UdParam[304] {
        qp_num: u32, qkey: u32, ah_attr: AhAttr, private_data: [u8; 256], private_data_len: u8,
        reserved: [u8; 7],
    }
    Connect[288] { conn_param: ConnParam, id: u32, reserved: u32, ece: [u32; 2] }
    Accept[296] { uid: u64, connect: Connect }
    Reject[264] {
        id: u32, private_data_len: u8, reason: u8, reserved: [u8; 2], private_data: [u8; 256],
    }
    EventResp[336] {
        uid: u64, id: u32, event: u32, status: i32, param: [u8; 304], reserved: u32, ece: [u32; 2],
    }

    QueryAddrResp[280] {
        node_guid: U64, port_num: u8, reserved: u8, pkey: U16, src_size: u16, dst_size: u16,
        src_addr: Sockaddr, dst_addr: Sockaddr, ibdev_index: u32, reserved1: u32,
    }
    /// With one path record, in the format of the subnet administrator.
    QueryPathResp[80] {
        num_paths: u32, reserved: u32, flags: u32, reserved1: u32,
        service_id: U64, dgid: [u8; 16], sgid: [u8; 16], dlid: U16, slid: U16,
        flowlabel_hoplimit: U32, tclass: u8, reversible_numpath: u8, pkey: U16, qosclass_sl: U16,
        mtu: u8, rate: u8, packetlifetime: u8, preference: u8, reserved2: [u8; 6],
    }
    AhAttr[32] {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        reserved: u8, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8,
        port_num: u8, reserved1: u8,
    }
    QpAttr[144] {
        qp_attr_mask: u32, qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        ah_attr: AhAttr, alt_ah_attr: AhAttr, cap: [u32; 5], pkey_index: u16, alt_pkey_index: u16,
        en_sqd_async_notify: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, reserved: [u8; 5],
    }

    SockaddrIn[16] { family: u16, port: U16, addr: [u8; 4], zero: [u8; 8] }
    SockaddrIn6[28] { family: u16, port: U16, flowinfo: u32, addr: [u8; 16], scope_id: u32 }
    SockaddrIb[48] {
        family: u16, pkey: U16, flowinfo: u32, addr: [u8; 16], sid: U64, sid_mask: U64,
        scope_id: u64,
    }
}

/// With the values of `rdma_cm_event_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EventType {
    AddrResolved = 0,
    AddrError = 1,
    RouteResolved = 2,
    RouteError = 3,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    MulticastError = 13,
    TimewaitExit = 15,
    User = 18,
    Internal = 19,
}

/// The values of `rdma_port_space`.
pub(super) mod space {
    pub(crate) const IPOIB: u16 = 0x0002;
    pub(crate) const TCP: u16 = 0x0106;
    pub(crate) const UDP: u16 = 0x0111;
    pub(crate) const IB: u16 = 0x013f;
}

/// The values of `ibv_qp_type`.
pub(super) mod qp_type {
    pub(crate) const RC: u8 = 2;
    pub(crate) const UC: u8 = 3;
    pub(crate) const UD: u8 = 4;
    pub(crate) const XRC_SEND: u8 = 9;
    pub(crate) const XRC_RECV: u8 = 10;
}

/// The one partition.
pub(super) const PKEY: U16 = U16::new(0xffff);
/// `RDMA_UDP_QKEY`.
pub(super) const QKEY: u32 = 0x0123_4567;
