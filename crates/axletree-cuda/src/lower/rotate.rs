//! Joins neighbouring ropes and writes to a cache into one launch.

use axletree_core::{Node, Op, Operand};

use super::params::{Rotate, Rotation, View};
use super::{Launch, Lowering, THREADS, same_rope};
use crate::source::Module;

const MAX_JOBS: usize = 3;
/// Turns a write's `[values, tokens, heads]` into a rope's `[values, heads, tokens]`, and back.
const SWAP: [usize; 4] = [0, 2, 1, 3];

pub(super) fn is_rotation(node: &Node) -> bool {
    matches!(node.op(), Op::Rope(_) | Op::MultiRope(..) | Op::SetRows) && node.output().layout.dtype().is_float()
}

#[derive(Clone)]
struct Job {
    rotation: Rotation,
    /// The values first.
    reads: Vec<Operand>,
    write: Operand,
    /// The rope whose result is `write`, until a write to a cache takes it over.
    open_rope: Option<usize>,
}

impl Lowering<'_> {
    pub(super) fn rotations(&mut self, start: usize) -> usize {
        let mut jobs = vec![self.job(start)];
        let mut best = (jobs.clone(), start + 1);
        for index in start + 1.. {
            let Some(node) = self.follower(index) else { break };
            if !is_rotation(node) {
                break;
            }
            if !jobs.iter_mut().any(|job| self.store_into_cache(job, index)) {
                if jobs.len() == MAX_JOBS {
                    break;
                }
                jobs.push(self.job(index));
            }
            if self.are_independent(&jobs) {
                best = (jobs.clone(), index + 1);
            }
        }
        let mut rotate = Rotate { status: self.workspace.status, ..Rotate::default() };
        let mut blocks = 0;
        for (slot, Job { rotation, .. }) in rotate.jobs.iter_mut().zip(&best.0) {
            let [len, heads, tokens, batches] = rotation.x.shape.map(|len| len as usize);
            // A block looks for repeats of one id.
            let heads_per_block = if rotation.ids.shape[1] > 1 { 1 } else { (THREADS / len.div_ceil(2)).max(1) };
            *slot = Rotation { heads_per_block: heads_per_block as u32, ..*rotation };
            blocks = blocks.max(heads.div_ceil(heads_per_block) * tokens * batches);
        }
        self.launch(Launch::new(Module::General, "rotate", [blocks, best.0.len()], THREADS, rotate));
        best.1
    }

    fn job(&self, index: usize) -> Job {
        let node = &self.program.nodes()[index];
        let (x, second, out) = (self.view(&node.inputs()[0]), self.view(&node.inputs()[1]), self.view(node.output()));
        let (rotation, open_rope) = if let Op::Rope(rope) | Op::MultiRope(rope, _) = node.op() {
            let (sections, interleaves) = match node.op() {
                // No row has more pairs than this, and four such counts can be added.
                Op::MultiRope(_, sections) => {
                    (sections.pairs.map(|pairs| pairs.min(u32::MAX / 4)), sections.interleaved)
                }
                _ => Default::default(),
            };
            let table = self.workspace.frequencies.iter().find(|(known, _)| same_rope(known, rope));
            let rotation = Rotation {
                x,
                out,
                positions: second,
                factors: self.optional_view(node.inputs().get(2)),
                frequencies: table.expect("the workspace has a table for each rope").1,
                turning_pairs: rope.dims / 2,
                halves: rope.halves.into(),
                magnitude: rope.magnitude,
                sections,
                interleaves: interleaves.into(),
                ..Rotation::default()
            };
            (rotation, Some(index))
        } else {
            (Rotation { x: x.permuted(SWAP), out: out.permuted(SWAP), ids: second, ..Rotation::default() }, None)
        };
        Job { rotation, reads: node.inputs().to_vec(), write: *node.output(), open_rope }
    }

    /// Sends a rope's result straight to the cache, if the node at `index` does no more than store it there.
    fn store_into_cache(&self, job: &mut Job, index: usize) -> bool {
        let node = &self.program.nodes()[index];
        let is_its_store =
            *node.op() == Op::SetRows && job.open_rope.is_some_and(|rope| self.program.readers(rope) == Some(&[index]));
        let Some(out) = is_its_store.then(|| self.cache_by_head(&job.write, node)).flatten() else { return false };
        job.rotation = Rotation { out, ids: self.view(&node.inputs()[1]), ..job.rotation };
        job.reads.push(node.inputs()[1]);
        (job.write, job.open_rope) = (*node.output(), None);
        true
    }

    /// The cache as `[values, heads, rows]`, if `store` takes all of `turned` by head or by token.
    fn cache_by_head(&self, turned: &Operand, store: &Node) -> Option<View> {
        let ([len, heads, tokens, batches], cache) = (turned.layout.shape(), self.view(store.output()));
        let is_stored = |layout| store.inputs()[0].coincides_with(&Operand { layout, ..*turned });
        if turned.layout.permute(SWAP).is_ok_and(is_stored) {
            return Some(cache.permuted(SWAP));
        }
        turned.layout.reshape(&[len * heads, tokens]).is_ok_and(is_stored).then(|| View {
            shape: [len as u32, heads as u32, cache.shape[1], batches as u32],
            strides: [cache.strides[0], len as u64 * cache.strides[0], cache.strides[1], 0],
            in_quads: 0,
            ..cache
        })
    }

    fn are_independent(&self, jobs: &[Job]) -> bool {
        jobs.iter().enumerate().all(|(writer, Job { write, open_rope, .. })| {
            jobs.iter().enumerate().all(|(other, job)| {
                let in_place = writer == other && open_rope.is_some() && job.reads[0].coincides_with(write);
                let mut touched =
                    job.reads[usize::from(in_place)..].iter().chain((writer != other).then_some(&job.write));
                touched.all(|operand| !self.program.overlap(operand, write))
            })
        })
    }
}
