//! Device identity, ranking and virtual devices.

use axletree_conformance::{Fault, Simulator, SimulatorOptions};
use axletree_core::{Device, DeviceKind, ErrorKind, Registry, Split};

use crate::{Stack, simulator};

fn card(name: &str, id: &str) -> Simulator {
    Simulator::new(name, SimulatorOptions::default().physical_id(id))
}

fn names(devices: &[Device]) -> Vec<&str> {
    devices.iter().map(Device::name).collect()
}

fn registry() -> Registry {
    Registry::new().virtual_devices(0)
}

#[test]
fn one_card_through_two_backends_is_used_once_but_has_both_names() {
    let first = Simulator::backend("CUDA", &[card("CUDA0", "0000:0A:00.0")]);
    let second = Simulator::backend("Vulkan", &[card("Vulkan0", "0000:0a:00.0"), card("Vulkan1", "0000:0b:00.0")]);
    let registry = registry().with(first).with(second);
    assert_eq!(names(&registry.ranked()), ["CUDA0", "Vulkan1"]);
    assert_eq!(registry.device("vulkan0").unwrap().backend(), "Vulkan");
    let missing = registry.device("CUDA1").unwrap_err();
    assert!(missing.kind() == ErrorKind::NotFound && missing.to_string().contains("CUDA0, Vulkan0, Vulkan1"));
}

#[test]
fn cards_of_one_backend_stay_apart_whatever_their_ids() {
    for id in ["", "same"] {
        let backend = Simulator::backend("X", &["X0", "X1", "X2", "X3"].map(|name| card(name, id)));
        assert_eq!(registry().with(backend).ranked().len(), 4);
    }
    let [a, b] = ["A", "B"].map(|name| Simulator::backend(name, &[card(name, "")]));
    assert_eq!(registry().with(a).with(b).ranked().len(), 2);
}

#[test]
fn ranking_never_picks_software_and_listing_touches_nothing() {
    use DeviceKind::{Accelerator, Cpu, Gpu, IntegratedGpu, Software};
    let kinds = [Software, Cpu, Accelerator, IntegratedGpu, Gpu];
    let devices = kinds.map(|kind| Simulator::new(&format!("{kind:?}"), SimulatorOptions::default().kind(kind)));
    let all = registry().with(Simulator::backend("X", &devices));
    assert_eq!(names(&all.ranked()), ["Gpu", "IntegratedGpu", "Cpu"]);
    assert_eq!(names(&all.devices_of_kind(Software)), ["Software"]);
    assert!(devices.iter().all(|device| Fault::ALL.iter().all(|&kind| device.count(kind) == 0)));
    assert_eq!(registry().with(Simulator::backend("X", &devices[..1])).best().unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn virtual_devices_share_a_card_and_can_be_split_over() {
    let gpu = Simulator::new("GPU0", SimulatorOptions::default().capacity(3 << 20).physical_id("card"));
    let cpu = Simulator::new("CPU", SimulatorOptions::default().kind(DeviceKind::Cpu));
    let devices = registry().virtual_devices(3).with(Simulator::backend("X", &[gpu, cpu])).ranked();
    assert_eq!(names(&devices), ["GPU0.0", "GPU0.1", "GPU0.2", "CPU"]);
    assert_eq!((devices[1].info().total_memory, devices[1].free_memory().unwrap()), (Some(1 << 20), Some(1 << 20)));

    let split = Split::new(&[(devices[0].clone(), 0.6), (devices[1].clone(), 0.4)], &devices[0]).unwrap();
    let stack = Stack::new(&[split.buffer_type(), devices[2].buffer_type(), split.buffer_type()]);
    stack.ports.assert_correct(&mut stack.plan(&[split.device(), &devices[2]]).start().unwrap(), 3, 4);
}

#[test]
fn too_many_virtual_devices_are_refused_with_the_limit() {
    let registry = registry().virtual_devices(17).with(Simulator::backend("X", &[simulator("GPU0")]));
    assert!(registry.devices().is_empty() && registry.skipped()[0].reason.contains("to 16"));
}
