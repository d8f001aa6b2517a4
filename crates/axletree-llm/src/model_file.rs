//! A model that has been opened and checked, but not loaded.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use axletree_core::Result;
use axletree_quant::DType;

use crate::config::Config;
use crate::errors::{invalid_model, not_found, unsupported};
use crate::files::MappedFile;
use crate::stored::StoredTensors;
use crate::weights::{EMBEDDINGS, OUTPUT, Weight, match_slots};
use crate::{Tokenizer, checkpoint, gguf, random};

/// A model on disk whose header has been read and checked. Opening one reads no weights. Clones are cheap.
///
/// Its files are memory-mapped, so other programs must not change them while it, or a model loaded from it, exists.
#[derive(Clone, Debug)]
pub struct ModelFile(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    config: Config,
    weights: Vec<Weight>,
    format: Format,
    tokenizer: OnceLock<Result<Tokenizer>>,
}

#[derive(Debug)]
enum Format {
    Gguf(Arc<MappedFile>),
    Checkpoint(PathBuf),
    Random,
}

impl ModelFile {
    /// Opens a GGUF file, any shard of one, or a Hugging Face checkpoint folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let in_path = |error: axletree_core::Error| error.context(path.display());
        if path.is_dir() {
            let (config, tensors) = open_checkpoint(path)?;
            return ModelFile::new(config, tensors, Format::Checkpoint(path.to_owned())).map_err(in_path);
        }
        let (file, mut tensors) = gguf::open(path)?;
        gguf::Header::parse(file.bytes())
            .and_then(|header| gguf::read_config(&header.metadata, &mut tensors))
            .and_then(|config| ModelFile::new(config, tensors, Format::Gguf(file.clone())))
            .map_err(in_path)
    }

    /// A model with random weights of type `dtype` and no tokenizer, for benchmarks. `shape` is `tiny`, `135M` or
    /// `1.7B` (as SmolLM2), or `8B` (as Llama 3).
    pub fn random(shape: &str, dtype: DType) -> Result<Self> {
        let (config, tensors) = random::describe(shape, dtype)?;
        ModelFile::new(config, tensors, Format::Random)
    }

    fn new(config: Config, tensors: StoredTensors, format: Format) -> Result<Self> {
        let weights = match_slots(&config, tensors)?;
        Ok(ModelFile(Arc::new(Inner { config, weights, format, tokenizer: OnceLock::new() })))
    }

    /// The tokenizer, which is built on first use.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let build = || match &self.0.format {
            Format::Gguf(file) => gguf_tokenizer(file),
            Format::Checkpoint(folder) => Tokenizer::new(checkpoint::read_vocabulary(folder)?),
            Format::Random => Err(unsupported("a model with random weights has no tokenizer")),
        };
        self.0.tokenizer.get_or_init(build).as_ref().map_err(Clone::clone)
    }

    /// `llama`, `qwen2` or `qwen3`.
    pub fn architecture(&self) -> &'static str {
        self.0.config.architecture.name()
    }

    /// The number of tokens, which is the length of a row of logits.
    pub fn vocabulary_len(&self) -> usize {
        self.0.config.vocabulary_len
    }

    /// The longest context that it was trained for.
    pub fn trained_context_len(&self) -> usize {
        self.0.config.trained_context_len
    }

    /// The number of weights.
    pub fn parameters(&self) -> u64 {
        self.0.weights.iter().map(parameters).sum()
    }

    /// The type in which most of its weights are stored.
    pub fn main_type(&self) -> DType {
        let mut counts = HashMap::<DType, u64>::new();
        for weight in &self.0.weights {
            *counts.entry(weight.stored.dtype).or_default() += parameters(weight);
        }
        counts.into_iter().max_by_key(|&(dtype, count)| (count, dtype.ggml_id())).map_or(DType::F32, |(dtype, _)| dtype)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn weights(&self) -> &[Weight] {
        &self.0.weights
    }
}

fn gguf_tokenizer(file: &MappedFile) -> Result<Tokenizer> {
    gguf::Header::parse(file.bytes())
        .and_then(|header| Tokenizer::new(gguf::read_vocabulary(&header.metadata)?))
        .map_err(|error| error.context(file.path().display()))
}

fn parameters(weight: &Weight) -> u64 {
    weight.stored.shape.iter().map(|&len| len as u64).product()
}

fn open_checkpoint(folder: &Path) -> Result<(Config, StoredTensors)> {
    if !folder.join("config.json").exists() {
        return Err(not_found(format!("{} has no config.json; for a GGUF model, pass the file", folder.display())));
    }
    let (config, is_tied) = checkpoint::read_config(folder)?;
    let mut tensors = checkpoint::read_tensors(folder)?;
    if is_tied {
        // A writer stores shared weights under either name, or under both.
        if let Some(output) = tensors.remove(OUTPUT) {
            tensors.entry(EMBEDDINGS.to_owned()).or_insert(output);
        }
    } else if !tensors.contains_key(OUTPUT) {
        return Err(
            invalid_model("lm_head.weight is missing, and tie_word_embeddings is not set").context(folder.display())
        );
    }
    Ok((config, tensors))
}
