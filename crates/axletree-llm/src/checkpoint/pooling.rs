//! Reads the steps that `sentence-transformers` runs after a checkpoint's model.

use std::path::Path;

use axletree_core::Result;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::errors::unsupported;
use crate::files::{read_json, read_optional_json};
use crate::pooling::{Method, Pooling};

const MODULES: &str = "modules.json";

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

#[derive(Default, Deserialize)]
struct Settings {
    max_seq_length: Option<usize>,
}

pub(crate) fn read_pooling(folder: &Path, is_encoder: bool) -> Result<Pooling> {
    let (mut method, mut normalizes) = (None, false);
    for Module { path, class } in read_optional_json::<Vec<Module>>(&folder.join(MODULES))? {
        match class.rsplit('.').next() {
            Some("Transformer") => {}
            Some("Pooling") => method = Some(read_method(&folder.join(path).join("config.json"))?),
            Some("Normalize") => normalizes = true,
            _ => return Err(unsupported(format!("{MODULES} names the module {class:?}, which is not supported"))),
        }
    }
    let Settings { max_seq_length } = read_optional_json(&folder.join("sentence_bert_config.json"))?;
    let method = method.unwrap_or_else(|| Method::guess(is_encoder, MODULES));
    Ok(Pooling { method, normalizes, max_len: max_seq_length })
}

/// Older files have a flag for each method, and newer ones its name.
fn read_method(path: &Path) -> Result<Method> {
    let keys: Map<String, Value> = read_json(path)?;
    let flagged =
        keys.iter().filter(|(_, value)| **value == true).filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    match Vec::from_iter(flagged.chain(keys.get("pooling_mode").and_then(Value::as_str)))[..] {
        ["mean" | "mean_tokens"] => Ok(Method::Mean),
        ["cls" | "cls_token"] => Ok(Method::First),
        ["lasttoken"] => Ok(Method::Last),
        ref modes => {
            let message = format!("the pooling is {modes:?}; one of mean, cls and lasttoken works");
            Err(unsupported(message).context(path.display()))
        }
    }
}
