//! Every method of buffer types and buffers, on each kind of memory that the device offers.

use axletree_core::{BufferType, DType, ErrorKind, HostMemory, Layout, Result, Tensor};

use super::{Cases, real_types, row_len};
use crate::suite::{Bench, Stop, Verdict, check, optional};
use crate::trial::Trial;

type Check = fn(&Bench, &BufferType) -> Verdict;

pub(super) fn add(cases: &mut Cases) {
    let checks: [(&str, Check); 9] = [
        ("fresh_memory_is_zero", fresh_memory_is_zero),
        ("empty", empty),
        ("too_large", too_large),
        ("partial_access", |bench, memory| partial_access(bench, memory, Layout::new(DType::MXFP4, &[32, 61])?)),
        ("large_access", |bench, memory| partial_access(bench, memory, Layout::new(DType::F16, &[600_001])?)),
        ("clear", clear),
        ("reset", reset),
        ("import", import),
        ("copies", |bench, memory| copies(bench, memory, Layout::new(DType::F16, &[67, 5])?)),
    ];
    for (name, check) in checks {
        cases.add(format!("buffer/{name}"), move |bench| on_each_memory(bench, true, |memory| check(bench, memory)));
    }
    for dtype in real_types() {
        for (name, dims) in [("matrix", [row_len(dtype), 94, 1]), ("stack", [row_len(dtype), 31, 3])] {
            cases.add(format!("buffer/weights/{dtype}/{name}"), move |bench| {
                let layout = Layout::weights(dtype, &dims)?;
                on_each_memory(bench, false, |memory| {
                    partial_access(bench, memory, layout)?;
                    copies(bench, memory, layout)
                })
            });
        }
    }
    cases.add("device/memory", |bench| {
        let (free, total) = (bench.device.free_memory()?, bench.device.info().total_memory);
        check!(free.zip(total).is_none_or(|(free, total)| free <= total), "{free:?} bytes are free of {total:?}");
        Ok(())
    });
}

/// Fails if any kind of memory does, and is unsupported only if all are.
fn on_each_memory(bench: &Bench, pinned: bool, check: impl Fn(&BufferType) -> Verdict) -> Verdict {
    let mut verdict = None;
    for memory in bench.device.buffer_types().iter().chain(bench.device.pinned_buffer_type().filter(|_| pinned)) {
        match check(memory) {
            Ok(()) => verdict = Some(Ok(())),
            Err(Stop::Failed(reason)) => return Err(Stop::Failed(format!("{}: {reason}", memory.info().name))),
            unsupported => verdict = verdict.or(Some(unsupported)),
        }
    }
    verdict.unwrap_or(Ok(()))
}

/// Valid blocks for all of a tensor.
pub(super) fn pattern(layout: &Layout, seed: u64) -> Vec<u8> {
    Trial::new(seed, 8).random_bytes(layout.dtype(), layout.len(), 1.0)
}

pub(super) fn expect_bytes(tensor: &Tensor, wanted: &[u8], after: &str) -> Verdict {
    let mut got = vec![0xa5u8; wanted.len()];
    tensor.read_at(0, &mut got)?;
    let Some(at) = got.iter().zip(wanted).position(|(got, wanted)| got != wanted) else { return Ok(()) };
    Err(Stop::Failed(format!("after {after}, byte {at} of {} is {}, not {}", tensor.layout(), got[at], wanted[at])))
}

fn words(count: usize) -> Result<Layout> {
    Layout::new(DType::I32, &[count])
}

fn fresh_memory_is_zero(bench: &Bench, memory: &BufferType) -> Verdict {
    // The second round is likely to be given the memory that the first left dirty.
    for count in [1, 1000, 70_000, 1, 1000, 70_000] {
        let tensor = bench.tensor(memory, words(count)?)?;
        expect_bytes(&tensor, &vec![0; 4 * count], "allocating")?;
        tensor.fill(0, 4 * count, 0x5a)?;
    }
    Ok(())
}

fn empty(bench: &Bench, memory: &BufferType) -> Verdict {
    let (tensor, other) = (bench.tensor(memory, words(0)?)?, bench.tensor(memory, words(0)?)?);
    tensor.write::<u8>(&[])?;
    tensor.fill(0, 0, 1)?;
    tensor.buffer().clear(1)?;
    other.copy_from(&tensor)?;
    bench.stream.copy(&tensor, &other)?.wait()?;
    expect_bytes(&other, &[], "copying nothing")
}

fn too_large(bench: &Bench, memory: &BufferType) -> Verdict {
    bench.tensor(memory, words(1)?)?;
    let kind = memory.allocate(usize::MAX >> 4).err().map(|error| error.kind());
    check!(kind == Some(ErrorKind::OutOfMemory), "an impossible allocation gave {kind:?}, not OutOfMemory");
    fresh_memory_is_zero(bench, memory)
}

