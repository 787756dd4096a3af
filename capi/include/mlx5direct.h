/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* Generated from capi/src by `make header`. Do not edit. */

/*
 * mlx5-direct: a userspace driver for ConnectX (mlx5) RDMA cards, with a fallback to verbs.
 *
 * Results.   An `int` is 0 or a count on success, and a negative MLX5D_ERR_* on failure. Then
 *            mlx5d_last_error has the cause, and no output has been written. No call unwinds.
 * Pointers.  A null pointer is refused unless the comment allows it; an array of no entries may
 *            always be null. Any other pointer must be aligned and valid. The library keeps none,
 *            but for adopted objects and the memory that is registered or posted. An output may
 *            not overlap an input. Initialise every field of an input, even one that is ignored.
 * Lifetimes. A handle keeps alive what it was made from, so handles can be destroyed in any order,
 *            each once. Destroying a null handle does nothing, and its `_raw` call returns null. What
 *            a `_raw` or `_fd` call returns is the handle's, and lasts as long as the handle does.
 * Threads.   Any threads may use a device, PD, MR or destination at once. An SRQ, CQ, channel, DC
 *            target or half of a QP (see struct mlx5d_qp) may be in one call at a time, from any
 *            thread; the library takes no lock for that. So one thread may post sends, a second
 *            post receives, and a third poll. As an exception, a QP or an SRQ may be made on a CQ
 *            that is being polled. No call is safe in a signal handler, and none may be left by
 *            longjmp or pthread_cancel. A thread that is to be cancelled must sleep in poll(2) on
 *            an `_fd`, and have cancellation disabled in our calls.
 * Adoption.  An `_adopt` call takes a libibverbs object and never destroys it. The object must
 *            outlive the handle and all that is made from it.
 * Time-outs. They are in milliseconds. A negative one never ends.
 * Growth.    A program runs on every later libmlx5direct.so.1. Options, infos and counters grow at
 *            their ends, which is why their size is passed. Other structs keep their size. Expect
 *            new codes.
 */

#ifndef MLX5DIRECT_H
#define MLX5DIRECT_H

#include <stddef.h>
#include <stdint.h>

// The revision of this interface. It rises with each addition; nothing is changed or removed.
#define MLX5D_API_VERSION 4

// An argument is null or out of range, or does not fit with another.
#define MLX5D_ERR_INVALID -1

// The queue, or a CQ with credits, is full. Ring, poll and try again.
#define MLX5D_ERR_FULL -2

// The batch does not fit, and no completion is due that would make room. Split it, or drain.
#define MLX5D_ERR_BATCH_TOO_LONG -3

// There is more inline data than the QP's max_inline.
#define MLX5D_ERR_INLINE_TOO_LONG -4

// The list has more entries than the queue was made for.
#define MLX5D_ERR_TOO_MANY_SGES -5

// The message is longer than the port carries, or a datagram longer than the MTU.
#define MLX5D_ERR_MESSAGE_TOO_LONG -6

// The QP is not in the state that the call needs.
#define MLX5D_ERR_WRONG_STATE -7

// The QP has failed.
#define MLX5D_ERR_FAILED -8

// The device, the back end, the transport or this release lacks the feature.
#define MLX5D_ERR_UNSUPPORTED -9

// More was asked for than the device or a CQ allows.
#define MLX5D_ERR_LIMIT -10

// Memory could not be pinned, usually because of RLIMIT_MEMLOCK.
#define MLX5D_ERR_NO_MEMORY -11

// There is no such device, port or GID.
#define MLX5D_ERR_NOT_FOUND -12

// The port is not active.
#define MLX5D_ERR_PORT_DOWN -13

// libibverbs or libmlx5 is not installed, or is too old.
#define MLX5D_ERR_MISSING_LIBRARY -14

// A wait ran out of time.
#define MLX5D_ERR_TIMED_OUT -15

// The kernel or the device refused. The message has the errno.
#define MLX5D_ERR_OS -16

// A bug in this library. Do not use the call's handles again.
#define MLX5D_ERR_INTERNAL -17

// Room for any address as bytes.
#define MLX5D_ADDRESS_BYTES 128

// Leaves the back end to MLX5_DIRECT_BACKEND in the environment, and without that to the device.
#define MLX5D_BACKEND_AUTO 0

// WQEs go straight into an mlx5 device's rings.
#define MLX5D_BACKEND_DIRECT 1

// Requests go through libibverbs, on any InfiniBand or RoCE device.
#define MLX5D_BACKEND_VERBS 2

// The capability of atomics. A device that replies big-endian has it, but refuses them from C.
#define MLX5D_CAP_ATOMICS 1

// The capability of UC QPs.
#define MLX5D_CAP_UC 2

// The capability of DC initiators and targets. Only the direct back end has it.
#define MLX5D_CAP_DC 3

// The capability of registering a dma-buf.
#define MLX5D_CAP_DMABUF 4

// MLX5D_ACCESS_ON_DEMAND, for RC's sends, receives, WRITEs and READs. Since version 4.
#define MLX5D_CAP_ON_DEMAND_PAGING 5

// Multicast groups. Since version 4.
#define MLX5D_CAP_MULTICAST 6

// An event with no kind of its own. Treat a kind that you do not know as this.
#define MLX5D_EVENT_OTHER 0

// The device has failed. Destroy everything made from it, and open it again.
#define MLX5D_EVENT_DEVICE_FAILED 1

// The port became active.
#define MLX5D_EVENT_PORT_ACTIVE 2

// The port lost its link.
#define MLX5D_EVENT_PORT_DOWN 3

// The port's LID, GIDs, P_Keys or subnet manager changed, so addresses may be stale.
#define MLX5D_EVENT_PORT_CHANGED 4

