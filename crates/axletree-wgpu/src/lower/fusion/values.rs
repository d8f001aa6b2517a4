//! Arithmetic that a kernel can do to each value before it stores it.

use axletree_core::{Binary, DType, Op, Unary};

use super::{Fused, Search};
use crate::kernel::Template;
use crate::lower::function::Function;
use crate::lower::{Launch, simple};

/// Enough for ten experts, a shared one and the residual.
const TERMS: [&str; 12] = ["a0", "a1", "a2", "a3", "a4", "a5", "a6", "a7", "a8", "a9", "a10", "a11"];

impl Search<'_> {
    /// A norm with its gain, and a bias or a residual.
    pub(super) fn norm(&self, first: usize) -> Option<Fused> {
        [true, false].into_iter().find_map(|adds| {
            let mut chain = self.chain(first)?;
            let gain = self.epilogue(&mut chain, Binary::Mul);
            let addend = if adds { Some(self.epilogue(&mut chain, Binary::Add)?) } else { None };
            let launch = simple::norm(self.whole(first)?, chain.output).reads("gain", gain).reads("addend", addend);
            self.accept(chain.nodes, vec![launch])
        })
    }

    /// A short convolution with its bias and its SiLU.
    pub(super) fn short_conv(&self, first: usize) -> Option<Fused> {
        let mut chain = self.chain(first)?;
        let addend = self.epilogue(&mut chain, Binary::Add);
        let silu = self.follow(&mut chain, |piece| piece.op == Op::Unary(Unary::Silu));
        let launch = simple::short_conv(self.whole(first)?, chain.output).reads("addend", addend);
        let function = silu.and_then(|piece| Function::of(&piece.op));
        self.accept(chain.nodes, vec![function.into_iter().fold(launch, |launch, function| function.add_to(launch))])
    }

    /// The longest run of additions to one running sum.
    pub(super) fn sum(&self, first: usize) -> Option<Fused> {
        let (mut chain, mut terms, mut longest) =
            (self.chain(first)?, Vec::from_iter(&self.whole(first)?.inputs), None);
        while terms.len() < TERMS.len()
            && chain.output.layout.dtype() == DType::F32
            && let Some(term) = self.epilogue(&mut chain, Binary::Add)
        {
            terms.push(term);
            let launch = Launch::for_each(Template::Sum, chain.output.layout.len()).writes(chain.output);
            let launch = TERMS.into_iter().zip(&terms).fold(launch, |launch, (name, &term)| launch.reads(name, term));
            longest = self.accept(chain.nodes.clone(), vec![launch]).or(longest);
        }
        longest
    }
}
