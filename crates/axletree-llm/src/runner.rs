//! Runs batches of tokens through a model and its cache, for a context or a pool.

use axletree_core::{Cancel, Result, RunOptions, Session, Value};

use crate::Model;
use crate::batch::{Batch, Spans, reserved};
use crate::cache::Cache;
use crate::config::Mixer;
use crate::errors::{invalid_input, invalid_model, unsupported};
use crate::graph::Inputs;
use crate::inventory::Inventory;
use crate::weights::OUTPUT_BIAS;

pub(crate) struct Runner {
    pub(crate) model: Model,
    pub(crate) cache: Cache,
    pub(crate) session: Session,
    options: RunOptions,
    inputs: Inputs,
    output: Value,
    batch: Batch,
    /// A row for each output of the last run.
    logits: Vec<f32>,
    /// Whether a logit may be minus infinity. Only a bias can mean that.
    may_mask: bool,
}

impl Runner {
    pub(crate) fn new(model: Model) -> Result<Runner> {
        let inventory = model.placement().inventory();
        if inventory.embeds {
            let remedy = if inventory.file.config().is_encoder { "is an encoder" } else { "was loaded for embeddings" };
            return Err(unsupported(format!("this model {remedy}, so it can embed text but not generate any")));
        }
        let caches = model.placement().allocate(inventory.weight_count()..inventory.items.len())?;
        let (session, inputs, output) = model.start(&caches)?;
        let layers = inventory.file.config().layers.iter().zip(caches.chunks(2));
        let states = layers.filter(|(layer, _)| matches!(layer.mixer, Mixer::DeltaNet(_))).flat_map(|(_, pair)| pair);
        Ok(Runner {
            cache: Cache::new(inventory.slots(), &inventory.tracks, states.cloned().collect()),
            session,
            options: model.run_options(),
            inputs,
            output,
            batch: Batch::new(inventory)?,
            logits: reserved(inventory.output_len())?,
            may_mask: inventory.file.weights().iter().any(|weight| weight.name == OUTPUT_BIAS),
            model,
        })
    }

    pub(crate) fn inventory(&self) -> &Inventory {
        self.model.placement().inventory()
    }

    pub(crate) fn set_threads(&mut self, threads: usize) {
        self.options = self.options.clone().threads(threads);
    }

    pub(crate) fn set_cancel(&mut self, cancel: Cancel) {
        self.options = self.options.clone().cancel(cancel);
    }

    /// Refuses tokens that cannot follow `len` others.
    pub(crate) fn check(&self, len: usize, tokens: &[u32]) -> Result<()> {
        let vocabulary_len = self.model.file().vocabulary_len();
        if tokens.is_empty() {
            return Err(invalid_input("the prompt is empty"));
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary_len) {
            return Err(invalid_input(format!("token {token} is outside the vocabulary of {vocabulary_len}")));
        }
        self.model.placement().check_prompt_len(len + tokens.len())
    }

    /// Each span must start where its sequence ends in the cache, and there must be room for all. After an error the
    /// cache holds none of them, and perhaps less than before.
    pub(crate) fn run(&mut self, spans: Spans<'_>) -> Result<()> {
        let result = self.try_run(spans);
        for span in spans.all() {
            if result.is_ok() { self.cache.trim(span.slot) } else { self.cache.rewind(span.slot, span.start) }
        }
        result
    }

    fn try_run(&mut self, spans: Spans<'_>) -> Result<()> {
        spans.all().try_for_each(|span| self.cache.extend(span.slot, span.tokens.len()))?;
        self.batch.lay_out(spans, self.model.placement().inventory());
        self.batch.write(spans, &self.cache, &self.inputs, &mut self.session)?;
        self.session.run(&self.options)?;
        self.logits
            .resize(spans.all().map(|span| span.outputs).sum::<usize>() * self.model.file().vocabulary_len(), 0.0);
        self.session.read(self.output, &mut self.logits)
    }

    /// The last run's output with this index. Logits that are not finite, or are all masked, are an error.
    pub(crate) fn logits(&self, output: usize) -> Result<&[f32]> {
        let logits = self.unchecked_logits(output);
        // A fold has no early exit, so it compiles to SIMD.
        if logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
            return Ok(logits);
        }
        let is_sound = |logit: f32| logit.is_finite() || self.may_mask && logit == f32::NEG_INFINITY;
        let fault = match logits.iter().find(|&&logit| !is_sound(logit)) {
            Some(logit) => format!("is not a number (a logit is {logit})"),
            None if logits.iter().any(|logit| logit.is_finite()) => return Ok(logits),
            None => "masks every token".to_owned(),
        };
        Err(invalid_model(format!("the model's output {fault}; its file may be damaged")))
    }

    pub(crate) fn unchecked_logits(&self, output: usize) -> &[f32] {
        let len = self.model.file().vocabulary_len();
        &self.logits[output * len..][..len]
    }
}
