//! Everything that a model keeps on devices: its weights, and the cache of one context or pool.

use axletree_core::{DType, Layout, Result};

use crate::config::{Attention, Mixer};
use crate::errors::invalid_input;
use crate::hyperparameters::MAX_CONTEXT_LEN;
use crate::weights::{EMBEDDINGS, OUTPUT};
use crate::{ModelFile, ModelOptions};

const DEFAULT_CONTEXT_LEN: usize = 4096;
const MAX_SEQUENCES: usize = 256;
/// Code, stacks, the graph and its plan.
const PROGRAM_BYTES: u64 = 16 << 20;
/// What a tokenizer takes for each token, at its peak while it is built.
const TOKEN_BYTES: u64 = 256;
const CACHE_TYPES: [DType; 3] = [DType::F16, DType::Q8_0, DType::F32];
/// Attention looks at a multiple of this many KV cache cells, so that this many decode steps share an executable.
pub(crate) const KV_PADDING: usize = 256;
/// Tokens that a windowed layer keeps beyond its window, so that a sequence can go back this far for nothing.
const REWIND: usize = 32;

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

/// The attention layers with one window, which share a mask and the places of their keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Track {
    pub(crate) window: Option<usize>,
    /// The tokens that each layer's cache has room for.
    pub(crate) cells: usize,
    /// How many of its last tokens a sequence keeps, if not all.
    pub(crate) kept: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Inventory {
    pub(crate) file: ModelFile,
    /// The file's weights in order, then two caches for each layer, unless it embeds.
    pub(crate) items: Vec<Item>,
    pub(crate) tracks: Vec<Track>,
    /// Whether it gives a vector for each token of whole texts, with no cache, rather than logits.
    pub(crate) embeds: bool,
    pub(crate) context_len: usize,
    pub(crate) batch_len: usize,
    pub(crate) sequences: usize,
    pub(crate) logit_rows: usize,
    /// For the keys and the values.
    pub(crate) is_cache_quantized: [bool; 2],
}

/// Keys and values, or a recurrent layer's two states.
pub(crate) fn cache_names(layer: usize, mixer: &Mixer) -> [String; 2] {
    if matches!(mixer, Mixer::Attention(_)) { ["k", "v"] } else { ["r", "s"] }
        .map(|kind| format!("cache_{kind}_l{layer}"))
}

impl Inventory {
    pub(crate) fn new(file: &ModelFile, options: &ModelOptions) -> Result<Self> {
        let embeds = options.embeddings || file.config().is_encoder;
        let context_len = context_len(file, options, embeds)?;
        if options.batch_len == 0 {
            return Err(invalid_input("a batch must hold at least one token"));
        }
        if !(1..=MAX_SEQUENCES).contains(&options.sequences) {
            let count = options.sequences;
            return Err(invalid_input(format!("{count} sequences cannot run at once; from 1 to {MAX_SEQUENCES} can")));
        }
        if let Some(dtype) = options.quantize {
            let types = DType::ALL.iter().copied().filter(|&dtype| axletree_quant::can_encode(dtype));
            check_type("quantize to", dtype, &types.collect::<Vec<_>>())?;
        }
        options.cache_types.into_iter().try_for_each(|dtype| check_type("keep the cache in", dtype, &CACHE_TYPES))?;

        // A text is embedded in one run.
        let batch_len = if embeds { options.batch_len.max(context_len) } else { options.batch_len.min(context_len) };
        let sequences = if embeds { 1 } else { options.sequences };
        let mut inventory = Inventory {
            file: file.clone(),
            items: Vec::new(),
            tracks: Vec::new(),
            embeds,
            context_len,
            batch_len,
            sequences,
            logit_rows: options.logit_rows.clamp(1, batch_len).max(sequences),
            is_cache_quantized: options.cache_types.map(|dtype| dtype.is_quantized() && !embeds),
        };
        inventory.add_weights(options)?;
        file.config().attentions().for_each(|attention| inventory.add_track(attention));
        if !embeds {
            inventory.add_caches(options.cache_types)?;
        }
        Ok(inventory)
    }

    fn add_weights(&mut self, options: &ModelOptions) -> Result<()> {
        let is_tied = !self.embeds && self.file.weights().iter().all(|weight| weight.name != OUTPUT);
        for weight in self.file.weights() {
            let unit = if weight.name == EMBEDDINGS && is_tied { self.layers() + 1 } else { weight.unit };
            let layout = weight.layout(options.quantize)?;
            let mappable_bytes = weight.stored.mappable_bytes(layout.dtype()).filter(|_| layout.is_weights());
            self.items.push(Item { name: weight.name.clone(), layout, unit, mappable_bytes, repacks: options.repack });
        }
        Ok(())
    }

