//! The flags of `run` that give an answer its form.

use std::path::PathBuf;

use axletree::llm::{Grammar, Tokenizer, read_text};

use crate::failure::Result;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The form of an answer")]
#[group(multiple = false)]
pub(crate) struct GrammarArgs {
    /// A JSON Schema that the answer obeys; {} is any object
    #[arg(short, long, value_name = "SCHEMA")]
    json_schema: Option<String>,
    /// A file that holds the schema (-jf)
    #[arg(long, value_name = "FILE")]
    pub(crate) json_schema_file: Option<PathBuf>,
    /// A grammar in GBNF that the answer obeys, such as 'root ::= "yes" | "no"'
    #[arg(long, value_name = "GBNF")]
    grammar: Option<String>,
    /// A file that holds the grammar
    #[arg(long, value_name = "FILE")]
    pub(crate) grammar_file: Option<PathBuf>,
}

pub(crate) enum GrammarSource {
    JsonSchema(String),
    Gbnf(String),
}

impl GrammarArgs {
    pub(crate) fn read(&self) -> Result<Option<GrammarSource>> {
        let read = |text: &Option<String>, path: &Option<PathBuf>| {
            text.clone().map(Ok).or(path.as_ref().map(read_text)).transpose()
        };
        let schema = read(&self.json_schema, &self.json_schema_file)?.map(GrammarSource::JsonSchema);
        Ok(schema.or(read(&self.grammar, &self.grammar_file)?.map(GrammarSource::Gbnf)))
    }
}

impl GrammarSource {
    pub(crate) fn compile(&self, tokenizer: &Tokenizer) -> axletree::Result<Grammar> {
        match self {
            // As in llama.cpp. To the standard it is any value.
            GrammarSource::JsonSchema(schema) if schema.trim() == "{}" => {
                Grammar::json_schema(tokenizer, r#"{"type": "object"}"#)
            }
            GrammarSource::JsonSchema(schema) => Grammar::json_schema(tokenizer, schema),
            GrammarSource::Gbnf(grammar) => Grammar::gbnf(tokenizer, grammar),
        }
    }
}
