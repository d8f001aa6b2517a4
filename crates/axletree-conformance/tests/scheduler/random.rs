//! Seeded random graphs over random devices equal the reference, bit for bit.

use axletree_conformance::{Simulator, SimulatorOptions, reference};
use axletree_core::{BufferType, DType, Device, Dim, Glu, Graph, Layout, Node, Op, Plan, Result, RunOptions, Session};
use axletree_core::{Split, Support, Tensor, Value};
use fastrand::Rng;

use crate::{TANH, random_bytes, random_tensor};

const TOKENS: usize = 6;
const CELLS: usize = 8;

/// One to four simulators with random abilities, sometimes joined in a split, and then the reference.
pub struct Machine {
    pub simulators: Vec<Simulator>,
    pub devices: Vec<Device>,
    /// Where plain tensors may lie, and where weights may.
    memories: [Vec<BufferType>; 2],
}

impl Machine {
    pub fn random(seed: u64) -> Machine {
        let mut rng = Rng::with_seed(!seed);
        let simulators: Vec<_> = (0..rng.usize(1..=4)).map(|index| random_simulator(index, &mut rng)).collect();
        let mut devices: Vec<Device> = simulators.iter().map(|simulator| simulator.device().clone()).collect();
        if devices.len() > 1 && rng.u8(..4) == 0 {
            let shares: Vec<_> = devices.drain(..2).map(|member| (member, rng.f32() + 0.1)).collect();
            devices.insert(0, Split::new(&shares, &shares[rng.usize(..2)].0).unwrap().device().clone());
        }
        devices.push(reference());
        let plain = devices.iter().map(|device| device.buffer_type().clone()).chain([BufferType::host()]).collect();
        let weights = devices.iter().flat_map(|device| device.buffer_types().to_vec()).collect();
        Machine { simulators, devices, memories: [plain, weights] }
    }

    fn reference_only() -> Machine {
        let device = reference();
        Machine {
            simulators: Vec::new(),
            memories: [(); 2].map(|()| device.buffer_types().to_vec()),
            devices: vec![device],
        }
    }

    pub fn used_bytes(&self) -> Vec<u64> {
        self.simulators.iter().map(Simulator::used_bytes).collect()
    }
}

fn random_simulator(index: usize, rng: &mut Rng) -> Simulator {
    let (salt, declines, offloads) = (rng.u64(..), rng.u8(..5), rng.bool());
    let supports = move |node: &Node| {
        let kind = node.op().name().bytes().fold(salt, |hash, byte| hash.rotate_left(7) ^ u64::from(byte));
        if Rng::with_seed(kind ^ u64::from(node.inputs()[0].layout.dtype().ggml_id())).u8(..8) < declines {
            return Support::No("it lacks the kernel".into());
        }
        let is_large = *node.op() == Op::MatMul && node.output().layout.rows() >= 4;
        if offloads && is_large { Support::Offload } else { Support::Yes }
    };
    let options = SimulatorOptions::default()
        .supports(supports)
        .pinned(rng.bool())
        .peer_copies(rng.bool())
        .device_waits(rng.bool())
        .alignment(8 << rng.usize(..6))
        .scratch(100 * rng.usize(..2))
        .max_buffer(if rng.bool() { 8300 } else { usize::MAX });
    Simulator::new(&format!("Sim{index}"), options)
}

/// A random graph and its stored tensors. The seed alone decides what it computes.
pub struct Model {
    graph: Graph,
    sizes: [Dim; 2],
    inputs: [Value; 2],
    outputs: Vec<Value>,
    /// The tensors that the graph changes.
    states: Vec<Tensor>,
}

struct Builder<'a> {
    graph: Graph,
    machine: &'a Machine,
    rng: Rng,
    /// Apart from `rng`, so that the machine does not change the graph.
    placement: Rng,
    sizes: [Dim; 2],
    ids: Value,
    /// F32 values of shape `[32 or 64, tokens]`.
    pool: Vec<Value>,
    matrices: Vec<Value>,
    states: Vec<(Value, Tensor)>,
}

