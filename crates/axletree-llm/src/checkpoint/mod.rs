//! Hugging Face checkpoints: a folder with `config.json`, safetensors weights and `tokenizer.json`.

mod config;
mod names;
mod pipeline;
mod pooling;
mod rope;
mod sampling;
mod tensors;
mod tokenizer_config;
mod vocabulary;

pub(crate) use config::{ConfigFile, read_config};
pub(crate) use pooling::read_pooling;
pub(crate) use sampling::read_sampling;
#[cfg(feature = "hub")]
pub(crate) use tensors::header_continues_past;
pub(crate) use tensors::{read_file, read_folder, read_tensors, unsupported_type};
pub(crate) use vocabulary::read_tokenizer;
