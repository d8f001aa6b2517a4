//! Keeps translated graphs, and recognises them when the host asks again.
//!
//! whisper.cpp never repeats a graph: the nodes that touch its KV cache change with each token. Such a graph is kept
//! as a patchwork, of which only those nodes are translated anew.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use axletree_core::Result;

use super::buffer::Memory;
use super::lock;
use super::program::Translation;
use crate::abi::{Graph, Tensor};

/// The limit is on nodes, since a model that the host splits into hundreds of small graphs needs them all each step.
const MAX_NODES: usize = 1 << 15;
/// What a graph counts for beyond its nodes.
const GRAPH_COST: usize = 16;
/// With more operations than this for each node, translating is too small a part of a run to give up any fusion for.
const MAX_PATCHED_OPERATIONS: u64 = 1 << 25;
/// A shorter run of unchanged nodes is quicker to translate with its neighbours than to run apart.
const MIN_PART_NODES: usize = 12;

/// Runs of a graph's nodes, and whether each stays the same from one graph to the next.
type Division = Vec<(Range<usize>, bool)>;

/// One stream's translations.
#[derive(Default)]
pub(super) struct Cache {
    /// The most recently used comes last.
    entries: Vec<Entry>,
    /// Kept so that describing a graph allocates nothing.
    description: Description,
    /// Graphs that were translated whole.
    pub(super) translations: u64,
    /// Graphs that were served by a patchwork.
    pub(super) patches: u64,
}

struct Entry {
    identifier: Option<u64>,
    description: Description,
    is_repeated: bool,
    /// One translation, or a patchwork's, in order.
    parts: Arc<[Arc<Translation>]>,
    /// For a patchwork: each part's nodes, and whether they have stayed the same.
    patchwork: Division,
}

impl Entry {
    fn cost(&self) -> usize {
        self.description.ends.len() + GRAPH_COST
    }
}

impl Cache {
    /// The translations to run, in order. `translate` is given a range of the graph's nodes.
    pub(super) fn get_or_insert(
        &mut self,
        graph: &Graph,
        mut translate: impl FnMut(Range<usize>) -> Result<Translation>,
    ) -> Result<Arc<[Arc<Translation>]>> {
        let identifier = graph.identifier();
        let identified = identifier.and_then(|_| self.entries.iter().rposition(|entry| entry.identifier == identifier));
        let found = identified.or_else(|| {
            self.description.describe(graph);
            self.entries.iter().rposition(|entry| entry.description == self.description)
        });
        let mut whole = |translations: &mut u64| -> Result<Arc<[_]>> {
            *translations += 1;
            Ok(Arc::new([Arc::new(translate(0..graph.nodes().len())?)]))
        };
        let entry = match found.map(|index| self.entries.remove(index)) {
            Some(entry) if entry.patchwork.is_empty() => Entry { identifier, is_repeated: true, ..entry },
            Some(entry) => Entry {
                identifier,
                is_repeated: true,
                parts: whole(&mut self.translations)?,
                patchwork: Vec::new(),
                ..entry
            },
            None => {
                let (parts, patchwork) = match self.take_patchwork() {
                    None => (whole(&mut self.translations)?, Vec::new()),
                    Some((old, patchwork)) => {
                        self.patches += 1;
                        let part = |(index, (nodes, is_stable)): (usize, &(Range<usize>, bool))| match old.get(index) {
                            Some(old) if *is_stable => Ok(Arc::clone(old)),
                            _ => translate(nodes.clone()).map(Arc::new),
                        };
                        (patchwork.iter().enumerate().map(part).collect::<Result<_>>()?, patchwork)
                    }
                };
                let entry =
                    Entry { identifier, description: self.description.clone(), is_repeated: false, parts, patchwork };
                self.make_room(entry.cost());
                entry
            }
        };
        let parts = entry.parts.clone();
        self.entries.push(entry);
        Ok(parts)
    }

    /// How to divide the graph that was just described, if it is much like one that was used only once; and the parts
    /// of that one, if it was divided in the same way.
    fn take_patchwork(&mut self) -> Option<(Vec<Arc<Translation>>, Division)> {
        let (new, count) = (&self.description, self.description.ends.len());
        let is_alike = |entry: &Entry| !entry.is_repeated && entry.description.ends.len() == count;
        let fits = |entry: &Entry| {
            let is_same =
                |(nodes, is_stable): &(Range<usize>, bool)| !is_stable || entry.description.of(nodes) == new.of(nodes);
            is_alike(entry) && !entry.patchwork.is_empty() && entry.patchwork.iter().all(is_same)
        };
        if let Some(entry) = self.entries.iter().rposition(fits).map(|index| self.entries.remove(index)) {
            return Some((entry.parts.to_vec(), entry.patchwork));
        }
        let is_light = |entry: &&Entry| {
            entry.parts.iter().map(|part| part.operations()).sum::<u64>() < count as u64 * MAX_PATCHED_OPERATIONS
        };
        let mut candidates = self.entries.iter().rev().filter(|entry| is_alike(entry)).take(4).filter(is_light);
        let patchwork = candidates.find_map(|entry| {
            divide(count, |node| entry.description.of(&(node..node + 1)) == new.of(&(node..node + 1)))
        })?;
        Some((Vec::new(), patchwork))
    }

