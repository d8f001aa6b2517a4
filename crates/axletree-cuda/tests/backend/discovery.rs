//! Listing devices, and every reason for a card or a library not to be used.

use axletree_core::{DType, DeviceKind, ErrorKind, Layout, Registry};
use axletree_cuda::{CudaBackend, CudaDevice, Vendor, tooling};

use crate::stand_in::{StandIn, fast_paths, stand_in};

fn reasons(registry: &Registry) -> String {
    registry.skipped().iter().map(|skip| format!("{}: {}\n", skip.name, skip.reason)).collect()
}

#[track_caller]
pub(crate) fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in: {text}"));
}

/// The stand-in as those of the driver, compiler and BLAS library that are `present`.
fn with_libraries(stand_in: &StandIn, vendor: Vendor, present: [bool; 3]) -> Registry {
    let paths = present.map(|exists| if exists { stand_in.path() } else { stand_in.folder.path().join("absent.so") });
    // SAFETY: each file is the stand-in, or is absent.
    Registry::new().with(unsafe { tooling::backend(vendor, paths, stand_in.cache(), "") })
}

#[test]
fn listing_describes_each_card_and_creates_no_context() {
    let stand_in = stand_in!();
    for (vendor, name, architecture) in [
        (Vendor::Nvidia, "CUDA1", "sm_90"),
        (Vendor::Amd, "ROCm1", "gfx90a:xnack-"),
        (Vendor::MooreThreads, "MUSA1", "mp_90"),
    ] {
        let devices = stand_in.registry(vendor, "").devices();
        let info = devices[1].info();
        assert_eq!(
            (devices.len(), &*info.name, &*info.description, info.kind),
            (2, name, "Stand-in GPU", DeviceKind::Gpu)
        );
        assert_eq!((info.physical_id.as_deref(), info.total_memory), (Some("0000:0b:00.0"), Some(1 << 30)));
        assert_eq!(info.feature("architecture"), Some(architecture));
        assert_eq!(devices[1].pinned_buffer_type().unwrap().info().name, format!("{name}_Host"));
    }
    assert_eq!([stand_in.get("calls:retain_context"), stand_in.get("calls:compile")], [0, 0]);
}

#[test]
fn choosing_the_second_card_never_touches_a_full_first_one() {
    let stand_in = stand_in!("full_device" = 0);
    let devices = stand_in.registry(Vendor::Nvidia, "").devices();
    assert_eq!(devices[1].free_memory().unwrap(), Some(1 << 30));
    assert_eq!(CudaBackend::vendor_of(&devices[1].stream().unwrap()), Some(Vendor::Nvidia));
    assert_eq!(CudaBackend::vendor_of(&axletree_conformance::reference().stream().unwrap()), None);
    assert_eq!(stand_in.get("calls:retain_context"), 1);

    assert_eq!(devices[0].stream().unwrap_err().kind(), ErrorKind::OutOfMemory);
    stand_in.set("full_device", -1);
    devices[0].stream().unwrap();
}

#[test]
fn a_card_that_two_vendors_drivers_see_is_ranked_once() {
    let stand_in = stand_in!("devices" = 4);
    let registry = stand_in.registry(Vendor::Nvidia, "").with(stand_in.backend(Vendor::Amd, ""));
    let ranked: Vec<String> = registry.ranked().iter().map(|device| device.name().into()).collect();
    assert_eq!((ranked.join(" "), registry.devices().len()), ("CUDA0 CUDA1 CUDA2 CUDA3".into(), 8));

    stand_in.set("fail:device_address", -1);
    assert_eq!(stand_in.registry(Vendor::Nvidia, "").ranked().len(), 4);
}

#[test]
fn sixteen_cards_are_used_and_the_rest_reported() {
    let stand_in = stand_in!("devices" = 20);
    let registry = stand_in.registry(Vendor::Nvidia, "");
    assert_eq!(registry.devices().len(), 16);
    assert_mentions(reasons(&registry), &["16 of 20", "CUDA_VISIBLE_DEVICES"]);
}

#[test]
fn whatever_is_missing_or_too_old_comes_with_what_to_install() {
    let stand_in = stand_in!();
    assert_mentions(
        reasons(&with_libraries(&stand_in, Vendor::Nvidia, [false; 3])),
        &["absent.so", "install NVIDIA's driver 525"],
    );
    assert_mentions(
        reasons(&with_libraries(&stand_in, Vendor::Amd, [true, false, true])),
        &["ROCm0", "install hiprtc"],
    );
    assert_mentions(reasons(&stand_in.registry(Vendor::Nvidia, "graphs=7")), &["graphs must be a number from 0 to 1"]);
    for (name, value, vendor, parts) in [
        ("capability", 52, Vendor::Nvidia, ["sm_52", "sm_61 or later"]),
        ("devices", 0, Vendor::Nvidia, ["sees no GPU", "CUDA_VISIBLE_DEVICES"]),
        ("version", 11_080, Vendor::Nvidia, ["CUDA 11.8, but 12.0 is needed", "install NVIDIA's driver 525"]),
        ("hip_version", 50_700_000, Vendor::Amd, ["ROCm 5.7, but 6.1 is needed", "install ROCm"]),
    ] {
        stand_in.set(name, value);
        let registry = stand_in.registry(vendor, "");
        assert!(registry.devices().is_empty());
        assert_mentions(reasons(&registry), &parts);
    }
}

#[test]
fn a_driver_that_is_there_but_does_not_load_is_not_called_absent() {
    let stand_in = stand_in!();
    std::fs::write(stand_in.folder.path().join("absent.so"), [b'x'; 200]).unwrap();
    assert_mentions(reasons(&with_libraries(&stand_in, Vendor::Nvidia, [false; 3])), &["absent.so", "ELF"]);
}

