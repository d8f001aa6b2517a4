//! The shape rules of convolutions, recurrences and other whole layers.

use super::Window;
use super::shapes::{Natural, broadcasts, like_first, resized, shapes, too_many_dimensions};
use crate::error::{ensure, invalid};
use crate::{DType, Layout, Result, Shape};

pub(super) fn solve_triangular(inputs: &[Layout]) -> Natural {
    let [a, b] = shapes(inputs);
    ensure!(a[0] == a[1] && a[1..] == b[1..], "there must be a square matrix with a row for each of the other's");
    Ok((DType::F32, b))
}

pub(super) fn resample(axis: u32, inputs: &[Layout]) -> Natural {
    let [_, ids @ [_, len, 1, 1], weights] = shapes(inputs) else { return too_many_dimensions() };
    ensure!(axis < 4, "there is no dimension {axis}");
    ensure!(ids == weights, "there must be a weight for each id");
    resized(inputs, |own, old| if own == axis as usize { len } else { old })
}

pub(super) fn max_pool(axis: u32, size: u32, stride: u32, padding: u32, inputs: &[Layout]) -> Natural {
    let len = *inputs[0].shape().get(axis as usize).ok_or_else(|| invalid!("there is no dimension {axis}"))?;
    let len = places(len, size as usize, [stride, padding, 1])?;
    resized(inputs, |own, old| if own == axis as usize { len } else { old })
}

/// How many places a window has along one dimension.
fn places(len: usize, size: usize, [stride, padding, dilation]: [u32; 3]) -> Result<usize> {
    ensure!(size > 0 && stride > 0 && dilation > 0, "a window's size, stride and dilation must be positive");
    let room = (len + 2 * padding as usize).checked_sub((size - 1).saturating_mul(dilation as usize).saturating_add(1));
    Ok(room.ok_or_else(|| invalid!("the window is larger than the padded input"))? / stride as usize + 1)
}

fn plane(window: Window, size: [usize; 2], x: Shape) -> Result<[usize; 2]> {
    let along = |axis: usize| {
        places(x[axis], size[axis], [window.stride, window.padding, window.dilation].map(|all| all[axis]))
    };
    Ok([along(0)?, along(1)?])
}

pub(super) fn im2col(size: [u32; 2], window: Window, inputs: &[Layout]) -> Natural {
    let (x, size) = (inputs[0].shape(), size.map(|len| len as usize));
    let [width, height] = plane(window, size, x)?;
    Ok((inputs[0].dtype(), [product(&[size[0], size[1], x[2]]), width, height, x[3]]))
}

pub(super) fn conv2d(window: Window, inputs: &[Layout]) -> Natural {
    let [[kw, kh, per_group, outputs], x] = shapes(inputs);
    let divides =
        per_group > 0 && x[2] > 0 && x[2].is_multiple_of(per_group) && outputs.is_multiple_of(x[2] / per_group);
    ensure!(divides, "the channels must fall into equal groups");
    let [width, height] = plane(window, [kw, kh], x)?;
    Ok((inputs[1].dtype(), [width, height, outputs, x[3]]))
}

pub(super) fn col2im(channels: u32, stride: u32, padding: u32, inputs: &[Layout]) -> Natural {
    let ([[len, steps, 1, 1]], channels) = (shapes(inputs), channels as usize) else { return too_many_dimensions() };
    ensure!(stride > 0 && steps > 0 && channels > 0 && len.is_multiple_of(channels), "there must be whole windows");
    let reach = product(&[steps - 1, stride as usize]).saturating_add(len / channels);
    Ok((DType::F32, [reach.saturating_sub(2 * padding as usize), channels, 1, 1]))
}

pub(super) fn ssm_conv(inputs: &[Layout]) -> Natural {
    let [[len, channels, sequences, 1], [taps, rows, 1, 1]] = shapes(inputs) else { return too_many_dimensions() };
    ensure!(rows == channels && taps > 0 && len + 1 >= taps, "each channel must have taps, and a history for them");
    Ok((DType::F32, [channels, len + 1 - taps, sequences, 1]))
}

/// The outputs of every token, followed by the states.
fn packed([values, heads, tokens, sequences]: Shape, keys: usize, snapshots: u32) -> Natural {
    ensure!((1..=tokens.max(1)).contains(&(snapshots as usize)), "there must be a token for each snapshot");
    let per_value = product(&[keys, snapshots as usize]).saturating_add(tokens);
    Ok((DType::F32, [product(&[values, heads, sequences, per_value]), 1, 1, 1]))
}

