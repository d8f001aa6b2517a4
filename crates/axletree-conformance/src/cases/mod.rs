//! The suite's cases.

mod attention;
mod chains;
mod elementwise;
mod hybrid;
mod indexed;
mod matmul;
mod memory;
mod rows;
mod samples;
mod streams;

use axletree_core::DType;

use crate::judge::judge;
use crate::suite::{Bench, Verdict};
use crate::trial::{Form, Trial};

pub(crate) struct Case {
    pub(crate) name: String,
    pub(crate) check: Box<dyn Fn(&Bench) -> Verdict>,
}

#[derive(Default)]
struct Cases(Vec<Case>);

impl Cases {
    fn add(&mut self, name: impl Into<String>, check: impl Fn(&Bench) -> Verdict + 'static) {
        self.0.push(Case { name: name.into(), check: Box::new(check) });
    }

    /// Adds a case whose nodes are compared with the reference. Its name seeds its data.
    fn trial<T>(&mut self, name: impl Into<String>, build: impl Fn(&mut Trial) -> T + 'static) {
        self.boxed_trial(name.into(), Box::new(move |trial| drop(build(trial))));
    }

    fn boxed_trial(&mut self, name: String, build: Box<dyn Fn(&mut Trial)>) {
        let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        self.add(name, move |bench| {
            let mut trial = Trial::new(seed, bench.device.buffer_type().info().alignment);
            build(&mut trial);
            judge(bench, &trial)
        });
    }
}

pub(crate) fn all() -> Vec<Case> {
    let mut cases = Cases::default();
    for add in [
        memory::add,
        streams::add,
        elementwise::add,
        rows::add,
        indexed::add,
        matmul::add,
        attention::add,
        chains::add,
        hybrid::add,
        samples::add,
    ] {
        add(&mut cases);
    }
    cases.0
}

/// Small cases that between them use the kernels that every language model needs.
pub(crate) fn quick() -> Vec<Case> {
    const NAMES: [&str; 13] = [
        "buffer/partial_access",
        "stream/transfers",
        "add/F32/Dense/67x5x3x2",
        "glu/Silu/F32/Dense/67x5x3x2",
        "rms_norm/Dense/67x5x3x2",
        "rope/pairs/F32/Dense/64x3x5x2",
        "get_rows/Q8_0/Weights",
        "set_rows/F16/I64/Dense",
        "matmul/F16/Weights/96x37x1",
        "matmul/Q8_0/Weights/96x37x1",
        "matmul/Q4_0/Weights/96x37x17",
        "matmul/Q4_K/Weights/512x37x1",
        "attention/F16/head_64/3_tokens/37_cells",
    ];
    all().into_iter().filter(|case| NAMES.contains(&case.name.as_str())).collect()
}

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
const STRIDED: [Form; 3] = [Form::Gapped, Form::Permuted, Form::Transposed];
/// No dimension of this shape is a multiple of a tile or of another.
const AWKWARD: [usize; 4] = [67, 5, 3, 2];
/// One value, less than a vector, whole vectors, enough to share among threads, and nothing in two ways.
const SHAPES: [[usize; 4]; 8] =
    [AWKWARD, [1; 4], [7, 1, 1, 1], [64, 4, 1, 1], [4099, 9, 1, 1], [3, 700, 1, 1], [0, 3, 1, 1], [32, 0, 2, 1]];

fn real_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| !dtype.is_integer())
}

fn encodable_types() -> impl Iterator<Item = DType> {
    real_types().filter(|&dtype| axletree_quant::can_encode(dtype))
}

/// A short row of several whole blocks.
fn row_len(dtype: DType) -> usize {
    if dtype.block_len() <= 32 { 96 } else { 2 * dtype.block_len() }
}

/// Such as `67x5`, without trailing ones.
fn named(shape: [usize; 4]) -> String {
    let rank = shape.iter().rposition(|&len| len != 1).map_or(1, |axis| axis + 1);
    shape[..rank].iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_unique_and_the_quick_ones_exist() {
        let mut seen = std::collections::HashSet::new();
        super::all().into_iter().for_each(|case| assert!(seen.insert(case.name.clone()), "{}", case.name));
        assert_eq!(super::quick().len(), 13);
    }
}
