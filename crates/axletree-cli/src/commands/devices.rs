//! `axletree devices`

use axletree::plugin::Candidate;
use axletree::{Device, DeviceInfo, DeviceKind, Error, ErrorKind};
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
    #[arg(long, value_name = "NAME")]
    measure: Option<String>,
}

pub(crate) fn run(args: &Args) -> Result {
    let registry = crate::backends::registry();
    if let Some(name) = &args.measure {
        return measure(&registry.device(name)?, args.json);
    }
    let (devices, skipped, ranked) = (registry.devices(), registry.skipped(), automatic());
    let plugins = crate::backends::plugins();
    let is_plugin = |name: &str| plugins.candidates().any(|candidate| candidate.path.to_string_lossy() == name);
    if args.json {
        let backends = registry
            .features()
            .into_iter()
            .filter(|(name, _)| !is_plugin(name))
            .map(|(name, features)| json!({"name": name, "features": object(&features)}));
        return print_json(&json!({
            "devices": devices.iter().map(|device| to_json(device, ranked.contains(device))).collect::<Value>(),
            "skipped": skipped.iter().map(|skip| json!({"name": skip.name, "reason": skip.reason})).collect::<Value>(),
            "backends": backends.collect::<Value>(),
            "plugins": plugins.candidates().map(candidate_to_json).collect::<Value>(),
            "searched": plugins.searched().iter().map(|path| path.to_string_lossy()).collect::<Value>(),
        }));
    }
    for device in &devices {
        let DeviceInfo { name, kind, description, total_memory, features, .. } = device.info();
        let memory = total_memory.map(|bytes| format!(", {}", HumanBytes(bytes))).unwrap_or_default();
        let usage = if ranked.contains(device) { "" } else { "; used only when named" };
        print_line(format_args!("{name}: {description} ({kind}{memory}, backend {}{usage})", device.backend()))?;
        features.iter().try_for_each(|(name, value)| print_line(format_args!("    {name}: {value}")))?;
    }
    for skip in skipped.iter().filter(|skip| !is_plugin(&skip.name)) {
        print_line(format_args!("skipped {}: {}", skip.name, skip.reason))?;
    }
    let searched: Vec<_> = plugins.searched().iter().map(|path| path.to_string_lossy()).collect();
    print_line(format_args!("plugins were sought in {}", searched.join(", ")))?;
    plugins.candidates().try_for_each(|candidate| print_line(format_args!("    {candidate}")))
}

/// The devices that a model uses when none is named: a plugin's CPU is not among them.
fn automatic() -> Vec<Device> {
    let mut ranked = crate::backends::registry().ranked();
    ranked.dedup_by(|next, kept| [next, kept].iter().all(|device| device.info().kind == DeviceKind::Cpu));
    ranked
}

/// Bytes copied and, where a BLAS library is in use, F16 operations done in a second.
fn rates(device: &Device) -> axletree::Result<(f64, Option<f64>)> {
    #[cfg(feature = "cuda")]
    if let Some(card) = device.downcast::<axletree::cuda::CudaDevice>() {
        return card.measure().map(|rates| (rates.copy_bytes_per_second, rates.blas_operations_per_second));
    }
    #[cfg(feature = "wgpu")]
    if let Some(card) = device.downcast::<axletree::wgpu::WgpuDevice>() {
        return Ok((card.copy_bytes_per_second()?, None));
    }
    let message = format_args!("{} devices cannot be measured; name a GPU of a built-in backend", device.backend());
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn measure(device: &Device, as_json: bool) -> Result {
    let name = device.name();
    let (copy, blas) = rates(device).map_err(|error| error.context(name))?;
    if as_json {
        let mut fields = to_json(device, automatic().contains(device));
        fields["copy_bytes_per_second"] = copy.into();
        fields["blas_operations_per_second"] = blas.into();
        return print_json(&fields);
    }
    let blas = blas.map(|rate| format!("BLAS does {:.1} TFLOP/s in F16", rate / 1e12));
    let blas = blas.as_deref().unwrap_or("no BLAS library is in use");
    print_line(format_args!("{name}: copies read and write {:.0} GB/s; {blas}", copy / 1e9))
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

fn candidate_to_json(Candidate { path, score, fate, detail, .. }: &Candidate) -> Value {
    json!({"path": path.to_string_lossy(), "score": score, "fate": fate.to_string(), "detail": detail})
}

fn object(features: &[(String, String)]) -> Map<String, Value> {
    features.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect()
}
