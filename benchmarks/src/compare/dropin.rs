//! perftest under `anyrdma run`.

use anyrdma::Transport::{UserIwarp, UserRoce};
use anyrdma_benchmarks::comparison::Target::{self, Ratio};
use anyrdma_benchmarks::comparison::Unit::{MegabytesPerSecond, Microseconds};
use anyrdma_benchmarks::measure::peers::{perftest, perftest_under};
use anyrdma_benchmarks::measure::program::bench;

use crate::host::LOOPBACK;
use crate::lab::{RXE, SIW};
use crate::row::Place::{Host, Lab};
use crate::row::{Contest, Row};

pub fn rows() -> Vec<Row> {
    let tests = [
        (
            "ib_send_lat",
            "-s 64 -I 64",
            Microseconds,
            "--test latency",
            1.1,
            [30_000, 3000],
        ),
        (
            "ib_write_bw",
            "-s 65536 -t 16 -l 16 -Q 16 -N",
            MegabytesPerSecond,
            "--test write --size 64k --depth 16",
            0.9,
            [16_000, 704],
        ),
    ];
    let mut rows = Vec::new();
    for (transport, device) in [(UserRoce, RXE), (UserIwarp, SIW)] {
        for (program, flags, unit, same, target, [here, in_guest]) in tests {
            let line = move |count: u32| format!("{program} {flags} -n {count}");
            let contest = |place: &str, count| {
                let work = format!("`run` on {transport}: {program}{place}");
                Contest::new(work, unit, move |unit| {
                    perftest_under(transport, &line(count), unit)
                })
            };
            let ours = move |unit| {
                bench(
                    transport,
                    LOOPBACK,
                    &format!("{same} --plain --time 0.4"),
                    unit,
                )
            };
            let kernel = move |unit| {
                perftest(
                    &format!("{} -d {}0", line(in_guest), device.name),
                    device.host,
                    unit,
                )
            };
            rows.extend([
                contest("", here)
                    .beside("`anyrdma bench`", Ratio(target), ours)
                    .row(Host, format!("run/{transport}/{program}")),
                contest(", in the guest", in_guest)
                    .beside(device.name, Target::None, kernel)
                    .row(Lab, format!("lab/run/{}/{program}", device.name)),
            ]);
        }
    }
    rows
}
