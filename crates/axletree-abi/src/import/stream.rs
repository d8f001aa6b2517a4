//! A plugin's streams and fences.

use std::any::Any;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use axletree_core::{Error, ErrorKind, Operand, Program, Result, RunOptions, Tensor, backend};

use super::buffer::place;
use super::device::Device;
use super::{Object, required};
use crate::message::{attempt, call};
use crate::node::{self, EncodedNode};
use crate::raw::{AxletreeNode, AxletreeProgram, AxletreeRun};
use crate::sized::SizePrefixed;

pub(super) struct Stream {
    object: Object,
    device: Device,
    /// What the plugin may use until the next fence is released.
    unfenced: Vec<Lent>,
}

type Lent = Arc<dyn Any + Send + Sync>;

impl Stream {
    pub(super) fn new(device: Device, object: Object) -> Stream {
        Stream { object, device, unfenced: Vec::new() }
    }
}

struct Compiled {
    /// First, so that it is released before the program.
    executable: Option<Object>,
    raw: AxletreeProgram,
    _pointers: Vec<*const AxletreeNode>,
    _nodes: Vec<EncodedNode>,
    _program: Program,
}

// SAFETY: the pointers lead to the vectors and buffers beside them, and nothing changes once it is compiled.
unsafe impl Send for Compiled {}
// SAFETY: as above.
unsafe impl Sync for Compiled {}

/// The plugin's pointer to the first field leads back to the second.
#[repr(C)]
struct Run {
    raw: AxletreeRun,
    options: RunOptions,
}

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

extern "C" fn now() -> u64 {
    EPOCH.elapsed().as_nanos() as u64
}

unsafe extern "C" fn is_cancelled(run: *const AxletreeRun) -> bool {
    // SAFETY: the plugin passes back the run that it was given.
    unsafe { &(*run.cast::<Run>()).options }.is_cancelled()
}

unsafe extern "C" fn record(run: *const AxletreeRun, first: usize, count: usize, start: u64, end: u64) {
    let instant = |nanos| EPOCH.checked_add(Duration::from_nanos(nanos));
    if let (Some(start), Some(end)) = (instant(start), instant(end.max(start))) {
        // SAFETY: the plugin passes back the run that it was given.
        unsafe { &(*run.cast::<Run>()).options }.record(first..first.saturating_add(count), start..end);
    }
}

impl backend::Stream for Stream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        self.device.check_can_run(program)?;
        let module = &self.object.module;
        let place = |operand: &Operand| place(module, &program.buffers()[operand.buffer], &operand.layout);
        let nodes = program.nodes().iter().map(|node| node::encode(node, place)).collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = nodes.iter().map(|node| &raw const node.raw).collect();
        let raw = AxletreeProgram { size: AxletreeProgram::SIZE, nodes: pointers.as_ptr(), node_count: nodes.len() };
        let mut compiled =
            Arc::new(Compiled { executable: None, raw, _pointers: pointers, _nodes: nodes, _program: program.clone() });
        if let (Some(compile), Some(unshared)) = (module.stream.compile, Arc::get_mut(&mut compiled)) {
            let mut executable = null_mut();
            // SAFETY: the program stays where it is until the executable has been released.
            call(|error| unsafe { compile(self.object.pointer, &raw const unshared.raw, &mut executable, error) })?;
            unshared.executable = Some(Object::new(module, executable, module.stream.release_executable));
        }
        Ok(Box::new(compiled))
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), _: &Program, options: &RunOptions) -> Result<()> {
        let compiled: &Arc<Compiled> = compiled
            .downcast_ref()
            .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "another backend compiled this"))?;
        let raw = AxletreeRun {
            size: AxletreeRun::SIZE,
            threads: options.thread_count().unwrap_or(0),
            is_cancelled: Some(is_cancelled),
            now: Some(now),
            record: options.is_timed().then_some(record),
        };
        LazyLock::force(&EPOCH);
        let (start, run) =
            (required(self.object.module.stream.run, "run")?, Arc::new(Run { raw, options: options.clone() }));
        let executable = compiled.executable.as_ref().map_or(null_mut(), |executable| executable.pointer);
        // SAFETY: the caller keeps others off the tensors, and the next fence keeps the rest alive.
        call(|error| unsafe {
            start(self.object.pointer, executable, &compiled.raw, Arc::as_ptr(&run).cast(), error)
        })?;
        self.unfenced.extend([run as Lent, compiled.clone()]);
        Ok(())
    }

    fn signal(&mut self) -> Result<Option<Arc<dyn backend::Fence>>> {
        let (module, mut fence) = (&self.object.module, null_mut());
        if let Some(signal) = module.stream.signal {
            // After a failure the plugin may still be running, so what it was lent waits for the next fence.
            // SAFETY: the stream is alive, and ours alone.
            call(|error| unsafe { signal(self.object.pointer, &mut fence, error) })?;
        }
        let lent = self.unfenced.drain(..);
        let object = (!fence.is_null()).then(|| Object::new(module, fence, module.fence.release));
        Ok(object.map(|object| Arc::new(Fence { object, has_passed: false.into(), _lent: lent.collect() }) as _))
    }

    fn wait(&mut self, fence: &Arc<dyn backend::Fence>) -> Result<bool> {
        let module = &self.object.module;
        let own = (&**fence as &dyn Any).downcast_ref::<Fence>().filter(|fence| fence.object.belongs_to(module));
        let Some((wait, fence)) = module.stream.wait.zip(own) else { return Ok(false) };
        // SAFETY: both objects are this plugin's.
        attempt(|error| unsafe { wait(self.object.pointer, fence.object.pointer, error) })
    }

    unsafe fn copy(&mut self, source: &Tensor, destination: &Tensor) -> Result<bool> {
        let module = &self.object.module;
        let ends = [source, destination].map(|tensor| place(module, tensor.buffer(), tensor.layout()));
        let is_in_reach = ends.iter().all(|end| !end.buffer.is_null() || !end.host.is_null());
        let Some(copy) = module.stream.copy.filter(|_| is_in_reach) else { return Ok(false) };
        // SAFETY: the caller's promise is the header's.
        attempt(|error| unsafe { copy(self.object.pointer, &ends[0], &ends[1], error) })
    }
}

struct Fence {
    /// First, so that it is released before what was lent.
    object: Object,
    has_passed: AtomicBool,
    _lent: Vec<Lent>,
}

impl Drop for Fence {
    /// The header promises that a fence has passed when it is released.
    fn drop(&mut self) {
        if !*self.has_passed.get_mut() {
            let _ = backend::Fence::wait(self);
        }
    }
}

impl backend::Fence for Fence {
    fn wait(&self) -> Result<()> {
        let wait = required(self.object.module.fence.wait, "wait")?;
        // SAFETY: the fence is alive.
        let result = call(|error| unsafe { wait(self.object.pointer, error) });
        self.has_passed.store(true, Ordering::Relaxed);
        result
    }

    fn poll(&self) -> bool {
        // SAFETY: the fence is alive.
        self.object.module.fence.poll.is_some_and(|poll| unsafe { poll(self.object.pointer) })
    }
}
