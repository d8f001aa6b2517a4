//! A layer's nodes in the order that llama.cpp gives them, and in any other, with memory reused as the planner sees fit.

use std::collections::HashMap;

use axletree_conformance::reference;
use axletree_core::{DType, Device, Glu, Graph, Layout, Op, Plan, Result, Rope, RunOptions, Value};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::{dispatches, on_device, plain, untested};

const WIDTH: usize = 64;
const HEAD: usize = 16;
const CELLS: usize = 8;
const LLAMA_CPP: [&str; 5] = ["q turned", "v biased", "k turned", "k stored", "v stored"];

/// A layer with Qwen2's biases and Qwen3's norms. Like ggml, it adds each node when its result is first asked for.
struct Layer<'a> {
    graph: Graph,
    device: &'a Device,
    made: HashMap<String, Value>,
}

impl Layer<'_> {
    fn constant(&mut self, name: &str, dtype: DType, dims: &[usize]) -> Result<Value> {
        let tensor = self.device.buffer_type().tensor(Layout::new(dtype, dims)?)?;
        let mut bytes = vec![0; tensor.layout().size()];
        match dtype {
            DType::I32 => bytes[0] = 5,
            _ => axletree_quant::fill_random(dtype, name.bytes().map(u64::from).sum(), 0.5, &mut bytes)?,
        }
        tensor.write(&bytes[..])?;
        self.graph.tensor(name, &tensor)
    }

    fn get(&mut self, name: &str) -> Result<Value> {
        if !self.made.contains_key(name) {
            let value = self.make(name)?;
            self.made.insert(name.into(), value);
        }
        Ok(self.made[name])
    }

    fn norm(&mut self, name: &str, x: Value) -> Result<Value> {
        let gain = self.constant(name, DType::F32, &self.graph.layout(x)?.shape()[..1])?;
        let normed = self.graph.apply(Op::RmsNorm { eps: 1e-5 }, &[x])?;
        self.graph.mul(normed, gain)
    }

    fn make(&mut self, name: &str) -> Result<Value> {
        let (own, step) = name.split_once(' ').unwrap_or((name, ""));
        let mut from = |step: &str| self.get(&format!("{own} {step}"));
        match step {
            "" if own == "position" => self.constant(name, DType::I32, &[1]),
            "" => self.constant(name, DType::F32, &[WIDTH]),
            "normed" => self.get(if own == "first" { "x" } else { "o added" }).and_then(|x| self.norm(name, x)),
            "projected" => {
                let x = self.get(match own {
                    "o" => "all attended",
                    "gate" | "up" => "second normed",
                    "down" => "all gated",
                    _ => "first normed",
                })?;
                let w = self.constant(name, DType::F32, &[WIDTH; 2])?;
                self.graph.matmul(w, x)
            }
            "biased" | "added" => {
                let x = from("projected")?;
                let addend = self.get(if own == "down" {
                    "o added"
                } else if own == "o" {
                    "x"
                } else {
                    own
                })?;
                self.graph.add(x, addend)
            }
            "turned" => {
                let x = from("biased").and_then(|x| self.graph.reshape(x, [HEAD, WIDTH / HEAD]))?;
                let inputs = [self.norm(name, x)?, self.get("position")?];
                self.graph.apply(Op::Rope(Rope::new(HEAD as u32, true, 100.0)), &inputs)
            }
            "stored" => {
                let row =
                    from(if own == "k" { "turned" } else { "biased" }).and_then(|x| self.graph.reshape(x, [WIDTH]))?;
                let (cache, position) = (self.constant(name, DType::F32, &[WIDTH, CELLS])?, self.get("position")?);
                self.graph.set_rows(cache, row, position)?;
                self.graph.reshape(cache, [HEAD, WIDTH / HEAD, CELLS])
            }
            "attended" => {
                let inputs = ["q turned", "k stored", "v stored"]
                    .map(|name| self.get(name).and_then(|x| self.graph.permute(x, [0, 2, 1, 3])));
                let inputs = inputs.into_iter().collect::<Result<Vec<_>>>()?;
                let attended = self.graph.apply(Op::Attention { scale: 1.0, softcap: 0.0 }, &inputs)?;
                self.graph.reshape(attended, [WIDTH])
            }
            _ => {
                let inputs = [self.get("gate projected")?, self.get("up projected")?];
                self.graph.apply(Op::Glu(Glu::Silu), &inputs)
            }
        }
    }
}

fn run(device: &Device, order: &[&str]) -> Result<Vec<f32>> {
    let mut layer = Layer { graph: Graph::new(), device, made: HashMap::new() };
    order.iter().try_for_each(|name| layer.get(name).map(drop))?;
    let result = layer.get("down added").and_then(|result| layer.graph.output(result))?;
    let mut session = Plan::new(layer.graph, std::slice::from_ref(device))?.start()?;
    session.run(&RunOptions::new())?;
    session.to_vec(result)
}

#[test]
fn a_layer_is_six_dispatches_in_llama_cpps_order_and_right_in_any() {
    on_device(|| {
        let (device, expected) = (untested(plain()), run(&reference(), &[]).unwrap());
        let assert_right = |order: &[&str]| {
            let actual = run(&device, order).unwrap();
            assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-3), "{order:?}");
        };
        // The cache is too short to split, so attention needs no second dispatch.
        assert_eq!(dispatches(&device, || assert_right(&LLAMA_CPP)).0, 6);
        let names = [&LLAMA_CPP[..], &["q projected", "k projected", "v projected", "k biased"]].concat();
        let (orders, mut runner) = (Just(names).prop_shuffle(), TestRunner::deterministic());
        (0..24).for_each(|_| assert_right(&orders.new_tree(&mut runner).unwrap().current()));
    });
}
