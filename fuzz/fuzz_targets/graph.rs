//! Three kinds of input, on any tier of the CPU backend:
//!
//! - Programs made from the ops' samples, whose results must match the reference interpreter's.
//! - Any calls to the graph builder, and any nodes over raw strides. What the validator accepts must run without a
//!   panic, on the CPU and in the reference, which checks every index.

#![no_main]

use std::sync::LazyLock;

use axletree_conformance::{fuzz, reference};
use axletree_core::description::{Sample, samples};
use axletree_core::{DType, Device, Dim, ErrorKind, Graph, Layout, Node, Op, Operand, Plan, Program, Registry, Result};
use axletree_core::{RunOptions, Value};
use axletree_cpu::CpuBackend;
use libfuzzer_sys::arbitrary::{Arbitrary, Unstructured};

const MAX_STEPS: usize = 24;
/// Larger tensors are validated and planned, but not run.
const MAX_RUN_VALUES: usize = 1 << 12;
const BUFFER_BYTES: usize = 1 << 13;

static SAMPLES: LazyLock<Vec<Sample>> = LazyLock::new(samples);
static TIERS: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let device = |tier: &&str| Registry::new().with(CpuBackend::with_tier(tier)).best().unwrap();
    CpuBackend::tiers().iter().map(device).collect()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut choices = Choices(Unstructured::new(bytes));
    let (cpu, options) = (&TIERS[choices.below(TIERS.len())], RunOptions::new().threads(1 + choices.below(2)));
    let run = match choices.below(3) {
        0 => run_graph,
        1 => run_program,
        _ => {
            let report = fuzz(cpu, choices.0.take_rest(), &options);
            return assert!(report.is_ok(), "{report}");
        }
    };
    let rest = choices.0.take_rest();
    for device in [&reference(), cpu] {
        // The core turns a backend's panic into this.
        let result = run(&mut Choices(Unstructured::new(rest)), device, &options);
        assert!(result.as_ref().err().is_none_or(|error| error.kind() != ErrorKind::Backend), "{result:?}");
    }
});

struct Choices<'a>(Unstructured<'a>);

impl<'a> Choices<'a> {
    fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    fn below(&mut self, end: usize) -> usize {
        usize::from(self.any::<u8>()) % end
    }

    fn one_of<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    fn some<T>(&mut self, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(8)).map(|_| item(self)).collect()
    }

    /// Mostly small, so that shapes often agree, and sometimes close to overflowing.
    fn size(&mut self) -> usize {
        match self.any::<u8>() {
            0..220 => self.one_of(&[1, 2, 3, 4, 0, 8, 32, 64, 256]),
            220..240 => self.any::<u16>().into(),
            _ => (1usize << self.below(64)).wrapping_sub(self.below(3)),
        }
    }

    fn dtype(&mut self) -> DType {
        if self.any() { self.one_of(DType::ALL) } else { self.one_of(&[DType::F32, DType::I32, DType::F16]) }
    }

    /// Any sample's op, with some of its parameters changed.
    fn op(&mut self) -> Op {
        let op = SAMPLES[self.below(SAMPLES.len())].op;
        let mut parameters = op.parameters();
        for _ in 0..self.below(4) {
            parameters.reals[self.below(4)] = self.any();
            parameters.integers[self.below(10)] = self.size() as u32;
        }
        Op::from_id(op.description().id, parameters).unwrap_or(op)
    }

    fn layout(&mut self) -> Result<Layout> {
        let (dtype, shape) = (self.dtype(), [(); 4].map(|()| self.size()));
        match self.below(4) {
            0 => Layout::weights(dtype, &shape)?.at(self.size()),
            1 => Layout::strided(dtype, shape, [(); 4].map(|()| self.size()), self.size()),
            _ => Layout::new(dtype, &shape)?.at(self.size()),
        }
    }
}

fn is_small(layout: &Layout) -> bool {
    layout.shape().iter().map(|&len| len.max(1)).product::<usize>() <= MAX_RUN_VALUES
}

fn run_graph(choices: &mut Choices<'_>, device: &Device, options: &RunOptions) -> Result<()> {
    let mut graph = Graph::new();
    let variable = graph.variable("length", choices.size());
    let mut values = vec![graph.input("first", DType::F32, [4])?];
    for _ in 0..choices.below(MAX_STEPS) {
        // A refused call must leave the graph usable.
        values.extend(add_step(choices, device, &mut graph, &values, variable));
    }
    let output = graph.output(choices.one_of(&values))?;
    let is_runnable = values.iter().all(|&value| graph.layout(value).is_ok_and(|layout| is_small(&layout)));
    let (plan, sizes) = (Plan::new(graph, std::slice::from_ref(device))?, [(variable, choices.size())]);
    let _ = (plan.memory(), plan.route(&sizes));
    if is_runnable {
        let mut session = plan.start()?;
        let _ = session.resize(&sizes);
        for &value in &values {
            let _ = session.write(value, &choices.some(Choices::any::<i32>));
        }
        session.run(options)?;
        session.to_vec::<u8>(output)?;
    }
    Ok(())
}

fn add_step(
    choices: &mut Choices<'_>,
    device: &Device,
    graph: &mut Graph,
    values: &[Value],
    variable: Dim,
) -> Result<Value> {
    let dim = |choices: &mut Choices<'_>| if choices.below(5) == 4 { variable } else { choices.size().into() };
    let inputs = |choices: &mut Choices<'_>| choices.some(|choices| choices.one_of(values));
    let value = choices.one_of(values);
    match choices.below(10) {
        0 | 1 => graph.input("input", choices.dtype(), choices.some(dim)),
        2 => {
            let layout = choices.layout()?;
            if layout.size() <= BUFFER_BYTES {
                graph.tensor("stored", &device.buffer_type().tensor(layout)?)
            } else {
                graph.declare("declared", layout, device.buffer_type())
            }
        }
        3 => graph.reshape(value, choices.some(dim)),
        4 => graph.permute(value, [(); 4].map(|()| choices.below(5))),
        5 => graph.slice(value, choices.below(5), choices.size(), dim(choices)),
        6 => graph.cast(value, choices.dtype()),
        7 => graph.apply_into(choices.op(), &inputs(choices), value).map(|()| value),
        _ => graph.apply(choices.op(), &inputs(choices)),
    }
}

fn run_program(choices: &mut Choices<'_>, device: &Device, options: &RunOptions) -> Result<()> {
    let operand = |choices: &mut Choices<'_>| {
        Ok::<_, axletree_core::Error>(Operand { buffer: choices.below(4), layout: choices.layout()? })
    };
    let nodes = choices.some(|choices| {
        let inputs = choices.some(operand).into_iter().collect::<Result<_>>()?;
        Ok::<_, axletree_core::Error>(Node::new(choices.op(), inputs, operand(choices)?)?.temporary(choices.any()))
    });
    let nodes: Vec<Node> = nodes.into_iter().flatten().collect();
    let _figures: Vec<_> = nodes.iter().map(|node| (node.bytes_moved(), node.operations())).collect();

    let buffers = (0..3).map(|_| device.buffer_type().allocate(BUFFER_BYTES)).collect::<Result<Vec<_>>>()?;
    buffers[0].clear(choices.any())?;
    let program = Program::new(buffers, nodes)?;
    let mut operands = program.nodes().iter().flat_map(|node| node.inputs().iter().chain([node.output()]));
    if operands.all(|operand| is_small(&operand.layout)) {
        let stream = device.stream()?;
        stream.run(&stream.compile(&program)?, options)?.wait()?;
    }
    Ok(())
}
