//! The suite passes correct devices.

use axletree_conformance::{Fault, Outcome, Report, Simulator, SimulatorOptions, Suite, reference, self_test};
use axletree_core::{Cancel, Op, RunOptions, Split, Support};

fn assert_passes_all_but(report: &Report, declined: &[&str]) {
    assert!(report.is_ok(), "{report}");
    let unsupported = report.cases().iter().filter(|case| case.outcome != Outcome::Passed);
    assert_eq!(unsupported.map(|case| case.name.as_str()).collect::<Vec<_>>(), declined);
}

fn simulator(name: &str) -> Simulator {
    Simulator::new(name, SimulatorOptions::default())
}

#[test]
fn the_reference_passes() {
    assert_passes_all_but(&Suite::new().run(&reference()), &["stream/pinned_copies"]);
    self_test(&reference()).unwrap();
}

#[test]
fn the_simulator_passes_and_frees_everything() {
    let simulator = simulator("Sim");
    assert_passes_all_but(&Suite::new().run(simulator.device()), &["buffer/import", "stream/foreign_memory"]);
    assert_eq!(simulator.used_bytes(), 0);
}

#[test]
fn a_split_over_unlike_devices_passes() {
    let [first, idle, main] = ["A", "B", "C"].map(simulator);
    let shares = [(first.device(), 0.45), (idle.device(), 0.0), (&reference(), 0.2), (main.device(), 0.35)];
    let split = Split::new(&shares.map(|(device, share)| (device.clone(), share)), main.device()).unwrap();
    let declined = ["buffer/import", "stream/pinned_copies", "stream/foreign_memory"];
    assert_passes_all_but(&Suite::new().run(split.device()), &declined);
    assert!(first.peak_bytes() > 0 && idle.peak_bytes() == 0);
    assert_eq!([first.used_bytes(), main.used_bytes()], [0, 0]);
}

#[test]
fn a_split_whose_main_device_is_the_host_and_has_no_share_passes() {
    let (host, other) = (reference(), simulator("A"));
    let split = Split::new(&[(host.clone(), 0.0), (other.device().clone(), 1.0)], &host).unwrap();
    for filter in ["q4_0", "stream", "bad_index"] {
        let report = Suite::new().filter(filter).run(split.device());
        assert!(report.is_ok() && report.passed() > 5, "{report}");
    }
}

#[test]
fn declining_is_not_failing() {
    let only_sums = |node: &axletree_core::Node| match node.op() {
        Op::SumRows => Support::Yes,
        _ => Support::No("it only sums".into()),
    };
    let simulator = Simulator::new("Sim", SimulatorOptions::default().supports(only_sums).max_buffer(100_000));
    let report = Suite::new().filter("_rows/Dense").run(simulator.device());
    assert_eq!((report.passed(), report.failed()), (7, 0), "{report}");
    assert!(
        report.cases().iter().any(|case| matches!(&case.outcome, Outcome::Unsupported(why) if why.contains("100000")))
    );
    let report = Suite::new().filter("MATMUL q8_0").run(simulator.device());
    assert!(report.cases().len() > 20);
    assert!(report.cases().iter().all(|case| case.outcome == Outcome::Unsupported("it only sums".into())));
    self_test(simulator.device()).unwrap();
}

#[test]
fn cancelling_ends_the_suite() {
    let cancel = Cancel::new();
    let suite = Suite::new().filter("tanh").options(RunOptions::new().cancel(cancel.clone()));
    let report = suite.run_with(&reference(), |_| cancel.cancel());
    assert_eq!((report.cases().len(), report.passed()), (1, 1));
    assert!(suite.names().len() > 1);
}

#[test]
fn a_device_that_does_not_open_fails_once() {
    let simulator = simulator("Sim");
    simulator.fail(Fault::Open, 0);
    let report = Suite::new().run(simulator.device());
    assert_eq!((report.cases().len(), report.failed()), (1, 1), "{report}");
}
