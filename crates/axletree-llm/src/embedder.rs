//! Turns texts into vectors, many to a run.

use std::fmt;

use axletree_core::{Result, RunOptions, Session, Value};

use crate::Model;
use crate::batch::{HIDDEN, VISIBLE, rounded};
use crate::errors::{invalid_input, invalid_model};
use crate::graph::{BatchShape, Inputs};

/// Computes embeddings, pooled and normalized as the model says. It keeps the model alive, and can move between
/// threads.
pub struct Embedder {
    model: Model,
    session: Session,
    inputs: Inputs,
    output: Value,
    options: RunOptions,
}

impl Embedder {
    pub(crate) fn new(model: Model) -> Result<Embedder> {
        if !model.placement().inventory().embeds {
            return Err(invalid_input("this model was loaded to generate text; set ModelOptions::embeddings"));
        }
        let (session, inputs, output) = model.start(&[])?;
        Ok(Embedder { session, inputs, output, options: model.run_options(), model })
    }

    /// One vector for each text, in order.
    ///
    /// A text with more tokens than the [context](crate::Placement::context_len) is cut there, as in
    /// `sentence-transformers`, with a warning.
    pub fn embed(&mut self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Vec<f32>>> {
        let model = self.model.clone();
        let (tokenizer, inventory) = (model.tokenizer()?, model.placement().inventory());
        let (limit, closing) = (inventory.context_len, tokenizer.suffix_len());
        let (mut vectors, mut batch, mut cut) = (Vec::new(), Vec::<Vec<u32>>::new(), Vec::new());
        let mut batch_len = 0;
        for (text, number) in texts.into_iter().zip(1usize..) {
            let mut tokens =
                tokenizer.encode(text.as_ref()).map_err(|error| error.context(format_args!("text {number}")))?;
            if tokens.is_empty() {
                return Err(invalid_input(format!("text {number} has no tokens; leave it out")));
            }
            if tokens.len() > limit {
                tokens.drain(limit - closing..tokens.len() - closing);
                cut.push(number);
            }
            if batch_len + tokens.len() > inventory.batch_len {
                vectors.extend(self.run(&std::mem::take(&mut batch))?);
                batch_len = 0;
            }
            batch_len += tokens.len();
            batch.push(tokens);
        }
        if !batch.is_empty() {
            vectors.extend(self.run(&batch)?);
        }
        if let Some(first) = cut.first() {
            let count = cut.len();
            tracing::warn!("texts were cut to their first {limit} tokens: {count}, of which the first is text {first}");
        }
        Ok(vectors)
    }

    fn run(&mut self, texts: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
        let Embedder { model, session, inputs, .. } = self;
        let (inventory, config) = (model.placement().inventory(), model.file().config());
        let mut tokens = texts.concat();
        let mut positions = Vec::from_iter(texts.iter().flat_map(|text| 0..text.len() as u32));
        // The padding sees nothing, and nothing sees it.
        let len = rounded(tokens.len()).min(inventory.batch_len);
        tokens.resize(len, 0);
        positions.resize(len, 0);

        let shape = BatchShape { singles: 0, prompt: len, logit_rows: 0, kv_lens: &vec![len; inventory.tracks.len()] };
        inputs.prepare(session, shape, &mut Vec::new())?;
        session.write(inputs.tokens, &tokens)?;
        session.write(inputs.positions, &positions)?;
        let spans = || texts.iter().scan(0, |end, text| Some(std::mem::replace(end, *end + text.len())..*end));
        for (track, &input) in inventory.tracks.iter().zip(&inputs.segments[0].masks) {
            let mut mask = vec![HIDDEN; len * len];
            for (span, row) in spans().flat_map(|span| span.clone().map(move |row| (span.clone(), row))) {
                let first = (row + 1).saturating_sub(track.window.unwrap_or(usize::MAX)).max(span.start);
                mask[row * len..][if config.is_encoder { span } else { first..row + 1 }].fill(VISIBLE);
            }
            session.write(input, &mask)?;
        }
        session.run(&self.options)?;

        let (rows, pooling, width) = (session.to_vec::<f32>(self.output)?, model.file().pooling()?, config.width);
        let vectors =
            Vec::from_iter(spans().map(|span| pooling.apply(&rows[span.start * width..span.end * width], width)));
        if !vectors.iter().flatten().all(|value| value.is_finite()) {
            return Err(invalid_model("the model's output is not a number; its file may be damaged"));
        }
        Ok(vectors)
    }
}

impl fmt::Debug for Embedder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedder").finish_non_exhaustive()
    }
}
