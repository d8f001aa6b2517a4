//! One sequence of tokens, with a cache of its own.

use std::fmt;

use axletree_core::{Cancel, Event, Result};

use crate::Model;
use crate::batch::{Span, Spans, reserved};
use crate::runner::Runner;

/// The cache's slots: the sequence, and a start of it that is kept in case the layers forget the way back.
const MAIN: usize = 0;
const CHECKPOINT: usize = 1;
/// A chat's next prompt often departs from this one in its last few tokens, where a template opens the thinking.
const UNSETTLED_TOKENS: usize = 8;

/// A sequence of tokens that a [`Model`] has seen. It keeps the model alive, and can move between threads.
pub struct Context {
    runner: Runner,
    /// The cache holds a start of these: all, unless it had to forget more than it was asked to.
    tokens: Vec<u32>,
    /// The length at which to take the checkpoint.
    mark: usize,
}

impl Context {
    pub(crate) fn new(model: Model) -> Result<Context> {
        let mut runner = Runner::new(model)?;
        let capacity = runner.inventory().context_len;
        let tokens = reserved(capacity)?;
        runner.cache.reserve(MAIN, capacity);
        Ok(Context { runner, tokens, mark: 0 })
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.runner.model
    }

    /// The tokens so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The most tokens that it can hold.
    pub fn capacity(&self) -> usize {
        self.runner.inventory().context_len
    }

    /// Forgets all but the first `len` tokens.
    ///
    /// Recurrent and windowed layers keep little of the past, so the next call may have to run some of the rest again.
    /// Going back to the same length once more is then free.
    pub fn truncate(&mut self, len: usize) {
        self.rewind(len);
        self.mark = self.tokens.len();
    }

    /// Appends `tokens`, and returns the logits for the token after them. After an error, none has been appended.
    /// Logits that are not finite, or are all masked, are an error.
    pub fn eval(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        self.eval_each(tokens, tokens.len().saturating_sub(1), |_, _| {})?;
        Ok(self.runner.unchecked_logits(0))
    }

    /// Like [`Context::eval`], but calls `visit` with the index and the logits of each token from index `first` on.
    /// [`ModelOptions::logit_rows`](crate::ModelOptions::logit_rows) makes this faster.
    pub fn eval_each(&mut self, tokens: &[u32], first: usize, mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        self.append(tokens, first, |runner, index, output| runner.logits(output).map(|logits| visit(index, logits)))
    }

    /// Sets the CPU threads; 0 lets the backend choose.
    pub fn set_threads(&mut self, threads: usize) {
        self.runner.set_threads(threads);
    }

    /// Stops its runs when this fires, in place of the model's token.
    pub fn set_cancel(&mut self, cancel: Cancel) {
        self.runner.set_cancel(cancel);
    }

    /// Starts or stops timing each op and copy.
    pub fn set_profiling(&mut self, on: bool) {
        self.runner.session.set_profiling(on);
    }

    /// What was timed since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.runner.session.take_events()
    }

    /// Like [`Context::eval`] for a prompt or a generated token, but leaves it to [`Context::last_logits`] to check
    /// the result.
    pub(crate) fn advance(&mut self, tokens: &[u32]) -> Result<()> {
        if tokens.len() > UNSETTLED_TOKENS {
            self.mark = self.tokens.len() + tokens.len() - UNSETTLED_TOKENS;
        }
        self.append(tokens, tokens.len().saturating_sub(1), |_, _, _| Ok(()))
    }

    pub(crate) fn last_logits(&self) -> Result<&[f32]> {
        self.runner.logits(0)
    }

    fn rewind(&mut self, len: usize) {
        self.tokens.truncate(len);
        [MAIN, CHECKPOINT].into_iter().for_each(|slot| self.runner.cache.rewind(slot, len));
    }

    /// `visit` gets a token's index in `tokens`, and its output's in the run.
    fn append(
        &mut self,
        tokens: &[u32],
        first: usize,
        mut visit: impl FnMut(&Runner, usize, usize) -> Result<()>,
    ) -> Result<()> {
        let before = self.tokens.len();
        self.runner.check(before, tokens)?;
        self.tokens.extend_from_slice(tokens);
        let visit = |runner: &Runner, position: usize, output| visit(runner, position - before, output);
        self.catch_up(before.saturating_add(first), visit).inspect_err(|_| self.rewind(before))
    }

    /// Runs the tokens that the cache lacks, with logits from position `first` on.
    fn catch_up(&mut self, first: usize, mut visit: impl FnMut(&Runner, usize, usize) -> Result<()>) -> Result<()> {
        let Context { runner, tokens, mark } = self;
        let inventory = runner.inventory();
        let (batch_len, logit_rows, mark) =
            (inventory.batch_len, inventory.logit_rows, Some(*mark).filter(|_| inventory.forgets()));
        let saved = runner.cache.len(CHECKPOINT);
        if saved > runner.cache.len(MAIN) {
            runner.cache.share(CHECKPOINT, MAIN, saved)?;
        }
        while runner.cache.len(MAIN) < tokens.len() {
            let start = runner.cache.len(MAIN);
            if mark == Some(start) && runner.cache.len(CHECKPOINT) != start {
                runner.cache.share(MAIN, CHECKPOINT, start)?;
            }
            let first = first.max(start);
            let end = tokens.len().min(start + batch_len).min(first.saturating_add(logit_rows));
            let end = mark.filter(|&mark| mark > start).map_or(end, |mark| end.min(mark));
            let span = Span { slot: MAIN, start, tokens: &tokens[start..end], outputs: end.saturating_sub(first) };
            runner.run(Spans { singles: &[], prompts: &[span], rounds: false })?;
            (0..span.outputs).try_for_each(|output| visit(runner, first + output, output))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (len, capacity) = (self.tokens.len(), self.capacity());
        f.debug_struct("Context").field("len", &len).field("capacity", &capacity).finish_non_exhaustive()
    }
}
