//! The command on a machine whose only Vulkan device is lavapipe.

#![cfg(all(target_os = "linux", feature = "wgpu"))]

use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;

const BENCH: &str = "bench -m random:tiny:Q8_0 -p 0 -n 2 -r 1 -o json";

/// The folder that `script` prints and `variable` names, or `None` to skip.
fn folder(variable: &str, script: &str) -> Option<PathBuf> {
    let folder = env::var_os(variable);
    if folder.is_none() {
        assert!(env::var_os("CI").is_none(), "{variable} must be set in CI");
        eprintln!("skipped: set {variable} to what scripts/{script} prints");
    }
    folder.map(PathBuf::from)
}

struct Lavapipe(PathBuf);

impl Lavapipe {
    fn find() -> Option<Lavapipe> {
        folder("AXLETREE_VULKAN_TOOLS", "install-vulkan-tools").map(Lavapipe)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_axletree"));
        command
            .args(line.split(' '))
            .env("LD_LIBRARY_PATH", self.0.join("loader"))
            .env("VK_DRIVER_FILES", self.0.join("share/vulkan/icd.d/lvp_icd.x86_64.json"))
            .env("AXLETREE_WGPU_DISABLE", "matrices")
            .env("GALLIVM_PERF", "nopt")
            .env_remove("XDG_RUNTIME_DIR");
        command
    }

    /// The results as JSON if the command succeeds, and what it says besides.
    fn run(&self, line: &str, variables: &[(&str, &str)]) -> (Option<Value>, String) {
        let output = self.command(line).envs(variables.iter().copied()).output().unwrap();
        let results = output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap());
        (results, String::from_utf8(output.stderr).unwrap())
    }
}

#[test]
fn it_is_listed_quietly_and_not_chosen() {
    let Some(lavapipe) = Lavapipe::find() else { return };
    let (list, said) = lavapipe.run("devices --json", &[]);
    let devices = list.unwrap()["devices"].as_array().unwrap().clone();
    let device = devices.iter().find(|device| device["name"] == "Vulkan0").unwrap();
    assert_eq!((&device["kind"], &device["automatic"], said.as_str()), (&"software".into(), &false.into(), ""));
}

#[test]
fn a_run_on_the_cpu_does_not_load_vulkan() {
    let Some(lavapipe) = Lavapipe::find() else { return };
    let loads = |line: &str| lavapipe.run(line, &[("VK_LOADER_DEBUG", "driver")]).1.contains("lvp_icd");
    assert!(loads("devices --json") && !loads(&format!("{BENCH} --device CPU")));
}

#[test]
fn it_runs_and_is_measured_when_named_but_cannot_be_captured() {
    let Some(lavapipe) = Lavapipe::find() else { return };
    let (rows, said) = lavapipe.run(&format!("{BENCH} --device Vulkan0 --strict"), &[]);
    assert!(rows.expect(&said)[0]["avg_ts"].as_f64().unwrap() > 0.0);
    let (rates, said) = lavapipe.run("devices --measure Vulkan0 --json", &[]);
    assert!(rates.expect(&said)["copy_bytes_per_second"].as_f64().unwrap() > 0.0);
    let (rows, said) = lavapipe.run(&format!("{BENCH} --device Vulkan0 --gpu-capture run.gputrace"), &[]);
    assert!(rows.is_none() && said.contains("run.gputrace") && said.contains("only Metal"), "{said}");
}

#[test]
fn every_architecture_plans_on_it_with_no_fallback() {
    let Some((lavapipe, fixtures)) = Lavapipe::find().zip(folder("AXLETREE_FIXTURES", "setup-fixtures")) else {
        return;
    };
    let answers: Value = serde_json::from_slice(&fs::read(fixtures.join("answers.json")).unwrap()).unwrap();
    let mut wrong = Vec::new();
    for (name, answer) in ["architectures", "embeddings"].iter().flat_map(|kind| answers[kind].as_object().unwrap()) {
        for model in [name.clone()].into_iter().chain((answer["gguf"] != false).then(|| format!("{name}.gguf"))) {
            let line = format!("plan -m {} --device Vulkan0 --strict --json", fixtures.join(&model).display());
            let (plan, said) = lavapipe.run(&line, &[]);
            let is_one_run = |route: &Value| {
                route["runs"].as_array().unwrap().iter().filter(|run| run["device"] == "Vulkan0").count() == 1
            };
            if !plan.as_ref().is_some_and(|plan| is_one_run(&plan["token"]) && is_one_run(&plan["batch"])) {
                wrong.push(format!("{model}: {said}{}", plan.unwrap_or_default()));
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_missing_driver_or_a_bad_setting_is_the_reason_for_no_device() {
    let Some(lavapipe) = Lavapipe::find() else { return };
    for (variable, reason) in [("VK_DRIVER_FILES", "no Vulkan driver"), ("AXLETREE_WGPU_DISABLE", "takes subgroups")] {
        let (rows, said) = lavapipe.run(&format!("{BENCH} --device Vulkan0"), &[(variable, "absent")]);
        assert!(rows.is_none() && said.contains(reason), "{said}");
    }
}

/// The resident part of what a process may write. lavapipe's memory is a file, and its compiler's comes and goes in the heap.
fn writable_kib(smaps: &str) -> u64 {
    let (mut counts, mut total) = (false, 0);
    for line in smaps.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["Rss:", kib, _] if counts => total += kib.parse::<u64>().unwrap(),
            [range, access, ..] if range.contains('-') => {
                counts = access.starts_with("rw") && !line.ends_with("[heap]")
            }
            _ => {}
        }
    }
    total
}

#[test]
fn a_model_runs_from_its_mapped_file_with_no_private_copy() {
    let Some((lavapipe, fixtures)) = Lavapipe::find().zip(folder("AXLETREE_FIXTURES", "setup-fixtures")) else {
        return;
    };
    let model = fixtures.join("smollm2-q8_0.gguf");
    let text_and_memory = |disabled| {
        let mut command = lavapipe.command("run --device Vulkan0 --strict --raw -p One -n 99 -c 256 -b 4 --temp 0 -m");
        command.arg(&model).env("AXLETREE_WGPU_DISABLE", disabled).stdout(Stdio::piped()).stderr(Stdio::null());
        // By the first token every weight has been read, and the compiler has given back its memory.
        let (mut child, mut text) = (command.spawn().unwrap(), [0; 2]);
        child.stdout.as_mut().unwrap().read_exact(&mut text).unwrap();
        let smaps = fs::read_to_string(format!("/proc/{}/smaps", child.id())).unwrap();
        child.kill().and_then(|()| child.wait()).unwrap();
        (text, writable_kib(&smaps) << 10)
    };
    let (mapped, copied) = (text_and_memory("matrices"), text_and_memory("matrices,mapping"));
    let size = model.metadata().unwrap().len();
    assert!(mapped.0 == copied.0 && mapped.1 < size && size < copied.1, "{mapped:?} and {copied:?}");
}
