//! Every method of streams and fences: ordering, transfers, lifetimes and cancellation.

use std::sync::atomic::{AtomicUsize, Ordering};

use axletree_core::{Binary, BufferType, Cancel, DType, ErrorKind, Executable, Layout, Node, Op, Operand, Program};
use axletree_core::{Result, Stream, Tensor};

use super::Cases;
use super::memory::{expect_bytes, pattern};
use crate::suite::{Bench, Stop, Verdict, check};

const LEN: usize = 4099;

pub(super) fn add(cases: &mut Cases) {
    cases.add("stream/empty_program", empty_program);
    cases.add("stream/runs_in_order", runs_in_order);
    cases.add("stream/fences", fences);
    cases.add("stream/two_streams", two_streams);
    cases.add("stream/threads", threads);
    cases.add("stream/transfers", transfers);
    cases.add("stream/pinned_copies", pinned_copies);
    cases.add("stream/foreign_memory", foreign_memory);
    cases.add("stream/many_buffers", many_buffers);
    cases.add("stream/dropped_in_flight", dropped_in_flight);
    cases.add("stream/cancellation", cancellation);
}

fn vector() -> Result<Layout> {
    Layout::new(DType::F32, &[LEN])
}

/// A tensor, and a program that adds ones to it.
struct Counter {
    total: Tensor,
    program: Program,
}

impl Counter {
    /// Each run takes `steps` nodes, whose ones come from `sources` different buffers.
    fn new(bench: &Bench, memory: &BufferType, steps: usize, sources: usize) -> Result<Counter, Stop> {
        let layout = vector()?;
        let operand = |buffer| Operand { buffer, layout };
        let step = |step| Node::new(Op::Binary(Binary::Add), vec![operand(0), operand(1 + step % sources)], operand(0));
        let nodes = (0..steps).map(step).collect::<Result<Vec<_>>>()?;
        bench.require(&nodes)?;
        let tensors = (0..=sources).map(|_| bench.tensor(memory, layout)).collect::<Result<Vec<_>, _>>()?;
        tensors[1..].iter().try_for_each(|ones| ones.write(&[1f32; LEN]))?;
        let program = Program::new(tensors.iter().map(|tensor| tensor.buffer().clone()).collect(), nodes)?;
        Ok(Counter { total: tensors[0].clone(), program })
    }

    fn on_device(bench: &Bench, steps: usize) -> Result<Counter, Stop> {
        Counter::new(bench, bench.device.buffer_type(), steps, 1)
    }

    /// Starts a run, and leaves the waiting to the core's ordering.
    fn start(&self, bench: &Bench, stream: &Stream) -> Result<Executable> {
        let executable = stream.compile(&self.program)?;
        stream.run(&executable, &bench.options).map(|_| executable)
    }
}

fn expect_count(tensor: &Tensor, count: usize, after: &str) -> Verdict {
    let wrong = tensor.to_vec::<f32>()?.into_iter().find(|&value| value != count as f32);
    wrong.map_or(Ok(()), |value| Err(Stop::Failed(format!("after {after}, the count is {value}, not {count}"))))
}

fn empty_program(bench: &Bench) -> Verdict {
    let executable = bench.stream.compile(&Program::new(Vec::new(), Vec::new())?)?;
    Ok(bench.stream.run(&executable, &bench.options)?.wait()?)
}

fn runs_in_order(bench: &Bench) -> Verdict {
    let (counter, snapshot) = (Counter::on_device(bench, 3)?, bench.tensor(bench.device.buffer_type(), vector()?)?);
    let executable = counter.start(bench, &bench.stream)?;
    counter.total.write(&[100f32; LEN])?;
    for run in 0..40 {
        bench.stream.run(&executable, &bench.options).map(drop)?;
        if run == 9 {
            bench.stream.copy(&counter.total, &snapshot).map(drop)?;
        }
    }
    expect_count(&snapshot, 130, "a copy between runs")?;
    expect_count(&counter.total, 220, "a write and 40 runs with no wait")?;
    Ok(bench.stream.synchronize()?)
}

fn fences(bench: &Bench) -> Verdict {
    let counter = Counter::on_device(bench, 5)?;
    let executable = bench.stream.compile(&counter.program)?;
    let (first, second) =
        (bench.stream.run(&executable, &bench.options)?, bench.stream.run(&executable, &bench.options)?);
    if second.poll() {
        expect_count(&counter.total, 10, "a fence said that it had passed")?;
    }
    let waited = std::thread::scope(|scope| scope.spawn(|| second.wait()).join());
    check!(matches!(waited, Ok(Ok(()))), "waiting on another thread gave {waited:?}");
    check!(first.poll() && second.poll(), "a fence has not passed, though a later one has");
    [first, second, bench.stream.fence()].iter().try_for_each(|fence| fence.wait())?;
    expect_count(&counter.total, 10, "waiting")
}

