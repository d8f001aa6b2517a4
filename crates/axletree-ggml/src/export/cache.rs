//! Keeps translated graphs, and recognises them when the host asks again.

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

/// One stream's translations.
#[derive(Default)]
pub(super) struct Cache {
    /// The most recently used comes last.
    entries: Vec<Entry>,
    /// Kept so that describing a graph allocates nothing.
    description: Vec<usize>,
}

struct Entry {
    identifier: Option<u64>,
    description: Vec<usize>,
    cost: usize,
    translation: Arc<Translation>,
}

impl Cache {
    pub(super) fn get_or_insert(
        &mut self,
        graph: &Graph,
        translate: impl FnOnce() -> Result<Translation>,
    ) -> Result<Arc<Translation>> {
        let identifier = graph.identifier();
        let identified = identifier.and_then(|_| self.entries.iter().rposition(|entry| entry.identifier == identifier));
        let found = identified.or_else(|| {
            describe(graph, &mut self.description);
            self.entries.iter().rposition(|entry| entry.description == self.description)
        });
        let entry = match found {
            Some(index) => Entry { identifier, ..self.entries.remove(index) },
            None => {
                let (translation, cost) = (Arc::new(translate()?), graph.nodes().len() + GRAPH_COST);
                self.make_room(cost);
                Entry { identifier, description: self.description.clone(), cost, translation }
            }
        };
        let translation = entry.translation.clone();
        self.entries.push(entry);
        Ok(translation)
    }

    fn make_room(&mut self, mut cost: usize) {
        let fits = |entry: &&Entry| {
            cost += entry.cost;
            cost <= MAX_NODES
        };
        let kept = self.entries.iter().rev().take_while(fits).count();
        self.entries.drain(..self.entries.len() - kept);
    }
}

/// Lists all that a translation depends on. It is compared in full, so no two graphs can be confused.
fn describe(graph: &Graph, words: &mut Vec<usize>) {
    let operand = |tensor: &Tensor, words: &mut Vec<usize>| {
        let root = tensor.root();
        words.extend([tensor.address(), root.address(), root.buffer.addr(), tensor.data, tensor.type_id as usize]);
        words.extend(tensor.shape.map(|len| len as usize));
        words.extend(tensor.strides);
    };
    words.clear();
    for node in graph.nodes() {
        words.extend([node.op as usize, node.flags as usize, graph.uses(node)]);
        words.extend(node.parameters.as_chunks().0.iter().map(|&[low, high]| low as usize | (high as usize) << 32));
        operand(node, words);
        node.sources().for_each(|source| operand(source, words));
        words.push(node.occupied_source_slots());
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
    pub(super) fn forget(&self, memory: &Arc<Memory>) -> Vec<Arc<Translation>> {
        let mut forgotten = Vec::new();
        for cache in lock(&self.0).iter().filter_map(Weak::upgrade) {
            let entries = &mut lock(&cache).entries;
            forgotten
                .extend(entries.extract_if(.., |entry| entry.translation.uses(memory)).map(|entry| entry.translation));
        }
        forgotten
    }
}
