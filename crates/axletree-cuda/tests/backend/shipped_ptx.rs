//! The PTX that NVIDIA's cards are given: all of it is understood, and faults planted in it are found.

use std::ffi::CStr;

use axletree_cuda::tooling;

use crate::discovery::assert_mentions;
use crate::stand_in::{fast_paths, stand_in};

fn kernel_names(ptx: &[u8]) -> impl Iterator<Item = &str> {
    str::from_utf8(ptx).unwrap().split(".entry ").skip(1).map(|rest| rest.split('(').next().unwrap())
}

#[test]
fn every_instruction_of_every_kernel_is_known() {
    let stand_in = stand_in!("quiet" = 1);
    let mut unknown = Vec::new();
    for target in tooling::PTX_TARGETS {
        for (_, ptx) in tooling::embedded(target).expect("run `cargo xtask kernels`") {
            let module = CStr::from_bytes_with_nul(&ptx).unwrap();
            unknown.extend(kernel_names(&ptx).filter_map(|name| stand_in.run(module, name, [0, 0], &mut []).err()));
        }
    }
    assert!(unknown.is_empty(), "tests/stand_in/ptx must learn these:\n{}", unknown.join("\n"));
}

/// The self-test reaches these instructions, given enough multiprocessors for attention to split its cache.
#[test]
fn a_missing_barrier_fence_or_wait_is_found() {
    for (instruction, message) in [
        ("bar.sync", "a race within a block"),
        ("membar.gl", "a race between blocks"),
        ("cp.async.wait_group", "a copy that was not waited for"),
        ("griddepcontrol.wait", "a race with the kernel before"),
    ] {
        let stand_in = stand_in!("quiet" = 1, "multiprocessors" = 16);
        stand_in.plant(instruction, "//");
        assert!(stand_in.device("blas=0,overlap=1").stream().is_err(), "{instruction}");
        assert_mentions(stand_in.fault(), &[message]);
    }
}

#[test]
fn a_wrong_modifier_in_inline_assembly_is_found() {
    let stand_in = stand_in!();
    stand_in.plant(".x4.trans.", ".x4.");
    assert_eq!(fast_paths(&stand_in.device("blas=0")), [false, false]);
    stand_in.plant("dp4a.s32.s32", "dp4a.u32.s32");
    assert_mentions(stand_in.device("blas=0").stream().unwrap_err(), &["self-test"]);
}
