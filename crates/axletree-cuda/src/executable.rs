//! A program's launches, and the three ways to start them: one by one, replayed as a graph, or timed.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axletree_core::{Error, ErrorKind, Result, RunOptions};

use crate::blas::Blas;
use crate::context::{Allocation, Context, Owned};
use crate::driver::{
    Address, CAPTURE_THREAD_LOCAL, EVENT_WITHOUT_TIME, Handle, LAUNCH_OVERLAPPED, LaunchAttribute, LaunchConfig, call,
};
use crate::lock;
use crate::lower::{self, Launch, Step, Work};

/// A prompt's launches are queued at most twice this far ahead of the card, so that cancelling takes effect soon.
const WINDOW: usize = 48;
/// The host's time to queue a timed step, generously, in the card's cycles.
const CYCLES_TO_QUEUE_A_STEP: u64 = 30_000;

pub(crate) struct Queue<'a> {
    pub(crate) stream: &'a Owned,
    pub(crate) blas: Option<&'a Blas>,
}

enum Replay {
    Never,
    /// Capturing costs more than a run, so it waits for the second.
    AfterOneRun,
    Next,
    Ready(Owned),
}

pub(crate) struct Executable {
    /// Each step's function is null if it is BLAS's.
    steps: Vec<(Step, Handle)>,
    pub(crate) may_fault: bool,
    replay: Replay,
    /// The events that pace a prompt.
    pacers: Vec<Owned>,
    scratch: (Address, usize),
    _frequencies: Vec<Arc<Allocation>>,
}

fn function(context: &Context, launch: &Launch) -> Result<Handle> {
    lock(&context.modules).function(&context.card, launch.module, launch.name, launch.takes_shared_memory())
}

impl Executable {
    /// The context must be current.
    pub(crate) fn new(
        context: &Arc<Context>,
        steps: Vec<Step>,
        scratch: &Allocation,
        frequencies: Vec<Arc<Allocation>>,
    ) -> Result<Executable> {
        let is_prompt = steps.iter().any(Step::is_heavy);
        let replays = !is_prompt && steps.len() > 1 && context.card.tuning.graphs == 1;
        let pacers = if is_prompt && steps.len() > 2 * WINDOW { 2 } else { 0 };
        let resolve = |step: Step| match &step.work {
            Work::Kernel(launch) => function(context, launch).map(|function| (step, function)),
            Work::Blas(_) => Ok((step, Handle::NULL)),
        };
        Ok(Executable {
            may_fault: steps.iter().any(|step| step.may_fault),
            steps: steps.into_iter().map(resolve).collect::<Result<_>>()?,
            replay: if replays { Replay::AfterOneRun } else { Replay::Never },
            pacers: (0..pacers).map(|_| context.event(EVENT_WITHOUT_TIME)).collect::<Result<_>>()?,
            scratch: (scratch.address, scratch.size),
            _frequencies: frequencies,
        })
    }

    pub(crate) fn works_in(&self, scratch: &Allocation) -> bool {
        self.scratch.1 == 0 || (self.scratch.0 == scratch.address && self.scratch.1 <= scratch.size)
    }

    /// # Safety
    /// The context is current, and all the memory that the steps name is valid until they have ended.
    pub(crate) unsafe fn start(&mut self, queue: &Queue, options: &RunOptions) -> Result<()> {
        let (context, stream) = (&queue.stream.context, queue.stream.handle);
        // SAFETY: the caller vouches for the steps, and a graph only repeats them.
        unsafe {
            if options.is_timed() {
                return self.start_timed(queue, options);
            }
            if let Replay::Next = self.replay {
                self.replay = self.capture(queue).map(Replay::Ready).unwrap_or_else(|error| {
                    tracing::warn!("{} will launch this program's kernels one by one: {error}", context.card.name);
                    Replay::Never
                });
            }
            if let Replay::Ready(graph) = &self.replay {
                return if options.is_cancelled() {
                    Err(Error::cancelled())
                } else {
                    call!(context.driver(), replay(graph.handle, stream))
                };
            }
            for (index, (step, function)) in self.steps.iter().enumerate() {
                if let Some(pacer) = self.pacers.get(index / WINDOW % 2).filter(|_| index % WINDOW == 0) {
                    if index >= 2 * WINDOW {
                        call!(context.driver(), wait_event(pacer.handle))?;
                    }
                    call!(context.driver(), record_event(pacer.handle, stream))?;
                }
                if options.is_cancelled() {
                    return Err(Error::cancelled());
                }
                queue.start(&step.work, *function)?;
            }
        }
        if let Replay::AfterOneRun = self.replay {
            self.replay = Replay::Next;
        }
        Ok(())
    }

