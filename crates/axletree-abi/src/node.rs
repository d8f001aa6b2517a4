//! Layouts and nodes, in both directions.

use std::ptr::null_mut;

use axletree_core::{DType, Error, ErrorKind, Layout, Node, Operand, Result};

use crate::op::{self, Encoded};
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
    let Encoded { id, reals, integers } =
        op::encode(node.op()).ok_or_else(|| too_new(format_args!("{}", node.op().name())))?;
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
    let AxletreeNode { op: id, temporary, reals, integers, inputs, input_count, output, .. } =
        unsafe { sized::read(node) };
    let op = op::decode(Encoded { id, reals, integers }).ok_or_else(|| too_new(format_args!("op {id}")))?;
    let mut operand = |tensor| Ok(Operand { buffer: index_of(tensor)?, layout: tensor.layout.decode()? });
    // SAFETY: as above.
    let inputs = unsafe { sized::slice(inputs, input_count) }.iter().map(&mut operand).collect::<Result<_>>()?;
    Ok(Node::new(op, inputs, operand(&output)?)?.temporary(temporary))
}
