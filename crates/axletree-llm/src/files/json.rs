//! The JSON files of a checkpoint.

use std::path::Path;

use axletree_core::Result;
use serde::de::DeserializeOwned;

use super::{identify, read_text_within};
use crate::errors::invalid_model;

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    // Only these files list tokens or tensors.
    let is_long = ["tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"]
        .iter()
        .any(|name| path.ends_with(name));
    let text = read_text_within(path, if is_long { 32 } else { 1 })?;
    serde_json::from_str(&text).map_err(|error| {
        let identity = identify(text.as_bytes()).filter(|_| !text.trim_start().starts_with('{'));
        invalid_model(identity.map_or_else(|| error.to_string(), str::to_owned)).context(path.display())
    })
}

pub(crate) fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}
