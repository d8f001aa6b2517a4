//! `axletree bench`

mod subject;

use std::ffi::OsString;

use axletree::{Cancel, Summary};
use clap::ValueEnum;
use serde_json::{Value, json};

use self::subject::Subject;
use crate::failure::{Failure, Result};
use crate::model_args::{DEFAULT_BATCH_LEN, PlacementArgs};
use crate::open::{HubArgs, Need, load, place};
use crate::output::{device_names, print_json, print_table, status};
use crate::trace::TraceArgs;
use crate::values;

#[derive(Debug, clap::Args)]
#[command(after_help = "Flags that take N,... are lists: every combination is measured.")]
pub(crate) struct Args {
    /// Models as for `run`, or random:SHAPE:TYPE for made-up weights (SHAPE is tiny, 135M, 1.7B or 8B)
    #[arg(short, long, required = true, value_delimiter = ',')]
    model: Vec<OsString>,
    /// Prompt lengths; 0 skips the test
    #[arg(short = 'p', long, value_name = "N,...", default_value = "512", value_delimiter = ',')]
    n_prompt: Vec<usize>,
    /// Tokens to generate; 0 skips the test
    #[arg(short, long, value_name = "N,...", default_value = "128", value_delimiter = ',')]
    n_gen: Vec<usize>,
    /// Tokens in the context before each test
    #[arg(short = 'd', long, value_name = "N,...", default_value = "0", value_delimiter = ',')]
    n_depth: Vec<usize>,
    /// The most tokens computed at once [default: 512]
    #[arg(short, long, value_name = "N,...", value_delimiter = ',', value_parser = values::positive)]
    batch_size: Vec<usize>,
    /// The same; given both, the smaller counts (-ub)
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = values::positive)]
    ubatch_size: Vec<usize>,
    /// Sequences that run together, each with these lengths; the rate counts the tokens of all (-np)
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = values::positive)]
    parallel: usize,
    /// Skip the run that warms up
    #[arg(long)]
    no_warmup: bool,
    /// CPU threads; 0 for the cores that this process may use
    #[arg(short, long, value_name = "N,...", default_value = "0", value_delimiter = ',')]
    #[arg(value_parser = values::threads, allow_negative_numbers = true)]
    threads: Vec<usize>,
    /// Timed runs of each test, after one to warm up
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = values::positive)]
    repetitions: usize,
    /// The format of the results
    #[arg(short, long, default_value = "md", ignore_case = true)]
    output: Format,
    /// After each test, run it once more and print each op's share of the time to standard error
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    trace: TraceArgs,
    #[command(flatten)]
    placement: PlacementArgs,
    #[command(flatten)]
    hub: HubArgs,
}

