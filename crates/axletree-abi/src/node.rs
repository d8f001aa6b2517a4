//! Layouts and nodes, in both directions.

use std::ptr::null_mut;

use axletree_core::description::{FIRST_PRIVATE_ID, MAX_PARAMETERS, Parameters};
use axletree_core::{DType, Error, ErrorKind, Layout, Node, Op, Operand, Result};

use crate::raw::{AxletreeLayout, AxletreeNode, AxletreeTensor};
use crate::sized::{self, SizePrefixed};

fn too_new(what: std::fmt::Arguments) -> Error {
    Error::new(ErrorKind::Unsupported, format_args!("{what} is newer than the plugin"))
}

impl AxletreeLayout {
    pub(crate) fn new(layout: &Layout) -> AxletreeLayout {
        AxletreeLayout {
            dtype: layout.dtype().ggml_id(),
            weights: layout.is_weights(),
            shape: layout.shape(),
            strides: layout.strides(),
            offset: layout.offset(),
        }
    }

    pub(crate) fn decode(&self) -> Result<Layout> {
        let dtype = DType::from_ggml_id(self.dtype).ok_or_else(|| too_new(format_args!("type {}", self.dtype)))?;
        if self.weights {
            Layout::weights(dtype, &self.shape)?.at(self.offset)
        } else {
            Layout::strided(dtype, self.shape, self.strides, self.offset)
        }
    }
}

impl AxletreeTensor {
    /// A tensor that lies nowhere.
    pub(crate) fn unplaced(layout: &Layout) -> AxletreeTensor {
        let layout = AxletreeLayout::new(layout);
        AxletreeTensor { layout, buffer: null_mut(), host: null_mut(), buffer_size: 0, read_only: false }
    }
}

/// A node for a plugin, with the inputs that it points to.
pub(crate) struct EncodedNode {
    pub(crate) raw: AxletreeNode,
    _inputs: Vec<AxletreeTensor>,
}

pub(crate) fn encode(node: &Node, place: impl Fn(&Operand) -> AxletreeTensor) -> Result<EncodedNode> {
    let (id, parameters) = (node.op().description().id, node.op().parameters());
    if id >= FIRST_PRIVATE_ID {
        return Err(Error::new(ErrorKind::Unsupported, format_args!("{} is not in the plugin ABI", node.op().name())));
    }
    let ((reals, more_reals), (integers, more_integers)) = (split(parameters.reals), split(parameters.integers));
    let inputs: Vec<_> = node.inputs().iter().map(&place).collect();
    let raw = AxletreeNode {
        size: AxletreeNode::SIZE,
        op: id,
        temporary: node.is_temporary(),
        reals,
        integers,
        inputs: inputs.as_ptr(),
        input_count: inputs.len(),
        output: place(node.output()),
        more_reals,
        more_integers,
    };
    Ok(EncodedNode { raw, _inputs: inputs })
}

/// `index_of` gives each tensor's place in the program's buffers.
///
/// # Safety
/// The node is the host's.
pub(crate) unsafe fn decode(
    node: *const AxletreeNode,
    mut index_of: impl FnMut(&AxletreeTensor) -> Result<usize>,
) -> Result<Node> {
    // SAFETY: the caller's promise.
    let AxletreeNode {
        op: id, temporary, reals, integers, inputs, input_count, output, more_reals, more_integers, ..
    } = unsafe { sized::read(node) };
    let parameters = Parameters { reals: join(reals, more_reals), integers: join(integers, more_integers) };
    let op = Op::from_id(id, parameters)
        .filter(|_| id < FIRST_PRIVATE_ID)
        .ok_or_else(|| too_new(format_args!("op {id}")))?;
    let mut operand = |tensor| Ok(Operand { buffer: index_of(tensor)?, layout: tensor.layout.decode()? });
    // SAFETY: as above.
    let inputs = unsafe { sized::slice(inputs, input_count) }.iter().map(&mut operand).collect::<Result<_>>()?;
    Ok(Node::new(op, inputs, operand(&output)?)?.temporary(temporary))
}

/// The parameters that version 1.0 has room for, and the rest.
fn split<T: Copy>(all: [T; MAX_PARAMETERS]) -> ([T; 8], [T; MAX_PARAMETERS - 8]) {
    (std::array::from_fn(|index| all[index]), std::array::from_fn(|index| all[8 + index]))
}

fn join<T: Copy>(first: [T; 8], rest: [T; MAX_PARAMETERS - 8]) -> [T; MAX_PARAMETERS] {
    std::array::from_fn(|index| if index < 8 { first[index] } else { rest[index - 8] })
}

#[cfg(test)]
mod tests {
    use axletree_core::description::samples;

    use super::*;

    /// A round trip would not notice two ids or parameters that were swapped in both directions.
    #[test]
    fn ids_and_the_order_of_parameters_are_frozen() {
        let reals = join([1., 2., 3., 4., 5., 6., 7., 8.], [0.0; 24]);
        let op = |id| Op::from_id(id, Parameters { reals, integers: join([8, 1, 2, 3, 4, 5, 6, 7], [0; 24]) });
        let expected = "Copy|Binary(Add)|Binary(Sub)|Binary(Mul)|Binary(Div)|Unary(Affine { scale: 1.0, bias: 2.0 })|\
            Unary(Clamp { min: 1.0, max: 2.0 })|Unary(Relu)|Unary(Sigmoid)|Unary(Silu)|Unary(Gelu)|Unary(Tanh)|\
            Glu(Silu)|Glu(Gelu)|Glu(ClampedSilu { alpha: 1.0, limit: 2.0 })|RmsNorm { eps: 1.0 }|\
            LayerNorm { eps: 1.0 }|MatMul|MatMulId|AddId|GetRows|SetRows|Rope(Rope { dims: 8, halves: true, base: 1.0, \
            scale: 2.0, magnitude: 3.0, extrapolation: 4.0, ramp: [5.0, 6.0] })|SoftMax { scale: 1.0 }|\
            Attention { scale: 1.0, softcap: 2.0 }|ArgSort { descending: true }|SumRows|\
            Pad { before: [8, 1, 2, 3], after: [4, 5, 6, 7] }";
        for (id, expected) in (1..).zip(expected.split('|')) {
            assert_eq!(format!("{:?}", op(id).unwrap()), expected);
        }
        assert_eq!((op(0), op(FIRST_PRIVATE_ID - 1)), (None, None));
    }

    #[test]
    fn long_lists_of_parameters_arrive_whole() {
        let all: [usize; MAX_PARAMETERS] = std::array::from_fn(|index| index);
        let (first, rest) = split(all);
        assert_eq!((first[7], rest[0], join(first, rest)), (7, 8, all));
    }

    #[test]
    fn every_public_op_crosses_even_from_a_host_of_version_1_0() {
        for sample in samples() {
            let operand = |layout| Operand { buffer: 0, layout };
            let node = Node::new(sample.op, sample.inputs.into_iter().map(operand).collect(), operand(sample.output));
            let (node, id) = (node.unwrap(), sample.op.description().id);
            let Ok(mut encoded) = encode(&node, |operand| AxletreeTensor::unplaced(&operand.layout)) else {
                assert!(id >= FIRST_PRIVATE_ID, "{node}");
                continue;
            };
            if id <= 28 {
                encoded.raw.size = std::mem::offset_of!(AxletreeNode, more_reals);
                encoded.raw.more_integers.fill(9);
            }
            // SAFETY: the node and its inputs are alive.
            assert_eq!(unsafe { decode(&encoded.raw, |_| Ok(0)) }.unwrap(), node);
        }
    }
}
