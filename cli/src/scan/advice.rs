//! What each syndrome means, and what to try. A dump may be any program's, so the words are verbs'.

use mlx5_hwdefs::Syndrome;

/// Returns the likely cause and its fix.
pub(super) fn on(syndrome: Option<Syndrome>, is_responder: Option<bool>) -> [&'static str; 2] {
    let Some(syndrome) = syndrome else {
        return [
            "the device or its driver failed, or gave a syndrome for which verbs has no status",
            "look in the kernel's log for a firmware error, a reset or a dump of the CQE",
        ];
    };
    match syndrome {
        Syndrome::LOCAL_LENGTH if is_responder.is_none() => [
            "a message is longer than the receive that it took, or a send than the port allows",
            "post larger receives, or split the message; a datagram needs 40 bytes more than its payload",
        ],
        Syndrome::LOCAL_LENGTH if is_responder == Some(true) => [
            "the message is longer than the receive that it took",
            "post larger receives; a datagram needs 40 bytes more than its payload",
        ],
        Syndrome::LOCAL_LENGTH => [
            "the message is longer than the port allows, or a frame's inline header is too short",
            "split the message, and look for a data segment of length 0, which means 2 GiB",
        ],
        Syndrome::LOCAL_QP_OPERATION => [
            "the WQE is malformed, or its operation does not suit the QP",
            "check its opcode and sizes, and that no two threads post to the QP at once",
        ],
        Syndrome::LOCAL_PROTECTION => [
            "a local buffer is outside its region, or its lkey is stale or of another domain",
            "check each address, length and lkey, and keep the region until the request completes; \
             a receive or a read needs local write access",
        ],
        Syndrome::FLUSHED => [
            "the QP had already failed or been stopped, so this is only a consequence",
            "find this QP's first error, or its asynchronous event, earlier in the log",
        ],
        Syndrome::MW_BIND => [
            "the window or key is bound already, or asks for more than its region allows",
            "invalidate it first, and register the region with the right to bind windows",
        ],
        Syndrome::BAD_RESPONSE => [
            "the two ends disagree about the connection",
            "check that their MTUs and PSNs agree, and that neither was reset alone",
        ],
        Syndrome::LOCAL_ACCESS => [
            "the peer's write with immediate had a wrong rkey, or lay outside the region or its access flags",
            "check the address and rkey that the peer was given, and allow remote writes",
        ],
        Syndrome::REMOTE_INVALID_REQUEST => [
            "the peer's receive is too small, its QP forbids the operation, or an atomic is misaligned",
            "check the peer's receive sizes, qp_access_flags and max_dest_rd_atomic, and both MTUs",
        ],
        Syndrome::REMOTE_ACCESS => [
            "the peer refused the rkey, the range or the kind of access",
            "check the remote address, length and rkey, the region's remote access flags, and that \
             the peer has not deregistered it or exited",
        ],
        Syndrome::REMOTE_OPERATION => [
            "the peer failed on its own side, usually on a receive with a bad lkey or range",
            "look for the error that the peer logged at the same time",
        ],
        Syndrome::RETRY_EXCEEDED => [
            "the peer never answered: it is gone, failed or not connected yet, or packets are lost",
            "see whether the peer ended first; then check the LID or GID index, the MTU and the \
             link, and on a lossy fabric raise the QP's timeout",
        ],
        Syndrome::RNR_RETRY_EXCEEDED => [
            "the peer had no receive posted",
            "post receives before the sender starts, or set rnr_retry to 7, which retries for ever",
        ],
        Syndrome::REMOTE_ABORTED => [
            "the peer gave the operation up in the middle of a message",
            "look for the error that the peer logged at the same time",
        ],
        _ => [
            "no public source names this syndrome",
            "check that the dump is whole, and look in the kernel's log for a firmware error",
        ],
    }
}
