//! Finds a checkpoint's tensors, and gives them their GGUF names.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use axletree_core::Result;
use axletree_quant::DType;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::errors::{invalid_model, not_found, unsupported};
use crate::files::{Entries, SmallJson, Source, TensorFile, cut_off, identify, read_json};
use crate::stored::{StoredTensor, StoredTensors};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// A file starts with the length of its header, in this many bytes.
const PREFIX_BYTES: usize = 8;
const MAX_HEADER_BYTES: u64 = 16 << 20;
const MAX_TENSORS: usize = 1 << 20;

const MODEL_NAMES: [(&str, &str); 3] = [("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")];
const LAYER_NAMES: [(&str, &str); 11] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

#[derive(Deserialize)]
struct Index {
    weight_map: Entries<IgnoredAny, String, MAX_TENSORS>,
}

pub(crate) fn read_tensors(source: &dyn Source, folder: &Path) -> Result<StoredTensors> {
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
        let file = Arc::new(source.open(&folder.join(name))?);
        collect(&file, &mut tensors).map_err(|error| error.context(file.path().display()))?;
    }
    Ok(tensors)
}

fn collect(file: &Arc<TensorFile>, tensors: &mut StoredTensors) -> Result<()> {
    let (header_end, header) = read_header(file)?;
    // Older checkpoints store the rope's frequencies, which follow from the configuration.
    for (name, info) in header.tensors().into_iter().filter(|(name, _)| !name.ends_with("rotary_emb.inv_freq")) {
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => return Err(unsupported(format!("tensor {name} has type {other}; F32, F16 and BF16 work"))),
        };
        let tensor = StoredTensor::in_file(dtype, info.shape.clone(), file, header_end + info.data_offsets.0);
        tensors.insert(gguf_name(&name).unwrap_or(name), tensor);
    }
    Ok(())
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

fn gguf_name(name: &str) -> Option<String> {
    let (module, suffix) = name.strip_prefix("model.").unwrap_or(name).rsplit_once('.')?;
    let translate = |names: &[(&str, &'static str)], module| Some(names.iter().find(|(from, _)| *from == module)?.1);
    match module.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, module)) => Some(format!("blk.{layer}.{}.{suffix}", translate(&LAYER_NAMES, module)?)),
        None => Some(format!("{}.{suffix}", translate(&MODEL_NAMES, module)?)),
    }
}
