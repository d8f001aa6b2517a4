//! Where nodes run, what is copied, and what the plan says about it.

use axletree_conformance::{Activity, Simulator, SimulatorOptions, reference};
use axletree_core::{DType, Device, ErrorKind, Graph, Layout, Node, Op, Plan, PlanOptions, RunOptions, Support};

use crate::{Stack, TANH, WIDTH, random_tensor, simulator};

fn route(plan: &Plan, stack: &Stack, tokens: usize) -> (Vec<(String, usize)>, u64) {
    let route = plan.route(&[(stack.ports.tokens, tokens)]).unwrap();
    (route.runs.iter().map(|(device, nodes)| (device.name().into(), *nodes)).collect(), route.copied_bytes)
}

fn declining(name: &str, op: Op) -> Simulator {
    let supports =
        move |node: &Node| if *node.op() == op { Support::No("no such kernel".into()) } else { Support::Yes };
    Simulator::new(name, SimulatorOptions::default().supports(supports))
}

/// A GPU that is worth borrowing from 16 tokens up.
fn lender() -> Simulator {
    let is_large = |node: &Node| *node.op() == Op::MatMul && node.output().layout.rows() >= 16;
    let supports = move |node: &Node| if is_large(node) { Support::Offload } else { Support::Yes };
    Simulator::new("GPU", SimulatorOptions::default().supports(supports))
}

#[test]
fn layers_run_where_their_weights_are_in_one_run_each() {
    let (a, b, cpu) = (simulator("A"), simulator("B"), reference());
    let devices = [a.device(), b.device(), &cpu];
    let stack = Stack::new(&[0, 0, 0, 1, 1, 2].map(|device| devices[device].buffer_type()));
    let plan = stack.plan(&devices);
    let runs = vec![("A".into(), 6), ("B".into(), 4), ("Reference".into(), 2)];
    assert_eq!(route(&plan, &stack, 1), (runs, 3 * 4 * WIDTH as u64));
    assert!(plan.fallbacks().is_empty());
    stack.ports.assert_correct(&mut plan.start().unwrap(), 6, 5);
}

#[test]
fn a_fallback_is_reported_and_strict_mode_refuses_it() {
    let (gpu, cpu) = (declining("GPU", TANH), reference());
    let stack = Stack::new(&[gpu.device().buffer_type(); 2]);
    let plan = stack.plan(&[gpu.device(), &cpu]);
    let reports: Vec<String> = plan.fallbacks().iter().map(ToString::to_string).collect();
    assert_eq!(
        reports,
        [0, 1].map(|n| format!("layer {n} tanh(F32[64, 32]) runs on Reference, not GPU: no such kernel"))
    );
    assert_eq!(route(&plan, &stack, 1).1, 4 * 4 * WIDTH as u64);
    stack.ports.assert_correct(&mut plan.start().unwrap(), 2, 5);

    let (devices, strict) = ([gpu.device().clone(), cpu], PlanOptions::default().strict(true));
    let refused = Plan::with_options(stack.graph.clone(), &devices, &strict).unwrap_err();
    assert!(refused.kind() == ErrorKind::Unsupported && refused.to_string().contains(&reports[0]), "{refused}");
    let impossible = Plan::new(stack.graph, &devices[..1]).unwrap_err().to_string();
    assert!(
        impossible.contains("no device can run tanh") && impossible.contains("GPU: no such kernel"),
        "{impossible}"
    );
}

#[test]
fn a_tensor_larger_than_any_buffer_goes_elsewhere_with_the_reason() {
    let (gpu, cpu) = (Simulator::new("GPU", SimulatorOptions::default().max_buffer(5000)), reference());
    let stack = Stack::new(&[gpu.device().buffer_type()]);
    let plan = stack.plan(&[gpu.device(), &cpu]);
    assert!(plan.fallbacks()[0].reason.contains("larger than its largest buffer, of 5000 bytes"));
    stack.ports.assert_correct(&mut plan.start().unwrap(), 1, 32);
}

#[test]
fn many_tensors_share_as_few_buffers_as_the_limit_allows() {
    let gpu = Simulator::new("GPU", SimulatorOptions::default().max_buffer(1 << 20));
    let tensors = gpu.device().buffer_type().tensors(&[Layout::weights(DType::F32, &[256, 250]).unwrap(); 20]).unwrap();
    let mut buffers: Vec<_> = tensors.iter().map(|tensor| tensor.buffer().clone()).collect();
    buffers.dedup();
    assert_eq!(buffers.len(), 5);
}

