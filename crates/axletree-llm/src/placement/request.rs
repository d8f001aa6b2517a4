//! The user's choices, with names resolved to devices.

use axletree_core::{Device, DeviceKind, Error, Registry, Result};
use fancy_regex::Regex;

use crate::errors::invalid_input;
use crate::{ModelOptions, SplitMode};

pub(super) struct Request {
    /// Takes whatever no other device does.
    pub(super) cpu: Device,
    /// The devices to fill before the CPU, by rank. The main device is in the first group.
    pub(super) groups: Vec<Vec<Device>>,
    pub(super) main: Option<Device>,
    /// The user's shares for the one group.
    pub(super) shares: Option<Vec<f64>>,
    pub(super) overrides: Vec<(Regex, Device)>,
    /// Why there is no GPU, if the user should be told.
    pub(super) missing_gpu: Option<MissingGpu>,
}

pub(super) struct MissingGpu {
    pub(super) was_asked_for: bool,
    pub(super) notice: String,
}

impl Request {
    /// Leaves out the `failed` devices.
    pub(super) fn new(registry: &Registry, options: &ModelOptions, failed: &[(Device, Error)]) -> Result<Request> {
        let cpu = cpu(registry)?;
        let mut candidates = candidates(registry, options)?;
        candidates.retain(|device| failed.iter().all(|(broken, _)| broken != device));
        let overrides = options.overrides.iter().map(|(pattern, device)| {
            let pattern = Regex::new(pattern)
                .map_err(|error| invalid_input(format!("{pattern:?} is not a regular expression: {error}")))?;
            Ok((pattern, registry.device(device)?))
        });
        let overrides = overrides.collect::<Result<_>>()?;
        if candidates.iter().all(|device| *device == cpu) {
            let missing_gpu = missing_gpu(registry, options, failed);
            return Ok(Request { cpu, groups: Vec::new(), main: None, shares: None, overrides, missing_gpu });
        }

        let main = candidates.get(options.main_gpu).cloned().ok_or_else(|| {
            invalid_input(format!("there is no main GPU {}; from 0 they are: {}", options.main_gpu, names(&candidates)))
        })?;
        let shares = shares(&options.tensor_split, &candidates)?.filter(|_| options.split_mode != SplitMode::None);
        let groups = match options.split_mode {
            SplitMode::None => vec![vec![main.clone()]],
            _ if shares.is_some() => vec![candidates],
            _ => by_rank(candidates.into_iter().filter(|device| *device != cpu || *device == main).collect(), &main),
        };
        Ok(Request { cpu, groups, main: Some(main), shares, overrides, missing_gpu: None })
    }
}

pub(super) fn cpu(registry: &Registry) -> Result<Device> {
    registry.device("CPU").or_else(|error| registry.devices_of_kind(DeviceKind::Cpu).into_iter().next().ok_or(error))
}

pub(super) fn asks_for_gpu(options: &ModelOptions) -> bool {
    options.gpu_layers.is_some_and(|layers| layers > 0)
        || !options.tensor_split.is_empty()
        || options.main_gpu > 0
        || options.split_mode == SplitMode::Row
}

pub(super) fn names(devices: &[Device]) -> String {
    devices.iter().map(Device::name).collect::<Vec<_>>().join(", ")
}

/// The named devices, or else every GPU.
fn candidates(registry: &Registry, options: &ModelOptions) -> Result<Vec<Device>> {
    if options.devices.is_empty() {
        return Ok(registry.ranked().into_iter().filter(|device| device.info().kind < DeviceKind::Cpu).collect());
    }
    let mut named = Vec::new();
    for name in &options.devices {
        let device = registry.device(name.trim())?;
        if named.contains(&device) {
            return Err(invalid_input(format!("the device {} is named twice", device.name())));
        }
        named.push(device);
    }
    // The CPU is the main device only if it is named alone or given a share.
    if options.tensor_split.is_empty() {
        named.sort_by_key(|device| device.name() == "CPU");
    }
    Ok(named)
}

fn shares(proportions: &[f32], devices: &[Device]) -> Result<Option<Vec<f64>>> {
    if proportions.is_empty() {
        return Ok(None);
    }
    if !proportions.iter().all(|share| share.is_finite() && *share >= 0.0) || proportions.iter().sum::<f32>() == 0.0 {
        return Err(invalid_input(format!("the split {proportions:?} needs shares of zero or more, and not all zero")));
    }
    if proportions.iter().skip(devices.len()).any(|&share| share > 0.0) {
        let (count, names) = (proportions.len(), names(devices));
        return Err(invalid_input(format!("the split has {count} shares, but the devices are only: {names}")));
    }
    Ok(Some((0..devices.len()).map(|index| proportions.get(index).map_or(0.0, |&share| share.into())).collect()))
}

fn by_rank(mut devices: Vec<Device>, main: &Device) -> Vec<Vec<Device>> {
    devices.sort_by_key(|device| (device.info().kind != main.info().kind, device.info().kind));
    devices.chunk_by(|a, b| a.info().kind == b.info().kind).map(<[Device]>::to_vec).collect()
}

fn missing_gpu(registry: &Registry, options: &ModelOptions, failed: &[(Device, Error)]) -> Option<MissingGpu> {
    let was_asked_for = asks_for_gpu(options);
    if !options.devices.is_empty() {
        let notice = "a GPU was asked for, but the only device named is the CPU".to_owned();
        return was_asked_for.then_some(MissingGpu { was_asked_for, notice });
    }
    let mut reasons: Vec<_> = failed.iter().map(|(_, error)| error.to_string()).collect();
    reasons.extend(registry.skipped().iter().map(|skip| format!("{}: {}", skip.name, skip.reason)));
    let reasons = if reasons.is_empty() { "no backend found one".to_owned() } else { reasons.join("; ") };
    let verb = if failed.is_empty() { "can be" } else { "is" };
    let notice = format!("no GPU {verb} used, so the CPU runs the model ({reasons})");
    (options.gpu_layers != Some(0)).then_some(MissingGpu { was_asked_for, notice })
}
