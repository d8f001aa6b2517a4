//! `axletree check`

use std::ffi::{OsStr, OsString};

use axletree::llm::{ModelFile, ModelOptions, Placement};
use axletree::{Cancel, DType, Device, Registry, RunOptions};
use axletree_conformance::{Outcome, Suite, reference_backend};
use indicatif::ProgressBar;

use crate::failure::{Failure, Result};
use crate::open::{RANDOM_PREFIX, load, open, place};
use crate::output::{notice, print_line};

const PROMPT_LEN: usize = 70;
const DECODE_STEPS: usize = 4;
/// Random weights have no outliers to amplify rounding, so a deep model of them needs no more than this.
const RANDOM_TOLERANCE: f64 = 0.1;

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
    /// In place of the suite, compare this model's logits with the CPU's, and the CPU's with the reference
    /// interpreter's; random:SHAPE:TYPE needs no file
    #[arg(short, long, conflicts_with = "filter")]
    model: Option<OsString>,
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
    let model = args.model.as_ref().map(|name| ModelCheck::new(name, cancel)).transpose()?;
    let mut failed = Vec::new();
    for device in &devices {
        let passed = match &model {
            Some(model) => model.check(device)?,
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
    if report.unsupported() == count {
        print_line(format_args!("{}: FAILED; it declined every case, and --verbose says why", device.name()))?;
    }
    Ok(report.is_ok() && report.passed() > 0)
}

struct ModelCheck<'a> {
    file: ModelFile,
    cancel: &'a Cancel,
    on_cpu: Vec<Vec<f32>>,
    tolerance: f64,
}

impl<'a> ModelCheck<'a> {
    fn new(name: &OsStr, cancel: &'a Cancel) -> Result<Self> {
        let file = open(name, cancel)?;
        let placement = place(&file, &options("CPU", cancel))?;
        let layers = placement.devices().iter().map(|part| part.layers.len()).sum();
        let ceiling = if name.to_string_lossy().starts_with(RANDOM_PREFIX) { RANDOM_TOLERANCE } else { f64::INFINITY };
        let tolerance = tolerance(file.main_type(), layers).min(ceiling);
        Ok(ModelCheck { on_cpu: logits(&file, placement)?, file, cancel, tolerance })
    }

    /// The reference interpreter is slow, so it vouches only for the CPU, and the CPU for the rest.
    fn check(&self, device: &Device) -> Result<bool> {
        let name = device.name();
        let (judge, errors) = if name == "CPU" {
            let registry = Registry::new().with(reference_backend());
            let placement = Placement::new(&registry, &self.file, &options("Reference", self.cancel))?;
            ("the reference", relative_errors(&self.on_cpu, &logits(&self.file, placement)?))
        } else {
            let placement = place(&self.file, &options(name, self.cancel))?;
            if placement.route(PROMPT_LEN)?.runs.iter().all(|(runner, _)| runner != device) {
                print_line(format_args!("{name}: FAILED; it runs none of this model, and `axletree plan` says why"))?;
                return Ok(false);
            }
            ("the CPU", relative_errors(&logits(&self.file, placement)?, &self.on_cpu))
        };
        let passed = errors.iter().all(|&error| error <= self.tolerance);
        print_line(format_args!(
            "{name}: {}; logits differ from {judge}'s by {:.4} of their spread after prefill, and by {:.4?} while \
             decoding; {:.4} is allowed",
            if passed { "passed" } else { "FAILED" },
            errors[0],
            &errors[1..],
            self.tolerance,
        ))?;
        Ok(passed)
    }
}

/// As in the conformance suite: 1.5 times the worst rounding of each matmul in a row, added in quadrature.
fn tolerance(weights: DType, layers: usize) -> f64 {
    let half = 2f64.powi(-11);
    let beside_weights = match weights {
        // Half a step of 8 bits, in a block whose largest value is twice its root mean square.
        _ if weights.is_quantized() => 2f64.powi(-7),
        DType::BF16 => 2f64.powi(-8),
        DType::F16 => half,
        _ => 2f64.powi(-18),
    };
    // A layer has four with weights in a row, and two with the F16 KV cache. The output has one more.
    let (with_weights, with_cache) = ((4 * layers + 1) as f64, (2 * layers) as f64);
    1.5 * (with_weights * beside_weights.powi(2) + with_cache * half.powi(2)).sqrt()
}

fn options(device: &str, cancel: &Cancel) -> ModelOptions {
    ModelOptions::default().devices([device]).context_len(PROMPT_LEN + DECODE_STEPS).cancel(cancel.clone())
}

/// The logits after a fixed prompt, and after each of a few fixed tokens more.
fn logits(file: &ModelFile, placement: Placement) -> Result<Vec<Vec<f32>>> {
    let mut context = load(placement)?.context()?;
    let mut random = fastrand::Rng::with_seed(0);
    let batches = [PROMPT_LEN].into_iter().chain([1; DECODE_STEPS]).map(|len| {
        let tokens: Vec<u32> = (0..len).map(|_| random.u32(..file.vocabulary_len() as u32)).collect();
        Ok(context.eval(&tokens)?.to_vec())
    });
    batches.collect()
}

fn relative_errors(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> Vec<f64> {
    actual.iter().zip(expected).map(|(actual, expected)| relative_error(actual, expected)).collect()
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let mean = expected.iter().sum::<f32>() / expected.len() as f32;
    let spread: f64 = expected.iter().map(|value| f64::from(value - mean).powi(2)).sum();
    let error: f64 = actual.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (error / spread).sqrt()
}
