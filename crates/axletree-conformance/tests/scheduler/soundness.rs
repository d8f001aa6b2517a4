//! Safe calls stay safe under threads, early drops and `mem::forget`.

use std::{mem, thread};

use axletree_conformance::{Fault, Simulator, SimulatorOptions, reference};
use axletree_core::{
    BufferType, DType, ErrorKind, HostMemory, Layout, Node, Op, Operand, Program, RunOptions, Tensor, Unary,
};

use crate::{Stack, TANH, simulator};

pub const LEN: usize = 512;

pub fn vector(memory: &BufferType) -> Tensor {
    memory.tensor(Layout::new(DType::F32, &[LEN]).unwrap()).unwrap()
}

pub fn increment(tensor: &Tensor) -> Program {
    let operand = Operand { buffer: 0, layout: *tensor.layout() };
    let node = Node::new(Op::Unary(Unary::Affine { scale: 1.0, bias: 1.0 }), vec![operand], operand).unwrap();
    Program::new(vec![tensor.buffer().clone()], vec![node]).unwrap()
}

#[test]
fn racing_threads_never_see_a_torn_tensor_or_lose_a_run() {
    let gpus = [true, false].map(|waits| Simulator::new("GPU", SimulatorOptions::default().device_waits(waits)));
    let devices = [gpus[0].device().clone(), gpus[1].device().clone(), reference()];
    let streams = devices.each_ref().map(|device| device.stream().unwrap());
    // Each device has a tensor that is only counted up, and one that everything overwrites.
    let [counters, scratches] = [(); 2].map(|()| devices.each_ref().map(|device| vector(device.buffer_type())));
    let work = |seed: u64| {
        let (mut rng, mut counts) = (fastrand::Rng::with_seed(seed), [0; 3]);
        let own = devices.each_ref().map(|device| device.stream().unwrap());
        for _ in 0..1500 {
            let (a, b) = (rng.usize(..3), rng.usize(..3));
            let stream = if rng.bool() { &own[a] } else { &streams[a] };
            match rng.u8(..6) {
                0 => {
                    drop(stream.run(&stream.compile(&increment(&counters[a])).unwrap(), &RunOptions::new()).unwrap());
                    counts[a] += 1;
                }
                1 => drop(stream.copy(&counters[b], &scratches[a]).unwrap()),
                2 if a != b => drop(stream.copy(&scratches[a], &scratches[b]).unwrap()),
                3 => scratches[a].write(&[rng.f32(); LEN]).unwrap(),
                4 => stream.synchronize().unwrap(),
                _ => {
                    let values = scratches[a].to_vec::<f32>().unwrap();
                    assert!(values.iter().all(|&value| value == values[0]));
                }
            }
        }
        counts
    };
    let counts =
        thread::scope(|scope| [1, 2, 3, 4].map(|seed| scope.spawn(move || work(seed))).map(|t| t.join().unwrap()));
    for (device, counter) in counters.iter().enumerate() {
        let total: u16 = counts.iter().map(|counts| counts[device]).sum();
        assert_eq!(counter.to_vec::<f32>().unwrap(), [f32::from(total); LEN]);
    }
}

#[test]
fn forgotten_handles_leave_work_ordered_and_its_memory_alive() {
    let gpu = simulator("GPU");
    let (memory, stream) = (gpu.device().buffer_type(), gpu.device().stream().unwrap());
    let (source, destination) = (vector(memory), vector(memory));
    mem::forget(stream.upload(&source, bytemuck::cast_slice(&[5f32; LEN]).to_vec()).unwrap());
    mem::forget(stream.run(&stream.compile(&increment(&source)).unwrap(), &RunOptions::new()).unwrap());
    mem::forget(stream.copy(&source, &destination).unwrap());
    drop(stream.download(&source, vec![0; 4 * LEN]).unwrap());
    let last = stream.fence();
    drop(source);
    mem::forget(stream);
    assert_eq!(destination.to_vec::<f32>().unwrap(), [6.0; LEN]);
    // The simulator fails any work whose memory has gone.
    last.wait().unwrap();
}

#[test]
fn a_session_outlives_its_sources_on_another_thread() {
    let gpu = simulator("GPU");
    let stack = Stack::new(&[gpu.device().buffer_type(); 2]);
    let (mut session, ports) = (stack.plan(&[gpu.device()]).start().unwrap(), stack.ports);
    drop((stack, gpu));
    thread::spawn(move || ports.assert_correct(&mut session, 2, 3)).join().unwrap();
}

#[test]
fn a_deferred_failure_is_reported_once_and_by_no_earlier_fence() {
    let gpu = simulator("GPU");
    let (counter, stream) = (vector(gpu.device().buffer_type()), gpu.device().stream().unwrap());
    let executable = stream.compile(&increment(&counter)).unwrap();
    gpu.fail(Fault::Run, 1);
    let fences = [(); 3].map(|()| stream.run(&executable, &RunOptions::new()).unwrap());
    assert_eq!(counter.to_vec::<f32>().unwrap(), [2.0; LEN]);
    assert_eq!(fences.map(|fence| fence.wait().is_ok()), [true, false, true]);
}

#[test]
fn each_failed_transfer_says_so() {
    let gpu = simulator("GPU");
    let (tensor, stream) = (vector(gpu.device().buffer_type()), gpu.device().stream().unwrap());
    let downloads = [(); 2].map(|()| {
        gpu.fail(Fault::Copy, 0);
        stream.download(&tensor, vec![7; 4 * LEN]).unwrap()
    });
    // Both have ended before either is asked about.
    tensor.write(&[0f32; LEN]).unwrap();
    assert_eq!(downloads.map(|download| download.wait().is_err()), [true; 2]);
}

#[test]
fn misuse_is_an_error() {
    let (gpu, cpu) = (simulator("GPU"), reference());
    let (tensor, stream) = (vector(gpu.device().buffer_type()), gpu.device().stream().unwrap());
    let operand = |layout: Layout| Operand { buffer: 0, layout };
    let program = |buffer: &Tensor, from: Layout, to: Layout| {
        Program::new(vec![buffer.buffer().clone()], vec![Node::new(TANH, vec![operand(from)], operand(to))?]).map(drop)
    };
    let (whole, half) = (*tensor.layout(), Layout::new(DType::F32, &[LEN / 2]).unwrap());
    let constant = BufferType::host().import(HostMemory::read_only(vec![0u8; 4 * LEN])).unwrap().tensor(whole).unwrap();
    let executable = stream.compile(&increment(&tensor)).unwrap();
    let results = [
        tensor.write(&[0f32; LEN + 1]),
        tensor.write(&[0i32; LEN]),
        tensor.to_vec::<u16>().map(drop),
        tensor.write_at(usize::MAX, &[0u8]),
        tensor.read_at(4 * LEN, &mut [0u8]),
        tensor.fill(1, usize::MAX, 0),
        tensor.buffer().tensor(whole.at(4).unwrap()).map(drop),
        tensor.copy_from(&tensor),
        constant.copy_from(&tensor),
        constant.buffer().clear(0),
        program(&constant, whole, whole),
        program(&tensor, half, half.at(4).unwrap()),
        program(&tensor, half, half.at(4 * LEN).unwrap()),
        stream.upload(&tensor, vec![0; 3]).map(drop),
        cpu.stream().unwrap().compile(&increment(&tensor)).map(drop),
        gpu.device().stream().unwrap().run(&executable, &RunOptions::new()).map(drop),
    ];
    for (index, result) in results.into_iter().enumerate() {
        assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::InvalidInput), "misuse {index}");
    }
}
