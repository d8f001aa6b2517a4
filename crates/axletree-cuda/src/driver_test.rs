//! Holds the driver table against NVIDIA's header and AMD's library.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use super::*;

fn tool(path: &str) -> Option<PathBuf> {
    let path = crate::tooling::tools_folder().join(path);
    if !path.exists() {
        assert!(std::env::var_os("CI").is_none(), "CI must run scripts/install-gpu-tools");
        eprintln!("skipped: scripts/install-gpu-tools has not installed {}", path.display());
    }
    path.exists().then_some(path)
}

const PRELUDE: &str = r#"
#include <stddef.h>
#include <string_view>
#include <type_traits>
template <class T> constexpr size_t pointee() {
    if constexpr (std::is_void_v<std::remove_pointer_t<T>>) return 0; else return sizeof(std::remove_pointer_t<T>);
}
template <size_t N, class R, class A, class... Rest> auto argument(R (*)(A, Rest...)) {
    if constexpr (N == 0) return A(); else return argument<N - 1>((R (*)(Rest...))nullptr);
}
template <class R, class... A> constexpr size_t arity(R (*)(A...)) { return sizeof...(A); }
#define TEXT(name) #name
#define EXPANDED(name) std::string_view(TEXT(name))
"#;

/// C++ that compiles only if each function has the header's newest version, and arguments of the header's sizes.
fn signature_checks(prefix: &str, column: usize) -> String {
    let mut text = String::from(PRELUDE);
    for (names, arguments) in SIGNATURES.iter().filter(|(names, _)| !names[column].is_empty()) {
        let name = format!("{prefix}{}", names[column]);
        writeln!(text, "static_assert(EXPANDED({}) == \"{name}\");", name.trim_end_matches("_v2")).unwrap();
        writeln!(text, "static_assert(arity({name}) == {});", arguments.len()).unwrap();
        for (index, &(spelling, size)) in arguments.iter().enumerate() {
            let argument = format!("decltype(argument<{index}>({name}))");
            writeln!(text, "static_assert(sizeof({argument}) == {size});").unwrap();
            let pointee = match spelling.strip_prefix("*mut ").or(spelling.strip_prefix("*const ")) {
                None => continue,
                Some("c_void") => 0,
                Some("c_char") => 1,
                Some("c_int" | "f32") => 4,
                Some("LaunchConfig") => size_of::<LaunchConfig>(),
                Some("HipProperties") => size_of::<HipProperties>(),
                Some(_) => 8,
            };
            writeln!(text, "static_assert(pointee<{argument}>() == {pointee});").unwrap();
        }
    }
    text
}

fn assert_compiles(include: &Path, mut text: String, constants: &[(&str, i64)]) {
    constants.iter().for_each(|(name, value)| writeln!(text, "static_assert({name} == {value});").unwrap());
    let file = tempfile::Builder::new().suffix(".cpp").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    let output =
        Command::new("g++").args(["-std=c++17", "-fsyntax-only", "-I"]).args([include, file.path()]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_table_matches_cuda_h() {
    let Some(include) = tool("headers/nvidia/cuda_runtime/include") else { return };
    let ids = &Vendor::Nvidia.facts().attributes;
    let constants = [
        ("CUDA_VERSION", Vendor::Nvidia.facts().oldest_driver.into()),
        ("CUDA_ERROR_NOT_READY", NOT_READY.into()),
        ("CUDA_ERROR_NOT_SUPPORTED", NOT_SUPPORTED.into()),
        ("CU_STREAM_NON_BLOCKING", STREAM_NON_BLOCKING.into()),
        ("CU_EVENT_DISABLE_TIMING", EVENT_WITHOUT_TIME.into()),
        ("CU_MEMHOSTREGISTER_PORTABLE", REGISTER_PORTABLE.into()),
        ("CU_MEMHOSTREGISTER_READ_ONLY", REGISTER_READ_ONLY.into()),
        ("CU_STREAM_CAPTURE_MODE_THREAD_LOCAL", CAPTURE_THREAD_LOCAL.into()),
        ("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", FUNCTION_DYNAMIC_SHARED.into()),
        ("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", LAUNCH_OVERLAPPED.into()),
        ("CU_DEVICE_ATTRIBUTE_WARP_SIZE", ids.warp_size.into()),
        ("CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT", ids.multiprocessors.into()),
        ("CU_DEVICE_ATTRIBUTE_INTEGRATED", ids.integrated.into()),
        ("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR", ids.major.into()),
        ("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR", ids.minor.into()),
        ("CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", ids.shared_memory.into()),
        ("sizeof(CUlaunchAttribute)", size_of::<LaunchAttribute>() as i64),
        ("offsetof(CUlaunchAttribute, value)", offset_of!(LaunchAttribute, value) as i64),
        ("offsetof(CUlaunchConfig, hStream)", offset_of!(LaunchConfig, stream) as i64),
        ("offsetof(CUlaunchConfig, numAttrs)", offset_of!(LaunchConfig, attribute_count) as i64),
    ];
    assert_compiles(&include, format!("#include <cuda.h>\n{}", signature_checks("cu", 0)), &constants);
}

/// No package that CI can install has this header.
#[test]
#[ignore = "needs ROCm's headers in HIP_INCLUDE or /opt/rocm/include"]
fn the_table_matches_hip_runtime_api_h() {
    let include = std::env::var_os("HIP_INCLUDE").map_or("/opt/rocm/include".into(), PathBuf::from);
    let ids = &Vendor::Amd.facts().attributes;
    let constants = [
        ("hipErrorNotReady", NOT_READY.into()),
        ("hipStreamNonBlocking", STREAM_NON_BLOCKING.into()),
        ("hipEventDisableTiming", EVENT_WITHOUT_TIME.into()),
        ("hipHostRegisterPortable", REGISTER_PORTABLE.into()),
        ("hipStreamCaptureModeThreadLocal", CAPTURE_THREAD_LOCAL.into()),
        ("hipDeviceAttributeWarpSize", ids.warp_size.into()),
        ("hipDeviceAttributeMultiprocessorCount", ids.multiprocessors.into()),
        ("hipDeviceAttributeIntegrated", ids.integrated.into()),
        ("hipDeviceAttributeComputeCapabilityMajor", ids.major.into()),
        ("hipDeviceAttributeComputeCapabilityMinor", ids.minor.into()),
        ("hipDeviceAttributeMaxSharedMemoryPerBlock", ids.shared_memory.into()),
        ("offsetof(hipDeviceProp_t, gcnArchName)", HIP_ARCHITECTURE_OFFSET as i64),
    ];
    // Without it, the header overloads some functions with templates.
    let header =
        "#define __HIP_PLATFORM_AMD__\n#define __HIP_DISABLE_CPP_FUNCTIONS__\n#include <hip/hip_runtime_api.h>\n";
    assert_compiles(&include, format!("{header}{}", signature_checks("hip", 1)), &constants);
}

#[test]
fn amds_library_has_every_function_and_finds_a_card_or_says_why_not() {
    let Some(library) = tool("hip/lib/libamdhip64.so.6") else { return };
    if let Err(error) = Driver::open(Vendor::Amd, Some(&library)) {
        assert!(error.to_string().contains("sees no GPU; check HIP_VISIBLE_DEVICES"), "{error}");
    }
}
