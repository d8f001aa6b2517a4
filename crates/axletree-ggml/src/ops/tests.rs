use axletree_core::Node;
use proptest::prelude::*;

use super::*;
use crate::abi::{MAX_SOURCES, PARAMETER_WORDS};

fn expanded(name: &str, tensor: &Tensor) -> Result<Vec<Node>> {
    let place = |tensor: &Tensor| {
        let dtype = DType::from_ggml_id(tensor.type_id).unwrap();
        Ok(Operand { buffer: 0, layout: tensor.layout(dtype, 0)? })
    };
    let mut expansion = Expansion::default();
    translate(name, tensor, place, &mut expansion).map(|()| expansion.nodes)
}

fn translated(name: &str, tensor: &Tensor) -> Result<Option<Node>> {
    expanded(name, tensor).map(|mut nodes| nodes.pop())
}

fn leaf(shape: [i64; 4]) -> &'static mut Tensor {
    Tensor::sample(shape, &[])
}

fn indices(count: i64) -> &'static Tensor {
    let tensor = leaf([count, 1, 1, 1]);
    tensor.type_id = DType::I32.ggml_id();
    tensor
}

/// Valid nodes, each with the counts of the words and sources that have a meaning.
fn known_nodes() -> Vec<(&'static str, &'static mut Tensor, usize, usize)> {
    let x: &Tensor = leaf([8, 2, 3, 1]);
    vec![
        ("ADD", Tensor::sample(x.shape, &[x, x]), 0, 2),
        ("RMS_NORM", Tensor::sample(x.shape, &[x]), 1, 1),
        ("SILU", Tensor::sample(x.shape, &[x]), 1, 1),
        ("SWIGLU", Tensor::sample(x.shape, &[x, x]), 2, 2),
        ("SOFT_MAX", Tensor::sample(x.shape, &[x]), 2, 3),
        ("PAD", Tensor::sample(x.shape, &[x]), 9, 1),
        ("MUL_MAT", Tensor::sample([2, 2, 3, 1], &[x, x]), 4, 2),
        ("ROPE", Tensor::sample(x.shape, &[x, indices(3)]), 16, 3),
        ("FLASH_ATTN_EXT", Tensor::sample([8, 3, 2, 1], &[x, x, x]), 5, 6),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn an_unknown_word_is_declined(word in 0..PARAMETER_WORDS, value in 1u32..) {
        for (name, tensor, ..) in known_nodes().into_iter().filter(|node| word >= node.2) {
            prop_assert!(translated(name, tensor).unwrap().is_some());
            tensor.parameters[word] = value;
            prop_assert_eq!(translated(name, tensor).unwrap_err().kind(), ErrorKind::Unsupported);
        }
    }

    #[test]
    fn no_parameters_cause_a_panic(parameters: [u32; PARAMETER_WORDS]) {
        for (name, tensor, words, _) in known_nodes() {
            tensor.parameters[..words].copy_from_slice(&parameters[..words]);
            if let Ok(Some(node)) = translated(name, tensor) {
                prop_assert_eq!(node.output().layout.shape(), tensor.shape.map(|len| len as usize));
            }
        }
    }
}

#[test]
fn an_unknown_source_is_declined() {
    for slot in 0..MAX_SOURCES {
        for (name, tensor, ..) in known_nodes().into_iter().filter(|node| slot >= node.3) {
            tensor.set_source(slot, leaf([1; 4]));
            let error = translated(name, tensor).unwrap_err();
            assert_eq!(error.to_string(), format!("its source {slot} is not supported"), "{name}");
        }
    }
}

#[test]
fn swapped_halves_put_the_gate_second() {
    let tensor = Tensor::sample([4, 2, 1, 1], &[leaf([8, 2, 1, 1])]);
    tensor.parameters[1] = 1;
    let node = translated("SWIGLU", tensor).unwrap().unwrap();
    assert_eq!(node.inputs().iter().map(|input| input.layout.offset()).collect::<Vec<_>>(), [16, 0]);
}

#[test]
fn a_product_that_must_keep_its_input_needs_a_matrix_as_precise() {
    let matrix = leaf([32, 1, 1, 1]);
    let product = Tensor::sample([1; 4], &[matrix, leaf([32, 1, 1, 1])]);
    product.parameters[3] = 15;
    assert!(translated("MUL_MAT", product).is_ok());
    (matrix.type_id, matrix.strides) = (DType::Q8_0.ggml_id(), [34; 4]);
    product.set_source(0, matrix);
    assert!(translated("MUL_MAT", product).unwrap_err().to_string().contains("precision"));
}

/// An op that the bridge never emits has been left without its ggml name.
#[test]
fn every_op_stands_for_one_of_ggmls() {
    let sources = [
        include_str!("attention.rs"),
        include_str!("expansion.rs"),
        include_str!("image.rs"),
        include_str!("names.rs"),
        include_str!("rope.rs"),
        include_str!("shapes.rs"),
        include_str!("recurrent.rs"),
    ]
    .concat();
    for sample in axletree_core::description::samples() {
        let shown = format!("Op({:?}", sample.op);
        let path: Vec<&str> = shown.split([' ', '(', ')']).collect();
        let nested = usize::from(["Binary", "Unary", "Glu", "Internal"].contains(&path[1]));
        let variant = path[nested..nested + 2].join("::");
        let is_whole = |(at, _)| !sources[at + variant.len()..].starts_with(char::is_alphanumeric);
        assert!(sources.match_indices(&variant).any(is_whole), "{variant} is not in the bridge");
    }
}
