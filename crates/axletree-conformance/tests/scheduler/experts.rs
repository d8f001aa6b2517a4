//! Borrowing a GPU for experts that stay on the host.

use axletree_conformance::{Activity, Simulator, SimulatorOptions, reference};
use axletree_core::{DType, Device, Dim, ErrorKind, Graph, Layout, Node, Op, Plan, Result, RunOptions, Session};
use axletree_core::{Support, Value};

use crate::{TANH, WIDTH, random_bytes, random_tensor};

const EXPERTS: usize = 16;
const USED: usize = 2;
const EXPERT_BYTES: u64 = (WIDTH * WIDTH / 32 * 34) as u64;

struct Moe {
    session: Session,
    tokens: Dim,
    /// The activations, and two lists of ids with room for one more than are used.
    inputs: [Value; 3],
    output: Value,
}

impl Moe {
    /// Two stacks share the first ids, and the first stack is then used again with the second.
    fn new(devices: &[Device], layout: fn(DType, &[usize]) -> Result<Layout>) -> Result<Moe> {
        let (mut graph, layout) = (Graph::new(), layout(DType::Q8_0, &[WIDTH, WIDTH, EXPERTS])?);
        let tokens = graph.variable("tokens", 8);
        let inputs @ [mut x, first, second] = [
            graph.input("x", DType::F32, [WIDTH.into(), 1.into(), tokens])?,
            graph.input("first", DType::I32, [(USED + 1).into(), tokens])?,
            graph.input("second", DType::I32, [(USED + 1).into(), tokens])?,
        ];
        let mut stack =
            |seed| graph.tensor("experts", &random_tensor(devices.last().unwrap().buffer_type(), layout, seed)?);
        let (up, down) = (stack(1)?, stack(2)?);
        let first = graph.slice(first, 0, 0, USED)?;
        // These are computed where they are used, as a router's are.
        let second = graph.contiguous(second).and_then(|ids| graph.slice(ids, 0, 0, USED))?;
        for (experts, ids) in [(up, first), (down, first), (up, second)] {
            x = graph.apply(Op::MatMulId, &[experts, x, ids]).and_then(|product| graph.apply(TANH, &[product]))?;
        }
        let output = graph.output(x)?;
        Ok(Moe { session: Plan::new(graph, devices)?.start()?, tokens, inputs, output })
    }

    fn run(&mut self, first: &[[i32; USED + 1]], second: &[[i32; USED + 1]]) -> Result<Vec<f32>> {
        let Moe { session, tokens, inputs, output } = self;
        session.resize(&[(*tokens, first.len())])?;
        session.write(inputs[0], &random_bytes(&Layout::new(DType::F32, &[WIDTH, first.len()])?, 9, 1.0))?;
        session.write(inputs[1], first.as_flattened())?;
        session.write(inputs[2], second.as_flattened())?;
        session.run(&RunOptions::new())?;
        session.to_vec(*output)
    }

    fn copied_experts(&mut self) -> Vec<u64> {
        let copies = self.session.take_events().into_iter().filter(|event| event.is_copy && event.label == "experts");
        copies.map(|event| event.bytes / EXPERT_BYTES).collect()
    }
}

/// It is worth borrowing from 3 tokens up.
fn lender(has_pinned_memory: bool) -> Simulator {
    let is_large = |node: &Node| *node.op() == Op::MatMulId && node.output().layout.shape()[2] >= 3;
    let supports = move |node: &Node| if is_large(node) { Support::Offload } else { Support::Yes };
    Simulator::new("GPU", SimulatorOptions::default().supports(supports).pinned(has_pinned_memory))
}

#[test]
fn only_the_chosen_experts_are_copied_and_through_pinned_memory() -> Result<()> {
    let gpu = lender(true);
    let mut moe = Moe::new(&[gpu.device().clone(), reference()], Layout::weights)?;
    gpu.take_log();
    moe.session.set_profiling(true);
    moe.run(&[[0, 1, 9], [1, 15, 9], [7, -1, 9]], &[[3, 4, 0]; 3])?;
    assert_eq!(moe.copied_experts(), [4, 4, 2]);
    let sent = gpu.take_log().into_iter().filter_map(|entry| match entry {
        Activity::Copy { bytes, pageable: false, .. } => Some(bytes as u64 / EXPERT_BYTES),
        _ => None,
    });
    assert_eq!(sent.sum::<u64>(), 10);
    moe.run(&[[0, 1, 9]; 2], &[[3, 4, 0]; 2])?;
    assert_eq!(moe.copied_experts(), [0; 0]);
    let route = moe.session.plan().route(&[(moe.tokens, 3)])?;
    assert_eq!((route.borrowed_nodes, route.copied_bytes / EXPERT_BYTES), (3, 3 * 3 * USED as u64));
    Ok(())
}

#[test]
fn any_choice_gives_the_hosts_results_even_after_a_bad_id() -> Result<()> {
    let layouts: [fn(DType, &[usize]) -> _; 2] = [Layout::weights, Layout::new];
    for (layout, is_pinned) in layouts.into_iter().flat_map(|layout| [(layout, true), (layout, false)]) {
        let (mut moe, mut alone) =
            (Moe::new(&[lender(is_pinned).device().clone(), reference()], layout)?, Moe::new(&[reference()], layout)?);
        assert_eq!(moe.run(&[[0, 16, 0]; 3], &[[0; 3]; 3]).unwrap_err().kind(), ErrorKind::BadIndex);
        for seed in 0..12 {
            let draws = random_bytes(&Layout::new(DType::Q8_0, &[64])?, seed, 1.0);
            let ids: Vec<i32> = draws[2..].iter().map(|&draw| i32::from(draw) % (EXPERTS as i32 + 1) - 1).collect();
            let (ids, tokens) = (ids.as_chunks().0, 3 + seed as usize % 6);
            let (first, second) = (&ids[..tokens], &ids[8..][..tokens]);
            assert_eq!(moe.run(first, second)?, alone.run(first, second)?, "seed {seed}");
        }
    }
    Ok(())
}
