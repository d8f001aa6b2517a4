//! The `axletree` command.

#![deny(unsafe_code)]

#[cfg(unix)]
mod allocator;
mod args;
mod backends;
#[cfg(feature = "wgpu")]
mod capture;
mod chat;
mod commands;
mod escapes;
mod failure;
mod grammar_args;
mod interrupt;
mod keyboard;
mod llama_flags;
mod model_args;
mod open;
mod output;
mod plugin_file;
mod probe;
mod sampling_args;
mod speaker;
mod supervise;
mod template;
mod trace;
mod values;

use std::io;
use std::process::ExitCode;

use tracing_subscriber::filter::LevelFilter;

fn main() -> ExitCode {
    // Without it, macOS abandons GPU work that keeps the display waiting, as attention over a long context can.
    #[cfg(target_os = "macos")]
    #[expect(unsafe_code, reason = "the driver reads this only from the environment")]
    if std::env::var_os("AGX_RELAX_CDM_CTXSTORE_TIMEOUT").is_none() {
        // SAFETY: no other thread has started.
        unsafe { std::env::set_var("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1") };
    }
    let cli = args::parse();
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(LevelFilter::WARN)
        .without_time()
        .log_internal_errors(false)
        .with_target(false)
        .init();
    match commands::dispatch(cli, &interrupt::cancel_on_interrupt()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}
