//! `axletree check`

use axletree::llm::{ModelFile, ModelOptions};
use axletree::{Cancel, Device, RunOptions};
use axletree_conformance::{Outcome, Suite};
use indicatif::ProgressBar;

use crate::failure::{Failure, Result};
use crate::open::{RANDOM_PREFIX, load, open, place};
use crate::output::{notice, print_line};

const PROMPT_LEN: usize = 70;
const DECODE_STEPS: usize = 4;
/// Rounding activations to 8 bits moves the logits of random weights by 0.02 of their spread, and those of a trained
/// model, whose activations have outliers, by up to 0.09. A mistake such as the wrong rope moves them by all of it.
const RANDOM_TOLERANCE: f64 = 0.1;
const TRAINED_TOLERANCE: f64 = 0.25;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The devices to check [default: all] (-dev)
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    device: Vec<String>,
    /// Run only the cases whose name holds all of these words, such as "matmul q4_k"
    #[arg(long, value_name = "WORDS")]
    filter: Option<String>,
    /// Also list the cases that a device declines, with its reasons
    #[arg(short, long)]
    verbose: bool,
    /// In place of the suite, compare this model's logits with the CPU's; random:SHAPE:TYPE needs no file
    #[arg(short, long, conflicts_with = "filter")]
    model: Option<String>,
}

pub(crate) fn run(args: &Args, cancel: &Cancel) -> Result {
    let registry = crate::backends::registry();
    let devices = if args.device.is_empty() {
        registry
            .skipped()
            .iter()
            .for_each(|skip| notice(format_args!("{} is not checked: {}", skip.name, skip.reason)));
        registry.devices()
    } else {
        args.device.iter().map(|name| registry.device(name)).collect::<axletree::Result<_>>()?
    };
    if devices.is_empty() {
        return Err(Failure::Error("there is no device to check".into()));
    }
    let file = args.model.as_ref().map(|name| open(name, cancel)).transpose()?;
    let baseline = file.map(|file| logits(&file, "CPU", cancel).map(|logits| (file, logits))).transpose()?;
    let is_random = args.model.as_ref().is_some_and(|name| name.starts_with(RANDOM_PREFIX));
    let tolerance = if is_random { RANDOM_TOLERANCE } else { TRAINED_TOLERANCE };
    let mut failed = Vec::new();
    for device in &devices {
        let passed = match &baseline {
            Some((file, expected)) => check_model(file, expected, tolerance, device, cancel)?,
            None => check_suite(args, device, cancel)?,
        };
        failed.extend((!passed).then(|| device.name()));
    }
    if failed.is_empty() { Ok(()) } else { Err(Failure::Error(format!("the check failed on {}", failed.join(", ")))) }
}

fn check_suite(args: &Args, device: &Device, cancel: &Cancel) -> Result<bool> {
    let words = args.filter.as_deref().unwrap_or_default();
    let suite = Suite::new().filter(words).options(RunOptions::new().cancel(cancel.clone()));
    let count = suite.names().len();
    if count == 0 {
        return Err(Failure::Error(format!("no case matches {words:?}")));
    }
    let bar = ProgressBar::new(count as u64);
    let report = suite.run_with(device, |_| bar.inc(1));
    bar.finish_and_clear();
    if cancel.is_cancelled() {
        return Err(Failure::Interrupted);
    }
    let declined = report.cases().iter().filter(|case| matches!(case.outcome, Outcome::Unsupported(_)));
    declined.filter(|_| args.verbose).try_for_each(print_line)?;
    print_line(&report)?;
    Ok(report.is_ok())
}

fn check_model(
    file: &ModelFile,
    expected: &[Vec<f32>],
    tolerance: f64,
    device: &Device,
    cancel: &Cancel,
) -> Result<bool> {
    let actual = logits(file, device.name(), cancel)?;
    let errors: Vec<f64> =
        actual.iter().zip(expected).map(|(actual, expected)| relative_error(actual, expected)).collect();
    let passed = errors.iter().all(|&error| error <= tolerance);
    print_line(format_args!(
        "{}: {}; logits differ from the CPU's by {:.4} of their spread after the prompt, and by {:.4?} while decoding",
        device.name(),
        if passed { "passed" } else { "FAILED" },
        errors[0],
        &errors[1..],
    ))?;
    Ok(passed)
}

/// The logits after a fixed prompt, and after each of a few fixed tokens more.
fn logits(file: &ModelFile, device: &str, cancel: &Cancel) -> Result<Vec<Vec<f32>>> {
    let options =
        ModelOptions::default().devices([device]).context_len(PROMPT_LEN + DECODE_STEPS).cancel(cancel.clone());
    let mut context = load(place(file, &options)?)?.context()?;
    let mut random = fastrand::Rng::with_seed(0);
    let batches = [PROMPT_LEN].into_iter().chain([1; DECODE_STEPS]).map(|len| {
        let tokens: Vec<u32> = (0..len).map(|_| random.u32(..file.vocabulary_len() as u32)).collect();
        Ok(context.eval(&tokens)?.to_vec())
    });
    batches.collect()
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let mean = expected.iter().sum::<f32>() / expected.len() as f32;
    let spread: f64 = expected.iter().map(|value| f64::from(value - mean).powi(2)).sum();
    let error: f64 = actual.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (error / spread).sqrt()
}
