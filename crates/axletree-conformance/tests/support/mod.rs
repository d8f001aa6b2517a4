//! A device that does nothing, under a graph shaped like a transformer's, to measure the core alone.

use std::any::Any;
use std::sync::Arc;

use axletree_core::{BufferTypeInfo, DType, Device, DeviceInfo, DeviceKind, Dim, Glu, Graph, Layout, Node, Op, Plan};
use axletree_core::{Program, Result, Rope, RunOptions, Session, Support, Value, backend};

/// The nodes of one layer.
pub const LAYER_NODES: usize = 19;
const WIDTH: usize = 64;
const CELLS: usize = 256;

struct Idle;

/// It has its own memory, which stores nothing, and copies in its stream.
pub fn idle_device() -> Device {
    Device::new("Idle", Arc::new(Idle)).unwrap()
}

// SAFETY: it touches no memory.
unsafe impl backend::Device for Idle {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("Idle", DeviceKind::Gpu)
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        vec![Arc::new(Idle)]
    }

    fn supports(&self, _: &Node) -> Support {
        Support::Yes
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(Idle))
    }
}

// SAFETY: it touches no memory.
unsafe impl backend::BufferType for Idle {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new("Idle")
    }

    fn allocate(&self, _: usize) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(Idle))
    }
}

// SAFETY: it offers no host memory.
unsafe impl backend::Buffer for Idle {
    unsafe fn write(&self, _: &Layout, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn read(&self, _: &Layout, _: usize, _: &mut [u8]) -> Result<()> {
        Ok(())
    }
}

impl backend::Stream for Idle {
    fn compile(&mut self, _: &Program) -> Result<Box<dyn Any + Send>> {
        Ok(Box::new(()))
    }

    unsafe fn run(&mut self, _: &mut (dyn Any + Send), _: &Program, _: &RunOptions) -> Result<()> {
        Ok(())
    }

    unsafe fn copy(&mut self, _: &axletree_core::Tensor, _: &axletree_core::Tensor) -> Result<bool> {
        Ok(true)
    }
}

pub struct Transformer {
    pub graph: Graph,
    tokens: Dim,
    /// The activations, positions, cache slots and mask.
    inputs: [Value; 4],
    output: Value,
}

impl Transformer {
    /// The layers are dealt out evenly, and each device keeps its tensors in one buffer.
    pub fn new(layers: usize, devices: &[Device]) -> Result<Transformer> {
        let mut g = Graph::new();
        let tokens = g.variable("tokens", 32);
        let inputs @ [mut x, positions, slots, mask] = [
            g.input("x", DType::F32, [WIDTH.into(), tokens])?,
            g.input("positions", DType::I32, [tokens])?,
            g.input("slots", DType::I32, [tokens])?,
            g.input("mask", DType::F16, [CELLS.into(), tokens])?,
        ];
        let (matrix, cache) = (Layout::weights(DType::Q4_0, &[WIDTH; 2])?, Layout::new(DType::F16, &[WIDTH, CELLS])?);
        let layouts = [vec![matrix; 7], vec![cache; 2], vec![Layout::new(DType::F32, &[WIDTH])?; 2]].concat();
        for device in devices {
            for layer in device.buffer_type().tensors(&layouts.repeat(layers / devices.len()))?.chunks(layouts.len()) {
                let stored: Vec<Value> =
                    layer.iter().map(|tensor| g.tensor("stored", tensor)).collect::<Result<_>>()?;
                let [wq, wk, wv, wo, gate, up, down, keys, values, gain, second_gain] = stored.try_into().unwrap();
                let norm =
                    |g: &mut Graph, x, gain| g.apply(Op::RmsNorm { eps: 1e-5 }, &[x]).and_then(|x| g.mul(x, gain));
                let rotate = |g: &mut Graph, x| {
                    let heads = g.reshape(x, [WIDTH.into(), 1.into(), tokens])?;
                    let turned = g.apply(Op::Rope(Rope::new(WIDTH as u32, false, 1e4)), &[heads, positions])?;
                    g.reshape(turned, [WIDTH.into(), tokens])
                };
                let normed = norm(&mut g, x, gain)?;
                let [q, k, v] = [g.matmul(wq, normed)?, g.matmul(wk, normed)?, g.matmul(wv, normed)?];
                let [q, k] = [rotate(&mut g, q)?, rotate(&mut g, k)?];
                g.set_rows(keys, k, slots)?;
                g.set_rows(values, v, slots)?;
                let mixed = g.apply(Op::Attention { scale: 0.125, softcap: 0.0 }, &[q, keys, values, mask])?;
                let mixed = g.reshape(mixed, [WIDTH.into(), tokens])?;
                x = g.matmul(wo, mixed).and_then(|projected| g.add(projected, x))?;
                let normed = norm(&mut g, x, second_gain)?;
                let halves = [g.matmul(gate, normed)?, g.matmul(up, normed)?];
                let gated = g.apply(Op::Glu(Glu::Silu), &halves)?;
                x = g.matmul(down, gated).and_then(|projected| g.add(projected, x))?;
            }
        }
        Ok(Transformer { output: g.output(x)?, graph: g, tokens, inputs })
    }

    pub fn start(&self, devices: &[Device]) -> Result<Session> {
        Plan::new(self.graph.clone(), devices)?.start()
    }

    /// All that a caller does for one token.
    pub fn decode(&self, session: &mut Session, options: &RunOptions) -> Result<()> {
        session.resize(&[(self.tokens, 1)])?;
        session.write(self.inputs[0], &[0f32; WIDTH])?;
        session.write(self.inputs[1], &[0i32])?;
        session.write(self.inputs[2], &[0i32])?;
        session.write(self.inputs[3], &[0u16; CELLS])?;
        session.run(options)?;
        session.read(self.output, &mut [0f32; WIDTH])
    }
}
