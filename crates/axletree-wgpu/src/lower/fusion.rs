//! Finds neighbouring nodes that one launch can do.

use axletree_core::{Binary, Op, Operand, Program};

use super::function::Function;
use super::{Launch, Piece, Target, products, simple};

/// The nodes from one on that are each a single piece and have something to do.
struct Run<'a> {
    program: &'a Program,
    first: usize,
    pieces: Vec<&'a Piece>,
}

/// A launch for several nodes from `first` on, and how many they are.
pub(super) fn fuse(program: &Program, cut: &[Vec<Piece>], first: usize, target: &Target) -> Option<(usize, Launch)> {
    let whole = cut[first..].iter().take(3).map_while(|pieces| match pieces.as_slice() {
        [piece] => Some(piece),
        _ => None,
    });
    let run = Run { program, first, pieces: whole.collect() };
    match run.pieces.first()?.op {
        Op::RmsNorm { .. } | Op::LayerNorm { .. } => run.norm_with_gain(),
        Op::MatMul => run.gated_products().or_else(|| run.products_together()).or_else(|| run.product_with_sum(target)),
        _ => None,
    }
}

impl Run<'_> {
    fn sole_use(&self, node: usize, reader: usize) -> Option<usize> {
        self.program.sole_use(self.first + node, self.first + reader)
    }

    /// The second node's other input, if it is this op on the first node's result.
    fn other_operand(&self, op: Binary) -> Option<&Operand> {
        self.pieces.get(1).and(self.program.epilogue_operand(self.first, self.first + 1, op))
    }

    fn norm_with_gain(&self) -> Option<(usize, Launch)> {
        let (gain, norm, output) = (self.other_operand(Binary::Mul)?, self.pieces[0], &self.pieces[1].output);
        let in_place = output.layout.coincides_with(&norm.inputs[0].layout);
        (in_place || !self.program.overlaps_any(output, &norm.inputs))
            .then(|| (2, simple::norm(norm, output).reads("gain", gain)))
    }

    fn product_with_sum(&self, target: &Target) -> Option<(usize, Launch)> {
        let (addend, product, output) = (self.other_operand(Binary::Add)?, self.pieces[0], self.pieces[1].output);
        let launch = || products::product(&Piece { output, ..product.clone() }, target).reads("addend", addend);
        (!self.program.overlaps_any(&output, &product.inputs)).then(|| (2, launch()))
    }

    /// The first nodes that are products of the same few tokens, and independent of each other.
    fn like_products(&self) -> &[&Piece] {
        let first = self.pieces[0];
        let is_like = |&(index, piece): &(usize, &&Piece)| {
            let is_apart = |earlier: &&Piece| {
                !self.program.overlaps_any(&earlier.output, piece.inputs.iter().chain([&piece.output]))
                    && !self.program.overlaps_any(&piece.output, &earlier.inputs)
            };
            self.program.multiply_one_input(self.first, self.first + index) && self.pieces[..index].iter().all(is_apart)
        };
        let count = if products::has_few_tokens(first) {
            self.pieces.iter().enumerate().take_while(is_like).count()
        } else {
            0
        };
        &self.pieces[..count]
    }

    fn products_together(&self) -> Option<(usize, Launch)> {
        let products: Vec<_> = self.like_products().iter().map(|piece| (&piece.inputs[0], &piece.output)).collect();
        (products.len() > 1).then(|| (products.len(), products::matvec(&self.pieces[0].inputs[1], &products)))
    }

    fn gated_products(&self) -> Option<(usize, Launch)> {
        let (&[a, b], Some(glu @ Piece { op: Op::Glu(_), output, .. })) = (self.like_products(), self.pieces.get(2))
        else {
            return None;
        };
        let (gate, up) = match [self.sole_use(0, 2)?, self.sole_use(1, 2)?] {
            [0, 1] => (a, b),
            _ => (b, a),
        };
        if self.program.overlaps_any(output, a.inputs.iter().chain(&b.inputs)) {
            return None;
        }
        let launch = products::matvec(&up.inputs[1], &[(&up.inputs[0], output)]).runs("gate", &gate.inputs[0]);
        Some((3, Function::of(&glu.op)?.add_to(launch)))
    }
}
