//! Fitting a model to simulated devices.

use std::sync::Arc;

use axletree::ErrorKind::{Backend, InvalidInput, NotFound, OutOfMemory, Unsupported};
use axletree::llm::{DeviceUse, ModelFile, ModelOptions, Placement, SplitMode};
use axletree::{CpuBackend, DType, DeviceInfo, DeviceKind, Error, Node, Op, Registry, Result, Support, backend};
use axletree_conformance::{Fault, Simulator};

use crate::support::{assert_close, assert_error, gpu, gpus, logits, registry, tokens, try_logits};

const MIB: u64 = 1 << 20;
/// F32 weights, so that devices differ only by the rounding of the F16 cache.
const TOLERANCE: f32 = 3e-3;

/// Four layers of 2.4 MiB each, and 0.5 MiB of tied embeddings.
pub fn file() -> ModelFile {
    ModelFile::random("tiny", DType::F32).unwrap()
}

pub fn options() -> ModelOptions {
    crate::support::options().context_len(256).batch_len(32)
}

fn place(gpus: &[Simulator], options: ModelOptions) -> Result<Placement> {
    Placement::new(&registry(gpus), &file(), &options)
}

/// Such as `Sim0:2 CPU:2`: each device that has layers, and how many.
pub fn layers(placement: Result<Placement>) -> String {
    let placement = placement.unwrap();
    let holders = placement.devices().iter().filter(|used| !used.layers.is_empty());
    holders.map(|used| format!("{}:{}", used.device.name(), used.layers.len())).collect::<Vec<_>>().join(" ")
}

pub fn on<'a>(placement: &'a Placement, name: &str) -> &'a DeviceUse {
    placement.devices().iter().find(|used| used.device.name() == name).unwrap()
}

fn assert_runs_correctly(placement: Placement) {
    assert_close(&try_logits(&placement.load().unwrap()).unwrap(), &logits(&file()), TOLERANCE);
}

#[test]
fn the_best_device_is_used_alone_then_its_rank_then_the_next() {
    let with = |each: u64| {
        let integrated = gpu().kind(DeviceKind::IntegratedGpu).capacity(4 * MIB);
        let gpus = gpus([integrated, gpu().capacity(each), gpu().capacity(each), gpu().kind(DeviceKind::Software)]);
        let (registry, _cache) = crate::integrated::after_trial(registry(&gpus), 2.0, 2.0);
        Placement::new(&registry, &file(), &options())
    };
    assert_eq!(layers(with(12 * MIB)), "Sim1:4");
    assert_eq!(layers(with(10 * MIB)), "Sim1:2 Sim2:2");
    assert!(with(10 * MIB).unwrap().notices().is_empty());
    assert_eq!(layers(with(4 * MIB)), "Sim1:1 Sim2:1 Sim0:1 CPU:1");
    assert_eq!(
        with(4 * MIB).unwrap().notices(),
        ["1 of 4 layers stay on the CPU, for lack of memory on Sim1, Sim2, Sim0"]
    );
    assert_runs_correctly(with(4 * MIB).unwrap());
}

#[test]
fn the_user_can_steer() {
    let gpus = gpus([gpu(), gpu()]);
    let cases = [
        (options().devices(["cpu"]), "CPU:4"),
        (options().devices(["CPU", "SIM1"]), "Sim1:4"),
        (options().main_gpu(1), "Sim1:4"),
        (options().gpu_layers(0), "CPU:4"),
        (options().gpu_layers(3), "Sim0:3 CPU:1"),
        (options().gpu_layers(99).strict(true), "Sim0:4"),
        (options().tensor_split([3.0, 1.0]), "Sim0:3 Sim1:1"),
        (options().tensor_split([0.0, 1.0]), "Sim1:4"),
        (options().tensor_split([1.0, 1.0]).gpu_layers(2), "Sim0:1 Sim1:1 CPU:2"),
        (options().tensor_split([1.0, 1.0]).devices(["CPU", "Sim1"]), "Sim1:2 CPU:2"),
        (options().memory_budget("sim0", 6 * MIB).split_mode(SplitMode::None), "Sim0:2 CPU:2"),
        (options().memory_budget("Sim0", 0), "Sim1:4"),
    ];
    for (options, expected) in cases {
        assert_eq!(layers(place(&gpus, options.clone())), expected, "{options:?}");
    }
    assert!(gpus.iter().all(|gpu| gpu.count(Fault::Allocation) == 0), "planning allocates nothing");
}

