//! What ggml's ops mean in Axletree's terms.
//!
//! ggml gives new meaning to parameter words and source slots that used to be empty. So a node is declined unless
//! every word and source that is set has been read here.

mod attention;
mod expansion;
mod image;
mod names;
mod reader;
mod recurrent;
mod rope;
mod shapes;
#[cfg(test)]
mod tests;

use axletree_core::{DType, Error, ErrorKind, Layout, Op, Operand, Result};

use crate::abi::Tensor;
pub(crate) use expansion::{CONSTANTS, Expansion, SCRATCH};
use reader::Reader;

/// Whether an op of this name only describes memory.
pub(crate) fn is_view(name: &str) -> bool {
    matches!(name, "NONE" | "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
}

/// Adds the nodes that compute `tensor`, whose op has this name. There may be none.
pub(crate) fn translate(
    name: &str,
    tensor: &Tensor,
    mut place: impl FnMut(&Tensor) -> Result<Operand>,
    expansion: &mut Expansion,
) -> Result<()> {
    if is_view(name) {
        return Ok(());
    }
    let mut reader = Reader::new(tensor);
    let (meaning, count) = names::read(name, &mut reader)?;
    let sources = reader.sources(count)?;
    reader.finish()?;
    if tensor.is_empty() || (name == "SET_ROWS" && sources[0].is_some_and(Tensor::is_empty)) {
        return Ok(());
    }
    let absent = Operand { buffer: CONSTANTS, layout: Layout::new(DType::F32, &[0])? };
    let inputs = sources.into_iter().map(|source| source.map_or(Ok(absent), &mut place)).collect::<Result<Vec<_>>>()?;
    let output = place(tensor)?;
    expansion.start();
    match meaning {
        Meaning::Op(op) => expansion.apply_into(op, &inputs, output),
        Meaning::Composed(compose) => compose(expansion, &inputs, output),
    }
}

/// Adds nodes for the inputs and the result. A source that is missing before the last is an empty input.
type Compose = dyn FnOnce(&mut Expansion, &[Operand], Operand) -> Result<()>;

enum Meaning {
    /// One of ours, over the same operands.
    Op(Op),
    Composed(Box<Compose>),
}

fn composed(compose: impl FnOnce(&mut Expansion, &[Operand], Operand) -> Result<()> + 'static) -> Meaning {
    Meaning::Composed(Box::new(compose))
}

fn declined(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, reason)
}
