//! Limits on buffers and memory, lifetimes, and failures of the driver.

use std::sync::atomic::Ordering::Relaxed;

use axletree_core::{DType, Device, ErrorKind, HostMemory, Layout, Node, Op, Operand, Program, Result, RunOptions};
use axletree_core::{Stream, Tensor};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Disguise, RESIDENT, assert_mentions, context, device, on_device, plain};
use crate::card::ALIGNMENT;
use crate::lower::Piece;
use crate::memory::WrappedBuffer;
use crate::{Storage, lock};

const MIB: usize = 1 << 20;
const ROW: usize = 250;

fn unified(disguise: Disguise) -> Device {
    device(Disguise { unified: Some(true), ..disguise }.settings())
}

/// Stands for a mapped file: read-only F32 values, each the number of its row. It starts in the midst of a page.
fn file(len: usize) -> HostMemory {
    struct File(Vec<f32>);
    impl AsRef<[u8]> for File {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }
    HostMemory::read_only(File((0..len / 4).map(|index| (index / ROW) as f32).collect()))
}

fn rows(range: std::ops::Range<usize>) -> Layout {
    Layout::new(DType::F32, &[ROW, range.len()]).unwrap().at(4 * ROW * range.start).unwrap()
}

fn row_sums(stream: &Stream, x: &Tensor) -> Result<Vec<f32>> {
    let sums = stream.device().buffer_type().tensor(Layout::new(DType::F32, &[1, x.layout().rows()])?)?;
    let [input, output] = [(0, x), (1, &sums)].map(|(buffer, tensor)| Operand { buffer, layout: *tensor.layout() });
    let program = Program::new(
        vec![x.buffer().clone(), sums.buffer().clone()],
        vec![Node::new(Op::SumRows, vec![input], output)?],
    )?;
    stream.run(&stream.compile(&program)?, &RunOptions::new())?.wait()?;
    sums.to_vec()
}

fn ones(device: &Device) -> Tensor {
    let tensor = device.buffer_type().tensor(rows(0..2)).unwrap();
    tensor.write(&[1f32; 2 * ROW]).unwrap();
    tensor
}

#[test]
fn no_view_is_made_of_pages_beyond_a_mapping() {
    on_device(|| {
        let mapped = Storage::Mapped.on(&device(plain())).unwrap().import(file(40 * ROW)).unwrap();
        let own = mapped.downcast::<WrappedBuffer>().unwrap();
        let error = axletree_core::backend::Buffer::init_tensor(own, &rows(9..900)).unwrap_err();
        assert_eq!((error.kind(), lock(&own.views).len()), (ErrorKind::InvalidInput, 0));
    });
}

#[test]
fn a_mapping_larger_than_a_buffer_is_cut_into_views_of_whole_tensors() {
    on_device(|| {
        let device = unified(Disguise { max_buffer: Some(MIB), ..Disguise::default() });
        let (mapped, stream) =
            (Storage::Mapped.on(&device).unwrap().import(file(5 * MIB)).unwrap(), device.stream().unwrap());
        for first in (0..5000).step_by(1000) {
            let sums = row_sums(&stream, &mapped.tensor(rows(first..first + 1000)).unwrap()).unwrap();
            assert!(sums.iter().zip(first..).all(|(&sum, row)| sum == (ROW * row) as f32));
        }
        mapped.tensor(rows(10..20)).unwrap();
        let sizes: Vec<_> =
            lock(&mapped.downcast::<WrappedBuffer>().unwrap().views).iter().map(|view| view.0.len()).collect();
        assert!(sizes.len() == 5 && sizes.iter().all(|&size| size <= MIB), "{sizes:?}");
        assert_mentions(
            mapped.tensor(rows(0..1100)).unwrap_err(),
            &["F32[250, 1100]", "largest buffer", "another device"],
        );
    });
}

