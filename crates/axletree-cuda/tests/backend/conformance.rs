//! The conformance suite, on each vendor and each path through the kernels.

use axletree_conformance::Suite;
use axletree_core::Device;
use axletree_cuda::Vendor;

use crate::stand_in::{fast_paths, stand_in};

/// `paths` says whether the device must be using its tensor cores, and BLAS.
fn passes(device: &Device, paths: [bool; 2], filters: &[&str]) {
    assert_eq!(fast_paths(device), paths);
    for filter in filters {
        let report = Suite::new().filter(filter).run(device);
        assert!(report.is_ok() && report.passed() > 0, "{filter}: {report}");
        if filter.is_empty() {
            report.assert_declines_as_in(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/declined.txt"));
        }
    }
}

#[test]
fn the_whole_suite_passes_on_cuda_with_its_own_tensor_core_kernels() {
    passes(&stand_in!().device("blas=0"), [true, false], &[""]);
}

#[test]
fn the_whole_suite_passes_on_hip_with_blas_and_warps_of_64() {
    let stand_in = stand_in!("warp_size" = 64, "shared_bytes" = 65536);
    passes(&stand_in.registry(Vendor::Amd, "").device("ROCm0").unwrap(), [false, true], &[""]);
}

/// Some rows no longer fit in shared memory, and matrices are expanded in parts.
#[test]
fn an_old_card_with_little_memory_to_work_in() {
    let stand_in = stand_in!("capability" = 61, "shared_bytes" = 4096);
    passes(&stand_in.device("blas=0,expand_kib=1"), [false, false], &["matmul/q6_k", "matmul/f16/weights/2304"]);
}

#[test]
fn many_multiprocessors() {
    let stand_in = stand_in!("multiprocessors" = 132);
    passes(&stand_in.device("matvec_threads_64=1"), [true, true], &["attention/f16 cells", "chain/layer/q4_k/reused"]);
}
