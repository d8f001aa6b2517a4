//! Layers in the order that llama.cpp builds them: what each launches, and its results against the reference's.

use axletree_core::DType::{self, F16, F32, I32, IQ3_XXS, MXFP4, Q4_0, Q4_K, Q8_0};
use axletree_core::{Binary, Device, Glu, Graph, Layout, Op, Plan, Result, RunOptions, Unary, Value};

use crate::stand_in::{StandIn, stand_in};

const WIDTH: usize = 256;
const EXPERTS: usize = 6;
const USED: usize = 3;

struct Builder {
    graph: Graph,
    device: Device,
    seed: u64,
}

impl Builder {
    fn stored(&mut self, layout: Layout, bytes: &[u8]) -> Result<Value> {
        let tensor = self.device.buffer_type().tensor(layout)?;
        tensor.write(bytes)?;
        self.seed += 1;
        self.graph.tensor(&format!("tensor {}", self.seed), &tensor)
    }

    fn random(&mut self, layout: Layout, size: f32) -> Result<Value> {
        let mut bytes = vec![0; layout.size()];
        axletree_quant::fill_random(layout.dtype(), self.seed, size, &mut bytes).unwrap();
        self.stored(layout, &bytes)
    }

    fn plain(&mut self, dtype: DType, dims: &[usize]) -> Result<Value> {
        self.random(Layout::new(dtype, dims)?, 1.0)
    }

    fn matrix(&mut self, dtype: DType, dims: &[usize]) -> Result<Value> {
        self.random(Layout::weights(dtype, dims)?, 2.0 / (dims[0] as f32).sqrt())
    }

    fn unary(&mut self, function: Unary, x: Value) -> Result<Value> {
        self.graph.apply(Op::Unary(function), &[x])
    }
}

