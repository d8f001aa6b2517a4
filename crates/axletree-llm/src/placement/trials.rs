//! Keeps a model from an integrated GPU that the user did not ask for, unless a trial shows that it beats the CPU.

use std::path::PathBuf;

use axletree_core::{Device, DeviceKind, Error, ErrorKind, Registry, Result, Trial};

use super::request;
use crate::ModelOptions;

pub(super) struct Trials {
    cpu: Device,
    folder: Option<PathBuf>,
    /// The devices that weights were sent to by name, or `None` if the user's choices stand for every device.
    exempt: Option<Vec<Device>>,
    /// Behind a discrete GPU, an integrated one is tried only when it is about to be used.
    tried: Vec<(Device, Option<Result<Trial>>)>,
}

impl Trials {
    pub(super) fn new(registry: &Registry, options: &ModelOptions, cpu: &Device) -> Trials {
        let is_open = options.devices.is_empty() && !request::asks_for_gpu(options);
        let named = || options.overrides.iter().filter_map(|(_, name)| registry.device(name).ok()).collect();
        Trials {
            cpu: cpu.clone(),
            folder: registry.cache_folder().map(PathBuf::from),
            exempt: is_open.then(named),
            tried: if is_open { Trial::rank(registry) } else { Vec::new() },
        }
    }

    /// The devices that are already known to be slower.
    pub(super) fn losers(&self) -> impl Iterator<Item = (Device, Error)> {
        let timed = self.tried.iter().filter(|(_, trial)| matches!(trial, Some(Ok(_))));
        timed.filter_map(|(device, _)| Some((device.clone(), self.check(device).err()?)))
    }

    /// The error says why the device is not to be used.
    pub(super) fn check(&self, device: &Device) -> Result<()> {
        let is_exempt = self.exempt.as_ref().is_none_or(|named| named.contains(device));
        if is_exempt || device.info().kind != DeviceKind::IntegratedGpu {
            return Ok(());
        }
        let known = self.tried.iter().find(|(tried, _)| tried == device).and_then(|(_, trial)| trial.clone());
        let name = device.name();
        let (kind, cause) = match known.unwrap_or_else(|| Trial::of(device, &self.cpu, self.folder.as_deref())) {
            Ok(trial) if trial.favours_gpu() => return Ok(()),
            Ok(trial) => (ErrorKind::Unsupported, format!("is the slower choice: {trial}")),
            Err(error) => (error.kind(), format!("could not be timed against the CPU: {error}")),
        };
        Err(Error::new(kind, format_args!("{name} {cause}; `-dev {name}` uses it anyway")))
    }
}
