//! What we use of `<rdma/rdma_cma.h>`.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use libc::{sockaddr, sockaddr_storage};

use super::library::{Loaded, missing};
use super::verbs::{ibv_context, ibv_qp_attr};
use crate::error::Result;

c_structs! {
    struct rdma_event_channel {
        fd: c_int,
    } ">=";
    struct rdma_cm_id {
        verbs: *mut ibv_context,
        skipped0 = "": [usize; 3],
        src = "route.addr.src_storage": sockaddr_storage,
        dst = "route.addr.dst_storage": sockaddr_storage,
        skipped1 = "": [usize; 7],
        ps: c_uint,
        port_num: u8,
    } ">=";
    struct rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    };
    struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: c_uint,
        status: c_int,
        conn = "param.conn": rdma_conn_param,
    } ">=";
}

c_constants! {
    c_uint {
        RDMA_CM_EVENT_ADDR_RESOLVED = 0,
        RDMA_CM_EVENT_ADDR_ERROR = 1,
        RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
        RDMA_CM_EVENT_ROUTE_ERROR = 3,
        RDMA_CM_EVENT_CONNECT_REQUEST = 4,
        RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
        RDMA_CM_EVENT_CONNECT_ERROR = 6,
        RDMA_CM_EVENT_UNREACHABLE = 7,
        RDMA_CM_EVENT_REJECTED = 8,
        RDMA_CM_EVENT_ESTABLISHED = 9,
        RDMA_CM_EVENT_DISCONNECTED = 10,
        RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
        RDMA_PS_TCP = 0x106,
    }
    c_int {
        RDMA_OPTION_ID = 0,
        RDMA_OPTION_ID_TOS = 0,
    }
}

c_library! {
    /// librdmacm.
    struct RdmaCm {
        "RDMACM_1.0" fn rdma_create_event_channel() -> *mut rdma_event_channel;
        "RDMACM_1.0" fn rdma_destroy_event_channel(*mut rdma_event_channel) -> ();
        "RDMACM_1.0" fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, c_uint) -> c_int;
        "RDMACM_1.0" fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        "RDMACM_1.0" fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        "RDMACM_1.0" fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        "RDMACM_1.0" fn rdma_bind_addr(*mut rdma_cm_id, *mut sockaddr) -> c_int;
        "RDMACM_1.0" fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        "RDMACM_1.0" fn rdma_resolve_addr(*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
        "RDMACM_1.0" fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        "RDMACM_1.2" fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        "RDMACM_1.0" fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        "RDMACM_1.2" fn rdma_establish(*mut rdma_cm_id) -> c_int;
        "RDMACM_1.0" fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        "RDMACM_1.0" fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        "RDMACM_1.0" fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
        "RDMACM_1.0" fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        "RDMACM_1.0" fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    } optional {}
}

impl RdmaCm {
    pub(crate) fn get() -> Result<&'static Self> {
        static RDMA_CM: OnceLock<Result<RdmaCm, String>> = OnceLock::new();
        let loaded = RDMA_CM.get_or_init(|| Self::bind(&Loaded::open(c"librdmacm.so.1")?));
        loaded.as_ref().map_err(|why| missing("librdmacm", why, "librdmacm1"))
    }
}

#[cfg(test)]
mod tests {
    use super::super::header_check::{CType, assert_claims};
    use super::*;

    impl CType for sockaddr {
        fn spelling() -> String {
            "struct sockaddr".to_owned()
        }
    }

    impl CType for *const c_void {
        fn spelling() -> String {
            "const void *".to_owned()
        }
    }

    #[test]
    fn declarations_match_the_installed_header() {
        let claims = [struct_claims(), constant_claims(), RdmaCm::claims()];
        assert_claims("rdma/rdma_cma.h", &claims.concat());
    }

    #[test]
    #[cfg_attr(target_arch = "aarch64", ignore = "needs rdma-core for aarch64")]
    fn every_symbol_resolves_at_its_pinned_version() {
        RdmaCm::get().unwrap();
    }
}
