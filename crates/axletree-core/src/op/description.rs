//! What the scheduler, the bridges, the backends and the conformance suite know of an op.
//!
//! For Axletree's own crates, and no part of the stable interface.

pub use super::parameters::{MAX_PARAMETERS, Parameters};
pub use super::table::samples;
use crate::{DType, Layout, Op};

/// Stands for the result, among the indices of inputs.
pub const RESULT: usize = usize::MAX;
/// Ids from here on are of ops outside the stable interface, which plugins are never sent.
pub const FIRST_PRIVATE_ID: u32 = 1 << 16;

/// An operand, and one of its dimensions.
pub type Axis = (usize, usize);

/// One op's entry in the table.
#[derive(Clone, Copy)]
pub struct Description {
    /// Its number in the C ABI, which is never reused.
    pub id: u32,
    /// Its name there, in lower case.
    pub name: &'static str,
    /// The types that each input may have.
    pub inputs: &'static [fn(DType) -> bool],
    /// How many of the last inputs may be left off.
    pub optional: usize,
    /// Whether the first input may be [weights](Layout::weights).
    pub takes_weights: bool,
    /// How the result may differ from the shape rule's.
    pub output: Output,
    /// The inputs that the result may lie on.
    pub in_place: InPlace,
    /// The input whose values a backend must check.
    pub indices: Option<Indices>,
    /// The input that may have more rows than are read.
    pub mask: Option<usize>,
    /// The ways to divide a node into smaller ones.
    pub cuts: &'static [Cut],
    /// If it takes more than one operation a value: all of them, given the inputs and the result.
    pub cost: Option<fn(&[Layout], &Layout) -> u64>,
    /// Whether it only moves or orders values, and so never rounds but to store them.
    pub is_exact: bool,
}

/// How a result may differ from the type and shape that the op gives it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    /// Not at all.
    Natural,
    /// It may be of any float type.
    Float,
    /// It may have any shape of the same count, and real types convert.
    Converted,
    /// It is a real tensor of any number of rows, of which only the indexed ones are written.
    Scattered,
}

/// The inputs that a result may lie exactly on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InPlace {
    /// None.
    Never,
    /// Only the first.
    First,
    /// Any, and all have the result's shape.
    Any,
    /// Any, but those after the first may be smaller than the result.
    AnyUnlessBroadcast,
}

/// An input whose values pick entries of a dimension.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Indices {
    /// The input.
    pub input: usize,
    /// What it indexes.
    pub of: Axis,
    /// Whether -1 is allowed, and picks nothing.
    pub may_skip: bool,
}

/// Dimensions that are cut together. The first has the full extent; an input that is left off is passed over.
pub struct Cut {
    /// If shorter, these are repeated whole.
    pub repeated: &'static [Axis],
    /// If shorter, neighbours share each of their entries, as heads share keys in GQA.
    pub shared: &'static [Axis],
}

/// A small valid node, with contiguous operands.
#[derive(Clone, Debug)]
pub struct Sample {
    /// The op, with parameters that matter.
    pub op: Op,
    /// Its inputs.
    pub inputs: Vec<Layout>,
    /// Its result.
    pub output: Layout,
}

impl Sample {
    pub(super) fn new(op: Op, inputs: &[(DType, &[usize])]) -> Sample {
        let layouts = inputs.iter().map(|&(dtype, dims)| Layout::new(dtype, dims));
        let inputs = layouts.collect::<crate::Result<Vec<_>>>().expect("samples have valid layouts");
        let output = super::shapes::infer(&op, &inputs).expect("samples keep their op's shape rule");
        Sample { op, inputs, output }
    }
}
