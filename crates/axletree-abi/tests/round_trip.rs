//! Rust backends that are exported as tables and imported again behave as they did.

use std::any::Any;
use std::ffi::c_void;
use std::sync::{Arc, LazyLock, Mutex};

use axletree_abi::{Init, VERSION, export, import};
use axletree_conformance::{Activity, Fault, Outcome, Simulator, SimulatorOptions, Suite};
use axletree_core::backend::Backend as _;
use axletree_core::{Binary, BufferType, Cancel, DType, Device, DeviceInfo, DeviceKind, ErrorKind, Graph, HostMemory};
use axletree_core::{Layout, Node, Op, Operand, Plan, Program, Registry, Result, RunOptions, Support, backend};
use axletree_cpu::CpuBackend;

macro_rules! plugin {
    ($backend:expr) => {{
        unsafe extern "C" fn init(major: u32, minor: u32, error: *mut c_void) -> *const c_void {
            let make = || $backend;
            // SAFETY: the arguments are a host's.
            unsafe { export((major, minor), error, make) }
        }
        init as Init
    }};
}

fn load(init: Init) -> Result<Registry> {
    // SAFETY: every plugin here is made by `export`.
    Ok(Registry::new().with(unsafe { import(init, ()) }?))
}

fn doubling(device: &Device) -> Result<Program> {
    let tensor = device.buffer_type().tensor(Layout::new(DType::F32, &[4])?)?;
    let x = Operand { buffer: 0, layout: *tensor.layout() };
    Program::new(vec![tensor.buffer().clone()], vec![Node::new(Op::Binary(Binary::Add), vec![x, x], x)?])
}

#[test]
fn the_cpu_passes_the_whole_suite() -> Result<()> {
    let direct = Registry::new().with(CpuBackend::new()).device("CPU")?;
    let device = load(plugin!(CpuBackend::new()))?.device("CPU")?;
    assert_eq!(device.info(), direct.info());
    let report = Suite::new().run(&device);
    assert!(report.is_ok(), "{report}");
    let all = axletree_core::description::samples().into_iter().map(|sample| sample.op.description());
    let private: Vec<_> = all.filter(|op| op.id >= axletree_core::description::FIRST_PRIVATE_ID).collect();
    for case in report.cases().iter().filter(|case| case.outcome != Outcome::Passed) {
        if private.iter().any(|op| case.to_string().ends_with(&format!(": {} is not in the plugin ABI", op.name))) {
            continue;
        }
        let same = Suite::new().filter(&case.name).run(&direct);
        assert!(same.cases().contains(case), "only the plugin declines: {case}");
    }
    Ok(())
}

#[test]
fn an_asynchronous_device_keeps_its_fences_and_copies() -> Result<()> {
    static GPU: LazyLock<Simulator> =
        LazyLock::new(|| Simulator::new("GPU0", SimulatorOptions::default().physical_id("0000:01:00.0").scratch(9)));
    let device = load(plugin!(Simulator::backend("GPU", std::slice::from_ref(&GPU))))?.best()?;
    assert_eq!((device.info(), device.buffer_type().info()), (GPU.device().info(), GPU.device().buffer_type().info()));
    assert_eq!(device.free_memory()?, GPU.device().free_memory()?);
    assert_eq!(device.scratch_size(&doubling(&device)?.nodes()[0]), 9);
    GPU.take_log();
    for group in ["buffer/", "stream/", "bad_index/"] {
        let report = Suite::new().filter(group).run(&device);
        assert!(report.is_ok() && report.passed() > report.unsupported(), "{report}");
    }
    let log = GPU.take_log();
    assert!(log.iter().any(|activity| matches!(activity, Activity::Wait { .. })));
    for is_pageable in [false, true] {
        assert!(
            log.iter().any(|activity| matches!(activity, Activity::Copy { pageable, .. } if *pageable == is_pageable))
        );
    }
    assert_eq!(GPU.used_bytes(), 0);
    Ok(())
}

#[test]
fn failures_arrive_as_they_do_without_the_plugin() -> Result<()> {
    static GPU: LazyLock<Simulator> = LazyLock::new(|| Simulator::new("GPU0", SimulatorOptions::default()));
    let device = load(plugin!(Simulator::backend("GPU", std::slice::from_ref(&GPU))))?.best()?;
    let work = |device: &Device| {
        let (stream, program) = (device.stream()?, doubling(device)?);
        device.pinned_buffer_type().unwrap().allocate(8)?;
        program.buffers()[0].clear(0)?;
        stream.run(&stream.compile(&program)?, &RunOptions::new())?.wait()
    };
    for &fault in Fault::ALL {
        let [direct, imported] = [GPU.device(), &device].map(|device| {
            GPU.fail(fault, 0);
            let error = work(device).unwrap_err();
            (error.kind(), error.to_string().trim_end_matches(char::is_numeric).to_owned())
        });
        assert_eq!(direct, imported);
        work(&device)?;
    }
    Ok(())
}

