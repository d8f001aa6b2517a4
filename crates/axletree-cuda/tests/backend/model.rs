//! A small Llama-family model against the CPU backend.

use axletree_core::{Cancel, DType, ErrorKind, Registry};
use axletree_cpu::CpuBackend;
use axletree_cuda::Vendor;
use axletree_llm::{Context, ModelFile, ModelOptions, Placement, SplitMode};

use crate::discovery::assert_mentions;
use crate::stand_in::{StandIn, stand_in};

const LAYERS: i64 = 4;
const PROMPT: usize = 35;

fn registry(stand_in: &StandIn, vendor: Vendor, tuning: &str) -> Registry {
    stand_in.registry(vendor, tuning).with(CpuBackend::new())
}

fn on(devices: &[&str]) -> ModelOptions {
    ModelOptions::default().context_len(64).batch_len(64).threads(1).devices(devices.iter().copied())
}

fn place(registry: &Registry, dtype: DType, options: &ModelOptions) -> Placement {
    let placement = Placement::new(registry, &ModelFile::random("tiny", dtype).unwrap(), options).unwrap();
    assert!(placement.fallbacks().is_empty(), "{}", placement.fallbacks()[0]);
    placement
}

fn start(registry: &Registry, dtype: DType, options: &ModelOptions) -> Context {
    place(registry, dtype, options).load().unwrap().context().unwrap()
}

fn tokens(len: usize) -> Vec<u32> {
    (0..len as u32).map(|index| (index * 37 + len as u32) % 512).collect()
}

/// After a prompt, a few tokens, and enough single ones for a graph to be replayed.
fn logits(mut context: Context) -> Vec<Vec<f32>> {
    [PROMPT, 3, 1, 1, 1].into_iter().map(|len| context.eval(&tokens(len)).unwrap().to_vec()).collect()
}

/// Each backend rounds activations its own way: to 8 bits for quantized weights, and to 11 or not at all for floats.
#[track_caller]
fn assert_matches_cpu(registry: &Registry, dtype: DType, options: &ModelOptions) {
    let (actual, expected) = (logits(start(registry, dtype, options)), logits(start(registry, dtype, &on(&["CPU"]))));
    for (step, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>();
        let error =
            squares(&mut actual.iter().zip(expected).map(|(a, b)| a - b)) / squares(&mut expected.iter().copied());
        assert!(
            error.sqrt() < if dtype.is_float() { 0.003 } else { 0.05 },
            "{dtype}, step {step}: off by {}",
            error.sqrt()
        );
    }
}

#[test]
fn one_card_gives_the_cpus_logits() {
    let stand_in = stand_in!();
    assert_matches_cpu(&registry(&stand_in, Vendor::Nvidia, ""), DType::F16, &on(&["CUDA0"]));
    assert_matches_cpu(&registry(&stand_in, Vendor::Nvidia, "blas=0,overlap=1"), DType::Q4_K, &on(&["CUDA0"]));
    let expanding = registry(&stand_in, Vendor::Nvidia, "tile_tokens=16,expand_kib=64");
    assert_matches_cpu(&expanding, DType::Q6_K, &on(&["CUDA0"]));
    assert!(stand_in.get("ran:expand_Q6_K") > 0);
    assert_matches_cpu(&registry(&stand_in, Vendor::MooreThreads, "blas=0,fuse=0"), DType::Q4_0, &on(&["MUSA0"]));
    stand_in.set("warp_size", 64);
    assert_matches_cpu(&registry(&stand_in, Vendor::Amd, ""), DType::Q8_0, &on(&["ROCm1"]));
}

#[test]
fn two_cards_give_the_cpus_logits_by_layer_and_by_row() {
    for (mode, drops) in [(SplitMode::Layer, 0), (SplitMode::Layer, 1), (SplitMode::Row, 0)] {
        let stand_in = stand_in!("drop_peer_copies" = drops);
        let (registry, options) = (
            registry(&stand_in, Vendor::Nvidia, ""),
            on(&["CUDA0", "CUDA1"]).split_mode(mode).tensor_split([0.6, 0.4]),
        );
        let model = place(&registry, DType::F16, &options).load().unwrap();
        assert!(stand_in.get("bytes0") > stand_in.get("bytes1") && stand_in.get("bytes1") > 1 << 20);
        drop(model);
        assert_matches_cpu(&registry, DType::F16, &options);
    }
}

