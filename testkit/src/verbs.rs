//! The constants of `verbs.h` that the tests need. A test holds them against the header.

macro_rules! constants {
    ($(mod $module:ident, $prefix:literal { $($name:ident $(as $c:literal)? = $value:expr,)+ })+) => {
        $(pub mod $module {
            $(pub const $name: u64 = $value;)+
        })+

        #[test]
        fn the_constants_are_those_of_the_header() {
            let claims = [$($(
                format!("{}{} == {}", $prefix, [$($c,)? stringify!($name)][0], $module::$name)
            ),+),+];
            crate::c::static_assert("infiniband/verbs.h", &[], &claims).unwrap();
        }
    };
}

constants! {
    mod qp_type, "IBV_QPT_" {
        RC = 2,
        UC = 3,
        UD = 4,
        RAW_PACKET = 8,
        XRC_SEND = 9,
        XRC_RECV = 10,
        DRIVER = 0xff,
    }
    mod access, "IBV_ACCESS_" {
        LOCAL_WRITE = 1,
        REMOTE_WRITE = 2,
        REMOTE_READ = 4,
        REMOTE_ATOMIC = 8,
        ON_DEMAND = 1 << 6,
        RELAXED_ORDERING = 1 << 20,
    }
    mod state, "IBV_QPS_" {
        RESET = 0,
        INIT = 1,
        RTR = 2,
        RTS = 3,
        SQD = 4,
        SQE = 5,
        ERR = 6,
    }
    mod attr, "IBV_QP_" {
        STATE = 1,
        ACCESS_FLAGS = 1 << 3,
        PKEY_INDEX = 1 << 4,
        PORT = 1 << 5,
        QKEY = 1 << 6,
        AV = 1 << 7,
        PATH_MTU = 1 << 8,
        TIMEOUT = 1 << 9,
        RETRY_CNT = 1 << 10,
        RNR_RETRY = 1 << 11,
        RQ_PSN = 1 << 12,
        MAX_QP_RD_ATOMIC = 1 << 13,
        MIN_RNR_TIMER = 1 << 15,
        SQ_PSN = 1 << 16,
        MAX_DEST_RD_ATOMIC = 1 << 17,
        CAP = 1 << 19,
        DEST_QPN = 1 << 20,
    }
    mod op, "IBV_WR_" {
        WRITE as "RDMA_WRITE" = 0,
        WRITE_IMM as "RDMA_WRITE_WITH_IMM" = 1,
        SEND = 2,
        SEND_IMM as "SEND_WITH_IMM" = 3,
        READ as "RDMA_READ" = 4,
        COMPARE_SWAP as "ATOMIC_CMP_AND_SWP" = 5,
        FETCH_ADD as "ATOMIC_FETCH_AND_ADD" = 6,
        LOCAL_INV = 7,
        BIND_MW = 8,
        SEND_WITH_INV = 9,
        TSO = 10,
        DRIVER1 = 11,
    }
    mod flag, "IBV_SEND_" {
        FENCE = 1,
        SIGNALED = 2,
        SOLICITED = 4,
        INLINE = 8,
        IP_CSUM = 16,
    }
    mod status, "IBV_WC_" {
        SUCCESS = 0,
        LOC_LEN_ERR = 1,
        LOC_QP_OP_ERR = 2,
        LOC_PROT_ERR = 4,
        WR_FLUSH_ERR = 5,
        MW_BIND_ERR = 6,
        BAD_RESP_ERR = 7,
        LOC_ACCESS_ERR = 8,
        REM_INV_REQ_ERR = 9,
        REM_ACCESS_ERR = 10,
        REM_OP_ERR = 11,
        RETRY_EXC_ERR = 12,
        RNR_RETRY_EXC_ERR = 13,
    }
    mod event, "IBV_EVENT_" {
        CQ_ERR = 0,
        QP_FATAL = 1,
        QP_REQ_ERR = 2,
        QP_ACCESS_ERR = 3,
        COMM_EST = 4,
        SQ_DRAINED = 5,
        DEVICE_FATAL = 8,
        PORT_ACTIVE = 9,
        PORT_ERR = 10,
        SRQ_LIMIT_REACHED = 15,
        QP_LAST_WQE_REACHED = 16,
        GID_CHANGE = 18,
    }
}

pub use qp_type::{RC, UC, UD};

pub const ALL_ACCESS: u64 =
    access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ | access::REMOTE_ATOMIC;

/// The attributes that `ibv_modify_qp` requires for the transitions to INIT, RTR and RTS.
pub fn required_masks(transport: u64) -> [u64; 3] {
    use attr::*;
    let (init, rts) = (STATE | PKEY_INDEX | PORT, STATE | SQ_PSN);
    let rtr = STATE | AV | PATH_MTU | DEST_QPN | RQ_PSN;
    match transport {
        RC => [
            init | ACCESS_FLAGS,
            rtr | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
            rts | MAX_QP_RD_ATOMIC | RETRY_CNT | RNR_RETRY | TIMEOUT,
        ],
        qp_type::XRC_SEND => [init | ACCESS_FLAGS, rtr, required_masks(RC)[2]],
        qp_type::XRC_RECV => [init | ACCESS_FLAGS, required_masks(RC)[1], rts | TIMEOUT],
        UC => [init | ACCESS_FLAGS, rtr, rts],
        _ => [init | QKEY, STATE, rts],
    }
}