#[test]
fn a_profile_has_each_op_and_read_only_memory_stays_so() -> Result<()> {
    let device = load(plugin!(CpuBackend::new()))?.device("CPU")?;
    let mapped = device.buffer_type().import(HostMemory::read_only(vec![0; 64]))?;
    assert!(mapped.clear(1).is_err() && !mapped.host_memory().unwrap().is_writable());
    let foreign = BufferType::host().import(HostMemory::read_only(2f32.to_ne_bytes().repeat(16)))?;

    let mut graph = Graph::new();
    let x = graph.tensor("x", &foreign.tensor(Layout::new(DType::F32, &[16])?)?)?;
    let sum = graph.apply(Op::SumRows, &[x])?;
    let y = graph.output(sum)?;
    let mut session = Plan::new(graph, &[device])?.start()?;
    let before = std::time::Instant::now();
    session.set_profiling(true);
    session.run(&RunOptions::new())?;
    let events = session.take_events();
    assert_eq!(session.to_vec::<f32>(y)?, [32.0]);
    assert_eq!(events.iter().map(|event| event.name.as_str()).collect::<Vec<_>>(), ["sum_rows F32"]);
    assert!(events[0].time.end > before && events[0].time.end <= std::time::Instant::now());
    Ok(())
}

#[test]
fn the_traits_refuse_what_the_core_would_have() -> Result<()> {
    static GPU: LazyLock<Simulator> =
        LazyLock::new(|| Simulator::new("GPU0", SimulatorOptions::default().max_buffer(1 << 10)));
    // SAFETY: the plugin is made by `export`.
    let imported = unsafe { import(plugin!(Simulator::backend("GPU", std::slice::from_ref(&GPU))), ()) }?;
    let device = imported.devices().remove(0)?;
    let memory = device.buffer_types().remove(0);
    let outside = memory.allocate(16)?.init_tensor(&Layout::new(DType::F32, &[4])?.at(4)?);
    let foreign = device.open()?.compile(&doubling(&axletree_conformance::reference())?).map(drop);
    // The plugin has a core of its own, whose refusals are worded otherwise.
    for (result, words) in [
        (outside, "a buffer of 16 bytes"),
        (foreign, "it cannot reach"),
        (memory.allocate(2 << 10).map(drop), "a buffer of 2048"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.starts_with(words), "{message}");
    }
    Ok(())
}

/// Panics wherever it can, and keeps each run's options for ever.
struct Unruly;

static KEPT: Mutex<Vec<RunOptions>> = Mutex::new(Vec::new());

impl backend::Backend for Unruly {
    fn name(&self) -> &str {
        "Unruly"
    }

    fn devices(&self) -> Vec<Result<Arc<dyn backend::Device>>> {
        vec![Ok(Arc::new(Unruly))]
    }
}

// SAFETY: its stream touches no memory.
unsafe impl backend::Device for Unruly {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("Unruly0", DeviceKind::Gpu)
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        CpuBackend::new().devices()[0].as_ref().unwrap().buffer_types()
    }

    fn supports(&self, _: &Node) -> Support {
        panic!("in supports")
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(Unruly))
    }
}

impl backend::Stream for Unruly {
    fn compile(&mut self, _: &Program) -> Result<Box<dyn Any + Send>> {
        Ok(Box::new(()))
    }

    unsafe fn run(&mut self, _: &mut (dyn Any + Send), _: &Program, options: &RunOptions) -> Result<()> {
        KEPT.lock().unwrap().push(options.clone());
        panic!("cancelled: {}, threads: {:?}", options.is_cancelled(), options.thread_count())
    }
}

impl Drop for Unruly {
    fn drop(&mut self) {
        assert!(std::thread::panicking(), "in drop");
    }
}

#[test]
fn no_panic_crosses_in_either_direction() -> Result<()> {
    fn broken() -> Unruly {
        panic!("in init")
    }
    let error = load(plugin!(broken())).unwrap_err();
    assert_eq!(error.to_string(), "the backend panicked: in init");

    let device = load(plugin!(Unruly))?.best()?;
    assert_eq!(device.supports(&doubling(&device)?.nodes()[0]).refusal(), Some("the backend panicked: in supports"));

    let (stream, asked) = (device.stream()?, std::sync::atomic::AtomicBool::new(false));
    // The core asks once before the plugin does.
    let cancel = Cancel::when(move || asked.swap(true, std::sync::atomic::Ordering::Relaxed) && panic!("in the host"));
    let executable = stream.compile(&Program::new(Vec::new(), Vec::new())?)?;
    let error = stream.run(&executable, &RunOptions::new().threads(3).cancel(cancel)).unwrap_err();
    assert_eq!(error.to_string(), "Unruly0: the backend panicked: cancelled: true, threads: Some(3)");
    assert!(!KEPT.lock().unwrap()[0].is_cancelled(), "options that outlive their run must not reach the host");
    Ok(())
}

#[test]
fn a_plugin_declines_a_host_of_another_major_version() {
    unsafe extern "C" fn init(major: u32, _: u32, error: *mut c_void) -> *const c_void {
        // SAFETY: the message is a host's.
        unsafe { export((major + 1, 4), error, CpuBackend::new) }
    }
    let (error, (major, minor)) = (load(init).unwrap_err(), VERSION);
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().starts_with(&format!("the plugin has ABI {major}.{minor}, but Axletree has 2.4")));
}
