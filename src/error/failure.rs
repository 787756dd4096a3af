//! Requests that completed with an error.

use mlx5_hwdefs::Syndrome;

use super::operation::Operation;

/// Why a request failed, as `enum ibv_wc_status`.
#[doc(alias = "ibv_wc_status")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// The message is longer than the receive buffer, or than the port allows.
    #[doc(alias = "IBV_WC_LOC_LEN_ERR")]
    LocalLength,
    /// The device found the WQE malformed.
    #[doc(alias = "IBV_WC_LOC_QP_OP_ERR")]
    LocalQpOperation,
    /// An lkey is wrong, or the range or the access lies outside its MR.
    #[doc(alias = "IBV_WC_LOC_PROT_ERR")]
    LocalProtection,
    /// The request did not run to its end, because its QP had failed or was stopped.
    #[doc(alias = "IBV_WC_WR_FLUSH_ERR")]
    Flushed,
    /// A memory window could not be bound.
    #[doc(alias = "IBV_WC_MW_BIND_ERR")]
    MemoryWindowBind,
    /// The responder's reply was invalid.
    #[doc(alias = "IBV_WC_BAD_RESP_ERR")]
    BadResponse,
    /// An incoming write with immediate violated the range or the access flags of a local MR.
    #[doc(alias = "IBV_WC_LOC_ACCESS_ERR")]
    LocalAccess,
    /// The responder found the request invalid.
    #[doc(alias = "IBV_WC_REM_INV_REQ_ERR")]
    RemoteInvalidRequest,
    /// The responder refused the rkey, the range or the kind of access.
    #[doc(alias = "IBV_WC_REM_ACCESS_ERR")]
    RemoteAccess,
    /// The responder had a local error.
    #[doc(alias = "IBV_WC_REM_OP_ERR")]
    RemoteOperation,
    /// The responder never answered.
    #[doc(alias = "IBV_WC_RETRY_EXC_ERR")]
    RetryExceeded,
    /// The responder never posted a receive.
    #[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
    RnrRetryExceeded,
    /// The requester aborted the operation.
    #[doc(alias = "IBV_WC_REM_ABORT_ERR")]
    RemoteAborted,
    /// Any other failure, or on verbs a request that the provider refused to post.
    #[doc(alias = "IBV_WC_GENERAL_ERR")]
    General,
}

impl Status {
    fn new(syndrome: Syndrome) -> Self {
        match syndrome {
            Syndrome::LOCAL_LENGTH => Self::LocalLength,
            Syndrome::LOCAL_QP_OPERATION => Self::LocalQpOperation,
            Syndrome::LOCAL_PROTECTION => Self::LocalProtection,
            Syndrome::FLUSHED => Self::Flushed,
            Syndrome::MW_BIND => Self::MemoryWindowBind,
            Syndrome::BAD_RESPONSE => Self::BadResponse,
            Syndrome::LOCAL_ACCESS => Self::LocalAccess,
            Syndrome::REMOTE_INVALID_REQUEST => Self::RemoteInvalidRequest,
            Syndrome::REMOTE_ACCESS => Self::RemoteAccess,
            Syndrome::REMOTE_OPERATION => Self::RemoteOperation,
            Syndrome::RETRY_EXCEEDED => Self::RetryExceeded,
            Syndrome::RNR_RETRY_EXCEEDED => Self::RnrRetryExceeded,
            Syndrome::REMOTE_ABORTED => Self::RemoteAborted,
            _ => Self::General,
        }
    }

    /// Returns the usual cause of this status, in words.
    pub fn hint(self) -> &'static str {
        match self {
            Self::LocalLength => {
                "the receive buffer is smaller than the message; a datagram needs 40 bytes more"
            }
            Self::LocalQpOperation => {
                "the request does not suit the QP, or something else posts to it"
            }
            Self::LocalProtection => {
                "the local key is stale or of another domain, or the range lies outside its region"
            }
            Self::Flushed => {
                "the QP failed or was stopped earlier; the cause is in another completion or an event"
            }
            Self::MemoryWindowBind => {
                "the window is bound already, or its range or access flags exceed its region's"
            }
            Self::BadResponse => "the two ends disagree about the connection; was one reset alone?",
            Self::LocalAccess => {
                "the peer wrote with a wrong key, or outside the region's range or access flags"
            }
            Self::RemoteInvalidRequest => {
                "the peer's receive buffer is too small, its QP forbids the operation, or the MTUs differ"
            }
            Self::RemoteAccess => {
                "the remote key is stale, its region lacks the range or the access flag, or the DC key is wrong"
            }
            Self::RemoteOperation => "the peer's receive buffer has a bad key or range",
            Self::RetryExceeded => {
                "the peer is gone, failed or not connected yet, or the LID, GID or DC key is wrong"
            }
            Self::RnrRetryExceeded => {
                "the peer had no receive posted; post them earlier, or raise rnr_retries"
            }
            Self::RemoteAborted => {
                "the peer's QP failed in the middle of the message, or an SRQ's receive met a page \
                 fault and can be posted again"
            }
            Self::General => "the device or its provider failed; see the kernel's log",
        }
    }
}

/// The syndrome of a failure that mlx5 has no syndrome for.
pub(crate) const GENERAL: Syndrome = Syndrome(0xff);

/// A request that completed with an error: the `status`, `vendor_err`, `wr_id` and `qp_num` of its
/// `struct ibv_wc`. The message names the usual cause.
///
/// ```
/// use mlx5_direct::{Access, Memory, QpState, Status};
///
/// # mlx5_emulator::Emulator::new().timeout(std::time::Duration::from_secs(60)).enter()?;
/// # let device = mlx5_direct::Device::open_default()?;
/// # let pd = device.protection_domain()?;
/// # let mut cq = device.completion_queue(256)?;
/// # let mut qp = pd.rc(&cq).build()?;
/// # qp.connect(&qp.address())?;
/// # let timeout = std::time::Duration::from_secs(30);
/// let read_only = pd.shared(Memory::zeroed(4096)?, Access::REMOTE_READ)?;
/// qp.write(read_only.remote()).id(7).inline(b"hello")?;
///
/// let failure = qp.drain(&mut cq, timeout, drop).unwrap_err().failure().unwrap();
/// assert_eq!((failure.id(), failure.status()), (7, Status::RemoteAccess));
/// assert_eq!(qp.state(), QpState::Failed); // reset it, and connect it again
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{operation} {id} on QP {qpn:#x} failed: {} (syndrome {:#04x}, vendor {vendor_syndrome:#04x}): {}",
    .syndrome.name().unwrap_or("general error"), .syndrome.0, self.status().hint()
)]
pub struct Failure {
    pub(crate) id: u64,
    pub(crate) qpn: u32,
    pub(crate) operation: Operation,
    pub(crate) syndrome: Syndrome,
    pub(crate) vendor_syndrome: u8,
}

impl Failure {
    /// Returns why the request failed: `status` of `struct ibv_wc`.
    pub fn status(&self) -> Status {
        Status::new(self.syndrome)
    }

    /// Returns the `wr_id` that the request was posted with.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns the number of the request's QP.
    pub fn qpn(&self) -> u32 {
        self.qpn
    }

    /// Returns the kind of request.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// Returns the CQE's syndrome. On verbs, this is the syndrome that matches the status.
    pub fn syndrome(&self) -> u8 {
        self.syndrome.0
    }

    /// Returns the vendor's syndrome (`vendor_err` in verbs), whose meaning is not published.
    #[doc(alias = "vendor_err")]
    pub fn vendor_syndrome(&self) -> u8 {
        self.vendor_syndrome
    }
}
