//! The conformance suite, on each vendor and each path through the kernels.

use axletree_conformance::{Outcome, Suite};
use axletree_core::Device;
use axletree_cuda::Vendor;

use crate::stand_in::{fast_paths, stand_in};

/// What the backend may decline. Anything else that it declines fails the test.
const LIMITS: [&str; 12] = [
    "experts must be stored as weights",
    "cannot compute in host memory",
    "cannot reshape strided blocks",
    "only blocks that it writes are Q8_0 and Q4_0",
    "no kernels for IQ1_",
    "no kernels for IQ2_",
    "no kernels for IQ3_",
    "no kernels for TQ",
    "no kernels for NVFP4",
    "no kernels for Q1_0",
    "no kernels for Q2_0",
    "no kernels for F8_E4M3",
];

/// `paths` says whether the device must be using its tensor cores, and BLAS.
fn passes(device: &Device, paths: [bool; 2], filters: &[&str]) {
    assert_eq!(fast_paths(device), paths);
    for filter in filters {
        let report = Suite::new().filter(filter).run(device);
        assert!(report.is_ok() && report.passed() > 0, "{filter}: {report}");
        for case in report.cases() {
            if let Outcome::Unsupported(reason) = &case.outcome {
                assert!(LIMITS.iter().any(|limit| reason.contains(limit)), "{case}");
            }
        }
    }
}

#[test]
fn cuda_with_its_own_tensor_core_kernels() {
    passes(&stand_in!().device("blas=0"), [true, false], &[""]);
}

#[test]
fn hip_with_blas_and_warps_of_64() {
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
