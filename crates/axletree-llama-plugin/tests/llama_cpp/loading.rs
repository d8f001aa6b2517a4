//! The library file, and how hosts and their stock tools take it.

use std::process::Command;

use crate::host::{hosts, minimal_backend, plugin, printed, simulated_gpus, work_of};
use crate::run::{Rounding, Run};

#[test]
fn it_exports_only_its_entry_points_and_links_no_ggml() {
    let symbols = |kind| printed(Command::new("nm").args(["--dynamic", "--format=just-symbols", kind]).arg(plugin()));
    assert_eq!(symbols("--defined-only"), "ggml_backend_init\nggml_backend_score\n");
    assert!(!symbols("--undefined-only").contains("ggml"));
}

#[test]
fn one_exported_library_loads_in_axletree_and_in_llama_cpp() {
    let mut plugins = axletree_plugin::Plugins::new();
    plugins.load_file(minimal_backend()).unwrap();
    assert_eq!(plugins.register(axletree_core::Registry::new()).devices()[0].name(), "Minimal0");
    for host in hosts() {
        // BERT has no cache, which this backend could not write.
        let options = ["scenario=embed", "flash=0", "devices=Axletree-Minimal0"];
        let run = Run::new(&host, Some(&minimal_backend()), "bert-f32", &options);
        run.assert_matches(&Run::stock(&host, "bert-f32", &options[..2]), Rounding::F16);
        assert!(work_of("Axletree-Minimal0", &run.log)[0] > 0, "{}", run.log);
    }
}

#[test]
fn an_unknown_host_is_declined() {
    for host in hosts() {
        let message = printed(host.command("strange_host", None).arg(plugin()));
        assert!(message.contains("is not one that Axletree knows: the buffer table's size is 12"), "{message}");
        assert!(message.contains("use a llama.cpp with ggml 0.9 to 1.0"), "{message}");
    }
}

#[test]
fn the_calls_that_models_seldom_make_work() {
    for host in hosts() {
        for (library, device) in [(plugin(), "Axletree"), (simulated_gpus(), "Axletree-SIM0")] {
            let log = printed(host.command("interfaces", Some(&library)).arg(device));
            assert!(work_of(device, &log)[0] > 0, "{log}");
        }
    }
}

#[test]
fn stock_tools_run_on_it() {
    let text = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(text.path(), "\n".repeat(200)).unwrap();
    let tools = [
        ("llama-bench", "llama-quantized", vec!["-p", "16", "-n", "4", "-r", "1"]),
        ("llama-completion", "llama-quantized", vec!["-p", "w", "-n", "4", "-no-cnv"]),
        ("llama-perplexity", "llama-quantized", vec!["-c", "64", "-f", text.path().to_str().unwrap()]),
        ("llama-embedding", "bert-quantized", vec!["-p", "w", "--pooling", "mean"]),
    ];
    for host in hosts() {
        for (tool, model, arguments) in &tools {
            let tool = format!("bin/{tool}");
            if !host.path(&tool).exists() {
                assert!(std::env::var_os("CI").is_none(), "{} has no {tool}", host.name);
                eprintln!("skipped: {} has no {tool}", host.name);
                continue;
            }
            let mut command = host.command(&tool, Some(&plugin()));
            command.env("AXLETREE_PLUGIN_LOG", "1");
            let log =
                printed(command.args(["-dev", "Axletree", "-t", "2", "-m"]).arg(host.model(model)).args(arguments));
            assert!(work_of("Axletree", &log)[0] > 0, "{log}\n{command:?} did not use the plugin");
        }
    }
}