    fn capture(&self, queue: &Queue) -> Result<Owned> {
        let (context, stream) = (&queue.stream.context, queue.stream.handle);
        let (driver, mut graph, mut replay) = (context.driver(), Handle::NULL, Handle::NULL);
        // SAFETY: captured launches do not run. The capture is always ended, and each handle gets its owner at once.
        unsafe {
            call!(driver, begin_capture(stream, CAPTURE_THREAD_LOCAL))?;
            let queued = self.steps.iter().try_for_each(|(step, function)| queue.start(&step.work, *function));
            call!(driver, end_capture(stream, &mut graph))?;
            let _graph = Owned::new(context, graph, driver.functions.destroy_graph);
            queued?;
            call!(driver, instantiate(&mut replay, graph, 0))?;
            Ok(Owned::new(context, replay, driver.functions.destroy_replay))
        }
    }

    /// Runs the steps with an event after each group of fused nodes, waits, and records the times.
    unsafe fn start_timed(&self, queue: &Queue, options: &RunOptions) -> Result<()> {
        let (context, stream) = (&queue.stream.context, queue.stream.handle);
        let groups: Vec<_> = self.steps.chunk_by(|(a, _), (b, _)| a.nodes == b.nodes).collect();
        let events = (0..=groups.len()).map(|_| context.event(0)).collect::<Result<Vec<_>>>()?;
        let (driver, hold) = (context.driver(), Launch::hold(CYCLES_TO_QUEUE_A_STEP * self.steps.len() as u64));
        // SAFETY: the caller vouches for the steps, and the events outlive the wait.
        unsafe {
            queue.launch(&hold, function(context, &hold)?)?;
            call!(driver, record_event(events[0].handle, stream))?;
            for (group, event) in groups.iter().zip(&events[1..]) {
                if options.is_cancelled() {
                    return Err(Error::cancelled());
                }
                group.iter().try_for_each(|(step, function)| queue.start(&step.work, *function))?;
                call!(driver, record_event(event.handle, stream))?;
            }
            call!(driver, synchronize(stream))?;
        }
        let ended = Instant::now();
        let instant = |event: &Owned| {
            let mut milliseconds = 0.0;
            // SAFETY: both events have passed.
            unsafe { call!(driver, elapsed(&mut milliseconds, event.handle, events[groups.len()].handle))? };
            let before = Duration::try_from_secs_f64(f64::from(milliseconds) / 1000.0).unwrap_or_default();
            Ok(ended.checked_sub(before).unwrap_or(ended))
        };
        let instants = events.iter().map(instant).collect::<Result<Vec<_>>>()?;
        groups
            .iter()
            .zip(instants.windows(2))
            .for_each(|(group, at)| options.record(group[0].0.nodes.clone(), at[0]..at[1]));
        Ok(())
    }
}

impl Queue<'_> {
    unsafe fn start(&self, work: &Work, function: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the work's memory.
        unsafe {
            match (work, self.blas) {
                (Work::Kernel(launch), _) => self.launch(launch, function).map_err(|error| error.context(launch.name)),
                (Work::Blas(gemm), Some(blas)) => blas.multiply(gemm),
                (Work::Blas(_), None) => Err(Error::new(ErrorKind::Backend, "the BLAS library is not open")),
            }
        }
    }

    unsafe fn launch(&self, launch: &Launch, function: Handle) -> Result<()> {
        let (card, stream) = (&self.stream.context.card, self.stream.handle);
        let (&Launch { grid: [x, y], threads, shared_bytes, .. }, driver) = (launch, &card.driver);
        let mut arguments = [launch.parameters.as_ptr().cast_mut().cast::<c_void>()];
        let arguments = arguments.as_mut_ptr();
        // SAFETY: the one argument is the kernel's parameter, which the driver copies before it returns.
        unsafe {
            if !lower::overlaps(card) || launch.module.is_for_old_cards() {
                return call!(
                    driver,
                    launch(function, x, y, 1, threads, 1, 1, shared_bytes, stream, arguments, null_mut())
                );
            }
            let attribute = LaunchAttribute { id: LAUNCH_OVERLAPPED, padding: 0, value: 1, rest: [0; 15] };
            let (grid, block) = ([x, y, 1], [threads, 1, 1]);
            let config = LaunchConfig { grid, block, shared_bytes, stream, attributes: &attribute, attribute_count: 1 };
            call!(driver, launch_with(&config, function, arguments, null_mut()))
        }
    }
}