#[test]
fn thousands_of_runs_and_hundreds_of_crossing_inputs() {
    let on = |devices: &[Device]| {
        let mut graph = Graph::new();
        let inputs: Vec<_> = (0..200).map(|_| graph.input("x", DType::F32, [4]).unwrap()).collect();
        let gains =
            [0, 1].map(|n| random_tensor(devices[n].buffer_type(), Layout::new(DType::F32, &[4]).unwrap(), n as u64));
        let gains = gains.map(|gain| graph.tensor("gain", &gain.unwrap()).unwrap());
        // These are made on the first device and all needed, in one run, on the second.
        let crossing: Vec<_> = inputs.iter().map(|&input| graph.mul(input, gains[0]).unwrap()).collect();
        let mut sum = graph.mul(crossing[0], gains[1]).unwrap();
        for part in crossing {
            sum = graph.add(sum, gains[1]).and_then(|sum| graph.add(sum, part)).unwrap();
        }
        for step in 0..4000 {
            sum = graph.add(sum, gains[step % 2]).unwrap();
        }
        let output = graph.output(sum).unwrap();
        let plan = Plan::new(graph, devices).unwrap();
        let runs = plan.route(&[]).unwrap().runs.len();
        let mut session = plan.start().unwrap();
        inputs.iter().zip(0u8..).for_each(|(&input, n)| session.write(input, &[f32::from(n); 4]).unwrap());
        session.run(&RunOptions::new()).unwrap();
        (runs, session.to_vec::<f32>(output).unwrap())
    };
    let cpu = reference();
    let (split, alone) = (on(&["A", "B"].map(|name| simulator(name).device().clone())), on(&[cpu.clone(), cpu]));
    assert_eq!((split.0, alone.0), (4002, 1));
    assert_eq!(split.1, alone.1);
}

#[test]
fn only_large_batches_borrow_a_gpu() {
    let (gpu, cpu) = (lender(), reference());
    let stack = Stack::of_width(256, &[cpu.buffer_type(); 8]);
    let plan = stack.plan(&[gpu.device(), &cpu]);
    let (matrix, rows) = (256 * 256 / 32 * 34, 32 * 256 * 4);
    assert_eq!(route(&plan, &stack, 15), (vec![("Reference".into(), 16)], 0));
    let (runs, copied) = route(&plan, &stack, 32);
    assert!(runs.iter().all(|(device, _)| device == "GPU") && plan.fallbacks().is_empty());
    assert_eq!(copied, 8 * matrix + rows);
    let mut session = plan.start().unwrap();
    [32, 1, 16].into_iter().for_each(|tokens| stack.ports.assert_correct(&mut session, 8, tokens));
    assert!(gpu.peak_bytes() < 4 * matrix, "it held {} bytes", gpu.peak_bytes());

    let devices = [gpu.device().clone(), cpu];
    let never = Plan::with_options(stack.graph.clone(), &devices, &PlanOptions::default().borrow(false)).unwrap();
    assert_eq!(route(&never, &stack, 32), (vec![("Reference".into(), 16)], 0));
}

#[test]
fn the_next_borrowed_matrix_is_copied_while_this_one_is_used() {
    let (gpu, cpu) = (lender(), reference());
    // Plain matrices in pinned memory need no conversion on the host.
    let (mut graph, layout) = (Graph::new(), Layout::new(DType::F32, &[256, 256]).unwrap());
    let mut x = graph.input("x", DType::F32, [256, 16]).unwrap();
    for seed in 0..4 {
        let matrix = random_tensor(gpu.device().pinned_buffer_type().unwrap(), layout, seed).unwrap();
        x = graph.tensor("matrix", &matrix).and_then(|matrix| graph.matmul(matrix, x)).unwrap();
    }
    let mut session = Plan::new(graph, &[gpu.device().clone(), cpu]).and_then(Plan::start).unwrap();
    gpu.take_log();
    session.run(&RunOptions::new()).unwrap();
    let log = gpu.take_log();
    let queued = log.iter().take_while(|entry| !matches!(entry, Activity::Finished { .. }));
    let order = queued.filter_map(|entry| match *entry {
        Activity::Run { stream, .. } => Some(format!("run{stream}")),
        Activity::Copy { stream, bytes, pageable: false } if bytes == layout.size() => Some(format!("copy{stream}")),
        _ => None,
    });
    assert_eq!(order.collect::<Vec<_>>().join(" "), "copy0 run0 copy1 run0 copy1 run0 copy1 run0", "{log:?}");
}