// The QP failed outside any completion, as when its peer violates an rkey's access flags.
#define MLX5D_EVENT_QP_FAILED 5

// A CQ or an SRQ has failed.
#define MLX5D_EVENT_QUEUE_FAILED 6

// The device may write the MR. Writable memory gets this unasked. The bits are IBV_ACCESS_*'s.
#define MLX5D_ACCESS_LOCAL_WRITE 1

// Peers may write the MR.
#define MLX5D_ACCESS_REMOTE_WRITE 2

// Peers may read the MR.
#define MLX5D_ACCESS_REMOTE_READ 4

// Peers may run atomics on the MR.
#define MLX5D_ACCESS_REMOTE_ATOMIC 8

// On-demand paging: nothing is pinned, and the MR follows whatever is mapped at its addresses.
// Since version 4.
#define MLX5D_ACCESS_ON_DEMAND 64

// The device may reorder its writes to the MR. The flag is dropped if the device refuses it.
#define MLX5D_ACCESS_RELAXED_ORDERING (1 << 20)

// The request succeeded. The statuses are IBV_WC_*'s.
#define MLX5D_WC_SUCCESS 0

// The message is longer than the receive.
#define MLX5D_WC_LOC_LEN_ERR 1

// The device found the request malformed.
#define MLX5D_WC_LOC_QP_OP_ERR 2

// A local key is wrong, or the range lies outside it.
#define MLX5D_WC_LOC_PROT_ERR 4

// The QP had failed or was stopped. The cause is elsewhere: see mlx5d_qp_check.
#define MLX5D_WC_WR_FLUSH_ERR 5

// A memory window could not be bound.
#define MLX5D_WC_MW_BIND_ERR 6

// The responder's answer made no sense.
#define MLX5D_WC_BAD_RESP_ERR 7

// An incoming write with immediate violated the access flags of local memory.
#define MLX5D_WC_LOC_ACCESS_ERR 8

// The responder found the request invalid.
#define MLX5D_WC_REM_INV_REQ_ERR 9

// The responder refused the key, the range or the kind of access.
#define MLX5D_WC_REM_ACCESS_ERR 10

// The responder failed on its own side.
#define MLX5D_WC_REM_OP_ERR 11

// The responder never answered.
#define MLX5D_WC_RETRY_EXC_ERR 12

// The responder never posted a receive.
#define MLX5D_WC_RNR_RETRY_EXC_ERR 13

// The peer gave the operation up.
#define MLX5D_WC_REM_ABORT_ERR 16

// Any other failure.
#define MLX5D_WC_GENERAL_ERR 21

// A SEND has completed. The opcodes are IBV_WC_*'s too.
#define MLX5D_WC_SEND 0

// A WRITE has completed.
#define MLX5D_WC_RDMA_WRITE 1

// A READ has completed.
#define MLX5D_WC_RDMA_READ 2

// A compare-and-swap has completed.
#define MLX5D_WC_COMP_SWAP 3

// A fetch-and-add has completed.
#define MLX5D_WC_FETCH_ADD 4

// A receive took a SEND, or failed.
#define MLX5D_WC_RECV 128

// A WRITE with immediate consumed a receive.
#define MLX5D_WC_RECV_RDMA_WITH_IMM 129

// In `wc_flags`: the first 40 bytes of the datagram's buffer hold a GRH.
#define MLX5D_WC_GRH 1

// In `wc_flags`: the message had an immediate.
#define MLX5D_WC_WITH_IMM 2

// Any completion wakes a waiting thread.
#define MLX5D_WAKE_ANY 0

// Only a failure, or the receive of a message with MLX5D_SEND_SOLICITED, wakes a waiting thread.
#define MLX5D_WAKE_SOLICITED 1

// The QP takes receives, and waits to be connected.
#define MLX5D_QP_UNCONNECTED 1

// The QP takes all requests.
#define MLX5D_QP_READY 2

// A completion reported an error, or the QP was aborted. It takes nothing until it is reset.
#define MLX5D_QP_FAILED 3

// Reliable connected: every opcode, acknowledged and in order.
#define MLX5D_RC 2

// Unreliable connected: sends and writes, which may be lost.
#define MLX5D_UC 3

// Unreliable datagram: sends of one packet to any destination, which may be lost.
#define MLX5D_UD 4

// A DC initiator: all that RC has, to any number of DC targets. It takes no receives.
#define MLX5D_DC 255

// The `qpn` in the address of a multicast group. Since version 4.
#define MLX5D_MULTICAST_QPN 16777215

// Writes the data to `remote_addr`. The opcodes are IBV_WR_*'s.
#define MLX5D_WR_RDMA_WRITE 0

// Writes the data, and consumes a receive at the peer, which gets `imm_data`.
#define MLX5D_WR_RDMA_WRITE_WITH_IMM 1

// Sends the data into the peer's next receive.
#define MLX5D_WR_SEND 2

// Sends the data, with `imm_data`.
#define MLX5D_WR_SEND_WITH_IMM 3

// Reads from `remote_addr` into the data.
#define MLX5D_WR_RDMA_READ 4

// Stores `swap` in the aligned 8 bytes at `remote_addr` if they hold `compare_add`. The data, one
// range of 8 bytes, gets the old value. A device that replies big-endian refuses atomics.
#define MLX5D_WR_ATOMIC_CMP_AND_SWP 5

// Adds `compare_add` to the aligned 8 bytes at `remote_addr`. The data gets the old value.
#define MLX5D_WR_ATOMIC_FETCH_AND_ADD 6

// Holds the request back until the READs and atomics before it are done. The flags are IBV_SEND_*'s.
#define MLX5D_SEND_FENCE 1

