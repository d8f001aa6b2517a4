//! What hosts do with a model besides plain generation.

use crate::host::{hosts, work_of};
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
    runs_whole(&["scenario=unified"], Rounding::F16);
}

#[test]
fn recurrent_states_stay_apart_and_survive_being_restored() {
    for host in hosts() {
        let models =
            ["qwen35", "kimi-linear", "lfm2", "granitehybrid", "mamba", "rwkv7"].map(|name| format!("{name}-f16"));
        for model in models.iter().filter(|model| host.knows(model)) {
            for options in [["scenario=streams"], ["scenario=state"]] {
                Run::ours(&host, model, &options).assert_matches(&Run::stock(&host, model, &options), Rounding::F16);
            }
        }
    }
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
fn every_cache_type_that_the_tools_offer_runs_whole() {
    for cache in ["bf16", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"] {
        runs_whole(&[&format!("cache={cache}")], Rounding::EightBits);
    }
}

#[test]
fn a_declined_write_to_the_cache_is_reported_and_done_by_the_host_in_our_memory() {
    matches_stock(&["cache=mxfp4"], Rounding::EightBits, |run| {
        run.assert_whole();
        assert_eq!(run.log.matches("Axletree leaves SET_ROWS(f32, i64, mxfp4) -> mxfp4 to the host").count(), 1);
    });
}

#[test]
fn the_run_after_an_abort_is_correct() {
    for host in hosts() {
        Run::ours(&host, MODEL, &["scenario=abort"]).assert_matches(&Run::stock(&host, MODEL, &[]), Rounding::F16);
    }
}
