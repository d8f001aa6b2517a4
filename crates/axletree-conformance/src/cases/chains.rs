//! Sequences of nodes as models have them, which a backend may fuse, and some that only look as if it could.

use axletree_core::DType::{self, F16, F32, I32, I64, Q4_0, Q4_K, Q6_K, Q8_0};
use axletree_core::{Binary, Glu, Op, Operand, Rope, Unary};

use super::Cases;
use super::rows::Mask;
use crate::reference::view::span;
use crate::trial::Form::{Dense, Weights};
use crate::trial::{Trial, natural_result, view};

const ADD: Op = Op::Binary(Binary::Add);
const MUL: Op = Op::Binary(Binary::Mul);
const NORM: Op = Op::RmsNorm { eps: 1e-5 };
const GATE: Op = Op::Glu(Glu::Silu);
const WIDTH: usize = 256;
const HEAD: usize = 64;
const CELLS: usize = 48;

/// What becomes of the results between the first node and the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Memory {
    /// Each must be stored.
    Kept,
    /// Each has its own place, and need not be stored.
    Temporary,
    /// Every other one must be stored.
    Alternating,
    /// Temporary, and overwritten as soon as it is dead: in place, or by a later result.
    Reused,
}

struct Chain<'a> {
    t: &'a mut Trial,
    /// Of most matrices, and of those that mixed files keep finer.
    types: [DType; 2],
    tokens: usize,
    memory: Memory,
    dead: Vec<Operand>,
}

pub(super) fn add(cases: &mut Cases) {
    type Build = fn(&mut Chain, Operand) -> Operand;
    let with_weights: [(&str, Build); 8] = [
        ("feed_forward", |c, x| c.feed_forward(x)),
        ("attention", |c, x| c.attention(x, false)),
        ("attention_with_biases_and_norms", |c, x| c.attention(x, true)),
        ("layer", |c, x| c.layer(x)),
        ("experts", |c, x| c.experts(x)),
        ("input_changes_between_products", |c, x| c.input_changes_between_products(x)),
        ("product_read_twice", |c, x| c.product_read_twice(x)),
        ("products_of_parts", |c, x| c.products_of_parts(x)),
    ];
    let without: [(&str, Build); 2] =
        [("norms", |c, x| c.norms(x)), ("unfused_attention", |c, x| c.unfused_attention(x))];
    let all_types = [[F32; 2], [F16; 2], [Q8_0; 2], [Q4_0, Q8_0], [Q4_K, Q6_K]];
    let chains = with_weights.into_iter().flat_map(|chain| all_types.map(|types| (chain, types)));
    for ((name, build), types) in chains.chain(without.map(|chain| (chain, all_types[0]))) {
        for memory in [Memory::Kept, Memory::Temporary, Memory::Alternating, Memory::Reused] {
            // The tight F32 tolerance shows wrong wiring best; other types add only their own kernels.
            let counts: &[usize] = if types[0] == F32 || memory == Memory::Reused { &[1, 3, 21] } else { &[1, 9] };
            for &tokens in counts {
                cases.trial(format!("chain/{name}/{}/{memory:?}/{tokens}", types[0]), move |t| {
                    let x = t.floats(&[WIDTH, tokens]);
                    build(&mut Chain { t, types, tokens, memory, dead: Vec::new() }, x);
                    let last = t.nodes.pop().map(|node| node.temporary(false));
                    t.nodes.extend(last);
                });
            }
        }
    }
}

