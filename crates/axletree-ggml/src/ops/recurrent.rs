//! ggml's recurrences, whose results are packed as ours are.

use axletree_core::{Internal, Op, Operand, Result};

use super::expansion::Views;
use super::{Expansion, Meaning, composed, declined};

/// A convolution's taps may be stored in any float type.
pub(super) fn short_conv(e: &mut Expansion, inputs: &[Operand], output: Operand) -> Result<()> {
    let kernel = e.as_f32(inputs[1])?;
    e.apply_into(Op::SsmConv, &[inputs[0], kernel], output)
}

/// Older hosts have no count of snapshots, and keep one.
pub(super) fn scan(snapshots: u32) -> Meaning {
    composed(move |e, inputs, output| {
        let (snapshots, output) = written(snapshots.max(1), inputs[1], output)?;
        e.apply_into(Op::SsmScan { snapshots }, inputs, output)
    })
}

pub(super) fn delta_net(snapshots: u32) -> Meaning {
    composed(move |e, inputs, output| {
        let (mut inputs, [len, heads, _, sequences]) = (inputs.to_vec(), inputs[2].shape());
        if snapshots == 0 {
            // ggml 0.12 counts them in the state's shape. Before that, the state was for a time transposed.
            if inputs[5].shape() != [len * len * heads, 1, sequences, 1] {
                return Err(declined("this ggml keeps its states in another order"));
            }
            inputs[5] = inputs[5].reshape(&[len, len, heads, sequences])?;
        }
        let (snapshots, output) = written(snapshots.max(1), inputs[2], output)?;
        e.apply_into(Op::GatedDeltaNet { snapshots }, &inputs, output)
    })
}

/// The snapshots that there are tokens for, and the part of the result that is then written.
fn written(room: u32, values: Operand, output: Operand) -> Result<(u32, Operand)> {
    let (all, outputs) = (output.layout.len(), values.layout.len());
    let snapshots = (room as usize).min(values.shape()[2].max(1));
    let len = outputs + all.saturating_sub(outputs) / room as usize * snapshots;
    Ok((snapshots as u32, output.reshape(&[all])?.slice(0, 0..len)?))
}

/// ggml runs the tokens of all sequences together, and flattens each state.
pub(super) fn linear_attention(kind: Internal) -> Meaning {
    composed(move |e, inputs, output| {
        let (mut inputs, [len, heads, tokens, _]) = (inputs.to_vec(), inputs[0].shape());
        let state = inputs.pop().expect("there are several inputs");
        let (sequences, bonus) = (state.shape()[1], (kind == Internal::Rwkv6).then(|| inputs.remove(3)));
        for input in &mut inputs {
            *input = input.reshape(&[len, heads, tokens / sequences.max(1), sequences])?;
        }
        inputs.extend(bonus.map(|bonus| bonus.reshape(&[len, heads])).transpose()?);
        inputs.push(state.reshape(&[len, len, heads, sequences])?);
        e.apply_into(Op::Internal(kind), &inputs, output.reshape(&[output.layout.len()])?)
    })
}
