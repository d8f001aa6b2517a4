//! Cases that every op gets from its description: each sample, with its operands in each form that is allowed.

use axletree_core::description::{Output, RESULT, Sample, samples};
use axletree_core::{DType, Layout, Operand};

use super::{Cases, STRIDED, real_types};
use crate::trial::Form::{self, Dense};
use crate::trial::Trial;

type Build = Box<dyn Fn(&mut Trial, &Sample)>;

pub(super) fn add(cases: &mut Cases) {
    let all = samples();
    for (index, sample) in all.iter().enumerate() {
        let (description, op) = (sample.op.description(), sample.op);
        let number = all[..index].iter().filter(|earlier| earlier.op.description().id == description.id).count();
        let mut case = |name: &str, build: Build| {
            let sample = sample.clone();
            cases.trial(format!("{}/sample_{number}/{name}", description.name), move |t| build(t, &sample));
        };
        let plain = move |form, shift| -> Build {
            Box::new(move |t, sample| {
                let inputs = inputs(t, sample, form, shift);
                let output = match description.output {
                    Output::Scattered => t.random(form, sample.output.dtype(), &sample.output.shape()),
                    _ => t.blank(form, sample.output.dtype(), &sample.output.shape()),
                };
                t.apply_into(op, &inputs, output);
            })
        };
        [Dense].into_iter().chain(STRIDED).for_each(|form| case(&format!("{form:?}"), plain(form, 0.0)));
        if description.indices.is_some() {
            case("bad_index", plain(Dense, 1e3));
        }
        if op.may_overwrite(0) {
            case(
                "in_place",
                Box::new(move |t, sample| {
                    let inputs = inputs(t, sample, Dense, 0.0);
                    t.apply_into(op, &inputs, inputs[0]);
                }),
            );
        }
        // Each input in turn, in a half and a quantized type if it may have them.
        for (input, allows) in description.inputs.iter().enumerate().take(sample.inputs.len()) {
            for dtype in real_types().filter(|&dtype| matches!(dtype, DType::F16 | DType::Q8_0) && allows(dtype)) {
                let Some(retyped) = retyped(sample, input, dtype) else { continue };
                case(&format!("input_{input}_{dtype}"), Box::new(move |t, _| plain(Dense, 0.0)(t, &retyped)));
            }
        }
    }
}

/// The sample with one input of another type, if that is still a node.
fn retyped(sample: &Sample, input: usize, dtype: DType) -> Option<Sample> {
    let mut inputs = sample.inputs.clone();
    inputs[input] = Layout::new(dtype, &inputs[input].shape()).ok().filter(|_| !inputs[input].dtype().is_integer())?;
    let operand = |&layout| Operand { buffer: 0, layout };
    let node = axletree_core::Node::new(sample.op, inputs.iter().map(operand).collect(), operand(&sample.output));
    node.ok().map(|_| Sample { inputs, ..sample.clone() })
}

/// Rows of about unit length, so that a recurrence stays in range, and indices that are valid but for `shift`.
fn inputs(t: &mut Trial, sample: &Sample, form: Form, shift: f64) -> Vec<Operand> {
    let indices = sample.op.description().indices;
    let input = |(index, layout): (usize, &Layout)| {
        let (dtype, shape) = (layout.dtype(), layout.shape());
        if !dtype.is_integer() {
            return t.scaled(form, dtype, &shape, 1.5 / (shape[0].max(2) as f32).sqrt());
        }
        let count = indices.filter(|indices| indices.input == index).map_or(12, |indices| match indices.of {
            (RESULT, axis) => sample.output.shape()[axis],
            (table, axis) => sample.inputs[table].shape()[axis],
        });
        t.values(form, dtype, &shape, |_, rng| f64::from(rng.u32(..count as u32)) + shift)
    };
    sample.inputs.iter().enumerate().map(input).collect()
}
