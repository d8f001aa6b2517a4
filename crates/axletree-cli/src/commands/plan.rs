//! `axletree plan`

use axletree::llm::{DeviceUse, Placement};
use axletree::{Cancel, Fallback, Route, Trial};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::failure::Result;
use crate::model_args::ModelArgs;
use crate::open::{Need, place};
use crate::output::{print_json, print_line, print_table};

/// More runs than this are counted, not listed.
const LISTED_RUNS: usize = 8;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: &Args, cancel: &Cancel) -> Result {
    let file = args.model.open(Need::Headers, cancel)?;
    let placement = place(&file, &args.model.options(cancel))?;
    let (token, batch) = (placement.route(1)?, placement.route(placement.batch_len())?);
    if args.json {
        return print_json(&to_json(&placement, &token, &batch));
    }
    print_line(format_args!(
        "{}, {:.0}M parameters, mostly {}; context {}, batch {}\n",
        file.architecture(),
        file.parameters() as f64 / 1e6,
        file.main_type(),
        placement.context_len(),
        placement.batch_len(),
    ))?;
    print_devices(placement.devices())?;
    print_line(format_args!("\none token: {}\na full batch: {}", describe(&token), describe(&batch)))?;
    for (name, trial) in placement.devices().iter().filter_map(|used| Some((used.device.name(), trial(used)?))) {
        print_line(format_args!("{name}: {trial}"))?;
    }
    placement.notices().iter().try_for_each(|notice| print_line(format_args!("notice: {notice}")))?;
    placement.fallbacks().iter().try_for_each(|fallback| print_line(format_args!("fallback: {fallback}")))
}

/// How an integrated GPU compares with the CPU, if that has been timed.
fn trial(used: &DeviceUse) -> Option<Trial> {
    let registry = crate::backends::registry();
    Trial::recall(&used.device, &registry.device("CPU").ok()?, registry.cache_folder()?)
}

fn print_devices(uses: &[DeviceUse]) -> Result {
    let stored = |used: &DeviceUse| (used.weights + used.cache) as f64;
    let all_stored: f64 = uses.iter().map(stored).sum();
    let size = |bytes: u64| HumanBytes(bytes).to_string();
    let row = |used: &DeviceUse| {
        [
            used.device.name().to_owned(),
            ranges(&used.layers),
            format!("{:.0}%", 100.0 * stored(used) / all_stored),
            size(used.weights),
            size(used.cache),
            size(used.arena),
            size(used.scratch),
            size(used.total()),
            used.capacity.map_or_else(|| "unknown".to_owned(), size),
        ]
    };
    let header = ["device", "layers", "share", "weights", "cache", "arena", "scratch", "total", "available"];
    print_table(header, 2, &uses.iter().map(row).collect::<Vec<_>>())
}

/// Such as `0-3, 8`.
fn ranges(layers: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    layers.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(", ")
}

fn describe(route: &Route) -> String {
    let mut listed: Vec<_> = route
        .runs
        .iter()
        .take(LISTED_RUNS)
        .map(|(device, nodes)| format!("{nodes} ops on {}", device.name()))
        .collect();
    if route.runs.len() > LISTED_RUNS {
        listed.push("...".to_owned());
    }
    let (count, copied) = (route.runs.len(), HumanBytes(route.copied_bytes));
    let borrowed = match route.borrowed_nodes {
        0 => String::new(),
        nodes => format!(", {nodes} ops borrow a GPU for weights on the host"),
    };
    format!("{count} run{} ({}), {copied} copied{borrowed}", if count == 1 { "" } else { "s" }, listed.join(", "))
}

fn to_json(placement: &Placement, token: &Route, batch: &Route) -> Value {
    let device = |used: &DeviceUse| {
        json!({
            "name": used.device.name(),
            "layers": used.layers,
            "weight_bytes": used.weights,
            "cache_bytes": used.cache,
            "arena_bytes": used.arena,
            "scratch_bytes": used.scratch,
            "total_bytes": used.total(),
            "available_bytes": used.capacity,
            "speed_over_cpu": trial(used).map(|trial| json!({"generation": trial.generation, "prompt": trial.prompt})),
        })
    };
    let route = |route: &Route| {
        let runs = route.runs.iter().map(|(device, nodes)| json!({"device": device.name(), "ops": nodes}));
        json!({"runs": runs.collect::<Value>(), "copied_bytes": route.copied_bytes, "borrowed_ops": route.borrowed_nodes})
    };
    let fallback = |fallback: &Fallback| {
        json!({
            "label": fallback.label,
            "op": fallback.node.to_string(),
            "preferred": fallback.preferred.name(),
            "actual": fallback.actual.name(),
            "reason": fallback.reason,
        })
    };
    json!({
        "n_ctx": placement.context_len(),
        "n_batch": placement.batch_len(),
        "devices": placement.devices().iter().map(device).collect::<Value>(),
        "token": route(token),
        "batch": route(batch),
        "fallbacks": placement.fallbacks().iter().map(fallback).collect::<Value>(),
        "notices": placement.notices(),
    })
}
