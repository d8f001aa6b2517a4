//! A queue of work on one card.

use std::any::Any;
use std::sync::Arc;

use axletree_core::{Error, ErrorKind, Op, Program, Result, Rope, RunOptions, Tensor, backend};

use crate::blas::Blas;
use crate::context::{Allocation, Context, Owned};
use crate::driver::call;
use crate::executable::{Executable, Queue};
use crate::fence::CudaFence;
use crate::lower::{self, Abilities, Workspace};
use crate::memory::DeviceBuffer;
use crate::repack::Placement;
use crate::{Vendor, lock};

pub(crate) struct CudaStream {
    blas: Option<Blas>,
    stream: Owned,
    abilities: Abilities,
    /// The status word, and then the counters of split kernels.
    words: Allocation,
    scratch: Allocation,
    /// Each rope's frequencies. Programs hold those that they use.
    frequencies: Vec<(Rope, Arc<Allocation>)>,
    /// A fence is free again once this is its only holder.
    fences: Vec<Arc<CudaFence>>,
    /// Whether work since the last fence can have set the status word.
    may_have_faulted: bool,
}

const COUNTERS_OFFSET: usize = 256;

impl CudaStream {
    pub(crate) fn new(context: Arc<Context>, abilities: Abilities) -> Result<CudaStream> {
        Ok(CudaStream {
            blas: None,
            stream: context.stream()?,
            abilities,
            words: context.allocate(COUNTERS_OFFSET + 4 * lower::split_blocks(&context.card))?,
            scratch: context.allocate(0)?,
            frequencies: Vec::new(),
            fences: Vec::new(),
            may_have_faulted: false,
        })
    }

    pub(crate) fn vendor(&self) -> Vendor {
        self.stream.context.card.vendor()
    }