/// Writes, fills and reads at any byte, between two neighbours that must stay as they are.
fn partial_access(bench: &Bench, memory: &BufferType, layout: Layout) -> Verdict {
    bench.tensor(memory, layout)?;
    let tensors = memory.tensors(&[layout; 3])?;
    let (tensor, size) = (&tensors[1], layout.size());
    expect_bytes(tensor, &vec![0; size], "allocating")?;
    let (neighbour, source, mut wanted) = (pattern(&layout, 1), pattern(&layout, 2), pattern(&layout, 3));
    tensor.write(&wanted)?;
    [0, 2].into_iter().try_for_each(|index| tensors[index].write(&neighbour))?;
    expect_bytes(tensor, &wanted, "writing it whole")?;
    let row = layout.row_bytes().min(size / 40);
    let ranges = [0..1, size - 1..size, 3..3, 5..size / 3, row..2 * row, 16 * row..32 * row, size / 2 + 1..size - 2];
    for (step, range) in ranges.into_iter().cycle().take(14).enumerate() {
        if step % 2 == 0 {
            wanted[range.clone()].copy_from_slice(&source[range.clone()]);
            tensor.write_at(range.start, &source[range.clone()])?;
        } else {
            wanted[range.clone()].fill(step as u8);
            tensor.fill(range.start, range.len(), step as u8)?;
        }
        let mut part = vec![0u8; range.len()];
        tensor.read_at(range.start, &mut part)?;
        check!(part == wanted[range.clone()], "bytes {range:?} of {layout} do not read back");
        expect_bytes(tensor, &wanted, &format!("changing bytes {range:?}"))?;
    }
    [0, 2].into_iter().try_for_each(|index| expect_bytes(&tensors[index], &neighbour, "changing its neighbour"))?;
    tensor.buffer().clear(0)?;
    expect_bytes(tensor, &vec![0; size], "clearing")
}

fn clear(bench: &Bench, memory: &BufferType) -> Verdict {
    // The size is not a multiple of 2.
    let tensor = bench.tensor(memory, Layout::new(DType::MXFP4, &[32, 4099])?)?;
    [0x3c, 0].into_iter().try_for_each(|value| {
        tensor.buffer().clear(value)?;
        expect_bytes(&tensor, &vec![value; tensor.layout().size()], "clearing")
    })
}

fn reset(bench: &Bench, memory: &BufferType) -> Verdict {
    let old = bench.tensor(memory, words(64)?)?;
    let data = pattern(old.layout(), 1);
    old.write(&data)?;
    old.buffer().reset()?;
    let new = Layout::new(DType::F16, &[32, 2])?.at(128)?;
    old.buffer().tensor(new)?;
    expect_bytes(&old.buffer().tensor(new)?, &data[128..], "a reset, and starting the tensor twice")
}

fn import(_: &Bench, memory: &BufferType) -> Verdict {
    let layout = words(16 << 10)?;
    let tensor = optional(memory.import(HostMemory::zeroed(layout.size())?))?.tensor(layout)?;
    let data = pattern(&layout, 1);
    tensor.write(&data)?;
    expect_bytes(&tensor, &data, "writing imported memory")?;
    let constant = optional(memory.import(HostMemory::read_only(data.clone())))?.tensor(layout)?;
    check!(constant.write(&data).is_err(), "read-only memory was written");
    expect_bytes(&constant, &data, "importing")
}

/// Passes data from the host, within a buffer, between buffers, through a plain tensor, and back.
fn copies(bench: &Bench, memory: &BufferType, layout: Layout) -> Verdict {
    let (plain, host) = (Layout::new(layout.dtype(), &layout.shape())?, BufferType::host());
    let route = [
        vec![host.tensor(plain)?, bench.tensor(memory, layout)?],
        memory.tensors(&[layout; 2])?,
        vec![bench.tensor(bench.device.buffer_type(), plain)?, bench.tensor(memory, layout)?, host.tensor(plain)?],
    ];
    let route = route.concat();
    for (seed, in_stream) in [(1, false), (2, true)] {
        let data = pattern(&layout, seed);
        route[0].write(&data)?;
        for pair in route.windows(2) {
            if in_stream { bench.stream.copy(&pair[0], &pair[1]).map(drop)? } else { pair[1].copy_from(&pair[0])? }
        }
        let after = if in_stream { "copies in a stream" } else { "direct copies" };
        route.iter().rev().try_for_each(|tensor| expect_bytes(tensor, &data, after))?;
        bench.stream.synchronize()?;
    }
    Ok(())
}
