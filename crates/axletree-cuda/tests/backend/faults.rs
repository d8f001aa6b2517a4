//! Memory, copies and runs when the driver fails, refuses or lies.

use std::cell::RefCell;

use axletree_core::{DType, Device, ErrorKind, Graph, Layout, Plan, Result, RunOptions, Tensor};
use axletree_cuda::{CudaDevice, Vendor};
use tracing::span::{Attributes, Id, Record};

use crate::discovery::assert_mentions;
use crate::stand_in::stand_in;

const WIDTH: usize = 64;

/// Multiplies looked-up rows by a matrix of ones, three times: launched, captured and replayed if `tokens` is small.
fn sum_rows(device: &Device, tokens: usize, scale: f32) -> Result<Vec<f32>> {
    let matrix = |value: f32| -> Result<Tensor> {
        let tensor = device.buffer_type().tensor(Layout::weights(DType::F32, &[WIDTH, WIDTH])?)?;
        tensor.write(&[value; WIDTH * WIDTH]).map(|()| tensor)
    };
    let mut bytes = vec![0; DType::Q4_0.row_bytes(WIDTH * WIDTH).unwrap()];
    axletree_quant::encode(DType::Q4_0, &[1.0; WIDTH * WIDTH], &mut bytes).unwrap();
    let ones = device.buffer_type().tensor(Layout::weights(DType::Q4_0, &[WIDTH, WIDTH])?)?;
    ones.write(&bytes)?;
    let mut graph = Graph::new();
    let (table, ones, ids) = (
        graph.tensor("table", &matrix(scale)?)?,
        graph.tensor("ones", &ones)?,
        graph.input("ids", DType::I32, [tokens])?,
    );
    let rows = graph.get_rows(table, ids)?;
    let sums = graph.matmul(ones, rows)?;
    let sums = graph.output(sums)?;
    let mut session = Plan::new(graph, std::slice::from_ref(device))?.start()?;
    session.write(ids, &vec![3; tokens])?;
    (0..3).try_for_each(|_| session.run(&RunOptions::new()))?;
    session.to_vec(sums)
}

#[track_caller]
fn assert_sums(sums: &[f32], scale: f32) {
    assert!(sums.iter().all(|sum| (sum / (WIDTH as f32 * scale) - 1.0).abs() < 1e-3), "{:?} at {scale}", &sums[..4]);
}

#[test]
fn each_failed_call_is_an_error_or_harmless_and_leaks_nothing() {
    let stand_in = stand_in!();
    let device = stand_in.device("tile_tokens=16");
    let calls = "allocate fill upload download pin launch create_stream create_event record_event stream_wait \
        begin_capture end_capture instantiate replay create_blas gemm";
    let mut errors = 0;
    for tokens in [1, 10, 20] {
        assert_sums(&sum_rows(&device, tokens, 1.0).unwrap(), 1.0);
        let objects = stand_in.get("objects");
        for call in calls.split_whitespace() {
            for nth in 1..=stand_in.count(&format!("calls:{call}"), || drop(sum_rows(&device, tokens, 1.0))) {
                stand_in.set(&format!("fail:{call}"), nth);
                sum_rows(&device, tokens, 1.0).map_or_else(|_| errors += 1, |sums| assert_sums(&sums, 1.0));
                assert_eq!(
                    [stand_in.get(&format!("fail:{call}")), stand_in.get("objects")],
                    [0, objects],
                    "{call} {nth}"
                );
            }
        }
        assert_sums(&sum_rows(&device, tokens, 1.0).unwrap(), 1.0);
    }
    assert!(errors > 50, "only {errors} failures were reported");
    drop(device);
    assert_eq!(stand_in.get("objects"), 0);
}

#[test]
fn activations_beyond_the_range_of_f16_are_multiplied_correctly() {
    let device = stand_in!().device("tile_tokens=16");
    for (tokens, scale) in [10, 20].into_iter().flat_map(|tokens| [1e-12, 3e5, 1e20].map(|scale| (tokens, scale))) {
        assert_sums(&sum_rows(&device, tokens, scale).unwrap(), scale);
    }
}

