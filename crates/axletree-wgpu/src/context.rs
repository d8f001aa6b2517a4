//! An open GPU: its one queue, its errors and its compiled kernels.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use axletree_core::{Error, ErrorKind, Result};
use wgpu::{BufferUsages, ErrorFilter, PollType, SubmissionIndex};

use crate::card::{Abilities, Card};
use crate::kernel::{Kernel, Pipeline};
use crate::{lock, native};

/// A card, opened when it is first used and again after it is lost.
pub(crate) struct Gpu {
    pub(crate) index: usize,
    pub(crate) card: Arc<Card>,
    /// What has passed the self-test, once it has.
    pub(crate) proven: Mutex<Option<Abilities>>,
    pub(crate) context: Mutex<Option<Arc<Context>>>,
}

impl Gpu {
    pub(crate) fn new(index: usize, card: Card) -> Gpu {
        Gpu { index, card: Arc::new(card), proven: Mutex::default(), context: Mutex::default() }
    }

    pub(crate) fn context(&self) -> Result<Arc<Context>> {
        let mut current = lock(&self.context);
        match current.as_ref().filter(|context| context.check().is_ok()) {
            Some(context) => Ok(context.clone()),
            None => Ok(current.insert(Arc::new(Context::open(self.card.clone())?)).clone()),
        }
    }
}

pub(crate) struct Context {
    pub(crate) card: Arc<Card>,
    pub(crate) pipelines: Mutex<HashMap<Kernel, Pipeline>>,
    pub(crate) residency: native::Residency,
    /// The bytes of the device's memory that buffers hold.
    pub(crate) used: AtomicU64,
    /// The bytes of writes that wait for the next submission.
    pub(crate) staged: AtomicUsize,
    turn: Mutex<Option<wgpu::Buffer>>,
    loss: Arc<OnceLock<String>>,
    pub(crate) queue: wgpu::Queue,
    pub(crate) device: wgpu::Device,
    /// Makes the next command buffer vanish, as one does when a driver gives up on it.
    #[cfg(test)]
    pub(crate) abandons_next: std::sync::atomic::AtomicBool,
    /// The dispatches in each command buffer so far.
    #[cfg(test)]
    pub(crate) batch_lens: Mutex<Vec<usize>>,
}

/// The sole right to submit, with the buffer that reads pass through.
pub(crate) struct Turn<'a> {
    pub(crate) context: &'a Context,
    pub(crate) staging: MutexGuard<'a, Option<wgpu::Buffer>>,
}

