//! Extracts a record from each of many texts. They run at once, and the instructions that they share are computed once.

use std::collections::BTreeMap;

use axletree::llm::{self, Grammar, Message, ModelOptions, Sampler};

const INSTRUCTIONS: &str = "Extract the person's name, age and city from the text, as JSON.";
const SCHEMA: &str = r#"{
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 40}
    },
    "required": ["name", "age", "city"]
}"#;
const TEXTS: [&str; 4] = [
    "Mozart was 25 when he settled in Vienna.",
    "At 24, Marie Curie enrolled at the university in Paris.",
    "Albert Einstein, aged 26, worked at the patent office in Bern.",
    "Charles Darwin sailed from Plymouth at the age of 22.",
];

fn main() -> axletree::Result<()> {
    let model = llm::load("HuggingFaceTB/SmolLM2-360M-Instruct", &ModelOptions::default().sequences(TEXTS.len()))?;
    let sampler = Sampler::greedy().grammar(Grammar::json_schema(model.tokenizer()?, SCHEMA)?);

    let mut generations = model.pool()?.generations();
    let mut records = BTreeMap::new();
    for text in TEXTS {
        let sequence = generations.reply(&[Message::system(INSTRUCTIONS), Message::user(text)], sampler.clone())?;
        records.insert(sequence, String::new());
    }
    for piece in generations {
        let piece = piece?;
        records.entry(piece.sequence).or_default().push_str(&piece.text);
    }
    records.values().for_each(|record| println!("{record}"));
    Ok(())
}
