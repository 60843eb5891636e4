//! The cases of `verbs.c`, and the line that each is told for the rule that it breaks.

use crate::Test;
use crate::machine::Machine;
use crate::support::{Launch, USERSPACE, command};

/// A case, and words from each line that it gets on standard error.
const CASES: &[(&str, &[&str])] = &[
    (
        "wrong_remote_key",
        &["its key is unknown", "IBV_WC_REM_ACCESS_ERR"],
    ),
    (
        "missing_right",
        &["not open for that", "IBV_WC_REM_ACCESS_ERR"],
    ),
    (
        "wrong_local_key",
        &["is of no region in this protection domain"],
    ),
    (
        "no_receive",
        &["found no receive posted", "the peer had no receive posted"],
    ),
    (
        "short_receive",
        &["64, over the limit of 8", "IBV_WC_REM_INV_REQ_ERR"],
    ),
    (
        "receive_with_wrong_key",
        &["is of no region", "IBV_WC_REM_OP_ERR"],
    ),
    (
        "bad_state_change",
        &["ibv_modify_qp: a queue pair cannot move from RESET to RTS"],
    ),
    ("busy_queue", &["ibv_destroy_cq: a queue pair still uses"]),
    (
        "stale_handle",
        &[
            "ibv_dereg_mr: the ibv_mr is null, was destroyed",
            "ibv_destroy_qp",
        ],
    ),
    ("absent_calls", &[]),
    ("unattended_transfers", &[]),
    (
        "descriptors",
        &["IBV_EVENT_QP_ACCESS_ERR", "IBV_WC_REM_ACCESS_ERR"],
    ),
    ("manager_with_ece", &[]),
    ("threads_share_extended_queues", &[]),
    (
        "a_handler_interrupts_a_call",
        &["a signal handler has interrupted"],
    ),
    ("main_thread_leaves", &[]),
];

pub fn tests() -> Vec<(String, Test)> {
    vec![(
        "a_broken_rule_has_its_status_and_its_line".into(),
        Box::new(test),
    )]
}

fn test(machine: &Machine) {
    let mut gcc = command("gcc -std=c11 -Wall -Wextra -Werror -o");
    gcc.arg(machine.file("verbs"))
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/run/verbs.c"));
    gcc.args(["-libverbs", "-lrdmacm"]).run().exits(0);
    for case in ["a_listener_for_each_family", "a_listener_for_each_address"] {
        for flags in USERSPACE.map(|it| format!("-t {it}")) {
            machine
                .run(&flags, &format!("./verbs {case}"))
                .run()
                .exits(0);
        }
    }
    for (case, lines) in CASES {
        let outcome = machine
            .run("", &format!("./verbs {case}"))
            .run()
            .exits(0)
            .says(lines);
        assert_eq!(outcome.stderr.lines().count(), lines.len(), "{outcome}");
    }
}
