// libanyrdma: one RDMA connection API for InfiniBand, RoCE and iWARP.
// SPDX-License-Identifier: MIT OR Apache-2.0
// Generated from the Rust source by generate-header. Edit that source, not this file.
//
// These rules hold for every function.
//
// Results.  A call returns ANYRDMA_OK, or a code that anyrdma_last_error explains. A call that fails
//           leaves its outputs alone, unless it says otherwise.
// Handles.  A handle is a number in a struct, and is passed by value. Zero is none. One that is stale
//           or made up gives ANYRDMA_BAD_HANDLE.
// Pointers. A pointer may be NULL where its function says so, or where its length is 0. Any other NULL
//           gives ANYRDMA_INVALID_INPUT. A pointer that is not NULL must be aligned and valid for its
//           length until the call returns, and a descriptor open. Outputs overlap no other argument.
//           Strings are UTF-8, and end in a NUL.
// Structs.  Start each struct that has a `size` with ANYRDMA_INIT, so that later releases can add
//           fields. In an array, the size of the first counts for all.
// Loans.    What the library lends, you only read. A worker's loans last until its next anyrdma_poll,
//           anyrdma_wait or anyrdma_arm, on any thread. Later releases add fields at their ends.
// Threads.  Any thread may make any call, but not from a signal handler. Calls on one worker take
//           turns: where a function says "the worker's turn", it waits for the call before it.
// Timeouts. They are in milliseconds. 0 looks once, and ANYRDMA_FOREVER never gives up.

#ifndef ANYRDMA_H
#define ANYRDMA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The value of a struct of this type that has its size, and is otherwise zero.
#ifdef __cplusplus
#define ANYRDMA_INIT(type) ([] { type value{}; value.size = sizeof value; return value; }())
#else
#define ANYRDMA_INIT(type) {.size = sizeof(type)}
#endif

// The bit of an anyrdma_feature, in a set of them.
#define ANYRDMA_BIT(feature) (UINT64_C(1) << (feature))

// Reject: the application said no. Every transport can carry this.
#define ANYRDMA_REJECT_CONSUMER 28

// Reject: the ECE options are not acceptable.
#define ANYRDMA_REJECT_VENDOR_OPTION 35

// Side: the end that stands for the one that connects.
#define ANYRDMA_SIDE_ACTIVE 1

// Side: the end that stands for the one that accepts.
#define ANYRDMA_SIDE_PASSIVE 2

// Role: messages are sent from it.
#define ANYRDMA_ROLE_SEND_SOURCE (1 << 0)

// Role: messages are received into it.
#define ANYRDMA_ROLE_RECEIVE (1 << 1)

// Role: this end's WRITEs take their data from it.
#define ANYRDMA_ROLE_WRITE_SOURCE (1 << 2)

// Role: this end's READs land in it. On a kernel iWARP device the peer can then write to all of it
// until it is deregistered, so give this role only to memory that is for nothing else.
#define ANYRDMA_ROLE_READ_SINK (1 << 3)

// Role: the peer may READ it, while it is granted.
#define ANYRDMA_ROLE_READ_SOURCE (1 << 4)

// Role: the peer may WRITE it, while it is granted.
#define ANYRDMA_ROLE_WRITE_TARGET (1 << 5)

// Role: the peer may use atomics on it, while it is granted.
#define ANYRDMA_ROLE_ATOMIC_TARGET (1 << 6)

// The size of an anyrdma_remote in its byte form.
#define ANYRDMA_REMOTE_SIZE 24

// A timeout that never passes. So does any other negative one.
#define ANYRDMA_FOREVER -1

// Event: a peer wants to connect. Accept or reject. It has `info`, as do the next three.
#define ANYRDMA_EVENT_REQUEST 1

// Event: the address is resolved and the queues exist. Connect.
#define ANYRDMA_EVENT_PREPARED 2

// Event: the peer accepted, and your offer asked to review that. Confirm or reject.
#define ANYRDMA_EVENT_REPLY 3

// Event: the connection is live.
#define ANYRDMA_EVENT_CONNECTED 4

// Event: an operation has ended, and its bytes are yours again. If it failed it has `error`, and may
// or may not have taken effect.
#define ANYRDMA_EVENT_COMPLETED 5

// Event: a post that was refused with ANYRDMA_WOULD_BLOCK is worth trying again.
#define ANYRDMA_EVENT_WRITABLE 6

// Event: the last of every connection, after all its completions. `error` is the cause, which for an
// orderly end is ANYRDMA_CLOSED or ANYRDMA_PEER_DISCONNECTED.
#define ANYRDMA_EVENT_ENDED 7

// Event: `listener` has stopped for good, because of `error`.
#define ANYRDMA_EVENT_LISTENER_FAILED 8

// Outcome: a receive has `immediate`.
#define ANYRDMA_OUTCOME_IMMEDIATE (1 << 0)

// Outcome: a receive has `invalidated`.
#define ANYRDMA_OUTCOME_INVALIDATED (1 << 1)

// Outcome: a WRITE with immediate data used the receive up, so `length` bytes went to granted memory.
#define ANYRDMA_OUTCOME_BY_WRITE (1 << 2)

// Outcome: at the end, every operation but the receives had finished.
#define ANYRDMA_OUTCOME_DRAINED (1 << 3)

// Outcome: this end disconnected, and the peer is known to have all that came before, and the farewell.
#define ANYRDMA_OUTCOME_CONFIRMED (1 << 4)

// Operation: sends `local` as one message, which may be empty.
#define ANYRDMA_OPERATION_SEND 1

// Operation: takes one message into `local`, which has at least the connection's receive_size.
#define ANYRDMA_OPERATION_RECEIVE 2

// Operation: writes all of `local` to the start of `remote`.
#define ANYRDMA_OPERATION_WRITE 3

// Operation: reads all of `remote` into the start of `local`.
#define ANYRDMA_OPERATION_READ 4

// Operation: adds `operand` to the first eight bytes of `remote`. With ANYRDMA_POST_COMPARE_SWAP it
// stores `operand` there instead, if they hold `expected`.
#define ANYRDMA_OPERATION_ATOMIC 5

