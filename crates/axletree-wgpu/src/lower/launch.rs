//! One dispatch, before its tensors have been found in the driver's buffers.

use std::ops::Range;

use axletree_core::{DType, Layout, Operand};

use super::Piece;
use crate::card::Matrices;
use crate::codebooks;
use crate::kernel::{Kernel, Role, Slot, Template};

pub(crate) enum Source {
    /// One of the program's.
    Buffer(usize),
    Status,
    Scratch,
    Codebooks,
    Table(Vec<f32>),
}

pub(crate) struct Argument {
    pub(crate) name: &'static str,
    pub(crate) role: Role,
    pub(crate) source: Source,
    pub(crate) layout: Layout,
}

pub(crate) struct Number {
    name: &'static str,
    kind: &'static str,
    pub(crate) bits: u32,
}

pub(crate) struct Launch {
    pub(super) template: Template,
    pub(super) workers: u32,
    pub(super) subgroups: bool,
    pub(super) matrices: Option<Matrices>,
    pub(super) constants: Vec<(&'static str, u32)>,
    pub(super) function: Option<&'static str>,
    pub(crate) arguments: Vec<Argument>,
    pub(crate) numbers: Vec<Number>,
    pub(crate) groups: u32,
    pub(crate) nodes: Range<usize>,
    /// How many times longer it takes for an operation than a tiled product does. 0 if it only serves another launch.
    pub(super) slowness: u64,
    /// In a tiled product's operations.
    pub(crate) cost: u64,
}

/// A contiguous layout whose size is known to be small.
pub(super) fn small(dtype: DType, dims: &[usize]) -> Layout {
    Layout::new(dtype, dims).expect("it is small, and has no blocks")
}

impl Launch {
    pub(super) fn new(template: Template, workers: u32, groups: usize) -> Launch {
        Launch {
            template,
            workers,
            subgroups: false,
            matrices: None,
            constants: Vec::new(),
            function: None,
            arguments: Vec::new(),
            numbers: Vec::new(),
            groups: groups as u32,
            nodes: 0..0,
            slowness: 1,
            cost: 0,
        }
    }

    pub(super) fn on_matrices(template: Template, matrices: Matrices, groups: usize) -> Launch {
        Launch { matrices: Some(matrices), ..Launch::new(template, matrices.workers, groups) }
    }

    /// A worker for each of `count` things.
    pub(super) fn for_each(template: Template, count: usize) -> Launch {
        const WORKERS: usize = 128;
        Launch::new(template, WORKERS as u32, count.div_ceil(WORKERS))
    }

    /// A group for each row.
    pub(super) fn by_rows(template: Template, layout: &Layout) -> Launch {
        Launch::new(template, if layout.shape()[0] > 512 { 256 } else { 64 }, layout.rows())
    }

    /// The launch that ends a command buffer.
    pub(crate) fn mark() -> Launch {
        Launch::new(Template::Mark, 1, 1).status()
    }

    pub(super) fn argument(mut self, name: &'static str, role: Role, source: Source, layout: Layout) -> Launch {
        self.arguments.push(Argument { name, role, source, layout });
        self
    }

    pub(super) fn tensor(self, name: &'static str, role: Role, operand: &Operand) -> Launch {
        let launch = self.argument(name, role, Source::Buffer(operand.buffer), operand.layout);
        if role == Role::Runs && codebooks::start(operand.layout.dtype()).is_some() && !launch.has("codebooks") {
            let layout = small(DType::I32, &[codebooks::TABLE.len() / 4]);
            return launch.argument("codebooks", Role::Values, Source::Codebooks, layout);
        }
        launch
    }

    fn has(&self, name: &str) -> bool {
        self.arguments.iter().any(|argument| argument.name == name)
    }

    /// Adds an input, if there is one.
    pub(super) fn reads<'a>(self, name: &'static str, operand: impl Into<Option<&'a Operand>>) -> Launch {
        operand.into().into_iter().fold(self, |launch, operand| launch.tensor(name, Role::Values, operand))
    }

    pub(super) fn runs(self, name: &'static str, operand: &Operand) -> Launch {
        self.tensor(name, Role::Runs, operand)
    }

    pub(super) fn writes(self, operand: &Operand) -> Launch {
        self.tensor("out", Role::Written, operand)
    }

    /// Adds what indices.wgsl needs.
    pub(super) fn ids(self, piece: &Piece) -> Launch {
        self.reads("ids", piece.op.description().indices.map(|indices| &piece.inputs[indices.input]))
            .count("first_id", piece.first_id)
            .count("id_count", piece.id_count)
            .status()
    }

    pub(super) fn slower(self, slowness: usize) -> Launch {
        Launch { slowness: slowness as u64, ..self }
    }

    pub(super) fn status(self) -> Launch {
        self.argument("status", Role::Written, Source::Status, small(DType::I32, &[2]))
    }

    pub(super) fn count(mut self, name: &'static str, value: usize) -> Launch {
        self.numbers.push(Number { name, kind: "u32", bits: value as u32 });
        self
    }

    pub(super) fn real(mut self, name: &'static str, value: f32) -> Launch {
        self.numbers.push(Number { name, kind: "f32", bits: value.to_bits() });
        self
    }

    /// Sets a value of the template, which makes another kernel.
    pub(super) fn constant(mut self, name: &'static str, value: usize) -> Launch {
        self.constants.push((name, value as u32));
        self
    }

    pub(crate) fn kernel(&self, slots: Vec<Slot>) -> Kernel {
        Kernel {
            template: self.template,
            workers: self.workers,
            subgroups: self.subgroups,
            matrices: self.matrices,
            slots,
            numbers: self.numbers.iter().map(|number| (number.name, number.kind)).collect(),
            constants: self.constants.clone(),
            function: self.function,
        }
    }
}
