//! The `axletree` command.

#![forbid(unsafe_code)]

mod args;
mod backends;
#[cfg(feature = "wgpu")]
mod capture;
mod commands;
mod failure;
mod model_args;
mod open;
mod output;
mod probe;
mod trace;
mod values;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use axletree::Cancel;
use clap::Parser;
use tracing_subscriber::filter::LevelFilter;

use crate::args::Cli;
use crate::failure::INTERRUPTED;

/// How long cancelled work gets to unwind. Only a wait for the keyboard or the network takes longer.
const GRACE: Duration = Duration::from_millis(500);

fn main() -> ExitCode {
    let cli = Cli::parse_from(args::expand_short_flags(std::env::args_os()));
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(LevelFilter::WARN)
        .without_time()
        .log_internal_errors(false)
        .with_target(false)
        .init();
    match commands::dispatch(cli, &cancel_on_interrupt()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn cancel_on_interrupt() -> Cancel {
    let cancel = Cancel::new();
    let fired = cancel.clone();
    // Without the handler, Ctrl-C still ends the process.
    let _ = ctrlc::set_handler(move || {
        fired.cancel();
        std::thread::sleep(GRACE);
        std::process::exit(INTERRUPTED.into());
    });
    cancel
}
