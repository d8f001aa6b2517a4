//! One sequence of tokens, with its KV cache.

use std::fmt;
use std::ops::Range;

use axletree_core::{Cancel, Error, ErrorKind, Event, Result, RunOptions, Session, Value};

use crate::Model;
use crate::errors::{invalid_input, invalid_model};
use crate::graph::Inputs;
use crate::inventory::KV_PADDING;
use crate::weights::OUTPUT_BIAS;

/// F16 bit patterns of the mask.
const VISIBLE: u16 = 0;
const HIDDEN: u16 = 0xFC00;

/// A sequence of tokens that a [`Model`] has seen. It keeps the model alive, and can move between threads.
pub struct Context {
    model: Model,
    session: Session,
    inputs: Inputs,
    logits_output: Value,
    run_options: RunOptions,
    tokens: Vec<u32>,
    /// Whether a logit may be minus infinity. Only a bias can mean that.
    may_mask: bool,
    /// These three are kept so that a step allocates nothing.
    counting: Vec<i32>,
    mask: Vec<u16>,
    logits: Vec<f32>,
}

impl Context {
    pub(crate) fn new(model: Model) -> Result<Context> {
        let placement = model.placement();
        let inventory = placement.inventory();
        let (mut plan, inputs, logits_output) = placement.plan()?;
        let caches = placement.allocate(inventory.weight_count()..inventory.items.len())?;
        for (&value, tensor) in inputs.stored.iter().zip(model.weights().iter().chain(&caches)) {
            plan.bind(value, tensor)?;
        }
        let options = placement.options();
        Ok(Context {
            session: plan.start()?,
            inputs,
            logits_output,
            run_options: RunOptions::new().threads(options.threads).cancel(options.cancel.clone()),
            tokens: reserved(inventory.context_len)?,
            may_mask: inventory.file.weights().iter().any(|weight| weight.name == OUTPUT_BIAS),
            counting: (0..inventory.context_len as i32).collect(),
            mask: reserved(inventory.cache_len() * inventory.batch_len)?,
            logits: reserved(inventory.file.vocabulary_len() * inventory.logit_rows)?,
            model,
        })
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The most tokens that it can hold.
    pub fn capacity(&self) -> usize {
        self.model.placement().inventory().context_len
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
    }

    /// Appends `tokens`, and returns the logits for the token after them. After an error, none has been appended.
    /// Logits that are not finite, or are all masked, are an error.
    pub fn eval(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        self.eval_each(tokens, tokens.len().saturating_sub(1), |_, _| {})?;
        Ok(&self.logits)
    }

    /// Like [`Context::eval`], but calls `visit` with the index and the logits of each token from index `first` on.
    /// [`ModelOptions::logit_rows`](crate::ModelOptions::logit_rows) makes this faster.
    pub fn eval_each(&mut self, tokens: &[u32], first: usize, mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        let may_mask = self.may_mask;
        self.append(tokens, first, |index, logits| check_logits(logits, may_mask).map(|()| visit(index, logits)))
    }

    /// Sets the CPU threads; 0 lets the backend choose.
    pub fn set_threads(&mut self, threads: usize) {
        self.run_options = self.run_options.clone().threads(threads);
    }

    /// Stops its runs when this fires, in place of the model's token.
    pub fn set_cancel(&mut self, cancel: Cancel) {
        self.run_options = self.run_options.clone().cancel(cancel);
    }

    /// Starts or stops timing each op and copy.
    pub fn set_profiling(&mut self, on: bool) {
        self.session.set_profiling(on);
    }

    /// What was timed since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.session.take_events()
    }

    /// Like [`Context::eval`], but leaves it to [`Context::last_logits`] to check them.
    pub(crate) fn advance(&mut self, tokens: &[u32]) -> Result<()> {
        self.append(tokens, tokens.len().saturating_sub(1), |_, _| Ok(()))
    }

    pub(crate) fn last_logits(&self) -> Result<&[f32]> {
        check_logits(&self.logits, self.may_mask).map(|()| &*self.logits)
    }

