//! Downloads a small model and streams its answer.

use axletree::llm::{self, Message, ModelOptions};

fn main() -> axletree::Result<()> {
    let model = llm::load("HuggingFaceTB/SmolLM2-135M-Instruct", &ModelOptions::default())?;
    let mut context = model.context()?;
    for text in context.reply(&[Message::user("Why is the sky blue?")], model.file().sampler()?)?.take(200) {
        print!("{}", text?);
    }
    println!();
    Ok(())
}
