//! Many sequences that share one cache and one step.

mod generations;
mod schedule;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use axletree_core::{Cancel, Error, Event, Result};
pub use generations::{Generations, Piece};

use crate::Model;
use crate::batch::{Span, Spans};
use crate::errors::invalid_input;
use crate::runner::Runner;

/// Names one of a [`Pool`]'s sequences. Later ones compare greater, and none is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sequence(u64);

/// Sequences that run together: each step reads the weights once, for a token of every sequence that is generating
/// and a batch of prompts. [`Generations`] adds sampling.
///
/// They share the cache that the placement counted, of [`context_len`](crate::ModelOptions::context_len) tokens, in
/// which a common prefix is stored once. Any number can be added. Those beyond
/// [`sequences`](crate::ModelOptions::sequences), or beyond the cache, wait their turn.
pub struct Pool {
    runner: Runner,
    sequences: BTreeMap<Sequence, State>,
    /// The sequence in each slot of the cache.
    holders: Vec<Option<Sequence>>,
    /// Those that want logits, but have no slot.
    waiting: BTreeSet<Sequence>,
    /// Those that have logits from the last step.
    ready: Vec<Sequence>,
    next: Sequence,
    has_evicted: bool,
}

#[derive(Clone)]
struct State {
    /// The cache holds a start of these, if it has a slot.
    tokens: Vec<u32>,
    slot: Option<usize>,
    wants_logits: bool,
    /// Its row among the last step's logits.
    output: Option<usize>,
}

impl Pool {
    pub(crate) fn new(model: Model) -> Result<Pool> {
        let holders = vec![None; model.placement().inventory().sequences];
        let (sequences, waiting, ready, has_evicted) = Default::default();
        Ok(Pool { runner: Runner::new(model)?, sequences, holders, waiting, ready, next: Sequence(0), has_evicted })
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.runner.model
    }

    /// Starts a sequence. Whatever start it shares with another in the cache is neither computed nor stored again.
    /// Prompts that are added together may each keep the last few tokens of theirs.
    pub fn add(&mut self, prompt: &[u32]) -> Result<Sequence> {
        self.runner.check(0, prompt)?;
        Ok(self.insert(State { tokens: prompt.to_vec(), slot: None, wants_logits: true, output: None }))
    }

    /// Appends tokens, such as the one just sampled, for the next steps to run.
    pub fn push(&mut self, sequence: Sequence, tokens: &[u32]) -> Result<()> {
        let state = self.sequences.get_mut(&sequence).ok_or_else(unknown)?;
        self.runner.check(state.tokens.len(), tokens)?;
        state.tokens.extend_from_slice(tokens);
        (state.wants_logits, state.output) = (true, None);
        if state.slot.is_none() {
            self.waiting.insert(sequence);
        }
        Ok(())
    }

    /// A new sequence with the same tokens and logits, which shares their cache.
    pub fn fork(&mut self, sequence: Sequence) -> Result<Sequence> {
        let state = self.sequences.get(&sequence).ok_or_else(unknown)?.clone();
        let free = self.holders.iter().position(Option::is_none);
        let slots = state.slot.zip(free);
        if let Some((from, to)) = slots {
            self.runner.cache.share(from, to, self.runner.cache.len(from))?;
        }
        Ok(self.insert(State { slot: slots.map(|(_, to)| to), ..state }))
    }

    /// Ends a sequence, and frees what it does not share.
    pub fn remove(&mut self, sequence: Sequence) {
        self.vacate(sequence);
        self.sequences.remove(&sequence);
        self.waiting.remove(&sequence);
    }

    /// Runs until at least one sequence has logits for its next token, and returns those that do. It returns none
    /// only if there was nothing to run. After an error no token is lost, and it can be called again.
    pub fn step(&mut self) -> Result<Vec<Sequence>> {
        for sequence in self.ready.drain(..) {
            self.sequences.entry(sequence).and_modify(|state| state.output = None);
        }
        while let Some(plan) = self.schedule()? {
            let span = |&(sequence, count): &(Sequence, usize)| {
                let State { tokens, slot, .. } = &self.sequences[&sequence];
                let (slot, start) = slot.map(|slot| (slot, self.runner.cache.len(slot))).expect("it was scheduled");
                Span {
                    slot,
                    start,
                    tokens: &tokens[start..][..count],
                    outputs: usize::from(start + count == tokens.len()),
                }
            };
            let spans: Vec<Span<'_>> = plan.parts.iter().map(span).collect();
            let (singles, prompts) = spans.split_at(plan.singles);
            self.runner.run(Spans { singles, prompts, rounds: true })?;
            let finished = plan.parts.iter().zip(&spans).filter(|(_, span)| span.outputs > 0);
            self.ready.extend(finished.map(|(&(sequence, _), _)| sequence));
            if !self.ready.is_empty() {
                break;
            }
        }
        for (output, sequence) in self.ready.iter().enumerate() {
            self.sequences
                .entry(*sequence)
                .and_modify(|state| (state.wants_logits, state.output) = (false, Some(output)));
        }
        Ok(self.ready.clone())
    }

    /// The logits that the last step gave a sequence. Logits that are not finite, or are all masked, are an error.
    pub fn logits(&self, sequence: Sequence) -> Result<&[f32]> {
        let output = self.sequences.get(&sequence).ok_or_else(unknown)?.output;
        self.runner.logits(output.ok_or_else(|| invalid_input("the last step gave this sequence no logits"))?)
    }

    /// All that a sequence has been given.
    pub fn tokens(&self, sequence: Sequence) -> Result<&[u32]> {
        Ok(&self.sequences.get(&sequence).ok_or_else(unknown)?.tokens)
    }

    /// How many more tokens the cache has room for, over all sequences. Only layers that keep every token count.
    pub fn room(&self) -> usize {
        self.runner.cache.room()
    }

    /// Sets the CPU threads; 0 lets the backend choose.
    pub fn set_threads(&mut self, threads: usize) {
        self.runner.set_threads(threads);
    }

    /// Stops its steps when this fires, in place of the model's token.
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

    fn insert(&mut self, state: State) -> Sequence {
        let sequence = self.next;
        self.next.0 += 1;
        match state.slot {
            Some(slot) => self.holders[slot] = Some(sequence),
            None => self.waiting.extend(state.wants_logits.then_some(sequence)),
        }
        self.ready.extend(state.output.map(|_| sequence));
        self.sequences.insert(sequence, state);
        sequence
    }

    /// Takes a sequence out of the cache.
    fn vacate(&mut self, sequence: Sequence) {
        if let Some(slot) = self.sequences.get_mut(&sequence).and_then(|state| state.slot.take()) {
            self.runner.cache.rewind(slot, 0);
            self.holders[slot] = None;
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("sequences", &self.sequences.len()).finish_non_exhaustive()
    }
}

fn unknown() -> Error {
    invalid_input("the pool has no such sequence; it may have been removed")
}
