//! Rust streams and fences as tables.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use axletree_core::{Program, Result, Tensor, backend};

use super::buffer::{holder, placed};
use super::run::Lease;
use super::{borrow, done, give, release};
use crate::message::{answer, caught};
use crate::node;
use crate::raw::{AxletreeFenceTable, AxletreeMessage, AxletreeProgram, AxletreeRun, AxletreeStatus};
use crate::raw::{AxletreeStreamTable, AxletreeTensor};
use crate::sized::{self, SizePrefixed};

pub(super) struct Exported {
    stream: Box<dyn backend::Stream>,
    unfenced: InFlight,
}

/// What the backend may use until the next fence has passed.
#[derive(Default)]
struct InFlight {
    runs: Vec<Lease>,
    tensors: Vec<Tensor>,
}

impl InFlight {
    fn report_timings(&self) {
        self.runs.iter().for_each(Lease::report_timings);
    }
}

struct Compiled {
    state: Box<dyn Any + Send>,
    program: Program,
}

struct Fence {
    fence: Arc<dyn backend::Fence>,
    behind: InFlight,
}

impl Exported {
    pub(super) fn new(stream: Box<dyn backend::Stream>) -> Exported {
        Exported { stream, unfenced: InFlight::default() }
    }
}

pub(super) static TABLE: AxletreeStreamTable = AxletreeStreamTable {
    size: AxletreeStreamTable::SIZE,
    release: Some(release::<Exported>),
    run: Some(run),
    compile: Some(compile),
    release_executable: Some(release::<Compiled>),
    signal: Some(signal),
    wait: Some(wait_on_device),
    copy: Some(copy),
};

pub(super) static FENCE_TABLE: AxletreeFenceTable = AxletreeFenceTable {
    size: AxletreeFenceTable::SIZE,
    release: Some(release::<Fence>),
    wait: Some(wait),
    poll: Some(poll),
};

/// # Safety
/// The program is the host's, and its memory outlives the result.
unsafe fn decode(program: *const AxletreeProgram) -> Result<Program> {
    let (mut buffers, mut indices) = (Vec::new(), HashMap::new());
    let mut index_of = |tensor: &AxletreeTensor| {
        let foreign = tensor.buffer.is_null().then_some((tensor.host, tensor.buffer_size, tensor.read_only));
        Ok(match indices.entry((tensor.buffer, foreign)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                // SAFETY: the caller's promise.
                buffers.push(unsafe { holder(tensor) }?);
                *new.insert(buffers.len() - 1)
            }
        })
    };
    // SAFETY: the caller's promise.
    let nodes = unsafe {
        let AxletreeProgram { nodes, node_count, .. } = sized::read(program);
        sized::slice(nodes, node_count).iter().map(|&node| node::decode(node, &mut index_of)).collect::<Result<_>>()?
    };
    Program::new(buffers, nodes)
}

unsafe extern "C" fn compile(
    stream: *mut c_void,
    program: *const AxletreeProgram,
    executable: *mut *mut c_void,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: one thread uses the stream at a time, and the program's memory outlives the executable.
    answer(error, || unsafe {
        let program = decode(program)?;
        let state = (*stream.cast::<Exported>()).stream.compile(&program)?;
        executable.write(give(Compiled { state, program }));
        Ok(())
    })
}

unsafe extern "C" fn run(
    stream: *mut c_void,
    executable: *mut c_void,
    _: *const AxletreeProgram,
    run: *const AxletreeRun,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: one thread uses the stream and its executable at a time, and the header's promise is the trait's.
    answer(error, || unsafe {
        let (exported, compiled) = (&mut *stream.cast::<Exported>(), &mut *executable.cast::<Compiled>());
        let lease = Lease::new(run);
        exported.stream.run(&mut *compiled.state, &compiled.program, &lease.options)?;
        exported.unfenced.runs.push(lease);
        Ok(())
    })
}

unsafe extern "C" fn signal(
    stream: *mut c_void,
    fence: *mut *mut c_void,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: one thread uses the stream at a time, and `fence` has room for the result.
    answer(error, || unsafe {
        let exported = &mut *stream.cast::<Exported>();
        let behind = std::mem::take(&mut exported.unfenced);
        fence.write(match exported.stream.signal()? {
            Some(fence) => give(Fence { fence, behind }),
            None => {
                behind.report_timings();
                null_mut()
            }
        });
        Ok(())
    })
}

unsafe extern "C" fn wait_on_device(
    stream: *mut c_void,
    fence: *mut c_void,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: both objects are ours, and one thread uses the stream at a time.
    answer(error, || unsafe { done((*stream.cast::<Exported>()).stream.wait(&borrow::<Fence>(fence).fence)?) })
}

unsafe extern "C" fn copy(
    stream: *mut c_void,
    source: *const AxletreeTensor,
    destination: *const AxletreeTensor,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: one thread uses the stream at a time, and the header's promise is the trait's.
    answer(error, || unsafe {
        let (exported, ends) = (&mut *stream.cast::<Exported>(), [placed(source)?, placed(destination)?]);
        done(exported.stream.copy(&ends[0], &ends[1])?)?;
        exported.unfenced.tensors.extend(ends);
        Ok(())
    })
}

unsafe extern "C" fn wait(fence: *mut c_void, error: *mut AxletreeMessage) -> AxletreeStatus {
    // SAFETY: the fence is ours.
    let Fence { fence, behind } = unsafe { borrow(fence) };
    answer(error, || fence.wait().map(|()| behind.report_timings()))
}

unsafe extern "C" fn poll(fence: *mut c_void) -> bool {
    // SAFETY: the fence is ours.
    caught(|| Ok(unsafe { borrow::<Fence>(fence) }.fence.poll())).unwrap_or(false)
}
