//! Any calls to the graph builder, and any nodes over raw strides. What the validator accepts must run in the
//! reference interpreter, which checks every index, without a panic.

#![no_main]

use axletree_conformance::reference;
use axletree_core::{
    Binary, DType, Dim, Glu, Graph, Layout, Node, Op, Operand, Plan, Program, Result, Rope, RunOptions, Unary, Value,
};
use libfuzzer_sys::arbitrary::{Arbitrary, Unstructured};

const MAX_STEPS: usize = 24;
/// Larger tensors are validated and planned, but not run.
const MAX_RUN_VALUES: usize = 1 << 12;
const BUFFER_BYTES: usize = 1 << 13;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut choices = Choices(Unstructured::new(bytes));
    let _ = if choices.any() { run_graph(&mut choices) } else { run_program(&mut choices) };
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
        (0..self.below(6)).map(|_| item(self)).collect()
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

    fn op(&mut self) -> Op {
        let (a, b): (f32, f32) = self.any();
        match self.below(16) {
            0 => Op::Copy,
            1 => Op::Binary(self.one_of(&[Binary::Add, Binary::Sub, Binary::Mul, Binary::Div])),
            2 => Op::Unary(self.one_of(&[Unary::Affine { scale: a, bias: b }, Unary::Clamp { min: a, max: b }])),
            3 => Op::Glu(self.one_of(&[Glu::Silu, Glu::Gelu, Glu::ClampedSilu { alpha: a, limit: b }])),
            4 => self.one_of(&[Op::RmsNorm { eps: a }, Op::LayerNorm { eps: a }]),
            5 => Op::MatMul,
            6 => Op::MatMulId,
            7 => Op::AddId,
            8 => Op::GetRows,
            9 => Op::SetRows,
            10 => Op::Rope(Rope::new(self.size() as u32, self.any(), a)),
            11 => Op::SoftMax { scale: a },
            12 => Op::Attention { scale: a, softcap: b },
            13 => Op::ArgSort { descending: self.any() },
            14 => Op::SumRows,
            _ => {
                let [before, after] = [(); 2].map(|()| [(); 4].map(|()| self.size() as u32));
                Op::Pad { before, after }
            }
        }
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

fn run_graph(choices: &mut Choices<'_>) -> Result<()> {
    let mut graph = Graph::new();
    let variable = graph.variable("length", choices.size());
    let mut values = vec![graph.input("first", DType::F32, [4])?];
    for _ in 0..choices.below(MAX_STEPS) {
        // A refused call must leave the graph usable.
        values.extend(add_step(choices, &mut graph, &values, variable));
    }
    let output = graph.output(choices.one_of(&values))?;
    let is_runnable = values.iter().all(|&value| graph.layout(value).is_ok_and(|layout| is_small(&layout)));
    let (plan, sizes) = (Plan::new(graph, &[reference()])?, [(variable, choices.size())]);
    let _ = (plan.memory(), plan.route(&sizes));
    if is_runnable {
        let mut session = plan.start()?;
        let _ = session.resize(&sizes);
        for &value in &values {
            let _ = session.write(value, &choices.some(Choices::any::<i32>));
        }
        session.run(&RunOptions::new())?;
        session.to_vec::<u8>(output)?;
    }
    Ok(())
}

fn add_step(choices: &mut Choices<'_>, graph: &mut Graph, values: &[Value], variable: Dim) -> Result<Value> {
    let dim = |choices: &mut Choices<'_>| if choices.below(5) == 4 { variable } else { choices.size().into() };
    let inputs = |choices: &mut Choices<'_>| choices.some(|choices| choices.one_of(values));
    let value = choices.one_of(values);
    match choices.below(10) {
        0 | 1 => graph.input("input", choices.dtype(), choices.some(dim)),
        2 => {
            let (layout, device) = (choices.layout()?, reference());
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

fn run_program(choices: &mut Choices<'_>) -> Result<()> {
    let operand = |choices: &mut Choices<'_>| {
        Ok::<_, axletree_core::Error>(Operand { buffer: choices.below(4), layout: choices.layout()? })
    };
    let nodes = choices.some(|choices| {
        let inputs = choices.some(operand).into_iter().collect::<Result<_>>()?;
        Ok::<_, axletree_core::Error>(Node::new(choices.op(), inputs, operand(choices)?)?.temporary(choices.any()))
    });
    let nodes: Vec<Node> = nodes.into_iter().flatten().collect();
    let _figures: Vec<_> = nodes.iter().map(|node| (node.bytes_moved(), node.operations())).collect();

    let device = reference();
    let buffers = (0..3).map(|_| device.buffer_type().allocate(BUFFER_BYTES)).collect::<Result<Vec<_>>>()?;
    buffers[0].clear(choices.any())?;
    let program = Program::new(buffers, nodes)?;
    let mut operands = program.nodes().iter().flat_map(|node| node.inputs().iter().chain([node.output()]));
    if operands.all(|operand| is_small(&operand.layout)) {
        let stream = device.stream()?;
        stream.run(&stream.compile(&program)?, &RunOptions::new())?.wait()?;
    }
    Ok(())
}
