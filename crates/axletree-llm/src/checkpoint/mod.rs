//! Hugging Face checkpoints: a folder with `config.json`, safetensors weights and `tokenizer.json`.

mod config;
mod pipeline;
mod sampling;
mod tensors;
mod tokenizer_config;
mod vocabulary;

pub(crate) use config::read_config;
pub(crate) use sampling::read_sampling;
#[cfg(feature = "hub")]
pub(crate) use tensors::header_continues_past;
pub(crate) use tensors::read_tensors;
pub(crate) use vocabulary::read_tokenizer;