impl Args {
    fn batch_lens(&self) -> Vec<usize> {
        match (&self.batch_size[..], &self.ubatch_size[..]) {
            ([], []) => vec![DEFAULT_BATCH_LEN],
            (given, []) | ([], given) => given.to_vec(),
            (outer, inner) => outer.iter().flat_map(|outer| inner.iter().map(|inner| *inner.min(outer))).collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    Md,
    Json,
}

/// Either `prompt` or `generated` is zero.
#[derive(Clone, Copy)]
struct Test {
    prompt: usize,
    generated: usize,
    depth: usize,
    batch: usize,
    threads: usize,
    parallel: usize,
}

struct Row {
    model: String,
    dtype: String,
    parameters: u64,
    bytes_per_token: u64,
    devices: String,
    test: Test,
    /// Tokens a second, for each repetition.
    rates: Vec<f64>,
}

pub(crate) fn run(args: &Args, cancel: &Cancel) -> Result {
    let tests = tests(args);
    let longest = tests.iter().map(|test| test.depth.saturating_add(test.prompt + test.generated)).max();
    let longest = longest.ok_or_else(|| Failure::Error("there is nothing to measure with -p 0 -n 0".into()))?;
    let options =
        args.placement.options(cancel).context_len(longest.saturating_mul(args.parallel)).sequences(args.parallel);
    let options = options.batch_len(args.batch_lens().into_iter().fold(1, usize::max));

    let trace = args.trace.prepare(&args.model)?;
    let (mut rows, mut events) = (Vec::new(), Vec::new());
    for name in &args.model {
        let file = args.hub.open(name, Need::Weights, cancel)?;
        let name = name.to_string_lossy();
        let model = load(place(&file, &options)?)?;
        let mut subject = Subject::new(&model, args.parallel, longest)?;
        let stored = file.main_type();
        for &test in &tests {
            rows.push(Row {
                model: name.to_string(),
                dtype: args.placement.quantize.filter(|_| stored.is_float()).unwrap_or(stored).to_string(),
                parameters: file.parameters(),
                bytes_per_token: model.placement().weight_bytes_per_token(),
                devices: device_names(model.placement()),
                test,
                rates: measure(&mut subject, test, args)?,
            });
            if args.profile || trace.is_wanted() {
                let timed = subject.profile(test)?;
                if args.profile {
                    status(format_args!("{name}, {}:\n{}", test.name(), Summary::new(&timed)));
                }
                events.extend(timed);
            }
        }
    }
    trace.write(&events)?;
    match args.output {
        Format::Json => print_json(&rows.iter().map(Row::to_json).collect()),
        Format::Md => {
            let header = ["model", "type", "devices", "test", "threads", "batch", "tokens/s"];
            print_table(header, 4, &rows.iter().map(Row::cells).collect::<Vec<_>>())
        }
    }
}

fn tests(args: &Args) -> Vec<Test> {
    let cpu = crate::backends::registry().device("CPU").ok();
    let default_threads = cpu.and_then(|cpu| cpu.info().feature("threads")?.parse().ok()).unwrap_or(0);
    let prompts = args.n_prompt.iter().map(|&len| (len, 0));
    let lengths = prompts.chain(args.n_gen.iter().map(|&len| (0, len))).filter(|&lengths| lengths != (0, 0));
    let mut tests = Vec::new();
    for batch in args.batch_lens() {
        for &threads in &args.threads {
            let threads = if threads == 0 { default_threads } else { threads };
            for &depth in &args.n_depth {
                tests.extend(lengths.clone().map(|(prompt, generated)| Test {
                    prompt,
                    generated,
                    depth,
                    batch,
                    threads,
                    parallel: args.parallel,
                }));
            }
        }
    }
    tests
}

fn measure(subject: &mut Subject, test: Test, args: &Args) -> Result<Vec<f64>> {
    if !args.no_warmup {
        subject.rate(Test { prompt: test.prompt.min(test.batch), generated: test.generated.min(1), ..test })?;
    }
    (0..args.repetitions).map(|_| subject.rate(test)).collect()
}

impl Row {
    fn mean_and_deviation(&self) -> (f64, f64) {
        let count = self.rates.len() as f64;
        let mean = self.rates.iter().sum::<f64>() / count;
        let squares: f64 = self.rates.iter().map(|rate| (rate - mean).powi(2)).sum();
        (mean, (squares / (count - 1.0).max(1.0)).sqrt())
    }

    fn cells(&self) -> [String; 7] {
        let (mean, deviation) = self.mean_and_deviation();
        let Row { model, dtype, devices, test, .. } = self;
        let speed = format!("{mean:.2} ± {deviation:.2}");
        [
            model.clone(),
            dtype.clone(),
            devices.clone(),
            test.name(),
            test.threads.to_string(),
            test.batch.to_string(),
            speed,
        ]
    }

    fn to_json(&self) -> Value {
        let (mean, deviation) = self.mean_and_deviation();
        json!({
            "model_filename": self.model,
            "model_type": self.dtype,
            "model_n_params": self.parameters,
            "weight_bytes_per_token": self.bytes_per_token,
            "devices": self.devices,
            "n_batch": self.test.batch,
            "n_threads": self.test.threads,
            "n_prompt": self.test.prompt,
            "n_gen": self.test.generated,
            "n_depth": self.test.depth,
            "n_parallel": self.test.parallel,
            "avg_ts": mean,
            "stddev_ts": deviation,
            "samples_ts": self.rates,
        })
    }
}

impl Test {
    fn name(self) -> String {
        let name = if self.prompt > 0 { format!("pp{}", self.prompt) } else { format!("tg{}", self.generated) };
        let name = if self.parallel > 1 { format!("{} × {name}", self.parallel) } else { name };
        if self.depth > 0 { format!("{name} @ d{}", self.depth) } else { name }
    }
}
