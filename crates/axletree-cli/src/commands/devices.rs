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
    /// In place of the list, time this GPU's copies and its maker's F16 matrix product
    #[cfg(feature = "cuda")]
    #[arg(long, value_name = "NAME")]
    measure: Option<String>,
}

pub(crate) fn run(args: &Args) -> Result {
    let registry = axletree::registry();
    #[cfg(feature = "cuda")]
    if let Some(name) = &args.measure {
        return measure(&registry.device(name)?, args.json);
    }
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

#[cfg(feature = "cuda")]
fn measure(device: &Device, as_json: bool) -> Result {
    let name = device.name();
    let card = device.downcast::<axletree::cuda::CudaDevice>().ok_or_else(|| {
        crate::failure::Failure::Error(format!("{name} cannot be measured; name a CUDA, ROCm or MUSA device"))
    })?;
    let rates = card.measure().map_err(|error| error.context(name))?;
    if as_json {
        let mut fields = to_json(device, axletree::registry().ranked().contains(device));
        fields["copy_bytes_per_second"] = rates.copy_bytes_per_second.into();
        fields["blas_operations_per_second"] = rates.blas_operations_per_second.into();
        return print_json(&fields);
    }
    let blas = rates.blas_operations_per_second.map(|rate| format!("BLAS does {:.1} TFLOP/s in F16", rate / 1e12));
    let blas = blas.as_deref().unwrap_or("no BLAS library is in use");
    print_line(format_args!("{name}: copies read and write {:.0} GB/s; {blas}", rates.copy_bytes_per_second / 1e9))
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
