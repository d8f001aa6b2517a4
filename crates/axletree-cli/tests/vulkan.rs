//! The command on a machine whose only Vulkan device is lavapipe.

#![cfg(all(target_os = "linux", feature = "wgpu"))]

use std::env;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

const BENCH: &str = "bench -m random:tiny:Q8_0 -p 0 -n 2 -r 1 -o json";

struct Lavapipe(PathBuf);

impl Lavapipe {
    fn find() -> Option<Lavapipe> {
        let tools = env::var_os("AXLETREE_VULKAN_TOOLS");
        if tools.is_none() {
            assert!(env::var_os("CI").is_none(), "AXLETREE_VULKAN_TOOLS must be set in CI");
            eprintln!("skipped: set AXLETREE_VULKAN_TOOLS to what scripts/install-vulkan-tools prints");
        }
        tools.map(|folder| Lavapipe(folder.into()))
    }

    /// The results as JSON if the command succeeds, and what it says besides.
    fn run(&self, line: &str, variables: &[(&str, &str)]) -> (Option<Value>, String) {
        let output = Command::new(env!("CARGO_BIN_EXE_axletree"))
            .args(line.split(' '))
            .env("LD_LIBRARY_PATH", self.0.join("loader"))
            .env("VK_DRIVER_FILES", self.0.join("share/vulkan/icd.d/lvp_icd.x86_64.json"))
            .env("AXLETREE_WGPU_DISABLE", "matrices")
            .env("GALLIVM_PERF", "nopt")
            .env_remove("XDG_RUNTIME_DIR")
            .envs(variables.iter().copied())
            .output()
            .unwrap();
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
fn a_missing_driver_or_a_bad_setting_is_the_reason_for_no_device() {
    let Some(lavapipe) = Lavapipe::find() else { return };
    for (variable, reason) in
        [("VK_DRIVER_FILES", "no Vulkan driver"), ("AXLETREE_WGPU_DISABLE", "subgroups, matrices")]
    {
        let (rows, said) = lavapipe.run(&format!("{BENCH} --device Vulkan0"), &[(variable, "absent")]);
        assert!(rows.is_none() && said.contains(reason), "{said}");
    }
}