    fn make_room(&mut self, mut cost: usize) {
        let fits = |entry: &&Entry| {
            cost += entry.cost();
            cost <= MAX_NODES
        };
        let kept = self.entries.iter().rev().take_while(fits).count();
        self.entries.drain(..self.entries.len() - kept);
    }
}

/// Divides nodes into runs that are stable or not, unless fewer than half would be stable.
fn divide(count: usize, is_same: impl Fn(usize) -> bool) -> Option<Division> {
    let (same, mut parts): (Vec<bool>, Division) = ((0..count).map(is_same).collect(), Vec::new());
    for run in same.chunk_by(PartialEq::eq) {
        let (start, is_stable) =
            (parts.last().map_or(0, |(nodes, _)| nodes.end), run[0] && run.len() >= MIN_PART_NODES);
        match parts.last_mut() {
            Some((nodes, false)) if !is_stable => nodes.end += run.len(),
            _ => parts.push((start..start + run.len(), is_stable)),
        }
    }
    let stable: usize = parts.iter().filter(|part| part.1).map(|(nodes, _)| nodes.len()).sum();
    (2 * stable > count).then_some(parts)
}

/// All that a translation depends on. It is compared in full, so no two graphs can be confused.
#[derive(Clone, Default, PartialEq)]
struct Description {
    words: Vec<usize>,
    /// Where each node's words end.
    ends: Vec<usize>,
}

impl Description {
    fn describe(&mut self, graph: &Graph) {
        let operand = |tensor: &Tensor, words: &mut Vec<usize>| {
            let root = tensor.root();
            words.extend([tensor.address(), root.address(), root.buffer.addr(), tensor.data, tensor.type_id as usize]);
            words.extend(tensor.shape.map(|len| len as usize));
            words.extend(tensor.strides);
        };
        let Description { words, ends } = self;
        words.clear();
        ends.clear();
        for node in graph.nodes() {
            words.extend([node.op as usize, node.flags as usize, graph.uses(node)]);
            words.extend(node.parameters.as_chunks().0.iter().map(|&[low, high]| low as usize | (high as usize) << 32));
            operand(node, words);
            node.sources().for_each(|source| operand(source, words));
            words.push(node.occupied_source_slots());
            ends.push(words.len());
        }
    }

    fn of(&self, nodes: &Range<usize>) -> &[usize] {
        let start = |node: usize| node.checked_sub(1).map_or(0, |earlier| self.ends[earlier]);
        &self.words[start(nodes.start)..start(nodes.end)]
    }
}

/// The caches of one device's streams.
#[derive(Default)]
pub(super) struct Caches(Mutex<Vec<Weak<Mutex<Cache>>>>);

impl Caches {
    pub(super) fn add(&self) -> Arc<Mutex<Cache>> {
        let (cache, mut caches) = (Arc::default(), lock(&self.0));
        caches.retain(|cache| cache.strong_count() > 0);
        caches.push(Arc::downgrade(&cache));
        cache
    }

    /// Takes out the translations that hold memory which the host has freed, and whose address it may reuse.
    pub(super) fn forget(&self, memory: &Arc<Memory>) -> Vec<Arc<[Arc<Translation>]>> {
        let mut forgotten = Vec::new();
        for cache in lock(&self.0).iter().filter_map(Weak::upgrade) {
            let entries = &mut lock(&cache).entries;
            let holds_it = |entry: &mut Entry| entry.parts.iter().any(|part| part.uses(memory));
            forgotten.extend(entries.extract_if(.., holds_it).map(|entry| entry.parts));
        }
        forgotten
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_stable_runs_join_the_changed_nodes_around_them() {
        let parts = divide(60, |node| ![20, 21, 25, 59].contains(&node)).unwrap();
        assert_eq!(parts, [(0..20, true), (20..26, false), (26..59, true), (59..60, false)]);
        assert_eq!(divide(60, |node| node % 10 != 0), None);
    }
}