fn two_streams(bench: &Bench) -> Verdict {
    let (counter, other) = (Counter::on_device(bench, 7)?, bench.device.stream()?);
    for _ in 0..10 {
        counter.start(bench, &bench.stream)?;
        counter.start(bench, &other)?;
    }
    other.synchronize()?;
    expect_count(&counter.total, 140, "two streams took turns")?;
    Ok(bench.stream.synchronize()?)
}

fn threads(bench: &Bench) -> Verdict {
    let shared = Counter::on_device(bench, 2)?;
    let work = || -> Verdict {
        let (own, stream) = (Counter::on_device(bench, 3)?, bench.device.stream()?);
        for _ in 0..10 {
            own.start(bench, &stream)?;
            shared.start(bench, &stream)?;
        }
        stream.synchronize()?;
        expect_count(&own.total, 30, "runs beside other threads'")
    };
    let verdicts = std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(work)).map(|thread| thread.join()));
    verdicts.into_iter().try_for_each(|verdict| verdict.unwrap_or(Err(Stop::Failed("a thread panicked".into()))))?;
    expect_count(&shared.total, 60, "three threads shared a tensor")
}

fn transfers(bench: &Bench) -> Verdict {
    // The first is an odd number of bytes at an odd address.
    let odd = Layout::new(DType::MXFP4, &[32, 61])?.at(17)?;
    for layout in [odd, vector()?, Layout::weights(DType::Q4_0, &[96, 37])?] {
        let (tensor, data) = (bench.tensor(bench.device.buffer_type(), layout)?, pattern(&layout, 1));
        let up = bench.stream.upload(&tensor, data.clone())?;
        let down = bench.stream.download(&tensor, vec![0; data.len()])?;
        check!(down.wait()? == data, "{layout} was downloaded wrong");
        check!(up.wait()? == data, "an upload changed its source");
        expect_bytes(&tensor, &data, "an upload")?;
    }
    Ok(())
}

fn pinned_copies(bench: &Bench) -> Verdict {
    let pinned = bench.device.pinned_buffer_type().ok_or(Stop::Unsupported("it has no pinned memory".into()))?;
    let (counter, host, copier) =
        (Counter::on_device(bench, 4)?, bench.tensor(pinned, vector()?)?, bench.device.stream()?);
    for start in [10, 20] {
        host.write(&[start as f32; LEN])?;
        copier.copy(&host, &counter.total).map(drop)?;
        counter.start(bench, &bench.stream)?;
        copier.copy(&counter.total, &host).map(drop)?;
        expect_count(&host, start + 4, "copies around a run on another stream")?;
    }
    Ok(copier.synchronize().and(bench.stream.synchronize())?)
}

fn foreign_memory(bench: &Bench) -> Verdict {
    if !bench.device.can_use(&BufferType::host(), &vector()?) {
        return Err(Stop::Unsupported("it cannot compute in host memory".into()));
    }
    let counter = Counter::new(bench, &BufferType::host(), 3, 1)?;
    counter.start(bench, &bench.stream)?;
    bench.stream.synchronize()?;
    expect_count(&counter.total, 3, "a run in host memory")
}

fn many_buffers(bench: &Bench) -> Verdict {
    let counter = Counter::new(bench, bench.device.buffer_type(), 100, 100)?;
    counter.start(bench, &bench.stream)?;
    bench.stream.synchronize()?;
    expect_count(&counter.total, 100, "a run over 100 buffers")
}

fn dropped_in_flight(bench: &Bench) -> Verdict {
    let (counter, stream) = (Counter::on_device(bench, 50)?, bench.device.stream()?);
    drop(counter.start(bench, &stream)?);
    let Counter { total, program } = counter;
    drop(program);
    // This would be given the ones' memory, if that had been freed too early.
    bench.tensor(bench.device.buffer_type(), vector()?)?.write(&[9f32; LEN])?;
    drop(stream);
    expect_count(&total, 50, "dropping the program and the stream")
}

fn cancellation(bench: &Bench) -> Verdict {
    const STEPS: usize = 2000;
    let counter = Counter::on_device(bench, STEPS)?;
    let executable = bench.stream.compile(&counter.program)?;
    // The core asks once before it calls the backend.
    let asked = AtomicUsize::new(0);
    let cancel = Cancel::when(move || asked.fetch_add(1, Ordering::Relaxed) >= 2);
    let result = bench.stream.run(&executable, &bench.options.clone().cancel(cancel)).and_then(|fence| fence.wait());
    let cancelled = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled);
    check!(cancelled, "a run of {STEPS} nodes that was cancelled after its start gave {result:?}");
    let reached = counter.total.to_vec::<f32>()?.into_iter().fold(0.0, f32::max);
    check!(reached <= (STEPS / 2) as f32, "a cancelled run went on for {reached} of {STEPS} nodes");
    counter.total.buffer().clear(0)?;
    bench.stream.run(&executable, &bench.options)?.wait()?;
    expect_count(&counter.total, STEPS, "a cancelled run and a whole one")
}