#[test]
fn running_out_of_memory_is_an_error_and_a_smaller_request_then_works() {
    let device = stand_in!("memory" = 8 << 20).device("");
    let _held = device.buffer_type().allocate(4 << 20).unwrap();
    let error = device.buffer_type().allocate(5 << 20).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_mentions(error, &["CUDA0", "5242880 bytes", "smaller model"]);
    let _smaller = device.buffer_type().allocate(2 << 20).unwrap();
    assert_eq!(device.free_memory().unwrap(), Some(2 << 20));
}

#[test]
fn a_lost_device_says_so_from_then_on_and_its_neighbour_still_works() {
    let stand_in = stand_in!();
    let devices = stand_in.registry(Vendor::Nvidia, "").devices();
    let (stream, tensor) = (
        devices[0].stream().unwrap(),
        devices[0].buffer_type().tensor(Layout::new(DType::I32, &[2]).unwrap()).unwrap(),
    );
    let in_flight = stream.upload(&tensor, vec![1; 8]).unwrap();
    stand_in.set("lost0", 700);
    for error in
        [in_flight.wait().unwrap_err(), tensor.to_vec::<i32>().unwrap_err(), sum_rows(&devices[0], 1, 1.0).unwrap_err()]
    {
        assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
        assert!(error.to_string().matches("CUDA0").count() <= 1, "{error}");
        assert_mentions(error, &["start the program again"]);
    }
    assert_sums(&sum_rows(&devices[1], 1, 1.0).unwrap(), 1.0);
}

#[test]
fn the_callers_bytes_are_pinned_while_the_guard_lives() {
    let stand_in = stand_in!();
    let device = stand_in.device("");
    let (card, tensor) = (
        device.downcast::<CudaDevice>().unwrap(),
        device.buffer_type().tensor(Layout::new(DType::I32, &[2]).unwrap()).unwrap(),
    );
    let mut pinned = card.pin(vec![7; 8]).unwrap();
    assert!(pinned.is_pinned());
    pinned[0] = 9;
    tensor.write(&pinned).unwrap();
    assert_eq!(stand_in.count("objects", || assert_eq!(pinned.unpin(), tensor.to_vec::<u8>().unwrap())), -1);
}

thread_local!(static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });

/// Keeps each thread's warnings apart, as tests run side by side.
struct Warnings;

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &tracing::Metadata) -> bool {
        *metadata.level() == tracing::Level::WARN
    }

    fn event(&self, event: &tracing::Event) {
        WARNINGS.with_borrow_mut(|warnings| warnings.push(format!("{event:?}")));
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn refused_pinning_gives_the_same_results_and_one_warning() {
    tracing::subscriber::set_global_default(Warnings).unwrap();
    let device = stand_in!("fail:pin" = -1).device("");
    let refused = device.downcast::<CudaDevice>().unwrap().pin(vec![7; 8]).unwrap();
    assert_eq!((refused.is_pinned(), &*refused), (false, &[7; 8][..]));
    assert_sums(&sum_rows(&device, 1, 1.0).unwrap(), 1.0);
    let warnings = WARNINGS.take();
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert_mentions(&warnings[0], &["CUDA0", "host RAM"]);
}

#[test]
fn copies_between_cards_are_direct_only_if_a_pattern_arrives() {
    // One copy is the pattern's.
    for (tuning, drops, direct_copies) in [("", 0, 3), ("", 1, 1), ("peer=0", 0, 0)] {
        let stand_in = stand_in!("drop_peer_copies" = drops);
        let devices = stand_in.registry(Vendor::Nvidia, tuning).devices();
        let layout = Layout::weights(DType::Q6_K, &[256, 3]).unwrap();
        let [from, blocking, queued] = [0, 1, 1].map(|index| devices[index].buffer_type().tensor(layout).unwrap());
        let bytes: Vec<u8> = (0..layout.size()).map(|at| at as u8).collect();
        from.write(&bytes).unwrap();
        blocking.copy_from(&from).unwrap();
        devices[1].stream().unwrap().copy(&from, &queued).unwrap().wait().unwrap();
        assert!([blocking, queued].iter().all(|copy| copy.to_vec::<u8>().unwrap() == bytes));
        assert_eq!(stand_in.get("peer_copies"), direct_copies, "{tuning:?}, dropping {drops}");
    }
}
