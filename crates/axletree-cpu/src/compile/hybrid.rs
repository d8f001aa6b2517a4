//! Fuses away the copies that hosts put around recurrences and convolutions.

use axletree_core::{Binary, DType, Layout, Op, Operand, Result, Unary, Window};

use super::{Compiler, has_plain_rows};
use crate::ops::{self, Recurrence, Roles, ShortConv, Step};

impl<'a> Compiler<'a> {
    /// If this lookup only gathers the states of a recurrence, which could still read them where they lie: that node.
    pub(super) fn recurrence_fed_by(&self, lookup: usize) -> Option<usize> {
        let (&[reader], node) = (self.program.readers(lookup)?, &self.nodes[lookup]) else { return None };
        let (recurrence, [cache, ids]) = (&self.nodes[reader], node.inputs().first_chunk()?);
        let state = &recurrence.inputs()[Roles::of(recurrence.op()).filter(|roles| roles.state > 0)?.state];
        let fits = *node.op() == Op::GetRows
            && !recurrence.does_nothing()
            && is_same_values(state, node.output())
            && has_plain_rows(cache)
            && !cache.layout.is_weights()
            && ids.layout.shape() == [state.layout.shape()[3], 1, 1, 1]
            && [cache, ids].iter().all(|operand| self.program.is_intact(operand, lookup..reader + 1));
        fits.then_some(reader)
    }

    pub(super) fn recurrence(&self, index: usize, roles: Roles) -> Result<(Step, usize)> {
        let node = &self.nodes[index];
        let lookup =
            self.program.producer(index, roles.state).filter(|&lookup| self.recurrence_fed_by(lookup) == Some(index));
        let gathered = lookup.map(|lookup| [0, 1].map(|input| &self.nodes[lookup].inputs()[input]));
        let cached = self.cache_for_states(index, roles).filter(|cache| {
            let inputs = node.inputs().iter().enumerate().filter(|&(input, _)| input != roles.state);
            let others = inputs.map(|(_, input)| input).chain([node.output()]).chain(gathered.map(|[_, ids]| ids));
            !self.program.overlaps_any(cache, others)
        });
        let (gathered, cached) =
            (gathered.map(|both| both.map(|operand| self.view(operand))), cached.map(|cache| self.view(&cache)));
        let recurrence =
            Recurrence::new(*node.op(), self.views(node.inputs()), self.view(node.output()), gathered, cached)?;
        Ok((Step::Recurrence(recurrence), index + 1 + usize::from(cached.is_some())))
    }

    /// If only the next node reads a recurrence's states, to copy them: where to, as `[state, sequences, snapshots]`.
    fn cache_for_states(&self, index: usize, roles: Roles) -> Option<Operand> {
        let (node, copy) = (&self.nodes[index], self.nodes.get(index + 1).filter(|copy| *copy.op() == Op::Copy)?);
        let (result, cache) = (node.output(), copy.output());
        let states =
            Operand { layout: result.layout.slice(0, roles.outputs(node)..result.layout.len()).ok()?, ..*result };
        let state: usize = node.inputs()[roles.state].layout.shape()[..3].iter().product();
        let shape = [state, states.layout.len().checked_div(state * roles.snapshots)?, roles.snapshots, 1];
        let layout = if cache.layout.shape() == shape { cache.layout } else { cache.layout.reshape(&shape).ok()? };
        let reads_states = |reader: usize| self.program.overlaps_any(&states, self.nodes[reader].inputs());
        let is_only_reader =
            self.program.readers(index)?.iter().all(|&reader| reader == index + 1 || !reads_states(reader));
        (is_only_reader && is_same_values(&copy.inputs()[0], &states) && has_plain_rows(cache))
            .then_some(Operand { layout, ..*cache })
    }

