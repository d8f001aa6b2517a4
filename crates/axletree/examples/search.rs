//! Ranks passages by how near their meaning is to a question, which is the first argument.

use axletree::llm::{self, ModelOptions};

const PASSAGES: [&str; 5] = [
    "Air scatters short wavelengths of sunlight more than long ones.",
    "Bread rises because yeast turns sugar into carbon dioxide.",
    "The Moon's gravity raises two tides a day.",
    "A borrow checker proves that no reference outlives its value.",
    "Bees tell each other where flowers are by dancing.",
];

fn main() -> axletree::Result<()> {
    let question = std::env::args().nth(1).unwrap_or("Why is the sky blue?".into());
    let model = llm::load("sentence-transformers/all-MiniLM-L6-v2", &ModelOptions::default())?;
    let mut embedder = model.embedder()?;
    let (passages, query) = (embedder.embed(PASSAGES)?, embedder.embed([question])?.remove(0));

    // This model's vectors have unit length, so their dot product is their cosine.
    let cosine = |passage: &Vec<f32>| passage.iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
    let mut ranking: Vec<_> = passages.iter().map(cosine).zip(PASSAGES).collect();
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (cosine, passage) in ranking {
        println!("{cosine:5.2}  {passage}");
    }
    Ok(())
}
