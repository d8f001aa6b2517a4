//! A stream of work. All of a GPU's streams share its one queue, which orders them.

use std::any::Any;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use axletree_core::{Error, ErrorKind, Program, Result, RunOptions, Tensor, backend};

use crate::card::Abilities;
use crate::context::Context;
use crate::executable::{Executable, Workspace};
use crate::fence::{Status, WgpuFence};
use crate::lower::{self, Target};
use crate::memory::{self, Allocation, PrivateBuffer};
use crate::{lock, native};

pub(crate) struct WgpuStream {
    abilities: Abilities,
    status: Arc<Status>,
    scratch: Option<Arc<Allocation>>,
    /// The command buffers of kernels so far.
    submitted: u32,
    /// Whether anything has been submitted since the last fence.
    is_busy: bool,
    last_fence: Option<wgpu::SubmissionIndex>,
    capture: Arc<Mutex<Option<PathBuf>>>,
    context: Arc<Context>,
}

impl WgpuStream {
    pub(crate) fn new(
        context: Arc<Context>,
        abilities: Abilities,
        capture: Arc<Mutex<Option<PathBuf>>>,
    ) -> Result<Self> {
        let status = Arc::new(Status::new(&context)?);
        Ok(WgpuStream {
            abilities,
            status,
            scratch: None,
            submitted: 0,
            is_busy: false,
            last_fence: None,
            capture,
            context,
        })
    }

    fn prepare(&mut self, program: &Program) -> Result<Executable> {
        let needed = program.nodes().iter().map(lower::scratch_size).max().unwrap_or(0);
        if needed as u64 > self.scratch.as_ref().map_or(0, |scratch| scratch.buffer.size()) {
            self.scratch = None;
            self.scratch = Some(Arc::new(Allocation::private(&self.context, needed)?));
        }
        let (context, card) = (&self.context, &self.context.card);
        let target = Target { abilities: self.abilities, max_binding: card.max_binding, fuses: card.fuses };
        let workspace = Workspace { context, program, status: &self.status, scratch: self.scratch.as_ref() };
        Executable::new(&workspace, lower::lower(program, &target)?)
    }

    fn start(&mut self, executable: &Executable, options: &RunOptions) -> Result<()> {
        let path = lock(&self.capture).take();
        let capture = path.map(|path| native::Capture::start(&self.context.device, &path)).transpose();
        let capture = capture.map_err(|cause| Error::new(ErrorKind::Io, format_args!("cannot capture: {cause}")))?;
        self.context.residency.renew();
        executable.start(&self.context, options, &mut self.submitted)?;
        if capture.is_some() { self.context.finish() } else { Ok(()) }
    }
}

impl backend::Stream for WgpuStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        Ok(Box::new(self.prepare(program)?))
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), _: &Program, options: &RunOptions) -> Result<()> {
        let executable = compiled
            .downcast_ref()
            .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "another backend compiled this"))?;
        self.is_busy = true;
        self.start(executable, options).inspect_err(|_| {
            // What did run must end, and must leave no bad index for the next run to be blamed for.
            let clear = |encoder: &mut wgpu::CommandEncoder| encoder.clear_buffer(&self.status.words, 0, Some(4));
            let _ = self.context.submit(clear).and_then(|submission| self.context.wait(&submission));
        })
    }

    fn signal(&mut self) -> Result<Option<Arc<dyn backend::Fence>>> {
        let fence = match (std::mem::take(&mut self.is_busy), self.last_fence.clone()) {
            (true, _) => WgpuFence::submit(&self.context, &self.status, self.submitted)
                .inspect_err(|_| _ = self.context.finish())?,
            (false, Some(submission)) => WgpuFence::after(&self.context, submission),
            (false, None) => return Ok(None),
        };
        self.last_fence = Some(fence.submission.clone());
        Ok(Some(Arc::new(fence)))
    }

    fn wait(&mut self, fence: &Arc<dyn backend::Fence>) -> Result<bool> {
        let own =
            (&**fence as &dyn Any).downcast_ref::<WgpuFence>().filter(|own| Arc::ptr_eq(&own.context, &self.context));
        // The next fence must come after that one, even if only a write follows.
        self.is_busy |= own.is_some();
        Ok(own.is_some())
    }

    unsafe fn copy(&mut self, source: &Tensor, destination: &Tensor) -> Result<bool> {
        let (layout, context) = (source.layout(), &self.context);
        if memory::start_copy(source, destination.buffer(), destination.layout(), context)? {
            self.is_busy = true;
            return Ok(true);
        }
        // The queue's earlier work may still be writing a source that this GPU can reach.
        let host = source.buffer().host_memory().filter(|_| !layout.is_weights() && !memory::is_ours(source.buffer()));
        let own = destination.buffer().downcast::<PrivateBuffer>().filter(|own| Arc::ptr_eq(&own.0.context, context));
        let (Some(host), Some(own)) = (host, own) else { return Ok(false) };
        // SAFETY: the core has claimed the source, and has waited for every other device's work on it.
        let data = unsafe { std::slice::from_raw_parts(host.as_ptr().add(layout.offset()), layout.size()) };
        own.upload(destination.layout().offset(), data).map(|()| true)
    }
}