/// Checks the layer's results, and that it launches exactly these kernels.
#[track_caller]
fn check(stand_in: &StandIn, device: &Device, kernels: &str, layer: impl Fn(&mut Builder) -> Result<Vec<Value>>) {
    let run = |device: &Device| -> Result<Vec<Vec<f32>>> {
        let mut builder = Builder { graph: Graph::new(), device: device.clone(), seed: 0 };
        let results = layer(&mut builder)?;
        let outputs = results.into_iter().map(|result| builder.graph.output(result)).collect::<Result<Vec<_>>>()?;
        let mut session = Plan::new(builder.graph, std::slice::from_ref(device))?.start()?;
        session.run(&RunOptions::new())?;
        outputs.into_iter().map(|output| session.to_vec(output)).collect()
    };
    device.free_memory().unwrap();
    let names: Vec<&str> = kernels.split_whitespace().collect();
    let counts = || names.iter().map(|name| stand_in.get(&format!("ran:{name}"))).collect::<Vec<_>>();
    let (before, mut actual) = (counts(), Vec::new());
    let launches = stand_in.count("kernels", || actual = run(device).unwrap());
    for ((name, after), before) in names.iter().zip(counts()).zip(before) {
        assert_eq!(after - before, names.iter().filter(|&other| other == name).count() as i64, "{name} in {kernels}");
    }
    assert_eq!(launches, names.len() as i64, "{kernels}");
    for (actual, expected) in actual.iter().zip(run(&axletree_conformance::reference()).unwrap()) {
        let errors: f32 = actual.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (errors / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
        // Rounding to 8 bits costs about 0.4% in each product.
        let rounds = ["matvec", "tiles"].iter().any(|kernel| kernels.contains(kernel));
        assert!(error < if rounds { 0.015 } else { 0.001 }, "{kernels}: off by {error}");
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    /// A softmax, whose chosen shares are divided by their sum.
    Qwen,
    /// A softmax of the chosen logits, and a bias on every product.
    GptOss,
    /// A sigmoid with a bias for the choice, and weights that are divided by their sum and scaled.
    DeepSeek,
}

/// The chosen experts and their weights.
fn router(b: &mut Builder, family: Family, logits: Value, tokens: usize) -> Result<(Value, Value)> {
    let softmax = Op::SoftMax { scale: 1.0 };
    let scores = match family {
        Family::Qwen => b.graph.apply(softmax, &[logits])?,
        Family::GptOss => logits,
        Family::DeepSeek => b.unary(Unary::Sigmoid, logits)?,
    };
    let bias = b.plain(F32, &[EXPERTS])?;
    let ranked = if family == Family::DeepSeek { b.graph.add(scores, bias)? } else { scores };
    let order = b.graph.apply(Op::ArgSort { descending: true }, &[ranked])?;
    let (ids, table) = (b.graph.slice(order, 0, 0, USED)?, b.graph.reshape(scores, [1, EXPERTS, tokens])?);
    let chosen = b.graph.get_rows(table, ids)?;
    let chosen = b.graph.reshape(chosen, [USED, tokens])?;
    let shares = if family == Family::GptOss {
        b.graph.apply(softmax, &[chosen])?
    } else {
        let sum = b.graph.apply(Op::SumRows, &[chosen])?;
        let sum = b.unary(Unary::Clamp { min: 0.9, max: f32::INFINITY }, sum)?;
        b.graph.apply(Op::Binary(Binary::Div), &[chosen, sum])?
    };
    let weights = b.graph.reshape(shares, [1, USED, tokens])?;
    let scaling = Unary::Affine { scale: 1.8, bias: 0.0 };
    Ok((ids, if family == Family::DeepSeek { b.unary(scaling, weights)? } else { weights }))
}

fn mixture(b: &mut Builder, family: Family, w: Layout, tokens: usize) -> Result<Vec<Value>> {
    let (x, logits) = (b.plain(F32, &[WIDTH, tokens])?, b.plain(F32, &[EXPERTS, tokens])?);
    let (ids, weights) = router(b, family, logits, tokens)?;
    let product = |b: &mut Builder, x| {
        let (w, bias) = (b.random(w, 0.125)?, b.plain(F32, &[WIDTH, EXPERTS])?);
        let result = b.graph.apply(Op::MatMulId, &[w, x, ids])?;
        if family == Family::GptOss { b.graph.apply(Op::AddId, &[result, bias, ids]) } else { Ok(result) }
    };
    let rows = b.graph.reshape(x, [WIDTH, 1, tokens])?;
    let both = [product(b, rows)?, product(b, rows)?];
    let gate = if family == Family::GptOss { Glu::ClampedSilu { alpha: 1.702, limit: 2.0 } } else { Glu::Silu };
    let gated = b.graph.apply(Op::Glu(gate), &both)?;
    let down = product(b, gated)?;
    let weighted = b.graph.mul(down, weights)?;
    let term = |b: &mut Builder, slot| {
        let term = b.graph.slice(weighted, 1, slot, 1)?;
        b.graph.permute(term, [0, 2, 1, 3])
    };
    let sum = (1..USED).try_fold(term(b, 0)?, |sum, slot| term(b, slot).and_then(|term| b.graph.add(sum, term)))?;
    Ok(vec![b.graph.add(sum, x)?])
}

#[test]
fn a_mixture_of_experts_is_four_kernels_for_a_token_and_nine_for_a_prompt() {
    let stand_in = stand_in!();
    let device = stand_in.device("blas=0");
    let shape = [WIDTH, WIDTH, EXPERTS];
    for (family, dtype) in [(Family::Qwen, Q4_K), (Family::GptOss, MXFP4), (Family::DeepSeek, IQ3_XXS)] {
        let [weights, borrowed] = [Layout::weights(dtype, &shape), Layout::new(dtype, &shape)].map(Result::unwrap);
        let kernels = format!("route matvec_{dtype} matvec_{dtype} weighted_sum");
        check(&stand_in, &device, &kernels, |b| mixture(b, family, weights, 1));
        // The sum takes the weights' place in memory, so they are copied first.
        let product = format!("group_experts quantize tiles_mma_{dtype}");
        let kernels = format!("route {product} {product} move_values weighted_sum");
        check(&stand_in, &device, &kernels, |b| mixture(b, family, weights, 12));
        check(&stand_in, &device, &kernels, |b| mixture(b, family, borrowed, 2));
    }
}

#[test]
fn products_take_their_biases_along_and_long_rows_are_split() {
    // Rows of a single token are tiled if they are too long for the matrix-vector kernel's shared memory.
    for (capability, shared_kib, depth, tokens, kernels) in [
        (90, 99, WIDTH, 2, "matvec4_Q8_0"),
        (90, 99, 1056, 70, "quantize tiles_mma_Q8_0"),
        (90, 99, 67_616, 1, "quantize tiles_mma_Q8_0"),
        (61, 48, 32_800, 1, "quantize tiles_dp4a_Q8_0"),
    ] {
        let stand_in = stand_in!("multiprocessors" = 8, "capability" = capability, "shared_bytes" = shared_kib << 10);
        check(&stand_in, &stand_in.device("blas=0"), kernels, |b| {
            let x = b.plain(F32, &[depth, tokens])?;
            let normed = b.graph.apply(Op::RmsNorm { eps: 1e-5 }, &[x])?;
            let mut biased = |rows| {
                let (w, bias) = (b.matrix(Q8_0, &[depth, rows])?, b.plain(F32, &[rows])?);
                b.graph.matmul(w, normed).and_then(|product| b.graph.add(product, bias))
            };
            [if tokens == 1 { 5 } else { 130 }, 20, 7].into_iter().map(&mut biased).collect()
        });
    }
}

#[test]
fn attention_reads_each_cache_in_place_for_a_few_tokens() {
    let stand_in = stand_in!();
    let device = stand_in.device("blas=0");
    for (dtype, [keys, values], heads, tokens, cells, kernels) in [
        (Q8_0, [128, 128], 4, 1, 300, "attend_split_blocks"),
        (Q4_0, [64, 64], 8, 1, 1100, "attend_mma_64 merge_splits"),
        (Q8_0, [256, 256], 2, 7, 90, "attend_mma_256"),
        (F16, [576, 512], 20, 1, 300, "attend_mma_576 merge_splits"),
        (Q8_0, [576, 512], 5, 2, 70, "attend_mma_576"),
        (Q8_0, [576, 512], 2, 33, 70, "decode_Q8_0 classify_mask attend_mma_576"),
        (F16, [512, 512], 2, 3, 70, "attend_mma_576"),
        (F32, [576, 512], 3, 1, 70, "attend_split_wide"),
    ] {
        check(&stand_in, &device, kernels, |b| {
            let (q, k) = (b.plain(F32, &[keys, tokens, heads])?, b.plain(dtype, &[keys, cells])?);
            let v = if values < keys { b.graph.slice(k, 0, 0, values)? } else { b.plain(dtype, &[values, cells])? };
            let (mask, sinks) = (b.plain(F16, &[cells, tokens])?, b.plain(F32, &[heads])?);
            Ok(vec![b.graph.apply(Op::Attention { scale: 0.1, softcap: 0.0 }, &[q, k, v, mask, sinks])?])
        });
    }
}

#[test]
fn a_recurrence_writes_its_state_straight_to_the_cache() {
    const LEN: usize = 128;
    const STATE: usize = LEN * LEN * 2;
    let stand_in = stand_in!();
    let device = stand_in.device("blas=0");
    for (is_scan, kernels) in [(true, "ssm_scan"), (false, "move_values delta_net")] {
        // The last two copy the results out.
        check(&stand_in, &device, &format!("{kernels} move_values move_values"), |b| {
            let (cache, cell) = (b.plain(F32, &[STATE, 2])?, b.stored(Layout::new(I32, &[1])?, &1i32.to_le_bytes())?);
            let small = Layout::new(F32, &[LEN, 1, 3])?;
            let (q, k, v) = (b.random(small, 0.1)?, b.random(small, 0.1)?, b.plain(F32, &[LEN, 2, 3])?);
            let packed = if is_scan {
                let states = b.graph.reshape(cache, [LEN, LEN, 2, 2])?;
                let inputs = [states, v, b.plain(F32, &[2, 3])?, b.plain(F32, &[1, 2])?, k, q, cell];
                b.graph.apply(Op::SsmScan { snapshots: 1 }, &inputs)?
            } else {
                let state = b.graph.get_rows(cache, cell).and_then(|state| b.graph.reshape(state, [LEN, LEN, 2]))?;
                let inputs = [q, k, v, b.plain(F32, &[1, 2, 3])?, b.plain(F32, &[1, 2, 3])?, state];
                b.graph.apply(Op::GatedDeltaNet { snapshots: 1 }, &inputs)?
            };
            let (outputs, state) = (b.graph.slice(packed, 0, 0, 6 * LEN)?, b.graph.slice(packed, 0, 6 * LEN, STATE)?);
            let own_cell = b.graph.slice(cache, 1, 1, 1)?;
            b.graph.apply_into(Op::Copy, &[state], own_cell)?;
            [outputs, cache].into_iter().map(|result| b.graph.contiguous(result)).collect()
        });
    }
}
