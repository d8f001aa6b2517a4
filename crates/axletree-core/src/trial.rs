//! Times an integrated GPU against the CPU whose memory it shares, since either may be the faster.
//!
//! For Axletree's own crates, and no part of the stable interface.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use crate::{DType, Device, DeviceKind, Error, Glu, Graph, Layout, Op, Plan, Registry, Result, RunOptions, Tensor};

const WIDTH: usize = 2048;
const INNER: usize = 8192;
/// Together 113 MB, so that generation reads memory and not a cache.
const LAYERS: usize = 4;
const PROMPT_TOKENS: usize = 128;
/// A GPU needs this long to raise its clocks.
const SHORTEST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_millis(400);
/// A result from a busy or throttled machine must not stand for ever.
const LIFETIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// They change when the system does, and with it the kernel's or Apple's half of the driver.
const SYSTEM_VERSIONS: [&str; 2] = ["/proc/sys/kernel/osrelease", "/System/Library/CoreServices/SystemVersion.plist"];

/// An integrated GPU's speed on a few feed-forward layers, as a multiple of the CPU's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trial {
    /// For one token.
    pub generation: f64,
    /// For a batch.
    pub prompt: f64,
}

impl Trial {
    /// The result that `folder` holds for these devices and drivers, or else a new one, which is kept there.
    pub fn of(gpu: &Device, cpu: &Device, folder: Option<&Path>) -> Result<Trial> {
        if let Some(known) = folder.and_then(|folder| Trial::recall(gpu, cpu, folder)) {
            return Ok(known);
        }
        tracing::info!("timing {} against {}", gpu.name(), cpu.name());
        let (on_gpu, on_cpu) = (seconds(gpu)?, seconds(cpu)?);
        let trial = Trial { generation: on_cpu[0] / on_gpu[0], prompt: on_cpu[1] / on_gpu[1] };
        if let Some((folder, Err(error))) = folder.map(|folder| (folder, trial.keep(gpu, cpu, folder))) {
            tracing::warn!("cannot write in {} ({error}), so {} will be timed again", folder.display(), gpu.name());
        }
        Ok(trial)
    }

    /// The result in `folder`, unless it is missing, old or damaged.
    pub fn recall(gpu: &Device, cpu: &Device, folder: &Path) -> Option<Trial> {
        let path = file(gpu, cpu, folder);
        let age = path.metadata().and_then(|file| file.modified()).ok()?.elapsed().unwrap_or_default();
        let [generation, prompt] = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        (age < LIFETIME).then_some(Trial { generation, prompt })
    }

    /// Stores it for [`Trial::recall`].
    pub fn keep(&self, gpu: &Device, cpu: &Device, folder: &Path) -> std::io::Result<()> {
        let path = file(gpu, cpu, folder);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(path, serde_json::json!([self.generation, self.prompt]).to_string())
    }

    /// Whether nobody is worse off on the GPU.
    pub fn favours_gpu(&self) -> bool {
        self.generation > 1.0 && self.prompt > 1.0
    }

    /// [`Registry::ranked`], with each device's trial. If the best is an integrated GPU, those that fail or lose their
    /// trials come after the CPU.
    pub fn rank(registry: &Registry) -> Vec<(Device, Option<Result<Trial>>)> {
        let ranked = registry.ranked();
        let is = |kind| move |device: &&Device| device.info().kind == kind;
        let cpu = ranked.iter().find(is(DeviceKind::Cpu)).filter(|_| ranked[0].info().kind != DeviceKind::Gpu);
        let trial = |device: &Device| {
            let (gpu, cpu) = Some(device).filter(is(DeviceKind::IntegratedGpu)).zip(cpu)?;
            Some(Trial::of(gpu, cpu, registry.cache_folder()))
        };
        let mut tried: Vec<_> = ranked.iter().map(|device| (device.clone(), trial(device))).collect();
        tried.sort_by_key(|(_, trial)| trial.as_ref().is_some_and(|ran| !ran.as_ref().is_ok_and(Trial::favours_gpu)));
        tried
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Trial { generation, prompt } = self;
        write!(
            f,
            "in a short trial it generated at {generation:.2} and read a prompt at {prompt:.2} times the CPU's speed"
        )
    }
}

fn file(gpu: &Device, cpu: &Device, folder: &Path) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    (env!("CARGO_PKG_VERSION"), SYSTEM_VERSIONS.map(|file| fs::read(file).ok())).hash(&mut hasher);
    for device in [gpu, cpu] {
        let info = device.info();
        (device.backend(), &info.name, &info.description, &info.physical_id, &info.features).hash(&mut hasher);
    }
    folder.join("trials").join(format!("{:016x}.json", hasher.finish()))
}

/// The times of one token through every layer, and of a prompt through one.
fn seconds(device: &Device) -> Result<[f64; 2]> {
    let (wide, narrow) =
        (Layout::weights(DType::Q4_K, &[WIDTH, INNER])?, Layout::weights(DType::Q4_K, &[INNER, WIDTH])?);
    // The memory that a model's weights would lie in.
    let memory = device.mapped_buffer_type().unwrap_or(device.buffer_type());
    let matrices = memory.tensors(&[wide, wide, narrow].repeat(LAYERS))?;
    let mut bytes = vec![0; wide.size()];
    axletree_quant::fill_random(DType::Q4_K, 0, 0.03, &mut bytes)?;
    matrices.iter().try_for_each(|matrix| matrix.write(&bytes))?;
    Ok([fastest_run(device, &matrices, 1)?, fastest_run(device, &matrices[..3], PROMPT_TOKENS)?])
}

fn fastest_run(device: &Device, matrices: &[Tensor], tokens: usize) -> Result<f64> {
    let mut graph = Graph::new();
    let input = graph.input("x", DType::F32, [WIDTH, tokens])?;
    let mut x = input;
    for [gate, up, down] in matrices.as_chunks().0 {
        let (gate, up, down) = (graph.tensor("gate", gate)?, graph.tensor("up", up)?, graph.tensor("down", down)?);
        let normed = graph.apply(Op::RmsNorm { eps: 1e-5 }, &[x])?;
        let halves = [graph.matmul(gate, normed)?, graph.matmul(up, normed)?];
        let gated = graph.apply(Op::Glu(Glu::Silu), &halves)?;
        x = graph.matmul(down, gated).and_then(|projected| graph.add(projected, x))?;
    }
    let output = graph.output(x)?;
    let mut session = Plan::new(graph, std::slice::from_ref(device))?.start()?;
    let values: Vec<f32> = (0..WIDTH * tokens).map(|index| (index % 17) as f32 - 8.0).collect();
    let mut run = || {
        let began = Instant::now();
        session.write(input, &values)?;
        session.run(&RunOptions::new())?;
        session.read(output, &mut [0f32; WIDTH])?;
        Ok::<_, Error>(began.elapsed())
    };
    // The first run compiles kernels and touches pages.
    run()?;
    let (began, mut fastest) = (Instant::now(), Duration::MAX);
    for runs in 1.. {
        fastest = fastest.min(run()?);
        if began.elapsed() >= if runs < 3 { LONGEST } else { SHORTEST } {
            break;
        }
    }
    Ok(fastest.as_secs_f64().max(1e-9))
}
