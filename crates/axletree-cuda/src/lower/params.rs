//! The kernels' parameters. Each has a twin of the same name in `kernels/`, which explains its fields.

use axletree_core::{Binary, DType, Glu, Layout, Op, Unary};
use bytemuck::{Pod, Zeroable};

use crate::driver::Address;

macro_rules! parameters {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name {
            $(pub(super) $field: $type,)*
        }
    )*};
}

parameters! {
    View { address: Address, strides: [u64; 4], shape: [u32; 4], dtype: u32, in_quads: u32 }
    Function { kind: u32, first: f32, second: f32 }
    Spans { list: Address, order: Address, count: u32, sharers: u32 }
    Gemm { w: View, x: View, out: View, spans: Spans }
    Indexed { x: View, ids: View, out: View, status: Address, size: u64 }
    Concat { parts: [Indexed; 2] }
    Map { a: View, b: View, out: View, function: Function, padding: u32 }
    AddId { x: View, bias: View, ids: View, out: View, status: Address }
    Pad { x: View, out: View, before: [u32; 4] }
    Hold { cycles: u64 }
    Rows { x: View, other: View, sinks: View, out: View, amount: f32, variant: u32 }
    Narrow { x: View, other: View, out: View, scales: Address, gate: Function, normalizes: u32, eps: f32, padding: u32 }
    Rescale { out: View, scales: Address }
    Expand { weights: Address, capacity: u64, first_block: u64, out: Address, units: u32, padding: u32 }
    Product { weights: Address, capacity: u64, row_blocks: u64, out: View, addend: View }
    Matvec {
        products: [Product; 3], x: View, weight: View, ids: View, status: Address, pair_ends: [u32; 3], gate: Function,
        matrices: [u32; 2], columns_per_block: u32, normalizes: u32, eps: f32, constant: u32
    }
    TiledProduct { w: View, capacity: u64, out: View, addend: View }
    Tiles {
        products: [TiledProduct; 3], spans: Spans, vectors: Address, partials: Address, counters: Address,
        tile_ends: [u32; 3], gate: Function, slices_per_split: u32, padding: u32
    }
    Grouping { ids: View, spans: Spans, status: Address, experts: u32, padding: u32 }
    Routing {
        logits: View, bias: View, order: View, weights: View, scoring: u32, weighting: u32, divisor: Function,
        last: Function
    }
    WeightedSum { x: View, weights: View, addend: View, out: View }
    ShortConv { x: View, taps: View, bias: View, out: View, applies_silu: u32, padding: u32 }
    Recurrence {
        state: View, ids: View, keys: View, queries: View, values: View, decays: View, rates: View, out: View,
        snapshots: View, status: Address, lanes: u32, padding: u32
    }
    Rotation {
        x: View, out: View, ids: View, positions: View, factors: View, frequencies: Address, turning_pairs: u32,
        halves: u32, magnitude: f32, heads_per_block: u32, sections: [u32; 4], interleaves: u32, padding: u32
    }
    Rotate { jobs: [Rotation; 3], status: Address }
    Attention {
        q: View, k: View, v: View, mask: View, sinks: View, out: View, partials: Address, classes: Address,
        counters: Address, scale: f32, softcap: f32, heads_per_block: u32, keys_per_split: u32, is_latent: u32,
        padding: u32
    }
}

impl View {
    /// The layout's values from `address`, whatever its own offset.
    pub(super) fn new(address: Address, layout: &Layout) -> View {
        let (dtype, strides) = (layout.dtype(), layout.strides().map(|stride| stride as u64));
        let mut view =
            View { address, strides, shape: layout.shape().map(|len| len as u32), dtype: dtype.ggml_id(), in_quads: 0 };
        let is_whole = dtype.is_float() && layout.has_contiguous_rows() && view.shape[0].is_multiple_of(4);
        view.in_quads = u32::from(is_whole && view.rows_are_aligned(4 * dtype.block_bytes() as u64));
        view
    }

    /// A contiguous tensor that is no larger than one already known to be valid.
    pub(super) fn dense(address: Address, dtype: DType, dims: &[usize]) -> View {
        View::new(address, &Layout::new(dtype, dims).expect("the shape is that of a checked operand"))
    }

    pub(super) fn is(&self, dtype: DType) -> bool {
        self.dtype == dtype.ggml_id()
    }

    pub(super) fn rows_are_aligned(&self, bytes: u64) -> bool {
        self.address.is_multiple_of(bytes)
            && (1..4).all(|axis| self.shape[axis] <= 1 || self.strides[axis].is_multiple_of(bytes))
    }

