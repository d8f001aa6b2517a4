//! Tests on a device. They are inside the crate so that they can disguise it, and make it fail.

mod conformance;
mod discovery;
mod faults;
mod fusion;
mod model;
mod pacing;
mod translation;

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use axletree_conformance::Suite;
use axletree_core::{Device, Registry};
use axletree_cpu::CpuBackend;

use crate::card::Card;
use crate::context::Context;
use crate::pace::Pace;
use crate::settings::Settings;
use crate::{WgpuBackend, WgpuDevice, lock, native};

/// Buffers added to residency, less those removed.
pub(crate) static RESIDENT: AtomicUsize = AtomicUsize::new(0);

const CHILD_VARIABLE: &str = "AXLETREE_TEST_CHILD";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Disguise {
    unified: Option<bool>,
    total_memory: Option<u64>,
    max_buffer: Option<usize>,
    max_binding: Option<usize>,
    matrix_workers: Option<u32>,
    /// Spells matrices with the wrong size, so that they must be reshaped as those that are not square are.
    misspells_matrices: bool,
    integer_dots: Option<bool>,
    pace: Option<Pace>,
    cannot_wrap: bool,
}

impl Disguise {
    pub(crate) fn apply(&self, mut card: Card) -> Card {
        card.facts.unified = self.unified.unwrap_or(card.facts.unified);
        card.facts.total_memory = self.total_memory.unwrap_or(card.facts.total_memory);
        card.facts.page = card.facts.page.filter(|_| !self.cannot_wrap);
        card.max_buffer = self.max_buffer.unwrap_or(card.max_buffer);
        card.max_binding = self.max_binding.unwrap_or(card.max_binding);
        card.pace = self.pace.unwrap_or(card.pace);
        card.offered.integer_dots = self.integer_dots.unwrap_or(card.offered.integer_dots);
        if let Some(matrices) = &mut card.offered.matrices {
            matrices.workers = self.matrix_workers.unwrap_or(matrices.workers);
            matrices.side = if self.misspells_matrices { 16 } else { matrices.side };
        }
        card
    }

    /// lavapipe takes seconds to compile each kernel with matrices, so only their own tests have them.
    fn settings(self) -> Settings {
        Settings { disguise: self, no_matrices: true, ..Settings::default() }
    }
}

fn plain() -> Settings {
    Disguise::default().settings()
}

fn name(index: usize) -> String {
    format!("{}{index}", native::NAME)
}

fn registry(settings: Settings) -> Registry {
    Registry::new().with(WgpuBackend { settings: Some(settings) }).with(CpuBackend::new()).virtual_devices(1)
}

fn device(settings: Settings) -> Device {
    registry(settings).device(&name(0)).unwrap()
}

/// The device as it is offered, so that the self-test hides no fault.
fn untested(settings: Settings) -> Device {
    let device = device(settings);
    own(&device).trying(own(&device).gpu.card.offered).unwrap()
}

#[track_caller]
fn passes(device: &Device, filters: &[&str]) {
    let run = |filter: &&str| {
        let report = Suite::new().filter(filter).run(device);
        assert!(report.is_ok() && report.passed() > 0, "{filter}: {report}");
        report.passed()
    };
    let passed: usize = filters.iter().map(run).sum();
    println!("{passed} cases passed on {:?}", device.info().features);
}

/// The dispatches that `work` makes, without those that end command buffers, and the count of those.
fn dispatches(device: &Device, work: impl FnOnce()) -> (usize, usize) {
    let context = context(device);
    lock(&context.batch_lens).clear();
    work();
    let lens = lock(&context.batch_lens);
    (lens.iter().sum(), lens.len())
}

fn own(device: &Device) -> &WgpuDevice {
    device.downcast().unwrap()
}

fn context(device: &Device) -> Arc<Context> {
    own(device).gpu.context().unwrap()
}

/// The folder that a setup script has filled, or `None` if the test is to be skipped.
fn tools(variable: &str, script: &str) -> Option<PathBuf> {
    let folder = std::env::var_os(variable).map(PathBuf::from);
    if folder.is_none() {
        assert!(std::env::var_os("CI").is_none() || native::IS_METAL, "{variable} must be set in CI");
        eprintln!("skipped: set {variable} to what {script} prints");
    }
    folder
}

/// Runs the calling test again in a process of its own: on the Mac's GPU, or on lavapipe with subgroups of this width
/// and the validation layer. The process must end cleanly, and the layer must say nothing.
fn in_child(width: u32, lavapipe_flags: &str, test: impl FnOnce()) {
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        return test();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
    if !native::IS_METAL {
        let Some(tools) = tools("AXLETREE_VULKAN_TOOLS", "scripts/install-vulkan-tools") else { return };
        child
            .env("LD_LIBRARY_PATH", tools.join("loader"))
            .env("VK_DRIVER_FILES", tools.join("share/vulkan/icd.d/lvp_icd.x86_64.json"))
            .env("VK_LAYER_PATH", tools.join("share/vulkan/explicit_layer.d"))
            .env("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
            .env("VK_LOADER_DEBUG", "layer")
            .env("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "true")
            // naga gives arrays in group memory a stride, which drivers accept. wgpu's own validation drops this too.
            .env("VK_KHRONOS_VALIDATION_MESSAGE_ID_FILTER", "VUID-StandaloneSpirv-None-10684")
            .env("GALLIVM_PERF", lavapipe_flags)
            .env("LP_NATIVE_VECTOR_WIDTH", (32 * width).to_string());
    }
    let output = child.env(CHILD_VARIABLE, "1").output().unwrap();
    let [said, logged] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let errors: Vec<&str> = logged.lines().filter(|line| !line.starts_with("[Vulkan Loader]")).collect();
    println!("{said}{}", errors.join("\n"));
    assert!(output.status.success() && said.contains("1 passed"), "the test ended with {}", output.status);
    assert!(![&said, &logged].iter().any(|text| text.contains("Validation Error") || text.contains("VUID")));
    assert!(native::IS_METAL || logged.contains("Insert instance layer \"VK_LAYER_KHRONOS_validation\""));
}

/// For small tensors, where nearly all the time goes to compiling kernels.
fn on_device_of_width(width: u32, test: impl FnOnce()) {
    in_child(width, "nopt", test);
}

fn on_device(test: impl FnOnce()) {
    on_device_of_width(8, test);
}

#[track_caller]
fn assert_mentions(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} should mention {words:?}");
}
