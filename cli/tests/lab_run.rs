//! Debian's programs with one end under `anyrdma run`, and the other on rxe or siw.
//!
//! `ANYRDMA_TEST_SHARE` picks a third of the pairs, and which end of each is ours. With `ANYRDMA_SOAK` all
//! run, each way.

#[path = "run/programs.rs"]
mod programs;
#[path = "run/pyverbs.rs"]
mod pyverbs;
mod support;

use std::env;

use libtest_mimic::{Arguments, Trial};
use programs::{End, PORT, Pair};
use support::{Launch, NAMESPACE, command};

fn main() {
    let (in_lab, is_soak) = (
        env::var_os("ANYRDMA_LAB").is_some(),
        env::var_os("ANYRDMA_SOAK").is_some(),
    );
    let share: usize = env::var("ANYRDMA_TEST_SHARE").map_or(0, |it| it.parse().unwrap());
    let mut trials = Vec::new();
    for (turn, pair) in (share..).zip(programs::all()) {
        for (device, meet) in [("rxe", with_rxe as fn(&Pair, bool)), ("siw", with_siw)] {
            // perftest's second connection races its server's listen, which only our client forgives.
            // ucmatose's server speaks first, which iWARP forbids and only siw's allows.
            let must_dial =
                pair.name.ends_with("-R") || (device, &*pair.name) == ("siw", "ucmatose");
            let roles: &[bool] = match device {
                "siw" if !pair.works_on_siw => &[],
                _ if !is_soak && turn % 3 != 0 => &[],
                _ if must_dial => &[false],
                _ if is_soak => &[false, true],
                _ => &[turn % 2 == 0],
            };
            for &we_serve in roles {
                let role = if we_serve { "server" } else { "client" };
                let (name, pair) = (format!("{device}::{}::as_{role}", pair.name), pair.clone());
                trials.push(Trial::test(name, move || {
                    meet(&pair, we_serve);
                    Ok(())
                }));
            }
        }
    }
    trials.extend(is_soak.then(|| Trial::test("rxe::pyverbs", pyverbs_on_rxe)));
    let kind = if in_lab {
        ""
    } else {
        "needs the lab: scripts/test"
    };
    let trials = trials
        .into_iter()
        .map(|it| it.with_kind(kind).with_ignored_flag(!in_lab));
    let namespace = |verb| in_lab.then(|| command(NAMESPACE).arg(verb).run().exits(0));
    namespace("up");
    let conclusion = libtest_mimic::run(&Arguments::from_args(), trials.collect());
    namespace("down");
    conclusion.exit();
}

fn with_rxe(pair: &Pair, we_serve: bool) {
    let launcher = "nsenter --net=/run/netns/user-roce anyrdma run";
    let host = if we_serve { "10.73.0.2" } else { "10.73.0.1" };
    meet(pair, we_serve, launcher, "rxe1", host);
}

fn with_siw(pair: &Pair, we_serve: bool) {
    let launcher = "env FI_VERBS_IFACE=dsiw anyrdma run -t user-iwarp";
    meet(pair, we_serve, launcher, "siw0", "10.72.0.1");
}

fn meet(pair: &Pair, we_serve: bool, launcher: &str, device: &str, host: &str) {
    let launch = |words: &str| command(&format!("{launcher} -- {words}"));
    let mut ends = [
        End {
            command: &command,
            device,
            gid: 1,
        },
        End {
            command: &launch,
            device: "anyrdma0",
            gid: 0,
        },
    ];
    ends.rotate_left(we_serve.into());
    let kernel_listens = || {
        command("rdma resource show cm_id")
            .run()
            .stdout
            .contains("LISTEN")
    };
    pair.run(ends, (host, PORT), || !we_serve && kernel_listens());
}

/// The counts that the manual gives beside ours.
fn pyverbs_on_rxe() -> Result<(), libtest_mimic::Failed> {
    let script = format!(
        "cd $(mktemp -d); {}",
        pyverbs::script("rxe0", "drxe", "unshare", "")
    );
    // It takes longer than `run` waits.
    let report = String::from_utf8(command("sh -ec").arg(script).output()?.stderr)?;
    assert!(
        report.contains("Ran 170 tests") && report.contains("skipped=73"),
        "{report}"
    );
    Ok(())
}
