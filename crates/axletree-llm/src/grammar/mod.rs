//! Keeps an answer within a JSON Schema or a grammar. llguidance does the matching.

mod constraint;
mod gbnf;
mod schema;
mod trie;

use std::fmt;
use std::sync::Arc;
use std::thread;

use axletree_core::{Error, ErrorKind, Result};
use llguidance::Matcher;
use llguidance::api::TopLevelGrammar;

pub(crate) use constraint::Constraint;
pub(crate) use trie::TokenTrie;

use crate::Tokenizer;
use crate::errors::invalid_input;

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// llguidance recurses as it compiles: to a bounded depth in a schema, but through every rule of a grammar.
const STACK_BYTES: usize = 16 << 20;
const STACK_BYTES_PER_RULE: usize = 16 << 10;

/// The texts that an answer may be, compiled for one tokenizer. Give it to
/// [`Sampler::grammar`](crate::Sampler::grammar). Clones are cheap, and any number of answers can share one.
#[derive(Clone)]
pub struct Grammar {
    trie: Arc<TokenTrie>,
    start: Arc<Matcher>,
}

impl Grammar {
    /// The JSON values that obey `schema`, with properties in the schema's order. As in llama.cpp, an object that
    /// lists its properties gets no others, unless `additionalProperties` allows them.
    ///
    /// A keyword that cannot be enforced is an error. The model does not see the schema, so describe it in the prompt.
    pub fn json_schema(tokenizer: &Tokenizer, schema: &str) -> Result<Self> {
        let compile = || Grammar::compile(tokenizer, schema::read(within_limit(schema)?)?, STACK_BYTES);
        compile().map_err(|error| error.context("the JSON Schema"))
    }

    /// The texts that the rule `root` derives, in llama.cpp's GBNF notation.
    pub fn gbnf(tokenizer: &Tokenizer, grammar: &str) -> Result<Self> {
        let compile = || {
            let rules = gbnf::to_lark(within_limit(grammar)?, &|text| tokenizer.single_token(text))?;
            let stack_bytes = STACK_BYTES + rules.len() * STACK_BYTES_PER_RULE;
            Grammar::compile(tokenizer, TopLevelGrammar::from_lark(rules.join("\n")), stack_bytes)
        };
        compile().map_err(|error| error.context("the grammar"))
    }

    fn compile(tokenizer: &Tokenizer, source: TopLevelGrammar, stack_bytes: usize) -> Result<Self> {
        let trie = tokenizer.trie()?;
        let compile = || -> Result<_> {
            let mut matcher = Matcher::new(Ok(trie.factory.create_parser(source).map_err(refusal)?));
            // This finds a grammar that allows nothing, and gives the lexer its fuel for the steps.
            matcher.compute_mask().map_err(refusal)?;
            Ok(Arc::new(matcher))
        };
        let start = thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(stack_bytes).spawn_scoped(scope, compile);
            let no_thread = |error| Error::new(ErrorKind::OutOfMemory, format!("no thread can compile it: {error}"));
            compiler.map_err(no_thread)?.join().map_err(|_| invalid_input("it cannot be compiled"))?
        })?;
        Ok(Grammar { trie, start })
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}

fn within_limit(source: &str) -> Result<&str> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(invalid_input(format!("it is longer than the limit of {MAX_SOURCE_BYTES} bytes")));
    }
    Ok(source)
}

/// Later lines of llguidance's messages show its own state.
fn refusal(error: impl fmt::Display) -> Error {
    let message = error.to_string();
    match message.lines().next().unwrap_or_default() {
        "NoExtensionBias" => invalid_input("it allows none of the model's tokens here"),
        cause => invalid_input(cause),
    }
}
