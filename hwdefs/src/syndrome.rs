//! Why a WQE failed.

codes! {
    /// The cause in an error CQE.
    Syndrome {
        /// The message is longer than the receive buffer, or than the port allows.
        LOCAL_LENGTH = 0x01, "local length error";
        /// The WQE is malformed.
        LOCAL_QP_OPERATION = 0x02, "local QP operation error";
        /// A data segment lies outside its key, or the key is wrong.
        LOCAL_PROTECTION = 0x04, "local protection error";
        /// The QP had failed before this WQE ran.
        FLUSHED = 0x05, "work request flushed";
        /// A memory window could not be bound.
        MW_BIND = 0x06, "memory window bind error";
        /// The responder's answer made no sense.
        BAD_RESPONSE = 0x10, "bad response";
        /// An incoming write with immediate violated the access flags of local memory.
        LOCAL_ACCESS = 0x11, "local access error";
        /// The responder found the request invalid.
        REMOTE_INVALID_REQUEST = 0x12, "remote invalid request";
        /// The responder refused the key, the range or the kind of access.
        REMOTE_ACCESS = 0x13, "remote access error";
        /// The responder failed on its own side.
        REMOTE_OPERATION = 0x14, "remote operation error";
        /// The responder never answered.
        RETRY_EXCEEDED = 0x15, "transport retries exceeded";
        /// The responder never posted a receive.
        RNR_RETRY_EXCEEDED = 0x16, "RNR retries exceeded";
        /// The requester gave the operation up.
        REMOTE_ABORTED = 0x22, "remote abort";
    }
}