#[test]
fn only_the_pages_of_tensors_are_mapped_and_only_within_the_budget() {
    on_device(|| {
        let device = unified(Disguise { total_memory: Some(MIB as u64), ..Disguise::default() });
        let (context, mapped) =
            (context(&device), Storage::Mapped.on(&device).unwrap().import(file(20 * MIB)).unwrap());
        for range in [0..100, 20_000..20_100] {
            mapped.tensor(rows(range)).unwrap();
        }
        let (used, page) = (context.used.load(Relaxed) as usize, context.card.facts.page.unwrap());
        assert!((200_000..200_000 + 4 * page).contains(&used), "{used}");
        let refusal = mapped.tensor(rows(1000..2000)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
        assert_mentions(refusal, &[&used.to_string(), &MIB.to_string(), "fewer layers"]);
        mapped.tensor(rows(1000..1100)).unwrap();
    });
}

#[test]
fn residency_ends_with_each_buffer() {
    on_device(|| {
        let device = unified(Disguise::default());
        let context = context(&device);
        for _ in 0..20 {
            let tensors: Vec<_> =
                device.buffer_types().iter().map(|memory| memory.tensor(rows(0..4000)).unwrap()).collect();
            tensors.iter().for_each(|tensor| tensor.write_at(0, &[1f32; ROW]).unwrap());
            let mapped = Storage::Mapped.on(&device).unwrap().import(file(MIB)).unwrap().tensor(rows(0..9)).unwrap();
            assert_eq!(RESIDENT.load(Relaxed), 4);
            drop((tensors, mapped));
            assert_eq!((RESIDENT.load(Relaxed), context.used.load(Relaxed)), (0, 0));
            assert!(
                context
                    .device
                    .generate_allocator_report()
                    .is_none_or(|report| report.total_allocated_bytes < MIB as u64)
            );
        }
    });
}

#[test]
fn exit_with_live_buffers_is_clean() {
    on_device(|| {
        let device = unified(Disguise::default());
        let (stream, x) = (device.stream().unwrap(), ones(&device));
        assert_eq!(row_sums(&stream, &x).unwrap(), [ROW as f32; 2]);
        std::mem::forget((x, stream, Storage::Private.on(&device).unwrap().allocate(MIB)));
    });
}

#[test]
fn odd_ranges_pass_through_staging_on_a_card_that_wraps_nothing() {
    on_device(|| {
        let device = device(Disguise { unified: Some(false), cannot_wrap: true, ..Disguise::default() }.settings());
        assert_eq!(device.buffer_type().import(file(MIB)).unwrap_err().kind(), ErrorKind::Unsupported);
        // It is longer than two staging buffers.
        let layout = Layout::new(DType::MXFP4, &[32, MIB + 1]).unwrap().at(3).unwrap();
        let tensor = device.buffer_type().allocate(3 + layout.size()).unwrap().tensor(layout).unwrap();
        let mut bytes: Vec<u8> = (0..layout.size()).map(|index| (index % 251) as u8).collect();
        tensor.write(&bytes[..]).unwrap();
        for (range, value) in [(2..3, 9), (7..9 * MIB + 2, 0), (9 * MIB + 4..17 * MIB + 7, 1)] {
            tensor.fill(range.start, range.len(), value).unwrap();
            bytes[range].fill(value);
        }
        assert!(tensor.buffer().host_memory().is_none() && tensor.to_vec::<u8>().unwrap() == bytes);
    });
}

#[test]
#[cfg(not(target_vendor = "apple"))]
fn a_buffer_from_another_heap_starts_as_zeros_and_holds_what_is_written() {
    use crate::context::{READABLE, TENSORS, describe_buffer};
    on_device(|| {
        let context = context(&device(plain()));
        // The second may get the memory that the first has written.
        for _ in 0..2 {
            let spilled = context.spilled(&describe_buffer(4096, TENSORS)).unwrap().unwrap();
            context.checked(|| context.queue.write_buffer(&spilled, 2048, &[7; 2048])).unwrap();
            let copy = context.buffer(4096, READABLE).unwrap();
            let copying = context.submit(|encoder| encoder.copy_buffer_to_buffer(&spilled, 0, &copy, 0, 4096));
            let bytes = context.read_back(&copy, 4096, &copying.unwrap(), <[u8]>::to_vec).unwrap();
            assert_eq!(bytes, [[0; 2048], [7; 2048]].concat());
        }
    });
}

#[test]
fn a_lost_device_is_an_error_and_reopening_recovers() {
    on_device(|| {
        let device = device(plain());
        let (stream, x) = (device.stream().unwrap(), ones(&device));
        context(&device).device.destroy();
        let error = row_sums(&stream, &x).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
        assert_mentions(error, &["Destroyed", "load the model again"]);
        let reopened = device.stream().unwrap();
        assert_eq!(row_sums(&reopened, &x).unwrap_err().kind(), ErrorKind::DeviceLost);
        assert_eq!(row_sums(&reopened, &ones(&device)).unwrap(), [ROW as f32; 2]);
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::default() })]

    #[test]
    fn the_pieces_of_a_product_fit_and_do_all_its_work(
        [blocks, rows, tokens] in [1..8usize, 1..90, 1..40],
        [matrices, sharers] in [1..4usize, 1..4],
        max_binding in 2048..40_000usize,
    ) {
        let operand = |buffer, dtype, dims: &[usize]| Operand { buffer, layout: Layout::new(dtype, dims).unwrap() };
        let w = operand(0, DType::Q4_0, &[32 * blocks, rows, matrices]);
        let x = operand(1, DType::F32, &[32 * blocks, tokens, matrices * sharers]);
        let result = operand(2, DType::F32, &[rows, tokens, matrices * sharers]);
        let node = Node::new(Op::MatMul, vec![w, x], result).unwrap();
        let mut operations = 0;
        for Piece { op, inputs, output, .. } in Piece::of(&node).cut(max_binding).unwrap() {
            prop_assert!(inputs.iter().chain([&output]).all(|part| part.layout.size() + ALIGNMENT <= max_binding));
            let [matrix, batch] = [&inputs[0], &output].map(|part| part.layout.offset() / part.layout.strides()[2]);
            prop_assert_eq!(matrix, batch / sharers);
            operations += Node::new(op, inputs, output).unwrap().operations();
        }
        prop_assert_eq!(operations, node.operations());
    }
}