// Operation: opens `local` to the peer for one I/O, in `roles` that it is registered for. This binds a
// memory window where the device has them. The completion has the grant.
#define ANYRDMA_OPERATION_GRANT 6

// Post: a send or a WRITE carries `immediate`. A WRITE then uses up one of the peer's receives.
#define ANYRDMA_POST_IMMEDIATE (1 << 0)

// Post: a send closes the peer's grant that has the key of `remote`.
#define ANYRDMA_POST_INVALIDATE (1 << 1)

// Post: hold it until the READs and atomics that were posted before it have finished.
#define ANYRDMA_POST_FENCE (1 << 2)

// Post: wake a peer that sleeps for solicited events only.
#define ANYRDMA_POST_SOLICITED (1 << 3)

// Post: refuse it with ANYRDMA_WOULD_BLOCK, rather than queue it, while the peer has no receive.
#define ANYRDMA_POST_WITHOUT_WAITING (1 << 4)

// Post: an atomic is a compare-swap.
#define ANYRDMA_POST_COMPARE_SWAP (1 << 5)

// Post: a datagram goes to `peer`, rather than to the service that was looked up.
#define ANYRDMA_POST_TO_PEER (1 << 6)

// Post: use the list `segments` in place of `local`.
#define ANYRDMA_POST_SEGMENTS (1 << 7)

// The token of the receives that the library posts. The 256 highest tokens are the library's.
#define ANYRDMA_TOKEN_RECEIVE 18446744073709551615ull

// In a number of anyrdma_options, where 0 asks for the default, this asks for none.
#define ANYRDMA_NONE 4294967295

// Options: send your bytes and nothing else, as a peer that is not anyrdma may need.
#define ANYRDMA_OPTION_PLAIN (1 << 0)

// Options: refuse a peer that does not negotiate.
#define ANYRDMA_OPTION_REQUIRE_NEGOTIATION (1 << 1)

// Options: sends do not wait for the peer's receives.
#define ANYRDMA_OPTION_NO_CREDITS (1 << 2)

// Options: you post every receive, and the library none.
#define ANYRDMA_OPTION_OWN_RECEIVES (1 << 3)

// Options: carry disconnect data on iWARP, if the peer asks for that too.
#define ANYRDMA_OPTION_EMULATE_DISCONNECT_DATA (1 << 4)

// Options: unreliable datagrams. Connecting looks a service up, and accepting answers.
#define ANYRDMA_OPTION_DATAGRAMS (1 << 5)

// Offer: on connect, stop at ANYRDMA_EVENT_REPLY, to confirm or reject the peer's reply.
#define ANYRDMA_OFFER_REVIEW_REPLY (1 << 0)

// Farewell: send the data even to a plain peer, whose system may discard it.
#define ANYRDMA_FAREWELL_MAY_GO_UNSEEN (1 << 0)

// Something that not every transport, device or peer can do.
typedef enum anyrdma_feature {
    // Private data on disconnect.
    ANYRDMA_FEATURE_DISCONNECT_DATA = 0,
    // Enhanced connection establishment: the handshake carries vendor options.
    ANYRDMA_FEATURE_ECE = 1,
    // The device acts on the ECE options agreed.
    ANYRDMA_FEATURE_ECE_APPLIED = 2,
    // A reject says why.
    ANYRDMA_FEATURE_REJECT_REASON = 3,
    // The active side can reject the passive side's reply.
    ANYRDMA_FEATURE_REJECT_REPLY = 4,
    // Private data arrives with the length it was sent with, and nothing added.
    ANYRDMA_FEATURE_EXACT_LENGTHS = 5,
    // A send waits until the peer has a receive for it.
    ANYRDMA_FEATURE_CREDITS = 6,
    // The transport retries a message that finds no receive, rather than ending the connection.
    ANYRDMA_FEATURE_RECEIVE_RETRY = 7,
    // The passive side can send before it has received. Without this, its operations wait.
    ANYRDMA_FEATURE_PASSIVE_SENDS_FIRST = 8,
    // A silent peer is noticed within a set time.
    ANYRDMA_FEATURE_KEEPALIVE = 9,
    // An operation can wait for the READs posted before it.
    ANYRDMA_FEATURE_FENCE = 10,
    // Four bytes of immediate data on a send or a WRITE.
    ANYRDMA_FEATURE_IMMEDIATE = 11,
    // Fetch-add and compare-swap.
    ANYRDMA_FEATURE_ATOMICS = 12,
    // A grant for one I/O is a memory window rather than a registration.
    ANYRDMA_FEATURE_MEMORY_WINDOWS = 13,
    // A send can close a grant of the peer's.
    ANYRDMA_FEATURE_REMOTE_INVALIDATION = 14,
    // Connections can draw on one queue of receives.
    ANYRDMA_FEATURE_SHARED_RECEIVES = 15,
    // Datagram service lookup, and datagrams.
    ANYRDMA_FEATURE_DATAGRAMS = 16,
    // A datagram lookup carries ECE options.
    ANYRDMA_FEATURE_LOOKUP_ECE = 17,
    // An established TCP socket can become an RDMA connection.
    ANYRDMA_FEATURE_SOCKET_HAND_OVER = 18,
    // The verbs objects of a plain connection can be used directly.
    ANYRDMA_FEATURE_RAW_QUEUES = 19,
    // Four bytes of immediate data on a WRITE. Some iWARP devices have this without
    // ANYRDMA_FEATURE_IMMEDIATE, which includes it.
    ANYRDMA_FEATURE_WRITE_IMMEDIATE = 20,
    // A connection can be made from two descriptions that the application carries.
    ANYRDMA_FEATURE_OUT_OF_BAND = 21,
    // A dma-buf, such as a GPU's memory, can be registered.
    ANYRDMA_FEATURE_DMA_BUF = 22,
    // A registration can let the device reorder its accesses over PCIe.
    ANYRDMA_FEATURE_RELAXED_ORDERING = 23,
} anyrdma_feature;

