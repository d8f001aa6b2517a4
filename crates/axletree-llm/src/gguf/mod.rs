//! GGUF files, versions 2 and 3.

mod config;
mod header;
mod metadata;
mod pooling;
mod pre_tokenizers;
mod reader;
mod sampling;
mod shards;
mod tensors;
mod vocabulary;

use std::path::Path;

use axletree_core::Result;

use crate::files::{Disk, Source};

pub(crate) use config::read_config;
pub(crate) use header::Header;
pub(crate) use metadata::Metadata;
pub(crate) use pooling::read_pooling;
pub(crate) use sampling::read_sampling;
pub(crate) use shards::open;
pub(crate) use vocabulary::read_vocabulary;

/// The metadata of a GGUF file as key and printable value, sorted by key. This works for a model that cannot be run.
pub fn gguf_metadata(path: impl AsRef<Path>) -> Result<Vec<(String, String)>> {
    let file = Disk.open(path.as_ref())?;
    let header = Header::parse(file.bytes()).map_err(|error| error.context(file.path().display()))?;
    Ok(header.metadata.entries().map(|(key, value)| (key.escape_debug().to_string(), value.to_string())).collect())
}
