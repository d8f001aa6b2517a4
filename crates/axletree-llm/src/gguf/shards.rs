//! Opens a GGUF model, which may be spread over several files.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;

use axletree_core::{Error, ErrorKind, Result};

use super::header::Header;
use super::tensors;
use crate::errors::{invalid_model, not_found};
use crate::files::{Source, TensorFile};
use crate::stored::StoredTensors;

/// A file name of the form `stem-00001-of-00003.gguf`. The stem need not be UTF-8.
struct ShardName<'a> {
    stem: &'a OsStr,
    count: usize,
}

impl<'a> ShardName<'a> {
    fn parse(name: &'a OsStr) -> Option<Self> {
        let bytes = name.as_encoded_bytes();
        let (stem, suffix) = bytes.split_at(bytes.len().checked_sub("-00001-of-00003.gguf".len())?);
        let (number, count) =
            str::from_utf8(suffix).ok()?.strip_prefix('-')?.strip_suffix(".gguf")?.split_once("-of-")?;
        let digits = |text: &str| text.parse::<usize>().ok().filter(|&value| text.len() == 5 && value > 0);
        digits(number)?;
        // SAFETY: these are the bytes of an `OsStr`, cut just before a UTF-8 substring that is not empty.
        let stem = unsafe { OsStr::from_encoded_bytes_unchecked(stem) };
        Some(ShardName { stem, count: digits(count)? })
    }

    /// The names of all shards, in order.
    fn all(&self) -> impl Iterator<Item = OsString> {
        (1..=self.count)
            .map(|number| OsString::from_iter([self.stem, format!("-{number:05}-of-{:05}.gguf", self.count).as_ref()]))
    }
}

/// The file with the model's metadata, and the tensors of all shards. `path` may be any of them.
pub(crate) fn open(source: &dyn Source, path: &Path) -> Result<(Arc<TensorFile>, StoredTensors)> {
    let name = path.file_name().unwrap_or_default();
    let mut tensors = StoredTensors::new();
    let given = Shard::open(source, path, &mut tensors)?;
    if given.count <= 1 {
        return Ok((given.file, tensors));
    }
    let names = ShardName::parse(name).filter(|names| names.count == given.count).ok_or_else(|| {
        let count = given.count;
        let message = format!("this is one of {count} shards; name them like model-00001-of-{count:05}.gguf");
        invalid_model(message).context(path.display())
    })?;

    tensors.clear();
    let mut first = given.file;
    for (index, name) in names.all().enumerate() {
        let path = path.with_file_name(name);
        if !source.has(&path) {
            let (number, count) = (index + 1, given.count);
            return Err(not_found(format!("shard {number} of {count} is missing: {}", path.display())));
        }
        let shard = Shard::open(source, &path, &mut tensors)?;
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
    file: Arc<TensorFile>,
    index: usize,
    count: usize,
}

impl Shard {
    fn open(source: &dyn Source, path: &Path, tensors: &mut StoredTensors) -> Result<Self> {
        let file = Arc::new(source.open(path)?);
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
