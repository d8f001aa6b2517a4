//! The handles for queues of work, compiled programs and fences.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex};

use crate::error::ensure;
use crate::order::{self, Access, KeepAlive, Ticket, Timeline, backend_panicked, contain, lock};
use crate::{Buffer, BufferType, Device, Error, ErrorKind, Layout, Program, Result, RunOptions, Tensor, backend};

/// A device's queue of work. Work on different streams overlaps unless it touches the same bytes.
///
/// A failure is reported once: by the call that started the work, or else by the first [`Fence::wait`] or
/// [`Stream::synchronize`] behind it. Dropping a stream waits for its work.
///
/// ```
/// use axletree_core::{DType, Layout, Node, Op, Operand, Program, RunOptions, Unary};
///
/// # let device = axletree_conformance::reference();
/// let x = device.buffer_type().tensor(Layout::new(DType::F32, &[2])?)?;
/// x.write(&[-1.0, 2.0])?;
/// let operand = Operand { buffer: 0, layout: *x.layout() };
/// let in_place = Node::new(Op::Unary(Unary::Relu), vec![operand], operand)?;
///
/// let stream = device.stream()?;
/// let executable = stream.compile(&Program::new(vec![x.buffer().clone()], vec![in_place])?)?;
/// stream.run(&executable, &RunOptions::new())?.wait()?;
/// assert_eq!(x.to_vec::<f32>()?, [0.0, 2.0]);
/// # Ok::<(), axletree_core::Error>(())
/// ```
pub struct Stream {
    device: Device,
    timeline: Arc<Timeline>,
    queue: Mutex<Queue>,
}

struct Queue {
    implementation: Box<dyn backend::Stream>,
    earlier: Vec<Ticket>,
}

impl Queue {
    /// The caller keeps resets off the program's buffers.
    fn prepare(&mut self, program: &Program) -> Result<Prepared> {
        // An operand need not come from `Buffer::tensor`.
        for operand in program.nodes().iter().flat_map(|node| node.inputs().iter().chain([node.output()])) {
            program.buffers()[operand.buffer].implementation().init_tensor(&operand.layout)?;
        }
        Ok(Prepared { state: self.implementation.compile(program)?, resets: resets(program) })
    }

    /// Waits for work that a panic or a failed `signal` left without a fence, and says whether that has ended.
    fn drain(&mut self) -> bool {
        contain(|| self.implementation.signal().and_then(|fence| fence.map_or(Ok(()), |fence| fence.wait()))).is_some()
    }
}

/// What a backend made of a program. It may point to notes on tensors that a reset frees.
struct Prepared {
    state: Box<dyn Any + Send>,
    resets: u64,
}

fn resets(program: &Program) -> u64 {
    program.buffers().iter().map(Buffer::resets).sum()
}

/// A program that one stream has prepared.
#[derive(Clone)]
pub struct Executable(Arc<Compiled>);

struct Compiled {
    prepared: Mutex<Prepared>,
    program: Program,
    timeline: Arc<Timeline>,
}

impl Executable {
    /// What it runs.
    pub fn program(&self) -> &Program {
        &self.0.program
    }
}

impl Stream {
    pub(crate) fn new(device: Device, implementation: Box<dyn backend::Stream>) -> Stream {
        Stream {
            timeline: Timeline::on(device.name()),
            device,
            queue: Mutex::new(Queue { implementation, earlier: Vec::new() }),
        }
    }

    /// The device that does the work.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Calls `inspect` on the backend's own object, if it is a `T`.
    pub fn downcast<T: backend::Stream, R>(&self, inspect: impl FnOnce(&T) -> R) -> Option<R> {
        (&*lock(&self.queue).implementation as &dyn Any).downcast_ref().map(inspect)
    }

