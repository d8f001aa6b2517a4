//! Makes a short random program of the ops' samples, and judges it as the suite does its own cases.

use std::collections::HashMap;

use axletree_core::description::{Output, RESULT, Sample, samples};
use axletree_core::{DType, Device, Graph, Layout, Node, Op, Operand, RunOptions, Unary};

use crate::Report;
use crate::cases::Case;
use crate::judge::{is_tame, judge};
use crate::suite::run_cases;
use crate::trial::{Form, Trial};

const MAX_NODES: usize = 4;
const MAX_VALUES: usize = 1 << 15;
/// Long enough to share among threads, and short enough for the reference.
const MAX_OPERATIONS: u64 = 1 << 22;
/// Either side of the widths of SIMD vectors, tiles and blocks.
const LENGTHS: [usize; 18] = [1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 32, 33, 64, 67, 96, 130, 256];
const FLOATS: [DType; 5] = [DType::F32, DType::F32, DType::F32, DType::F16, DType::BF16];

/// Runs the program that `bytes` describe on a device, and compares it with the reference. Any bytes will do.
///
/// For Axletree's own fuzzer and tests, and no part of the stable interface.
#[doc(hidden)]
pub fn fuzz(device: &Device, bytes: &[u8], options: &RunOptions) -> Report {
    let mut builder = Builder { trial: Trial::new(0, device.buffer_type().info().alignment), choices: bytes.iter() };
    let (samples, count) = (samples(), 1 + builder.below(MAX_NODES));
    while builder.trial.nodes.len() < count && builder.choices.len() > 0 {
        let sample = &samples[builder.below(samples.len())];
        let node = builder.vary(sample);
        builder.trial.nodes.extend(node);
    }
    let trial = builder.trial;
    let name = trial.nodes.iter().map(Node::to_string).collect::<Vec<_>>().join("; ");
    let case = Case { name, check: Box::new(move |bench| judge(bench, &trial)) };
    run_cases([case].into_iter(), device, options, |_| {})
}

struct Builder<'a> {
    trial: Trial,
    choices: std::slice::Iter<'a, u8>,
}

