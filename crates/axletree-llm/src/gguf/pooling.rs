//! Reads how a GGUF model pools. No key says whether to normalize, and llama.cpp does.

use axletree_core::Result;

use super::Header;
use crate::config::Config;
use crate::errors::unsupported;
use crate::pooling::{Method, Pooling};

pub(crate) fn read_pooling(header: &Header<'_>, config: &Config) -> Result<Pooling> {
    if let Some(dense) = header.tensors.iter().find(|tensor| tensor.name.starts_with("dense_")) {
        return Err(unsupported(format!("embedding through the projection {} is not supported", dense.name)));
    }
    let key = format!("{}.pooling_type", config.architecture);
    let method = match header.metadata.get::<i64>(&key)? {
        None | Some(-1 | 0) => Method::guess(config.is_encoder, &key),
        Some(1) => Method::Mean,
        Some(2) => Method::First,
        Some(3) => Method::Last,
        Some(other) => {
            return Err(unsupported(format!(
                "{key} is {other}; mean (1), CLS (2) and last (3) work, but not reranking"
            )));
        }
    };
    Ok(Pooling { method, normalizes: true, max_len: None })
}
