//! Every tier that this CPU runs passes the conformance suite.

use axletree_conformance::Suite;
use axletree_core::{Registry, RunOptions};
use axletree_cpu::CpuBackend;

fn conforms(tier: &str, threads: usize) {
    if !CpuBackend::tiers().contains(&tier) {
        return eprintln!("skipped: this CPU cannot run the {tier} tier");
    }
    let device = Registry::new().with(CpuBackend::with_tier(tier)).best().unwrap();
    assert_eq!(device.info().feature("tier"), Some(tier));
    let report = Suite::new().options(RunOptions::new().threads(threads)).run(&device);
    assert!(report.is_ok(), "{report}");
    println!("{tier}: {report}");
}

#[test]
fn best_tier_on_one_thread() {
    conforms(CpuBackend::tiers()[0], 1);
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
}