// How a call went, in the same terms on every transport. Later releases may add codes.
typedef enum anyrdma_result {
    // Success.
    ANYRDMA_OK = 0,
    // A handle is zero, was never given out, or has been freed or has ended.
    ANYRDMA_BAD_HANDLE = 1,
    // A bug in the library. Free the object that the call was on.
    ANYRDMA_PANIC = 2,
    // The transport, the device or the peer cannot do this. Nothing was sent.
    ANYRDMA_UNSUPPORTED = 3,
    // An argument makes no sense: a null pointer or a wrong struct size, say.
    ANYRDMA_INVALID_INPUT = 4,
    // A size or a depth is over its limit.
    ANYRDMA_TOO_LARGE = 5,
    // The connection is not at the step this call belongs to.
    ANYRDMA_INVALID_STATE = 6,
    // A queue is full for now.
    ANYRDMA_WOULD_BLOCK = 7,
    // No device of this transport serves the address.
    ANYRDMA_NO_DEVICE = 8,
    // A device is there, but something stands in the way of using it.
    ANYRDMA_DEVICE_UNUSABLE = 9,
    // The device went away.
    ANYRDMA_DEVICE_REMOVED = 10,
    // The local address went away or moved to another device.
    ANYRDMA_ADDRESS_CHANGED = 11,
    // Something else holds the address and port.
    ANYRDMA_ADDRESS_IN_USE = 12,
    // The system does not allow this.
    ANYRDMA_PERMISSION_DENIED = 13,
    // The process may not lock that much memory.
    ANYRDMA_LOCKED_MEMORY_LIMIT = 14,
    // Memory, descriptors or device resources ran out.
    ANYRDMA_EXHAUSTED = 15,
    // The peer refused the connection. The error has its reason and its data.
    ANYRDMA_REJECTED = 16,
    // The host answered, but nothing listens on the port.
    ANYRDMA_NOBODY_LISTENING = 17,
    // There is no way to the host.
    ANYRDMA_UNREACHABLE = 18,
    // The deadline passed.
    ANYRDMA_TIMED_OUT = 19,
    // The peer does not negotiate, or does not agree to something, and this end requires it.
    ANYRDMA_PEER_INCOMPATIBLE = 20,
    // The peer broke the protocol.
    ANYRDMA_PEER_MISBEHAVED = 21,
    // This end disconnected, aborted or rejected.
    ANYRDMA_CLOSED = 22,
    // The peer disconnected. The error has its data.
    ANYRDMA_PEER_DISCONNECTED = 23,
    // The peer aborted, died or stopped answering.
    ANYRDMA_CONNECTION_LOST = 24,
    // A message found no receive posted.
    ANYRDMA_RECEIVER_NOT_READY = 25,
    // A key, a range or the rights of a one-sided operation were wrong.
    ANYRDMA_ACCESS_DENIED = 26,
    // None of the others.
    ANYRDMA_OTHER = 27,
} anyrdma_result;

// A failure, or the reason that a connection ended. The library lends it.
typedef struct anyrdma_error {
    // What went wrong.
    enum anyrdma_result result;
    // With ANYRDMA_REJECTED, why: ANYRDMA_REJECT_CONSUMER or another InfiniBand reject code.
    uint16_t reject_reason;
    // Whether the same call, or a new connection, may succeed later with nothing changed here.
    bool is_retryable;
    // One line for a person: the step, the transport, the cause and any fix.
    const char *message;
    // The fix by itself, or NULL if none is known.
    const char *fix;
    // The private data of the peer's reject or disconnect.
    const uint8_t *data;
    // Its length.
    size_t data_length;
} anyrdma_error;

// Any number of listeners and connections, on any of several transports, behind one poll and one
// descriptor. Calls start things, and events report how they went. Make one for each busy thread.
typedef struct anyrdma_worker {
    // Opaque.
    uint64_t id;
} anyrdma_worker;

// One of a worker's connections. It lasts until its ANYRDMA_EVENT_ENDED, and is never freed.
typedef struct anyrdma_connection {
    // Opaque. Compare it, or use it as a key.
    uint64_t id;
} anyrdma_connection;

// The scope of memory keys: a peer can use only those of its own connection's domain. It works with
// any worker.
typedef struct anyrdma_domain {
    // Opaque.
    uint64_t id;
} anyrdma_domain;

// A queue of receives that several of a worker's connections draw on.
typedef struct anyrdma_shared_receives {
    // Opaque.
    uint64_t id;
} anyrdma_shared_receives;

// How a listener or a connection is set up. Zero is the default in every field, and the defaults work
// on every device. A value beyond the device is refused, never lowered.
typedef struct anyrdma_options {
    // Set by ANYRDMA_INIT.
    uint32_t size;
    // Any of ANYRDMA_OPTION_*.
    uint32_t flags;
    // The ANYRDMA_BIT of each feature that you cannot do without. Transports and peers that lack one
    // are passed over.
    uint64_t required_features;
    // The protection domain to join. By default each connection has its own.
    struct anyrdma_domain domain;
    // Draw on this queue of receives, and join its domain.
    struct anyrdma_shared_receives shared_receives;
    // The local address to connect from.
    const char *source;
    // The only device to use, by name.
    const char *device;
    // How many requests may wait to be polled for.
    uint32_t backlog;
    // How many requests and connections a listener may have on each of its transports.
    uint32_t max_connections;
    // How many operations other than receives may be unfinished.
    uint32_t send_depth;
    // How many receives may be posted.
    uint32_t receive_depth;
    // The largest message to receive, and so the least size of a receive.
    uint32_t receive_size;
    // Segments in a send, a receive or a WRITE.
    uint32_t segments;
    // The size up to which data is copied into the work request.
    uint32_t inline_data;
    // READs and atomics under way toward the peer.
    uint32_t outbound_reads;
    // READs and atomics of the peer's being served.
    uint32_t inbound_reads;
    // How often an unacknowledged packet is sent again, up to 7.
    uint32_t retry_count;
    // How often the peer retries a message that finds no receive here, up to 7, which means for ever.
    uint32_t receive_retry_count;
    // How long to wait for an acknowledgement, in microseconds.
    uint32_t ack_timeout_us;
    // End the connection when its peer has answered no probe for this long. ANYRDMA_NONE sends no probes.
    uint32_t keepalive_ms;
    // The IP type of service, or the InfiniBand traffic class.
    uint32_t type_of_service;
} anyrdma_options;