    fn add_track(&mut self, attention: &Attention) {
        if self.track_of(attention) < self.tracks.len() {
            return;
        }
        let (window, all) = (self.window_of(attention), self.context_len.next_multiple_of(KV_PADDING));
        let cells = |kept: usize| (self.slots() * kept + self.batch_len).next_multiple_of(KV_PADDING);
        let kept = window.map(|window| window + REWIND).filter(|&kept| cells(kept) < all);
        let cells = if self.embeds { self.batch_len } else { kept.map_or(all, cells) };
        self.tracks.push(Track { window, cells, kept });
    }

    fn add_caches(&mut self, types: [DType; 2]) -> Result<()> {
        for (index, layer) in self.file.config().layers.iter().enumerate() {
            let layouts = match &layer.mixer {
                Mixer::Attention(attention) => {
                    // Each head's keys lie together, so that attention reads them in one stream.
                    let shape = [attention.head_dim, self.tracks[self.track_of(attention)].cells, attention.kv_heads];
                    types.map(|dtype| Layout::new(dtype, &shape))
                }
                Mixer::DeltaNet(net) => net.state_lens().map(|len| Layout::new(DType::F32, &[len, self.slots()])),
            };
            for (name, layout) in cache_names(index, &layer.mixer).into_iter().zip(layouts) {
                let layout = layout.map_err(|error| error.context("the cache"))?;
                self.items.push(Item { name, layout, unit: index + 1, mappable_bytes: None, repacks: false });
            }
        }
        Ok(())
    }

    fn window_of(&self, attention: &Attention) -> Option<usize> {
        attention.window.filter(|&window| window < self.context_len)
    }

    pub(crate) fn track_of(&self, attention: &Attention) -> usize {
        self.tracks.iter().take_while(|track| track.window != self.window_of(attention)).count()
    }

    /// The sequences that the cache has room for. A context has a second, as a point to go back to.
    pub(crate) fn slots(&self) -> usize {
        self.sequences.max(2)
    }

    /// Whether some layers keep too little of a sequence to go back to any of its tokens.
    pub(crate) fn forgets(&self) -> bool {
        self.file.config().is_recurrent() || self.tracks.iter().any(|track| track.kept.is_some())
    }

    pub(crate) fn weight_count(&self) -> usize {
        self.file.weights().len()
    }

    pub(crate) fn layers(&self) -> usize {
        self.file.config().layers.len()
    }

    /// The values in the largest mask.
    pub(crate) fn mask_len(&self) -> usize {
        self.tracks.iter().map(|track| track.cells).max().unwrap_or(0) * self.batch_len.max(self.sequences)
    }

    /// The values that one run gives at most.
    pub(crate) fn output_len(&self) -> usize {
        if self.embeds {
            self.file.config().width * self.batch_len
        } else {
            self.file.vocabulary_len() * self.logit_rows
        }
    }

    /// What is kept in ordinary memory: a mask and the outputs, the tokenizer, and the program itself.
    pub(crate) fn host_bytes(&self) -> u64 {
        let tokenizer = TOKEN_BYTES * self.file.vocabulary_len() as u64;
        PROGRAM_BYTES + tokenizer + 2 * self.mask_len() as u64 + 4 * self.output_len() as u64
    }
}

fn context_len(file: &ModelFile, options: &ModelOptions, embeds: bool) -> Result<usize> {
    let trained = file.trained_context_len();
    let usual = if embeds { file.pooling()?.max_len.unwrap_or(trained) } else { trained };
    let limit = if file.config().is_encoder { trained } else { MAX_CONTEXT_LEN };
    match options.context_len {
        None => Ok(usual.clamp(1, trained.min(DEFAULT_CONTEXT_LEN))),
        Some(0) => Ok(trained),
        Some(len) if len <= limit => Ok(len),
        Some(len) => Err(invalid_input(format!("a context of {len} is above the limit of {limit}"))),
    }
}

fn check_type(action: &str, dtype: DType, allowed: &[DType]) -> Result<()> {
    if allowed.contains(&dtype) {
        return Ok(());
    }
    let names: Vec<_> = allowed.iter().map(|dtype| dtype.name()).collect();
    Err(invalid_input(format!("cannot {action} {dtype}; the choices are: {}", names.join(", "))))
}
