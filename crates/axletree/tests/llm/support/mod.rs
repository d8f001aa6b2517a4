//! What the tests share.

pub mod checkpoint;
pub mod gguf;
pub mod hub;

use std::env;
use std::path::PathBuf;

use axletree::llm::{Model, ModelFile, ModelOptions, Placement};
use axletree::{CpuBackend, ErrorKind, Registry, Result};
use axletree_conformance::{Simulator, SimulatorOptions};
use tempfile::TempDir;

/// The folder that `scripts/setup-fixtures` made, or `None` to skip.
pub fn fixtures() -> Option<PathBuf> {
    let folder = env::var_os("AXLETREE_FIXTURES").map(PathBuf::from);
    if folder.is_none() {
        assert!(env::var_os("CI").is_none(), "set AXLETREE_FIXTURES to what scripts/setup-fixtures prints");
        eprintln!("skipped: AXLETREE_FIXTURES is not set; see scripts/setup-fixtures");
    }
    folder
}

/// The simulated devices, then the CPU.
pub fn registry(simulators: &[Simulator]) -> Registry {
    Registry::new().with(Simulator::backend("Sim", simulators)).with(CpuBackend::new())
}

/// Simulated GPUs named `Sim0`, `Sim1` and so on.
pub fn gpus<const N: usize>(options: [SimulatorOptions; N]) -> Vec<Simulator> {
    options.into_iter().enumerate().map(|(index, options)| Simulator::new(&format!("Sim{index}"), options)).collect()
}

pub fn gpu() -> SimulatorOptions {
    SimulatorOptions::default()
}

/// One thread, since the tests themselves run side by side.
pub fn options() -> ModelOptions {
    ModelOptions::default().threads(1)
}

pub fn load(file: &ModelFile, options: &ModelOptions) -> Model {
    Placement::new(&registry(&[]), file, options).unwrap().load().unwrap()
}

/// The folder must outlive the file where a mapped file cannot be deleted.
pub fn open(model: &gguf::Gguf) -> (Result<ModelFile>, TempDir) {
    let folder = TempDir::new().unwrap();
    (ModelFile::open(model.write(folder.path(), "tiny.gguf")), folder)
}

pub fn inspect<T>(checkpoint: &checkpoint::Checkpoint, look: impl FnOnce(&ModelFile) -> T) -> T {
    let folder = TempDir::new().unwrap();
    checkpoint.write(folder.path());
    look(&ModelFile::open(folder.path()).unwrap())
}

pub fn inspect_gguf<T>(model: &gguf::Gguf, look: impl FnOnce(&ModelFile) -> T) -> T {
    let (file, _folder) = open(model);
    look(&file.unwrap())
}

pub fn tokens(len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(2);
    (0..len).map(|_| random.u32(..gguf::VOCABULARY_LEN as u32)).collect()
}

/// The logits after a prompt, followed by those after one more token.
pub fn try_logits(model: &Model) -> Result<Vec<f32>> {
    let mut context = model.context()?;
    let after_prompt = context.eval(&tokens(12))?.to_vec();
    Ok([&after_prompt, context.eval(&[7])?].concat())
}

pub fn logits(file: &ModelFile) -> Vec<f32> {
    try_logits(&load(file, &options())).unwrap()
}

/// The root mean square of the differences, as a fraction of the standard deviation of `expected`.
pub fn distance(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let centre = expected.iter().sum::<f32>() / expected.len() as f32;
    let length = |values: &mut dyn Iterator<Item = f32>| values.fold(0.0, f32::hypot);
    length(&mut actual.iter().zip(expected).map(|(a, b)| a - b)) / length(&mut expected.iter().map(|b| b - centre))
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    let distance = distance(actual, expected);
    assert!(distance <= tolerance, "the logits are {distance} apart, and {tolerance} is allowed");
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error = result.map(drop).expect_err("an error was expected");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error:?} lacks one of {parts:?}");
}
