//! The kernels, judged by the conformance suite and translated for Metal.

use std::sync::Arc;

use axletree_conformance::{Suite, reference};
use axletree_core::{Binary, DType, Device, DeviceInfo, Glu, Layout, Node, Op, Operand, Program, Result, RunOptions};
use axletree_core::{Support, Unary, backend};

use super::translation::{assert_every_template_ran, assert_translate, compiled};
use super::{Disguise, device, in_child, on_device, on_device_of_width, own, passes, plain, untested};
use crate::kernel::Template;
use crate::native;
use crate::settings::Settings;

/// Cases that between them use every template whose work depends on subgroups.
const SAMPLE: &[&str] = &[
    "chain/delta_net/swapped/35",
    "chain/layer/Q4_K/Reused/1",
    "matmul/Q4_K/Weights/512x37x5",
    "chain/norms/F32/Reused/3",
    "chain/unfused_attention/F32/Reused/1",
    "attention/Q8_0/head_64",
    "attention/F16/long_cache",
    "softmax/sinks",
    "sum_rows",
    "set_rows/F16/repeated",
    "bad_index/matmul_id/Q8_0 19",
    "stream/",
];

#[track_caller]
fn assert_width(device: &Device, width: u32) {
    assert!(native::IS_METAL || device.info().feature("subgroup_size") == Some(&width.to_string()));
}

#[test]
#[ignore = "it runs the cases that AXLETREE_CASES names"]
fn chosen_cases_pass() {
    let Ok(filters) = std::env::var("AXLETREE_CASES") else { return eprintln!("skipped: set AXLETREE_CASES") };
    on_device(|| {
        let settings = Settings::from_environment().unwrap();
        let disguise = Disguise { integer_dots: Some(!settings.no_integer_dots), ..Disguise::default() };
        let device = untested(Settings { disguise, ..settings });
        passes(&device, &filters.split(',').collect::<Vec<_>>());
        assert_translate(&device);
    });
}

/// Nearly all of a case's time goes to compiling its kernels. So this declines the nodes that only pair a type and an op
/// that other cases cover apart.
struct Abridged(Device);

fn is_covered_apart(node: &Node) -> bool {
    use DType::*;
    let (first, output) = (&node.inputs()[0].layout, &node.output().layout);
    let is_common = [F32, F16, Q8_0, Q4_0, Q4_K].contains(&first.dtype());
    match node.op() {
        Op::MatMul => !is_common && (output.rows() > 1 || node.inputs()[1].layout.dtype() != F32),
        Op::MatMulId => !is_common,
        Op::GetRows => !is_common && first.dtype().is_quantized(),
        Op::Unary(Unary::Silu) | Op::Glu(Glu::Silu) => false,
        Op::Unary(_) | Op::Glu(_) => node.inputs().iter().chain([node.output()]).any(|own| own.layout.dtype() != F32),
        _ => false,
    }
}

// SAFETY: it only passes calls on.
unsafe impl backend::Device for Abridged {
    fn info(&self) -> DeviceInfo {
        own(&self.0).info()
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        own(&self.0).buffer_types()
    }

    fn supports(&self, node: &Node) -> Support {
        match own(&self.0).supports(node) {
            Support::Yes | Support::Offload if is_covered_apart(node) => {
                Support::No("only the ignored tests run it".into())
            }
            support => support,
        }
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        own(&self.0).open()
    }

    fn scratch_size(&self, node: &Node) -> usize {
        own(&self.0).scratch_size(node)
    }
}

#[test]
fn an_abridged_whole_suite_passes_and_every_kernel_translates_for_metal() {
    on_device(|| {
        let device = untested(plain());
        let report = Suite::new().run(&Device::new(native::NAME, Arc::new(Abridged(device.clone()))).unwrap());
        assert!(report.is_ok() && report.passed() > 2000, "{report}");
        // A Mac has limits of its own.
        if !native::IS_METAL {
            report.assert_declines_as_in(concat!(env!("CARGO_MANIFEST_DIR"), "/src/tests/declined.txt"));
        }
        assert_every_template_ran(&device);
        assert_translate(&device);
    });
}

fn whole_suite(width: u32, settings: Settings) {
    let device = untested(settings);
    assert_width(&device, width);
    passes(&device, &[""]);
    assert_translate(&device);
}

/// lavapipe has the instruction, but does not call it accelerated.
fn with_integer_dots() -> Disguise {
    Disguise { integer_dots: Some(true), ..Disguise::default() }
}

#[test]
#[ignore = "it takes minutes on lavapipe"]
fn a_whole_suite_passes_with_matrices_and_integer_dots() {
    in_child(8, "", || whole_suite(8, Settings { disguise: with_integer_dots(), ..Settings::default() }));
}

#[test]
#[ignore = "it takes minutes on lavapipe"]
fn a_whole_suite_passes_with_narrow_subgroups() {
    on_device_of_width(4, || whole_suite(4, plain()));
}

#[test]
fn a_sample_passes_with_integer_dots() {
    on_device(|| {
        let device = untested(with_integer_dots().settings());
        let filters =
            ["matmul/Q8_0/Weights/saturating/1", "matmul/IQ3_S/Weights/2304x31x1", "chain/experts/Q4_0/Reused/3"];
        passes(&device, &[&filters[..], &["chain/feed_forward/Q4_K/Reused/3"]].concat());
        let products = compiled(&device).into_iter().filter(|kernel| kernel.template == Template::Matvec);
        assert!(products.map(|kernel| kernel.source().unwrap()).all(|source| source.contains("dot4I8Packed")));
    });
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
        let filters = [
            "matmul/F16/Weights/67x37x19",
            "matmul_id/Q4_0/skipped_slots/40",
            "attention/Q8_0/latent/20_heads",
            "attention/F16/softcap_and_sinks/35",
        ];
        passes(&device, &filters);
        assert_translate(&device);
        #[cfg(not(target_vendor = "apple"))]
        super::translation::assert_valid_with_other_shapes(&device);
    });
}

#[test]
#[cfg(not(target_vendor = "apple"))]
fn matrices_that_are_reshaped_after_parsing_run() {
    on_device(|| {
        let disguise = Disguise { misspells_matrices: true, ..Disguise::default() };
        let device = untested(Settings { disguise, ..Settings::default() });
        passes(&device, &["matmul/F16/Weights/67x37x19"]);
        assert!(compiled(&device).iter().any(|kernel| kernel.matrices.is_some_and(|own| own.is_reshaped())));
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
fn queries_beyond_f16_are_scaled() {
    on_device(|| {
        let cache = |magnitude| random(DType::F16, &[64, 70], magnitude);
        let inputs = [random(DType::F32, &[64, 20], 1e6), cache(1.0), cache(2.0)];
        let (op, output) =
            (Op::Attention { scale: 3e-7, softcap: 0.0 }, Layout::new(DType::F32, &[64, 1, 20]).unwrap());
        assert_like_reference(&untested(Settings::default()), op, &inputs, output, 5e-3);
    });
}

#[test]
fn a_device_whose_matrices_are_wrong_does_without_them() {
    on_device(|| {
        // Groups then have too few subgroups to fill a tile.
        let disguise = Disguise { matrix_workers: Some(32), ..Disguise::default() };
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
