//! Failed requests, as values.

use std::fmt;

use mlx5_hwdefs::Syndrome;

use super::Operation;

/// Why a request failed. The names follow `enum ibv_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// The message is longer than the receive buffer, or than the port allows.
    LocalLength,
    /// The device found the WQE malformed.
    LocalQpOperation,
    /// A local key is wrong, or the range or the access lies outside it.
    LocalProtection,
    /// The request never ran, or not to its end, because its QP had failed or was stopped.
    Flushed,
    /// A memory window could not be bound.
    MemoryWindowBind,
    /// The responder's answer made no sense.
    BadResponse,
    /// An incoming write with immediate broke the rights of local memory.
    LocalAccess,
    /// The responder found the request invalid.
    RemoteInvalidRequest,
    /// The responder refused the key, the range or the right.
    RemoteAccess,
    /// The responder failed on its own side.
    RemoteOperation,
    /// The responder never answered.
    RetryExceeded,
    /// The responder never posted a receive.
    RnrRetryExceeded,
    /// The requester gave the operation up.
    RemoteAborted,
    /// Any other failure, or on verbs a request that the provider refused to post.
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

    /// The usual cause, in words.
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
                "the window is bound already, or its range or rights exceed its region's"
            }
            Self::BadResponse => "the two ends disagree about the connection; was one reset alone?",
            Self::LocalAccess => {
                "the peer wrote with a wrong key, or outside the region's range or rights"
            }
            Self::RemoteInvalidRequest => {
                "the peer's receive buffer is too small, its QP forbids the operation, or the MTUs differ"
            }
            Self::RemoteAccess => {
                "the remote key is stale, its region lacks the range or the right, or the DC key is wrong"
            }
            Self::RemoteOperation => "the peer's receive buffer has a bad key or range",
            Self::RetryExceeded => {
                "the peer is gone, failed or not connected yet, or the LID, GID or DC key is wrong"
            }
            Self::RnrRetryExceeded => {
                "the peer had no receive posted; post them earlier, or raise rnr_retries"
            }
            Self::RemoteAborted => "the peer's QP failed in the middle of the message",
            Self::General => "the device or its provider failed; see the kernel's log",
        }
    }
}

/// Stands for a failure that no mlx5 syndrome names.
pub(crate) const GENERAL: Syndrome = Syndrome(0xff);

/// A request that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub(crate) id: u64,
    pub(crate) qpn: u32,
    pub(crate) operation: Operation,
    pub(crate) syndrome: Syndrome,
    pub(crate) vendor_syndrome: u8,
}

impl Failure {
    /// Why it failed.
    pub fn status(&self) -> Status {
        Status::new(self.syndrome)
    }

    /// The id that the request was posted with.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The number of its QP.
    pub fn qpn(&self) -> u32 {
        self.qpn
    }

    /// What it was.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The CQE's syndrome. On verbs, the one that stands for the status.
    pub fn syndrome(&self) -> u8 {
        self.syndrome.0
    }

    /// The vendor's own code, whose meaning is not published.
    pub fn vendor_syndrome(&self) -> u8 {
        self.vendor_syndrome
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, qpn, operation, syndrome, vendor_syndrome } = self;
        write!(
            f,
            "{operation} {id} on QP {qpn:#x} failed: {} (syndrome {:#04x}, vendor {vendor_syndrome:#04x}): {}",
            syndrome.name().unwrap_or("general error"),
            syndrome.0,
            self.status().hint(),
        )
    }
}

impl std::error::Error for Failure {}
