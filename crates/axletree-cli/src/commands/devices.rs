//! `axletree devices`

use axletree::{Device, DeviceInfo};
use indicatif::HumanBytes;
use serde_json::{Map, Value, json};

use crate::failure::Result;
use crate::output::{print_json, print_line};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result {
    let registry = axletree::registry();
    let (devices, skipped, ranked) = (registry.devices(), registry.skipped(), registry.ranked());
    if args.json {
        let backends = registry
            .features()
            .into_iter()
            .map(|(name, features)| json!({"name": name, "features": object(&features)}));
        return print_json(&json!({
            "devices": devices.iter().map(|device| to_json(device, ranked.contains(device))).collect::<Value>(),
            "skipped": skipped.iter().map(|skip| json!({"name": skip.name, "reason": skip.reason})).collect::<Value>(),
            "backends": backends.collect::<Value>(),
        }));
    }
    for device in &devices {
        let DeviceInfo { name, kind, description, total_memory, features, .. } = device.info();
        let memory = total_memory.map(|bytes| format!(", {}", HumanBytes(bytes))).unwrap_or_default();
        let usage = if ranked.contains(device) { "" } else { "; used only when named" };
        print_line(format_args!("{name}: {description} ({kind}{memory}, backend {}{usage})", device.backend()))?;
        features.iter().try_for_each(|(name, value)| print_line(format_args!("    {name}: {value}")))?;
    }
    skipped.iter().try_for_each(|skip| print_line(format_args!("skipped {}: {}", skip.name, skip.reason)))
}

fn to_json(device: &Device, is_automatic: bool) -> Value {
    let info = device.info();
    json!({
        "name": info.name,
        "backend": device.backend(),
        "kind": info.kind.to_string(),
        "description": info.description,
        "physical_id": info.physical_id,
        "total_memory": info.total_memory,
        "automatic": is_automatic,
        "features": object(&info.features),
    })
}

fn object(features: &[(String, String)]) -> Map<String, Value> {
    features.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect()
}