#[test]
fn the_gpu_has_work_while_the_host_unpacks_borrowed_weights() {
    let (gpu, cpu) = (lender(), reference());
    let stack = Stack::of_width(256, &[cpu.buffer_type(); 6]);
    let mut session = stack.plan(&[gpu.device(), &cpu]).start().unwrap();
    gpu.take_log();
    stack.ports.assert_correct(&mut session, 6, 32);
    // The first matrix is written by the host, which leaves a fence on stream 0 but no entry.
    let (mut unfinished, mut backlog_at_each_run) = (1, Vec::new());
    for entry in gpu.take_log() {
        if matches!(entry, Activity::Run { .. }) {
            backlog_at_each_run.push(unfinished);
        }
        match entry {
            Activity::Run { stream: 0, .. } | Activity::Copy { stream: 0, .. } => unfinished += 1,
            Activity::Finished { stream: 0 } => unfinished -= 1,
            _ => {}
        }
    }
    assert!(
        backlog_at_each_run.len() == 6 && backlog_at_each_run[1..].iter().all(|&backlog| backlog > 0),
        "{backlog_at_each_run:?}"
    );
}

#[test]
fn copies_between_devices_use_pinned_memory_and_never_block_the_host() {
    let gpus = ["A", "B", "C"].map(simulator);
    let stack = Stack::new(&[0, 1, 2, 0].map(|index| gpus[index].device().buffer_type()));
    let mut session = stack.plan(&gpus.each_ref().map(Simulator::device)).start().unwrap();
    stack.ports.assert_correct(&mut session, 4, 2);
    gpus.iter().for_each(|gpu| drop(gpu.take_log()));
    session.run(&RunOptions::new()).unwrap();
    for log in gpus.each_ref().map(Simulator::take_log) {
        let is_finished = |entry: &Activity| matches!(entry, Activity::Finished { .. });
        assert!(log.iter().skip_while(|entry| !is_finished(entry)).all(is_finished), "{log:?}");
        assert!(log.iter().any(|entry| matches!(entry, Activity::Copy { pageable: false, .. })), "{log:?}");
        assert!(!log.iter().any(|entry| matches!(entry, Activity::Copy { pageable: true, .. })), "{log:?}");
    }
}

#[test]
fn an_arena_holds_only_what_is_alive() {
    let gpu = simulator("GPU");
    let plan = Stack::new(&[gpu.device().buffer_type(); 50]).plan(&[gpu.device()]);
    let arena: u64 = plan.memory().iter().filter(|used| used.device.is_some()).map(|used| used.bytes).sum();
    assert_eq!(arena, 2 * 32 * 4 * WIDTH as u64);
}

#[test]
fn a_profile_covers_each_device_and_the_copies() {
    let (gpu, cpu) = (simulator("GPU"), reference());
    let stack = Stack::new(&[gpu.device().buffer_type(), gpu.device().buffer_type(), cpu.buffer_type()]);
    let mut session = stack.plan(&[gpu.device(), &cpu]).start().unwrap();
    session.set_profiling(true);
    stack.ports.assert_correct(&mut session, 3, 2);
    let events = session.take_events();
    let mut rows: Vec<_> = events.iter().map(|event| format!("{} {}", event.device, event.name)).collect();
    rows.sort();
    let counts: Vec<_> = rows.chunk_by(String::eq).map(|same| format!("{} x{}", same[0], same.len())).collect();
    let wanted = [
        "GPU matmul Q8_0 x2",
        "GPU tanh F32 x2",
        "GPU transfer x2",
        "Reference matmul Q8_0 x1",
        "Reference tanh F32 x1",
    ];
    assert_eq!(counts, wanted);
    let product = events.iter().find(|event| event.device == "Reference" && event.name.starts_with("matmul")).unwrap();
    assert_eq!((product.operations, product.bytes), (2 * 64 * 64 * 2, 64 * 68 + 2 * 2 * 64 * 4));
}

#[test]
fn with_strict_inputs_one_that_was_not_written_is_named() {
    let (cpu, options) = (reference(), RunOptions::new());
    let stack = Stack::new(&[cpu.buffer_type()]);
    let mut session = stack.plan(&[&cpu]).start().unwrap();
    session.run(&options).unwrap();
    session.set_strict_inputs(true);
    for tokens in [2, 3] {
        session.resize(&[(stack.ports.tokens, tokens)]).unwrap();
        session.write(stack.ports.input, &[0f32; 1]).unwrap_err();
        let error = session.run(&options).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains("the input x has not"),
            "{error}"
        );
        stack.ports.assert_correct(&mut session, 1, tokens);
        session.run(&options).unwrap();
    }
    session.resize(&[(stack.ports.tokens, 0)]).and_then(|()| session.run(&options)).unwrap();
}