    /// Whether its rows can be read 16 bytes at a time as eight F16 or BF16 values.
    pub(super) fn is_in_eights(&self) -> bool {
        self.in_quads == 1 && self.strides[0] == 2 && self.shape[0].is_multiple_of(8) && self.rows_are_aligned(16)
    }

    pub(super) fn is_f32_quads(&self) -> bool {
        self.in_quads == 1 && self.is(DType::F32)
    }

    /// The same values, with dimension `i` taken from dimension `order[i]`. Rows must stay rows.
    pub(super) fn permuted(self, order: [usize; 4]) -> View {
        View { shape: order.map(|axis| self.shape[axis]), strides: order.map(|axis| self.strides[axis]), ..self }
    }

    /// The first `len` values of each row.
    pub(super) fn narrowed(mut self, len: usize) -> View {
        self.shape[0] = len as u32;
        View { in_quads: self.in_quads & u32::from(len.is_multiple_of(4)), ..self }
    }

    /// Gives dimensions of one value the stride 0, so that any index reads that value.
    pub(super) fn repeating(self) -> View {
        View { strides: std::array::from_fn(|axis| if self.shape[axis] == 1 { 0 } else { self.strides[axis] }), ..self }
    }
}

impl Function {
    pub(super) fn of(op: &Op) -> Option<Function> {
        let (kind, first, second) = match *op {
            Op::Binary(Binary::Add) => (1, 0.0, 0.0),
            Op::Binary(Binary::Sub) => (2, 0.0, 0.0),
            Op::Binary(Binary::Mul) => (3, 0.0, 0.0),
            Op::Binary(Binary::Div) => (4, 0.0, 0.0),
            Op::Unary(Unary::Affine { scale, bias }) => (5, scale, bias),
            Op::Unary(Unary::Clamp { min, max }) => (6, min, max),
            Op::Unary(Unary::Relu) => (7, 0.0, 0.0),
            Op::Unary(Unary::Sigmoid) => (8, 0.0, 0.0),
            Op::Unary(Unary::Silu) => (9, 0.0, 0.0),
            Op::Unary(Unary::Gelu) => (10, 0.0, 0.0),
            Op::Unary(Unary::Tanh) => (11, 0.0, 0.0),
            Op::Glu(Glu::Silu) => (12, 0.0, 0.0),
            Op::Glu(Glu::Gelu) => (13, 0.0, 0.0),
            Op::Glu(Glu::ClampedSilu { alpha, limit }) => (14, alpha, limit),
            Op::Glu(Glu::Relu) => (15, 0.0, 0.0),
            Op::Glu(Glu::GeluErf) => (16, 0.0, 0.0),
            Op::Glu(Glu::GeluQuick) => (17, 0.0, 0.0),
            Op::Glu(Glu::LimitedSilu { limit }) => (18, limit, 0.0),
            Op::Unary(Unary::Abs) => (19, 0.0, 0.0),
            Op::Unary(Unary::Sign) => (20, 0.0, 0.0),
            Op::Unary(Unary::Step) => (21, 0.0, 0.0),
            Op::Unary(Unary::Elu) => (22, 0.0, 0.0),
            Op::Unary(Unary::LeakyRelu { slope }) => (23, slope, 0.0),
            Op::Unary(Unary::GeluErf) => (24, 0.0, 0.0),
            Op::Unary(Unary::GeluQuick) => (25, 0.0, 0.0),
            Op::Unary(Unary::Softplus) => (26, 0.0, 0.0),
            Op::Unary(Unary::Exp) => (27, 0.0, 0.0),
            Op::Unary(Unary::Log) => (28, 0.0, 0.0),
            Op::Unary(Unary::Sqrt) => (29, 0.0, 0.0),
            Op::Unary(Unary::Sin) => (30, 0.0, 0.0),
            Op::Unary(Unary::Cos) => (31, 0.0, 0.0),
            Op::Unary(Unary::Floor) => (32, 0.0, 0.0),
            Op::Unary(Unary::Ceil) => (33, 0.0, 0.0),
            Op::Unary(Unary::Round) => (34, 0.0, 0.0),
            Op::Unary(Unary::Trunc) => (35, 0.0, 0.0),
            Op::Fill { start, step } => (36, start, step),
            _ => return None,
        };
        Some(Function { kind, first, second })
    }

    /// Whether only `map_rare` has code for it.
    pub(super) fn is_rare(&self) -> bool {
        self.kind > 14
    }

    /// A gate that products can take in. It turns two zeros, as from a slot without an expert, into zero.
    pub(super) fn gate(op: &Op) -> Option<Function> {
        Function::of(op).filter(|function| !function.is_rare() && function.second >= 0.0)
    }
}