// Asks for a completion on success. No request needs it for the queue's sake: the library signals
// one in every half of the depth by itself, and hides those completions.
#define MLX5D_SEND_SIGNALED 2

// On a send or a write, wakes a peer that sleeps with MLX5D_WAKE_SOLICITED.
#define MLX5D_SEND_SOLICITED 4

// Copies a send's or a write's data during the call, from up to 32 ranges of any memory. It needs
// no key, and the list is not held to `send_sges`.
#define MLX5D_SEND_INLINE 8

// A whole message is written in order. The bits are IBV_QUERY_QP_DATA_IN_ORDER_*'s.
#define MLX5D_IN_ORDER_WHOLE_MSG 1

// Each aligned block of 128 bytes is written in order.
#define MLX5D_IN_ORDER_ALIGNED_128_BYTES 2

struct ibv_ah;

struct ibv_comp_channel;

struct ibv_context;

struct ibv_cq;

struct ibv_mr;

struct ibv_pd;

struct ibv_qp;

struct ibv_srq;

// A completion channel (`ibv_comp_channel`): what one thread sleeps on, for any number of CQs.
struct mlx5d_channel;

// A completion queue (`ibv_cq`), for any number of queues. It cannot overrun unless `unchecked`.
struct mlx5d_cq;

// The receiving end of DC.
struct mlx5d_dct;

// An address handle (`ibv_ah`) with its remote QP: where a datagram or a DC request goes. Any QP
// of the same transport, PD and port can use it.
struct mlx5d_destination;

// An open RDMA device: an `ibv_context`.
struct mlx5d_device;

// A memory region: an `ibv_mr`.
struct mlx5d_mr;

// A protection domain (`ibv_pd`): the scope of keys and destinations.
struct mlx5d_pd;

// A queue pair (`ibv_qp`): a send queue and a receive queue, which two threads may use at once.
//
// mlx5d_qp_receive, mlx5d_qp_refill and mlx5d_qp_recv_counters use its receive half. mlx5d_qp_query,
// mlx5d_qp_reset and mlx5d_qp_destroy use both halves. Every other call uses its send half.
struct mlx5d_qp;

// A shared receive queue (`ibv_srq`). Its receives complete in any order, all in one CQ.
struct mlx5d_srq;

// Where a QP or a DC target is. Send it to the peer as bytes, or fill one from a handshake of your
// own, with zeros in what does not apply.
struct mlx5d_address {
    // The port's GID; zeros for none.
    uint8_t gid[16];
    // The key of a DC target.
    uint64_t dc_key;
    // The QP's number: 24 bits.
    uint32_t qpn;
    // The PSN of its first packet: 24 bits.
    uint32_t psn;
    // The Q_Key of a UD QP.
    uint32_t qkey;
    // The QP's largest MTU, in bytes. A connection uses the smaller MTU of its two ends.
    uint16_t mtu;
    // The port's LID; 0 on RoCE.
    uint16_t lid;
    // Must be zeros.
    uint64_t reserved[3];
};

// The kernel's name for a device.
struct mlx5d_device_name {
    // Such as "mlx5_0".
    char name[64];
};

// What a device is, and how much it allows.
struct mlx5d_device_info {
    // Such as "mlx5_0".
    char name[64];
    // The firmware's version.
    char firmware[64];
    // Why this back end was chosen, in words.
    char backend_reason[256];
    // The node GUID, in host order.
    uint64_t guid;
    // The largest MR, in bytes.
    uint64_t max_region;
    // MLX5D_BACKEND_DIRECT or MLX5D_BACKEND_VERBS.
    uint32_t backend;
    // The number of ports.
    uint32_t ports;
    // The most QPs.
    uint32_t max_qps;
    // The deepest send or receive queue. Large requests lower it on mlx5.
    uint32_t max_depth;
    // The longest gather or scatter list.
    uint32_t max_sges;
    // The most entries in a CQ.
    uint32_t max_cq_entries;
    // The deepest SRQ; 0 if the device has none.
    uint32_t max_srq_depth;
    // The most READs and atomics that a QP can have on the wire.
    uint32_t max_read_depth;
};

// A port, as it was when queried.
struct mlx5d_port_info {
    // 1 if the port carries traffic, or else 0.
    uint32_t active;
    // 1 for RoCE, and 0 for InfiniBand.
    uint32_t ethernet;
    // The base LID; 0 on RoCE.
    uint32_t lid;
    // The MTU in use, in bytes.
    uint32_t mtu;
    // The longest message, in bytes.
    uint32_t max_message;
    // The index of the GID that a QP takes by default; -1 if it has none.
    int32_t gid_index;
    // The GID at that index.
    uint8_t gid[16];
};

// Something that happened to a device, a port or a queue.
struct mlx5d_event {
    // An MLX5D_EVENT_*.
    uint32_t kind;
    // The number of the port or the QP, or else 0.
    uint32_t number;
    // Zeros.
    uint64_t reserved[3];
    // What happened, in words.
    char text[96];
};

// The settings of a CQ.
struct mlx5d_cq_options {
    // Set by mlx5d_options_init.
    uint32_t size;
    // 1 lets queues of any total depth share the CQ: each request takes an entry when it is posted,
    // or is refused as MLX5D_ERR_FULL. That costs an atomic operation, and posted receives hold
    // entries too. By default each queue reserves its whole depth when it is made.
    uint32_t credits;
    // 64 or 128 bytes. By default MLX5_CQE_SIZE in the environment decides.
    uint32_t cqe_size;
    // 1 lets queues of any total depth share the CQ at no cost, and leaves the accounting to you,
    // as verbs does. The CQEs that are not yet polled must never be more than its entries, or the
    // behaviour is undefined. It rules out `credits`. Default 0. Since revision 2. Count a CQE for:
    // - each receive, each signalled request, and each outstanding request of a QP that fails;
    // - each half of a send queue's depth, since the library signals by itself;
    // - each mlx5d_qp_signal_tail or mlx5d_qp_drain;
    // - each READ and atomic of an adopted QP with `scatter_to_cqe`;
    // - each request of an adopted QP that was created with `sq_sig_all`.
    uint32_t unchecked;
};

