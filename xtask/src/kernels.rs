//! Makes and checks the embedded PTX, with the compilers that `scripts/install-gpu-tools` installs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use axletree_cuda::{Vendor, tooling};

/// Each card that must get machine code, and the PTX that its driver would start from.
const NVIDIA_CARDS: [(&str, u32); 4] = [("sm_75", 61), ("sm_80", 80), ("sm_90a", 90), ("sm_120", 90)];
/// Each with its warp size.
const AMD_CARDS: [(&str, usize); 2] = [("gfx90a", 64), ("gfx1100", 32)];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Writes nothing. Fails if the embedded PTX is stale, or if a kernel spills or does not compile for some card
    #[arg(long)]
    check: bool,
    /// Prints each kernel's registers and shared memory on one card, such as sm_90a
    #[arg(long, value_name = "CARD", value_parser = NVIDIA_CARDS.map(|(card, _)| card))]
    report: Option<String>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    std::thread::scope(|scope| {
        let nvidia = tooling::PTX_TARGETS.map(|target| scope.spawn(move || nvidia(arguments, target)));
        let amd = if arguments.check { AMD_CARDS.into_iter().try_for_each(amd) } else { Ok(()) };
        nvidia.into_iter().try_for_each(|thread| thread.join().expect("compiling does not panic")).and(amd)
    })
}

fn tool(path: &str) -> Result<PathBuf> {
    let path = tooling::tools_folder().join(path);
    ensure!(path.exists(), "{} is missing; run scripts/install-gpu-tools", path.display());
    Ok(path)
}

fn remake(target: u32) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let (compiler, architecture) = (tool("nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12")?, format!("sm_{target}"));
    // SAFETY: that file is NVRTC.
    let modules = unsafe { tooling::compile(Vendor::Nvidia, &compiler, &architecture, 32, target >= 80)? };
    let (name, archive) = (format!("crates/axletree-cuda/ptx/{architecture}.zlib"), tooling::archive(&modules));
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(&name);
    std::fs::write(path, &archive).with_context(|| format!("cannot write {name}"))?;
    println!("{name}: {} bytes", archive.len());
    Ok(modules)
}

fn nvidia(arguments: &Arguments, target: u32) -> Result<()> {
    let modules = match tooling::embedded(target) {
        Some(modules) => modules,
        None if arguments.check => bail!("the PTX for sm_{target} is stale; run `cargo xtask kernels`"),
        None => remake(target)?,
    };
    for (card, _) in NVIDIA_CARDS.into_iter().filter(|&(_, source)| source == target) {
        let is_reported = arguments.report.as_deref() == Some(card);
        if arguments.check || is_reported {
            let reports = modules.iter().map(|(_, ptx)| assemble(ptx, card)).collect::<Result<Vec<_>>>()?;
            judge(card, &reports.concat(), is_reported)?;
        }
    }
    Ok(())
}

/// Does what the driver does with PTX, and gives the assembler's report.
fn assemble(ptx: &[u8], card: &str) -> Result<String> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("module.ptx"), ptx.strip_suffix(b"\0").unwrap_or(ptx))?;
    let mut ptxas = Command::new(tool("ptxas/nvidia/cuda_nvcc/bin/ptxas")?);
    let output = ptxas.current_dir(&folder).args(["--verbose", "--gpu-name", card, "module.ptx"]).output()?;
    let report = String::from_utf8_lossy(&output.stderr).into_owned();
    ensure!(output.status.success(), "the PTX does not compile for {card}:\n{report}");
    Ok(report)
}

fn judge(card: &str, report: &str, print: bool) -> Result<()> {
    let (mut kernels, mut spilling) = (0, Vec::new());
    for section in report.split("Compiling entry function '").skip(1) {
        let name = section.split('\'').next().unwrap_or_default();
        let line = |word| section.lines().find(|line| line.contains(word)).unwrap_or_default();
        // An array in local memory is as slow as a spill.
        if line("spill").trim() != "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" {
            spilling.push(format!("{name}: {}", line("spill").trim()));
        }
        if print {
            println!("{name:20} {}", line("registers").split_once("Used ").unwrap_or_default().1);
        }
        kernels += 1;
    }
    ensure!(kernels > 0 && spilling.is_empty(), "on {card}, these kernels use local memory:\n{}", spilling.join("\n"));
    println!("{card}: {kernels} kernels, no spills");
    Ok(())
}

fn amd((card, warp_size): (&str, usize)) -> Result<()> {
    // SAFETY: that file is hiprtc.
    let modules = unsafe { tooling::compile(Vendor::Amd, &tool("hip/lib/libhiprtc.so.6")?, card, warp_size, false)? };
    ensure!(modules.iter().all(|(_, code)| code.starts_with(b"\x7fELF")), "hiprtc made no machine code for {card}");
    println!("{card}: {} modules", modules.len());
    Ok(())
}
