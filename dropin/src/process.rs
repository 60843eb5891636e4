//! The process's one adapter, its lock, and the thread that stands in for a device while the program is away.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyrdma_core::process::PerProcess;
use anyrdma_runtime::Reactor;
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::event::{PollFd, PollFlags, poll};

use crate::adapter::{Adapter, Rest};
use crate::failure::{Outcome, report};

/// The thread takes over once the program has not polled for this long.
const TICK: Duration = Duration::from_millis(1);
/// How long a wait for acknowledgements lasts before it is reported, and an exit waits for the lock.
const PATIENCE: Duration = Duration::from_secs(1);
/// How often the thread looks whether the program's own have all ended.
const CENSUS: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Process {
    adapter: Mutex<Option<Adapter>>,
    acknowledged: Condvar,
    thread: OnceLock<Thread>,
    /// Set at each poll, so that a thread which stands by need not take the lock.
    is_polling: AtomicBool,
    is_called: AtomicBool,
}

static PROCESS: PerProcess<Process> = PerProcess::new(Process::default);

type Guard = MutexGuard<'static, Option<Adapter>>;

fn lock() -> Guard {
    PROCESS
        .adapter
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
}

/// Marks a thread from before it takes the lock until after it lets go, for its signal handlers to see.
struct InCall;

thread_local!(static IS_IN_CALL: Cell<bool> = const { Cell::new(false) });

impl InCall {
    #[inline]
    fn begin() -> Outcome<Self> {
        require!(DEADLK unless !IS_IN_CALL.replace(true), "a signal handler has interrupted another call");
        compiler_fence(Ordering::SeqCst);
        Ok(Self)
    }
}

impl Drop for InCall {
    #[inline]
    fn drop(&mut self) {
        compiler_fence(Ordering::SeqCst);
        IS_IN_CALL.set(false);
    }
}

#[inline]
pub fn call<T>(body: impl FnOnce(&mut Adapter) -> Outcome<T>) -> Outcome<T> {
    let _in_call = InCall::begin()?;
    call_holding(lock(), body)
}

#[inline]
fn call_holding<T>(mut guard: Guard, body: impl FnOnce(&mut Adapter) -> Outcome<T>) -> Outcome<T> {
    let adapter = match &mut *guard {
        Some(adapter) => adapter,
        absent => absent.insert(Adapter::new()?),
    };
    let outcome = body(adapter);
    match (adapter.after_call(), PROCESS.thread.get()) {
        (Some(Rest::Watch(_)), _) => adapter.reactor().ring(),
        (Some(Rest::StandBy), Some(thread)) => {
            PROCESS.is_called.store(true, Ordering::Release);
            thread.unpark();
        }
        (_, None) if adapter.needs_thread() => start_thread(adapter.reactor().clone())?,
        _ => {}
    }
    outcome
}

#[inline]
pub fn note_poll() {
    PROCESS.is_polling.store(true, Ordering::Relaxed);
}

/// As [`call`], once the program has acknowledged the events of the object at `address`.
pub fn call_when_acknowledged<T>(
    name: &str,
    address: usize,
    body: impl FnOnce(&mut Adapter) -> Outcome<T>,
) -> Outcome<T> {
    let _in_call = InCall::begin()?;
    let waits =
        |it: &mut Option<Adapter>| it.as_mut().is_some_and(|it| it.has_unacknowledged(address));
    loop {
        let waited = PROCESS
            .acknowledged
            .wait_timeout_while(lock(), PATIENCE, waits);
        let (guard, time) = waited.unwrap_or_else(PoisonError::into_inner);
        if !time.timed_out() {
            return call_holding(guard, body);
        }
        report(
            name,
            "this waits until every event taken for the object has been acknowledged",
        );
    }
}

pub fn note_acknowledgement() {
    PROCESS.acknowledged.notify_all();
}

/// The program's signals are for its own threads.
#[cold]
fn start_thread(reactor: Reactor) -> Outcome {
    let mask = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .map_err(std::io::Error::from)?;
    let spawned = thread::Builder::new()
        .name("anyrdma-device".into())
        .spawn(move || serve(&reactor));
    mask.thread_set_mask().map_err(std::io::Error::from)?;
    let spawned = spawned?;
    PROCESS.thread.get_or_init(|| spawned.thread().clone());
    Ok(())
}

fn serve(reactor: &Reactor) {
    let (process, mut next_census) = (&*PROCESS, Instant::now());
    loop {
        if Instant::now() >= next_census {
            if is_alone() {
                return;
            }
            next_census = Instant::now() + CENSUS;
        }
        let rest = lock().as_mut().and_then(Adapter::serve);
        match rest {
            None => thread::yield_now(),
            Some(Rest::StandBy) => loop {
                thread::park_timeout(TICK);
                let is_polling = process.is_polling.swap(false, Ordering::Relaxed);
                if process.is_called.swap(false, Ordering::Acquire) || !is_polling {
                    break;
                }
            },
            Some(Rest::Watch(until)) => {
                let until = until.map_or(next_census, |it| it.min(next_census));
                let limit = until
                    .saturating_duration_since(Instant::now())
                    .try_into()
                    .ok();
                let _ = poll(&mut [PollFd::new(reactor, PollFlags::IN)], limit.as_ref());
            }
        }
    }
}

/// After `pthread_exit` from `main`, a process ends with its last thread. The first is still counted.
fn is_alone() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t2\n")
}

/// At the end of the process. A signal handler that exits in the middle of a call may have the lock already.
pub fn leave() {
    let deadline = Instant::now() + PATIENCE;
    while PROCESS.thread.get().is_some() && Instant::now() < deadline {
        match PROCESS.adapter.try_lock() {
            Ok(mut adapter) => return adapter.iter_mut().for_each(Adapter::leave),
            Err(_) => thread::yield_now(),
        }
    }
}
