//! Does with the PTX what NVIDIA's driver does, and reads the machine code.

use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Result, ensure};

use super::{Module, conclude, tool};

pub(super) struct Card {
    pub(super) name: &'static str,
    /// The PTX that its driver would start from.
    pub(super) target: u32,
    /// The modules that are always checked.
    sample: &'static [&'static str],
}

pub(super) const CARDS: [Card; 4] = [
    Card { name: "sm_75", target: 61, sample: &["general", "Q4_K", "IQ4_XS"] },
    Card { name: "sm_80", target: 80, sample: &["tensor", "Q6_K", "IQ3_S"] },
    Card { name: "sm_90a", target: 90, sample: &["general", "hybrid", "tensor", "Q4_K", "Q8_0", "F16"] },
    Card { name: "sm_120", target: 90, sample: &["tensor", "Q4_K", "MXFP4"] },
];

/// An instruction, as the parts that its name must have.
type Instruction = &'static [&'static str];
const LOAD_16_BYTES: Instruction = &["LDG", "128"];
const COPY_16_BYTES: Instruction = &["LDGSTS", "128"];
const LOAD_MATRICES: Instruction = &["LDSM"];

/// What the names of the hot kernels start with, and what their machine code must have.
const HOT_KERNELS: [(&str, &[Instruction]); 7] = [
    ("matvec", &[LOAD_16_BYTES]),
    ("matvec_Q", &[&["IDP", "4A"]]),
    ("tiles_dp4a_", &[&["IDP", "4A"], LOAD_16_BYTES]),
    ("tiles_mma_", &[&["IMMA"], LOAD_MATRICES, COPY_16_BYTES]),
    ("gemm_mma_", &[&["HMMA"], LOAD_MATRICES, COPY_16_BYTES]),
    ("attend_mma_", &[&["HMMA"], LOAD_MATRICES, COPY_16_BYTES]),
    ("attend_split_f16", &[LOAD_16_BYTES]),
];

impl Card {
    pub(super) fn check(&self, modules: &[Module], all: bool, print: bool) -> Result<()> {
        for name in self.sample {
            ensure!(modules.iter().any(|(known, _)| known == name), "there is no module {name} for {}", self.name);
        }
        let (folder, mut kernels, mut faults) = (tempfile::tempdir()?, 0, Vec::new());
        for (_, ptx) in modules.iter().filter(|(name, _)| all || self.sample.contains(name)) {
            std::fs::write(folder.path().join("module.ptx"), ptx.strip_suffix(b"\0").unwrap_or(ptx))?;
            let flags = ["--verbose", "--gpu-name", self.name, "--output-file", "module.cubin", "module.ptx"];
            let report = String::from_utf8(run("ptxas/nvidia/cuda_nvcc/bin/ptxas", &flags, folder.path())?.stderr)?;
            let mut is_hot = false;
            for (name, section) in sections(&report, "Compiling entry function '", '\'') {
                if print {
                    println!("{name:24} {}", line_with(section, "registers").split_once("Used ").unwrap_or_default().1);
                }
                faults.extend(local_memory(section).map(|used| format!("{name} uses local memory: {used}")));
                (kernels, is_hot) = (kernels + 1, is_hot || wanted(name).next().is_some());
            }
            if is_hot {
                let flags = ["--print-code", "--no-dataflow", "module.cubin"];
                let listing = run("nvdisasm/nvidia/cu13/bin/nvdisasm", &flags, folder.path())?.stdout;
                faults.extend(missing_instructions(&String::from_utf8(listing)?)?);
            }
        }
        conclude(self.name, kernels, &faults)
    }
}

fn run(program: &str, flags: &[&str], folder: &Path) -> Result<Output> {
    let output = Command::new(tool(program)?).current_dir(folder).args(flags).output()?;
    ensure!(output.status.success(), "{program} {}:\n{}", flags.join(" "), String::from_utf8_lossy(&output.stderr));
    Ok(output)
}

/// Each kernel's name, which stands between `before` and `after`, and its part of the text.
fn sections<'a>(text: &'a str, before: &'a str, after: char) -> impl Iterator<Item = (&'a str, &'a str)> {
    text.split(before).skip(1).filter_map(move |section| section.split_once(after))
}

fn line_with<'a>(text: &'a str, word: &str) -> &'a str {
    text.lines().find(|line| line.contains(word)).unwrap_or_default().trim()
}

/// An array in local memory is as slow as a spill.
fn local_memory(report: &str) -> Option<&str> {
    Some(line_with(report, "spill"))
        .filter(|&line| line != "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
}

fn wanted(kernel: &str) -> impl Iterator<Item = Instruction> {
    HOT_KERNELS
        .iter()
        .filter(move |(start, _)| kernel.starts_with(start))
        .flat_map(|(_, wanted)| wanted.iter().copied())
}

fn missing_instructions(listing: &str) -> Result<Vec<String>> {
    let kernels: Vec<_> = sections(listing, "\n.text.", ':').collect();
    ensure!(!kernels.is_empty(), "nvdisasm's listing has no kernel");
    let has = |code: &str, parts: Instruction| {
        code.split_whitespace().any(|word| parts.iter().all(|part| word.split('.').any(|own| own == *part)))
    };
    let missing = |(name, code)| {
        wanted(name)
            .filter(move |parts| !has(code, parts))
            .map(move |parts| format!("{name} has no {}", parts.join(".")))
    };
    Ok(kernels.into_iter().flat_map(missing).collect())
}

#[cfg(test)]
mod tests {
    use axletree_cuda::tooling;

    use super::*;

    #[test]
    fn each_rule_is_for_a_kernel_that_exists() {
        let ptx: Vec<u8> = [61, 90]
            .into_iter()
            .flat_map(|target| tooling::embedded(target).unwrap())
            .flat_map(|(_, ptx)| ptx)
            .collect();
        let ptx = String::from_utf8(ptx).unwrap();
        HOT_KERNELS.iter().for_each(|(start, _)| assert!(ptx.contains(&format!(".entry {start}")), "{start}"));
    }

    #[test]
    fn a_slow_kernel_that_spills_fails() {
        if tool("ptxas").is_err() && std::env::var_os("CI").is_none() {
            return eprintln!("skipped: scripts/install-gpu-tools has not been run");
        }
        let ptx = ".version 8.0\n.target sm_80\n.address_size 64
            .visible .entry tiles_mma_planted(.param .u64 words) {
                .local .align 4 .b8 array[256]; .reg .b64 %base, %at; .reg .b32 %word;
                ld.param.u64 %base, [words]; ld.global.u64 %at, [%base]; ld.global.u32 %word, [%base+8];
                st.local.u32 [%at], %word; ld.local.u32 %word, [array+4]; st.global.u32 [%base], %word; ret;
            }";
        let card = Card { name: "sm_80", target: 80, sample: &["planted"] };
        let error = card.check(&[("planted", ptx.into())], false, false).unwrap_err().to_string();
        for part in ["uses local memory: 256 bytes", "has no IMMA", "has no LDGSTS.128"] {
            assert!(error.contains(part), "{error}");
        }
    }
}