#[test]
fn a_future_driver_and_card_need_no_other_library() {
    let stand_in = stand_in!("version" = 99_000, "capability" = 250);
    let device = with_libraries(&stand_in, Vendor::Nvidia, [true, false, false]).device("CUDA0").unwrap();
    let card: &CudaDevice = device.downcast().unwrap();
    assert_eq!(fast_paths(&device), [true, false]);
    assert_eq!(card.measure().unwrap().blas_operations_per_second, None);
}

#[test]
fn a_rejected_module_names_the_drivers_version_and_the_one_needed() {
    let device = stand_in!("fail:load_module" = -1, "error" = 222).device("");
    let error = device.free_memory().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_mentions(error, &["CUDA0", "do not load on sm_90", "offers CUDA 12.4", "driver 525 (CUDA 12.0)"]);
}

#[test]
fn a_card_with_wrong_numbers_is_refused_and_its_neighbour_is_not() {
    let devices = stand_in!("broken_device" = 0).registry(Vendor::Nvidia, "").devices();
    assert_mentions(devices[0].stream().unwrap_err(), &["CUDA0", "sm_90", "self-test"]);
    devices[1].stream().unwrap();
}

#[test]
fn a_fast_path_with_wrong_numbers_is_left_out() {
    let stand_in = stand_in!();
    for broken in ["gemm_mma_F16", "gemm_mma_BF16", "attend_mma_64", "attend_mma_128", "gemm_ex"] {
        stand_in.set(&format!("broken:{broken}"), 1);
        let is_blas = broken == "gemm_ex";
        assert_eq!(fast_paths(&stand_in.device("")), [is_blas, !is_blas], "{broken}");
        stand_in.set(&format!("broken:{broken}"), 0);
    }
}

#[test]
fn cublas_12_is_used_if_13_loads_but_does_not_serve_the_card() {
    let stand_in = stand_in!("capability" = 61);
    let folder = stand_in.folder.path();
    for file in ["libcublas.so.13", "libcublas.so.12"] {
        std::os::unix::fs::symlink(stand_in.path(), folder.join(file)).unwrap();
    }
    for (refused, times, is_used) in [("fail:create_blas", 1, true), ("fail:gemm", 1, true), ("fail:gemm", -1, false)] {
        stand_in.set(refused, times);
        let paths = [stand_in.path(), stand_in.path(), folder.into()];
        // SAFETY: each file is the stand-in.
        let backend = unsafe { tooling::backend(Vendor::Nvidia, paths, stand_in.cache(), "") };
        assert_eq!(fast_paths(&Registry::new().with(backend).device("CUDA0").unwrap())[1], is_used, "{refused}");
        assert!(stand_in.get(refused) <= 0);
    }
}

#[test]
fn rocblas_is_not_called_on_a_chip_that_it_has_no_kernels_for() {
    let stand_in = stand_in!("chip" = 0x1103);
    let uses_blas = || fast_paths(&stand_in.registry(Vendor::Amd, "").device("ROCm0").unwrap())[1];
    assert_eq!((uses_blas(), stand_in.get("calls:create_blas")), (false, 0));
    std::fs::write(stand_in.folder.path().join("rocblas/library/TensileLibrary_lazy_gfx1103.dat"), "").unwrap();
    assert!(uses_blas());
}

#[test]
fn hip_copies_between_cards_and_leaves_the_threads_device_as_it_was() {
    let stand_in = stand_in!();
    let devices = stand_in.registry(Vendor::Amd, "").devices();
    let [from, to] =
        [0, 1].map(|index| devices[index].buffer_type().tensor(Layout::new(DType::I32, &[2]).unwrap()).unwrap());
    from.write(&[3, 4]).unwrap();
    to.copy_from(&from).unwrap();
    assert_eq!(to.to_vec::<i32>().unwrap(), [3, 4]);
    assert_eq!(["calls:enable_peer_device", "peer_copies", "current_device"].map(|name| stand_in.get(name)), [1, 2, 0]);
}

#[test]
fn compiled_kernels_are_cached_and_a_damaged_cache_is_replaced() {
    let stand_in = stand_in!();
    let open = || stand_in.registry(Vendor::Amd, "blas=0").device("ROCm0").unwrap().stream();
    stand_in.set("fail:compile", 1);
    assert_mentions(open().unwrap_err(), &["do not compile for gfx90a", "install hiprtc", "the stand-in's log"]);

    let compilations = || stand_in.count("calls:compile", || drop(open().unwrap()));
    let first = compilations();
    let files: Vec<_> = stand_in.cache().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(first > 1 && files.len() as i64 == first, "{first} compilations left {files:?}");
    assert_eq!(compilations(), 0);
    let whole = std::fs::read(&files[0]).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&whole[..whole.len() - 3], &flipped, &vec![0; whole.len()], &[]] {
        std::fs::write(&files[0], damaged).unwrap();
        assert_eq!([compilations(), compilations()], [1, 0], "{damaged:?}");
    }

    // A file in the folder's place makes it unwritable even to root.
    std::fs::remove_dir_all(stand_in.cache()).unwrap();
    std::fs::write(stand_in.cache(), "").unwrap();
    assert_eq!(compilations(), first);
}

#[test]
fn the_cards_limits_are_measured() {
    let stand_in = stand_in!("multiprocessors" = 1);
    let rates = stand_in.device("").downcast::<CudaDevice>().unwrap().measure().unwrap();
    assert!(rates.copy_bytes_per_second.is_normal() && rates.blas_operations_per_second.is_some_and(f64::is_normal));
}