#[test]
fn a_steady_step_is_one_graph_of_six_kernels_a_layer() {
    let stand_in = stand_in!();
    let mut context = start(&registry(&stand_in, Vendor::Nvidia, ""), DType::Q8_0, &on(&["CUDA0"]));
    let mut step = || _ = context.eval(&[1]).unwrap();
    (0..3).for_each(|_| step());
    // The others are three lookups and the output.
    assert_eq!(stand_in.count("kernels", &mut step), 6 * LAYERS + 4);
    for (call, count) in [("replay", 1), ("launch", 0), ("allocate", 0), ("create_event", 0), ("pin", 0)] {
        assert_eq!(stand_in.count(&format!("calls:{call}"), &mut step), count, "{call}");
    }

    context.set_profiling(true);
    context.eval(&[1]).unwrap();
    let events = context.take_events();
    assert_eq!(events.iter().filter(|event| event.name == "matmul Q8_0").count() as i64, 4 * LAYERS + 1);
    assert!(events.iter().all(|event| event.time.start <= event.time.end));
}

#[test]
fn a_short_prompt_is_eleven_kernels_a_layer_and_expands_nothing() {
    let stand_in = stand_in!();
    let mut context = start(&registry(&stand_in, Vendor::Nvidia, ""), DType::Q8_0, &on(&["CUDA0"]));
    let names = ["kernels", "ran:merge_splits", "ran:quantize", "ran:tiles_mma_Q8_0", "ran:expand_Q8_0", "calls:gemm"];
    let before = names.map(|name| stand_in.get(name));
    context.eval(&tokens(20)).unwrap();
    // Only the last token passes the last layer's products after attention, which saves three launches.
    let expected = [11 * LAYERS + 4 - 3, LAYERS, 4 * LAYERS - 3, 4 * LAYERS - 3, 0, 0];
    assert_eq!(std::array::from_fn(|index| stand_in.get(names[index]) - before[index]), expected);
}

#[test]
fn a_full_context_stays_within_the_plan() {
    let stand_in = stand_in!();
    let placement = place(
        &registry(&stand_in, Vendor::Nvidia, ""),
        DType::Q4_K,
        &on(&["CUDA0"]).cache_types(DType::Q8_0, DType::Q8_0),
    );
    let planned = placement.devices()[0].total() as i64;
    stand_in.set("peak0", 0);
    let mut context = placement.load().unwrap().context().unwrap();
    [1, 20, 43].into_iter().for_each(|len| _ = context.eval(&tokens(len)).unwrap());
    // Each stream has a status word and its counters besides.
    assert!((planned / 2..planned + 1024).contains(&stand_in.get("peak0")), "{} of {planned}", stand_in.get("peak0"));
}

#[test]
fn a_cancelled_prompt_stops_early_and_the_next_is_right() {
    let stand_in = stand_in!();
    let registry = registry(&stand_in, Vendor::Nvidia, "");
    let [mut context, mut fresh] = [(); 2].map(|()| start(&registry, DType::Q8_0, &on(&["CUDA0"])));
    let asked = std::sync::atomic::AtomicUsize::new(0);
    context.set_cancel(Cancel::when(move || asked.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 20));
    let kernels =
        stand_in.count("kernels", || assert_eq!(context.eval(&tokens(20)).unwrap_err().kind(), ErrorKind::Cancelled));
    assert!((1..=20).contains(&kernels), "{kernels}");
    assert_eq!(context.eval(&tokens(20)).unwrap(), fresh.eval(&tokens(20)).unwrap());
}

#[test]
fn a_card_that_fails_its_self_test_is_set_aside_before_loading() {
    let stand_in = stand_in!("broken_device" = 0);
    let placement =
        place(&registry(&stand_in, Vendor::Nvidia, ""), DType::Q8_0, &ModelOptions::default().context_len(64));
    assert_eq!(placement.devices()[0].device.name(), "CUDA1");
    assert_mentions(placement.notices().concat(), &["CUDA0", "sm_90", "self-test"]);
}