#[test]
fn a_choice_that_makes_no_sense_lists_those_that_do() {
    let gpus = gpus([gpu(), gpu()]);
    assert_error(place(&gpus, options().devices(["Sim9"])), NotFound, &["Sim9", "Sim0, Sim1, CPU"]);
    assert_error(place(&gpus, options().memory_budget("GPU", 1)), NotFound, &["Sim0, Sim1, CPU"]);
    assert_error(place(&gpus, options().main_gpu(2)), InvalidInput, &["Sim0, Sim1"]);
    assert_error(place(&gpus, options().tensor_split([1.0; 3])), InvalidInput, &["3 shares", "Sim0, Sim1"]);
    assert_error(place(&gpus, options().tensor_split([0.0; 2])), InvalidInput, &["all zero"]);
    assert_error(place(&gpus, options().override_tensor("(", "CPU")), InvalidInput, &["regular expression"]);
    assert_error(place(&gpus, options().quantize(DType::Q6_K)), InvalidInput, &["Q8_0", "Q4_0"]);
    assert_error(place(&gpus, options().cache_types(DType::F16, DType::Q4_K)), InvalidInput, &["F16, Q8_0"]);
}

#[test]
fn a_choice_with_no_effect_gets_a_notice() {
    let on_cpu = || options().devices(["CPU"]);
    let notices = |options| place(&[], options).unwrap().notices().join("\n");
    assert!(notices(on_cpu().override_tensor("ffn_upp", "CPU")).contains("no weight matches \"ffn_upp\""));
    assert_eq!(notices(on_cpu().override_tensor("ffn_up", "CPU").quantize(DType::Q8_0)), "");
    let quantized = ModelFile::random("tiny", DType::Q4_0).unwrap();
    let placement = Placement::new(&registry(&[]), &quantized, &on_cpu().quantize(DType::Q8_0)).unwrap();
    assert!(placement.notices()[0].contains("29 matrices are not converted to Q8_0"), "{:?}", placement.notices());
}

#[test]
fn uneven_layers_are_balanced_by_bytes() {
    // With their feed-forward weights elsewhere, the first three layers weigh as much as the last and the output.
    let options = options().override_tensor(r"blk\.[012]\.ffn_(up|gate|down)", "CPU").tensor_split([1.0, 1.0]);
    assert_eq!(layers(place(&gpus([gpu(), gpu()]), options)), "Sim0:3 Sim1:1");
}

#[test]
fn the_rest_is_fitted_around_overrides_or_refused_with_the_shortfall() {
    let gpus = gpus([gpu()]);
    let options = options().override_tensor("ffn_up", "Sim0");
    let placement = place(&gpus, options.clone().memory_budget("Sim0", 6 * MIB)).unwrap();
    assert!(on(&placement, "Sim0").total() <= 6 * MIB && on(&placement, "Sim0").layers == [3]);
    assert_runs_correctly(placement);
    assert_error(place(&gpus, options.memory_budget("Sim0", MIB)), OutOfMemory, &["Sim0", "bytes short"]);
}

#[test]
fn a_refusal_gives_the_exact_shortfall_and_what_would_fit() {
    let (gpus, options) = (gpus([gpu()]), options().context_len(1024).gpu_layers(4));
    let needed = on(&place(&gpus, options.clone()).unwrap(), "Sim0").total();
    assert!(place(&gpus, options.clone().memory_budget("Sim0", needed)).is_ok());
    let refused = place(&gpus, options.memory_budget("Sim0", needed - 10));
    assert_error(refused, OutOfMemory, &["Sim0 is 10 bytes short", "-ngl 3", "-c 512"]);
    assert_error(place(&[], self::options().memory_budget("CPU", MIB)), OutOfMemory, &["CPU", "smaller model"]);
}

#[test]
fn an_accepted_plan_holds_a_full_context_within_its_figures() {
    let mut random = fastrand::Rng::with_seed(6);
    let offload = |node: &Node| if node.output().layout.rows() >= 32 { Support::Offload } else { Support::Yes };
    for round in 0..6 {
        let capped = |()| gpu().capacity(random.u64(..8 * MIB)).scratch(random.usize(..300_000)).supports(offload);
        let gpus = gpus([(); 2].map(capped));
        let split_mode = [SplitMode::Layer, SplitMode::Row][round % 2];
        let placement = place(&gpus, options().context_len(40).split_mode(split_mode)).unwrap();
        let mut context = placement.clone().load().unwrap().context().unwrap();
        context.eval(&tokens(39)).unwrap();
        context.eval(&[1]).unwrap();
        for gpu in &gpus {
            let planned = placement
                .devices()
                .iter()
                .find(|used| used.device.name() == gpu.device().name())
                .map_or(0, DeviceUse::total);
            assert!(gpu.peak_bytes() <= planned, "round {round}: {} > {planned}", gpu.peak_bytes());
        }
    }
}

