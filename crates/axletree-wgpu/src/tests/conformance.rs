//! The kernels, judged by the conformance suite and translated for Metal.

use axletree_conformance::{Suite, reference};
use axletree_core::{Binary, DType, Device, Layout, Node, Op, Operand, Program, RunOptions};
use naga::back::msl;
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use super::{Disguise, context, device, in_child, on_device, on_device_of_width, own, plain};

use crate::kernel::{Kernel, Template};
use crate::settings::Settings;
use crate::{lock, native};

/// Cases that between them use every template.
const SAMPLE: &[&str] = &[
    "cast/sample_0/Dense",
    "cumsum/sample_0/Dense",
    "fill/sample_1/Dense",
    "resample/sample_1/Dense",
    "solve_triangular/sample_0/Dense",
    "triangle/sample_1/Dense",
    "chain/delta_net/swapped/35",
    "chain/short_conv/apart/2_",
    "chain/layer/Q4_K/Reused/1",
    "matmul/Q4_K/Weights/512x37x5",
    "argsort/descending/ties",
    "chain/norms/F32/Reused/3",
    "chain/unfused_attention/F32/Reused/1",
    "attention/Q8_0/head_64",
    "attention/F16/long_cache",
    "matmul/F32/Weights/96x37x17",
    "softmax/sinks",
    "sum_rows",
    "pad/around",
    "set_rows/F16/repeated",
    "bad_index/matmul_id/Q8_0 19",
    "stream/",
];

fn passes(device: &Device, filters: &[&str]) {
    let run = |filter: &&str| {
        let report = Suite::new().filter(filter).run(device);
        assert!(report.is_ok() && report.passed() > 0, "{filter}: {report}");
        report.passed()
    };
    let passed: usize = filters.iter().map(run).sum();
    println!("{passed} cases passed on {:?}", device.info().features);
}

/// The device as it is offered, so that the self-test hides no fault.
fn untested(settings: Settings) -> Device {
    let device = device(settings);
    own(&device).trying(own(&device).gpu.card.offered).unwrap()
}

#[track_caller]
fn assert_width(device: &Device, width: u32) {
    assert!(native::IS_METAL || device.info().feature("subgroup_size") == Some(&width.to_string()));
}

fn compiled(device: &Device) -> Vec<Kernel> {
    lock(&context(device).pipelines).keys().cloned().collect()
}

fn validated(kernel: &Kernel) -> (naga::Module, ModuleInfo) {
    let source = kernel.source().unwrap();
    let module =
        naga::front::wgsl::parse_str(&source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    (module, info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source))))
}

/// The kernel that takes the place of one with plain tiles where there are matrices of this side.
fn with_matrices(tiles: &Kernel, side: u32) -> Kernel {
    Kernel { template: Template::Matrices, workers: 128, constants: vec![("side", side)], ..tiles.clone() }
}

