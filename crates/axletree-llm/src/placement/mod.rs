//! Decides where a model's parts go, before any weight is read.
//!
//! `request` resolves the user's choices, `assign` gives layers to devices with `balance`, and `fit` repeats that until
//! the graph's own memory fits too.

mod advice;
mod arrangement;
mod assign;
mod balance;
mod capacity;
mod fit;
mod request;
mod trials;
mod usage;

use std::ops::Range;

use axletree_core::{Error, ErrorKind, Fallback, HostMemory, Plan, Registry, Result, Route, Tensor, Value};

pub use usage::DeviceUse;

use crate::config::FeedForward;
use crate::errors::invalid_input;
use crate::graph::{BatchShape, Inputs};
use crate::inventory::{Inventory, Item, KV_PADDING};
use crate::{Model, ModelFile, ModelOptions};
use arrangement::Arrangement;
use capacity::Capacities;
use fit::{Fit, Fitter};
use request::Request;

/// A model fitted to devices: where each part goes, what it costs, and why. Making one reads no weights.
#[derive(Clone, Debug)]
pub struct Placement {
    inventory: Inventory,
    options: ModelOptions,
    fit: Fit,
}

impl Placement {
    /// Fits the model's weights, one full context and the graph's working memory to the registry's devices.
    ///
    /// If the CPU's weights do not fit, they stay in the mapped file, with a notice, unless a budget or `strict`
    /// forbids it. If the rest cannot fit, the error is [`ErrorKind::OutOfMemory`], and gives the shortfall and what would fit.
    pub fn new(registry: &Registry, file: &ModelFile, options: &ModelOptions) -> Result<Placement> {
        let capacities = Capacities::new(registry, options)?;
        // Leaving a device out would change what the user's names and indices mean.
        let may_leave_out =
            !options.strict && options.devices.is_empty() && options.tensor_split.is_empty() && options.main_gpu == 0;
        loop {
            let failed = capacities.failures();
            let request = Request::new(registry, options, &failed)?;
            let attempt = |options: &ModelOptions| -> Result<Placement> {
                let inventory = Inventory::new(file, options)?;
                let fit = Fitter::new(&inventory, &request, &capacities, options)?.fit()?;
                Ok(Placement { inventory, options: options.clone(), fit })
            };
            match attempt(options) {
                Err(_) if may_leave_out && capacities.failures().len() > failed.len() => {}
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    let mapped = (options.repack && !options.strict).then(|| attempt(&options.clone().repack(false)));
                    if let Some(Ok(mut placement)) = mapped {
                        let notice = "the weights do not fit in memory, so they are read from the file as needed, which is slower";
                        placement.fit.notices.push(notice.to_owned());
                        return Ok(placement);
                    }
                    let remedy = remedy(&Inventory::new(file, options)?, options, attempt);
                    return Err(Error::new(error.kind(), format!("{error}; {remedy}")));
                }
                result => return result,
            }
        }
    }

    /// Allocates the weights and reads them.
    pub fn load(self) -> Result<Model> {
        Model::load(self)
    }

    /// The devices that are used, best first, with their layers and bytes.
    pub fn devices(&self) -> &[DeviceUse] {
        &self.fit.uses
    }

    /// The nodes that do not run where their layer is, each with the backend's reason.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fit.fallbacks
    }

    /// Sentences to show the user: whatever runs on a lesser device than they might expect, and why, and any choice
    /// of theirs that has no effect.
    pub fn notices(&self) -> &[String] {
        &self.fit.notices
    }

    /// The most tokens that a context holds.
    pub fn context_len(&self) -> usize {
        self.inventory.context_len
    }

    /// The most tokens in one run of the graph.
    pub fn batch_len(&self) -> usize {
        self.inventory.batch_len
    }

    /// The bytes of weights that every token must read: all but an embedding table that is only looked up, and the
    /// experts that it does not pick.
    pub fn weight_bytes_per_token(&self) -> u64 {
        let (weights, layers) =
            (&self.inventory.items[..self.inventory.weight_count()], &self.inventory.file.config().layers);
        let read = |item: &Item| match layers.get(item.unit - 1).map(|layer| layer.feed_forward) {
            Some(FeedForward::Experts(experts)) if item.name.contains("_exps.") => {
                item.layout.size() / experts.count * experts.used
            }
            _ => item.layout.size(),
        };
        weights.iter().filter(|item| item.unit > 0).map(|item| read(item) as u64).sum()
    }

    /// The runs and copies for a batch of `tokens` at the start of a context.
    pub fn route(&self, tokens: usize) -> Result<Route> {
        let (plan, inputs, _) = self.plan()?;
        let kv_len =
            if self.inventory.embeds { tokens } else { tokens.min(self.batch_len()).next_multiple_of(KV_PADDING) };
        let shape = BatchShape {
            singles: 0,
            prompt: tokens,
            logit_rows: 1,
            kv_lens: &vec![kv_len; self.inventory.tracks.len()],
        };
        plan.route(&Vec::from_iter(inputs.sizes(shape)))
    }

    /// Refuses a prompt that no context of this placement could hold.
    pub fn check_prompt_len(&self, tokens: usize) -> Result<()> {
        match self.context_len() {
            len if tokens > len => Err(invalid_input(format!(
                "the prompt has {tokens} tokens, but the context holds {len}; shorten it or raise the context size (-c)"
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    pub(crate) fn options(&self) -> &ModelOptions {
        &self.options
    }

    pub(crate) fn plan(&self) -> Result<(Plan, Inputs, Value)> {
        self.fit.arrangement.plan(&self.inventory)
    }

    pub(crate) fn is_mapped(&self, item: usize) -> bool {
        self.fit.arrangement.homes[item].maps(&self.inventory.items[item])
    }

    /// The memory of an item that its device does not allocate.
    fn host_memory(&self, item: usize) -> Result<Option<HostMemory>> {
        let (home, layout) = (&self.fit.arrangement.homes[item], &self.inventory.items[item].layout);
        match self.inventory.file.weights().get(item) {
            Some(weight) => self.is_mapped(item).then(|| weight.stored.mapped(home.memory(layout).padded_size(layout))),
            // The first token touches each head of a cache, which in huge pages would make all of it resident.
            None => home.is_host().then(|| HostMemory::sparse(layout.size())),
        }
        .transpose()
    }

    /// Allocates these items of the inventory, together where they share a kind of memory.
    pub(crate) fn allocate(&self, items: Range<usize>) -> Result<Vec<Tensor>> {
        let memories = self.fit.arrangement.memories(&self.inventory);
        let (mut left, mut tensors) = (Vec::new(), Vec::new());
        for item in items {
            match self.host_memory(item)? {
                Some(memory) => {
                    tensors.push((item, memories[item].import(memory)?.tensor(self.inventory.items[item].layout)?))
                }
                None => left.push(item),
            }
        }
        while let Some(memory) = left.first().map(|&item| &memories[item]) {
            let own: Vec<usize> = left.extract_if(.., |item| memories[*item] == *memory).collect();
            let layouts: Vec<_> = own.iter().map(|&item| self.inventory.items[item].layout).collect();
            tensors.extend(own.into_iter().zip(memory.tensors(&layouts)?));
        }
        tensors.sort_by_key(|&(item, _)| item);
        Ok(tensors.into_iter().map(|(_, tensor)| tensor).collect())
    }
}

/// What would fit, found by trying.
fn remedy(
    inventory: &Inventory,
    options: &ModelOptions,
    attempt: impl Fn(&ModelOptions) -> Result<Placement>,
) -> String {
    let mut remedies = Vec::new();
    if options.gpu_layers.is_some() || options.strict {
        let free_choice = attempt(&ModelOptions { gpu_layers: None, strict: false, ..options.clone() });
        let most = free_choice.map_or(0, |placement| placement.fit.offloaded_layers + 1);
        let layers = (0..most).rev().find(|&layers| attempt(&options.clone().gpu_layers(layers)).is_ok());
        remedies.extend(layers.map(|layers| format!("{layers} layers on GPUs (-ngl {layers})")));
    }
    let mut shorter =
        std::iter::successors(Some(inventory.context_len / 2), |len| Some(len / 2).filter(|&len| len >= 64));
    let len = shorter.find(|&len| len > 0 && attempt(&options.clone().context_len(len)).is_ok());
    remedies.extend(len.map(|len| format!("a context of {len} tokens (-c {len})")));
    if remedies.is_empty() {
        return "no context size would fit, so use a smaller model or quantization, or allow more memory".to_owned();
    }
    format!("what would fit: {}", remedies.join(", or "))
}