#[test]
fn a_missing_gpu_is_a_notice_or_a_strict_error() {
    let notices = place(&[], options()).unwrap().notices().to_vec();
    assert!(matches!(&notices[..], [only] if only.contains("no GPU")), "{notices:?}");
    assert!(place(&[], options().devices(["CPU"])).unwrap().notices().is_empty());
    assert!(place(&[], options().strict(true)).is_ok());
    assert_error(place(&[], options().gpu_layers(99).strict(true)), Unsupported, &["strict", "no GPU"]);
    assert_error(place(&gpus([gpu().capacity(6 * MIB)]), options().strict(true)), OutOfMemory, &["Sim0", "-ngl 2"]);
}

#[test]
fn a_declined_op_is_reported_and_its_tensors_stay_where_it_runs() {
    let declined: [fn(&Node) -> bool; 3] = [
        |node| matches!(node.op(), Op::Glu(_)),
        |node| matches!(node.op(), Op::Attention { .. }),
        |node| *node.op() == Op::MatMul && node.inputs()[0].layout.shape()[0] == 512,
    ];
    for declines in declined {
        let gpus = gpus([
            gpu().supports(move |node| if declines(node) { Support::No("no kernel".into()) } else { Support::Yes })
        ]);
        let placement = place(&gpus, options()).unwrap();
        assert_eq!(placement.fallbacks().iter().filter(|fallback| declines(&fallback.node)).count(), 4);
        assert!(matches!(placement.notices(), [only] if only.contains("runs on CPU, not Sim0: no kernel")));
        // Only activations cross: a matrix is 512 KiB, and a layer's cache 128.
        assert!(placement.route(1).unwrap().copied_bytes < 32 << 10);
        assert_runs_correctly(placement);
        assert_error(place(&gpus, options().strict(true)), Unsupported, &["no kernel"]);
    }
}

#[test]
fn a_tensor_larger_than_any_buffer_goes_to_the_cpu() {
    let several_buffers = place(&gpus([gpu().max_buffer(1 << 20)]), options().strict(true)).unwrap();
    assert_eq!(on(&several_buffers, "CPU").weights, 0);
    assert_runs_correctly(several_buffers);

    let placement = place(&gpus([gpu().max_buffer(300_000)]), options()).unwrap();
    assert!(placement.notices()[0].contains("largest buffer of Sim0"), "{:?}", placement.notices());
    assert_runs_correctly(placement);
}

#[test]
fn one_gpu_seen_through_two_backends_is_used_once() {
    let twin = |name| [Simulator::new(name, gpu().physical_id("0000:01:00.0").capacity(6 * MIB))];
    let backends =
        Registry::new().with(Simulator::backend("A", &twin("A0"))).with(Simulator::backend("B", &twin("B0")));
    let registry = backends.with(CpuBackend::new());
    assert_eq!(layers(Placement::new(&registry, &file(), &options())), "A0:2 CPU:2");
    assert_eq!(layers(Placement::new(&registry, &file(), &options().devices(["B0"]))), "B0:2 CPU:2");
}

/// A GPU that is listed, but fails as soon as it is used.
struct Broken;

impl backend::Backend for Broken {
    fn name(&self) -> &str {
        "Broken"
    }

    fn devices(&self) -> Vec<Result<Arc<dyn backend::Device>>> {
        vec![Ok(Arc::new(Broken))]
    }
}

// SAFETY: it opens no stream.
unsafe impl backend::Device for Broken {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("Broken0", DeviceKind::Gpu)
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        backend::Backend::devices(&CpuBackend::new()).remove(0).unwrap().buffer_types()
    }

    fn supports(&self, _: &Node) -> Support {
        Support::Offload
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Err(Error::new(Backend, "its self-test failed"))
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        self.open().map(|_| None)
    }
}

#[test]
fn a_gpu_that_fails_when_woken_is_left_out_with_its_reason() {
    let place = |others: &[Simulator], options: ModelOptions| {
        let registry = Registry::new().with(Broken).with(Simulator::backend("Sim", others)).with(CpuBackend::new());
        Placement::new(&registry, &file(), &options)
    };
    let (working, reason) = (gpus([gpu()]), "Broken0: its self-test failed");
    for (others, expected) in [(&working[..], "Sim0:4"), (&[], "CPU:4")] {
        let placement = place(others, options().gpu_layers(99));
        assert!(matches!(placement.as_ref().unwrap().notices(), [only] if only.contains(reason)));
        assert_eq!(layers(placement), expected);
    }
    assert_error(place(&working, options().strict(true)), Backend, &[reason]);
    assert_error(place(&working, options().devices(["Broken0"])), Backend, &[reason]);
    assert!(place(&working, options().main_gpu(1)).unwrap().notices().is_empty(), "an unused GPU is not woken");
}