    /// Prepares a program. Its nodes must be supported, and its buffers usable, by the device.
    pub fn compile(&self, program: &Program) -> Result<Executable> {
        let name = self.device.name();
        for node in program.nodes() {
            if let Some(reason) = self.device.supports(node).refusal() {
                return Err(Error::new(ErrorKind::Unsupported, format_args!("{name} cannot run {node}: {reason}")));
            }
            for operand in node.inputs().iter().chain([node.output()]) {
                let memory = program.buffers()[operand.buffer].buffer_type();
                let usable = self.device.can_use(memory, &operand.layout);
                ensure!(
                    usable,
                    "{name} cannot reach {} in {} memory; copy it first",
                    operand.layout,
                    memory.info().name
                );
            }
        }
        let (queue, buffers) = (&mut *lock(&self.queue), program.buffers().iter());
        let prepared =
            order::on_host(buffers.map(|buffer| (buffer, Access::NO_RESET)), || contain(|| queue.prepare(program)));
        Ok(Executable(Arc::new(Compiled {
            prepared: Mutex::new(self.reported(prepared)?),
            program: program.clone(),
            timeline: self.timeline.clone(),
        })))
    }

    /// Starts a run.
    pub fn run(&self, executable: &Executable, options: &RunOptions) -> Result<Fence> {
        let Compiled { prepared, program, timeline } = &*executable.0;
        ensure!(Arc::ptr_eq(timeline, &self.timeline), "an executable runs only on the stream that compiled it");
        if options.is_cancelled() {
            return Err(Error::cancelled());
        }
        let accesses = program.footprints().map(|(buffer, footprint)| (buffer, Access::Program(footprint.clone())));
        self.submit(accesses, [Some(executable.0.clone()), None], |queue| {
            let prepared = &mut *lock(prepared);
            if prepared.resets != resets(program) {
                self.finish();
                *prepared = queue.prepare(program)?;
            }
            // SAFETY: this stream compiled it, and `submit` claims its tensors and keeps it alive.
            unsafe { queue.implementation.run(&mut *prepared.state, program, options) }
        })
    }

    /// Starts a copy between contiguous tensors of one type and shape. If the device cannot do it in the background,
    /// it is done before this returns.
    pub fn copy(&self, source: &Tensor, destination: &Tensor) -> Result<Fence> {
        self.copy_or(source, destination, |earlier| {
            earlier.iter().for_each(Ticket::finish);
            self.timeline.latest().finish();
            // SAFETY: both tensors are claimed, and everything earlier has ended.
            unsafe { destination.copy_claimed(source) }
        })
    }

    /// Starts a copy only if the device can do it in the background, and says whether it did. For Axletree's own
    /// bridges, and no part of the stable interface.
    #[doc(hidden)]
    pub fn try_copy(&self, source: &Tensor, destination: &Tensor) -> Result<bool> {
        let mut started = true;
        let _ = self.copy_or(source, destination, |_| {
            started = false;
            Ok(())
        })?;
        Ok(started)
    }

    fn copy_or(
        &self,
        source: &Tensor,
        destination: &Tensor,
        otherwise: impl FnOnce(&[Ticket]) -> Result<()>,
    ) -> Result<Fence> {
        let keep = [source, destination].map(|tensor| Some(tensor.buffer().keep_alive()));
        self.submit(destination.copy_accesses(source)?, keep, |queue| {
            source.recall().and(destination.recall())?;
            // SAFETY: `submit` claims both tensors and keeps them alive.
            if unsafe { queue.implementation.copy(source, destination)? } { Ok(()) } else { otherwise(&queue.earlier) }
        })
    }

    /// Starts to write all of a contiguous tensor from `data`, which [`Transfer::wait`] gives back.
    pub fn upload(&self, destination: &Tensor, data: Vec<u8>) -> Result<Transfer> {
        Transfer::start(destination.layout(), data, |host| self.copy(host, destination))
    }

    /// Starts to read all of a contiguous tensor into `data`, which [`Transfer::wait`] gives back.
    pub fn download(&self, source: &Tensor, data: Vec<u8>) -> Result<Transfer> {
        Transfer::start(source.layout(), data, |host| self.copy(source, host))
    }

