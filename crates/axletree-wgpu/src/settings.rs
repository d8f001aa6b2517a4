//! What the environment can change.

use axletree_core::{Error, ErrorKind, Result};

pub(crate) const DISABLE_VARIABLE: &str = "AXLETREE_WGPU_DISABLE";
const COUNT_VARIABLE: &str = "GGML_METAL_DEVICES";
pub(crate) const MAX_DEVICES: usize = 16;

/// The defaults leave everything to the device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Settings {
    pub(crate) no_integer_dots: bool,
    pub(crate) no_subgroups: bool,
    pub(crate) no_matrices: bool,
    pub(crate) no_fusion: bool,
    pub(crate) no_mapping: bool,
    /// Shows the default GPU, and only it, as this many devices.
    pub(crate) virtual_devices: Option<usize>,
    /// Changes what the driver reports, so that one device can stand in for others.
    #[cfg(test)]
    pub(crate) disguise: crate::tests::Disguise,
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Settings> {
        let read = |name| std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
        let count = if crate::native::IS_METAL { read(COUNT_VARIABLE) } else { String::new() };
        Settings::parse(&read(DISABLE_VARIABLE), &count)
    }

    pub(crate) fn parse(disabled: &str, count: &str) -> Result<Settings> {
        let invalid = |message| Error::new(ErrorKind::InvalidInput, message);
        let mut settings = Settings::default();
        for name in disabled.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            match name {
                "integer_dots" => settings.no_integer_dots = true,
                "subgroups" => settings.no_subgroups = true,
                "matrices" => settings.no_matrices = true,
                "fusion" => settings.no_fusion = true,
                "mapping" => settings.no_mapping = true,
                _ => {
                    return Err(invalid(format!(
                        "{DISABLE_VARIABLE} takes subgroups, integer_dots, matrices, fusion and mapping, not {name:?}"
                    )));
                }
            }
        }
        if !count.trim().is_empty() {
            let devices = count.trim().parse().ok().filter(|devices| (1..=MAX_DEVICES).contains(devices));
            let complaint = || invalid(format!("{COUNT_VARIABLE} must be from 1 to {MAX_DEVICES}, not {count:?}"));
            settings.virtual_devices = Some(devices.ok_or_else(complaint)?);
        }
        Ok(settings)
    }
}
