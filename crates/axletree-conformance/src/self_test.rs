//! The short test that a GPU must pass before it is used.

use std::fmt::Display;

use axletree_core::{Device, Error, ErrorKind, Result, RunOptions};

use crate::suite::run_cases;
use crate::{Report, Suite, cases};

/// Runs about a dozen small cases, to catch a device whose driver or kernels do not work before a model is loaded.
///
/// The error describes the first failure. A case that the device declines is no failure.
pub fn self_test(device: &Device) -> Result<()> {
    check(device, &run_cases(cases::quick().into_iter(), device, &RunOptions::new(), |_| {}))
}

/// Extends [`self_test`] to the cases that reach a backend's own fast paths. Each filter must keep one.
///
/// For Axletree's own backends, and no part of the stable interface.
#[doc(hidden)]
pub fn self_test_cases(device: &Device, filters: &[&str]) -> Result<()> {
    filters.iter().try_for_each(|filter| {
        let report = Suite::new().filter(filter).run(device);
        check(device, &report)?;
        if report.cases().is_empty() { Err(failed(device, format_args!("there is no case {filter}"))) } else { Ok(()) }
    })
}

fn check(device: &Device, report: &Report) -> Result<()> {
    report.failures().next().map_or(Ok(()), |failure| Err(failed(device, failure)))
}

fn failed(device: &Device, cause: impl Display) -> Error {
    let (name, description) = (device.name(), &device.info().description);
    let message =
        format_args!("{name} ({description}) failed its self-test; update its driver or use another: {cause}");
    Error::new(ErrorKind::Backend, message)
}
