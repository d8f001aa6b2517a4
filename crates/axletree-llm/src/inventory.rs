//! Everything that a model keeps on devices: its weights, and one context's KV cache.

use axletree_core::{DType, Layout, Result};

use crate::config::MAX_CONTEXT_LEN;
use crate::errors::invalid_input;
use crate::weights::{EMBEDDINGS, OUTPUT};
use crate::{ModelFile, ModelOptions};

const DEFAULT_CONTEXT_LEN: usize = 4096;
/// Code, stacks, the graph and its plan.
const PROGRAM_BYTES: u64 = 16 << 20;
/// What a tokenizer takes for each token, at its peak while it is built.
const TOKEN_BYTES: u64 = 256;
const CACHE_TYPES: [DType; 3] = [DType::F16, DType::Q8_0, DType::F32];
/// Attention looks at a multiple of this many KV cache slots, so that this many decode steps share an executable.
pub(crate) const KV_PADDING: usize = 256;

#[derive(Clone, Debug)]
pub(crate) struct Item {
    pub(crate) name: String,
    pub(crate) layout: Layout,
    /// What it is placed with: 0 is the embeddings, then come the layers, and last is the output.
    pub(crate) unit: usize,
    /// If it may stay in the mapped file, the bytes from its start to that file's end.
    pub(crate) mappable_bytes: Option<u64>,
    /// Whether the CPU takes a copy even so, to repack it.
    pub(crate) repacks: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Inventory {
    pub(crate) file: ModelFile,
    /// The file's weights in order, then the caches.
    pub(crate) items: Vec<Item>,
    pub(crate) context_len: usize,
    pub(crate) batch_len: usize,
    pub(crate) logit_rows: usize,
    /// For the keys and the values.
    pub(crate) is_cache_quantized: [bool; 2],
}

pub(crate) fn kv_cache_names(layer: usize) -> [String; 2] {
    ["k", "v"].map(|kind| format!("cache_{kind}_l{layer}"))
}

impl Inventory {
    pub(crate) fn new(file: &ModelFile, options: &ModelOptions) -> Result<Self> {
        let config = file.config();
        let context_len = match options.context_len {
            None => config.trained_context_len.min(DEFAULT_CONTEXT_LEN),
            Some(0) => config.trained_context_len,
            Some(len @ ..=MAX_CONTEXT_LEN) => len,
            Some(len) => {
                return Err(invalid_input(format!("a context of {len} is above the limit of {MAX_CONTEXT_LEN}")));
            }
        };
        if options.batch_len == 0 {
            return Err(invalid_input("a batch must hold at least one token"));
        }
        if let Some(dtype) = options.quantize {
            let types = DType::ALL.iter().copied().filter(|&dtype| axletree_quant::can_encode(dtype));
            check_type("quantize to", dtype, &types.collect::<Vec<_>>())?;
        }

        let is_tied = file.weights().iter().all(|weight| weight.name != OUTPUT);
        let mut items = Vec::new();
        for weight in file.weights() {
            let unit = if weight.name == EMBEDDINGS && !is_tied { 0 } else { weight.stage + 1 };
            let layout = weight.layout(options.quantize)?;
            let mappable_bytes = weight.stored.mappable_bytes(layout.dtype()).filter(|_| layout.is_weights());
            items.push(Item { name: weight.name.clone(), layout, unit, mappable_bytes, repacks: options.repack });
        }
        // Each head's keys lie together, so that attention reads them in one stream.
        let cache_shape = [config.head_dim, context_len.next_multiple_of(KV_PADDING), config.kv_heads];
        for layer in 0..config.layers {
            for (name, dtype) in kv_cache_names(layer).into_iter().zip(options.cache_types) {
                check_type("keep the cache in", dtype, &CACHE_TYPES)?;
                let layout = Layout::new(dtype, &cache_shape).map_err(|error| error.context("the cache"))?;
                items.push(Item { name, layout, unit: layer + 1, mappable_bytes: None, repacks: false });
            }
        }
        let batch_len = options.batch_len.min(context_len);
        let logit_rows = options.logit_rows.clamp(1, batch_len);
        let is_cache_quantized = options.cache_types.map(DType::is_quantized);
        Ok(Inventory { file: file.clone(), items, context_len, batch_len, logit_rows, is_cache_quantized })
    }

    pub(crate) fn weight_count(&self) -> usize {
        self.file.weights().len()
    }

    pub(crate) fn layers(&self) -> usize {
        self.file.config().layers
    }

    pub(crate) fn cache_len(&self) -> usize {
        self.context_len.next_multiple_of(KV_PADDING)
    }

    /// What is kept in ordinary memory: a context's mask and logits, the tokenizer, and the program itself.
    pub(crate) fn host_bytes(&self) -> u64 {
        PROGRAM_BYTES
            + TOKEN_BYTES * self.file.vocabulary_len() as u64
            + (2 * self.cache_len() as u64 * self.batch_len as u64)
            + 4 * (self.file.vocabulary_len() * self.logit_rows) as u64
    }
}

fn check_type(action: &str, dtype: DType, allowed: &[DType]) -> Result<()> {
    if allowed.contains(&dtype) {
        return Ok(());
    }
    let names: Vec<_> = allowed.iter().map(|dtype| dtype.name()).collect();
    Err(invalid_input(format!("cannot {action} {dtype}; the choices are: {}", names.join(", "))))
}
