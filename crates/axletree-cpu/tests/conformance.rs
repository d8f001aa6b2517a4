//! Every tier that this CPU runs passes the conformance suite.
//!
//! For emulators, `AXLETREE_TEST_SUBSET=1` runs only some cases: every op, and every weight type with one token, a few
//! and a batch.

use std::collections::BTreeSet;

use axletree_conformance::{Outcome, Suite, fuzz};
use axletree_core::{Registry, RunOptions};
use axletree_cpu::CpuBackend;

const SUBSET: [&str; 14] = [
    "dense/67x5x3x2",
    "/extremes",
    "matmul/ x37x1",
    "matmul/ weights/ x62x1",
    "matmul/ weights/ x62x3",
    "matmul/ q weights/saturating",
    "matmul_id/ /skipped_slots",
    "attention/ /37_cells",
    "attention/ /17_cells",
    "chain/layer/q4_k/reused/",
    "get_rows/ /weights",
    "set_rows/ /i64/dense",
    "copy/ /ties_and_limits",
    "buffer/partial_access",
];

/// The filters to run. A group of cases of which the subset holds nothing runs whole.
fn filters() -> Vec<String> {
    if std::env::var_os("AXLETREE_TEST_SUBSET").is_none_or(|value| value != "1") {
        return vec![String::new()];
    }
    let groups = |words: &str| -> BTreeSet<String> {
        Suite::new()
            .filter(words)
            .names()
            .iter()
            .flat_map(|name| name.split_inclusive('/').next())
            .map(Into::into)
            .collect()
    };
    let left_out = &groups("") - &SUBSET.into_iter().flat_map(groups).collect();
    SUBSET.into_iter().map(String::from).chain(left_out).collect()
}

fn conforms(tier: &str, threads: usize) {
    if !CpuBackend::tiers().contains(&tier) {
        assert!(std::env::var_os("CI").is_none(), "this CPU cannot run the {tier} tier; leave it out with --skip");
        return eprintln!("skipped: this CPU cannot run the {tier} tier");
    }
    let device = Registry::new().with(CpuBackend::with_tier(tier)).best().unwrap();
    assert_eq!(device.info().feature("tier"), Some(tier));
    let (mut passed, mut failures) = (BTreeSet::new(), Vec::new());
    for filter in filters() {
        let report = Suite::new().filter(&filter).options(RunOptions::new().threads(threads)).run(&device);
        assert!(report.cases().len() > report.unsupported(), "no case ran for {filter:?}");
        if filter.is_empty() {
            report.assert_declines_as_in(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/declined.txt"));
        }
        failures.extend(report.failures().map(ToString::to_string));
        let passes = report.cases().iter().filter(|case| case.outcome == Outcome::Passed);
        passed.extend(passes.map(|case| case.name.clone()));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    println!("the {tier} tier passed {} cases", passed.len());
}

#[test]
fn best_tier_on_one_thread() {
    conforms(CpuBackend::tiers()[0], 1);
}

/// What `fuzz/` does at length. `AXLETREE_TEST_PROGRAMS` sets the count.
#[test]
fn random_programs_match_the_reference() {
    let count = std::env::var("AXLETREE_TEST_PROGRAMS").map_or(500, |count| count.parse().unwrap());
    let device = |tier: &&str| Registry::new().with(CpuBackend::with_tier(tier)).best().unwrap();
    let (devices, mut passed, mut failures) = (Vec::from_iter(CpuBackend::tiers().iter().map(device)), 0, Vec::new());
    for seed in 0..count {
        let mut bytes = [0; 256];
        fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
        let report = fuzz(&devices[seed % devices.len()], &bytes, &RunOptions::new().threads(1 + seed % 2));
        passed += report.passed();
        failures.extend(report.failures().map(|failure| format!("seed {seed}: {failure}")));
    }
    assert!(failures.is_empty() && passed > count * 9 / 10, "{passed} passed\n{}", failures.join("\n"));
}

#[test]
fn portable() {
    conforms("portable", 4);
}

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    #[test]
    fn avx2() {
        super::conforms("avx2", 4);
    }

    #[test]
    fn avx_vnni() {
        super::conforms("avx-vnni", 4);
    }

    #[test]
    fn avx512_vnni() {
        super::conforms("avx512-vnni", 4);
    }

    #[test]
    fn avx512_bf16() {
        super::conforms("avx512-bf16", 4);
    }
}

#[cfg(target_arch = "aarch64")]
mod aarch64 {
    #[test]
    fn neon() {
        super::conforms("neon", 4);
    }

    #[test]
    fn dotprod() {
        super::conforms("dotprod", 4);
    }

    #[test]
    fn i8mm() {
        super::conforms("i8mm", 4);
    }
}
