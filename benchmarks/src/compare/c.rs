//! What the C library costs beyond Rust's cheapest path, on the device that does nothing.

use anyhow::{Context, Result};
use anyrdma::{AnyBackend, HasQueues, Negotiation, Transport, Worker};
use anyrdma_benchmarks::comparison::{Comparison, Target};
use anyrdma_benchmarks::loops::{Loop, Ours, SMALL};
use anyrdma_benchmarks::measure::callgrind::Cost;
use anyrdma_benchmarks::null::Null;
use anyrdma_c::{anyrdma_worker, export_worker};

use crate::counts::{self, OPERATIONS, RUNS, count, runs, show_profile};
use crate::host::LOOPBACK;
use crate::row::{Place, Row};

/// Each with the size of its batches.
const WORKS: [(&str, usize, Target); 2] = [
    ("a WRITE, 16 to a batch", 16, Target::Extra(30.0)),
    ("a WRITE, one at a time", 1, Target::None),
];

unsafe extern "C" {
    fn loop_connect(worker: anyrdma_worker);
    fn loop_write(count: usize);
}

pub fn rows() -> Vec<Row> {
    vec![Row {
        name: "null/from-c".into(),
        place: Place::Host,
        run: Box::new(|_| compare()),
    }]
}

/// C has only the built-in backends, so one of those is given the null device.
fn worker() -> Result<Worker> {
    let mut backend = AnyBackend::new(Transport::UserIwarp)?;
    std::mem::swap(backend.runtime_mut(), Null::new()?.runtime_mut());
    Ok(Worker::with_backends([backend])?)
}

/// The half that runs under callgrind.
pub fn work() -> Result<()> {
    let mut rust = Ours::new(worker()?, LOOPBACK, Negotiation::Prefer, SMALL)?;
    rust.connect(1)?;
    let exported = export_worker(worker()?).context("no handle for the worker")?;
    // SAFETY: only this thread uses the loop's variables.
    unsafe { loop_connect(exported) };
    for (_, batch, _) in WORKS {
        runs(&mut || {
            // SAFETY: likewise. It is connected, and has 16 WRITEs.
            (0..OPERATIONS / batch).for_each(|_| unsafe { loop_write(batch) });
            Ok(())
        })?;
        runs(&mut || (0..OPERATIONS / batch).try_for_each(|_| rust.write(0, batch)))?;
    }
    Ok(())
}

fn compare() -> Result<Vec<Comparison>> {
    let all = counts::measure("c", 2 * WORKS.len())?;
    let cheapest = |name: &str, runs: &[Cost]| {
        let cost = runs.iter().min_by_key(|run| run.instructions);
        cost.inspect(|cost| show_profile(name, cost))
            .map_or(0, |cost| cost.instructions)
    };
    let rows = WORKS
        .iter()
        .zip(all.chunks(2 * RUNS))
        .map(|(&(work, _, target), both)| {
            let work = format!("null device, from C: instructions for {work}");
            let pair = (
                cheapest(&work, &both[..RUNS]),
                cheapest("the same from Rust", &both[RUNS..]),
            );
            count(work, "Rust's `Queue`", target, pair, OPERATIONS)
        });
    Ok(rows.collect())
}
