//! Collects the nodes that stand for ggml's, with the scratch memory and the constants that they need.

use std::collections::HashMap;
use std::ops::Range;

use axletree_core::description::Output;
use axletree_core::{Binary, DType, Layout, Node, Op, Operand, Result, Shape, Unary};

use super::declined;

/// Stand-ins for buffer indices. Scratch is dead after each of ggml's nodes; constants are written once.
pub(crate) const SCRATCH: usize = usize::MAX;
pub(crate) const CONSTANTS: usize = usize::MAX - 1;
/// Enough for any backend's widest loads.
const ALIGNMENT: usize = 256;

#[derive(Default)]
pub(crate) struct Expansion {
    pub(crate) nodes: Vec<Node>,
    pub(crate) scratch_size: usize,
    pub(crate) constants: Vec<u8>,
    /// Whether operands have their real addresses, so that they can be seen to overlap.
    is_placed: bool,
    /// Whether ops have the meanings that Ollama patches in.
    pub(super) is_ollama: bool,
    scratch_used: usize,
    /// Layers that need equal constants share them.
    offsets: HashMap<Vec<u8>, usize>,
}

impl Expansion {
    pub(crate) fn placed(is_ollama: bool) -> Expansion {
        Expansion { is_placed: true, is_ollama, ..Expansion::default() }
    }

    /// Begins one of ggml's nodes.
    pub(super) fn start(&mut self) {
        self.scratch_used = 0;
    }

    pub(super) fn apply_into(&mut self, op: Op, inputs: &[Operand], output: Operand) -> Result<()> {
        let end = |operand: &Operand| operand.layout.offset() + operand.layout.size();
        let is_overwritten = |(index, input): (usize, &Operand)| {
            let meets = input.layout.offset().max(output.layout.offset()) < end(input).min(end(&output));
            input.buffer == output.buffer && meets && !(op.may_overwrite(index) && input.coincides_with(&output))
        };
        // The host lets results overlap inputs in more ways than backends allow, so such a one takes a detour.
        if self.is_placed
            && op.description().output != Output::Scattered
            && inputs.iter().enumerate().any(is_overwritten)
        {
            let staged = self.reserve(output.layout.dtype(), &output.layout.shape())?;
            self.apply_into(op, inputs, staged)?;
            return self.copy(staged, output);
        }
        self.nodes.push(Node::new(op, inputs.to_vec(), output)?);
        Ok(())
    }

    /// Adds a node whose F32 result, of this shape, is in the scratch.
    pub(super) fn apply(&mut self, op: Op, inputs: &[Operand], shape: Shape) -> Result<Operand> {
        let output = self.reserve(DType::F32, &shape)?;
        self.apply_into(op, inputs, output).map(|()| output)
    }

    pub(super) fn copy(&mut self, from: Operand, to: Operand) -> Result<()> {
        if self.is_placed && from.coincides_with(&to) { Ok(()) } else { self.apply_into(Op::Copy, &[from], to) }
    }

    pub(super) fn binary(&mut self, kind: Binary, [a, b]: [Operand; 2], output: Operand) -> Result<()> {
        self.apply_into(Op::Binary(kind), &[a, b], output)
    }

    pub(super) fn affine(&mut self, x: Operand, scale: f32, bias: f32, output: Operand) -> Result<()> {
        self.apply_into(Op::Unary(Unary::Affine { scale, bias }), &[x], output)
    }

    /// The operand, or a copy of it if it is not F32.
    pub(super) fn as_f32(&mut self, x: Operand) -> Result<Operand> {
        if x.layout.dtype() == DType::F32 { Ok(x) } else { self.apply(Op::Copy, &[x], x.shape()) }
    }

    /// The operand, or a copy of it if it is not contiguous.
    pub(super) fn contiguous(&mut self, x: Operand) -> Result<Operand> {
        if x.layout.is_contiguous() {
            return Ok(x);
        }
        let dense = self.reserve(x.layout.dtype(), &x.shape())?;
        self.copy(x, dense).map(|()| dense)
    }

    /// Has `compute` make the result in F32, whatever its type.
    pub(super) fn through_f32(
        &mut self,
        output: Operand,
        compute: impl FnOnce(&mut Self, Operand) -> Result<()>,
    ) -> Result<()> {
        if output.layout.dtype() == DType::F32 {
            return compute(self, output);
        }
        let wide = self.reserve(DType::F32, &output.shape())?;
        compute(self, wide)?;
        self.copy(wide, output)
    }

    pub(super) fn reserve(&mut self, dtype: DType, dims: &[usize]) -> Result<Operand> {
        let layout = Layout::new(dtype, dims)?.at(self.scratch_used.next_multiple_of(ALIGNMENT))?;
        self.scratch_used = layout.offset() + layout.size();
        self.scratch_size = self.scratch_size.max(self.scratch_used);
        Ok(Operand { buffer: SCRATCH, layout })
    }

    pub(super) fn constant(&mut self, dtype: DType, values: &[impl bytemuck::Pod], dims: &[usize]) -> Result<Operand> {
        let offset = *self.offsets.entry(bytemuck::cast_slice(values).to_vec()).or_insert_with_key(|bytes| {
            let offset = self.constants.len().next_multiple_of(ALIGNMENT);
            self.constants.resize(offset, 0);
            self.constants.extend(bytes);
            offset
        });
        Ok(Operand { buffer: CONSTANTS, layout: Layout::new(dtype, dims)?.at(offset)? })
    }
}

/// Other views of an operand's bytes.
pub(super) trait Views: Sized {
    fn shape(&self) -> Shape;
    fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self>;
    fn permute(&self, order: [usize; 4]) -> Result<Self>;
    fn reshape(&self, dims: &[usize]) -> Result<Self>;
    /// Any strides, from a byte of this one. It must stay within this one.
    fn restride(&self, shape: Shape, strides: [usize; 4], offset: usize) -> Result<Self>;

    /// One index of a dimension.
    fn entry(&self, axis: usize, index: usize) -> Result<Self> {
        self.slice(axis, index..index + 1)
    }
}

impl Views for Operand {
    fn shape(&self) -> Shape {
        self.layout.shape()
    }

    fn slice(&self, axis: usize, range: Range<usize>) -> Result<Operand> {
        Ok(Operand { layout: self.layout.slice(axis, range)?, ..*self })
    }

    fn permute(&self, order: [usize; 4]) -> Result<Operand> {
        Ok(Operand { layout: self.layout.permute(order)?, ..*self })
    }

    fn reshape(&self, dims: &[usize]) -> Result<Operand> {
        Ok(Operand { layout: self.layout.reshape(dims)?, ..*self })
    }

    fn restride(&self, shape: Shape, strides: [usize; 4], offset: usize) -> Result<Operand> {
        let layout = Layout::strided(self.layout.dtype(), shape, strides, self.layout.offset() + offset)?;
        if self.layout.is_weights() || offset + layout.size() > self.layout.size() {
            return Err(declined(format_args!("it takes a view that {} does not have", self.layout)));
        }
        Ok(Operand { layout, ..*self })
    }
}