impl Chain<'_> {
    fn push(&mut self, op: Op, inputs: &[Operand], output: Operand) -> Operand {
        self.t.apply_into(op, inputs, output);
        let kept =
            self.memory == Memory::Kept || self.memory == Memory::Alternating && self.t.nodes.len().is_multiple_of(2);
        let node = self.t.nodes.pop().map(|node| node.temporary(!kept && op != Op::SetRows));
        self.t.nodes.extend(node);
        output
    }

    /// Adds a node, after which the first `dying` of its plain inputs are dead.
    fn node(&mut self, op: Op, inputs: &[Operand], dying: usize) -> Operand {
        let natural = natural_result(op, inputs);
        let dying = if self.memory == Memory::Reused { dying } else { 0 };
        let mut dying: Vec<Operand> =
            inputs.iter().filter(|input| !input.layout.is_weights()).take(dying).copied().collect();
        let may_overwrite = matches!(op, ADD | MUL | NORM | GATE | Op::Rope(_) | Op::Unary(_) | Op::SoftMax { .. });
        let room = if may_overwrite && !dying.is_empty() {
            Some(dying.remove(0))
        } else {
            let fits = self.dead.iter().rposition(|dead| span(&dead.layout).len() >= natural.size());
            fits.map(|index| self.dead.remove(index))
        };
        let output = match room {
            Some(room) => view(room, |room| natural.at(room.offset())),
            None => self.t.blank(Dense, natural.dtype(), &natural.shape()),
        };
        self.dead.extend(dying);
        self.push(op, inputs, output)
    }

    fn matrix(&mut self, finer: bool, dims: &[usize]) -> Operand {
        self.t.scaled(Weights, self.types[usize::from(finer)], dims, 2.5 / (dims[0] as f32).sqrt())
    }

    fn project(&mut self, x: Operand, rows: usize, finer: bool, dying: usize) -> Operand {
        let w = self.matrix(finer, &[x.layout.shape()[0], rows]);
        self.node(Op::MatMul, &[w, x], dying)
    }

    /// Applies `op` to `x` and one row that is repeated.
    fn with_row(&mut self, op: Op, x: Operand) -> Operand {
        let row = self.t.scaled(Dense, F32, &x.layout.shape()[..1], 1.5);
        self.node(op, &[x, row], 1)
    }

    fn norm(&mut self, x: Operand, dying: usize) -> Operand {
        let normed = self.node(NORM, &[x], dying);
        self.with_row(MUL, normed)
    }

    fn layer(&mut self, x: Operand) -> Operand {
        let attended = self.attention(x, false);
        self.feed_forward(attended)
    }

    fn feed_forward(&mut self, x: Operand) -> Operand {
        let normed = self.norm(x, 0);
        let (gate, up) = (self.project(normed, WIDTH, false, 0), self.project(normed, WIDTH, false, 1));
        let gated = self.node(GATE, &[gate, up], 2);
        let down = self.project(gated, WIDTH, true, 1);
        self.node(ADD, &[down, x], 2)
    }

    fn attention(&mut self, x: Operand, extras: bool) -> Operand {
        let (tokens, normed) = (self.tokens, self.norm(x, 0));
        let projections = [(WIDTH, false, 0), (2 * HEAD, false, 0), (2 * HEAD, true, 1)];
        let [q, k, v] = projections.map(|(rows, finer, dying)| {
            let projected = self.project(normed, rows, finer, dying);
            if extras { self.with_row(ADD, projected) } else { projected }
        });
        let first = CELLS - tokens;
        let positions = self.t.values(Dense, I32, &[tokens], |i, _| (first + i) as f64);
        let [q, k] = [q, k].map(|x| {
            let heads = view(x, |x| x.reshape(&[HEAD, x.shape()[0] / HEAD, tokens]));
            let heads = if extras { self.norm(heads, 1) } else { heads };
            self.node(Op::Rope(Rope::new(HEAD as u32, extras, 10_000.0)), &[heads, positions], 1)
        });
        let slots = self.t.values(Dense, I64, &[tokens], |i, _| (first + i) as f64);
        let cache_type = match self.types[0] {
            F32 | Q8_0 => self.types[0],
            _ => F16,
        };
        let [keys, values] = [k, v].map(|rows| {
            let cache = self.t.random(Dense, cache_type, &[2 * HEAD, CELLS]);
            self.push(Op::SetRows, &[view(rows, |rows| rows.reshape(&[2 * HEAD, tokens])), slots], cache);
            self.dead.extend((self.memory == Memory::Reused).then_some(rows));
            view(cache, |cache| cache.reshape(&[HEAD, 2, CELLS])?.permute([0, 2, 1, 3]))
        });
        let mask = Mask::Causal.build(self.t, Dense, F16, [CELLS, tokens, 1, 1], tokens);
        let inputs = [view(q, |q| q.permute([0, 2, 1, 3])), keys, values, mask];
        let mixed = self.node(Op::Attention { scale: 0.25, softcap: 0.0 }, &inputs, 1);
        let projected = self.project(view(mixed, |mixed| mixed.reshape(&[WIDTH, tokens])), WIDTH, false, 1);
        self.node(ADD, &[x, projected], 2)
    }

    fn experts(&mut self, x: Operand) -> Operand {
        let (tokens, logits) = (self.tokens, self.t.floats(&[3, self.tokens]));
        let order = self.node(Op::ArgSort { descending: true }, &[logits], 0);
        let ids = view(order, |order| order.slice(0, 0..2));
        let shares = self.node(Op::SoftMax { scale: 1.0 }, &[logits], 1);
        let chosen = self.node(Op::GetRows, &[view(shares, |shares| shares.reshape(&[1, 3, tokens])), ids], 1);
        let rows = view(x, |x| x.reshape(&[WIDTH, 1, tokens]));
        let [gate, up] = [(); 2].map(|()| {
            let w = self.matrix(false, &[WIDTH, 40, 3]);
            self.node(Op::MatMulId, &[w, rows, ids], 0)
        });
        let bias = self.t.floats(&[40, 3]);
        let up = self.node(Op::AddId, &[up, bias, ids], 0);
        let gated = self.node(GATE, &[gate, up], 2);
        let weighted = self.node(MUL, &[gated, chosen], 2);
        self.node(ADD, &[0, 1].map(|expert| view(weighted, |all| all.slice(1, expert..expert + 1))), 0)
    }

    /// The second product must not reuse what the first made of `x`.
    fn input_changes_between_products(&mut self, x: Operand) -> Operand {
        let gate = self.project(x, 72, false, 0);
        self.push(Op::Unary(Unary::Affine { scale: -0.5, bias: 0.25 }), &[x], x);
        let up = self.project(x, 72, false, 1);
        self.node(GATE, &[gate, up], 2)
    }

    /// Each result is needed again after the node that could absorb it, and the gate's inputs come in reverse.
    fn product_read_twice(&mut self, x: Operand) -> Operand {
        let (up, gate) = (self.project(x, WIDTH, false, 0), self.project(x, WIDTH, false, 0));
        let gated = self.node(GATE, &[gate, up], 1);
        let down = self.project(gated, WIDTH, false, 1);
        let sum = self.node(ADD, &[down, x], 0);
        let sum = self.node(ADD, &[sum, up], 2);
        let square = self.node(MUL, &[down, down], 1);
        self.node(Op::Binary(Binary::Sub), &[sum, square], 0)
    }

    /// The inputs start at one address but differ, and one product's halves are gated.
    fn products_of_parts(&mut self, x: Operand) -> Operand {
        let normed = self.norm(x, 0);
        let first = self.project(view(normed, |all| all.slice(1, 0..1)), 80, false, 0);
        let all = self.project(normed, 80, false, 1);
        let sum = self.node(ADD, &[all, first], 2);
        let halves = [0..40, 40..80].map(|half| view(sum, |sum| sum.slice(0, half)));
        self.node(GATE, &halves, 0)
    }

    /// Products after a norm that are not one gain for each column, and a norm that is read twice.
    fn norms(&mut self, x: Operand) -> Operand {
        let (full, per_token) = (self.t.floats(&[WIDTH, self.tokens]), self.t.floats(&[1, self.tokens]));
        let sum = self.node(ADD, &[x, full], 1);
        let normed = self.node(NORM, &[sum], 0);
        let scaled = self.node(MUL, &[full, normed], 0);
        let normed_again = self.node(NORM, &[scaled], 1);
        let scaled = self.node(MUL, &[normed_again, per_token], 1);
        let shifted = self.node(ADD, &[scaled, normed], 2);
        let centred = self.node(Op::LayerNorm { eps: 1e-5 }, &[shifted], 1);
        let scaled = self.with_row(MUL, centred);
        let shifted = self.with_row(ADD, scaled);
        self.node(ADD, &[shifted, sum], 2)
    }

    fn unfused_attention(&mut self, x: Operand) -> Operand {
        let tokens = self.tokens;
        let q = view(x, |x| x.reshape(&[HEAD, WIDTH / HEAD, tokens])?.permute([0, 2, 1, 3]));
        let (keys, values) =
            (self.t.random(Dense, F16, &[HEAD, CELLS, 2]), self.t.random(Dense, F16, &[CELLS, HEAD, 2]));
        let scores = self.node(Op::MatMul, &[keys, q], 0);
        let mask = Mask::Causal.build(self.t, Dense, F32, [CELLS, tokens, 1, 1], tokens);
        let shares = self.node(Op::SoftMax { scale: 0.5 }, &[scores, mask], 1);
        let mixed = self.node(Op::MatMul, &[values, shares], 1);
        self.node(Op::Copy, &[view(mixed, |mixed| mixed.permute([0, 2, 1, 3]))], 1)
    }
}
