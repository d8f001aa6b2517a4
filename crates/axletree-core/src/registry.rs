//! Finds devices by name, by kind and by rank.

use std::any::Any;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::{Device, DeviceKind, Error, ErrorKind, Result, backend};

const MAX_VIRTUAL_DEVICES: usize = 16;

/// A backend or device that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// The backend's name.
    pub name: String,
    /// The cause and the remedy.
    pub reason: String,
}

/// A set of backends. Each is asked for its devices once, when they are first needed.
///
/// ```
/// # use axletree_conformance::{Simulator, SimulatorOptions};
/// # let backend = Simulator::backend("Sim", &[Simulator::new("Sim0", SimulatorOptions::default())]);
/// let registry = axletree_core::Registry::new().with(backend);
/// assert_eq!(registry.best()?, registry.device("sim0")?);
/// for skipped in registry.skipped() {
///     eprintln!("{}: {}", skipped.name, skipped.reason);
/// }
/// # Ok::<(), axletree_core::Error>(())
/// ```
#[derive(Default)]
pub struct Registry {
    backends: Vec<Entry>,
    virtual_devices: Option<usize>,
    cache_folder: Option<PathBuf>,
}

struct Entry {
    backend: Arc<dyn backend::Backend>,
    found: OnceLock<Vec<Result<Device>>>,
}

impl Registry {
    /// A registry with no backends.
    pub fn new() -> Registry {
        Registry::default()
    }

    /// Adds a backend. Of two that see the same hardware, the earlier is the better.
    #[must_use]
    pub fn with(mut self, backend: impl backend::Backend) -> Registry {
        self.backends.push(Entry { backend: Arc::new(backend), found: OnceLock::new() });
        self
    }

    /// Shows each GPU as `count` devices, such as `CUDA0.0` and `CUDA0.1`, that share its memory equally. Without
    /// this, the count comes from `AXLETREE_VIRTUAL_DEVICES`. Call it before asking for devices.
    #[must_use]
    pub fn virtual_devices(self, count: usize) -> Registry {
        Registry { virtual_devices: Some(count), ..self }
    }

    /// Keeps in this folder how each integrated GPU compares with the CPU. Without one, that is timed for each model.
    #[must_use]
    pub fn cache_in(self, folder: impl Into<PathBuf>) -> Registry {
        Registry { cache_folder: Some(folder.into()), ..self }
    }

    /// See [`Registry::cache_in`].
    pub fn cache_folder(&self) -> Option<&Path> {
        self.cache_folder.as_deref()
    }

    /// The backend of type `T`, for its own extensions.
    pub fn backend<T: backend::Backend>(&self) -> Option<&T> {
        self.backends.iter().find_map(|entry| (&*entry.backend as &dyn Any).downcast_ref())
    }

    /// Each backend's name and features.
    pub fn features(&self) -> Vec<(String, Vec<(String, String)>)> {
        self.backends.iter().map(|entry| (entry.backend.name().into(), entry.backend.features())).collect()
    }

    /// Every device, in the order of the backends.
    pub fn devices(&self) -> Vec<Device> {
        self.backends.iter().flat_map(|entry| self.found(entry)).flatten().cloned().collect()
    }

    /// Every device of one kind.
    pub fn devices_of_kind(&self, kind: DeviceKind) -> Vec<Device> {
        self.devices().into_iter().filter(|device| device.info().kind == kind).collect()
    }

    /// What was found but cannot be used.
    pub fn skipped(&self) -> Vec<Skipped> {
        let failures =
            |entry| self.found(entry).iter().filter_map(|found| found.as_ref().err()).map(move |e| (entry, e));
        let all = self.backends.iter().flat_map(failures);
        all.map(|(entry, error)| Skipped { name: entry.backend.name().into(), reason: error.to_string() }).collect()
    }

    /// The device with this name, in any case. Backends whose name starts it are asked first, and the others only
    /// if those lack it.
    pub fn device(&self, name: &str) -> Result<Device> {
        let lower = name.to_lowercase();
        let (likely, others): (Vec<_>, Vec<_>) =
            self.backends.iter().partition(|entry| lower.starts_with(&entry.backend.name().to_lowercase()));
        let mut devices = likely.iter().chain(&others).flat_map(|entry| self.found(entry)).flatten();
        devices.find(|device| device.name().eq_ignore_ascii_case(name)).cloned().ok_or_else(|| {
            let names: Vec<String> = self.devices().iter().map(|device| device.name().into()).collect();
            let failures = likely.iter().flat_map(|entry| self.found(entry)).filter_map(|found| found.as_ref().err());
            let reasons: String = failures.map(|error| format!(" ({error})")).collect();
            let choices =
                if names.is_empty() { String::new() } else { format!("; the devices are: {}", names.join(", ")) };
            let message = format!("there is no device {name:?}{reasons}{choices}");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The devices to use when none is named, best first: GPUs, integrated GPUs, then CPUs. Hardware that two
    /// backends see appears once.
    pub fn ranked(&self) -> Vec<Device> {
        let mut owners = HashMap::new();
        let mut devices = self.devices();
        devices.retain(|device| {
            let id = device.info().physical_id.as_ref().filter(|id| !id.is_empty());
            device.info().kind <= DeviceKind::Cpu
                && id.is_none_or(|id| {
                    owners.entry(id.to_lowercase()).or_insert_with(|| device.clone()).backend() == device.backend()
                })
        });
        devices.sort_by_key(|device| device.info().kind);
        devices
    }

    /// The first of [`Registry::ranked`].
    pub fn best(&self) -> Result<Device> {
        self.ranked().into_iter().next().ok_or_else(|| {
            let reasons: String =
                self.skipped().iter().map(|skip| format!("; {}: {}", skip.name, skip.reason)).collect();
            Error::new(ErrorKind::NotFound, format_args!("no device can be used{reasons}"))
        })
    }

    fn found<'a>(&self, entry: &'a Entry) -> &'a [Result<Device>] {
        entry.found.get_or_init(|| {
            let wrap = |found: Result<_>| match found.and_then(|device| self.wrap(entry.backend.name(), device)) {
                Ok(devices) => devices.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            };
            entry.backend.devices().into_iter().flat_map(wrap).collect()
        })
    }

    fn wrap(&self, backend: &str, device: Arc<dyn backend::Device>) -> Result<Vec<Device>> {
        let info = device.info();
        let count =
            if matches!(info.kind, DeviceKind::Cpu | DeviceKind::Accelerator) { 1 } else { self.virtual_count()? };
        let share = |index| {
            let mut info = info.clone();
            if count > 1 {
                info.name = format!("{}.{index}", info.name);
            }
            Device::share_of(backend, info, device.clone(), count as u64)
        };
        (0..count).map(share).collect()
    }

    fn virtual_count(&self) -> Result<usize> {
        let variable = || std::env::var("AXLETREE_VIRTUAL_DEVICES").ok().filter(|text| !text.trim().is_empty());
        let count =
            self.virtual_devices.map_or_else(|| variable().map_or(Some(1), |text| text.trim().parse().ok()), Some);
        count.filter(|&count| count <= MAX_VIRTUAL_DEVICES).map(|count| count.max(1)).ok_or_else(|| {
            crate::error::invalid!("AXLETREE_VIRTUAL_DEVICES must be a number from 0 (off) to {MAX_VIRTUAL_DEVICES}")
        })
    }
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.backends.iter().map(|entry| entry.backend.name())).finish()
    }
}