// A request that has ended, laid out as `struct ibv_wc`. There is one for each receive, and for
// each send request that was signalled or failed.
struct mlx5d_wc {
    // The request's `wr_id`.
    uint64_t wr_id;
    // MLX5D_WC_SUCCESS, or an MLX5D_WC_*_ERR.
    uint32_t status;
    // What the request was. Unlike in verbs, it is valid after a failure too.
    uint32_t opcode;
    // After a failure, the vendor's own code.
    uint32_t vendor_err;
    // The bytes that were sent, read or received. A received datagram counts 40 more for its GRH.
    uint32_t byte_len;
    // With MLX5D_WC_WITH_IMM, the immediate in network order.
    uint32_t imm_data;
    // The QP's number; 0 for a receive flushed from a destroyed SRQ.
    uint32_t qp_num;
    // A datagram's sending QP.
    uint32_t src_qp;
    // MLX5D_WC_GRH and MLX5D_WC_WITH_IMM.
    uint32_t wc_flags;
    // Always 0.
    uint16_t pkey_index;
    // A datagram's source LID.
    uint16_t slid;
    // A datagram's service level.
    uint8_t sl;
    // The path bits of the LID that a datagram was sent to.
    uint8_t dlid_path_bits;
    // Zero. In verbs it is padding.
    uint16_t reserved;
};

// A QP's state and limits.
struct mlx5d_qp_info {
    // The QP number, as in `qp_num` of its completions.
    uint32_t qpn;
    // An MLX5D_QP_*, as far as polling has shown.
    uint32_t state;
    // The send requests that can be outstanding.
    uint32_t send_depth;
    // The receives that can be posted; 0 with an SRQ.
    uint32_t recv_depth;
    // The longest list of a send request.
    uint32_t send_sges;
    // The longest list of a receive.
    uint32_t recv_sges;
    // The most inline bytes in a request.
    uint32_t max_inline;
    // 1 if the QP has a BlueFlame register, or else 0.
    uint32_t blueflame;
    // The send requests that have been posted and not yet retired by a poll.
    uint32_t send_outstanding;
    // The receives that have been posted and not yet polled.
    uint32_t recv_outstanding;
};

// A range of registered memory, laid out as `struct ibv_sge`. The library touches it only for an
// inline send or with scatter_to_cqe, so it may be a GPU's. One of no bytes is skipped.
struct mlx5d_sge {
    // The address, as it was registered. If the library touches the range, it must be its pointer.
    uint64_t addr;
    // The bytes.
    uint32_t length;
    // The local key, of an `mlx5d_mr` or of any other MR in the same PD.
    uint32_t lkey;
};

// One receive of a refill.
struct mlx5d_recv {
    // Returned in the request's completion.
    uint64_t wr_id;
    // Where the message goes. It may be empty.
    struct mlx5d_sge data;
};

// The settings of an SRQ.
struct mlx5d_srq_options {
    // Set by mlx5d_options_init.
    uint32_t size;
    // The receives that the SRQ can hold. Default 128.
    uint32_t depth;
    // The longest list of a receive. Default 1.
    uint32_t sges;
};

// The settings of a QP or a DC target. Those that its transport lacks are ignored.
struct mlx5d_qp_options {
    // Set by mlx5d_options_init.
    uint32_t size;
    // The send requests that can be outstanding, whatever their size. Default 128.
    uint32_t send_depth;
    // The receives that can be posted, which may be 0. Default 128.
    uint32_t recv_depth;
    // The longest list of a send request. Default 1.
    uint32_t send_sges;
    // The longest list of a receive. Default 1.
    uint32_t recv_sges;
    // The most inline bytes in a request. By default 64, or what the device allows.
    uint32_t max_inline;
    // 1 to copy a lone small request to the device, which is the default unless the QP is adopted.
    // A created QP with 1 gets a register of its own, and not one that it may have to lock. An
    // adopted QP may have 1 only if nothing is posted through verbs to a QP of its thread domain,
    // or, if it has none, to a QP of the context that has none.
    uint32_t blueflame;
    // 1 lets a small message arrive inside its CQE, from where polling copies it, so the CPU must
    // be able to write there. Default 0, or for an adopted QP 1, as in libmlx5.
    uint32_t scatter_to_cqe;
    // The first packet's 24-bit sequence number. By default it is random, and new at each reset.
    uint32_t psn;
    // On UD, the key that datagrams for this QP must carry. Default 0x11111111.
    uint32_t qkey;
    // Waits 4.096 us times 2 to this power for an acknowledgement; 0 is for ever. Default 14.
    uint32_t ack_timeout;
    // How often to resend after that time-out: up to 7. Default 7.
    uint32_t retries;
    // How often to resend when the peer has no receive: up to 6, and 7 for ever. Default 7.
    uint32_t rnr_retries;
    // How long the peer is told to wait for a receive, as `min_rnr_timer` of verbs. Default 12.
    uint32_t rnr_timer;
    // The READs and atomics that may be on the wire. By default 16, or what the device allows.
    uint32_t read_depth;
    // The port, from 1. By default the first that is active.
    uint32_t port;
    // The source GID. By default on Ethernet the best of RoCE v2, and on InfiniBand no GRH.
    uint32_t gid_index;
    // Caps the MTU below the port's, in bytes.
    uint32_t mtu;
    // The SL. Default 0.
    uint32_t service_level;
    // The GRH's traffic class, which on RoCE v2 is DSCP and ECN. Default 0.
    uint32_t traffic_class;
    // The GRH's hop limit. Default 64.
    uint32_t hop_limit;
    // The GRH's flow label. Default 0.
    uint32_t flow_label;
    // The low bits of the source LID. Default 0.
    uint32_t path_bits;
    // The partition. Default 0.
    uint32_t pkey_index;
    // The key of a DC target. By default it is random.
    uint64_t dc_key;
};