    pub(crate) fn load_general_kernels(&self) -> Result<()> {
        let context = &self.stream.context;
        let _entered = context.enter()?;
        lock(&context.modules).function(&context.card, crate::source::Module::General, "hold", false).map(drop)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(self.stream.context.driver(), synchronize(self.stream.handle)) }
    }

    /// Does `work` with the context current. If it fails, nothing is left in flight.
    fn settled<T>(&mut self, work: impl FnOnce(&mut CudaStream) -> Result<T>) -> Result<T> {
        let context = self.stream.context.clone();
        let _entered = context.enter()?;
        work(self).map_err(|error| {
            // A library's failure is often only the symptom of a lost device.
            let lost = self.synchronize().err();
            if std::mem::take(&mut self.may_have_faulted) {
                let _ = self.words.fill(0, 4, 0);
            }
            lost.unwrap_or(error)
        })
    }

    fn prepare(&mut self, program: &Program) -> Result<Executable> {
        let context = self.stream.context.clone();
        let needed = program.nodes().iter().map(|node| lower::scratch_size(&context.card, node)).max().unwrap_or(0);
        if needed > self.scratch.size {
            // The old goes first, so that the peak is what was planned.
            self.synchronize()?;
            self.scratch = context.allocate(0)?;
            self.scratch = context.allocate(needed)?;
        }
        let tables = self.frequencies_for(program)?;
        let buffers =
            program.buffers().iter().map(|buffer| buffer.downcast::<DeviceBuffer>().map_or(0, |own| own.0.address));
        let workspace = Workspace {
            buffers: buffers.collect(),
            scratch: self.scratch.address,
            status: self.words.address,
            counters: self.words.address + COUNTERS_OFFSET as u64,
            frequencies: tables.iter().map(|(rope, table)| (*rope, table.address)).collect(),
        };
        let steps = lower::lower(&context.card, self.abilities, program, &workspace);
        if self.blas.is_none() && steps.iter().any(lower::Step::uses_blas) {
            self.blas = Some(Blas::new(&self.stream)?);
        }
        Executable::new(&context, steps, &self.scratch, tables.into_iter().map(|(_, table)| table).collect())
    }

    fn frequencies_for(&mut self, program: &Program) -> Result<Vec<(Rope, Arc<Allocation>)>> {
        let mut tables: Vec<(Rope, Arc<Allocation>)> = Vec::new();
        for node in program.nodes() {
            let (Op::Rope(rope) | Op::MultiRope(rope, _)) = *node.op() else { continue };
            if tables.iter().any(|(known, _)| lower::same_rope(known, &rope)) {
                continue;
            }
            if !self.frequencies.iter().any(|(known, _)| lower::same_rope(known, &rope)) {
                // A table that a dropped program leaves behind has no work in flight, as the core keeps programs alive.
                self.frequencies.retain(|(_, table)| Arc::strong_count(table) > 1);
                let values: Vec<f32> = (0..rope.dims as usize / 2).map(|pair| rope.frequency(pair)).collect();
                let table = self.stream.context.allocate(size_of_val(&*values))?;
                table.write(0, bytemuck::cast_slice(&values))?;
                self.frequencies.push((rope, Arc::new(table)));
            }
            tables.extend(self.frequencies.iter().find(|(known, _)| lower::same_rope(known, &rope)).cloned());
        }
        Ok(tables)
    }

    /// # Safety
    /// As for [`backend::Stream::copy`].
    unsafe fn start_copy(&mut self, source: &Tensor, destination: &Tensor) -> Result<bool> {
        let (context, stream, len) = (&self.stream.context, self.stream.handle, source.layout().size());
        let host = |tensor: &Tensor| {
            let memory = tensor.buffer().host_memory().filter(|_| !tensor.layout().is_weights())?;
            Some(memory.as_ptr().wrapping_add(tensor.layout().offset()))
        };
        let own = |tensor: &Tensor| {
            let DeviceBuffer(allocation) = tensor.buffer().downcast()?;
            let placement = Placement::of(tensor.layout());
            Arc::ptr_eq(&allocation.context, context)
                .then_some((allocation.address + placement.offset as u64, placement))
        };
        let driver = context.driver();
        // SAFETY: the core keeps both tensors alive and untouched until the next fence has passed.
        unsafe {
            match (host(source), own(source), host(destination), own(destination)) {
                _ if len == 0 => {}
                (Some(from), _, _, Some((to, place))) if !place.is_repacked() => {
                    call!(driver, upload(to, from.cast_const().cast(), len, stream))?;
                }
                (_, Some((from, place)), Some(to), _) if !place.is_repacked() => {
                    call!(driver, download(to.cast(), from, len, stream))?;
                }
                (None, _, _, Some((to, place))) => match DeviceBuffer::reachable(source, context) {
                    Some((allocation, from)) if from.capacity == place.capacity => {
                        call!(driver, copy(to, allocation.address + from.offset as u64, place.size, stream))?;
                    }
                    _ => return Ok(false),
                },
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}

impl backend::Stream for CudaStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        Ok(Box::new(self.settled(|stream| stream.prepare(program))?))
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), program: &Program, options: &RunOptions) -> Result<()> {
        let executable: &mut Executable = compiled
            .downcast_mut()
            .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "another backend compiled this"))?;
        self.settled(|stream| {
            if !executable.works_in(&stream.scratch) {
                // Its own last run ended before the scratch memory moved.
                *executable = stream.prepare(program)?;
            }
            stream.may_have_faulted |= executable.may_fault;
            // SAFETY: the caller keeps the tensors, and the stream its own memory, until the next fence has passed.
            unsafe { executable.start(&Queue { stream: &stream.stream, blas: stream.blas.as_ref() }, options) }
        })
    }

    fn signal(&mut self) -> Result<Option<Arc<dyn backend::Fence>>> {
        self.settled(|stream| {
            let has_status = stream.may_have_faulted;
            let is_free =
                |fence: &mut Arc<CudaFence>| Arc::get_mut(fence).is_some_and(|free| free.has_status() == has_status);
            let index = match stream.fences.iter_mut().position(is_free) {
                Some(index) => index,
                None => {
                    stream.fences.push(Arc::new(CudaFence::new(&stream.stream.context, has_status)?));
                    stream.fences.len() - 1
                }
            };
            // SAFETY: nothing else holds the fence, and the stream keeps it.
            unsafe { stream.fences[index].record(stream.stream.handle, stream.words.address)? };
            stream.may_have_faulted = false;
            Ok(Some(stream.fences[index].clone() as Arc<dyn backend::Fence>))
        })
    }

    fn wait(&mut self, fence: &Arc<dyn backend::Fence>) -> Result<bool> {
        let context = &self.stream.context;
        let Some(CudaFence { event, .. }) = (&**fence as &dyn Any).downcast_ref() else { return Ok(false) };
        if !Arc::ptr_eq(&event.context.card.driver, &context.card.driver) {
            return Ok(false);
        }
        let _entered = context.enter()?;
        // SAFETY: both handles are this driver's. It notes the event's state now, so the event may be reused.
        unsafe { call!(context.driver(), stream_wait(self.stream.handle, event.handle, 0)).map(|()| true) }
    }

    unsafe fn copy(&mut self, source: &Tensor, destination: &Tensor) -> Result<bool> {
        // SAFETY: the caller's promise is the same.
        self.settled(|stream| unsafe { stream.start_copy(source, destination) })
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        let _entered = self.stream.context.enter();
        let _ = self.synchronize();
    }
}
