//! What `scripts/compare` and the criterion benchmarks are made of.
//!
//! `docs/performance.md` has the figures. This page says how each row is run, and what is known about
//! the targets that are missed.
//!
//! # How the rows are run
//!
//! `scripts/compare --list` names the rows, and `scripts/compare --profile user-iwarp lab/siw/write` runs
//! some and says where their time goes, which needs root. The rows of 500 connections run five times as many
//! rounds as the others, and those of 200 at once twice as many. perftest sometimes hangs on siw, which
//! fails that row after two minutes.
//!
//! | Rows | How they are run |
//! |---|---|
//! | Null device | The library over the device of `null.rs`. A message is a send and a receive of 64 B, and nothing sleeps. Two threads have a shard each. |
//! | From C | `compare/c.c`, compiled by itself at `-O2` and linked statically, posts WRITEs of 64 B with `anyrdma_post` and checks the event of each. Rust's loop is its cheapest, which recycles the buffers and makes no events. Both are counted as the other instructions are. |
//! | Beside a program or plain sockets | Ours is `anyrdma bench`, negotiated and with CRCs unless it says plain. Each end is pinned to a core, and polls unless it says sleeping. MTU 1500 is that of loopback in a namespace. |
//! | Latency | The median of half a round trip. libfabric and qperf give the mean, which favours us. We post 512 receives, as perftest does, rather than the default 16. |
//! | Streams | 4 under way at 1 MiB, 16 at 64 KiB, 64 at 64 B. We warm up, and post what is ready as one batch. perftest posts WRITEs 16 at a time and READs singly, and UCX posts singly. In the guest, two polling ends leave no core free for rxe's threads, so rxe is faster sleeping. Large buffers start on a page, as perftest's do; siw is slower with ones that do not. |
//! | Under `run` | perftest connects with `-R`. Each end is pinned to one core, which it shares with the device's thread. `docs/run.md` has the figures. |
//! | `user-iwarp` connections | One at a time. TCP connects, makes one round trip and closes. |
//! | Two processes, beside cmtime | 200 at once, plain, sleeping. cmtime's rate is over the sum of its steps. On siw it cannot make that many. |
//! | Beside the bare loop | The program in `loops` does the same work through a `Worker` and through rdma-core alone, with both ends on one thread, one protection domain and 16 receives at each end. |
//! | Byte stream | Writes of 64 KiB. Each end has a thread with a tokio runtime, and sleeps when it must wait. |
//! | Instructions, allocations, system calls | callgrind, for posting and completing one operation of 64 B through a `Queue` unless it says `post` and `poll`. The caller's loop and rdma-core are included. Of five runs of 64, each after 100 ms of the same work, instructions are from the cheapest and the rest from the dearest. Readings of the clock, which are system calls only under callgrind, are not counted as such. |
//! | Heap of an idle end | The mean over that many ends, 11 s after a full send queue. The kernel's socket is not counted. |
//!
//! # The targets that are missed
//!
//! The shares are of `perf` samples of both processors while they are not idle, by `--profile`. They include
//! the time that a polling end spends finding nothing. What was tried is in the product unless it says
//! otherwise.
//!
//! | Missed | Where it goes | What was tried |
//! |---|---|---|
//! | Instructions, in a batch | 243 in the checks, the ring and the work request, all inlined in the caller's loop | Filling and emptying the ring in place saved 60. A smaller completion, and `recycle`, saved 57 more. |
//! | Instructions, one at a time | The same, and for each call the lock, the look for the connection and the hand-over to the device; 111 to route the completion. No part stands out. | The same two, which saved `post` and `poll` 365. |
//! | Blocking and tokio | The shard's lock, the mailbox, and posting the receive again. tokio adds its budget and its task. | One lock for a send, and mailboxes found by key. Then reading events in place, which saved 230 and 290. |
//! | An idle end | The ring of receives 1,280 B, the connection 920, its info 848, the control channel 850, the domain 544, the link 500 to 700 | One ring for each queue, in place of several lists. The send ring grows on demand, and is given back when idle. |
//! | `user-iwarp` latency | Kernel 80%, anyrdma 17% | Asking epoll instead of reading the busy socket blind: 1.09. No CRC: 1.09. Neither was kept. |
//! | `user-iwarp` at MTU 1500 | Kernel 60%, CRC32C 23%, the rest of anyrdma 11% | Smaller writes, and one key lookup for a run of frames. With no CRC it is 0.85, but that is not the default. |
//! | Byte stream | Kernel 57%, CRC32C 18%, copies 10% | A window that widens took it from 0.21. With no CRC it is 0.69, and with 64 KiB receives as in the manual's table. |
//! | `user-iwarp` connections | Kernel 58%, anyrdma 32%. Negotiated, it is five round trips in series against TCP's two. | The ready-to-receive frame shares a write with the hello. A close makes fewer system calls. |
//! | `user-roce` latency | Kernel 69%, anyrdma 17%, C library 9%. RoCE needs an unconnected socket and acknowledgements. | Holding an acknowledgement back for the reply; without that it is 2.26. Announcing credits later changed nothing. |
//! | 500 connections | anyrdma and the loop 5 to 13%, where the bare loop has about 3%. By default, also a WRITE of credits for every 8 messages. | The cheaper batch. Announcing credits only when a fifth are left gave 0.89 on rxe and 0.77 on siw, which is within the noise, and was not kept. |
//! | 200 connections at once | anyrdma and the C library 14 to 17%, where the bare loop has under 5%. Negotiation adds a control block, a hello, a farewell and a fence. | Resolving routes on the caller's thread gave 0.73 on rxe. Not checking that an address is still there gave 0.69, and 0.65 on siw. Neither was kept: the first can block, and the second is a needed check. |
//!
//! The extra system calls are the WRITEs of credits, and a look at the connection manager once a second.
//! `scripts/compare null/counts lab/counts` prints the instructions by function.
//!
//! # The library's parts
//!
//! ```sh
//! cargo bench -p anyrdma-benchmarks --features measure
//! ```
//!
//! These use criterion, and need the packages that `scripts/compare` installs.
//!
//! | Group | What is timed |
//! |---|---|
//! | `dispatch` | An empty poll: on the backend itself, through `dyn`, through `AnyBackend` and through a `Worker` |
//! | `trailer` | Appending and splitting the trailer |
//! | `framing` | CRC32C alone, and a `user-iwarp` message without it, with it, and in Ethernet's frames |
//! | `handshake` | Both ends of a connect and a disconnect on the userspace transports, plain and negotiated |
//! | each kernel device | A handshake, a WRITE and a round trip: through rdma-core alone, plain and negotiated |
//!
//! For the last in the lab, add `--config 'target."cfg(all())".runner = "conformance/lab/run"'`.

pub mod chart;
pub mod comparison;
pub mod loops;
pub mod measure;
pub mod null;
pub mod table;