// The counters of a send queue, a receive queue or an SRQ. A reset keeps them. They include
// the hidden requests of mlx5d_qp_drain and mlx5d_qp_signal_tail.
struct mlx5d_queue_counters {
    // The requests that were accepted.
    uint64_t posted;
    // The requests that polling has retired, with or without an error.
    uint64_t completed;
    // The requests that failed for a cause of their own.
    uint64_t failed;
    // The requests that were flushed.
    uint64_t flushed;
    // The doorbells, or for receives the updates of the doorbell record.
    uint64_t doorbells;
};

// The counters of a CQ.
struct mlx5d_poll_counters {
    // The CQEs that were consumed.
    uint64_t cqes;
    // CQEs that matched no outstanding request, and were dropped. A healthy device writes none.
    uint64_t strays;
    // The completion events that the channel has read for this CQ.
    uint64_t events;
    // On verbs, the calls to `ibv_poll_cq` that failed.
    uint64_t poll_errors;
};

// A send request. Fields that its opcode and flags do not use are ignored.
struct mlx5d_send {
    // Returned in the request's completion.
    uint64_t wr_id;
    // An MLX5D_WR_*.
    uint16_t opcode;
    // Any of MLX5D_SEND_*.
    uint16_t flags;
    // The entries in `sg_list`, or 0 to use `data`.
    uint32_t num_sge;
    // The local memory, if it is one range. It may be empty.
    struct mlx5d_sge data;
    // The peer's memory, for a write, a READ or an atomic.
    uint64_t remote_addr;
    // The rkey of that memory.
    uint32_t rkey;
    // The immediate, in network order.
    uint32_t imm_data;
    // The local memory, if `num_sge` is not 0.
    const struct mlx5d_sge *sg_list;
    // Where the request goes, on UD and DC.
    const struct mlx5d_destination *destination;
    // What an atomic compares with, or adds.
    uint64_t compare_add;
    // What a compare-and-swap stores.
    uint64_t swap;
    // For opcodes and flags to come.
    uint64_t reserved[2];
};

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The MLX5D_API_VERSION of the library that is running.
uint32_t mlx5d_api_version(void);

// The library's release, such as "0.1.0".
const char *mlx5d_version(void);

// What a code means, as a static string.
const char *mlx5d_strerror(int code);

// The cause and the fix of this thread's last failure, or "" if it has had none. The string lasts
// until the thread's next failure, or its end.
const char *mlx5d_last_error(void);

// Prepares any `struct mlx5d_*_options`: call it with `sizeof`, then assign the fields that you
// want. It stores the size and sets all other bits, which leaves each field at its default.
//
// Null options mean all the defaults. A library that is older than the header refuses options only
// if a field that it does not know has been assigned.
int mlx5d_options_init(void *options, size_t size);

// Writes an address into `size` bytes, with a version and a checksum, and returns the number used.
// The bytes mean the same on any host, and to the Rust API.
int mlx5d_address_to_bytes(const struct mlx5d_address *address, void *bytes, size_t size);

// Reads exactly the bytes that mlx5d_address_to_bytes wrote, and refuses damaged ones.
int mlx5d_address_from_bytes(const void *bytes, size_t size, struct mlx5d_address *address);

// Writes the names of up to `max` RDMA devices of any vendor, and returns the number that there
// are.
int mlx5d_device_list(struct mlx5d_device_name *names, size_t max);

// Opens a device on an MLX5D_BACKEND_*. A null name takes the first that has an active port.
int mlx5d_device_open(const char *name, uint32_t backend, struct mlx5d_device **out);

// Adopts a context.
int mlx5d_device_adopt(struct ibv_context *ibv_context,
                       uint32_t backend,
                       struct mlx5d_device **out);

// Destroys the handle. The device closes after everything made from it.
void mlx5d_device_close(struct mlx5d_device *device);

// Returns the `ibv_context`.
struct ibv_context *mlx5d_device_raw(const struct mlx5d_device *device);

// Fills `info`, whose `sizeof` is `size`. As in every query, fields that the library is too old to
// know become 0.
int mlx5d_device_query(const struct mlx5d_device *device,
                       struct mlx5d_device_info *info,
                       size_t size);

// Fills `info` for a port. The first is 1.
int mlx5d_port_query(const struct mlx5d_device *device,
                     uint32_t port,
                     struct mlx5d_port_info *info,
                     size_t size);

// Returns 1 if the device has an MLX5D_CAP_* on its back end, and 0 if not, or if the library does
// not know that capability. Finding out may need an active port.
int mlx5d_device_has(const struct mlx5d_device *device, uint32_t capability);

// Makes it safe to fork while memory is registered, on Linux before 5.12. Call it before opening
// any device. A child may destroy the handles that it inherits, but not use them.
int mlx5d_prepare_for_fork(void);

// Waits for the next event. Returns 1 if it has filled `event`, and 0 if the time ran out. An
// event needs no acknowledgement. On an adopted context, this competes with its owner for events.
int mlx5d_device_next_event(const struct mlx5d_device *device,
                            int timeout_ms,
                            struct mlx5d_event *event);

// Returns a descriptor that is readable when there is an event. Do not read or close it.
int mlx5d_device_event_fd(const struct mlx5d_device *device);

