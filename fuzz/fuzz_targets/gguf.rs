//! Any bytes as a GGUF file: listing, opening, tokenizing and running it give results or errors, never a panic.

#![no_main]

use std::path::Path;

use axletree_conformance::{Simulator, SimulatorOptions};
use axletree_core::{DeviceKind, Registry, Result};
use axletree_llm::{Message, ModelFile, ModelOptions, Placement, Sampler, gguf_metadata};
use tempfile::NamedTempFile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let _ = gguf_metadata(&file);
    let _ = run(file.path());
});

fn run(path: &Path) -> Result<()> {
    let file = ModelFile::open(path)?;
    let prompt = file.tokenizer()?.encode("a b<s> é\n")?;
    let _ = file.tokenizer()?.encode_chat(&[Message::user("ab</s>")]);

    let cpu = Simulator::new("CPU", SimulatorOptions::default().kind(DeviceKind::Cpu));
    let registry = Registry::new().with(Simulator::backend("CPU", &[cpu]));
    let options = ModelOptions::default().context_len(4).threads(1);
    let mut context = Placement::new(&registry, &file, &options)?.load()?.context()?;
    context.generate(&prompt[..prompt.len().min(2)], Sampler::greedy())?.take(2).try_for_each(|text| text.map(drop))
}
