//! Failures and cancellation give an error, and leave the next run correct.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axletree_conformance::{Fault, Simulator, SimulatorOptions, reference};
use axletree_core::{Cancel, DType, Error, ErrorKind, Graph, Layout, Plan, Result, RunOptions};

use crate::random::{Machine, Model};
use crate::{Stack, simulator};

/// Loads and runs a model, trying each stage again if it fails, and returns the errors.
fn persist(seed: u64, machine: &Machine, expected: &[Vec<u8>]) -> Vec<Error> {
    fn retry<T>(errors: &mut Vec<Error>, mut attempt: impl FnMut() -> Result<T>) -> T {
        attempt().map_err(|error| errors.push(error)).or_else(|()| attempt()).expect("the second attempt works")
    }
    let mut errors = Vec::new();
    let model = retry(&mut errors, || Model::random(seed, machine));
    let mut session = retry(&mut errors, || model.plan(machine)?.start());
    assert!(retry(&mut errors, || model.exercise(seed, &mut session)) == expected, "seed {seed} after {errors:?}");
    errors
}

#[test]
fn each_operation_fails_in_turn() {
    let mut injected = vec![0; Fault::ALL.len()];
    for seed in 0..24 {
        let (machine, expected) = (Machine::random(seed), Model::expected(seed));
        for simulator in &machine.simulators {
            for (&kind, injected) in Fault::ALL.iter().zip(&mut injected) {
                for nth in 0.. {
                    simulator.fail(kind, nth);
                    let errors = persist(seed, &machine, &expected);
                    assert!(machine.used_bytes().iter().all(|&bytes| bytes == 0), "seed {seed}: {kind:?} {nth} leaks");
                    // Pinning is optional, so its failure is no error.
                    let unused = simulator.heal();
                    let wanted = usize::from(!unused && kind != Fault::Pinning);
                    assert_eq!(errors.len(), wanted, "seed {seed}: {kind:?} {nth} gave {errors:?}");
                    assert!(errors.iter().all(|error| error.to_string().contains("simulated failure")), "{errors:?}");
                    if unused {
                        break;
                    }
                    *injected += 1;
                }
            }
        }
    }
    assert!(injected.iter().all(|&count| count >= 20), "too few faults of some kind: {injected:?}");
}

#[test]
fn a_failed_run_names_its_device_and_has_no_results() {
    let gpu = simulator("GPU7");
    let stack = Stack::new(&[gpu.device().buffer_type(); 2]);
    let mut session = stack.plan(&[gpu.device()]).start().unwrap();
    stack.ports.assert_correct(&mut session, 2, 3);
    gpu.fail(Fault::Run, 0);
    let error = session.run(&RunOptions::new()).unwrap_err();
    assert!(error.to_string().starts_with("GPU7: "), "{error}");
    assert!(session.to_vec::<f32>(stack.ports.output).is_err());
    stack.ports.assert_correct(&mut session, 2, 3);
}

#[test]
fn cancelling_stops_within_a_few_nodes_on_any_mix_of_devices() {
    const LAYERS: usize = 12;
    let (a, b, cpu) = (simulator("A"), simulator("B"), reference());
    let devices = [a.device(), b.device(), &cpu];
    let stack = Stack::new(&(0..LAYERS).map(|layer| devices[layer / 4].buffer_type()).collect::<Vec<_>>());
    let mut session = stack.plan(&devices).start().unwrap();
    for allowed in 0..2 * LAYERS {
        let asked = Arc::new(AtomicUsize::new(0));
        let counter = asked.clone();
        let cancel = Cancel::when(move || counter.fetch_add(1, Ordering::Relaxed) >= allowed);
        let error = stack.ports.run(&mut session, 2, &RunOptions::new().cancel(cancel)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        // Each node that starts has asked first; afterwards, each run that was already queued asks once.
        assert!(asked.load(Ordering::Relaxed) <= allowed + devices.len());
        stack.ports.assert_correct(&mut session, LAYERS, 2);
    }
}

#[test]
fn a_bad_index_is_an_error_and_the_next_run_works() {
    let gpu = simulator("GPU");
    let table = gpu.device().buffer_type().tensor(Layout::new(DType::F32, &[1, 3]).unwrap()).unwrap();
    table.write(&[10f32, 11.0, 12.0]).unwrap();
    let mut graph = Graph::new();
    let (table, id) = (graph.tensor("table", &table).unwrap(), graph.input("id", DType::I32, [1]).unwrap());
    let row = graph.get_rows(table, id).and_then(|row| graph.output(row)).unwrap();
    let mut session = Plan::new(graph, &[gpu.device().clone()]).and_then(Plan::start).unwrap();
    let mut look_up = |index: i32| session.write(id, &[index]).and_then(|()| session.run(&RunOptions::new()));
    assert_eq!(look_up(3).unwrap_err().kind(), ErrorKind::BadIndex);
    look_up(2).unwrap();
    assert_eq!(session.to_vec::<f32>(row).unwrap(), [12.0]);
}

#[test]
fn exactly_the_planned_memory_is_enough_and_a_byte_less_is_an_error() {
    let start = |capacity: u64| {
        let gpu = Simulator::new("GPU", SimulatorOptions::default().capacity(capacity).scratch(1000));
        let stack = Stack::new(&[gpu.device().buffer_type(); 3]);
        let plan = stack.plan(&[gpu.device()]);
        let planned = plan.memory().iter().filter(|used| used.device.is_some()).map(|used| used.bytes).sum::<u64>();
        let needed = gpu.used_bytes() + planned;
        (needed, plan.start().and_then(|mut session| stack.ports.run(&mut session, 32, &RunOptions::new())))
    };
    let (needed, _) = start(u64::MAX);
    start(needed).1.unwrap();
    assert_eq!(start(needed - 1).1.unwrap_err().kind(), ErrorKind::OutOfMemory);
}
