//! What hosts do with several GPUs, with one that they borrow, and with an integrated one.

use crate::host::{Host, built, hosts, simulated_gpus, work_of};
use crate::run::{Rounding, Run};

const MODEL: &str = "llama-f16";

/// The graphs that a device left running, and the bytes that it copied in the background.
fn in_flight(device: &str, run: &Run) -> [u64; 2] {
    let line = run.log.lines().find_map(|line| line.split_once(&format!("axletree: {device} left ")));
    let counts = line.map(|(_, rest)| rest.split(' ').filter_map(|word| word.parse().ok()).collect::<Vec<_>>());
    counts.map_or([0; 2], |counts| counts.try_into().unwrap())
}

/// Both drivers do nothing until they are waited for, so a missing wait gives wrong logits.
fn check_pipeline(host: &Host, plugin: &std::path::Path, [first, second]: [&str; 2], options: &[&str]) {
    let run = Run::new(
        host,
        Some(plugin),
        "qwen2-f16",
        &[options, &["blas=0", &format!("devices={first},{second}")]].concat(),
    );
    run.assert_matches(&Run::stock(host, "qwen2-f16", options), Rounding::F16).assert_whole();
    assert!(run.log.contains("pipeline parallelism enabled"), "{}", host.name);
    for device in [first, second] {
        // The first graph may have no outputs, and so nothing for the last device to do.
        let (graphs, ahead) = (work_of(device, &run.log)[1], in_flight(device, &run)[0]);
        assert!(ahead > 0 && ahead + 1 >= graphs, "{}: {device} left {ahead} of {graphs}", host.name);
    }
    assert!(in_flight(second, &run)[1] > 0);
}

#[test]
fn two_gpus_are_a_pipeline() {
    for host in hosts() {
        check_pipeline(&host, &simulated_gpus(), ["Axletree-SIM0", "Axletree-SIM1"], &["scenario=shift", "mmap=0"]);
    }
}

#[test]
fn a_lone_gpus_failure_is_the_status_of_its_own_call() {
    for host in hosts() {
        let failed = Run::new(&host, Some(&simulated_gpus()), MODEL, &["scenario=fail", "devices=Axletree-SIM2"]);
        failed.assert_matches(&Run::stock(&host, MODEL, &[]), Rounding::F16);
        assert!(failed.log.contains("axletree: SIM2: simulated failure"), "the cause was not logged");
    }
}

#[test]
fn a_failure_in_a_pipeline_spoils_its_logits_and_fails_the_next_call() {
    for host in hosts() {
        let options = ["scenario=fail-late", "blas=0", "devices=Axletree-SIM2,Axletree-SIM0"];
        let failed = Run::new(&host, Some(&simulated_gpus()), MODEL, &options);
        failed.assert_matches(&Run::stock(&host, MODEL, &[]), Rounding::F16);
        assert!(failed.log.contains("axletree: SIM2: simulated failure"), "the cause was not logged");
    }
}

#[test]
fn rows_are_split() {
    for host in hosts() {
        let lora = format!("lora={}", host.model("llama-lora").display());
        for (model, option) in [(MODEL, lora.as_str()), ("qwen3moe-f16", "mmap=0")] {
            let options = [option, "prompt=5", "steps=2", "split=row", "devices=Axletree-SIM0,Axletree-SIM1"];
            // SIM2 would fail, and a split takes in every GPU that has a share.
            let run = Run::new(&host, Some(&simulated_gpus()), model, &[&options[..], &["shares=2"]].concat());
            run.assert_matches(&Run::stock(&host, model, &options[..3]), Rounding::F16).assert_whole();
            assert!(run.log.contains("Axletree-SIM0_Split model buffer") && !run.log.contains(" leaves "));
        }
    }
}

#[test]
fn a_prompt_borrows_a_gpu_for_experts_on_the_host() {
    for host in hosts() {
        for (mmap, is_pinned) in [("mmap=1", false), ("mmap=0", true)] {
            let (model, options) =
                ("qwen3moe-f32", [mmap, "prompt=2", "steps=1", "experts=CPU", "devices=Axletree-SIM0"]);
            let run = Run::new(&host, Some(&simulated_gpus()), model, &options);
            run.assert_matches(&Run::stock(&host, model, &options[..3]), Rounding::F16);
            assert_eq!(run.log.contains("Axletree-SIM0_Host model buffer"), is_pinned);
            // Two layers of three stacks of eight experts, of which two tokens choose two to four.
            let experts = in_flight("Axletree-SIM0", &run)[1] / (128 * 160 * 4);
            assert!((2 * 3 * 2..=2 * 3 * 4).contains(&experts), "{}: {experts}", host.name);
        }
    }
}

#[test]
fn a_host_that_names_no_device_takes_only_the_faster_of_our_cpu_and_an_integrated_gpu() {
    let (plugin, folder, devices) =
        (built("examples/libintegrated_gpu.so"), tempfile::tempdir().unwrap(), ["Axletree", "Axletree-SIM0"]);
    for mut host in hosts() {
        for (speed, faster) in [("0.8", 0), ("1.2", 1)] {
            host.environment = vec![("TRIAL_FOLDER", folder.path().into()), ("TRIAL_SPEED", speed.into())];
            for (choice, expected) in [("any", faster), (devices[1 - faster], 1 - faster)] {
                let run = Run::new(&host, Some(&plugin), MODEL, &["prompt=1", "steps=0", &format!("devices={choice}")]);
                let used = devices.map(|device| work_of(device, &run.assert_whole().log)[0] > 0);
                assert_eq!(used, [expected == 0, expected == 1], "{}: {choice} at {speed}", host.name);
            }
        }
    }
}

#[cfg(feature = "cuda")]
#[test]
fn cuda_cards_are_a_pipeline_and_take_registered_memory() {
    // One host will do, since each start tests both cards.
    if let Some(host) = crate::drivers::hosts_on_the_stand_in().first() {
        let plugin = crate::host::plugin();
        check_pipeline(host, &plugin, ["Axletree-CUDA0", "Axletree-CUDA1"], &["prompt=34", "steps=1"]);
        let mut interfaces = host.command("interfaces", Some(&plugin));
        let log = crate::host::printed(interfaces.arg("Axletree-CUDA0").env("GGML_CUDA_REGISTER_HOST", "1"));
        assert!(!log.contains("cannot pin"), "{log}");
    }
}