    /// A history and new tokens are joined along the rows only for a convolution, and to keep the last few. No one
    /// else sees the result, so it is stored token by token, as the new ones come: or of those, only the ones to keep.
    pub(super) fn join_tokens(&mut self, index: usize) -> Option<Vec<Step>> {
        let (node, readers) = (&self.nodes[index], self.program.readers(index)?);
        let (joined, [history, new]) = (*node.output(), node.inputs().first_chunk()?);
        let ([len, channels, sequences, 1], split) = (joined.layout.shape(), history.layout.shape()[0]) else {
            return None;
        };
        let &conv = readers.iter().find(|&&reader| *self.nodes[reader].op() == Op::SsmConv)?;
        let stored =
            Layout::new(DType::F32, &[channels, len, sequences]).and_then(|dense| dense.at(joined.layout.offset()));
        let stored =
            stored.and_then(|dense| dense.permute([1, 0, 2, 3])).ok().filter(|_| joined.layout.is_contiguous())?;
        let tokens = |layout: &Layout, range| Some(Operand { layout: layout.slice(0, range).ok()?, ..joined });
        let (mut moved, mut first_kept) = (Vec::new(), len);
        for &reader in readers {
            let input = &self.nodes[reader].inputs()[0];
            let start = input.layout.offset().checked_sub(joined.layout.offset())? / 4;
            let range = start..start + input.layout.shape()[0];
            let is_known = if reader == conv { range.len() == len } else { *self.nodes[reader].op() == Op::Copy };
            let reads_once = readers.iter().filter(|&&other| other == reader).count() == 1;
            tokens(&joined.layout, range.clone())
                .filter(|part| is_known && reads_once && part.coincides_with(input))?;
            if reader != conv {
                first_kept = first_kept.min(start);
                moved.push((reader, vec![tokens(&stored, range)?]));
            }
        }
        let end = self.short_conv_epilogue(conv).2;
        let is_intact = new.layout.strides()[1] == 4 && self.program.is_intact(new, index..end);
        let skipped = if is_intact { first_kept.saturating_sub(split) } else { 0 };
        let copies = [
            (*history, tokens(&stored, 0..split)?),
            (
                Operand { layout: new.layout.slice(0, skipped..len - split).ok()?, ..*new },
                tokens(&stored, split + skipped..len)?,
            ),
        ];
        moved.push((conv, vec![copies[0].1, if is_intact { *new } else { copies[1].1 }]));
        self.moved_inputs.extend(moved);
        Some(copies.map(|(from, to)| self.single(Op::Copy, ops::COPY, &[from], &to)).into())
    }

    pub(super) fn short_conv(&mut self, index: usize) -> Result<(Step, usize)> {
        let ([x, kernel], (bias, activation, end)) =
            ([0, 1].map(|input| self.nodes[index].inputs()[input]), self.short_conv_epilogue(index));
        let no_history = Operand { layout: x.layout.slice(0, 0..0)?, ..x };
        let mut inputs = self.moved_inputs.remove(&index).unwrap_or_else(|| vec![no_history, x]);
        inputs.extend([kernel].into_iter().chain(bias.copied()));
        let (inputs, output) = (self.views(&inputs), self.view(self.nodes[end - 1].output()));
        Ok((Step::ShortConv(ShortConv { inputs, activation, output }), end))
    }

    /// The bias and the activation that a convolution can take in, and the first node after them.
    fn short_conv_epilogue(&self, index: usize) -> (Option<&'a Operand>, Option<Unary>, usize) {
        let inputs = self.nodes[index].inputs();
        let bias = self.fusable_operand(index, Binary::Add).filter(|(bias, sum)| {
            bias.layout.rows() == 1 && !self.program.overlaps_any(sum, inputs.iter().chain([*bias]))
        });
        let (bias, next) = (bias.map(|(bias, _)| bias), index + 1 + usize::from(bias.is_some()));
        let activates = self.program.sole_use(next - 1, next).is_some()
            && *self.nodes[next].op() == Op::Unary(Unary::Silu)
            && !self.program.overlaps_any(self.nodes[next].output(), inputs.iter().chain(bias));
        (bias, activates.then_some(Unary::Silu), next + usize::from(activates))
    }

    /// ggml's convolution is an im2col and a matmul. They are one step if the image outlives the columns.
    pub(super) fn convolution(&self, index: usize, size: [u32; 2], window: Window) -> Option<Step> {
        let (node, matmul) = (&self.nodes[index], self.nodes.get(index + 1).filter(|next| *next.op() == Op::MatMul)?);
        let (x, [columns, kernel], result) = (&node.inputs()[0], matmul.inputs().first_chunk()?, matmul.output());
        let ([depth, width, height, batches], [_, outputs, 1, 1]) =
            (node.output().layout.shape(), kernel.layout.shape())
        else {
            return None;
        };
        let fits = self.program.readers(index) == Some(&[index + 1])
            && is_same_values(columns, node.output())
            && columns.layout.shape() == [depth, width * height * batches, 1, 1]
            && !matmul.does_nothing()
            && !self.program.overlap(result, x);
        let kernel = Operand {
            layout: kernel.layout.reshape(&[size[0] as usize, size[1] as usize, x.layout.shape()[2], outputs]).ok()?,
            ..*kernel
        };
        let layout = result
            .layout
            .reshape(&[width, height, batches, outputs])
            .and_then(|layout| layout.permute([0, 1, 3, 2]))
            .ok()?;
        fits.then(|| self.single(Op::Conv2d(window), ops::CONV2D, &[kernel, *x], &Operand { layout, ..*result }))
    }
}

/// Whether both are the same contiguous values, perhaps under other shapes.
fn is_same_values(a: &Operand, b: &Operand) -> bool {
    b.layout.reshape(&a.layout.shape()).is_ok_and(|layout| a.coincides_with(&Operand { layout, ..*b }))
        && !a.layout.is_empty()
}