impl Builder<'_> {
    fn stored(&mut self, layout: Layout) -> Result<(Value, Tensor)> {
        let memories = &self.machine.memories[usize::from(layout.is_weights())];
        let tensor = random_tensor(&memories[self.placement.usize(..memories.len())], layout, self.rng.u64(..))?;
        Ok((self.graph.tensor("stored", &tensor)?, tensor))
    }

    /// Usually a recent value, so that chains form.
    fn pick(&mut self) -> Value {
        let reach = if self.rng.u8(..3) == 0 { self.pool.len() } else { self.pool.len().min(2) };
        self.pool[self.pool.len() - 1 - self.rng.usize(..reach)]
    }

    fn narrow(&mut self) -> Result<Value> {
        let value = self.pick();
        let start = self.rng.usize(..self.graph.layout(value)?.shape()[0] / 32) * 32;
        self.graph.slice(value, 0, start, 32)
    }

    fn state(&mut self) -> Result<Value> {
        if self.states.is_empty() || self.rng.u8(..4) == 0 {
            let dtype = [DType::F32, DType::F16, DType::Q8_0][self.rng.usize(..3)];
            let state = self.stored(Layout::new(dtype, &[32, CELLS])?)?;
            self.states.push(state);
        }
        Ok(self.states[self.rng.usize(..self.states.len())].0)
    }

    fn matrix(&mut self, width: usize) -> Result<Value> {
        let fits = |matrix: &&Value| self.graph.layout(**matrix).is_ok_and(|layout| layout.shape()[0] == width);
        if let Some(&known) = self.matrices.iter().rfind(fits).filter(|_| self.rng.u8(..3) == 0) {
            return Ok(known);
        }
        let (dtype, dims) =
            ([DType::Q4_0, DType::Q8_0, DType::F16][self.rng.usize(..3)], [width, 32 << self.rng.usize(..2)]);
        let layout = if self.rng.u8(..4) == 0 { Layout::new(dtype, &dims) } else { Layout::weights(dtype, &dims) };
        let (matrix, _) = self.stored(layout?)?;
        self.matrices.push(matrix);
        Ok(matrix)
    }

    fn add_nodes(&mut self) -> Result<()> {
        let ([tokens, cells], x) = (self.sizes, self.pick());
        let width = self.graph.layout(x)?.shape()[0];
        let result = match self.rng.u8(..15) {
            0 => self.graph.apply(TANH, &[x])?,
            1 => self.graph.apply(Op::RmsNorm { eps: 1e-5 }, &[x])?,
            2 => self.narrow().and_then(|other| self.graph.add(x, other))?,
            3 => self.graph.mul(x, x)?,
            4 => self.stored(Layout::new(DType::F32, &[width])?).and_then(|(gain, _)| self.graph.mul(x, gain))?,
            5 => {
                let inputs = [self.narrow()?, self.narrow()?];
                self.graph.apply(Op::Glu(Glu::Silu), &inputs)?
            }
            6..=8 => self.matrix(width).and_then(|matrix| self.graph.matmul(matrix, x))?,
            9 => self.matrix(width).and_then(|matrix| self.graph.get_rows(matrix, self.ids))?,
            10 => {
                let transposed = self.graph.permute(x, [1, 0, 2, 3])?;
                let halved = self.graph.cast(transposed, DType::F16)?;
                self.graph.permute(halved, [1, 0, 2, 3]).and_then(|back| self.graph.cast(back, DType::F32))?
            }
            11 => {
                let (state, rows) = (self.state()?, self.narrow()?);
                return self.graph.set_rows(state, rows, self.ids);
            }
            12 => {
                let (state, rows) = (self.state()?, self.narrow()?);
                let destination = self.graph.slice(state, 1, self.rng.usize(..=CELLS - TOKENS), tokens)?;
                return self.graph.apply_into(Op::Copy, &[rows], destination);
            }
            13 => self.state().and_then(|state| self.graph.get_rows(state, self.ids))?,
            _ => {
                let (q, k, v) = (self.narrow()?, self.state()?, self.state()?);
                let inputs = [q, self.graph.slice(k, 1, 0, cells)?, self.graph.slice(v, 1, 0, cells)?];
                let mixed = self.graph.apply(Op::Attention { scale: 1.0, softcap: 0.0 }, &inputs)?;
                self.graph.reshape(mixed, [32.into(), tokens])?
            }
        };
        self.pool.push(result);
        Ok(())
    }
}

impl Model {
    pub fn random(seed: u64, machine: &Machine) -> Result<Model> {
        Model::build(seed, machine, false)
    }