pub(super) fn ssm_scan(snapshots: u32, inputs: &[Layout]) -> Natural {
    let [state, x @ [values, heads, tokens, sequences], dt, a, b, c, ids] = shapes(inputs);
    let keys = state[0];
    ensure!(state[1..3] == [values, heads] && ids == [sequences, 1, 1, 1], "each sequence must name a state");
    ensure!(dt == [heads, tokens, sequences, 1], "there must be a time step for each head and token");
    ensure!((a[0] == 1 || a[0] == keys) && a[1..] == [heads, 1, 1], "there must be a decay for each head");
    let fits = b == c && b == [keys, b[1], tokens, sequences] && broadcasts(&b[1..2], &[heads]);
    ensure!(fits, "B and C must have a row for each token and group of heads");
    packed(x, keys, snapshots)
}

pub(super) fn gated_delta_net(snapshots: u32, inputs: &[Layout]) -> Natural {
    let [q, k, v @ [len, heads, tokens, sequences], gate, beta, state] = shapes(inputs);
    let fits = |[width, own_heads, own_tokens, own_sequences]: Shape| {
        [width, own_tokens] == [len, tokens] && broadcasts(&[own_heads, own_sequences], &[heads, sequences])
    };
    ensure!(fits(q) && fits(k), "the heads and sequences of the queries and keys must divide the values'");
    ensure!((gate[0] == 1 || gate[0] == len) && gate[1..] == v[1..], "there must be a gate for each head and token");
    ensure!(beta == [1, heads, tokens, sequences], "there must be a beta for each head and token");
    ensure!(state == [len, len, heads, sequences], "there must be a square state for each head and sequence");
    packed(v, len, snapshots)
}

/// The first `count` inputs have a row for each head and token, and the last is the state.
pub(super) fn linear_attention(count: usize, inputs: &[Layout]) -> Natural {
    let x @ [len, heads, _, sequences] = inputs[0].shape();
    ensure!(inputs[..count].iter().all(|input| input.shape() == x), "the shapes must be equal");
    let (state, per_head) = inputs[count..].split_last().ok_or_else(|| invalid!("there must be a state"))?;
    ensure!(per_head.iter().all(|input| input.shape() == [len, heads, 1, 1]), "there must be a bonus for each head");
    ensure!(state.shape() == [len, len, heads, sequences], "there must be a square state for each head and sequence");
    packed(x, len, 1)
}

pub(super) fn lightning_indexer(inputs: &[Layout]) -> Natural {
    let [[len, heads, tokens, streams], keys, weights, mask] = shapes(inputs);
    ensure!(keys == [len, 1, keys[2], streams], "there must be one head of keys, as long as the queries");
    ensure!(weights == [heads, tokens, 1, streams], "there must be a weight for each query");
    ensure!(mask[..3] == [keys[2], tokens, 1] && broadcasts(&mask[3..], &[streams]), "the mask must cover the scores");
    Ok((DType::F32, [keys[2], tokens, 1, streams]))
}

pub(super) fn top_k_mask(inputs: &[Layout]) -> Natural {
    let [mask, picks, scores, blocks, extra] = shapes(inputs);
    ensure!(broadcasts(&mask[1..], &picks[1..]), "the mask must cover the picks");
    ensure!([scores, extra].iter().all(|own| own[0] == 0 || own[1..] == picks[1..]), "each row must have its own");
    let fits = blocks[0] == 0 || (blocks[2..] == [1, 1] && (scores[0] == 0 || scores[0] == blocks[1]));
    ensure!(fits, "there must be a score for each block");
    Ok((inputs[0].dtype(), [mask[0], picks[1], picks[2], picks[3]]))
}

pub(super) fn sinkhorn(size: u32, inputs: &[Layout]) -> Natural {
    ensure!(inputs[0].shape()[0] == product(&[size as usize; 2]), "each row must be a square matrix");
    like_first(inputs)
}

/// Too large a product is left for the layout to refuse.
fn product(factors: &[usize]) -> usize {
    factors.iter().fold(1, |product, &factor| product.saturating_mul(factor))
}
