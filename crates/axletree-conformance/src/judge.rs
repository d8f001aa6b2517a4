//! Runs a trial on the reference and on a device, and compares all of memory afterwards.

use axletree_core::{BufferType, DType, ErrorKind, Layout, Node, Operand, Program, Result, Tensor};

use crate::noise;
use crate::reference::view::{View, block_starts, decode, encode, row_indices, span};
use crate::reference::{self, Computed};
use crate::suite::{Bench, Stop, Verdict, check};
use crate::trial::Trial;

/// How many times its noise one value may be off.
const VALUE_LIMIT: f64 = 6.0;
/// How many times their noise a tensor's values may be off in root mean square.
const TENSOR_LIMIT: f64 = 1.5;
/// Fewer values than this say too little about a mean.
const ENOUGH_VALUES: usize = 64;

pub(crate) fn judge(bench: &Bench, trial: &Trial) -> Verdict {
    bench.require(&trial.nodes)?;
    let expected = Expected::new(trial);
    // Weights may be stored differently in each of the device's kinds of memory.
    let kinds = if trial.weights.is_empty() { 1 } else { usize::MAX };
    for memory in bench.device.buffer_types().iter().take(kinds) {
        let (program, arena) = load(bench, trial, memory)?;
        let executable = bench.stream.compile(&program)?;
        let run = || bench.stream.run(&executable, &bench.options)?.wait();
        // A run on zeros comes first, to expose anything that a backend wrongly keeps from one run to the next.
        run()?;
        arena.write(&trial.buffers[0])?;
        match (&expected, run()) {
            (Ok(expected), result) => {
                result?;
                expected.compare(trial, &arena.to_vec()?)?;
            }
            (Err(wanted), result) => {
                let kind = result.as_ref().err().map(axletree_core::Error::kind);
                check!(kind == Some(ErrorKind::BadIndex), "expected a BadIndex error ({wanted}), but got {result:?}");
                check_untouched(&writers(trial), &trial.buffers[0], &arena.to_vec()?)?;
                arena.buffer().clear(0)?;
                run().map_err(|error| error.context("the run after a bad index"))?;
            }
        }
    }
    Ok(())
}

/// Whether a result's values are of ordinary size and well above their noise, so that the noise of what is computed from
/// them can be estimated.
pub(crate) fn is_tame(trial: &Trial, result: &Operand) -> bool {
    Expected::new(trial).is_ok_and(|expected| {
        let values = View { layout: result.layout, bytes: &expected.arena[span(&result.layout)] }.values();
        let largest = values.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let is_quiet = decode(DType::F32, &expected.noise_of(result)).iter().all(|&noise| noise <= largest / 50.0);
        is_quiet && values.iter().all(|value| value.abs() < 30.0)
    })
}

/// The trial on the device, with its weights written and its plain tensors still zero.
fn load(bench: &Bench, trial: &Trial, weights_memory: &BufferType) -> Result<(Program, Tensor), Stop> {
    let arena = bench.tensor(bench.device.buffer_type(), Layout::new(DType::I32, &[trial.buffers[0].len() / 4])?)?;
    let mut buffers = vec![arena.buffer().clone()];
    let offset = weights_memory.info().alignment;
    for (layout, bytes) in trial.weights.iter().zip(&trial.buffers[1..]) {
        let tensor = bench.tensor(weights_memory, layout.at(offset)?)?;
        tensor.write(bytes)?;
        buffers.push(tensor.buffer().clone());
    }
    let place = |&Operand { buffer, layout }: &Operand| -> Result<Operand> {
        let layout = if layout.is_weights() { layout.at(offset)? } else { layout };
        buffers[buffer].tensor(layout).map(|_| Operand { buffer, layout })
    };
    let nodes = trial.nodes.iter().map(|node| {
        let inputs = node.inputs().iter().map(place).collect::<Result<_>>()?;
        Ok(Node::new(*node.op(), inputs, place(node.output())?)?.temporary(node.is_temporary()))
    });
    let nodes = nodes.collect::<Result<_>>()?;
    Ok((Program::new(buffers, nodes)?, arena))
}

/// What the plain tensors should hold in the end.
struct Expected {
    arena: Vec<u8>,
    /// The noise of the block that starts at each even byte, or just after it.
    noise: Vec<f32>,
}

impl Expected {
    fn new(trial: &Trial) -> Result<Expected> {
        let mut expected = Expected { arena: trial.buffers[0].clone(), noise: vec![0.0; trial.buffers[0].len() / 2] };
        for node in &trial.nodes {
            let (layout, (computed, noise)) = (node.output().layout, expected.compute(trial, node)?);
            computed.store(&layout, &mut expected.arena[span(&layout)]);
            let starts = computed.rows.iter().flat_map(|&row| block_starts(&layout, row));
            for (start, noise) in starts.zip(noise.into_iter().step_by(layout.dtype().block_len())) {
                expected.noise[(layout.offset() + start) / 2] = noise as f32;
            }
        }
        Ok(expected)
    }

