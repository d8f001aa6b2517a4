//! The delta net, Mamba's scan and RWKV.
//!
//! A work item takes some of the values of one head through every token, with its part of the state in the L1 cache.
//! For a few tokens that part is updated where it lies.

mod rules;
mod state;

use std::slice::from_raw_parts_mut;

use axletree_core::{DType, Internal, Layout, Node, Op, Result};

use self::rules::{SPARE_ROWS, Tokens};
use self::state::State;
use super::copy::{copy, copy_matrix};
use super::safe::{Inputs, spare_bytes};
use super::{Context, check_ids};
use crate::isa::MAX_LANES;
use crate::view::View;

/// From this many tokens on, it pays to transpose the state so that no sum crosses lanes.
const MANY_TOKENS: usize = 24;
/// The most values in any tier's work item.
const MAX_WIDTH: usize = 4 * MAX_LANES;

/// Where an op keeps what all recurrences have.
#[derive(Clone, Copy)]
pub(crate) struct Roles {
    pub(crate) state: usize,
    values: usize,
    pub(crate) snapshots: usize,
    /// Whether the stored state has a row for each key.
    is_transposed: bool,
}

impl Roles {
    pub(crate) fn of(op: &Op) -> Option<Roles> {
        let (state, values, snapshots, is_transposed) = match *op {
            Op::SsmScan { snapshots } => (0, 1, snapshots, false),
            Op::GatedDeltaNet { snapshots } => (5, 2, snapshots, false),
            Op::Internal(Internal::Rwkv6) => (5, 1, 1, true),
            Op::Internal(Internal::GatedLinearAttention { .. }) => (4, 1, 1, true),
            Op::Internal(Internal::Rwkv7) => (6, 3, 1, false),
            _ => return None,
        };
        Some(Roles { state, values, snapshots: snapshots as usize, is_transposed })
    }

    /// The count of outputs, which come before the states in the node's result.
    pub(crate) fn outputs(&self, node: &Node) -> usize {
        node.inputs()[self.values].layout.len()
    }

    /// Bytes for each thread: the state and its decays, the rules' rows, and the state's own three.
    pub(super) fn scratch_size(&self, node: &Node) -> usize {
        let keys = node.inputs()[self.state].layout.shape()[0].max(MAX_WIDTH);
        spare_bytes(keys).saturating_mul(2 * MAX_WIDTH + SPARE_ROWS + 3).max(super::copy::SCRATCH)
    }
}

pub(crate) struct Recurrence {
    op: Op,
    roles: Roles,
    inputs: Vec<View>,
    result: View,
    /// Which of the state input's cells each sequence starts from, if not its own.
    ids: Option<View>,
    /// `[values, heads, tokens, sequences]`
    outputs: View,
    /// Each snapshot's place in the result: `[keys, values, heads, sequences]`, as is the state input.
    snapshots: Vec<View>,
    /// Their places in a cache, if they are wanted only there.
    cached: Option<Vec<View>>,
    /// Whether each of the values is a head of the op's, and each of the heads a group.
    has_heads_as_values: bool,
}

impl Recurrence {
    /// If the node's state was only to be gathered from a cache, `gathered` is that `[state, cells]` and the ids. If
    /// its final states were only to be copied to one, `cached` is that `[state, sequences, snapshots]`.
    pub(crate) fn new(
        op: Op,
        mut inputs: Vec<View>,
        result: View,
        gathered: Option<[View; 2]>,
        cached: Option<View>,
    ) -> Result<Recurrence> {
        let roles = Roles::of(&op).expect("the op is a recurrence");
        let mut ids = matches!(op, Op::SsmScan { .. }).then(|| inputs[6]);
        let [keys, ..] = inputs[roles.state].shape;
        let has_heads_as_values = ids.is_some() && inputs[3].shape[0] > 1 && inputs[1].shape[0] == 1;
        if has_heads_as_values {
            let groups = inputs[4].shape[1];
            inputs[0] = split_heads(&inputs[0], 1, groups)?;
            inputs[1] = split_heads(&inputs[1], 0, groups)?;
        }
        let shape @ [values, heads, _, sequences] = inputs[roles.values].shape;
        // `count` states, `stride` bytes apart, from a value of a row whose values are evenly spaced.
        let states = |row: &View, first: usize, count: usize, stride: usize| -> Result<View> {
            let (step, offset) = (row.strides[0], row.layout.offset() + first);
            let strides = [step, step * keys, step * keys * values, stride];
            Ok(row.with(Layout::strided(DType::F32, [keys, values, heads, count], strides, offset)?))
        };
        if let Some([cache, cells]) = gathered {
            (inputs[roles.state], ids) = (states(&cache, 0, cache.shape[1], cache.strides[1])?, Some(cells));
        }
        let (step, count) = (result.strides[0], shape.iter().product::<usize>());
        let strides = [1, values, values * heads, values * heads * shape[2]].map(|len| len * step);
        let outputs = result.with(Layout::strided(DType::F32, shape, strides, result.layout.offset())?);
        let state_bytes = step * keys * values * heads;
        let all = |row: &View, first: usize, strides: [usize; 2]| -> Result<Vec<View>> {
            (0..roles.snapshots).map(|slot| states(row, first + slot * strides[1], sequences, strides[0])).collect()
        };
        let mut snapshots = all(&result, count * step, [state_bytes, state_bytes * sequences])?;
        let mut cached = cached.map(|cache| all(&cache, 0, [cache.strides[1], cache.strides[2]])).transpose()?;
        if roles.is_transposed {
            for view in snapshots.iter_mut().chain(cached.iter_mut().flatten()).chain([&mut inputs[roles.state]]) {
                *view = view.with(view.layout.permute([1, 0, 2, 3])?);
            }
        }
        Ok(Recurrence { op, roles, inputs, result, ids, outputs, snapshots, cached, has_heads_as_values })
    }

