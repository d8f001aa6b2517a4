//! Opens a GGUF model, which may be spread over several files.

use std::path::Path;
use std::sync::Arc;

use axletree_core::{Error, ErrorKind, Result};

use super::header::Header;
use super::tensors;
use crate::errors::{invalid_model, not_found};
use crate::files::MappedFile;
use crate::stored::StoredTensors;

/// A file name of the form `stem-00001-of-00003.gguf`.
pub(crate) struct ShardName<'a> {
    stem: &'a str,
    count: usize,
}

impl<'a> ShardName<'a> {
    pub(crate) fn parse(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let digits = |text: &str| text.parse::<usize>().ok().filter(|&value| text.len() == 5 && value > 0);
        digits(number)?;
        Some(ShardName { stem, count: digits(count)? })
    }

    /// The names of all shards, in order.
    pub(crate) fn all(&self) -> impl Iterator<Item = String> {
        (1..=self.count).map(|number| format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count))
    }
}

/// The file with the model's metadata, and the tensors of all shards. `path` may be any of them.
pub(crate) fn open(path: &Path) -> Result<(Arc<MappedFile>, StoredTensors)> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut tensors = StoredTensors::new();
    let given = Shard::open(path, &mut tensors)?;
    if given.count <= 1 {
        return Ok((given.file, tensors));
    }
    let names = ShardName::parse(&name).filter(|names| names.count == given.count).ok_or_else(|| {
        let count = given.count;
        let message = format!("this is one of {count} shards; name them like model-00001-of-{count:05}.gguf");
        invalid_model(message).context(path.display())
    })?;

    tensors.clear();
    let mut first = given.file;
    for (index, name) in names.all().enumerate() {
        let path = path.with_file_name(name);
        if !path.exists() {
            let (number, count) = (index + 1, given.count);
            return Err(not_found(format!("shard {number} of {count} is missing: {}", path.display())));
        }
        let shard = Shard::open(&path, &mut tensors)?;
        if (shard.index, shard.count) != (index, given.count) {
            let message = format!("despite its name this is shard {} of {}", shard.index + 1, shard.count.max(1));
            return Err(invalid_model(message).context(path.display()));
        }
        if index == 0 {
            first = shard.file;
        }
    }
    Ok((first, tensors))
}

struct Shard {
    file: Arc<MappedFile>,
    index: usize,
    count: usize,
}

impl Shard {
    fn open(path: &Path, tensors: &mut StoredTensors) -> Result<Self> {
        let file = Arc::new(MappedFile::open(path)?);
        let mut read = || {
            let header = Header::parse(file.bytes())?;
            tensors::collect(&file, &header, tensors)?;
            let index = header.metadata.get("split.no")?.unwrap_or(0);
            Ok(Shard { file: file.clone(), index, count: header.metadata.get("split.count")?.unwrap_or(0) })
        };
        read().map_err(|error| with_joining_hint(path, error).context(path.display()))
    }
}

/// Large files are also shared as plain pieces, with names like `model.gguf.part1of2` and `model.gguf-split-a`.
fn with_joining_hint(path: &Path, error: Error) -> Error {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_piece = [".part", "-part", "_part", "-split-", ".gguf.0", ".gguf.a"].iter().any(|mark| name.contains(mark));
    if is_piece && error.kind() == ErrorKind::InvalidModel {
        invalid_model(format!(
            "{error}. Its name suggests one piece of a file: join the pieces in order, as with `cat`"
        ))
    } else {
        error
    }
}