    fn append(&mut self, tokens: &[u32], first: usize, visit: impl FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        self.check(tokens)?;
        let before = self.tokens.len();
        self.run_batches(tokens, first, visit).inspect_err(|_| self.tokens.truncate(before))
    }

    fn check(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary_len = self.model.file().vocabulary_len();
        if tokens.is_empty() {
            return Err(invalid_input("the prompt is empty"));
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary_len) {
            return Err(invalid_input(format!("token {token} is outside the vocabulary of {vocabulary_len}")));
        }
        self.model.placement().check_prompt_len(self.tokens.len() + tokens.len())
    }

    fn run_batches(
        &mut self,
        tokens: &[u32],
        first: usize,
        mut visit: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let vocabulary_len = self.model.file().vocabulary_len();
        let (batch_len, logit_rows) = (self.inputs.batch_len.bound(), self.inputs.logit_rows.bound());
        let mut start = 0;
        while start < tokens.len() {
            let first = first.max(start);
            let end = tokens.len().min(start + batch_len).min(first.saturating_add(logit_rows));
            self.run_batch(&tokens[start..end], first.min(end) - start..end - start)?;
            self.logits
                .chunks_exact(vocabulary_len)
                .enumerate()
                .try_for_each(|(row, logits)| visit(first + row, logits))?;
            start = end;
        }
        Ok(())
    }

    fn run_batch(&mut self, batch: &[u32], output_rows: Range<usize>) -> Result<()> {
        let positions = self.tokens.len()..self.tokens.len() + batch.len();
        let kv_len = positions.end.next_multiple_of(KV_PADDING);
        self.fill_mask(positions.clone(), kv_len);
        self.logits.resize(output_rows.len() * self.model.file().vocabulary_len(), 0.0);

        let Context { session, inputs, .. } = self;
        session.resize(&[
            (inputs.batch_len, batch.len()),
            (inputs.kv_len, kv_len),
            (inputs.logit_rows, output_rows.len()),
        ])?;
        session.write(inputs.tokens, batch)?;
        session.write(inputs.positions, &self.counting[positions])?;
        session.write(inputs.output_rows, &self.counting[output_rows])?;
        session.write(inputs.mask, &self.mask)?;
        for (input, values) in inputs.rope_factors.iter().chain(&inputs.hadamard) {
            session.write(*input, values)?;
        }
        session.run(&self.run_options)?;
        session.read(self.logits_output, &mut self.logits)?;
        self.tokens.extend_from_slice(batch);
        Ok(())
    }

    fn fill_mask(&mut self, positions: Range<usize>, kv_len: usize) {
        let window = self.model.file().config().sliding_window.unwrap_or(usize::MAX);
        self.mask.clear();
        self.mask.resize(positions.len() * kv_len, HIDDEN);
        for (row, position) in self.mask.chunks_exact_mut(kv_len).zip(positions) {
            row[(position + 1).saturating_sub(window)..=position].fill(VISIBLE);
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, capacity) = (self.tokens.len(), self.capacity());
        f.debug_struct("Context").field("len", &len).field("capacity", &capacity).finish_non_exhaustive()
    }
}

fn check_logits(logits: &[f32], may_mask: bool) -> Result<()> {
    // A fold has no early exit, so it compiles to SIMD.
    if logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
        return Ok(());
    }
    let fault = match logits.iter().find(|logit| !(logit.is_finite() || may_mask && **logit == f32::NEG_INFINITY)) {
        Some(logit) => format!("is not a number (a logit is {logit})"),
        None if logits.iter().any(|logit| logit.is_finite()) => return Ok(()),
        None => "masks every token".to_owned(),
    };
    Err(invalid_model(format!("the model's output {fault}; its file may be damaged")))
}

fn reserved<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        let bytes = len.saturating_mul(size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, format!("no room for {bytes} bytes; use a smaller context or batch"))
    })?;
    Ok(values)
}
