//! A model that has been opened and checked, but not loaded.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use axletree_core::Result;
use axletree_quant::DType;

use crate::config::Config;
use crate::errors::{invalid_model, not_found, unsupported};
use crate::files::{Disk, Source, TensorFile};
use crate::pooling::{Method, Pooling};
use crate::sampling_defaults::SamplingDefaults;
use crate::stored::StoredTensors;
use crate::weights::{EMBEDDINGS, OUTPUT, Weight, match_slots};
use crate::{Sampler, Tokenizer, checkpoint, gguf, random};

/// A model on disk whose header has been read and checked. Opening one loads no weights. Clones are cheap.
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
    pooling: OnceLock<Result<Pooling>>,
}

#[derive(Debug)]
enum Format {
    Gguf(Arc<TensorFile>),
    Checkpoint(PathBuf),
    Random,
}

// The closures that convert a checkpoint's tensors would take these away. They hold nothing that changes.
impl std::panic::UnwindSafe for ModelFile {}
impl std::panic::RefUnwindSafe for ModelFile {}

impl ModelFile {
    /// Opens a GGUF file, any shard of one, or a Hugging Face checkpoint folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_from(&Disk, path.as_ref())
    }

    pub(crate) fn open_from(source: &dyn Source, path: &Path) -> Result<Self> {
        if path.is_dir() {
            let (config, tensors) = open_checkpoint(source, path)?;
            return ModelFile::new(config, tensors, Format::Checkpoint(path.to_owned()))
                .map_err(|error| error.context(path.display()));
        }
        let (file, mut tensors) = gguf::open(source, path)?;
        with_metadata(&file, |metadata| {
            let config = gguf::read_config(metadata, &mut tensors)?;
            ModelFile::new(config, tensors, Format::Gguf(file.clone()))
        })
    }

    /// A model with random weights of type `dtype` and no tokenizer, for benchmarks. `shape` is `tiny`, `135M` or
    /// `1.7B` (as SmolLM2), or `8B` (as Llama 3).
    pub fn random(shape: &str, dtype: DType) -> Result<Self> {
        let (config, tensors) = random::describe(shape, dtype)?;
        ModelFile::new(config, tensors, Format::Random)
    }

    fn new(config: Config, tensors: StoredTensors, format: Format) -> Result<Self> {
        let weights = match_slots(&config, tensors)?;
        Ok(ModelFile(Arc::new(Inner { config, weights, format, tokenizer: OnceLock::new(), pooling: OnceLock::new() })))
    }

    /// The tokenizer, which is built on first use.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let build = || match &self.0.format {
            Format::Gguf(file) => with_metadata(file, |metadata| Tokenizer::new(gguf::read_vocabulary(metadata)?)),
            Format::Checkpoint(folder) => checkpoint::read_tokenizer(folder),
            Format::Random => Err(unsupported("a model with random weights has no tokenizer")),
        };
        self.0.tokenizer.get_or_init(build).as_ref().map_err(Clone::clone)
    }

    /// The sampler that the model's files recommend: [`Sampler::default`], changed by its `general.sampling` keys or
    /// its `generation_config.json`.
    pub fn sampler(&self) -> Result<Sampler> {
        let defaults = match &self.0.format {
            Format::Gguf(file) => with_metadata(file, gguf::read_sampling)?,
            Format::Checkpoint(folder) => checkpoint::read_sampling(folder)?,
            Format::Random => SamplingDefaults::default(),
        };
        defaults.into_sampler(self.vocabulary_len())
    }

    /// GGUF's name for its architecture, such as `llama`, `qwen3` or `gemma3`.
    pub fn architecture(&self) -> &'static str {
        self.0.config.architecture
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

    pub(crate) fn pooling(&self) -> Result<Pooling> {
        let config = self.config();
        let read = || match &self.0.format {
            Format::Gguf(file) => with_header(file, |header| gguf::read_pooling(header, config)),
            Format::Checkpoint(folder) => checkpoint::read_pooling(folder, config.is_encoder),
            Format::Random => Ok(Pooling { method: Method::Last, normalizes: true, max_len: None }),
        };
        self.0.pooling.get_or_init(read).clone()
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn weights(&self) -> &[Weight] {
        &self.0.weights
    }
}

fn with_metadata<T>(file: &TensorFile, read: impl FnOnce(&gguf::Metadata<'_>) -> Result<T>) -> Result<T> {
    with_header(file, |header| read(&header.metadata))
}

fn with_header<T>(file: &TensorFile, read: impl FnOnce(&gguf::Header<'_>) -> Result<T>) -> Result<T> {
    gguf::Header::parse(file.bytes())
        .and_then(|header| read(&header))
        .map_err(|error| error.context(file.path().display()))
}

fn parameters(weight: &Weight) -> u64 {
    weight.stored.shape.iter().map(|&len| len as u64).product()
}

fn open_checkpoint(source: &dyn Source, folder: &Path) -> Result<(Config, StoredTensors)> {
    if !folder.join("config.json").exists() {
        return Err(not_found(format!("{} has no config.json; for a GGUF model, pass the file", folder.display())));
    }
    let checkpoint::ConfigFile { architecture, config, is_tied } = checkpoint::read_config(folder)?;
    let mut tensors = checkpoint::read_tensors(source, folder, &architecture.checkpoint)?;
    if is_tied {
        // A writer stores shared weights under either name, or under both. If they differ, `transformers` uses both.
        if let Some(output) = tensors.remove(OUTPUT) {
            match tensors.get(EMBEDDINGS) {
                None => tensors.insert(EMBEDDINGS.to_owned(), output),
                Some(embeddings) if output.differs_from(embeddings) => tensors.insert(OUTPUT.to_owned(), output),
                Some(_) => None,
            };
        }
    } else if !tensors.contains_key(OUTPUT) && !config.is_encoder {
        return Err(
            invalid_model("lm_head.weight is missing, and tie_word_embeddings is not set").context(folder.display())
        );
    }
    Ok((config, tensors))
}
