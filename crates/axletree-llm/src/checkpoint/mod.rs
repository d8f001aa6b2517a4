//! Hugging Face checkpoints: a folder with `config.json`, safetensors weights and `tokenizer.json`.

mod config;
mod tensors;
mod vocabulary;

pub(crate) use config::read_config;
pub(crate) use tensors::read_tensors;
pub(crate) use vocabulary::read_vocabulary;
