//! The norms, RoPE and stores that take queries, keys and values to attention.

use axletree_core::{Layout, Op, Operand};

use super::{Fused, REACH, Search};
use crate::lower::Piece;
use crate::lower::heads::{self, MOST_TOGETHER, Passage};

/// Between `[len, heads, tokens]` and `[len, tokens, heads]`.
const SWAP: [usize; 4] = [0, 2, 1, 3];
/// Every head looks through the later tokens' ids.
const MOST_STORED: usize = 4096;

fn is_rope(piece: &Piece) -> bool {
    matches!(piece.op, Op::Rope(_) | Op::MultiRope(..))
}

fn turn_alike(a: &Passage, b: &Passage) -> bool {
    a.rope.zip(b.rope).is_none_or(|(a, b)| a.op == b.op && a.inputs[1..] == b.inputs[1..])
}

/// If the piece stores these heads in a cache of plain numbers: the cache, as `[len, heads, cells]`.
fn cache_for(heads: &Layout, piece: &Piece) -> Option<Operand> {
    let ([len, count, tokens, 1], Op::SetRows) = (heads.shape(), piece.op) else { return None };
    let (rows, ids, cache) = (&piece.inputs[0].layout, &piece.inputs[1].layout, &piece.output.layout);
    if !cache.dtype().is_float() || cache.is_empty() || ids.shape() != [tokens, 1, 1, 1] || tokens > MOST_STORED {
        return None;
    }
    let layout = if rows.coincides_with(&heads.permute(SWAP).ok()?) {
        cache.permute(SWAP)
    } else if rows.coincides_with(&heads.reshape(&[len * count, tokens]).ok()?) {
        let [step, cell, ..] = cache.strides();
        Layout::strided(cache.dtype(), [len, count, cache.shape()[1], 1], [step, len * step, cell, 0], cache.offset())
    } else {
        return None;
    };
    Some(Operand { layout: layout.ok()?, ..piece.output })
}

impl<'a> Search<'a> {
    pub(super) fn heads(&self, first: usize) -> Option<Fused> {
        let (mut passages, mut fused) = (Vec::<Passage>::new(), None::<Fused>);
        for start in first..=first + REACH {
            let taken = fused.as_ref().map_or(&[][..], |fused| &fused.nodes);
            let longer = [true, false].into_iter().find_map(|stores| {
                let (nodes, passage) = self.passage(start, stores)?;
                let launch = heads::launch(&[&passages[..], &[passage]].concat());
                let agrees = passages.iter().all(|earlier| turn_alike(earlier, &passage));
                Some((passage, self.accept([taken, &nodes].concat(), vec![launch]).filter(|_| agrees)?))
            });
            if let Some((passage, longer)) = longer {
                passages.push(passage);
                fused = Some(longer);
            }
            if [0, MOST_TOGETHER].contains(&passages.len()) {
                break;
            }
        }
        fused
    }

    /// The steps from this node on, up to a cache if it `stores`.
    fn passage(&self, start: usize, stores: bool) -> Option<(Vec<usize>, Passage<'a>)> {
        let piece = self.whole(start)?;
        let (mut chain, mut passage) = match piece.op {
            Op::SetRows if stores => {
                let x = Operand { layout: piece.inputs[0].layout.permute(SWAP).ok()?, ..piece.inputs[0] };
                let (ids, output) = (Some(&piece.inputs[1]), cache_for(&x.layout, piece)?);
                return Some((vec![start], Passage { x, norm: None, rope: None, ids, output }));
            }
            _ if is_rope(piece) => (self.chain(start)?, Passage::of_rope(piece)),
            _ => {
                let (mut chain, gain, eps) = self.norm_with_gain(start)?;
                let rope = self.follow(&mut chain, is_rope)?;
                (chain, Passage { x: piece.inputs[0], norm: Some((gain, eps)), ..Passage::of_rope(rope) })
            }
        };
        if stores {
            let (node, store) =
                self.reader(&chain).filter(|&(node, _)| self.program.producer(node, 0) == Some(chain.last()))?;
            (passage.output, passage.ids) = (cache_for(&chain.output.layout, store)?, Some(&store.inputs[1]));
            chain.nodes.push(node);
        }
        Some((chain.nodes, passage))
    }
}