    fn compute(&self, trial: &Trial, node: &Node) -> Result<(Computed, Vec<f64>)> {
        let view = |&Operand { buffer, layout }: &Operand| View {
            layout,
            bytes: &if buffer == 0 { &self.arena } else { &trial.buffers[buffer] }[span(&layout)],
        };
        let inputs: Vec<View> = node.inputs().iter().map(view).collect();
        let computed = reference::compute(node, &inputs)?;
        if computed.packed.is_empty() {
            return Ok((computed, Vec::new()));
        }
        let noise_bytes: Vec<Vec<u8>> = node.inputs().iter().map(|input| self.noise_of(input)).collect();
        let carried = inputs.iter().zip(&noise_bytes);
        let carried =
            carried.map(|(input, bytes)| Ok(View { layout: Layout::new(DType::F32, &input.shape())?, bytes }));
        let results = decode(node.output().layout.dtype(), &computed.packed);
        let noise = noise::of_node(node, &inputs, &carried.collect::<Result<Vec<_>>>()?, &results)?;
        Ok((computed, noise))
    }

    /// The noise of each of an operand's values, packed as F32.
    fn noise_of(&self, &Operand { layout, .. }: &Operand) -> Vec<u8> {
        if layout.is_weights() {
            return vec![0; 4 * layout.len()];
        }
        let blocks = blocks(&layout).map(|start| f64::from(self.noise[start / 2]));
        let values = blocks.flat_map(|noise| std::iter::repeat_n(noise, layout.dtype().block_len()));
        encode(DType::F32, &values.collect::<Vec<_>>())
    }

    fn compare(&self, trial: &Trial, actual: &[u8]) -> Verdict {
        let writers = writers(trial);
        for (index, node) in trial.nodes.iter().enumerate().filter(|(_, node)| !node.is_temporary()) {
            let (layout, size) = (node.output().layout, node.output().layout.dtype().block_bytes());
            let survives =
                |start: usize| writers[start..start + size].iter().all(|&writer| writer == Some(index as u16));
            let surviving: Vec<_> = blocks(&layout).enumerate().filter(|&(_, start)| survives(start)).collect();
            self.compare_blocks(&layout, &surviving, actual)
                .map_err(|wrong| Stop::Failed(format!("node {index}, {node}: {wrong}")))?;
        }
        check_untouched(&writers, &self.arena, actual)
    }

    /// Compares blocks, given by their number in the tensor and their first byte.
    fn compare_blocks(&self, layout: &Layout, blocks: &[(usize, usize)], actual: &[u8]) -> Result<(), String> {
        let (dtype, width) = (layout.dtype(), layout.shape()[0]);
        let [wanted_bytes, got_bytes] = [&self.arena, actual].map(|arena| {
            let mut packed = Vec::with_capacity(blocks.len() * dtype.block_bytes());
            blocks.iter().for_each(|&(_, start)| packed.extend_from_slice(&arena[start..][..dtype.block_bytes()]));
            packed
        });
        let (wanted, got) = (decode(dtype, &wanted_bytes), decode(dtype, &got_bytes));
        let mut squares = 0.0;
        for (i, (&wanted, &got)) in wanted.iter().zip(&got).enumerate() {
            if wanted == got || wanted.is_nan() && got.is_nan() {
                continue;
            }
            let (block, start) = blocks[i / dtype.block_len()];
            let (noise, at) = (f64::from(self.noise[start / 2]), block * dtype.block_len() + i % dtype.block_len());
            let multiple = (got - wanted).abs() / noise;
            if multiple.is_nan() || multiple > VALUE_LIMIT {
                let (column, row, allowed) = (at % width, at / width, VALUE_LIMIT * noise);
                let (got, wanted) = (got as f32, wanted as f32);
                return Err(format!("value {column} of row {row} is {got:?}, not {wanted:?} ± {allowed:.1e}"));
            }
            squares += multiple * multiple;
        }
        let mean = (squares / wanted.len().max(ENOUGH_VALUES) as f64).sqrt();
        if mean > TENSOR_LIMIT {
            return Err(format!("the values are off by {mean:.2} times their noise; {TENSOR_LIMIT} is allowed"));
        }
        // Large integers can differ by less than an `f64` shows.
        if dtype.is_integer() && wanted_bytes != got_bytes { Err("the low bits differ".into()) } else { Ok(()) }
    }
}

/// Where each of a layout's blocks starts in its buffer.
fn blocks(layout: &Layout) -> impl Iterator<Item = usize> {
    row_indices(layout.shape()).flat_map(|row| block_starts(layout, row)).map(|start| layout.offset() + start)
}

/// The last node whose result covers each plain byte.
fn writers(trial: &Trial) -> Vec<Option<u16>> {
    let mut writers = vec![None; trial.buffers[0].len()];
    for (index, node) in trial.nodes.iter().enumerate() {
        let layout = &node.output().layout;
        blocks(layout).for_each(|start| writers[start..][..layout.dtype().block_bytes()].fill(Some(index as u16)));
    }
    writers
}

fn check_untouched(writers: &[Option<u16>], before: &[u8], after: &[u8]) -> Verdict {
    let changed = (0..writers.len()).find(|&at| before[at] != after[at] && writers[at].is_none());
    changed.map_or(Ok(()), |at| Err(Stop::Failed(format!("byte {at} changed, but it is in no node's result"))))
}
