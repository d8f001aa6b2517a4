//! What is timed: one context, or a pool of sequences that run together.

use std::time::Instant;

use axletree::Event;
use axletree::llm::{Context, Model, Pool, Sequence};

use super::Test;
use crate::failure::Result;

pub(super) struct Subject {
    runner: Runner,
    /// Random tokens for each sequence, so that they share no prefix.
    texts: Vec<Vec<u32>>,
}

enum Runner {
    One(Context),
    Many(Pool),
}

impl Subject {
    pub(super) fn new(model: &Model, sequences: usize, len: usize) -> Result<Subject> {
        let (mut random, vocabulary_len) = (fastrand::Rng::with_seed(0), model.file().vocabulary_len() as u32);
        let texts = (0..sequences).map(|_| (0..len).map(|_| random.u32(..vocabulary_len)).collect()).collect();
        let runner = if sequences == 1 { Runner::One(model.context()?) } else { Runner::Many(model.pool()?) };
        Ok(Subject { runner, texts })
    }

    /// Tokens a second, over all sequences.
    pub(super) fn rate(&mut self, test: Test) -> Result<f64> {
        self.run(test, false).map(|(rate, _)| rate)
    }

    /// Timing each op costs time, so it gets a run of its own.
    pub(super) fn profile(&mut self, test: Test) -> Result<Vec<Event>> {
        self.run(test, true).map(|(_, events)| events)
    }

    fn run(&mut self, test: Test, profiles: bool) -> Result<(f64, Vec<Event>)> {
        let (Subject { runner, texts }, end) = (self, test.depth + test.prompt + test.generated);
        let step = if test.prompt > 0 { test.batch } else { 1 };
        let pieces = (test.depth..end).step_by(step).map(|start| start..end.min(start + step));
        let (seconds, events);
        match runner {
            Runner::One(context) => {
                context.set_threads(test.threads);
                // The context holds a start of the text, so what an earlier test left need not be computed again.
                if let Some(missing @ [_, ..]) = texts[0][..test.depth].get(context.tokens().len()..) {
                    context.eval(missing)?;
                }
                context.truncate(test.depth);
                context.set_profiling(profiles);
                let start = Instant::now();
                pieces.into_iter().try_for_each(|piece| context.eval(&texts[0][piece]).map(drop))?;
                (seconds, events) = (start.elapsed().as_secs_f64(), context.take_events());
                context.set_profiling(false);
            }
            Runner::Many(pool) => {
                pool.set_threads(test.threads);
                let mut sequences = Vec::new();
                extend(pool, &mut sequences, texts.iter().map(|text| &text[..test.depth]))?;
                pool.set_profiling(profiles);
                let start = Instant::now();
                for piece in pieces {
                    extend(pool, &mut sequences, texts.iter().map(|text| &text[piece.clone()]))?;
                }
                (seconds, events) = (start.elapsed().as_secs_f64(), pool.take_events());
                pool.set_profiling(false);
                sequences.into_iter().for_each(|sequence| pool.remove(sequence));
            }
        }
        Ok(((texts.len() * (end - test.depth)) as f64 / seconds, events))
    }
}

/// Runs a piece of each sequence. The first pieces start them.
fn extend<'a>(pool: &mut Pool, sequences: &mut Vec<Sequence>, pieces: impl Iterator<Item = &'a [u32]>) -> Result {
    for (index, piece) in pieces.filter(|piece| !piece.is_empty()).enumerate() {
        match sequences.get(index) {
            Some(&sequence) => pool.push(sequence, piece)?,
            None => sequences.push(pool.add(piece)?),
        }
    }
    while !pool.step()?.is_empty() {}
    Ok(())
}
