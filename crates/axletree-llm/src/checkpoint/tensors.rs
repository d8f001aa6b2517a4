//! Finds a checkpoint's tensors in its safetensors files.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use axletree_core::{Error, Result};
use axletree_quant::DType;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::names::{is_unused, rename};
use crate::architectures::Checkpoint;
use crate::errors::{invalid_model, not_found, unsupported};
use crate::files::{Entries, SmallJson, Source, TensorFile, cut_off, identify, read_json};
use crate::stored::{StoredTensor, StoredTensors};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// A file starts with the length of its header, in this many bytes.
const PREFIX_BYTES: usize = 8;
const MAX_HEADER_BYTES: u64 = 16 << 20;
const MAX_TENSORS: usize = 1 << 20;

#[derive(Deserialize)]
struct Index {
    weight_map: Entries<IgnoredAny, String, MAX_TENSORS>,
}

/// A model's tensors, in GGUF's names and form.
pub(crate) fn read_tensors(source: &dyn Source, folder: &Path, checkpoint: &Checkpoint) -> Result<StoredTensors> {
    let tensors = read_folder(source, folder, |name| !is_unused(name))?;
    let is_mxfp4 = |name: &str| name.ends_with("_blocks") || name.ends_with("_scales");
    if let Some((name, tensor)) = tensors.iter().find(|(name, tensor)| tensor.dtype.is_integer() && !is_mxfp4(name)) {
        let dtype = if tensor.is_bytes { "U8" } else { tensor.dtype.name() };
        return Err(unsupported_type(name, dtype).context(folder.display()));
    }
    let convert = |mut tensors| (checkpoint.convert)(&mut tensors).map(|()| tensors);
    rename(tensors, checkpoint).and_then(convert).map_err(|error| error.context(folder.display()))
}

pub(crate) fn read_folder(source: &dyn Source, folder: &Path, is_wanted: fn(&str) -> bool) -> Result<StoredTensors> {
    let names: BTreeSet<String> = if source.has(&folder.join(SINGLE_FILE)) {
        [SINGLE_FILE.to_owned()].into()
    } else if folder.join(INDEX_FILE).exists() {
        read_json::<Index>(&folder.join(INDEX_FILE))?.weight_map.0.into_iter().map(|(_, file)| file).collect()
    } else {
        return Err(not_found(format!("{} has neither {SINGLE_FILE} nor {INDEX_FILE}", folder.display())));
    };
    let mut tensors = StoredTensors::new();
    for name in names {
        if Path::new(&name).file_name().is_none_or(|file_name| file_name != name.as_str()) {
            return Err(invalid_model(format!("{INDEX_FILE} names {name:?}, which is outside its folder")));
        }
        tensors.append(&mut read_file(source.open(&folder.join(name))?, is_wanted)?);
    }
    Ok(tensors)
}

pub(crate) fn read_file(file: TensorFile, is_wanted: fn(&str) -> bool) -> Result<StoredTensors> {
    let file = Arc::new(file);
    let in_file = |error: Error| error.context(file.path().display());
    let (header_end, header) = read_header(&file).map_err(in_file)?;
    let tensor = |(name, info): (String, &TensorInfo)| {
        let start = header_end + info.data_offsets.0;
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::I64 => DType::I64,
            Dtype::I32 => DType::I32,
            Dtype::U8 => return Ok((name, StoredTensor::bytes_in_file(info.shape.clone(), &file, start))),
            other => return Err(in_file(unsupported_type(&name, other))),
        };
        Ok((name, StoredTensor::in_file(dtype, info.shape.clone(), &file, start)))
    };
    header.tensors().into_iter().filter(|(name, _)| is_wanted(name)).map(tensor).collect()
}

pub(crate) fn unsupported_type(name: &str, dtype: impl Display) -> Error {
    unsupported(format!("tensor {name} has type {dtype}; F32, F16 and BF16 work"))
}

/// Where the header ends, by the length that the file starts with.
fn header_end(bytes: &[u8]) -> Result<usize> {
    let Some((prefix, _)) = bytes.split_first_chunk().filter(|(_, rest)| rest.starts_with(b"{")) else {
        return Err(invalid_model(identify(bytes).unwrap_or("this is not a safetensors file")));
    };
    match u64::from_le_bytes(*prefix) {
        len @ ..=MAX_HEADER_BYTES => Ok(PREFIX_BYTES + len as usize),
        len => Err(invalid_model(format!("the header has {len} bytes, above the limit of {MAX_HEADER_BYTES}"))),
    }
}

/// Whether `start` begins a header that goes on past it.
#[cfg(feature = "hub")]
pub(crate) fn header_continues_past(start: &[u8]) -> bool {
    header_end(start).is_ok_and(|end| end > start.len())
}

fn read_header(file: &TensorFile) -> Result<(usize, Metadata)> {
    let end = header_end(file.bytes())?;
    let json = file.bytes().get(PREFIX_BYTES..end).ok_or_else(|| cut_off("header", file.len(), end as u128))?;
    let header =
        parse_header(json).map_err(|error| invalid_model(format!("the safetensors file is damaged: {error}")))?;
    let needed = end as u128 + header.data_len() as u128;
    if needed < file.bytes().len() as u128 {
        return Err(invalid_model(format!("the safetensors file is damaged: it goes on past its {needed} bytes")));
    }
    if needed > file.len().into() { Err(cut_off("data", file.len(), needed)) } else { Ok((end, header)) }
}

/// `Metadata` can deserialize itself, but first copies whatever the header holds, at forty times its size.
fn parse_header(json: &[u8]) -> Result<Metadata> {
    let Entries::<String, Entry, MAX_TENSORS>(entries) = serde_json::from_slice(json).map_err(invalid_model)?;
    let tensor = |(name, Entry(info)): (String, Entry)| match info {
        Some(info) => Ok((name, info)),
        None => Err(invalid_model(format!("{name:?} is not a tensor with a known dtype, a shape and data_offsets"))),
    };
    let mut tensors: Vec<_> =
        entries.into_iter().filter(|(name, _)| name != "__metadata__").map(tensor).collect::<Result<_>>()?;
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    // This checks that the shapes and the offsets agree.
    Metadata::new(None, tensors).map_err(invalid_model)
}

#[derive(Deserialize)]
#[serde(from = "SmallJson")]
struct Entry(Option<TensorInfo>);

impl From<SmallJson> for Entry {
    fn from(json: SmallJson) -> Self {
        Entry(serde_json::from_value(json.0).ok())
    }
}