// Makes a PD.
int mlx5d_pd_create(const struct mlx5d_device *device, struct mlx5d_pd **out);

// Adopts a PD of the device's context.
int mlx5d_pd_adopt(struct ibv_pd *ibv_pd, const struct mlx5d_device *device, struct mlx5d_pd **out);

// Destroys the handle. The PD is freed after everything made from it.
void mlx5d_pd_destroy(struct mlx5d_pd *pd);

// Returns the `ibv_pd`.
struct ibv_pd *mlx5d_pd_raw(const struct mlx5d_pd *pd);

// Registers any address range, such as a GPU's, which must stay mapped until it is deregistered.
// Requests and peers know its first byte as `iova`: usually `addr` itself. A read-only mapping
// takes no flag but MLX5D_ACCESS_REMOTE_READ and MLX5D_ACCESS_RELAXED_ORDERING.
//
// With MLX5D_ACCESS_ON_DEMAND, only what outstanding requests name must be mapped. A null `addr`,
// a `length` of SIZE_MAX and an `iova` of 0 then make an implicit MR, of the whole address space.
//
// An application's own MR needs no adoption, since requests take bare keys.
int mlx5d_mr_register(const struct mlx5d_pd *pd,
                      void *addr,
                      size_t length,
                      uint64_t iova,
                      uint32_t access,
                      struct mlx5d_mr **out);

// Registers `length` bytes of a dma-buf from `offset`, to be known as `iova`.
int mlx5d_mr_register_dmabuf(const struct mlx5d_pd *pd,
                             int fd,
                             uint64_t offset,
                             size_t length,
                             uint64_t iova,
                             uint32_t access,
                             struct mlx5d_mr **out);

// Has the device fault in `length` bytes from `offset` in an on-demand MR, and waits for that, as
// ibv_advise_mr does. The pages must be writable. Since version 4.
int mlx5d_mr_prefetch(const struct mlx5d_mr *mr, size_t offset, size_t length);

// Deregisters an MR, whose keys become invalid at once, so the device fails any later use of them.
//
// As with libmlx5, a poll looks at no key when it copies a small message or reply out of its CQE.
// That happens with `scatter_to_cqe`, on an SRQ and on an adopted QP. So keep the memory of such a
// receive, READ or atomic until its completion has been polled, or its CQ has been destroyed.
void mlx5d_mr_deregister(struct mlx5d_mr *mr);

// The local key; 0 if `mr` is null.
uint32_t mlx5d_mr_lkey(const struct mlx5d_mr *mr);

// The remote key; 0 if `mr` is null.
uint32_t mlx5d_mr_rkey(const struct mlx5d_mr *mr);

// Returns the `ibv_mr`.
struct ibv_mr *mlx5d_mr_raw(const struct mlx5d_mr *mr);

// Makes a CQ for queues whose depths add up to at most `entries`. `channel` may be null.
int mlx5d_cq_create(const struct mlx5d_device *device,
                    size_t entries,
                    const struct mlx5d_channel *channel,
                    const struct mlx5d_cq_options *options,
                    struct mlx5d_cq **out);

// Adopts a CQ that is empty and not compressed. No request that was posted through verbs may still
// complete in it. One in 64 of its entries, and at most 64, is kept back. To sleep on it, adopt its
// channel and pass that, and first acknowledge the events that you have taken.
//
// From now on only this library may poll or arm it, and post to the queues that complete in it.
// Afterwards it can only be destroyed.
int mlx5d_cq_adopt(struct ibv_cq *ibv_cq,
                   const struct mlx5d_device *device,
                   const struct mlx5d_channel *channel,
                   const struct mlx5d_cq_options *options,
                   struct mlx5d_cq **out);

// Destroys a CQ. Queues that still use it can complete nothing more.
void mlx5d_cq_destroy(struct mlx5d_cq *cq);

// Returns the `ibv_cq`. Never poll, arm or resize it through verbs.
struct ibv_cq *mlx5d_cq_raw(const struct mlx5d_cq *cq);

// Writes up to `max` completions, and returns their number. It never waits, and returns at most 64
// at a time, so more may be ready. Polling is also what frees the slots of send and receive
// queues.
int mlx5d_cq_poll(struct mlx5d_cq *cq, struct mlx5d_wc *wc, size_t max);

// Asks for one event on the CQ's channel, for an MLX5D_WAKE_*. Returns 1 if it is safe to sleep,
// and 0 if there is something to poll already, for which no event may come.
int mlx5d_cq_arm(struct mlx5d_cq *cq, uint32_t wake);

// Makes a channel.
int mlx5d_channel_create(const struct mlx5d_device *device, struct mlx5d_channel **out);

// Adopts a completion channel, and makes its descriptor non-blocking. Only this library
// may take events from it.
int mlx5d_channel_adopt(struct ibv_comp_channel *ibv_comp_channel,
                        const struct mlx5d_device *device,
                        struct mlx5d_channel **out);

// Destroys the handle. The channel is freed after its CQs.
void mlx5d_channel_destroy(struct mlx5d_channel *channel);

// Returns the `ibv_comp_channel`.
struct ibv_comp_channel *mlx5d_channel_raw(const struct mlx5d_channel *channel);

// Sleeps until one of `count` CQs of this channel has something to poll, with no lost wake-up.
// Returns 1, or 0 if the time ran out. The poll may still return nothing: some CQEs only free
// slots.
int mlx5d_channel_wait(struct mlx5d_channel *channel,
                       struct mlx5d_cq *const *cqs,
                       size_t count,
                       uint32_t wake,
                       int timeout_ms);

