//! Finds the results that nobody outside a graph will read, which a backend may fuse away.

use std::collections::{HashMap, HashSet};

use crate::abi::Tensor;

/// For each node, whether only later `nodes` read its result, directly or through views.
///
/// The nodes may be a slice of a larger graph, in which `uses` counts a tensor's readers.
pub(super) fn private_results(nodes: &[&Tensor], uses: impl Fn(&Tensor) -> usize) -> Vec<bool> {
    let mut uses_here = HashMap::<usize, usize>::with_capacity(nodes.len());
    for node in nodes {
        node.sources().for_each(|source| *uses_here.entry(source.address()).or_default() += 1);
    }
    let is_read_outside = |node: &Tensor| {
        let read_here = node.sources().filter(|source| std::ptr::eq(*source, node)).count() < uses(node);
        node.flags & Tensor::OUTPUT != 0 || !read_here || uses_here.get(&node.address()) != Some(&uses(node))
    };
    // A host that stops after a node to inspect it, as llama-imatrix does, reads that node's sources too.
    let inspected = nodes.last().into_iter().flat_map(|last| last.sources());
    let outside = nodes.iter().copied().filter(|node| is_read_outside(node)).chain(inspected);
    let public: HashSet<usize> = outside.map(|tensor| tensor.root().address()).collect();
    nodes.iter().map(|node| !node.is_view() && !public.contains(&node.address())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An input, and five nodes that each read the one before. The third is a view of the second.
    fn chain(change: impl Fn(usize, &mut Tensor)) -> Vec<&'static Tensor> {
        let mut previous: &Tensor = Tensor::sample([1; 4], &[]);
        let link = |index| {
            let node = Tensor::sample([1; 4], &[previous]);
            if index == 2 {
                node.view_of(previous);
            }
            change(index, node);
            previous = node;
            previous
        };
        (0..5).map(link).collect()
    }

    /// Counts uses in `whole`, and says which nodes of its first `len` are private.
    fn private(whole: &[&Tensor], len: usize) -> Vec<usize> {
        let uses = |tensor: &Tensor| {
            whole.iter().flat_map(|node| node.sources()).filter(|source| std::ptr::eq(*source, tensor)).count()
        };
        let private = private_results(&whole[..len], uses);
        (0..len).filter(|&index| private[index]).collect()
    }

    #[test]
    fn the_last_node_its_sources_and_views_are_stored() {
        assert_eq!(private(&chain(|_, _| {}), 5), [0, 1]);
        assert_eq!(private(&chain(|_, _| {}), 4), [0]);
    }

    #[test]
    fn an_output_is_stored_even_through_a_view() {
        for (output, expected) in [(0, 1), (1, 0), (2, 0)] {
            let nodes = chain(|index, node| node.flags = if index == output { Tensor::OUTPUT } else { 0 });
            assert_eq!(private(&nodes, 5), [expected]);
        }
    }

    #[test]
    fn a_result_that_a_later_slice_reads_is_stored_even_through_a_view() {
        for (read, expected) in [(0, 1), (1, 0), (2, 0)] {
            let mut nodes = chain(|_, _| {});
            nodes.push(Tensor::sample([1; 4], &[nodes[read]]));
            assert_eq!(private(&nodes, 5), [expected]);
        }
    }

    #[test]
    fn without_counts_everything_is_stored() {
        assert!(!private_results(&chain(|_, _| {}), |_| 0).contains(&true));
    }
}
