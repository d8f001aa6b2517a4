//! A complete backend that uses only public API: one device, with memory of its own, that adds, multiplies and takes
//! matrix products of contiguous F32 tensors. The scheduler sends every other node elsewhere.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axletree_core::backend::{Backend, Buffer, BufferType, Device, Stream};
use axletree_core::{
    Binary, BufferTypeInfo, DType, DeviceInfo, DeviceKind, Error, ErrorKind, Layout, Node, Op, Operand,
};
use axletree_core::{Program, Result, RunOptions, Support};

axletree_plugin::export_backend!(Minimal);

/// The backend. A program that links it needs no plugin: `Registry::new().with(Minimal)`.
#[derive(Debug)]
pub struct Minimal;

impl Backend for Minimal {
    fn name(&self) -> &str {
        "Minimal"
    }

    fn devices(&self) -> Vec<Result<Arc<dyn Device>>> {
        vec![Ok(Arc::new(Chip))]
    }
}

struct Chip;

// SAFETY: its stream reaches memory only through checked slices.
unsafe impl Device for Chip {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("Minimal0", DeviceKind::Accelerator)
    }

    fn buffer_types(&self) -> Vec<Arc<dyn BufferType>> {
        vec![Arc::new(ChipMemory)]
    }

    fn supports(&self, node: &Node) -> Support {
        kernel_for(node).map_or_else(|reason| Support::No(reason.into()), |_| Support::Yes)
    }

    fn open(&self) -> Result<Box<dyn Stream>> {
        Ok(Box::new(Queue))
    }
}

struct ChipMemory;

// SAFETY: each buffer has the size asked for, and nothing is repacked.
unsafe impl BufferType for ChipMemory {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new("Minimal0")
    }

    fn allocate(&self, size: usize) -> Result<Box<dyn Buffer>> {
        let bytes = bytemuck::try_zeroed_vec(size)
            .map_err(|()| Error::new(ErrorKind::OutOfMemory, format_args!("cannot allocate {size} bytes")))?;
        Ok(Box::new(Allocation(Mutex::new(bytes))))
    }
}

/// Real hardware would hold a device pointer here.
struct Allocation(Mutex<Vec<u8>>);

impl Allocation {
    fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: the trait's one promise is about host memory, and this offers none.
unsafe impl Buffer for Allocation {
    unsafe fn write(&self, tensor: &Layout, offset: usize, data: &[u8]) -> Result<()> {
        self.bytes()[tensor.offset() + offset..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    unsafe fn read(&self, tensor: &Layout, offset: usize, data: &mut [u8]) -> Result<()> {
        data.copy_from_slice(&self.bytes()[tensor.offset() + offset..][..data.len()]);
        Ok(())
    }
}

/// Works out one value of the result from its index, the two inputs, and the first input's layout.
type Kernel = fn(usize, &[f32], &[f32], &Layout) -> f32;

/// One function answers `supports` and serves `compile`, so that the two cannot disagree.
fn kernel_for(node: &Node) -> Result<Kernel, &'static str> {
    let mut layouts = node.inputs().iter().chain([node.output()]).map(|operand| operand.layout);
    if !layouts.all(|layout| layout.dtype() == DType::F32 && layout.is_contiguous()) {
        return Err("it takes only contiguous F32 tensors");
    }
    let shape = |input: usize| node.inputs()[input].layout.shape();
    match node.op() {
        Op::Binary(_) if shape(1) != shape(0) && shape(1)[1..] != [1; 3] => Err("it broadcasts only a single row"),
        Op::Binary(Binary::Add) => Ok(|i, a, b, _| a[i] + b[i % b.len()]),
        Op::Binary(Binary::Mul) => Ok(|i, a, b, _| a[i] * b[i % b.len()]),
        Op::MatMul if shape(0)[2..] != [1; 2] => Err("it multiplies by one matrix, not a stack"),
        Op::MatMul => Ok(|i, w, x, matrix| {
            let [len, rows, ..] = matrix.shape();
            w[i % rows * len..][..len].iter().zip(&x[i / rows * len..]).map(|(w, x)| w * x).sum()
        }),
        _ => Err("it has no kernel for this op"),
    }
}

/// Finishes each run before returning, so it needs no fences.
struct Queue;

impl Stream for Queue {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        let kernels: Result<Vec<Kernel>, _> = program.nodes().iter().map(kernel_for).collect();
        Ok(Box::new(kernels.map_err(|reason| Error::new(ErrorKind::Unsupported, reason))?))
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), program: &Program, options: &RunOptions) -> Result<()> {
        let kernels: &Vec<Kernel> = compiled.downcast_ref().expect("the core passes back what `compile` made");
        let memory = |operand: &Operand| {
            program.buffers()[operand.buffer]
                .downcast::<Allocation>()
                .expect("the core passes only our buffers")
                .bytes()
        };
        let span = |operand: &Operand| operand.layout.offset()..operand.layout.offset() + operand.layout.size();
        for (node, kernel) in program.nodes().iter().zip(kernels) {
            if options.is_cancelled() {
                return Err(Error::cancelled());
            }
            // The inputs are copied out first, because the result may lie on one of them.
            let [a, b]: [Vec<f32>; 2] =
                [0, 1].map(|input| &node.inputs()[input]).map(|x| bytemuck::pod_collect_to_vec(&memory(x)[span(x)]));
            let (first, output) = (&node.inputs()[0].layout, node.output());
            let result: Vec<f32> = (0..output.layout.len()).map(|index| kernel(index, &a, &b, first)).collect();
            memory(output)[span(output)].copy_from_slice(bytemuck::cast_slice(&result));
        }
        Ok(())
    }
}