/// Translates, as wgpu does on a Mac, every kernel that the device has compiled and each one's form for matrices.
fn assert_translate(device: &Device) {
    let mut kernels = compiled(device);
    let tiles: Vec<Kernel> = kernels.iter().filter(|kernel| kernel.template == Template::Tiles).cloned().collect();
    kernels.extend(tiles.iter().filter(|kernel| kernel.subgroups).map(|kernel| with_matrices(kernel, 8)));
    for &template in Template::ALL.iter().filter(|&&template| template != Template::Matrices) {
        assert!(kernels.iter().any(|kernel| kernel.template == template), "no case used {template:?}");
    }
    let options = msl::Options {
        lang_version: (2, 3),
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    for kernel in &kernels {
        let (module, info) = validated(kernel);
        let (text, translation) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(matches!(translation.entry_point_names[..], [Ok(_)]) && text.contains("kernel void"), "{kernel:?}");
        assert_eq!(text.contains("simdgroup_multiply_accumulate"), kernel.template == Template::Matrices);
        assert!(kernel.subgroups || !text.contains("simd_"));
    }
    println!("{} kernels translated", kernels.len());
}

#[test]
#[ignore = "it runs the cases that AXLETREE_CASES names"]
fn chosen_cases_pass() {
    let Ok(filters) = std::env::var("AXLETREE_CASES") else { return };
    on_device(|| {
        let device = untested(Settings::from_environment().unwrap());
        let reports = filters.split(',').map(|filter| Suite::new().filter(filter).run(&device));
        let failures = reports.filter(|report| !report.is_ok() || report.passed() == 0);
        assert_eq!(failures.inspect(|report| println!("{report}")).count(), 0);
    });
}

fn whole_suite(width: u32, settings: Settings) -> Device {
    let device = untested(settings);
    assert_width(&device, width);
    let report = Suite::new().run(&device);
    assert!(report.is_ok() && report.passed() > 2000, "{report}");
    // A Mac has limits of its own.
    if !native::IS_METAL {
        report.assert_declines_as_in(concat!(env!("CARGO_MANIFEST_DIR"), "/src/tests/declined.txt"));
    }
    device
}

#[test]
fn a_whole_suite_passes_and_every_kernel_translates_for_metal() {
    on_device(|| assert_translate(&whole_suite(8, plain())));
}

#[test]
#[ignore = "it takes minutes on lavapipe"]
fn a_whole_suite_passes_with_matrices() {
    in_child(8, "", || drop(whole_suite(8, Settings::default())));
}

#[test]
#[ignore = "it takes minutes on lavapipe"]
fn a_whole_suite_passes_with_narrow_subgroups() {
    on_device_of_width(4, || drop(whole_suite(4, plain())));
}

#[test]
fn a_sample_passes_with_wide_subgroups_and_no_fusion() {
    on_device_of_width(16, || {
        let device = untested(Settings { no_fusion: true, ..plain() });
        assert_width(&device, 16);
        passes(&device, SAMPLE);
    });
}

#[test]
fn a_sample_passes_with_matrices() {
    on_device(|| {
        let device = untested(Settings::default());
        passes(
            &device,
            &["matmul/Q4_K/Weights/ x17", "matmul/F16/Weights/67x37x19", "chain/feed_forward/Q8_0/Reused/21"],
        );
        let used = compiled(&device).into_iter().find(|kernel| kernel.template == Template::Matrices);
        assert!(used.is_some() || native::IS_METAL);
        // lavapipe has none of 16 by 16.
        used.inspect(|kernel| drop(validated(&with_matrices(kernel, 16))));
    });
}

#[test]
fn a_sample_passes_and_translates_with_no_subgroups() {
    on_device(|| {
        let device = untested(Settings { no_subgroups: true, ..Settings::default() });
        passes(&device, SAMPLE);
        assert_translate(&device);
    });
}

#[test]
fn every_kind_of_memory_passes_whichever_is_the_default() {
    on_device(|| {
        for unified in [false, true] {
            let device = device(Disguise { unified: Some(unified), ..Disguise::default() }.settings());
            assert_eq!(
                (device.buffer_types().len(), own(&device).abilities().unwrap()),
                (3, own(&device).gpu.card.offered)
            );
            passes(&device, &["buffer/", "stream/", "device/", "chain/layer/Q8_0/Reused"]);
        }
    });
}

#[test]
fn tensors_larger_than_a_binding_are_cut() {
    on_device(|| {
        let device = untested(Disguise { max_binding: Some(6 << 10), ..Disguise::default() }.settings());
        let filters = [
            "matmul/Q8_0/ batched",
            "matmul/Q4_K/Weights/512x37",
            "matmul_id/Q4_0",
            "bad_index get_rows",
            "get_rows Q8_0",
            "get_rows/batched/F32",
            "set_rows/F16",
            "set_rows/batched",
            "add/F32",
            "add/broadcast",
            "add_id",
            "copy/F32_to_Q8_0",
            "copy/Q4_K",
            "rms_norm/",
            "rope/halves",
            "softmax/sinks",
            "attention/Q8_0/ /35",
            "chain/feed_forward/Q8_0",
        ];
        passes(&device, &filters);
    });
}

/// Runs one node on the device and on the reference, with each operand in a buffer of its own.
fn assert_like_reference(device: &Device, op: Op, inputs: &[(Layout, Vec<u8>)], output: Layout, tolerance: f32) {
    let run = |device: &Device| {
        let layouts: Vec<Layout> = inputs.iter().map(|input| input.0).chain([output]).collect();
        let tensors: Vec<_> = layouts.iter().map(|&layout| device.buffer_type().tensor(layout).unwrap()).collect();
        tensors.iter().zip(inputs).for_each(|(tensor, (_, bytes))| tensor.write(bytes).unwrap());
        let mut operands: Vec<_> =
            layouts.iter().enumerate().map(|(buffer, &layout)| Operand { buffer, layout }).collect();
        let result = operands.pop().unwrap();
        let buffers = tensors.iter().map(|tensor| tensor.buffer().clone()).collect();
        let program = Program::new(buffers, vec![Node::new(op, operands, result).unwrap()]).unwrap();
        let stream = device.stream().unwrap();
        stream.run(&stream.compile(&program).unwrap(), &RunOptions::new()).unwrap().wait().unwrap();
        tensors[inputs.len()].to_vec::<f32>().unwrap()
    };
    let (actual, expected, width) = (run(device), run(&reference()), output.shape()[0]);
    for (row, (actual, expected)) in actual.chunks(width).zip(expected.chunks(width)).enumerate() {
        let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance * largest), "row {row}");
    }
}

