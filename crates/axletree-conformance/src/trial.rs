//! Builds one case's nodes and data.

use axletree_core::{DType, Graph, Layout, Node, Op, Operand};

use crate::reference::view::{encode, row_indices, scatter, span};

/// A NaN in every float type, and -1 as an index.
const POISON: u8 = 0xff;
const WELL_FORMED: &str = "the suite's cases are well formed";

/// How a tensor lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Dense,
    /// In a buffer of its own, where the backend may repack it.
    Weights,
    /// With gaps after its rows and matrices, and starting one block past an aligned address.
    Gapped,
    /// Stored with dimensions 1 and 2 exchanged, as attention's heads are.
    Permuted,
    /// Stored with dimensions 0 and 1 exchanged, so that a row's values are apart.
    Transposed,
}

/// Nodes over the bytes that they start with. Buffer 0 holds every plain tensor; each other holds one of weights.
pub(crate) struct Trial {
    pub(crate) buffers: Vec<Vec<u8>>,
    /// The layout in each buffer after the first.
    pub(crate) weights: Vec<Layout>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) rng: fastrand::Rng,
    alignment: usize,
}

impl Trial {
    pub(crate) fn new(seed: u64, alignment: usize) -> Trial {
        let (buffers, rng) = (vec![vec![POISON; 64]], fastrand::Rng::with_seed(seed));
        Trial { buffers, weights: Vec::new(), nodes: Vec::new(), rng, alignment }
    }

    /// Room for a result.
    pub(crate) fn blank(&mut self, form: Form, dtype: DType, dims: &[usize]) -> Operand {
        let [a, b, c, d] = Layout::new(dtype, dims).expect(WELL_FORMED).shape();
        let block = dtype.block_len();
        let layout = match form {
            Form::Dense => Layout::new(dtype, dims),
            Form::Weights => {
                let layout = Layout::weights(dtype, dims).expect(WELL_FORMED);
                self.weights.push(layout);
                self.buffers.push(vec![0; layout.size()]);
                return Operand { buffer: self.weights.len(), layout };
            }
            Form::Gapped => Layout::new(dtype, &[a + 3 * block, b + 1, c, d])
                .and_then(|whole| whole.slice(0, block..block + a)?.slice(1, 0..b)),
            Form::Permuted => Layout::new(dtype, &[a, c, b, d]).and_then(|whole| whole.permute([0, 2, 1, 3])),
            Form::Transposed => Layout::new(dtype, &[b, a, c, d]).and_then(|whole| whole.permute([1, 0, 2, 3])),
        };
        let start = self.buffers[0].len().next_multiple_of(self.alignment);
        let layout = layout.and_then(|layout| layout.at(start + layout.offset())).expect(WELL_FORMED);
        self.buffers[0].resize((span(&layout).end + 64).next_multiple_of(8), POISON);
        Operand { buffer: 0, layout }
    }

    pub(crate) fn packed(&mut self, form: Form, dtype: DType, dims: &[usize], packed: &[u8]) -> Operand {
        let operand @ Operand { buffer, layout } = self.blank(form, dtype, dims);
        scatter(&layout, row_indices(layout.shape()), packed, &mut self.buffers[buffer][span(&layout)]);
        operand
    }

    /// A tensor whose values are a function of their index.
    pub(crate) fn values(
        &mut self,
        form: Form,
        dtype: DType,
        dims: &[usize],
        mut value: impl FnMut(usize, &mut fastrand::Rng) -> f64,
    ) -> Operand {
        let values: Vec<f64> = (0..dims.iter().product()).map(|index| value(index, &mut self.rng)).collect();
        self.packed(form, dtype, dims, &encode(dtype, &values))
    }

    pub(crate) fn random_bytes(&mut self, dtype: DType, len: usize, magnitude: f32) -> Vec<u8> {
        let mut bytes = vec![0; dtype.row_bytes(len).expect(WELL_FORMED)];
        if dtype.is_integer() {
            self.rng.fill(&mut bytes);
        } else {
            axletree_quant::fill_random(dtype, self.rng.u64(..), magnitude, &mut bytes).expect(WELL_FORMED);
        }
        bytes
    }

    /// Values of both signs, up to about `magnitude`.
    pub(crate) fn scaled(&mut self, form: Form, dtype: DType, dims: &[usize], magnitude: f32) -> Operand {
        let bytes = self.random_bytes(dtype, dims.iter().product(), magnitude);
        self.packed(form, dtype, dims, &bytes)
    }

    pub(crate) fn random(&mut self, form: Form, dtype: DType, dims: &[usize]) -> Operand {
        self.scaled(form, dtype, dims, 1.0)
    }

    pub(crate) fn floats(&mut self, dims: &[usize]) -> Operand {
        self.random(Form::Dense, DType::F32, dims)
    }

    /// I32 indices below `count`, repeats included.
    pub(crate) fn ids(&mut self, form: Form, dims: &[usize], count: usize) -> Operand {
        self.values(form, DType::I32, dims, |_, rng| rng.u32(..count as u32).into())
    }

    pub(crate) fn apply_into(&mut self, op: Op, inputs: &[Operand], output: Operand) -> Operand {
        self.nodes.push(Node::new(op, inputs.to_vec(), output).expect(WELL_FORMED));
        output
    }

    /// Adds a node whose result has its natural type and this form.
    pub(crate) fn apply_as(&mut self, form: Form, op: Op, inputs: &[Operand]) -> Operand {
        let natural = natural_result(op, inputs);
        let output = self.blank(form, natural.dtype(), &natural.shape());
        self.apply_into(op, inputs, output)
    }

    pub(crate) fn apply(&mut self, op: Op, inputs: &[Operand]) -> Operand {
        self.apply_as(Form::Dense, op, inputs)
    }
}

pub(crate) fn natural_result(op: Op, inputs: &[Operand]) -> Layout {
    let mut graph = Graph::new();
    let input = |input: &Operand| graph.input("", input.layout.dtype(), input.layout.shape()).expect(WELL_FORMED);
    let inputs: Vec<_> = inputs.iter().map(input).collect();
    graph.apply(op, &inputs).and_then(|result| graph.layout(result)).expect(WELL_FORMED)
}

/// Another view of an operand's bytes.
pub(crate) fn view(of: Operand, change: impl FnOnce(Layout) -> axletree_core::Result<Layout>) -> Operand {
    Operand { layout: change(of.layout).expect(WELL_FORMED), ..of }
}
