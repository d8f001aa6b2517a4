//! What each command prints, and how it ends.

use std::fs;

use serde_json::Value;

use crate::{Desk, Gguf};

#[test]
fn run_is_repeatable_and_ends_with_the_device_and_the_speed() {
    let desk = Desk::new();
    let answer = |seed: u32| desk.succeed(&format!("run -m tiny.gguf -dev cpu -p hello -n 20 --temp 5 --seed {seed}"));
    let first = answer(1);
    assert!(first.stdout == answer(1).stdout && first.stdout != answer(2).stdout);
    let [summary] = first.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{}", first.stderr) };
    assert!(summary.starts_with("CPU (") && summary.ends_with("tokens/s"), "{summary}");
}

#[test]
fn a_failure_is_one_line_and_status_1() {
    let desk = Desk::new();
    desk.write("cut.gguf", &Gguf::tiny().bytes()[..99_999]);
    desk.write("short.txt", "too short");
    desk.write("long.txt", "word ".repeat(1 << 20));
    let cases = [
        ("run -m missing.gguf -p hi", "missing.gguf"),
        ("run -m owner/name -p hi", "HF_HUB_OFFLINE"),
        ("run -m cut.gguf -p hi", "cut off"),
        ("run -m tiny.gguf -p hello -c 4", "the context holds 4"),
        ("run -m tiny.gguf -f long.txt", "5242880 bytes, but the context holds 1024"),
        ("run -m tiny.gguf", "prompt is empty"),
        ("run -m tiny.gguf -p hi -dev CPU --memory-budget CPU=1kB", "bytes short"),
        ("run -m tiny.gguf -p hi -dev CPU -ngl 99 --strict", "strict"),
        ("run -m tiny.gguf -p hi -dev XPU", "the devices are"),
        ("run -m tiny.gguf -p hi --trace no/folder.json", "trace"),
        ("plan -m random:8B:F32 -c 16000000 -dev CPU", "not enough memory"),
        ("bench -m random:9B", "1.7B"),
        ("perplexity -m tiny.gguf -f short.txt -dev CPU", "fewer than one context"),
        ("check -dev CPU --filter nonsense", "no case"),
    ];
    for (line, cause) in cases {
        desk.run(line).assert_failed(cause);
    }
}

#[test]
fn bad_usage_is_status_2() {
    let desk = Desk::new();
    let cases = [
        ("run", "--model"),
        ("runn", "'run'"),
        ("run -m x --quantize q9", "Q8_0"),
        ("run -m x --top-p 95", "from 0 to 1"),
        ("plan -m x -ts 3;1", "3,1"),
        ("plan -m x -sm rows", "none, layer, row"),
        ("perplexity -m x -f y --chunks 0", "above 0"),
    ];
    for (line, hint) in cases {
        let outcome = desk.run(line);
        assert!(outcome.status == Some(2) && outcome.stderr.contains(hint), "{line}: {}", outcome.stderr);
    }
}

#[test]
fn devices_and_plan_print_json() {
    let desk = Desk::new();
    let listed = desk.json("devices --json");
    assert!(
        listed["devices"]
            .as_array()
            .unwrap()
            .iter()
            .any(|device| device["name"] == "CPU" && device["backend"] == "CPU")
    );
    assert!(listed["skipped"].is_array());

    let plan = desk.json("plan -m tiny.gguf -dev CPU -c 256 -ctk Q8_0 --json");
    assert_eq!(plan["devices"][0]["layers"], serde_json::json!([0, 1]));
    assert_eq!(plan["devices"][0]["cache_bytes"], 2 * 256 * (34 + 64));
    assert_eq!(plan["token"]["runs"].as_array().unwrap().len(), 1);
    assert!(desk.succeed("plan -m tiny.gguf -dev CPU").stdout.contains("| CPU    | 0-1"));
}

#[test]
fn bench_measures_every_combination() {
    let rows = Desk::new().json("bench -m random:tiny:q4_k -p 4,0 -n 2 -d 0,3 -b 2,4 -t 1 -r 2 -o json");
    let tests: Vec<_> = (rows.as_array().unwrap().iter())
        .inspect(|row| assert!(row["avg_ts"].as_f64().unwrap() > 0.0 && row["stddev_ts"].is_f64()))
        .map(|row| ["n_batch", "n_depth", "n_prompt", "n_gen"].map(|key| row[key].to_string()).concat())
        .collect();
    assert_eq!(tests, ["2040", "2002", "2340", "2302", "4040", "4002", "4340", "4302"]);
}

#[test]
fn a_profile_and_a_trace_name_the_ops() {
    let desk = Desk::new();
    let outcome = desk.succeed("bench -m random:tiny:q8_0 -dev CPU -p 4 -n 0 -r 1 --profile --trace bench.json");
    assert!(outcome.stderr.contains("matmul Q8_0") && outcome.stderr.contains("GB/s"), "{}", outcome.stderr);
    desk.succeed("run -m tiny.gguf -dev CPU -p hi -n 2 --trace run.json");
    for name in ["bench.json", "run.json"] {
        let trace: Value = serde_json::from_slice(&fs::read(desk.0.path().join(name)).unwrap()).unwrap();
        assert!(trace.to_string().contains("blk.1.ffn_down"));
    }
}

#[test]
fn check_metadata_and_completions_work() {
    let desk = Desk::new();
    assert!(desk.succeed("check -dev cpu --filter rms_norm").stdout.contains(" 0 failed"));
    assert!(desk.succeed("check -dev cpu -m tiny.gguf").stdout.contains("CPU: passed"));
    assert!(desk.succeed("metadata -m tiny.gguf").stdout.contains("llama.block_count = 2"));
    assert!(desk.succeed("completions bash").stdout.contains("--tensor-split"));
}

#[test]
fn bench_runs_sequences_in_parallel() {
    let rows = Desk::new().json("bench -m tiny.gguf -p 8 -n 4 -d 0,5 -np 3 -r 2 -o json");
    let rows = rows.as_array().unwrap();
    assert_eq!(rows.len(), 4);
    assert!(rows.iter().all(|row| row["n_parallel"] == 3 && row["avg_ts"].as_f64().unwrap() > 0.0), "{rows:?}");
}
