//! `anyrdma run`, with programs that nobody here wrote, as a user with no privilege.
//!
//! Its library is built by `cargo test --workspace`, or `cargo test -p anyrdma-dropin`.

mod launching;
mod machine;
mod programs;
mod pyverbs;
mod rules;
#[path = "../support/mod.rs"]
mod support;

use std::path::Path;

use libtest_mimic::{Arguments, Trial};
use machine::{Machine, OWN};
use support::Launch;

type Test = Box<dyn FnOnce(&Machine) + Send>;

fn main() {
    let is_possible = Machine::is_possible() && Path::new(pyverbs::SOURCE).exists();
    let missing = "needs user namespaces and Debian's programs: scripts/test";
    let is_required = std::env::var_os("ANYRDMA_REQUIRE_TOOLS").is_some();
    assert!(is_possible || !is_required, "{missing}");

    let mut tests: Vec<(String, Test)> = Vec::new();
    for (transport, backend) in [("user-roce", "roce"), ("user-iwarp", "iwarp")] {
        let name = format!("{transport}::the_kernel_backend_conforms");
        tests.push((name, Box::new(|it| conform(it, transport, backend))));
        for pair in programs::all() {
            if backend == "roce" || pair.works_on_siw {
                let (name, flags) = (
                    format!("{transport}::{}", pair.name),
                    format!("-t {transport}"),
                );
                tests.push((
                    name,
                    Box::new(move |it| it.run_pair(&flags, &pair, (OWN, programs::PORT))),
                ));
            }
        }
    }
    tests.push(("pyverbs".into(), Box::new(pass_pyverbs)));
    tests.extend(launching::tests().into_iter().chain(rules::tests()));

    let installed = machine::install();
    let trials = tests.into_iter().map(|(name, test)| {
        let installed = installed.path().to_owned();
        let run = move || {
            test(&Machine::new(installed));
            Ok(())
        };
        Trial::test(name, run)
            .with_kind(if is_possible { "" } else { missing })
            .with_ignored_flag(!is_possible)
    });
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials.collect());
    drop(installed);
    conclusion.exit();
}

fn conform(machine: &Machine, transport: &str, backend: &str) {
    let suite = format!("anyrdma conform -t {backend} --repetitions 10");
    let outcome = machine.run(&format!("-t {transport}"), &suite).run();
    outcome.exits(0).says(&[
        &format!("{backend} (anyrdma0 at"),
        "anyrdma: IBV_EVENT_QP_ACCESS_ERR on queue pair",
    ]);
}

/// The manual says what is skipped. A test that began to skip would change the count.
fn pass_pyverbs(machine: &Machine) {
    let script = pyverbs::script(
        "anyrdma0",
        "own",
        "unshare --map-root-user",
        "anyrdma run --",
    );
    let outcome = machine.command("sh -ec").arg(script).run().exits(0);
    outcome.says(&["Ran 170 tests", "OK (skipped=78)"]);
}