// Features, limits and behaviour. The library lends it. Sizes are in bytes, and depths in operations.
typedef struct anyrdma_capabilities {
    // For each anyrdma_feature, NULL if it can be used, and otherwise the reason why not.
    const char *unsupported[64];
    // The ANYRDMA_BIT of each feature that the library supplies, rather than the transport.
    uint64_t emulated;
    // Private data on connect.
    size_t connect_data;
    // Private data on accept.
    size_t accept_data;
    // Private data on reject.
    size_t reject_data;
    // Private data on disconnect.
    size_t disconnect_data;
    // Private data in a datagram lookup.
    size_t lookup_data;
    // Private data in the accept or reject of a datagram lookup.
    size_t lookup_reply_data;
    // A message. On a negotiated connection, the size of the peer's receives.
    size_t message_size;
    // A READ or a WRITE.
    size_t transfer_size;
    // A datagram.
    size_t datagram_size;
    // The option of this name.
    size_t send_depth;
    // The option of this name.
    size_t receive_depth;
    // Pieces of memory in a send, a receive or a WRITE.
    size_t segments;
    // Pieces of memory the device takes in one READ. The library splits a longer list.
    size_t read_segments;
    // READs and atomics under way toward the peer. More wait their turn.
    size_t outbound_reads;
    // READs and atomics of the peer's being served.
    size_t inbound_reads;
    // The protocol has a disconnect message with room for data, whether or not the system lets a
    // program fill it. Where it has none, disconnect data is emulated only if both ends opt in.
    bool has_disconnect_message;
    // A completed send or WRITE has reached the peer's device. Otherwise it has only left this one.
    bool completion_means_delivery;
    // A READ sink is registered with remote-write rights.
    bool read_sink_needs_remote_write;
    // The peer can still write to a READ sink after the READ.
    bool read_sink_stays_open;
    // If both ends have this, using a grant that was dropped leaves the connection open: a READ or
    // an atomic fails by itself, and a WRITE is discarded.
    bool survives_dropped_grants;
    // The driver may add four arbitrary bytes to the private data that it receives. Negotiation
    // removes them.
    bool adds_stray_bytes;
    // The driver does not always tell how many READs the peer serves, so outbound_reads must be
    // chosen no higher than the peer's inbound_reads.
    bool hides_read_depths;
    // The device takes immediate data and serves atomics, but sends either only to a peer that
    // negotiates and has it too. So a plain connection lacks those features.
    bool negotiates_extensions;
} anyrdma_capabilities;

// One port of one device. A userspace transport has a single one. The library lends it.
typedef struct anyrdma_device {
    // The next in the list, or NULL.
    const struct anyrdma_device *next;
    // The transport that drives it, such as "roce".
    const char *transport;
    // Its name, such as "mlx5_0".
    const char *name;
    // Why it cannot be used, with the fix; or NULL.
    const struct anyrdma_error *problem;
    // What a connection with your options can do on it, if the peer has the same ones.
    const struct anyrdma_capabilities *capabilities;
    // The port, counted from 1.
    uint8_t port;
} anyrdma_device;

// One of a worker's listeners.
typedef struct anyrdma_listener {
    // Opaque.
    uint64_t id;
} anyrdma_listener;

// Enhanced connection establishment. A vendor of 0 means none, or in an offer, the device's own.
typedef struct anyrdma_ece {
    // The vendor's IEEE identifier, of 24 bits.
    uint32_t vendor;
    // Bits that the vendor defines.
    uint32_t options;
} anyrdma_ece;

// What goes with a connect, an accept or a description.
typedef struct anyrdma_offer {
    // Set by ANYRDMA_INIT.
    uint32_t size;
    // Any of ANYRDMA_OFFER_*.
    uint32_t flags;
    // On connect, the ECE options wanted. On accept, those of them that are granted.
    struct anyrdma_ece ece;
    // On accepting a datagram lookup: answer with this live endpoint, rather than a new one.
    struct anyrdma_connection endpoint;
    // Private data. 44 bytes fit everywhere, and anyrdma_capabilities has each limit.
    const void *data;
    // Its length.
    size_t data_length;
} anyrdma_offer;

// What is known of a connection at one step of its life. The library lends it.
typedef struct anyrdma_info {
    // Its handle. A client's is of no use.
    struct anyrdma_connection connection;
    // The listener that took its request, or zero.
    struct anyrdma_listener listener;
    // Where its memory is registered, or zero until it is prepared. This handle is the connection's,
    // and lasts as long as that does.
    struct anyrdma_domain domain;
    // The transport that it runs on.
    const char *transport;
    // The name of its device.
    const char *device;
    // This end's address.
    const char *local;
    // The other end's address.
    const char *peer;
    // What the two ends agreed. Until the peer is heard from, what this end hopes for.
    const struct anyrdma_capabilities *capabilities;
    // The private data of the peer's request or reply. Without ANYRDMA_FEATURE_EXACT_LENGTHS it is
    // padded with zeros.
    const uint8_t *data;
    // Its length.
    size_t data_length;
    // The ECE options that the peer offered or granted.
    struct anyrdma_ece ece;
    // Once prepared, the value in force for the option of this name. So are the next six.
    size_t send_depth;
    size_t receive_depth;
    size_t receive_size;
    size_t segments;
    size_t inline_data;
    size_t outbound_reads;
    size_t inbound_reads;
    // The port of its device.
    uint8_t port;
    // Whether the peer has been heard from, and negotiates.
    bool is_negotiated;
} anyrdma_info;

// What goes with a disconnect.
typedef struct anyrdma_farewell {
    // Set by ANYRDMA_INIT.
    uint32_t size;
    // Any of ANYRDMA_FAREWELL_*.
    uint32_t flags;
    // Private data. Any at all needs ANYRDMA_FEATURE_DISCONNECT_DATA.
    const void *data;
    // Its length.
    size_t data_length;
} anyrdma_farewell;

