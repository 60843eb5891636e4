//! Tests of the suite itself: that it can fail, and how its sessions behave.

mod manual;
mod sessions;
mod wrong;

use std::collections::HashSet;

use anyrdma::Side;
use anyrdma_conformance::{Mode, Outcome, Session, Settings, Subject, cases};

fn run(subject: &Subject, name: &str) -> Outcome {
    let case = cases().find(|case| case.name() == name).unwrap();
    let mut session = Session::local(subject, subject).unwrap();
    session
        .run(case, Mode::Negotiated, Side::Active, &Settings::default())
        .unwrap()
}

#[test]
fn every_case_has_a_name_and_a_rule_of_its_own() {
    let names: HashSet<_> = cases().map(|case| case.name()).collect();
    let rules: HashSet<_> = cases().map(|case| case.rule()).collect();
    assert_eq!(
        (names.len(), rules.len()),
        (cases().count(), cases().count())
    );
    assert!(names.len() >= 120);
}