    pub(super) unsafe fn run(&self, context: &mut Context) -> Result<()> {
        if let Some(ids) = &self.ids {
            check_ids(ids, self.inputs[self.roles.state].shape[3], false)?;
        }
        let direct = self.cached.as_ref().filter(|cached| !self.overwrites_another_state(cached));
        let ([values, heads, _, sequences], width) = (self.outputs.shape, context.kernels.state_width);
        let blocks = values.div_ceil(width);
        context.each_item(&self.inputs, &self.result, blocks * heads * sequences, |item, inputs| {
            let (first, plane) = (item % blocks * width, item / blocks);
            let part = Part { first, count: width.min(values - first), head: plane % heads, sequence: plane / heads };
            self.run_part(part, inputs, direct.unwrap_or(&self.snapshots));
        });
        for (from, to) in self.snapshots.iter().zip(self.cached.iter().flatten()).filter(|_| direct.is_none()) {
            copy(context, from, to);
        }
        Ok(())
    }

    unsafe fn cell(&self, sequence: usize) -> usize {
        self.ids.as_ref().map_or(sequence, |ids| ids.integer(sequence, [0; 3]) as usize)
    }

    /// Whether one sequence would end where another starts, as when the host swaps two cells.
    unsafe fn overwrites_another_state(&self, destinations: &[View]) -> bool {
        let (source, sequences) = (&self.inputs[self.roles.state], self.outputs.shape[3]);
        let span = |view: &View, cell: usize| {
            let one = view.slice(3, cell..cell + 1);
            (one.data.addr(), one.data.addr() + one.layout.size())
        };
        (0..sequences).any(|reader| {
            let read = span(source, self.cell(reader));
            destinations.iter().any(|destination| {
                (0..sequences).any(|writer| {
                    let written = span(destination, writer);
                    let is_own = reader == writer && read == written && source.strides[..3] == destination.strides[..3];
                    read.0 < written.1 && written.0 < read.1 && !is_own
                })
            })
        })
    }

    unsafe fn run_part(&self, part: Part, inputs: &Inputs, snapshots: &[View]) {
        let (source, tokens, width) =
            (&self.inputs[self.roles.state], self.outputs.shape[2], inputs.simd.state_width());
        let (keys, Part { first, count, head, sequence }) = (source.shape[0], part);
        let place = |view: &View, cell: usize| (view.at([first, head, cell]), [view.strides[0], view.strides[1]]);
        let is_by_key =
            !self.has_heads_as_values && (self.roles.is_transposed || (tokens >= MANY_TOKENS && 2 * count > width));
        let (row, strides) = if is_by_key { (width, [4 * width, 4]) } else { (count, [4, 4 * keys]) };
        let (last, last_strides) = place(&snapshots[0], sequence);
        let (from, from_strides) = place(source, self.cell(sequence));
        let works_in_place = !is_by_key && last_strides == strides;
        let entries = if works_in_place { last.cast() } else { inputs.spare(keys * row).as_mut_ptr() };
        if row > count {
            entries.write_bytes(0, keys * row);
        }
        if from != entries.cast() {
            copy_matrix::<f32>((from, from_strides), (entries.cast(), strides), [keys, count]);
        }
        let [values, read, probed] = [(); 3].map(|()| inputs.spare(row));
        values.fill(0.0);
        let entries = from_raw_parts_mut(entries, keys * row);
        let mut state = State { simd: inputs.simd, entries, is_by_key, pending: 1.0, values, read, probed };
        let decays = self.has_heads_as_values.then(|| inputs.spare(keys * count));
        let mut rule =
            Tokens { op: self.op, inputs, head, sequence, values: first..first + count, keys, count: tokens, decays };
        let mut spare = std::array::from_fn(|_| inputs.spare(keys.max(width)));
        for done in 0..=tokens {
            let snapshot = snapshots.get(tokens - done);
            if let Some(token) = done.checked_sub(1) {
                rule.step(token, &mut state, &mut spare, snapshot.is_some());
                inputs.store(&state.read[..count], &self.outputs, [first, head, token, sequence]);
            }
            if let Some(snapshot) = snapshot.filter(|_| done < tokens || !works_in_place) {
                let entries = state.entries.as_mut_ptr().cast();
                copy_matrix::<f32>((entries, strides), place(snapshot, sequence), [keys, count]);
            }
        }
    }
}

/// A work item: some values of a head of a sequence.
#[derive(Clone, Copy)]
struct Part {
    first: usize,
    count: usize,
    head: usize,
    sequence: usize,
}

/// Turns `[.., 1, heads, ..]`, where the 1 is at `axis`, into `[.., heads / groups, groups, ..]`.
fn split_heads(view: &View, axis: usize, groups: usize) -> Result<View> {
    let (mut shape, mut strides) = (view.shape, view.strides);
    (shape[axis], shape[axis + 1]) = (shape[axis + 1] / groups, groups);
    (strides[axis], strides[axis + 1]) = (strides[axis + 1], strides[axis + 1] * shape[axis]);
    Ok(view.with(Layout::strided(view.dtype, shape, strides, view.layout.offset())?))
}
