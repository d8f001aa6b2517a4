//! Makes the embedded PTX and checks the kernels' machine code, with the tools that `scripts/install-gpu-tools` installs.

mod amd;
mod nvidia;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use axletree_cuda::{Vendor, tooling};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Writes nothing. Fails if the embedded PTX is stale, or if a kernel in a sample of the modules does not compile,
    /// spills, or lacks the instructions that make it fast
    #[arg(long)]
    check: bool,
    /// Checks every module on every card, which takes several minutes
    #[arg(long, requires = "check")]
    all: bool,
    /// Checks every module on one card, such as sm_90a, and prints each kernel's registers and shared memory
    #[arg(long, value_name = "CARD", value_parser = nvidia::CARDS.map(|card| card.name))]
    report: Option<String>,
}

/// A module's name, and its PTX or machine code.
type Module = (&'static str, Vec<u8>);

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let results: Vec<_> = std::thread::scope(|scope| {
        let threads = tooling::PTX_TARGETS.map(|target| scope.spawn(move || check_target(arguments, target)));
        let amd = amd::CARDS.iter().filter(|_| arguments.check).map(|card| card.check(arguments.all));
        amd.chain(threads.into_iter().flat_map(|thread| thread.join().expect("compiling does not panic"))).collect()
    });
    let failures: Vec<_> = results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn tool(path: &str) -> Result<PathBuf> {
    let path = tooling::tools_folder().join(path);
    ensure!(path.exists(), "{} is missing; run scripts/install-gpu-tools", path.display());
    Ok(path)
}

fn check_target(arguments: &Arguments, target: u32) -> Vec<Result<()>> {
    let modules = match ptx(arguments, target) {
        Ok(modules) => modules,
        Err(error) => return vec![Err(error)],
    };
    let check = |card: &nvidia::Card| {
        let is_reported = arguments.report.as_deref() == Some(card.name);
        (arguments.check || is_reported).then(|| card.check(&modules, arguments.all || is_reported, is_reported))
    };
    nvidia::CARDS.iter().filter(|card| card.target == target).filter_map(check).collect()
}

fn ptx(arguments: &Arguments, target: u32) -> Result<Vec<Module>> {
    match tooling::embedded(target) {
        Some(modules) => Ok(modules),
        None if arguments.check => bail!("the PTX for sm_{target} is stale; run `cargo xtask kernels`"),
        None => remake(target),
    }
}

fn remake(target: u32) -> Result<Vec<Module>> {
    let (compiler, architecture) = (tool("nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12")?, format!("sm_{target}"));
    // SAFETY: that file is NVRTC.
    let modules = unsafe { tooling::compile(Vendor::Nvidia, &compiler, &architecture, 32, |_| true)? };
    let (name, archive) = (format!("crates/axletree-cuda/ptx/{architecture}.zlib"), tooling::archive(&modules));
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(&name);
    std::fs::write(path, &archive).with_context(|| format!("cannot write {name}"))?;
    println!("{name}: {} bytes", archive.len());
    Ok(modules)
}

/// Says how a card's kernels did.
fn conclude(card: &str, kernels: usize, faults: &[String]) -> Result<()> {
    ensure!(kernels > 0, "no kernel was found for {card}");
    ensure!(faults.is_empty(), "on {card}:\n  {}", faults.join("\n  "));
    println!("{card}: {kernels} kernels pass");
    Ok(())
}