// What programs that are written to verbs exchange, and give to ibv_modify_qp.
typedef struct anyrdma_queue_pair {
    // Set by ANYRDMA_INIT.
    uint32_t size;
    // The queue pair's number.
    uint32_t number;
    // The sequence number of the first packet that it sends.
    uint32_t sequence;
    // Its port's LID, on InfiniBand.
    uint16_t lid;
    // The path MTU, in bytes.
    uint16_t mtu;
    // Its port's GID.
    uint8_t gid[16];
    // Its ECE options.
    struct anyrdma_ece ece;
} anyrdma_queue_pair;

// One end of an out-of-band connection. The library lends it.
typedef struct anyrdma_description {
    // The end's handle and its domain, among the rest.
    const struct anyrdma_info *info;
    // One line for you to carry to the peer's anyrdma_join.
    const char *text;
    // For a peer that is written to verbs. NULL on iWARP.
    const struct anyrdma_queue_pair *queue_pair;
} anyrdma_description;

// Registered memory. Any number of operations can use parts of it at once, on any connections of its
// domain and from any workers.
typedef struct anyrdma_memory {
    // Opaque.
    uint64_t id;
} anyrdma_memory;

// Memory that the peer can reach, until it is revoked.
typedef struct anyrdma_grant {
    // Opaque.
    uint64_t id;
} anyrdma_grant;

// A range of the peer's memory. For a part of it, raise the address and lower the length.
typedef struct anyrdma_remote {
    // The address of the first byte.
    uint64_t address;
    // The size in bytes.
    size_t length;
    // The rkey, or the iWARP steering tag.
    uint32_t key;
} anyrdma_remote;

// Part of some registered memory.
typedef struct anyrdma_segment {
    // The registration.
    struct anyrdma_memory memory;
    // Where the part starts, in bytes from the start of that.
    size_t offset;
    // Its length.
    size_t length;
} anyrdma_segment;

// One piece of work. A field counts only where the kind or a flag names it.
typedef struct anyrdma_operation {
    // Set by ANYRDMA_INIT.
    uint32_t size;
    // One of ANYRDMA_OPERATION_*.
    uint32_t kind;
    // Any of ANYRDMA_POST_*.
    uint32_t flags;
    // Immediate data.
    uint32_t immediate;
    // Your name for it, which its completion has.
    uint64_t token;
    // This end's memory. All zeros are none.
    struct anyrdma_segment local;
    // The peer's memory.
    struct anyrdma_remote remote;
    // A scatter list.
    const struct anyrdma_segment *segments;
    // Its length.
    uint32_t segment_count;
    // What a grant opens.
    uint32_t roles;
    // What an atomic adds or stores.
    uint64_t operand;
    // What a compare-swap must find.
    uint64_t expected;
    // The `sender` of an earlier datagram.
    uint64_t peer;
} anyrdma_operation;

// Something that happened. Fields that do not apply are zero, and its pointers are loans of the
// worker's. Pass over a kind that you do not know.
typedef struct anyrdma_event {
    // Set by ANYRDMA_INIT.
    uint32_t size;
    // One of ANYRDMA_EVENT_*.
    uint32_t kind;
    // The connection that it is about.
    struct anyrdma_connection connection;
    // What you gave anyrdma_set_context, by the time of the poll.
    void *context;
    // The token of the operation that completed.
    uint64_t token;
    // The bytes that it moved.
    size_t length;
    // Its kind: one of ANYRDMA_OPERATION_*.
    uint32_t operation;
    // Any of ANYRDMA_OUTCOME_*.
    uint32_t flags;
    // What went wrong, or NULL.
    const struct anyrdma_error *error;
    // The message, if one of the library's receives took it. The library posts that again when the
    // loan ends.
    const uint8_t *data;
    // What is known of the connection.
    const struct anyrdma_info *info;
    // The peer's immediate data.
    uint32_t immediate;
    // The key of the grant that the message closed.
    uint32_t invalidated;
    // The value that an atomic found.
    uint64_t previous;
    // Who sent a datagram.
    uint64_t sender;
    // What ANYRDMA_OPERATION_GRANT made. It is yours, until anyrdma_grant_revoke.
    struct anyrdma_grant grant;
    // The listener that failed.
    struct anyrdma_listener listener;
} anyrdma_event;

// One outgoing connection whose calls block, for the simple case. It needs no worker.
typedef struct anyrdma_client {
    // Opaque.
    uint64_t id;
} anyrdma_client;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last failed call failed. Never NULL.
//
// Ownership: lent until another call fails on this thread, or the thread ends.
// Threads: any. Each has its own.
const struct anyrdma_error *anyrdma_last_error(void);

// The library's release, such as "0.1.1".
//
// Ownership: static. Threads: any.
const char *anyrdma_version(void);

// Makes a worker. It succeeds even where its transports have no device.
//
// `transports` is "auto", or a comma list of "ib", "roce", "iwarp", "user-roce" and "user-iwarp" in
// order of preference. NULL takes ANYRDMA_TRANSPORT from the environment, or else "auto".
//
// Ownership: yours, until anyrdma_worker_free. Threads: any.
enum anyrdma_result anyrdma_worker_new(const char *transports, struct anyrdma_worker *worker);

// Frees a worker, with its listeners and connections. Live connections deliver what was posted in
// the background, and hold its memory until then. To know when that is free, first end each
// connection and wait for its ANYRDMA_EVENT_ENDED.
//
// Ownership: ends the handle and the worker's loans. Threads: the worker's turn.
enum anyrdma_result anyrdma_worker_free(struct anyrdma_worker worker);

// Gives the descriptor that your event loop watches for reading. See anyrdma_arm.
//
// Ownership: the worker's, so do not read or close it. It never changes. Threads: the worker's turn.
enum anyrdma_result anyrdma_worker_descriptor(struct anyrdma_worker worker, int *descriptor);

// Sets the pointer that a connection's later events have as their `context`.
//
// Ownership: the library never follows or frees it. Threads: the worker's turn.
enum anyrdma_result anyrdma_set_context(struct anyrdma_worker worker,
                                        struct anyrdma_connection connection,
                                        void *context);