// Returns the descriptor for an event loop of your own. Do not read or close it. When it is
// readable, call mlx5d_channel_acknowledge; then poll and arm each CQ until arming returns 1.
int mlx5d_channel_fd(const struct mlx5d_channel *channel);

// Takes every event that has arrived, without waiting.
int mlx5d_channel_acknowledge(struct mlx5d_channel *channel);

// Stops a QP at once and destroys it. Outstanding requests still come out of its CQs, completed or
// flushed, and until then the memory of receives, READs and atomics must stay.
void mlx5d_qp_destroy(struct mlx5d_qp *qp);

// Returns the `ibv_qp`, for settings such as ECE or the LAG port. Never post to it through verbs.
// Change its state through verbs only if it was adopted.
struct ibv_qp *mlx5d_qp_raw(const struct mlx5d_qp *qp);

// Fills `info`, whose `sizeof` is `size`.
int mlx5d_qp_query(const struct mlx5d_qp *qp, struct mlx5d_qp_info *info, size_t size);

// Writes what a peer needs to reach the QP. A reset changes the PSN, so exchange it again.
int mlx5d_qp_address(const struct mlx5d_qp *qp, struct mlx5d_address *address);

// Connects an RC or UC QP to `peer`, which must connect back before it can receive.
int mlx5d_qp_connect(struct mlx5d_qp *qp, const struct mlx5d_address *peer);

// Returns MLX5D_ERR_FAILED if the QP has failed. Then mlx5d_last_error has the first cause, apart
// from the flushes that followed, and both ends of the path.
int mlx5d_qp_check(const struct mlx5d_qp *qp);

// Stops a QP at once, and leaves it failed. The next polls complete every outstanding request. A
// receive that another thread posts at that very moment may wait for the reset or the destruction.
int mlx5d_qp_abort(struct mlx5d_qp *qp);

// Aborts a QP, and makes it as new. The old requests keep their slots until they have been polled.
int mlx5d_qp_reset(struct mlx5d_qp *qp);

// Rings, and if the newest request is unsignalled adds a hidden one, so that polling will retire
// them all. It is the part of mlx5d_qp_drain for when another thread polls.
int mlx5d_qp_signal_tail(struct mlx5d_qp *qp);

// Rings, and polls the QP's send CQ until no send request is outstanding, signalled or not.
//
// If the CQ has completions, of any QP, the call writes up to `max` and returns their number: call
// it again. Once the queue is empty it returns 0, or MLX5D_ERR_FAILED as mlx5d_qp_check does. If
// neither happens within `timeout_ms`, it returns MLX5D_ERR_TIMED_OUT.
int mlx5d_qp_drain(struct mlx5d_qp *qp,
                   struct mlx5d_cq *cq,
                   struct mlx5d_wc *wc,
                   size_t max,
                   int timeout_ms);

// Posts one receive into a list of `num_sge` ranges, which may be 0. It takes effect at once, and
// the memory is the device's until the completion has been polled. A datagram's payload starts at
// byte 40, after room for its GRH.
int mlx5d_qp_receive(struct mlx5d_qp *qp,
                     uint64_t wr_id,
                     const struct mlx5d_sge *sg_list,
                     size_t num_sge);

// Posts as many of `count` receives as there is room for, from the first on and as one batch, and
// returns their number. On an error it has posted none.
int mlx5d_qp_refill(struct mlx5d_qp *qp, const struct mlx5d_recv *recvs, size_t count);

// Makes an SRQ. The receives of all its QPs complete in `cq`.
int mlx5d_srq_create(const struct mlx5d_pd *pd,
                     const struct mlx5d_cq *cq,
                     const struct mlx5d_srq_options *options,
                     struct mlx5d_srq **out);

// Adopts a shared receive queue of this PD that was never posted to. Its limits are the options', or
// its own where those are smaller. From now on only this library's QPs may use it, and afterwards
// it can only be destroyed.
int mlx5d_srq_adopt(struct ibv_srq *ibv_srq,
                    const struct mlx5d_pd *pd,
                    const struct mlx5d_cq *cq,
                    const struct mlx5d_srq_options *options,
                    struct mlx5d_srq **out);

// Destroys the handle. Its receives are flushed once all its QPs have been destroyed too.
void mlx5d_srq_destroy(struct mlx5d_srq *srq);

// Returns the `ibv_srq`. Never post to it through verbs.
struct ibv_srq *mlx5d_srq_raw(const struct mlx5d_srq *srq);

// As mlx5d_qp_receive.
int mlx5d_srq_receive(struct mlx5d_srq *srq,
                      uint64_t wr_id,
                      const struct mlx5d_sge *sg_list,
                      size_t num_sge);

// As mlx5d_qp_refill.
int mlx5d_srq_refill(struct mlx5d_srq *srq, const struct mlx5d_recv *recvs, size_t count);

// Makes a QP of MLX5D_RC, MLX5D_UC, MLX5D_UD or MLX5D_DC. It takes receives at once. RC and UC send
// once they are connected, and the others at once.
//
// `recv_cq` and `srq` may be null. Receives complete in the SRQ's CQ, `recv_cq` or else `send_cq`.
int mlx5d_qp_create(const struct mlx5d_pd *pd,
                    uint32_t transport,
                    const struct mlx5d_cq *send_cq,
                    const struct mlx5d_cq *recv_cq,
                    const struct mlx5d_srq *srq,
                    const struct mlx5d_qp_options *options,
                    struct mlx5d_qp **out);

