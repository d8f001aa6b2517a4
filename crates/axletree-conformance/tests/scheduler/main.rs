//! The core's scheduler, registry and ordering, over simulated devices.

mod experts;
mod faults;
mod placement;
mod random;
mod registry;
mod resets;
mod soundness;
mod split;
mod unwinding;

use axletree_conformance::{Simulator, SimulatorOptions, reference};
use axletree_core::{
    BufferType, DType, Device, Dim, Graph, Layout, Op, Plan, Result, RunOptions, Session, Tensor, Unary, Value,
};

const WIDTH: usize = 64;
const TANH: Op = Op::Unary(Unary::Tanh);

fn simulator(name: &str) -> Simulator {
    Simulator::new(name, SimulatorOptions::default())
}

fn random_bytes(layout: &Layout, seed: u64, magnitude: f32) -> Vec<u8> {
    let mut bytes = vec![0; layout.size()];
    axletree_quant::fill_random(layout.dtype(), seed, magnitude, &mut bytes).unwrap();
    bytes
}

fn random_tensor(memory: &BufferType, layout: Layout, seed: u64) -> Result<Tensor> {
    let tensor = memory.tensor(layout)?;
    tensor.write(&random_bytes(&layout, seed, 0.3)).map(|()| tensor)
}

/// Layers of a product and a `tanh`, one for each memory that holds a matrix.
struct Stack {
    graph: Graph,
    ports: Ports,
}

#[derive(Clone, Copy)]
struct Ports {
    width: usize,
    tokens: Dim,
    input: Value,
    output: Value,
}

impl Stack {
    fn new(memories: &[&BufferType]) -> Stack {
        Stack::of_width(WIDTH, memories)
    }

    fn of_width(width: usize, memories: &[&BufferType]) -> Stack {
        let mut graph = Graph::new();
        let tokens = graph.variable("tokens", 32);
        let input = graph.input("x", DType::F32, [width.into(), tokens]).unwrap();
        let mut x = input;
        for (layer, memory) in memories.iter().enumerate() {
            graph.label(&format!("layer {layer}"));
            let matrix = random_tensor(memory, Layout::weights(DType::Q8_0, &[width, width]).unwrap(), layer as u64);
            let matrix = graph.tensor("matrix", &matrix.unwrap()).unwrap();
            x = graph.matmul(matrix, x).and_then(|product| graph.apply(TANH, &[product])).unwrap();
        }
        let output = graph.output(x).unwrap();
        Stack { graph, ports: Ports { width, tokens, input, output } }
    }

    fn plan(&self, devices: &[&Device]) -> Plan {
        Plan::new(self.graph.clone(), &devices.iter().copied().cloned().collect::<Vec<_>>()).unwrap()
    }
}

impl Ports {
    fn run(&self, session: &mut Session, tokens: usize, options: &RunOptions) -> Result<Vec<f32>> {
        session.resize(&[(self.tokens, tokens)])?;
        session.write(self.input, &random_bytes(&Layout::new(DType::F32, &[self.width, tokens])?, 99, 1.0))?;
        session.run(options)?;
        session.to_vec(self.output)
    }

    /// Checks a run against the same layers on the reference alone.
    fn assert_correct(&self, session: &mut Session, layers: usize, tokens: usize) {
        let cpu = reference();
        let alone = Stack::of_width(self.width, &vec![cpu.buffer_type(); layers]);
        let expected = alone.ports.run(&mut alone.plan(&[&cpu]).start().unwrap(), tokens, &RunOptions::new()).unwrap();
        assert!(expected.iter().any(|value| value.abs() > 1e-3));
        assert_eq!(self.run(session, tokens, &RunOptions::new()).unwrap(), expected);
    }
}
