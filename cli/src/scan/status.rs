//! `enum ibv_wc_status`, which most programs print in place of the CQE's syndrome.

use mlx5_hwdefs::Syndrome;

/// Each status in the enum's order: its constant after `IBV_WC_`, its text in libibverbs and, if
/// that differs, in some kernel, and the syndrome from which mlx5 makes it.
const STATUSES: [(&str, &[&str], Option<Syndrome>); 24] = [
    ("SUCCESS", &["success"], None),
    ("LOC_LEN_ERR", &["local length error"], Some(Syndrome::LOCAL_LENGTH)),
    ("LOC_QP_OP_ERR", &["local QP operation error"], Some(Syndrome::LOCAL_QP_OPERATION)),
    ("LOC_EEC_OP_ERR", &["local EE context operation error"], None),
    ("LOC_PROT_ERR", &["local protection error"], Some(Syndrome::LOCAL_PROTECTION)),
    ("WR_FLUSH_ERR", &["Work Request Flushed Error", "WR flushed"], Some(Syndrome::FLUSHED)),
    (
        "MW_BIND_ERR",
        &["memory management operation error", "memory bind operation error"],
        Some(Syndrome::MW_BIND),
    ),
    ("BAD_RESP_ERR", &["bad response error"], Some(Syndrome::BAD_RESPONSE)),
    ("LOC_ACCESS_ERR", &["local access error"], Some(Syndrome::LOCAL_ACCESS)),
    (
        "REM_INV_REQ_ERR",
        &["remote invalid request error", "invalid request error"],
        Some(Syndrome::REMOTE_INVALID_REQUEST),
    ),
    ("REM_ACCESS_ERR", &["remote access error"], Some(Syndrome::REMOTE_ACCESS)),
    ("REM_OP_ERR", &["remote operation error"], Some(Syndrome::REMOTE_OPERATION)),
    ("RETRY_EXC_ERR", &["transport retry counter exceeded"], Some(Syndrome::RETRY_EXCEEDED)),
    ("RNR_RETRY_EXC_ERR", &["RNR retry counter exceeded"], Some(Syndrome::RNR_RETRY_EXCEEDED)),
    ("LOC_RDD_VIOL_ERR", &["local RDD violation error"], None),
    ("REM_INV_RD_REQ_ERR", &["remote invalid RD request"], None),
    ("REM_ABORT_ERR", &["aborted error", "operation aborted"], Some(Syndrome::REMOTE_ABORTED)),
    ("INV_EECN_ERR", &["invalid EE context number"], None),
    ("INV_EEC_STATE_ERR", &["invalid EE context state"], None),
    ("FATAL_ERR", &["fatal error"], None),
    ("RESP_TIMEOUT_ERR", &["response timeout error"], None),
    ("GENERAL_ERR", &["general error"], None),
    ("TM_ERR", &["TM error"], None),
    ("TM_RNDV_INCOMPLETE", &["TM software rendezvous"], None),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Status(pub(super) u8);

impl Status {
    pub(super) const SUCCESS: Self = Self(0);
    const GENERAL: Self = Self(21);

    /// Returns the status that libmlx5 and the kernel report for `syndrome`.
    pub(super) fn of(syndrome: Syndrome) -> Self {
        let at = STATUSES.iter().position(|status| status.2 == Some(syndrome));
        at.map_or(Self::GENERAL, |at| Self(at as u8))
    }

    /// Returns every text of every status.
    pub(super) fn texts() -> impl Iterator<Item = (Self, &'static str)> {
        let all = (0..).zip(STATUSES);
        all.flat_map(|(number, (_, texts, _))| texts.iter().map(move |text| (Self(number), *text)))
    }

    pub(super) fn constant(self) -> Option<String> {
        STATUSES.get(usize::from(self.0)).map(|status| format!("IBV_WC_{}", status.0))
    }

    pub(super) fn text(self) -> Option<&'static str> {
        STATUSES.get(usize::from(self.0)).map(|status| status.1[0])
    }

    pub(super) fn syndrome(self) -> Option<Syndrome> {
        STATUSES.get(usize::from(self.0))?.2
    }
}
