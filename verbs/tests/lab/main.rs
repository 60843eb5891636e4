//! The kernel backends on rxe and siw, through the `Backend` trait alone.
//!
//! One test fails each call to rdma-core in turn, on connections, rejects, shared receives, datagrams and a
//! new device. The program must get an error, and no kernel object or descriptor may be left; nor, but for
//! the new device, any of Rust's heap. A poll, or a release that lacked memory, is made again instead. The
//! test fails if a function of the seam was neither failed nor is listed as unable to fail. Another counts
//! the heap's bytes over 32 connections that succeed, and so sees a leak too small for the soak.

mod data;
mod diagnoses;
mod failures;
mod handshake;
mod harness;
mod heap;
mod listeners;
mod load;
mod machine;
mod process;
mod seam;
mod udaddy;
mod waits;

use libtest_mimic::{Arguments, Trial};

use crate::harness::Subject;

type Case = (String, Box<dyn FnOnce() + Send>);

/// Lists cases under their own names: each for some of the backends, or once.
macro_rules! cases {
    ($($case:path $(: $subjects:expr)?,)*) => {
        pub fn cases() -> Vec<$crate::Case> {
            [$($crate::cases!(@one $case $(, $subjects)?)),*].into_iter().flatten().collect()
        }
    };
    (@one $case:path) => {
        vec![(stringify!($case).to_owned(), Box::new($case) as Box<dyn FnOnce() + Send>)]
    };
    (@one $case:path, $subjects:expr) => {
        Vec::from($subjects.map(|subject| -> $crate::Case {
            let name = format!("{}::{}", subject.transport, stringify!($case));
            (name, Box::new(move || $case(subject)))
        }))
    };
}
use cases;

/// Gives each case a process of its own, for those that need a fresh one or spoil theirs.
fn alone(cases: Vec<Case>) -> Vec<Case> {
    const ALONE: &str = "ANYRDMA_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return cases;
    }
    let program = std::env::current_exe().unwrap();
    let elsewhere = |(name, _): Case| -> Case {
        let command = format!(
            "{ALONE}=1 timeout 120 '{}' --exact {name} >&2",
            program.display()
        );
        (name, Box::new(move || drop(harness::shell(&command))))
    };
    cases.into_iter().map(elsewhere).collect()
}

fn main() {
    if let Ok(situation) = std::env::var(diagnoses::SITUATION) {
        return diagnoses::report(&situation);
    }
    let in_lab = std::env::var_os("ANYRDMA_LAB").is_some();
    let reason = if in_lab {
        ""
    } else {
        "needs rxe and siw: run scripts/test"
    };
    let trials = [
        handshake::cases(),
        data::cases(),
        load::cases(),
        seam::cases(),
        failures::cases(),
        udaddy::cases(),
        diagnoses::cases(),
        machine::cases(),
        listeners::cases(),
        waits::cases(),
        alone(failures::leaks::cases()),
        alone(process::cases()),
    ]
    .into_iter()
    .flatten()
    .map(|(name, case)| {
        let run = move || {
            assert!(
                in_lab,
                "this test changes devices and interfaces, so it runs only in the lab"
            );
            // A stand-in and the heap's count see the whole process, and so what earlier cases left running.
            harness::await_dropped_workers();
            case();
            Ok(())
        };
        Trial::test(name, run)
            .with_kind(reason)
            .with_ignored_flag(!in_lab)
    })
    .collect();
    let arguments = Arguments {
        test_threads: Some(1),
        ..Arguments::from_args()
    };
    libtest_mimic::run(&arguments, trials).exit();
}

const ALL: [Subject; 3] = [harness::IB, harness::ROCE, harness::IWARP];
const INFINIBAND_PROTOCOL: [Subject; 2] = [harness::IB, harness::ROCE];
const SOFT_DEVICES: [Subject; 2] = [harness::ROCE, harness::IWARP];
