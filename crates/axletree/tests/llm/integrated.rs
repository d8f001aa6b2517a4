//! Integrated GPUs: the trial that one must win, and the memory that it shares with the CPU.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axletree::llm::{ModelOptions, Placement};
use axletree::{BufferTypeInfo, CpuBackend, Device, DeviceInfo, DeviceKind, ErrorKind, Layout, Node, Program};
use axletree::{Registry, Result, RunOptions, Support, Trial, backend};
use axletree_conformance::{Fault, Simulator};
use tempfile::TempDir;

use crate::placement::{file, layers, on, options};
use crate::support::{assert_error, gpu, gpus, registry};

const MIB: u64 = 1 << 20;

/// The registry, once `Sim0` has been found to run at these multiples of the CPU's speed.
pub fn after_trial(registry: Registry, generation: f64, prompt: f64) -> (Registry, TempDir) {
    let (cache, [gpu, cpu]) = (TempDir::new().unwrap(), ["Sim0", "CPU"].map(|name| registry.device(name).unwrap()));
    Trial { generation, prompt }.keep(&gpu, &cpu, cache.path()).unwrap();
    (registry.cache_in(cache.path()), cache)
}

#[test]
fn it_takes_a_model_only_if_it_wins_both_parts_or_is_asked_for() {
    let gpus = gpus([gpu().kind(DeviceKind::IntegratedGpu)]);
    let place = |generation, prompt, options: ModelOptions| {
        Placement::new(&after_trial(registry(&gpus), generation, prompt).0, &file(), &options)
    };
    assert_eq!(layers(place(1.1, 3.0, options())), "Sim0:4");
    assert_eq!(layers(place(1.1, 0.9, options())), "CPU:4");
    assert_eq!(layers(place(0.5, 3.0, options().strict(true))), "CPU:4");
    let lost = place(0.5, 3.0, options()).unwrap();
    let reason = "Sim0 is the slower choice: in a short trial it generated at 0.50 and read a prompt at 3.00 times";
    assert!(matches!(lost.notices(), [only] if only.contains(reason) && only.contains("-dev Sim0")), "{lost:?}");
    for asking in [options().devices(["Sim0"]), options().gpu_layers(99), options().override_tensor("up", "Sim0")] {
        assert_eq!(layers(place(0.5, 0.5, asking)), "Sim0:4");
    }
    assert_eq!(gpus[0].count(Fault::Open), 0, "the trial was run again");
}

#[test]
fn behind_a_discrete_gpu_it_is_tried_only_when_needed() {
    let gpus = |capacity| gpus([gpu().kind(DeviceKind::IntegratedGpu).capacity(64 * MIB), gpu().capacity(capacity)]);
    let (large, small) = (gpus(64 * MIB), gpus(6 * MIB));
    assert_eq!(layers(Placement::new(&registry(&large), &file(), &options())), "Sim1:4");
    assert_eq!(large[0].count(Fault::Allocation), 0);
    // It has no room for the trial.
    let untimed = Placement::new(&registry(&small), &file(), &options()).unwrap();
    assert!(untimed.notices()[0].contains("Sim0 could not be timed against the CPU"), "{:?}", untimed.notices());
    assert_eq!(layers(Placement::new(&after_trial(registry(&small), 0.9, 0.9).0, &file(), &options())), "Sim1:2 CPU:2");
}

/// An integrated GPU that does nothing, and so beats any CPU.
#[derive(Clone, Default)]
struct Idle {
    driver: &'static str,
    opened: Arc<AtomicUsize>,
}

// SAFETY: it touches no memory.
unsafe impl backend::Device for Idle {
    fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("Idle", DeviceKind::IntegratedGpu);
        info.features.push(("driver".into(), self.driver.into()));
        info
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        vec![Arc::new(self.clone())]
    }

    fn supports(&self, _: &Node) -> Support {
        Support::Yes
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        self.opened.fetch_add(1, Ordering::Relaxed);
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: it touches no memory.
unsafe impl backend::BufferType for Idle {
    fn info(&self) -> BufferTypeInfo {
        BufferTypeInfo::new("Idle")
    }

    fn allocate(&self, _: usize) -> Result<Box<dyn backend::Buffer>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: it offers no host memory.
unsafe impl backend::Buffer for Idle {
    unsafe fn write(&self, _: &Layout, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn read(&self, _: &Layout, _: usize, _: &mut [u8]) -> Result<()> {
        Ok(())
    }
}

impl backend::Stream for Idle {
    fn compile(&mut self, _: &Program) -> Result<Box<dyn Any + Send>> {
        Ok(Box::new(()))
    }

    unsafe fn run(&mut self, _: &mut (dyn Any + Send), _: &Program, _: &RunOptions) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_trial_is_run_once_for_each_driver() {
    let (cache, idle) = (TempDir::new().unwrap(), Idle::default());
    let cpu = Registry::new().with(CpuBackend::new()).best().unwrap();
    let with = |driver| Device::new("Idle", Arc::new(Idle { driver, ..idle.clone() })).unwrap();
    let first = Trial::of(&with("1.0"), &cpu, Some(cache.path())).unwrap();
    assert!(first.favours_gpu() && idle.opened.swap(0, Ordering::Relaxed) > 0, "{first}");
    assert_eq!(Trial::of(&with("1.0"), &cpu, Some(cache.path())).unwrap().to_string(), first.to_string());
    assert_eq!((idle.opened.load(Ordering::Relaxed), Trial::recall(&with("1.1"), &cpu, cache.path())), (0, None));
    let kept = cache.path().join("trials").read_dir().unwrap().next().unwrap().unwrap().path();
    std::fs::write(kept, "[1.5, ").unwrap();
    assert_eq!(Trial::recall(&with("1.0"), &cpu, cache.path()), None);
}

#[test]
fn memory_that_it_shares_with_the_cpu_is_counted_once() {
    let place = |own: u64, host: u64| {
        let integrated = Simulator::new("Sim0", gpu().kind(DeviceKind::IntegratedGpu).capacity(own));
        let devices = [integrated, Simulator::new("CPU", gpu().kind(DeviceKind::Cpu).capacity(host))];
        Placement::new(
            &Registry::new().with(Simulator::backend("Sim", &devices)),
            &file(),
            &options().devices(["Sim0"]),
        )
    };
    let roomy = place(64 * MIB, 64 * MIB).unwrap();
    let [on_gpu, on_cpu] = ["Sim0", "CPU"].map(|name| on(&roomy, name).total());
    assert_eq!(on(&roomy, "CPU").capacity, Some(60 * MIB - on_gpu));
    // Each would fit alone.
    let host = on_gpu.max(on_cpu) + 3 * MIB;
    assert_error(place(host, host), ErrorKind::OutOfMemory, &["CPU is", "bytes short"]);
    // What a GPU has beyond all of the host's memory must be its own.
    assert_eq!(layers(place(host + on_gpu, host)), "Sim0:4");
}
