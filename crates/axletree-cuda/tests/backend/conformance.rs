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
    passes(&stand_in.registry(Vendor::Amd, "tile_tokens=32").device("ROCm0").unwrap(), [true, true], &[""]);
}

/// Between them these have a scale for 16 or for 32 values, with and without a bias.
const TILE_CASES: [&str; 6] = ["q8_0/ x70", "q4_k/ x17", "q2_k/ x17", "q6_k/ x17", "matmul_id/q4_0 x19", "iq3_s/ x17"];

#[test]
fn each_other_engine_multiplies_tiles() {
    for (chip, warp_size, kernel) in [(0x1100, 32, "wmma"), (0x1201, 32, "wmma12"), (0x906, 64, "dp4a")] {
        let stand_in = stand_in!("chip" = chip, "warp_size" = warp_size);
        let device = stand_in.registry(Vendor::Amd, "blas=0").device("ROCm0").unwrap();
        passes(&device, [kernel != "dp4a", false], &TILE_CASES);
        assert!(stand_in.get(&format!("ran:tiles_{kernel}_Q2_K")) > 0, "{kernel}");
    }
    passes(&stand_in!("capability" = 61, "shared_bytes" = 48 << 10).device("blas=0"), [false, false], &TILE_CASES);
}

/// Tiles and some rows no longer fit in shared memory, and matrices are expanded in parts.
#[test]
fn an_old_card_with_little_memory_to_work_in() {
    let stand_in = stand_in!("capability" = 61, "shared_bytes" = 4096);
    passes(&stand_in.device("blas=0,expand_kib=1"), [false, false], &["matmul/q6_k", "matmul/f16/weights/2304"]);
}

#[test]
fn many_multiprocessors() {
    let stand_in = stand_in!("multiprocessors" = 132);
    let cases = ["attention/f16 cells", "latent/20", "chain/layer/q4_k/reused", "q4_k/ 8448x35x27", "q8_0/ 2304x21"];
    passes(&stand_in.device("matvec_threads_64=1"), [true, true], &cases);
}
