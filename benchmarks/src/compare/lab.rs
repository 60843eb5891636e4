//! The rows of the kernel's devices, in the lab's guest.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Instant;

use anyhow::Result;
use anyrdma::{Negotiation, Transport, Worker};

use anyrdma_benchmarks::comparison::Target::{self, Parity, Ratio};
use anyrdma_benchmarks::comparison::Unit::{self, *};
use anyrdma_benchmarks::loops::{AT_ONCE, Bare, Loop, Ours, SMALL, connect_for_traffic};
use anyrdma_benchmarks::measure::peers::{cmtime, perftest};
use anyrdma_benchmarks::measure::program::bench;

use crate::counts;
use crate::host::LOOPBACK;
use crate::row::Place::Lab;
use crate::row::{Contest, Method, Row};

const BUSY: usize = 500;

const LARGE_WRITE: &str = "--test write --size 1M --depth 4 --time 0.5";

#[derive(Clone, Copy)]
pub struct Device {
    pub name: &'static str,
    transport: Transport,
    pub host: IpAddr,
}

pub const RXE: Device = Device {
    name: "rxe",
    transport: Transport::Roce,
    host: IpAddr::V4(Ipv4Addr::new(10, 71, 0, 1)),
};
pub const SIW: Device = Device {
    name: "siw",
    transport: Transport::Iwarp,
    host: IpAddr::V4(Ipv4Addr::new(10, 72, 0, 1)),
};

pub fn rows() -> Vec<Row> {
    let mut rows = vec![
        Contest::new(
            "user-roce: 1 MiB WRITE, in the guest",
            MegabytesPerSecond,
            |unit| bench(Transport::UserRoce, LOOPBACK, LARGE_WRITE, unit),
        )
        .beside("rxe", Ratio(1.0), RXE.bench(LARGE_WRITE))
        .beside("rxe, sleeping", Target::None, |unit| {
            let arguments = format!("{LARGE_WRITE} --sleep");
            bench(RXE.transport, RXE.host, &arguments, unit)
        })
        .row(Lab, "lab/roce-write"),
    ];
    rows.extend([RXE, SIW].into_iter().flat_map(Device::rows));
    rows.extend([
        Contest::new(
            "rxe: connections, two processes",
            PerSecond,
            RXE.bench("--test connect --depth 200 --time 0.01 --plain --sleep"),
        )
        .beside("cmtime", Target::None, |_| cmtime(RXE.host, AT_ONCE))
        .row(Lab, "lab/rxe/cmtime"),
        Row {
            name: "lab/counts".into(),
            place: Lab,
            run: Box::new(|_| counts::compare()),
        },
    ]);
    rows
}

impl Device {
    fn rows(self) -> [Row; 5] {
        let Self { name, host, .. } = self;
        let beside_perftest = |row, work, unit, ours, theirs: &'static str| {
            Contest::new(format!("{name}: {work}"), unit, self.bench(ours))
                .beside("perftest", Parity, move |unit| {
                    perftest(&format!("{theirs} -d {name}0"), host, unit)
                })
                .row(Lab, format!("lab/{name}/{row}"))
        };
        [
            beside_perftest(
                "latency",
                "64 B latency",
                Microseconds,
                "--test latency --time 0.3",
                "ib_send_lat -s 64 -I 64 -n 3000",
            ),
            beside_perftest(
                "write",
                "64 KiB WRITE",
                MegabytesPerSecond,
                "--test write --size 64k --depth 16 --time 0.5",
                "ib_write_bw -s 65536 -t 16 -l 16 -Q 16 -N -n 704",
            ),
            beside_perftest(
                "read",
                "64 KiB READ",
                MegabytesPerSecond,
                "--test read --size 64k --depth 16 --time 0.5",
                "ib_read_bw -s 65536 -t 16 -o 16 -N -n 700",
            ),
            self.beside_bare("busy", "messages on 500 connections", (5, 0.95), crowd),
            self.beside_bare("connect", "connections, 200 at once", (2, 0.9), churn),
        ]
    }

    /// Setting up takes longer than a round, so each side does that once.
    fn beside_bare(
        self,
        row: &str,
        work: &'static str,
        (repeats, target): (u16, f64),
        set_up: fn(Box<dyn Loop>) -> Result<Round>,
    ) -> Row {
        let run = move |method: Method| {
            let (bare, mut comparisons) = (set_up(Box::new(self.bare()?))?, Vec::new());
            for (mode, negotiation) in [
                ("plain", Negotiation::Off),
                ("default", Negotiation::Prefer),
            ] {
                let (ours, bare) = (set_up(Box::new(self.ours(negotiation)?))?, bare.clone());
                let contest = Contest::new(
                    format!("{}: {work}, {mode}", self.name),
                    PerSecond,
                    move |_| ours(),
                );
                comparisons.extend(
                    contest
                        .beside("the bare loop", Ratio(target), move |_| bare())
                        .run(method.times(repeats))?,
                );
            }
            Ok(comparisons)
        };
        Row {
            name: format!("lab/{}/{row}", self.name),
            place: Lab,
            run: Box::new(run),
        }
    }

    fn bench(self, arguments: &'static str) -> impl Fn(Unit) -> Result<f64> {
        move |unit| bench(self.transport, self.host, arguments, unit)
    }

    pub fn ours(self, negotiation: Negotiation) -> Result<Ours> {
        Ours::new(Worker::new(self.transport)?, self.host, negotiation, SMALL)
    }

    pub fn bare(self) -> Result<Bare> {
        Bare::new(self.host)
    }
}

/// Measures once.
type Round = Rc<dyn Fn() -> Result<f64>>;

fn crowd(mut side: Box<dyn Loop>) -> Result<Round> {
    connect_for_traffic(&mut *side, BUSY)?;
    Ok(per_second(side, 4 * BUSY, |side, messages| {
        side.rally(BUSY, messages)
    }))
}

fn churn(mut side: Box<dyn Loop>) -> Result<Round> {
    let cycle = |side: &mut dyn Loop, count| side.connect(count).and_then(|()| side.disconnect());
    cycle(&mut *side, AT_ONCE)?;
    Ok(per_second(side, AT_ONCE, cycle))
}

fn per_second(
    side: Box<dyn Loop>,
    count: usize,
    work: fn(&mut dyn Loop, usize) -> Result<()>,
) -> Round {
    let side = RefCell::new(side);
    Rc::new(move || {
        let started = Instant::now();
        work(&mut **side.borrow_mut(), count)?;
        Ok(count as f64 / started.elapsed().as_secs_f64())
    })
}
