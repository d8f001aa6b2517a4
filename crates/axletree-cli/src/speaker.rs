//! Prints an answer as it is written.

use std::time::{Duration, Instant};

use axletree::llm::{Context, Ending, Sampler};

use crate::failure::Result;
use crate::output::{device_names, notice, print, status};

pub(crate) struct Speaker<'a> {
    pub(crate) context: &'a mut Context,
    pub(crate) sampler: Sampler,
    pub(crate) has_grammar: bool,
}

impl Speaker<'_> {
    /// Streams the answer, and then says where and how fast it was made. `answer` gets what was printed, even on failure.
    pub(crate) fn answer(&mut self, prompt: &[u32], answer: &mut String) -> Result {
        let start = Instant::now();
        let mut generation = self.context.generate(prompt, &mut self.sampler)?;
        let (prompt_time, computed) = (start.elapsed(), generation.computed_prompt_len());
        for text in generation.by_ref() {
            let text = text?;
            print(&text)?;
            *answer += &text;
        }
        let (answer_time, count) = (start.elapsed() - prompt_time, generation.tokens().len());
        print("\n")?;
        match generation.ending() {
            Some(Ending::ContextFull) => notice("the context is full; -c makes it larger"),
            Some(Ending::MaxTokens) if self.has_grammar => notice("-n ended the answer before its grammar did"),
            _ => {}
        }
        // The first token comes with the prompt, so only the steps after it are timed.
        let steps = self.context.tokens().len() - prompt.len();
        let speed = |tokens: usize, time: Duration| match tokens {
            0 => String::new(),
            _ => format!(" at {:.1} tokens/s", tokens as f64 / time.as_secs_f64()),
        };
        let (devices, reading, writing) =
            (device_names(self.context.model().placement()), speed(computed, prompt_time), speed(steps, answer_time));
        status(format_args!("{devices}: read {computed} tokens{reading}, wrote {count}{writing}"));
        Ok(())
    }
}