// Lists the ports of a worker's transports, unusable ones included. With none, `first` becomes NULL.
// `options` may be NULL.
//
// Ownership: a loan of the worker's. Threads: the worker's turn.
enum anyrdma_result anyrdma_devices(struct anyrdma_worker worker,
                                    const struct anyrdma_options *options,
                                    const struct anyrdma_device **first);

// Gives the port that would carry a connection to `destination`, from local facts alone. If there is
// none, the error says why. `options` may be NULL.
//
// Ownership: a loan of the worker's. Threads: the worker's turn.
enum anyrdma_result anyrdma_choose(struct anyrdma_worker worker,
                                   const char *destination,
                                   const struct anyrdma_options *options,
                                   const struct anyrdma_device **device);

// Listens on every transport that serves `address`, such as "0.0.0.0:7471". Each peer then brings an
// ANYRDMA_EVENT_REQUEST. `bound` gets the address with the port that was chosen. It and `options` may be NULL.
//
// Ownership: the listener is yours until anyrdma_close_listener, or its ANYRDMA_EVENT_LISTENER_FAILED.
// `bound` is a loan of the worker's. Threads: the worker's turn.
enum anyrdma_result anyrdma_listen(struct anyrdma_worker worker,
                                   const char *address,
                                   const struct anyrdma_options *options,
                                   struct anyrdma_listener *listener,
                                   const char **bound);

// Stops listening. Requests that were already reported stay valid.
//
// Ownership: ends the handle. Threads: the worker's turn.
enum anyrdma_result anyrdma_close_listener(struct anyrdma_worker worker, struct anyrdma_listener listener);

// Chooses a transport and starts a connection, as far as ANYRDMA_EVENT_PREPARED. `destination` is
// numeric, since looking a name up would block. `options` may be NULL.
//
// Ownership: the connection is the worker's. Threads: the worker's turn.
enum anyrdma_result anyrdma_resolve(struct anyrdma_worker worker,
                                    const char *destination,
                                    const struct anyrdma_options *options,
                                    int timeout_ms,
                                    struct anyrdma_connection *connection);

// Sends the request of a prepared connection. ANYRDMA_EVENT_CONNECTED follows, or
// ANYRDMA_EVENT_ENDED with the cause. `offer` may be NULL.
//
// Ownership: keeps nothing. Threads: the worker's turn.
enum anyrdma_result anyrdma_connect(struct anyrdma_worker worker,
                                    struct anyrdma_connection connection,
                                    const struct anyrdma_offer *offer,
                                    int timeout_ms);

// Agrees to an ANYRDMA_EVENT_REPLY.
//
// Ownership: keeps nothing. Threads: the worker's turn.
enum anyrdma_result anyrdma_confirm(struct anyrdma_worker worker, struct anyrdma_connection connection);

// Gives a request its queues and its domain, so that you can register memory and post receives
// before you accept. `options` take the place of the listener's. They and `info` may be NULL.
//
// Ownership: `info` is a loan of the worker's. Threads: the worker's turn.
enum anyrdma_result anyrdma_prepare(struct anyrdma_worker worker,
                                    struct anyrdma_connection request,
                                    const struct anyrdma_options *options,
                                    const struct anyrdma_info **info);

// Accepts a request, first preparing it with the listener's options if you have not.
// ANYRDMA_EVENT_CONNECTED follows, or ANYRDMA_EVENT_ENDED with the cause. `offer` may be NULL.
//
// Ownership: keeps nothing. Threads: the worker's turn.
enum anyrdma_result anyrdma_accept(struct anyrdma_worker worker,
                                   struct anyrdma_connection request,
                                   const struct anyrdma_offer *offer,
                                   int timeout_ms);

// Rejects a request or a reply, with one of ANYRDMA_REJECT_* and any private data.
// ANYRDMA_EVENT_ENDED follows.
//
// Ownership: keeps nothing. Threads: the worker's turn.
enum anyrdma_result anyrdma_reject(struct anyrdma_worker worker,
                                   struct anyrdma_connection connection,
                                   uint16_t reason,
                                   const void *data,
                                   size_t data_length);

// Finishes what was posted, delivers `farewell` and ends the connection. ANYRDMA_EVENT_ENDED follows
// within the timeout. If the data is refused, the connection stays open. `farewell` may be NULL.
//
// Ownership: keeps nothing. Threads: the worker's turn.
enum anyrdma_result anyrdma_disconnect(struct anyrdma_worker worker,
                                       struct anyrdma_connection connection,
                                       const struct anyrdma_farewell *farewell,
                                       int timeout_ms);

// Ends a connection at once, at any step. Its operations fail, and ANYRDMA_EVENT_ENDED follows.
//
// Ownership: posted memory stays in use until its completions. Threads: the worker's turn.
enum anyrdma_result anyrdma_abort(struct anyrdma_worker worker, struct anyrdma_connection connection);

// Makes one end of a connection that needs no listener. `side` is one of ANYRDMA_SIDE_*, and the
// peer takes the other. `options` and `offer` may be NULL.
//
// Ownership: the connection is the worker's, and `description` a loan of the worker's.
// Threads: the worker's turn.
enum anyrdma_result anyrdma_describe(struct anyrdma_worker worker,
                                     uint32_t side,
                                     const struct anyrdma_options *options,
                                     const struct anyrdma_offer *offer,
                                     const struct anyrdma_description **description);

// Connects a described end to the one whose text is `peer`. ANYRDMA_EVENT_CONNECTED follows once
// that has joined too.
//
// Ownership: keeps nothing. Threads: the worker's turn.
enum anyrdma_result anyrdma_join(struct anyrdma_worker worker,
                                 struct anyrdma_connection end,
                                 const char *peer,
                                 int timeout_ms);

// Connects a described end to a queue pair of a program that is written to verbs.
// ANYRDMA_EVENT_CONNECTED follows at once.
//
// Ownership: keeps nothing. Threads: the worker's turn.
enum anyrdma_result anyrdma_join_queue_pair(struct anyrdma_worker worker,
                                            struct anyrdma_connection end,
                                            const struct anyrdma_queue_pair *peer,
                                            int timeout_ms);

