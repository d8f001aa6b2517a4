//! Models of well-known shapes with made-up weights, for benchmarks that need no download.

use std::sync::Arc;

use axletree_core::Result;
use axletree_quant::DType;

use crate::architectures::LLAMA;
use crate::config::Config;
use crate::errors::invalid_input;
use crate::hyperparameters::{FEED_FORWARD_WIDTH, Hyperparameters, RMS_EPSILON};
use crate::rope::{DEFAULT_BASE, Rope};
use crate::stored::{StoredTensor, StoredTensors};
use crate::weights::{OUTPUT, slots};

/// Name; layers, width, feed-forward width, heads, key and value heads, vocabulary; whether embeddings are tied.
const SHAPES: [(&str, [usize; 6], bool); 4] = [
    ("tiny", [4, 256, 512, 4, 2, 512], true),
    ("135M", [30, 576, 1536, 9, 3, 49_152], true),
    ("1.7B", [24, 2048, 8192, 32, 32, 49_152], true),
    ("8B", [32, 4096, 14_336, 32, 8, 128_256], false),
];

pub(crate) fn describe(shape_name: &str, dtype: DType) -> Result<(Config, StoredTensors)> {
    let (_, [layers, width, ffn_width, heads, kv_heads, vocabulary_len], is_tied) =
        SHAPES.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(shape_name)).ok_or_else(|| {
            let names = SHAPES.map(|(name, ..)| name).join(", ");
            invalid_input(format!("there is no shape {shape_name:?}; the shapes are: {names}"))
        })?;
    if dtype.is_integer() || dtype.row_bytes(width).is_none() {
        return Err(invalid_input(format!("rows of {width} weights cannot be stored as {dtype}")));
    }
    let hyperparameters = Hyperparameters {
        architecture: &LLAMA,
        model_type: None,
        layers,
        width,
        heads,
        kv_heads,
        head_dim: width / heads,
        vocabulary_len,
        trained_context_len: 8192,
        sliding_window: None,
        rope: Arc::new(Rope::plain(true, width / heads, DEFAULT_BASE)),
        find: &|key| match key {
            _ if key == FEED_FORWARD_WIDTH.0 => Some(ffn_width.into()),
            _ if key == RMS_EPSILON.0 => Some(1e-5.into()),
            _ => None,
        },
    };
    let config = hyperparameters.describe()?;
    let wanted = slots(&config, &StoredTensors::new())
        .into_iter()
        .filter(|slot| slot.is_required || (slot.name == OUTPUT && !is_tied));
    let tensors = wanted.zip(0..).map(|(slot, seed)| {
        // Magnitudes that keep the activations near one.
        let (dtype, magnitude) = match slot.shape[..] {
            [_, columns] => (dtype, 2.0 / (columns as f32).sqrt()),
            _ => (DType::F32, 1.5),
        };
        (slot.name, StoredTensor::random(dtype, slot.shape, seed, magnitude))
    });
    Ok((config, tensors.collect()))
}
