//! Listing, settings and the functions that only this backend has.

use axletree_core::{DeviceKind, ErrorKind};

use super::{Disguise, assert_mentions, device, name, on_device, own, plain, registry};
use crate::settings::Settings;
use crate::{Storage, WgpuBackend, lock, native};

#[test]
fn settings_are_read_and_bad_ones_are_named() {
    assert_eq!(Settings::parse("", " ").unwrap(), Settings::default());
    let expected = Settings { no_matrices: true, no_fusion: true, virtual_devices: Some(16), ..Settings::default() };
    assert_eq!(Settings::parse(" fusion, matrices,", "16 ").unwrap(), expected);
    assert_mentions(Settings::parse("warp", "").unwrap_err(), &["AXLETREE_WGPU_DISABLE", "warp", "subgroups"]);
    for count in ["0", "17", "-1", "two"] {
        assert_mentions(Settings::parse("", count).unwrap_err(), &["GGML_METAL_DEVICES", "1 to 16", count]);
    }
}

#[test]
fn listing_opens_nothing_and_software_is_never_the_default() {
    on_device(|| {
        let registry = registry(plain());
        let (device, best) = (registry.device(&name(0)).unwrap(), registry.best().unwrap());
        assert!(device.info().total_memory.unwrap() > 0 && Storage::Private.on(&device).is_some());
        assert!(lock(&own(&device).gpu.context).is_none());
        let is_software = device.info().kind == DeviceKind::Software;
        assert_eq!((is_software, best.name() == "CPU"), (!native::IS_METAL, is_software));
        assert_eq!(WgpuBackend::open_default().is_err(), is_software);
        assert_eq!(WgpuBackend::is_metal(&device.stream().unwrap()), native::IS_METAL);
        let cpu = registry.device("CPU").unwrap();
        assert!(!WgpuBackend::is_metal(&cpu.stream().unwrap()) && Storage::Shared.on(&cpu).is_none());
        assert!([0, 999, u32::MAX].iter().all(|&family| !own(&device).supports_family(family)));
    });
}

#[test]
fn virtual_devices_share_the_default_gpu() {
    on_device(|| {
        let whole = device(plain()).info().total_memory.unwrap();
        let devices = registry(Settings::parse("", "3").unwrap()).devices();
        assert_eq!(
            devices.iter().map(|device| device.name()).collect::<Vec<_>>(),
            [&name(0), &name(1), &name(2), "CPU"]
        );
        assert_eq!(devices[2].info().total_memory, Some(whole / 3));
        assert!(devices[2].free_memory().unwrap().unwrap() <= whole / 3);
    });
}

#[test]
fn the_default_storage_suits_the_memory() {
    on_device(|| {
        for (unified, cannot_wrap, default) in
            [(true, false, Storage::Shared), (false, false, Storage::Private), (true, true, Storage::Private)]
        {
            let device = device(Disguise { unified: Some(unified), cannot_wrap, ..Disguise::default() }.settings());
            assert_eq!(default.on(&device), Some(device.buffer_type()));
            assert_eq!(Storage::Mapped.on(&device).is_none(), cannot_wrap);
            assert_eq!(device.buffer_type().allocate(8).unwrap().host_memory().is_some(), default == Storage::Shared);
        }
    });
}

#[test]
fn a_capture_that_cannot_work_is_refused_at_once() {
    on_device(|| {
        let (device, folder) = (device(plain()), tempfile::tempdir().unwrap());
        let refusal = |file: &str| own(&device).capture_next(folder.path().join(file)).unwrap_err();
        std::fs::create_dir(folder.path().join("old.gputrace")).unwrap();
        assert_mentions(refusal("run.trace"), &["run.trace", "must end in .gputrace"]);
        assert_mentions(refusal("old.gputrace"), &["old.gputrace", "exists"]);
        assert_eq!(refusal("new.gputrace").kind(), ErrorKind::Unsupported);
        assert_mentions(
            refusal("new.gputrace"),
            &[if native::IS_METAL { "MTL_CAPTURE_ENABLED=1" } else { "only Metal" }],
        );
    });
}

#[test]
fn copies_are_measured_within_the_budget() {
    on_device(|| {
        let device = device(Disguise { total_memory: Some(4 << 20), ..Disguise::default() }.settings());
        assert!(own(&device).copy_bytes_per_second().unwrap().is_normal());
    });
}