// Opens a domain for several connections to share, by naming it in their options. Memory is then
// registered once for all, and their peers can use each other's keys. anyrdma_device and anyrdma_info
// have the `device` and the `port`.
//
// Ownership: yours, until anyrdma_domain_free. Threads: the worker's turn.
enum anyrdma_result anyrdma_domain_open(struct anyrdma_worker worker,
                                        const char *device,
                                        uint8_t port,
                                        struct anyrdma_domain *domain);

// Gives a second handle to the same domain. What is registered or granted through it has relaxed
// ordering, so never poll that memory. It needs ANYRDMA_FEATURE_RELAXED_ORDERING.
//
// Ownership: `relaxed` is yours, until anyrdma_domain_free. Threads: any.
enum anyrdma_result anyrdma_domain_relax(struct anyrdma_domain domain, struct anyrdma_domain *relaxed);

// Frees a handle. The domain itself lasts while any connection, memory or grant is in it.
//
// Ownership: ends the handle. Threads: any.
enum anyrdma_result anyrdma_domain_free(struct anyrdma_domain domain);

// Registers `length` bytes of your own for `roles`, which are any of ANYRDMA_ROLE_*. The library
// derives the least rights that serve. The peer's roles open nothing by themselves: they only allow
// ANYRDMA_OPERATION_GRANT.
//
// Ownership: the bytes stay yours, and must stay mapped until anyrdma_memory_deregister succeeds.
// They must be writable if any role writes. Threads: any.
enum anyrdma_result anyrdma_memory_register(struct anyrdma_domain domain,
                                            const void *address,
                                            size_t length,
                                            uint32_t roles,
                                            struct anyrdma_memory *memory);

// Registers `length` bytes of a dma-buf, such as a GPU's memory, from `offset` on. `roles` are this
// end's own. It needs ANYRDMA_FEATURE_DMA_BUF. The library neither waits for a GPU nor flushes its caches.
//
// Ownership: the descriptor stays yours, and can be closed at once. `memory` is yours until
// anyrdma_memory_deregister. Threads: any.
enum anyrdma_result anyrdma_memory_register_dma_buf(struct anyrdma_domain domain,
                                                    int descriptor,
                                                    uint64_t offset,
                                                    size_t length,
                                                    uint32_t roles,
                                                    struct anyrdma_memory *memory);

// Ends a registration. It fails with ANYRDMA_INVALID_STATE while an operation or a grant uses any of it.
//
// Ownership: on success the handle ends, and you may free the bytes. Threads: any.
enum anyrdma_result anyrdma_memory_deregister(struct anyrdma_memory memory);

// Opens `length` bytes of your own to the peers of every connection in `domain`. They need no
// registration first. `roles` are any of ANYRDMA_ROLE_READ_SOURCE, _WRITE_TARGET and _ATOMIC_TARGET.
//
// Ownership: the bytes stay yours, and must stay mapped until anyrdma_grant_revoke succeeds. They must
// be writable if anybody writes. Touch them directly only where your protocol says that the peer is
// not using them. Otherwise use anyrdma_grant_read and anyrdma_grant_write. Threads: any.
enum anyrdma_result anyrdma_grant_open(struct anyrdma_domain domain,
                                       const void *address,
                                       size_t length,
                                       uint32_t roles,
                                       struct anyrdma_grant *grant);

// The same, for `length` bytes of a dma-buf from `offset` on. It needs ANYRDMA_FEATURE_DMA_BUF.
//
// Ownership: the descriptor stays yours, and can be closed at once. `grant` is yours until
// anyrdma_grant_revoke. Threads: any.
enum anyrdma_result anyrdma_grant_open_dma_buf(struct anyrdma_domain domain,
                                               int descriptor,
                                               uint64_t offset,
                                               size_t length,
                                               uint32_t roles,
                                               struct anyrdma_grant *grant);

// Gives what the peer needs in order to use a grant.
//
// Ownership: keeps nothing. Threads: any.
enum anyrdma_result anyrdma_grant_remote(struct anyrdma_grant grant, struct anyrdma_remote *remote);

// Copies bytes out of a grant while the peer may be writing. The copy can be a mix of old and new,
// but aligned groups of eight bytes are whole. A dma-buf is refused.
//
// Ownership: keeps nothing. `destination` lies outside the grant. Threads: any.
enum anyrdma_result anyrdma_grant_read(struct anyrdma_grant grant,
                                       size_t offset,
                                       void *destination,
                                       size_t length);

// Copies bytes into a grant while the peer may be reading, on the same terms.
//
// Ownership: keeps nothing. `source` lies outside the grant. Threads: any.
enum anyrdma_result anyrdma_grant_write(struct anyrdma_grant grant,
                                        size_t offset,
                                        const void *source,
                                        size_t length);

// Shuts the peer out. If it uses the key afterwards, it touches nothing and its connection ends.
// Call this even for a grant that the peer has invalidated.
//
// Ownership: on success the handle ends, and you may free the bytes. Threads: any.
enum anyrdma_result anyrdma_grant_revoke(struct anyrdma_grant grant);

// Writes the ANYRDMA_REMOTE_SIZE bytes that any release reads back, in C or in Rust, on any machine.
//
// Ownership: keeps nothing. Threads: any.
enum anyrdma_result anyrdma_remote_encode(struct anyrdma_remote remote, void *bytes);

// Reads that form at the start of `bytes`. What follows, such as padding, is ignored.
//
// Ownership: keeps nothing. Threads: any.
enum anyrdma_result anyrdma_remote_decode(const void *bytes, size_t length, struct anyrdma_remote *remote);

