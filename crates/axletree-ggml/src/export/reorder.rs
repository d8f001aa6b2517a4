//! Moves the products of one input next to each other, where backends run them as one job.
//!
//! llama.cpp puts a layer's query norm and rotation between its query and key products. It lets a backend reorder
//! nodes before it plans their memory, so the new order cannot make tensors collide.

use crate::abi::Tensor;
use crate::ops;

/// Enough for attention's three products, without keeping far-off results alive for long.
const REACH: usize = 12;

pub(super) fn gather_products<'a>(nodes: &mut [&Tensor], name_of: impl Fn(&Tensor) -> &'a str) {
    let is_stored = |tensor: Option<&Tensor>| tensor.is_some_and(|tensor| name_of(tensor) == "NONE");
    let input_of = |node: &Tensor| {
        node.source(1).filter(|_| name_of(node) == "MUL_MAT" && is_stored(node.source(0))).map(Tensor::address)
    };
    // A bias stays with its product.
    let end_of = |nodes: &[&Tensor], product: usize| {
        let adds_bias = nodes.get(product + 1).is_some_and(|next| {
            let follows = next.source(0).is_some_and(|source| std::ptr::eq(source, nodes[product]));
            follows && name_of(next) == "ADD" && is_stored(next.source(1))
        });
        product + 1 + usize::from(adds_bias)
    };
    let writes_in_place = |node: &Tensor| node.is_view() && !ops::is_view(name_of(node));

    let mut first = 0;
    while first < nodes.len() {
        let Some(input) = input_of(nodes[first]) else {
            first += 1;
            continue;
        };
        let mut gathered = end_of(nodes, first);
        let mut next = gathered;
        while next < nodes.len().min(first + REACH) && !writes_in_place(nodes[next]) {
            let moves = input_of(nodes[next]) == Some(input);
            let end = if moves { end_of(nodes, next) } else { next + 1 };
            if moves {
                nodes[gathered..end].rotate_right(end - next);
                gathered += end - next;
            }
            next = end;
        }
        first = gathered;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NAMES: [&str; 5] = ["NONE", "MUL_MAT", "ADD", "ROPE", "CPY"];

    /// Each node is an op and two sources, which index two stored tensors and then the earlier nodes.
    fn reordered(recipe: &[(i32, usize, usize)]) -> Vec<usize> {
        let mut all: Vec<&Tensor> = (0..2).map(|_| &*Tensor::sample([1; 4], &[])).collect();
        for &(op, a, b) in recipe {
            let node = Tensor::sample([1; 4], &[all[a], all[b]]);
            node.op = op;
            all.push(if NAMES[op as usize] == "CPY" { node.view_of(all[b]) } else { node });
        }
        let mut nodes = all[2..].to_vec();
        gather_products(&mut nodes, |tensor| NAMES[tensor.op as usize]);
        nodes.iter().map(|&node| all.iter().position(|&old| std::ptr::eq(old, node)).unwrap()).collect()
    }

    #[test]
    fn products_and_their_biases_are_gathered() {
        assert_eq!(reordered(&[(1, 0, 1), (2, 2, 0), (3, 3, 0), (1, 0, 1), (2, 5, 0), (1, 0, 1)]), [2, 3, 5, 6, 7, 4]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_node_passes_its_source_or_a_write_in_place(
            draws in proptest::collection::vec((prop_oneof![Just(1), 1..5], 0..6usize, 0..3usize), 0..30),
        ) {
            // Mostly the stored tensors, or else one of the last nodes.
            let source = |draw: usize, node: usize| if draw < 2 { draw } else { (node + 3).saturating_sub(draw) };
            let recipe: Vec<_> =
                draws.iter().enumerate().map(|(node, &(op, a, b))| (op, source(a, node), source(b, node))).collect();
            let order = reordered(&recipe);
            let place = |tensor: usize| order.iter().position(|&node| node == tensor);
            for (node, &(op, a, b)) in recipe.iter().enumerate() {
                prop_assert!(place(a) < place(node + 2) && place(b) < place(node + 2));
                prop_assert!(NAMES[op as usize] != "CPY" || place(node + 2) == Some(node));
            }
        }
    }
}