    /// A fence behind all work so far.
    pub fn fence(&self) -> Fence {
        Fence(self.timeline.latest())
    }

    /// Waits for all work so far.
    pub fn synchronize(&self) -> Result<()> {
        self.fence().wait()
    }

    /// Waits for all work so far, and leaves any failure to be reported later.
    pub(crate) fn finish(&self) {
        self.timeline.latest().finish();
    }

    fn submit<'a>(
        &self,
        accesses: impl IntoIterator<Item = (&'a Buffer, Access)>,
        mut keep: KeepAlive,
        start: impl FnOnce(&mut Queue) -> Result<()>,
    ) -> Result<Fence> {
        let queue = &mut *lock(&self.queue);
        self.timeline.collect();
        let operation = self.timeline.begin(accesses, &mut queue.earlier);
        let mut has_started = false;
        let fence = contain(|| {
            for ticket in &queue.earlier {
                if let Some(fence) = ticket.fence()
                    && !queue.implementation.wait(&fence)?
                {
                    ticket.finish();
                }
            }
            start(queue)?;
            has_started = true;
            queue.implementation.signal()
        });
        let has_no_fence = fence.as_ref().is_none_or(|fence| has_started && fence.is_err());
        if has_no_fence && !queue.drain() {
            // The device may still be using the memory.
            std::mem::forget(std::mem::take(&mut keep));
        }
        let fence = self.reported(fence);
        if fence.is_err() {
            // With no fence of its own, this ticket must not end before the work that it was queued behind.
            queue.earlier.iter().for_each(Ticket::finish);
        }
        queue.earlier.clear();
        Ok(Fence(operation.submit(fence?, keep)))
    }

    /// Turns a backend's panic into an error, and names the device in any error.
    fn reported<T>(&self, result: Option<Result<T>>) -> Result<T> {
        result.unwrap_or_else(|| Err(backend_panicked())).map_err(|error| error.on_device(self.device.name()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.finish();
    }
}

/// A point in a stream.
#[derive(Clone)]
#[must_use = "wait for the fence, or synchronize its stream, to learn whether the work failed"]
pub struct Fence(Ticket);

impl Fence {
    /// Blocks until the work before it has ended.
    pub fn wait(&self) -> Result<()> {
        self.0.wait()
    }

    /// Whether the work before it is known to have ended.
    pub fn poll(&self) -> bool {
        self.0.poll()
    }
}

/// A copy in flight that owns its host bytes.
#[must_use = "wait for the transfer to get its bytes back"]
pub struct Transfer {
    fence: Fence,
    host: Tensor,
    bytes: Arc<Mutex<Vec<u8>>>,
}

impl Transfer {
    fn start(layout: &Layout, mut data: Vec<u8>, copy: impl FnOnce(&Tensor) -> Result<Fence>) -> Result<Transfer> {
        ensure!(data.len() == layout.size(), "{layout} holds {} bytes, not {}", layout.size(), data.len());
        let (start, len) = (std::ptr::NonNull::new(data.as_mut_ptr()).expect("never null"), data.len());
        let bytes = Arc::new(Mutex::new(data));
        // SAFETY: the buffer shares the vector, which is taken back only once the one copy that uses it has ended.
        let memory = unsafe { crate::HostMemory::from_raw(start, len, bytes.clone()) };
        let host = BufferType::host().import(memory)?.tensor(Layout::new(layout.dtype(), &layout.shape())?)?;
        Ok(Transfer { fence: copy(&host)?, host, bytes })
    }

    /// Blocks until the copy has ended, and gives the bytes back.
    pub fn wait(self) -> Result<Vec<u8>> {
        self.fence.wait()?;
        drop(self.host);
        Ok(std::mem::take(&mut *lock(&self.bytes)))
    }
}

macro_rules! opaque_debug {
    ($($handle:ident),*) => {$(
        impl fmt::Debug for $handle {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($handle)).finish_non_exhaustive()
            }
        }
    )*};
}
opaque_debug!(Stream, Executable, Fence, Transfer);