impl Builder<'_> {
    fn below(&mut self, end: usize) -> usize {
        self.choices.next().map_or(0, |&byte| usize::from(byte) % end)
    }

    fn one_of<T: Copy>(&mut self, items: &[T]) -> Option<T> {
        items.get(self.below(items.len().max(1))).copied()
    }

    /// The sample with other lengths, types and strides, if the op allows them. It may read an earlier result.
    fn vary(&mut self, sample: &Sample) -> Option<Node> {
        let description = sample.op.description();
        // The input that a model would feed: a matmul's activations, or else the first.
        let reader = usize::from(description.takes_weights && description.cost.is_some());
        // Noise may tip a choice between close values, or carry one over the edge of a function's domain.
        let is_touchy = matches!(sample.op, Op::Cast | Op::Unary(Unary::Log | Unary::Sqrt));
        let earlier = self.earlier_result().filter(|_| !is_touchy && !sample.output.dtype().is_integer());
        // Equal lengths stay equal, which keeps most shape rules.
        let mut lengths = HashMap::from([(1, 1)]);
        if let Some(Operand { layout, .. }) = earlier {
            lengths.extend(sample.inputs[reader].shape().into_iter().zip(layout.shape()).filter(|&(old, _)| old > 1));
        }
        let mut layouts = Vec::new();
        let required = description.inputs.len() - description.optional;
        let count = sample.inputs.len() - self.below(1 + sample.inputs.len() - required);
        for (index, input) in sample.inputs[..count].iter().enumerate() {
            layouts.push(match earlier.filter(|_| index == reader) {
                Some(earlier) => earlier.layout,
                None => self.layout_like(input, description.inputs[index], &mut lengths)?,
            });
        }
        let natural = natural_result(sample, &layouts)?;
        let is_slow = description.cost.is_some_and(|cost| cost(&layouts, &natural) > MAX_OPERATIONS);
        if is_slow || layouts.iter().chain([&natural]).any(|layout| layout.len() > MAX_VALUES) {
            return None;
        }
        let mut inputs = Vec::new();
        for (index, layout) in layouts.iter().enumerate() {
            let indexed = description.indices.filter(|indices| indices.input == index).map(|indices| indices.of);
            let bound = indexed.map(|(of, axis)| if of == RESULT { natural } else { layouts[of] }.shape()[axis]);
            inputs.push(match earlier.filter(|_| index == reader) {
                Some(earlier) => earlier,
                None => self.input(layout, index == 0 && description.takes_weights, bound),
            });
        }
        let output = self.output(sample.op, &natural, inputs[0])?;
        Node::new(sample.op, inputs, output).ok()
    }

    /// Once read, a result may become temporary, which invites fusion.
    fn earlier_result(&mut self) -> Option<Operand> {
        let (count, is_temporary) = (self.trial.nodes.len(), self.below(2) == 1);
        let index = count.checked_sub(self.one_of(&[1, 1, 1, 2, 3, MAX_NODES])?)?;
        let result = *self.trial.nodes[index].output();
        (result.layout.dtype().is_float() && is_tame(&self.trial, &result)).then(|| {
            self.trial.nodes[index] = self.trial.nodes[index].clone().temporary(is_temporary);
            result
        })
    }

    fn layout_like(
        &mut self,
        sample: &Layout,
        allows: fn(DType) -> bool,
        lengths: &mut HashMap<usize, usize>,
    ) -> Option<Layout> {
        let is_alike = |dtype: &DType| allows(*dtype) && dtype.is_integer() == sample.dtype().is_integer();
        let others: Vec<DType> = DType::ALL.iter().copied().filter(is_alike).collect();
        let dtype = if self.below(2) == 0 { sample.dtype() } else { self.one_of(&others)? };
        let shape: [usize; 4] = std::array::from_fn(|axis| {
            let old = sample.shape()[axis];
            *lengths.entry(old).or_insert_with(|| match dtype.block_len() {
                block if axis == 0 && block > 1 => block * (1 + self.below(3)),
                _ if self.below(2) == 0 => old,
                // Outer dimensions stay short, or few tensors would be small enough.
                _ => LENGTHS[self.below(if axis < 2 { LENGTHS.len() } else { 5 })],
            })
        });
        Layout::new(dtype, &shape).ok()
    }

    fn form(&mut self, dtype: DType) -> Form {
        let forms = [Form::Dense, Form::Dense, Form::Dense, Form::Gapped, Form::Permuted, Form::Transposed];
        forms[self.below(forms.len() - usize::from(dtype.is_quantized()))]
    }

    /// Indices stay below `bound`.
    fn input(&mut self, layout: &Layout, may_be_weights: bool, bound: Option<usize>) -> Operand {
        let (dtype, shape) = (layout.dtype(), layout.shape());
        let form = if may_be_weights && self.below(4) < 3 { Form::Weights } else { self.form(dtype) };
        if dtype.is_integer() {
            return self.trial.values(form, dtype, &shape, |_, rng| rng.usize(..bound.unwrap_or(12).max(1)) as f64);
        }
        // Rows of about unit length keep a recurrence in range.
        self.trial.scaled(form, dtype, &shape, 1.5 / (shape[0].max(2) as f32).sqrt())
    }

    fn output(&mut self, op: Op, natural: &Layout, first: Operand) -> Option<Operand> {
        if op.may_overwrite(0) && first.layout.shape() == natural.shape() && self.below(4) == 3 {
            return Some(first);
        }
        let is_storable = |dtype: &DType| {
            !dtype.is_integer() && axletree_quant::can_encode(*dtype) && dtype.row_bytes(natural.shape()[0]).is_some()
        };
        let dtype = match op.description().output {
            Output::Natural => natural.dtype(),
            Output::Float => self.one_of(&FLOATS)?,
            Output::Converted if natural.dtype().is_integer() => natural.dtype(),
            Output::Converted | Output::Scattered => {
                self.one_of(&DType::ALL.iter().copied().filter(is_storable).collect::<Vec<_>>())?
            }
        };
        let form = self.form(dtype);
        Some(self.trial.random(form, dtype, &natural.shape()))
    }
}

fn natural_result(sample: &Sample, inputs: &[Layout]) -> Option<Layout> {
    if sample.op.description().output == Output::Scattered {
        return Some(inputs[0]);
    }
    let mut graph = Graph::new();
    let inputs = inputs.iter().map(|input| graph.input("", input.dtype(), input.shape()).ok());
    let inputs = inputs.collect::<Option<Vec<_>>>()?;
    graph.apply(sample.op, &inputs).and_then(|result| graph.layout(result)).ok()
}