// Starts `count` operations, which go to the device together. It stops at the first that is refused,
// and those before it stay posted. `posted`, which may be NULL, always gets their number. Each of them
// ends in exactly one ANYRDMA_EVENT_COMPLETED.
//
// Receives can be posted once a connection is prepared, and the rest once it is connected. Receives
// complete in the order posted, and so do the rest. After ANYRDMA_WOULD_BLOCK from a full send queue,
// wait for ANYRDMA_EVENT_WRITABLE.
//
// Ownership: the structs are yours again at once. The bytes that they name are the library's until
// their completions: change none, and let nothing else use those that a receive or a READ fills.
// Threads: the worker's turn.
enum anyrdma_result anyrdma_post(struct anyrdma_worker worker,
                                 struct anyrdma_connection connection,
                                 const struct anyrdma_operation *operations,
                                 size_t count,
                                 size_t *posted);

// Makes a queue for `depth` receives of at least `size` bytes, for connections of `domain` that name
// it in their options. It needs ANYRDMA_FEATURE_SHARED_RECEIVES.
//
// Ownership: yours, until anyrdma_shared_receives_free or the worker's end. Threads: the worker's turn.
enum anyrdma_result anyrdma_shared_receives_new(struct anyrdma_worker worker,
                                                struct anyrdma_domain domain,
                                                size_t depth,
                                                size_t size,
                                                struct anyrdma_shared_receives *queue);

// Adds receives to a shared queue. Each completes on the connection whose message it takes.
//
// Ownership and threads: as for anyrdma_post.
enum anyrdma_result anyrdma_shared_receives_post(struct anyrdma_worker worker,
                                                 struct anyrdma_shared_receives queue,
                                                 const struct anyrdma_operation *receives,
                                                 size_t count,
                                                 size_t *posted);

// Frees a shared queue that no connection uses.
//
// Ownership: ends the handle. The bytes of its unused receives are yours again, with no completion.
// Threads: the worker's turn.
enum anyrdma_result anyrdma_shared_receives_free(struct anyrdma_worker worker,
                                                 struct anyrdma_shared_receives queue);

// Makes progress without waiting, and fills in up to `capacity` events. `count` always gets their
// number, even with an error. The events of one connection come in the order of its life.
//
// Ownership: ends the worker's loans, and makes new ones. Threads: the worker's turn.
enum anyrdma_result anyrdma_poll(struct anyrdma_worker worker,
                                 struct anyrdma_event *events,
                                 size_t capacity,
                                 size_t *count);

// As anyrdma_poll, but sleeps until there is an event. If the timeout passes first, it succeeds with
// none. A signal does not end it.
//
// Ownership: as for anyrdma_poll. Threads: the worker's turn, which it keeps while it sleeps. To let
// other threads post meanwhile, sleep on the descriptor instead.
enum anyrdma_result anyrdma_wait(struct anyrdma_worker worker,
                                 struct anyrdma_event *events,
                                 size_t capacity,
                                 int timeout_ms,
                                 size_t *count);

// Call this before your event loop sleeps. If `armed` becomes true, the worker's descriptor will
// become readable when there is something to poll for. If false, poll again first. Each poll undoes
// the arming. The descriptor can be watched for its level or for edges.
//
// Ownership: ends the worker's loans. Threads: the worker's turn.
enum anyrdma_result anyrdma_arm(struct anyrdma_worker worker, bool *armed);

// Connects to `destination`, such as "10.0.0.1:7471" or "storage:7471". `transports` is as for
// anyrdma_worker_new. It, `options` and `offer` may be NULL. The library posts the receives. After a
// reject, anyrdma_last_error has the peer's reason and data.
//
// Ownership: yours, until anyrdma_client_free. Threads: any.
enum anyrdma_result anyrdma_client_connect(const char *transports,
                                           const char *destination,
                                           const struct anyrdma_options *options,
                                           const struct anyrdma_offer *offer,
                                           int timeout_ms,
                                           struct anyrdma_client *client);

// Gives what is known of the connection: the peer's private data, the capabilities and the domain, say.
//
// Ownership: lent until anyrdma_client_free. Threads: any.
enum anyrdma_result anyrdma_client_info(struct anyrdma_client client, const struct anyrdma_info **info);

// Sends a copy of a message, and waits for its completion. After a timeout it may still arrive.
//
// Ownership: keeps nothing, and the bytes need no registration. Threads: any, and several at once.
enum anyrdma_result anyrdma_client_send(struct anyrdma_client client,
                                        const void *data,
                                        size_t length,
                                        int timeout_ms);

// Waits for the next message, and copies it to `buffer`. `done` gets its length and any immediate data.
// So that no message is cut short, `capacity` must reach the receive_size, which is 4096 by default.
// After the last message it fails with the cause of the connection's end.
//
// Ownership: keeps nothing, and the bytes need no registration. Threads: any, and several at once.
enum anyrdma_result anyrdma_client_receive(struct anyrdma_client client,
                                           void *buffer,
                                           size_t capacity,
                                           int timeout_ms,
                                           struct anyrdma_event *done);

// Posts any operation but a receive, and waits for its completion, which `done` gets.
//
// Ownership: as for anyrdma_post. After a timeout the bytes stay the library's until the client has
// been disconnected and freed. Threads: any, and several at once.
enum anyrdma_result anyrdma_client_perform(struct anyrdma_client client,
                                           const struct anyrdma_operation *operation,
                                           int timeout_ms,
                                           struct anyrdma_event *done);

// Finishes what was posted, delivers `farewell` and ends the connection, within the timeout whatever
// the peer does. `end` gets the ANYRDMA_EVENT_ENDED, which says how far that got. It and `farewell`
// may be NULL. If the data is refused, the connection stays open.
//
// Ownership: the error in `end` is lent until anyrdma_client_free. Threads: any. It wakes those that
// wait in other calls.
enum anyrdma_result anyrdma_client_disconnect(struct anyrdma_client client,
                                              const struct anyrdma_farewell *farewell,
                                              int timeout_ms,
                                              struct anyrdma_event *end);

// Frees a client. If it is still connected, what was sent is delivered in the background.
//
// Ownership: ends the handle and the client's loans. Threads: any. Calls that are under way go on.
enum anyrdma_result anyrdma_client_free(struct anyrdma_client client);

#ifdef __cplusplus
} // extern "C"
#endif // __cplusplus

#endif /* ANYRDMA_H */
