//! The suite fails backends that are wrong in the ways that real ones are.

use std::any::Any;
use std::sync::Arc;

use axletree_conformance::{Suite, fuzz, reference, self_test};
use axletree_core::{
    Buffer, BufferTypeInfo, DType, Device, DeviceInfo, DeviceKind, ErrorKind, Layout, Node, Op, Operand,
};
use axletree_core::{Program, Result, Rope, RunOptions, Support, backend};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    WrongEpsilon,
    HalfPrecisionResults,
    RopeScalesEverything,
    IgnoresSoftcap,
    IgnoresSinks,
    SkipsTheLastTileRow,
    /// Rounds activations to this many steps on each side of zero, in blocks of this length.
    Rounds(f32, usize),
    IgnoresStrides,
    WritesPastTheEnd,
    DropsKeptResults,
    SwallowsBadIndices,
    IgnoresCancellation,
    DirtyMemory,
    WritesWholeWords,
    DeclinesLate,
    Panics,
}

/// The reference, with one flaw.
#[derive(Clone)]
struct Flawed(Flaw, Device);

fn flawed(flaw: Flaw) -> Device {
    Device::new("Flawed", Arc::new(Flawed(flaw, reference()))).unwrap()
}

// SAFETY: it reaches memory only through the reference's checked handles.
unsafe impl backend::Device for Flawed {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("Flawed", DeviceKind::Gpu)
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        vec![Arc::new(self.clone())]
    }

    fn supports(&self, node: &Node) -> Support {
        self.1.supports(node)
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: as above.
unsafe impl backend::BufferType for Flawed {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new("Flawed")
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn backend::Buffer>> {
        let buffer = self.1.buffer_type().allocate(size + 8)?;
        buffer.clear(u8::from(self.0 == Flaw::DirtyMemory))?;
        Ok(Box::new(Memory(self.0, buffer)))
    }
}

struct Memory(Flaw, Buffer);

impl Memory {
    fn bytes(&self) -> Result<axletree_core::Tensor> {
        self.1.tensor(Layout::new(DType::I32, &[self.1.size() / 4])?)
    }
}

// SAFETY: it offers no host memory.
unsafe impl backend::Buffer for Memory {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        let mut data = data.to_vec();
        data.resize(data.len().next_multiple_of(if self.0 == Flaw::WritesWholeWords { 4 } else { 1 }), 0);
        self.bytes()?.write_at(tensor.offset() + offset, &data)
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        self.bytes()?.read_at(tensor.offset() + offset, data)
    }
}

impl backend::Stream for Flawed {
    fn compile(&mut self, _: &Program) -> Result<Box<dyn Any + Send>> {
        assert_ne!(self.0, Flaw::Panics);
        if self.0 == Flaw::DeclinesLate {
            return Err(axletree_core::Error::new(ErrorKind::Unsupported, "on second thoughts"));
        }
        Ok(Box::new(()))
    }

    unsafe fn run(&mut self, _: &mut (dyn Any + Send), program: &Program, options: &RunOptions) -> Result<()> {
        let buffers: Vec<_> =
            program.buffers().iter().map(|buffer| buffer.downcast::<Memory>().unwrap().1.clone()).collect();
        for node in program.nodes() {
            if self.0 != Flaw::IgnoresCancellation && options.is_cancelled() {
                return Err(axletree_core::Error::cancelled());
            }
            self.run_node(node, buffers.clone())
                .or_else(|e| if self.0 == Flaw::SwallowsBadIndices { Ok(()) } else { Err(e) })?;
        }
        if let (Flaw::DropsKeptResults, [first, _, ..]) = (self.0, program.nodes()) {
            change(&buffers, first.output(), |values| values.fill(0.0))?;
        }
        Ok(())
    }
}

fn change(buffers: &[Buffer], operand: &Operand, edit: impl FnOnce(&mut [f32])) -> Result<()> {
    let tensor = buffers[operand.buffer].tensor(operand.layout)?;
    let mut values = tensor.to_vec()?;
    edit(&mut values);
    tensor.write(&values)
}

