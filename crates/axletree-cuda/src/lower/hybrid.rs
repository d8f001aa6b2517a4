//! The layers of hybrid models: a short convolution with its bias and activation, and two recurrences.

use axletree_core::{Binary, DType, Layout, Node, Op, Operand, Unary};

use super::params::{Recurrence, ShortConv, View};
use super::{Launch, Lowering};
use crate::source::Module;

/// A row of a state lies in at most 32 lanes, 16 entries in each.
const LANE_ENTRIES: usize = 16;
pub(super) const MAX_ENTRIES: usize = 32 * LANE_ENTRIES;
const RECURRENCE_THREADS: usize = 128;
/// The tokens that a thread convolves.
const CONV_TOKENS: usize = 8;

/// The values of a row, from `first` on, in this shape.
fn part(row: &Operand, first: usize, shape: [usize; 4]) -> Operand {
    let step = row.layout.strides()[0];
    let strides = std::array::from_fn(|axis| step * shape[..axis].iter().product::<usize>());
    let layout = Layout::strided(DType::F32, shape, strides, row.layout.offset() + first * step);
    Operand { layout: layout.expect("it is a part of a checked operand"), ..*row }
}

impl<'a> Lowering<'a> {
    pub(super) fn short_conv(&mut self, start: usize) -> usize {
        let nodes = self.program.nodes();
        let (inputs, [channels, tokens, sequences, _]) = (nodes[start].inputs(), nodes[start].output().layout.shape());
        let bias = self.follower(start + 1).and_then(|_| self.program.epilogue_operand(start, start + 1, Binary::Add));
        let bias = bias.filter(|bias| (bias.layout.dtype(), bias.layout.shape()) == (DType::F32, [channels, 1, 1, 1]));
        let biased = start + usize::from(bias.is_some());
        let has_silu = self.follower(biased + 1).is_some_and(|next| {
            *next.op() == Op::Unary(Unary::Silu) && self.program.sole_use(biased, biased + 1).is_some()
        });
        let is_safe = |&last: &usize| {
            let out = nodes[last].output();
            out.layout.dtype() == DType::F32 && !self.program.overlaps_any(out, inputs.iter().chain(bias))
        };
        let last = (start + 1..=biased + usize::from(has_silu)).rfind(is_safe).unwrap_or(start);
        let p = ShortConv {
            x: self.view(&inputs[0]),
            taps: self.view(&inputs[1]),
            bias: self.optional_view(bias.filter(|_| last > start)),
            out: self.view(nodes[last].output()),
            applies_silu: (last > biased).into(),
            padding: 0,
        };
        self.launch(Launch::over(Module::Hybrid, "ssm_conv", channels * tokens.div_ceil(CONV_TOKENS) * sequences, p));
        last + 1
    }

    pub(super) fn recurrence(&mut self, start: usize, snapshots: u32) -> usize {
        let node = &self.program.nodes()[start];
        let views: Vec<View> = node.inputs().iter().map(|input| self.view(input)).collect();
        let (name, p) = match *views {
            [queries, keys, values, decays, rates, state] => {
                ("delta_net", Recurrence { state, keys, queries, values, decays, rates, ..Recurrence::default() })
            }
            [state, values, steps, decays, keys, queries, ids] => {
                let (decays, rates) = (decays.repeating(), steps.permuted([3, 0, 1, 2]));
                ("ssm_scan", Recurrence { state, ids, keys, queries, values, decays, rates, ..Recurrence::default() })
            }
            _ => unreachable!("it is a recurrence"),
        };
        let (entries, shape @ [values, heads, _, sequences]) =
            (p.state.shape[0] as usize, p.values.shape.map(|len| len as usize));
        let outputs = part(node.output(), 0, shape);
        let states =
            part(node.output(), outputs.layout.len(), [entries, values * heads, sequences, snapshots as usize]);
        let cache = self.cache_for_states(start, &states);
        let lanes = entries.div_ceil(LANE_ENTRIES).next_power_of_two();
        let p = Recurrence {
            out: self.view(&outputs),
            snapshots: self.view(&cache.unwrap_or(states)),
            status: self.workspace.status,
            lanes: lanes as u32,
            ..p
        };
        let blocks = (values * heads * sequences * lanes).div_ceil(RECURRENCE_THREADS);
        self.launch(Launch::new(Module::Hybrid, name, [blocks, 1], RECURRENCE_THREADS, p));
        start + 1 + usize::from(cache.is_some())
    }

    /// Where the next node copies a recurrence's states to, if they can be written there at once.
    fn cache_for_states(&self, recurrence: usize, states: &Operand) -> Option<Operand> {
        let nodes = self.program.nodes();
        let (node, copy) = (&nodes[recurrence], self.follower(recurrence + 1).filter(|next| *next.op() == Op::Copy)?);
        let as_states = |operand: &Operand| {
            let layout = operand.layout.reshape(&states.layout.shape()).ok()?;
            (layout.dtype() == DType::F32).then_some(Operand { layout, ..*operand })
        };
        let cache = as_states(copy.output()).filter(|cache| !self.program.overlap(cache, node.output()))?;
        let needs_states = |reader: &Node| self.program.overlaps_any(states, reader.inputs());
        let is_only_copied = as_states(&copy.inputs()[0])?.coincides_with(states)
            && self.program.readers(recurrence)?.iter().all(|&at| at == recurrence + 1 || !needs_states(&nodes[at]));
        // One state may go to a whole cell of the cache that it came from: each thread then reads what it will write.
        let is_own_cell = |input: &Operand| {
            let is_cache = matches!(node.op(), Op::SsmScan { .. }) && std::ptr::eq(input, &node.inputs()[0]);
            let distance = cache.layout.offset().abs_diff(input.layout.offset());
            let is_one_state = states.layout.shape()[2..] == [1, 1];
            is_cache && is_one_state && input.layout.is_contiguous() && distance.is_multiple_of(cache.layout.size())
        };
        let inputs = node.inputs().iter().filter(|input| !is_own_cell(input));
        (is_only_copied && !self.program.overlaps_any(&cache, inputs)).then_some(cache)
    }
}
