//! The JSON files of a checkpoint. An error names the file and the key.

use std::path::Path;

use axletree_core::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{identify, read_text_within};
use crate::errors::invalid_model;

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_json_text(path)?).map_err(|error| error.context(path.display()))
}

pub(crate) fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}

pub(crate) fn read_json_text(path: &Path) -> Result<String> {
    // Only these files list tokens or tensors. Read them into `bounded` types, never into a `Value`.
    let is_long = ["tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"]
        .iter()
        .any(|name| path.ends_with(name));
    read_text_within(path, if is_long { 32 } else { 1 })
}

pub(crate) fn parse_json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| {
        if let Some(identity) = identify(text.as_bytes()).filter(|_| !text.trim_start().starts_with('{')) {
            return invalid_model(identity);
        }
        // Tracking the key allocates for each one, so only a second pass does it.
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(text)) {
            Err(located) if error.is_data() => invalid_model(located),
            _ => invalid_model(error),
        }
    })
}

pub(crate) fn from_json_value<T: DeserializeOwned>(value: &serde_json::Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(invalid_model)
}