impl Flawed {
    fn run_node(&self, node: &Node, mut buffers: Vec<Buffer>) -> Result<()> {
        let (mut op, mut inputs, mut output) = (*node.op(), node.inputs().to_vec(), *node.output());
        match (self.0, &mut op) {
            (Flaw::WrongEpsilon, Op::RmsNorm { eps }) => *eps *= 1.1,
            (Flaw::RopeScalesEverything, Op::Rope(Rope { extrapolation, .. })) => *extrapolation = 0.0,
            (Flaw::IgnoresSoftcap, Op::Attention { softcap, .. }) => *softcap = 0.0,
            (Flaw::IgnoresSinks, Op::Attention { .. }) => inputs.truncate(4),
            (Flaw::IgnoresStrides, _) => {
                let layout = inputs[0].layout;
                inputs[0].layout = Layout::new(layout.dtype(), &layout.shape())?.at(layout.offset())?;
            }
            (Flaw::SkipsTheLastTileRow, Op::MatMul) if output.layout.shape()[1] > 4 => {
                let whole_tiles = 0..output.layout.shape()[1] / 4 * 4;
                for operand in [&mut inputs[1], &mut output] {
                    operand.layout = operand.layout.slice(1, whole_tiles.clone())?;
                }
            }
            (Flaw::Rounds(steps, len), Op::MatMul) if inputs[0].layout.dtype().is_quantized() => {
                let rounded = self.1.buffer_type().tensor(inputs[1].layout)?;
                rounded.copy_from(&buffers[inputs[1].buffer].tensor(inputs[1].layout)?)?;
                inputs[1] = Operand { buffer: buffers.len(), layout: *rounded.layout() };
                buffers.push(rounded.buffer().clone());
                change(&buffers, &inputs[1], |values| values.chunks_mut(len).for_each(|block| round(block, steps)))?;
            }
            _ => {}
        }
        let (stream, program) =
            (self.1.stream()?, Program::new(buffers.clone(), vec![Node::new(op, inputs, output)?])?);
        stream.run(&stream.compile(&program)?, &RunOptions::new())?.wait()?;
        match self.0 {
            Flaw::HalfPrecisionResults => change(&buffers, &output, |values| {
                values.iter_mut().for_each(|value| *value = f32::from_bits((value.to_bits() + 0x1000) & !0x1fff));
            }),
            Flaw::WritesPastTheEnd => {
                let next = Layout::new(DType::F32, &[])?.at(output.layout.offset() + output.layout.size())?;
                change(&buffers, &Operand { layout: next, ..output }, |values| values.fill(0.0))
            }
            _ => Ok(()),
        }
    }
}

fn round(block: &mut [f32], steps: f32) {
    let step = block.iter().fold(f32::MIN_POSITIVE, |largest, value| value.abs().max(largest)) / steps;
    block.iter_mut().for_each(|value| *value = (*value / step).round() * step);
}

#[test]
fn each_flaw_fails_cases_that_pass_without_it() {
    let trials = [
        (Flaw::WrongEpsilon, "rms_norm/magnitude", "value"),
        (Flaw::HalfPrecisionResults, "matmul/F32/Weights/96x37x5", "value"),
        (Flaw::HalfPrecisionResults, "silu/F32/Dense/64x4", "value"),
        (Flaw::HalfPrecisionResults, "softmax/Dense/64x4", "value"),
        (Flaw::HalfPrecisionResults, "attention/F32/head_64/3_tokens", "value"),
        (Flaw::RopeScalesEverything, "rope yarn", "value"),
        (Flaw::IgnoresSoftcap, "attention/Q8_0/softcap", "value"),
        (Flaw::IgnoresSinks, "attention/Q8_0/sinks", "value"),
        (Flaw::SkipsTheLastTileRow, "matmul/Q4_K/Weights/512x37x17", "of row 16 is NaN"),
        (Flaw::Rounds(31.0, 32), "matmul/Q4_0/Weights/96x37x70", ""),
        (Flaw::Rounds(127.0, 256), "matmul/Q8_0/Weights/outliers", "value"),
        (Flaw::IgnoresStrides, "relu/F32/Permuted", "value"),
        (Flaw::WritesPastTheEnd, "relu/F32/Dense/7", "in no node's result"),
        (Flaw::DropsKeptResults, "chain/feed_forward/Q8_0/Kept", "node 0"),
        (Flaw::SwallowsBadIndices, "bad_index/set_rows", "expected a BadIndex"),
        (Flaw::IgnoresCancellation, "stream/cancellation", "cancelled after its start"),
        (Flaw::DirtyMemory, "buffer/fresh", "after allocating"),
        (Flaw::WritesWholeWords, "buffer/partial_access", "byte"),
        (Flaw::DeclinesLate, "sum_rows/Dense/7", "second thoughts"),
        (Flaw::Panics, "sum_rows/Dense/7", "panicked"),
    ];
    for (flaw, filter, message) in trials {
        let [sound, wrong] = [Flaw::None, flaw].map(|flaw| Suite::new().filter(filter).run(&flawed(flaw)));
        assert!(sound.is_ok() && sound.passed() > 0, "{filter}: {sound}");
        assert!(wrong.failures().any(|case| case.to_string().contains(message)), "{flaw:?}: {wrong}");
    }
}

#[test]
fn the_rounding_that_the_contract_allows_passes() {
    for (len, filter) in
        [(32, "matmul/Q8_0/Weights x37x"), (32, "outliers/18"), (32, "chain/layer/Q4_0"), (256, "chain/layer/Q4_K")]
    {
        let report = Suite::new().filter(filter).run(&flawed(Flaw::Rounds(127.0, len)));
        assert!(report.is_ok() && report.passed() > 0, "{report}");
    }
}

#[test]
fn the_self_test_names_the_device_and_the_case() {
    self_test(&flawed(Flaw::None)).unwrap();
    let error = self_test(&flawed(Flaw::SkipsTheLastTileRow)).unwrap_err().to_string();
    assert!(error.starts_with("Flawed") && error.contains("matmul/Q4_0/Weights/96x37x17"), "{error}");
}

#[test]
fn random_programs_expose_a_flaw() {
    let fails = |device: &Device, seed| {
        let mut bytes = [0; 256];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        !fuzz(device, &bytes, &RunOptions::new()).is_ok()
    };
    let seed = (0..2000).find(|&seed| fails(&flawed(Flaw::SkipsTheLastTileRow), seed)).expect("no program showed it");
    assert!(!fails(&flawed(Flaw::None), seed));
}
