//! Feed-forwards, dense and of experts.

use axletree_core::{Binary, Dim, Glu, Op, Result, Unary, Value};

use super::Builder;
use crate::config::{Experts, FeedForward};

impl Builder<'_> {
    pub(super) fn feed_forward(&mut self, feed_forward: &FeedForward, x: Value, rows: Dim) -> Result<Value> {
        match *feed_forward {
            FeedForward::Plain { activation, .. } => {
                let [up] = self.linear(["ffn_up"], x)?;
                let activated = self.unary(activation, up)?;
                self.linear(["ffn_down"], activated).map(|[down]| down)
            }
            FeedForward::Gated { glu, .. } => self.gated(glu, ["ffn_gate", "ffn_up", "ffn_down"], x),
            FeedForward::Experts(experts) => self.mixture(&experts, x, rows),
        }
    }

    fn gated(&mut self, glu: Glu, [gate, up, down]: [&str; 3], x: Value) -> Result<Value> {
        let gate_and_up = self.linear([gate, up], x)?;
        let gated = self.graph.apply(Op::Glu(glu), &gate_and_up)?;
        self.linear([down], gated).map(|[down]| down)
    }

    fn mixture(&mut self, experts: &Experts, x: Value, rows: Dim) -> Result<Value> {
        let (ids, weights) = self.route(experts, x, rows)?;
        let shared_input = self.graph.reshape(x, [self.config.width.into(), 1.into(), rows])?;
        let gate_and_up = if self.optional_weight("ffn_gate_up_exps.weight").is_some() {
            let [both] = self.expert_linear(["ffn_gate_up_exps"], shared_input, ids)?;
            [self.graph.slice(both, 0, 0, experts.width)?, self.graph.slice_end(both, 0, experts.width)?]
        } else {
            self.expert_linear(["ffn_gate_exps", "ffn_up_exps"], shared_input, ids)?
        };
        let gated = self.graph.apply(Op::Glu(experts.glu), &gate_and_up)?;
        let [results] = self.expert_linear(["ffn_down_exps"], gated, ids)?;

        // These are the nodes that llama.cpp has, which backends know how to fuse.
        let weighted = self.graph.mul(results, weights)?;
        let weighted = self.graph.permute(weighted, [0, 2, 1, 3])?;
        let mut sum = self.graph.slice(weighted, 2, 0, 1)?;
        for pick in 1..experts.used {
            let next = self.graph.slice(weighted, 2, pick, 1)?;
            sum = self.graph.add(sum, next)?;
        }
        if experts.shared_width.is_none() {
            return Ok(sum);
        }
        let shared = self.gated(experts.glu, ["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"], x)?;
        let gate = self.matmul("ffn_gate_inp_shexp.weight", x)?;
        let gate = self.unary(Unary::Sigmoid, gate)?;
        let shared = self.graph.mul(shared, gate)?;
        self.graph.add(sum, shared)
    }

    /// Each token's experts, `[used, rows]`, and their weights, `[1, used, rows]`.
    fn route(&mut self, experts: &Experts, x: Value, rows: Dim) -> Result<(Value, Value)> {
        const SOFTMAX: Op = Op::SoftMax { scale: 1.0 };
        let scores = self.matmul("ffn_gate_inp.weight", x)?;
        let mut scores = self.optional(Binary::Add, "ffn_gate_inp.bias", scores)?;
        if !experts.renormalizes {
            scores = self.graph.apply(SOFTMAX, &[scores])?;
        }
        let ids = self.graph.apply(Op::TopK { k: experts.used as u32 }, &[scores])?;
        let scores = self.graph.reshape(scores, [1.into(), experts.count.into(), rows])?;
        let mut weights = self.graph.get_rows(scores, ids)?;
        if experts.renormalizes {
            let picked = self.graph.reshape(weights, [experts.used.into(), rows])?;
            let shares = self.graph.apply(SOFTMAX, &[picked])?;
            weights = self.graph.reshape(shares, [1.into(), experts.used.into(), rows])?;
        }
        Ok((ids, weights))
    }

    /// As [`Builder::linear`], with the matrices and biases that the ids name.
    fn expert_linear<const N: usize>(&mut self, names: [&str; N], x: Value, ids: Value) -> Result<[Value; N]> {
        let mut results = [x; N];
        for (result, name) in results.iter_mut().zip(names) {
            let matrices = self.weight(&format!("{name}.weight"));
            *result = self.graph.apply(Op::MatMulId, &[matrices, x, ids])?;
        }
        for (result, name) in results.iter_mut().zip(names) {
            if let Some(biases) = self.optional_weight(&format!("{name}.bias")) {
                *result = self.graph.apply(Op::AddId, &[*result, biases, ids])?;
            }
        }
        Ok(results)
    }
}
