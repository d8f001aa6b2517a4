//! What hosts do with a model besides plain generation.

use crate::host::{hosts, simulated_gpus, work_of};
use crate::run::{Rounding, Run};

const MODEL: &str = "llama-f16";

/// Runs Llama with these options as well as on the stock backend, and lets `check` look at our run.
fn matches_stock(options: &[&str], rounding: Rounding, check: impl Fn(&Run)) {
    for host in hosts() {
        check(Run::ours(&host, MODEL, options).assert_matches(&Run::stock(&host, MODEL, options), rounding));
    }
}

fn runs_whole(options: &[&str], rounding: Rounding) {
    matches_stock(options, rounding, |run| _ = run.assert_whole());
}

#[test]
fn steps_reuse_one_translation() {
    // Two graphs for the prompt and one for each of six steps.
    matches_stock(&[], Rounding::F16, |run| assert_eq!(work_of("Axletree", &run.log)[1..], [8, 3]));
}

#[test]
fn restored_state_continues_the_same() {
    for host in hosts() {
        for flash in ["flash=0", "flash=1"] {
            let restored = Run::ours(&host, MODEL, &[flash, "scenario=state"]);
            restored.assert_matches(&Run::stock(&host, MODEL, &[flash]), Rounding::F16);
            assert_eq!(restored.distance(&Run::ours(&host, MODEL, &[flash])), 0.0);
        }
    }
}

#[test]
fn a_context_shift_matches() {
    runs_whole(&["scenario=shift"], Rounding::F16);
    runs_whole(&["scenario=shift", "cache=q8_0"], Rounding::EightBits);
}

#[test]
fn parallel_sequences_match() {
    for flash in ["flash=0", "flash=1"] {
        runs_whole(&["scenario=streams", flash], Rounding::F16);
    }
    matches_stock(&["scenario=unified"], Rounding::F16, |_| {});
}

#[test]
fn a_lora_adapter_matches() {
    for host in hosts() {
        let lora = format!("lora={}", host.model("llama-lora").display());
        for (model, rounding) in [(MODEL, Rounding::F16), ("llama-quantized", Rounding::EightBits)] {
            let adapted = Run::ours(&host, model, &[&lora]);
            adapted.assert_matches(&Run::stock(&host, model, &[&lora]), rounding).assert_whole();
            assert!(adapted.distance(&Run::stock(&host, model, &[])) > 5.0 * rounding.tolerance());
        }
    }
}

#[test]
fn partial_offload_matches() {
    for host in hosts() {
        // Hosts differ in whether the output counts as a layer.
        for layers in ["layers=1", "layers=2"] {
            let partial = Run::ours(&host, MODEL, &[layers]);
            partial.assert_matches(&Run::stock(&host, MODEL, &[]), Rounding::F16);
            assert!(partial.ops_elsewhere().contains(&"MUL_MAT"));
        }
    }
}

#[test]
fn loading_without_mmap_matches() {
    runs_whole(&["mmap=0"], Rounding::F16);
}

#[test]
fn a_host_that_inspects_products_sees_their_inputs() {
    runs_whole(&["scenario=inspect", "flash=0"], Rounding::F16);
}

#[test]
fn a_declined_write_to_the_cache_is_reported_and_done_by_the_host() {
    matches_stock(&["cache=iq4_nl"], Rounding::EightBits, |run| {
        assert!(run.ops_elsewhere().contains(&"SET_ROWS"));
        assert_eq!(run.log.matches("Axletree leaves SET_ROWS(f32, i64, iq4_nl) -> iq4_nl to the host").count(), 1);
    });
}

#[test]
fn the_host_runs_a_declined_op_in_place_in_our_memory() {
    for host in hosts() {
        let options = ["flash=0", "cache=f32"];
        let ours = Run::ours(&host, "qwen2vl-f32", &options);
        ours.assert_matches(&Run::stock(&host, "qwen2vl-f32", &options), Rounding::F32);
        assert_eq!(ours.ops_elsewhere(), ["GET_ROWS", "ROPE"]);
    }
}

#[test]
fn the_run_after_an_abort_is_correct() {
    for host in hosts() {
        Run::ours(&host, MODEL, &["scenario=abort"]).assert_matches(&Run::stock(&host, MODEL, &[]), Rounding::F16);
    }
}

#[test]
fn two_gpus_share_the_layers() {
    for host in hosts() {
        let options = ["scenario=shift", "mmap=0", "devices=Axletree-SIM0,Axletree-SIM1"];
        let split = Run::new(&host, Some(&simulated_gpus()), "qwen2-f16", &options);
        split.assert_matches(&Run::stock(&host, "qwen2-f16", &options[..2]), Rounding::F16).assert_whole();
        assert!(["Axletree-SIM0", "Axletree-SIM1"].iter().all(|device| work_of(device, &split.log)[0] > 0));
    }
}

#[test]
fn a_gpu_failure_is_the_status_of_its_own_call() {
    for host in hosts() {
        let failed = Run::new(&host, Some(&simulated_gpus()), MODEL, &["scenario=fail", "devices=Axletree-SIM2"]);
        failed.assert_matches(&Run::stock(&host, MODEL, &[]), Rounding::F16);
        assert!(failed.log.contains("axletree: SIM2: simulated failure"), "the cause was not logged");
    }
}