fn random(dtype: DType, dims: &[usize], magnitude: f32) -> (Layout, Vec<u8>) {
    let layout = Layout::new(dtype, dims).unwrap();
    let mut bytes = vec![0; layout.size()];
    axletree_quant::fill_random(dtype, 7, magnitude, &mut bytes).unwrap();
    (layout, bytes)
}

#[test]
fn more_groups_than_one_dimension_holds_all_run() {
    on_device(|| {
        let x = random(DType::F32, &[128, 65_537], 1.0);
        let (output, inputs) = (x.0, [x, random(DType::F32, &[128], 1.0)]);
        assert_like_reference(&untested(plain()), Op::Binary(Binary::Add), &inputs, output, 0.0);
    });
}

#[test]
fn tokens_beyond_f16_are_scaled_and_their_neighbours_are_not() {
    on_device(|| {
        let (layout, mut x) = random(DType::F32, &[96, 70], 0.01);
        x[..4 * 96].copy_from_slice(&random(DType::F32, &[96], 1e9).1);
        let inputs = [random(DType::Q8_0, &[96, 70], 1.0), (layout, x)];
        let output = Layout::new(DType::F32, &[70, 70]).unwrap();
        assert_like_reference(&untested(Settings::default()), Op::MatMul, &inputs, output, 2e-3);
    });
}

#[test]
fn a_device_whose_matrices_are_wrong_does_without_them() {
    on_device(|| {
        // Groups then have too few subgroups to fill a tile.
        let disguise = Disguise { widest_subgroup: Some(2), ..Disguise::default() };
        let device = device(Settings { disguise, ..Settings::default() });
        assert!(own(&device).gpu.card.offered.matrices.is_some() || native::IS_METAL);
        assert_eq!(own(&device).abilities().unwrap().matrices, None);
        passes(&device, &["matmul/Q4_K/Weights/512x37x70"]);
    });
}

#[test]
#[ignore = "it takes minutes on lavapipe"]
fn a_sample_passes_with_subgroups_of_32() {
    on_device_of_width(32, || {
        let device = untested(plain());
        assert_width(&device, 32);
        passes(&device, SAMPLE);
    });
}