    /// With `keep_all`, every value is an output, so that the planner reuses nothing.
    fn build(seed: u64, machine: &Machine, keep_all: bool) -> Result<Model> {
        let mut graph = Graph::new();
        let sizes @ [tokens, _] = [graph.variable("tokens", TOKENS), graph.variable("cells", CELLS)];
        let inputs @ [x, ids] =
            [graph.input("x", DType::F32, [64.into(), tokens])?, graph.input("ids", DType::I32, [tokens])?];
        let (rng, placement, matrices, states) =
            (Rng::with_seed(seed), Rng::with_seed(seed ^ 1 << 40), Vec::new(), Vec::new());
        let mut builder = Builder { graph, machine, rng, placement, sizes, ids, pool: vec![x], matrices, states };
        (0..builder.rng.usize(1..30)).try_for_each(|_| builder.add_nodes())?;
        let Builder { mut graph, mut rng, pool, states, .. } = builder;
        let mut outputs = Vec::new();
        for (index, &value) in pool.iter().enumerate() {
            if rng.u8(..4) == 0 || index + 1 == pool.len() {
                outputs.push(graph.output(value)?);
            } else if keep_all {
                graph.output(value)?;
            }
        }
        Ok(Model { graph, sizes, inputs, outputs, states: states.into_iter().map(|(_, tensor)| tensor).collect() })
    }

    pub fn plan(&self, machine: &Machine) -> Result<Plan> {
        Plan::new(self.graph.clone(), &machine.devices)
    }

    /// Resets the states, runs several steps of changing size, and returns every output and then the states.
    pub fn exercise(&self, seed: u64, session: &mut Session) -> Result<Vec<Vec<u8>>> {
        let (mut rng, mut results) = (Rng::with_seed(seed), Vec::new());
        self.states.iter().try_for_each(|state| state.write(&random_bytes(state.layout(), rng.u64(..), 1.0)))?;
        for tokens in [1, TOKENS, rng.usize(..TOKENS), 1] {
            session.resize(&[(self.sizes[0], tokens), (self.sizes[1], rng.usize(CELLS - 1..=CELLS))])?;
            session.write(self.inputs[0], &random_bytes(&Layout::new(DType::F32, &[64, tokens])?, rng.u64(..), 1.0))?;
            session.write(self.inputs[1], &(0..tokens).map(|_| rng.i32(0..CELLS as i32)).collect::<Vec<_>>())?;
            session.run(&RunOptions::new())?;
            for &output in &self.outputs {
                results.push(session.to_vec(output)?);
            }
        }
        results.into_iter().map(Ok).chain(self.states.iter().map(Tensor::to_vec)).collect()
    }

    pub fn expected(seed: u64) -> Vec<Vec<u8>> {
        let machine = Machine::reference_only();
        let model = Model::build(seed, &machine, true).unwrap();
        model.exercise(seed, &mut model.plan(&machine).and_then(Plan::start).unwrap()).unwrap()
    }
}

#[test]
fn random_graphs_equal_the_reference_and_stay_within_their_plan() {
    let (mut fallbacks, mut borrowing, mut runs) = (0, 0, 0);
    for seed in 0..3000 {
        let machine = Machine::random(seed);
        let model = Model::random(seed, &machine).unwrap();
        let (plan, stored) = (model.plan(&machine).unwrap(), machine.used_bytes());
        let (memory, route) = (plan.memory(), plan.route(&[]).unwrap());
        fallbacks += plan.fallbacks().len();
        borrowing += usize::from(route.borrowed_nodes > 0);
        runs += route.runs.len();
        assert_eq!(machine.used_bytes(), stored, "seed {seed}: planning allocated");

        let results = plan.start().and_then(|mut session| model.exercise(seed, &mut session));
        assert!(results.unwrap_or_else(|error| panic!("seed {seed}: {error}")) == Model::expected(seed), "seed {seed}");
        for (simulator, stored) in machine.simulators.iter().zip(stored) {
            let own = memory.iter().filter(|used| &used.memory == simulator.device().buffer_type());
            let planned = stored + own.map(|used| used.bytes).sum::<u64>();
            assert!(simulator.peak_bytes() <= planned, "seed {seed}: {} of {planned} bytes", simulator.peak_bytes());
        }
        drop(model);
        assert!(machine.used_bytes().iter().all(|&bytes| bytes == 0), "seed {seed} leaks");
    }
    assert!(fallbacks > 3000 && borrowing > 300 && runs > 10_000, "too easy: {fallbacks}, {borrowing}, {runs}");
}