// Adopts a QP in RESET, INIT, RTR or RTS. Its PD, CQs and SRQ must have been adopted, and be passed
// here. Its limits are its own, and so is `sq_sig_all`. On mlx5 a QP that verbs has posted to since
// its last reset is refused. It has BlueFlame only with the option `blueflame`.
//
// It must have no signatures and no out-of-order receives, and from now on only this library may
// post to it. You may go on calling ibv_modify_qp, but call mlx5d_qp_reset in place of a move to
// RESET, or beside it. A UD or DC QP in RESET goes to RTS here. One in INIT waits for your calls,
// until its first doorbell or mlx5d_qp_address. If the QP has an SRQ, then between its RTR and this
// call do not poll the SRQ's CQ, nor stop a queue of that CQ. Destroying the handle resets the QP.
int mlx5d_qp_adopt(struct ibv_qp *ibv_qp,
                   const struct mlx5d_pd *pd,
                   uint32_t transport,
                   const struct mlx5d_cq *send_cq,
                   const struct mlx5d_cq *recv_cq,
                   const struct mlx5d_srq *srq,
                   const struct mlx5d_qp_options *options,
                   struct mlx5d_qp **out);

// Makes a DC target, which at once serves any initiator that has its address: sends go to `srq`,
// and the rest to the PD's MRs. It takes the options from `port` on, and `rnr_timer`.
int mlx5d_dct_create(const struct mlx5d_pd *pd,
                     const struct mlx5d_srq *srq,
                     const struct mlx5d_qp_options *options,
                     struct mlx5d_dct **out);

// Destroys a DC target.
void mlx5d_dct_destroy(struct mlx5d_dct *dct);

// Writes what an initiator needs to reach the target, the key included.
int mlx5d_dct_address(const struct mlx5d_dct *dct, struct mlx5d_address *address);

// Returns the `ibv_qp`.
struct ibv_qp *mlx5d_dct_raw(const struct mlx5d_dct *dct);

// Fills `counters`, whose `sizeof` is `size`, from the send queue.
int mlx5d_qp_send_counters(const struct mlx5d_qp *qp,
                           struct mlx5d_queue_counters *counters,
                           size_t size);

// As mlx5d_qp_send_counters, from the receive queue. A QP that has none returns zeros.
int mlx5d_qp_recv_counters(const struct mlx5d_qp *qp,
                           struct mlx5d_queue_counters *counters,
                           size_t size);

// As mlx5d_qp_send_counters, from an SRQ.
int mlx5d_srq_counters(const struct mlx5d_srq *srq,
                       struct mlx5d_queue_counters *counters,
                       size_t size);

// Fills `counters`, whose `sizeof` is `size`. It may not run beside a poll of this CQ.
int mlx5d_cq_counters(const struct mlx5d_cq *cq, struct mlx5d_poll_counters *counters, size_t size);

// Makes a destination for `peer`, on the route of a UD QP or a DC initiator.
int mlx5d_destination_create(const struct mlx5d_qp *qp,
                             const struct mlx5d_address *peer,
                             struct mlx5d_destination **out);

// Adopts an AH of the QP's PD as the way to the QP or DC target `remote_qpn`, and never destroys
// it. `key` is the Q_Key on UD, and the target's key on DC. The AH must stay until the handle has
// been destroyed and its requests have completed. Since version 3.
int mlx5d_destination_adopt(struct ibv_ah *ibv_ah,
                            const struct mlx5d_qp *qp,
                            uint32_t remote_qpn,
                            uint64_t key,
                            struct mlx5d_destination **out);

// Destroys it. Requests to it may still be in flight.
void mlx5d_destination_destroy(struct mlx5d_destination *destination);

// Returns the `ibv_ah`.
struct ibv_ah *mlx5d_destination_raw(const struct mlx5d_destination *destination);

// Has a UD QP receive what is sent to a group, until it is detached or destroyed, as
// ibv_attach_mcast does. This does not join the group in the network. Since version 4.
//
// A group's address has its `gid`, on InfiniBand its `lid`, the `qkey` of its QPs, an `mtu` and
// MLX5D_MULTICAST_QPN. A destination for that address sends to the group.
int mlx5d_qp_attach_multicast(struct mlx5d_qp *qp, const struct mlx5d_address *group);

// Undoes mlx5d_qp_attach_multicast. Since version 4.
int mlx5d_qp_detach_multicast(struct mlx5d_qp *qp, const struct mlx5d_address *group);

// Returns the MLX5D_IN_ORDER_* bits that hold for data which lands at this QP, or a negative code.
// `opcode` is MLX5D_WR_SEND or MLX5D_WR_RDMA_WRITE for a peer's request, or MLX5D_WR_RDMA_READ for
// this QP's own. Ask once the QP is connected, as with `ibv_query_qp_data_in_order`.
//
// With 0, only a completion shows that data has arrived. No bit says anything of two messages, of
// an MR with MLX5D_ACCESS_RELAXED_ORDERING, or of a reader other than the CPU.
int mlx5d_qp_data_in_order(const struct mlx5d_qp *qp, uint16_t opcode);

// As mlx5d_qp_data_in_order, for the requests of initiators.
int mlx5d_dct_data_in_order(const struct mlx5d_dct *dct, uint16_t opcode);

// Writes `count` requests into the send queue, all or none. They leave with the next ring. A batch
// of at most half the queue's depth succeeds once you have polled.
//
// The requests, their lists and inline data may be reused on return. Other memory is the device's
// until that request, or a later one of the QP, has completed.
int mlx5d_qp_post(struct mlx5d_qp *qp, const struct mlx5d_send *sends, size_t count);

// Hands the device every request posted since the last ring, with one doorbell.
int mlx5d_qp_ring(struct mlx5d_qp *qp);

// Posts, and if that succeeds rings, in one call.
int mlx5d_qp_post_ring(struct mlx5d_qp *qp, const struct mlx5d_send *sends, size_t count);

// Returns the number of send requests that the QP has room for now.
int mlx5d_qp_send_free(const struct mlx5d_qp *qp);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* MLX5DIRECT_H */
