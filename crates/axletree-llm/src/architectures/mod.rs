//! One file for each family of models: its layers, and how its checkpoints differ from Llama's.

mod bert;
mod gemma3;
mod gpt_oss;
mod llama;
mod phi3;
mod qwen;
mod qwen35;
mod smollm3;

use axletree_core::{Error, Result};
pub(crate) use llama::LLAMA;

use crate::config::Config;
use crate::errors::unsupported;
use crate::hyperparameters::Hyperparameters;
use crate::stored::StoredTensors;

static ALL: [&Architecture; 11] = [
    &bert::BERT,
    &gemma3::GEMMA3,
    &gpt_oss::GPT_OSS,
    &LLAMA,
    &phi3::PHI3,
    &qwen::QWEN2,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen35::QWEN35,
    &qwen35::QWEN35_MOE,
    &smollm3::SMOLLM3,
];

pub(crate) struct Architecture {
    /// GGUF's.
    pub(crate) name: &'static str,
    /// Whether its GGUF files have Q and K reordered, so that the rope turns neighbours.
    pub(crate) permutes_rope: bool,
    pub(crate) describe: fn(&Hyperparameters<'_>) -> Result<Config>,
    pub(crate) checkpoint: Checkpoint,
}

pub(crate) struct Checkpoint {
    /// Each `model_type`, with the JSON of what `transformers` assumes for keys that are left out.
    pub(crate) model_types: &'static [(&'static str, &'static str)],
    /// The keys and values in `config.json` that it implements, of those that would otherwise be refused.
    pub(crate) features: &'static [&'static str],
    /// Its names for tensors, where they are not Llama's, with their GGUF names. A `*` stands for an expert's number.
    pub(crate) names: &'static [(&'static str, &'static str)],
    /// Brings the renamed tensors into GGUF's form.
    pub(crate) convert: fn(&mut StoredTensors) -> Result<()>,
}

impl Checkpoint {
    const LIKE_LLAMA: Checkpoint = Checkpoint { model_types: &[], features: &[], names: &[], convert: |_| Ok(()) };
}

impl Architecture {
    pub(crate) fn from_gguf(name: &str) -> Result<&'static Architecture> {
        let found = ALL.into_iter().find(|architecture| architecture.name == name);
        found.ok_or_else(|| unknown("general.architecture", name, ALL.map(|architecture| architecture.name)))
    }

    /// Also gives that type's defaults.
    pub(crate) fn from_model_type(name: &str) -> Result<(&'static Architecture, &'static str)> {
        let types = || ALL.into_iter().flat_map(|own| own.checkpoint.model_types.iter().map(move |entry| (own, entry)));
        let found = types().find_map(|(own, &(model_type, defaults))| (model_type == name).then_some((own, defaults)));
        found.ok_or_else(|| unknown("model_type", name, types().map(|(_, entry)| entry.0)))
    }
}

fn unknown(key: &str, name: &str, known: impl IntoIterator<Item = &'static str>) -> Error {
    let known = Vec::from_iter(known).join(", ");
    unsupported(format!("{key} is {name:?}, an architecture that is not supported; these are: {known}"))
}

/// Some checkpoints store a norm's gain less one.
fn add_one_to_gains(tensors: &mut StoredTensors, except: Option<&str>) {
    for (name, tensor) in tensors {
        if name.ends_with("norm.weight") && except.is_none_or(|except| !name.contains(except)) {
            *tensor = tensor.map_values(|gain| gain + 1.0);
        }
    }
}