impl Context {
    fn open(card: Arc<Card>) -> Result<Context> {
        let descriptor = wgpu::DeviceDescriptor {
            required_features: card.features(),
            required_limits: card.adapter.limits(),
            // SAFETY: cooperative matrices are the only such feature, and the self-test tries them first.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = native::open(&card.adapter, &descriptor).map_err(|cause| {
            Error::new(ErrorKind::Backend, format_args!("{} cannot be opened: {cause}", card.info.name))
        })?;
        let loss = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (loss.clone(), loss.clone());
        device.set_device_lost_callback(move |reason, message| _ = on_loss.set(format!("{reason:?} {message}")));
        // The default handler panics.
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| _ = on_error.set(error.to_string())));
        Ok(Context {
            card,
            pipelines: Mutex::default(),
            residency: native::Residency::new(&device, &queue),
            used: AtomicU64::new(0),
            staged: AtomicUsize::new(0),
            turn: Mutex::default(),
            loss,
            queue,
            device,
            #[cfg(test)]
            abandons_next: false.into(),
            #[cfg(test)]
            batch_lens: Mutex::default(),
        })
    }

    /// Fails if the device is lost.
    pub(crate) fn check(&self) -> Result<()> {
        self.loss.get().map_or(Ok(()), |cause| Err(self.lose(cause)))
    }

    /// Gives the device up. The first cause is the one that is kept.
    pub(crate) fn lose(&self, cause: &str) -> Error {
        let cause = self.loss.get_or_init(|| cause.into()).trim();
        let remedy = "open a new stream and allocate again, or load the model again";
        Error::new(ErrorKind::DeviceLost, format_args!("the device was lost ({cause}); {remedy}"))
    }

    /// Makes calls to wgpu, and returns the error that any of them raised.
    pub(crate) fn checked<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        self.check()?;
        let filters = [ErrorFilter::OutOfMemory, ErrorFilter::Validation, ErrorFilter::Internal];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        // wgpu panics on some of the ways in which a driver reports a loss.
        let outcome = catch_unwind(AssertUnwindSafe(calls));
        let raised =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).reduce(|_, last| last);
        let value = outcome
            .map_err(|panic| self.lose(panic.downcast_ref::<String>().map_or("the driver failed", String::as_str)))?;
        if raised.is_some() {
            // The error may be the symptom of a loss that wgpu announces only when polled.
            let _ = catch_unwind(AssertUnwindSafe(|| self.device.poll(PollType::wait_indefinitely())));
        }
        self.check()?;
        match raised {
            None => Ok(value),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(out_of_memory("the driver has no more memory")),
            Some(error) => Err(Error::new(ErrorKind::Backend, error)),
        }
    }

    /// A buffer that reads as zeros. Its size is rounded up to the kernels' widest load.
    pub(crate) fn buffer(&self, size: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = describe_buffer(size.max(1).next_multiple_of(16), usage);
        match self.checked(|| self.device.create_buffer(&descriptor)) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && usage == TENSORS => {
                self.spilled(&descriptor)?.ok_or(error)
            }
            outcome => outcome,
        }
    }

    /// A buffer of zeros for tensors, from a heap that wgpu leaves unused.
    pub(crate) fn spilled(&self, descriptor: &wgpu::BufferDescriptor) -> Result<Option<wgpu::Buffer>> {
        let buffer = self.checked(|| native::spill(&self.card.adapter, &self.device, descriptor))?;
        if let Some(buffer) = &buffer {
            self.wait(&self.submit(|encoder| encoder.clear_buffer(buffer, 0, None))?)?;
        }
        Ok(buffer)
    }

    pub(crate) fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub(crate) fn turn(&self) -> Turn<'_> {
        Turn { context: self, staging: lock(&self.turn) }
    }

    /// Submits one command buffer, behind all writes so far.
    pub(crate) fn submit(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<SubmissionIndex> {
        let commands = self.record(record)?;
        self.turn().submit([commands])
    }

    pub(crate) fn record(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<wgpu::CommandBuffer> {
        self.checked(|| {
            let mut encoder = self.encoder();
            record(&mut encoder);
            encoder.finish()
        })
    }

    pub(crate) fn wait(&self, submission: &SubmissionIndex) -> Result<()> {
        self.wait_for(submission, None).map(drop)
    }

    /// Whether the submission ended in time.
    pub(crate) fn wait_for(&self, submission: &SubmissionIndex, timeout: Option<Duration>) -> Result<bool> {
        match self
            .checked(|| self.device.poll(PollType::Wait { submission_index: Some(submission.clone()), timeout }))?
        {
            Ok(_) => Ok(true),
            Err(wgpu::PollError::Timeout) => Ok(false),
            Err(error) => Err(self.lose(&error.to_string())),
        }
    }

    /// Waits for all writes and work so far.
    pub(crate) fn finish(&self) -> Result<()> {
        let submission = self.turn().submit([])?;
        self.wait(&submission)
    }

    /// Waits for the submission that fills the start of a readable buffer, and shows `inspect` those bytes.
    pub(crate) fn read_back<T>(
        &self,
        buffer: &wgpu::Buffer,
        len: usize,
        submission: &SubmissionIndex,
        inspect: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let (sender, mapped) = std::sync::mpsc::channel();
        self.checked(|| buffer.map_async(wgpu::MapMode::Read, ..len as u64, move |result| _ = sender.send(result)))?;
        self.wait(submission)?;
        // Another thread's wait may be the one that runs the callback, a moment later.
        mapped.recv().unwrap_or(Err(wgpu::BufferAsyncError)).map_err(|error| self.lose(&error.to_string()))?;
        let value = buffer.get_mapped_range(..len as u64).map(|bytes| inspect(&bytes));
        self.checked(|| buffer.unmap())?;
        value.map_err(|error| Error::new(ErrorKind::Backend, error))
    }

    /// The bytes that buffers can still take.
    pub(crate) fn free_memory(&self) -> u64 {
        let unused = self.card.facts.total_memory.saturating_sub(self.used.load(Ordering::Relaxed));
        native::free_memory(&self.card.adapter).map_or(unused, |free| free.min(unused))
    }
}

impl Turn<'_> {
    pub(crate) fn submit(&self, commands: impl IntoIterator<Item = wgpu::CommandBuffer>) -> Result<SubmissionIndex> {
        let context = self.context;
        context.staged.store(0, Ordering::Relaxed);
        context.checked(|| context.queue.submit(commands))?.ok_or_else(|| context.lose("the queue refused work"))
    }
}

/// What kernels and copies do with a tensor's buffer.
pub(crate) const TENSORS: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);
pub(crate) const READABLE: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::COPY_DST);

pub(crate) fn describe_buffer(size: usize, usage: BufferUsages) -> wgpu::BufferDescriptor<'static> {
    wgpu::BufferDescriptor { label: None, size: size as u64, usage, mapped_at_creation: false }
}

pub(crate) fn out_of_memory(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::OutOfMemory, format_args!("{cause}; offload fewer layers, or use a smaller model or context"))
}
