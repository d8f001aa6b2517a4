//! Orders every read and write of buffer memory.
//!
//! Each operation takes the next ticket of a [`Timeline`], and claims its byte ranges under one global lock. It then
//! waits only for conflicting claims, which are all earlier, so waits cannot form a cycle.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::{Buffer, Error, ErrorKind, Result, backend};

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The result of a backend's or a user's code, unless it panics.
pub(crate) fn contain<T>(call: impl FnOnce() -> T) -> Option<T> {
    // Dropping the payload could panic again.
    catch_unwind(AssertUnwindSafe(call)).map_err(std::mem::forget).ok()
}

pub(crate) fn backend_panicked() -> Error {
    Error::new(ErrorKind::Backend, "the backend panicked; please report this")
}

pub(crate) fn intersect(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The sorted, disjoint byte ranges that a program reads and writes in one buffer.
#[derive(Debug)]
pub(crate) struct Footprint {
    reads: Vec<Range<usize>>,
    writes: Vec<Range<usize>>,
}

impl Footprint {
    pub(crate) fn new(reads: Vec<Range<usize>>, writes: Vec<Range<usize>>) -> Footprint {
        let merge = |mut ranges: Vec<Range<usize>>| {
            ranges.retain(|range| !range.is_empty());
            ranges.sort_unstable_by_key(|range| range.start);
            ranges.dedup_by(|next, kept| {
                let touches = next.start <= kept.end;
                kept.end = if touches { kept.end.max(next.end) } else { kept.end };
                touches
            });
            ranges
        };
        Footprint { reads: merge(reads), writes: merge(writes) }
    }
}

/// What an operation does to one buffer.
#[derive(Clone, Debug)]
pub(crate) enum Access {
    Read(Range<usize>),
    Write(Range<usize>),
    Program(Arc<Footprint>),
}

impl Access {
    /// Conflicts with everything, [`Access::NO_RESET`] included.
    pub(crate) const RESET: Access = Access::Write(0..usize::MAX);
    /// Lies past the end of any buffer, so only a reset conflicts with it.
    pub(crate) const NO_RESET: Access = Access::Read(usize::MAX - 1..usize::MAX);

    fn reads_and_writes(&self) -> (&[Range<usize>], &[Range<usize>]) {
        match self {
            Access::Read(range) => (std::slice::from_ref(range), &[]),
            Access::Write(range) => (&[], std::slice::from_ref(range)),
            Access::Program(footprint) => (&footprint.reads, &footprint.writes),
        }
    }

    fn conflicts_with(&self, other: &Access) -> bool {
        let meet = |a: &[Range<usize>], b: &[Range<usize>]| {
            let (few, many) = if a.len() < b.len() { (a, b) } else { (b, a) };
            few.iter().any(|range| {
                many.get(many.partition_point(|other| other.end <= range.start))
                    .is_some_and(|next| intersect(range, next))
            })
        };
        let ((reads, writes), (other_reads, other_writes)) = (self.reads_and_writes(), other.reads_and_writes());
        meet(writes, other_writes) || meet(writes, other_reads) || meet(reads, other_writes)
    }
}

/// One timeline's accesses to a buffer that may still be in flight, oldest first, with their tickets' numbers.
pub(crate) struct Claims {
    timeline: Arc<Timeline>,
    accesses: VecDeque<(u64, Access)>,
}

impl Claims {
    fn forget_finished(&mut self) {
        let finished = self.timeline.finished.load(Ordering::Acquire);
        while self.accesses.pop_front_if(|(number, _)| *number <= finished).is_some() {}
    }

    /// A timeline's operations end in order, so only its latest conflict need be waited for.
    fn note_conflict(&self, access: &Access, earlier: &mut Vec<Ticket>) {
        let Some(&(number, _)) = self.accesses.iter().rfind(|(_, claimed)| claimed.conflicts_with(access)) else {
            return;
        };
        match earlier.iter_mut().find(|ticket| Arc::ptr_eq(&ticket.timeline, &self.timeline)) {
            Some(ticket) => ticket.number = ticket.number.max(number),
            None => earlier.push(Ticket { timeline: self.timeline.clone(), number }),
        }
    }
}

/// One operation's place on a timeline.
#[derive(Clone)]
pub(crate) struct Ticket {
    timeline: Arc<Timeline>,
    number: u64,
}

/// What must outlive an operation in flight.
pub(crate) type KeepAlive = [Option<Arc<dyn Any + Send + Sync>>; 2];

/// A sequence of operations that end in order: a stream's, or a thread's own reads and writes.
#[derive(Default)]
pub(crate) struct Timeline {
    /// For errors. The host's timelines have none.
    device: String,
    state: Mutex<State>,
    submitted: Condvar,
    finished: AtomicU64,
    /// Held while fences are waited for, so that each result is recorded once and in order.
    retiring: Mutex<()>,
}

#[derive(Default)]
struct State {
    submitted: u64,
    sleepers: usize,
    in_flight: VecDeque<(u64, Arc<dyn backend::Fence>, KeepAlive)>,
    /// The failures that nobody has been told of, earliest first.
    failures: VecDeque<(u64, Error)>,
}

impl Timeline {
    pub(crate) fn on(device: &str) -> Arc<Timeline> {
        Arc::new(Timeline { device: device.into(), ..Timeline::default() })
    }

    /// Claims ranges for the next operation, and lists in `earlier` what it must wait for.
    ///
    /// Only one thread at a time may begin operations on a timeline.
    pub(crate) fn begin<'a>(
        self: &Arc<Self>,
        accesses: impl IntoIterator<Item = (&'a Buffer, Access)>,
        earlier: &mut Vec<Ticket>,
    ) -> Operation {
        static CLAIMING: Mutex<()> = Mutex::new(());
        let ticket = Ticket { timeline: self.clone(), number: lock(&self.state).submitted + 1 };
        earlier.clear();
        let _claiming = lock(&CLAIMING);
        for (buffer, access) in accesses {
            let mut all = lock(buffer.claims());
            all.iter_mut().for_each(Claims::forget_finished);
            let is_own = |claims: &Claims| Arc::ptr_eq(&claims.timeline, self);
            all.iter().filter(|claims| !is_own(claims)).for_each(|claims| claims.note_conflict(&access, earlier));
            // Taking over an idle list keeps a steady step from allocating.
            let own = all.iter().position(is_own).or_else(|| all.iter().position(|claims| claims.accesses.is_empty()));
            let own = match own {
                Some(index) => &mut all[index],
                None => all.push_mut(Claims { timeline: self.clone(), accesses: VecDeque::new() }),
            };
            own.timeline = self.clone();
            own.accesses.push_back((ticket.number, access));
        }
        Operation { ticket, pending: None }
    }

    /// The ticket of the latest operation.
    pub(crate) fn latest(self: &Arc<Self>) -> Ticket {
        Ticket { timeline: self.clone(), number: lock(&self.state).submitted }
    }

    /// Forgets finished work without blocking.
    pub(crate) fn collect(&self) {
        if let Ok(_retiring) = self.retiring.try_lock() {
            self.retire(|_, fence| contain(|| fence.poll()).unwrap_or(false));
        }
    }

    fn retire(&self, should: impl Fn(u64, &dyn backend::Fence) -> bool) {
        loop {
            let oldest = lock(&self.state).in_flight.front().map(|(number, fence, _)| (*number, fence.clone()));
            let Some((number, fence)) = oldest.filter(|(number, fence)| should(*number, &**fence)) else { return };
            let result = contain(|| fence.wait());
            let mut state = lock(&self.state);
            let mut retired = state.in_flight.pop_front();
            if result.is_none() {
                // Nothing says that the device has let go of the memory.
                std::mem::forget(retired.take());
            }
            if let Err(error) = result.unwrap_or_else(|| Err(backend_panicked())) {
                state.failures.push_back((number, error.on_device(&self.device)));
            }
            self.publish(&state);
            drop((state, retired));
        }
    }

    fn publish(&self, state: &State) {
        let finished = state.in_flight.front().map_or(state.submitted, |(number, ..)| number - 1);
        self.finished.store(finished, Ordering::Release);
    }
}

impl Ticket {
    pub(crate) fn is_finished(&self) -> bool {
        self.timeline.finished.load(Ordering::Acquire) >= self.number
    }

    pub(crate) fn poll(&self) -> bool {
        self.timeline.collect();
        self.is_finished()
    }

    /// Blocks until the operation is submitted, and returns the fence that covers it, unless it has finished.
    pub(crate) fn fence(&self) -> Option<Arc<dyn backend::Fence>> {
        let mut state = lock(&self.timeline.state);
        state.sleepers += 1;
        let waited = self.timeline.submitted.wait_while(state, |state| state.submitted < self.number);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.sleepers -= 1;
        let covered = state.in_flight.partition_point(|(number, ..)| *number <= self.number);
        covered.checked_sub(1).map(|last| state.in_flight[last].1.clone())
    }

    /// Blocks until the operation has ended, well or badly.
    pub(crate) fn finish(&self) {
        if !self.is_finished() && self.fence().is_some() {
            let _retiring = lock(&self.timeline.retiring);
            self.timeline.retire(|number, _| number <= self.number);
        }
    }

    /// Blocks until the operation has ended, and reports, once, the first failure up to it.
    pub(crate) fn wait(&self) -> Result<()> {
        self.finish();
        let failures = &mut lock(&self.timeline.state).failures;
        let covered = failures.partition_point(|(number, _)| *number <= self.number);
        failures.drain(..covered).next().map_or(Ok(()), |(_, error)| Err(error))
    }
}

/// An operation that is being submitted. Dropping it lets its waiters go on, even in a panic.
pub(crate) struct Operation {
    ticket: Ticket,
    pending: Option<(Arc<dyn backend::Fence>, KeepAlive)>,
}

impl Operation {
    /// Ends the submission. The work is finished unless there is a fence.
    pub(crate) fn submit(mut self, fence: Option<Arc<dyn backend::Fence>>, keep: KeepAlive) -> Ticket {
        self.pending = fence.map(|fence| (fence, keep));
        self.ticket.clone()
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let Ticket { timeline, number } = &self.ticket;
        let mut state = lock(&timeline.state);
        state.submitted = *number;
        state.in_flight.extend(self.pending.take().map(|(fence, keep)| (*number, fence, keep)));
        timeline.publish(&state);
        if state.sleepers > 0 {
            timeline.submitted.notify_all();
        }
    }
}

/// Runs `work` on this thread once nothing conflicts with `accesses`.
pub(crate) fn on_host<'a, T>(accesses: impl IntoIterator<Item = (&'a Buffer, Access)>, work: impl FnOnce() -> T) -> T {
    type Spare = (Arc<Timeline>, Vec<Ticket>);
    thread_local! {
        // Taken while in use: a composite buffer's `work` comes back here, and needs a timeline of its own.
        static SPARE: std::cell::Cell<Option<Spare>> = const { std::cell::Cell::new(None) };
    }
    let (timeline, mut earlier) = SPARE.try_with(std::cell::Cell::take).ok().flatten().unwrap_or_default();
    let operation = timeline.begin(accesses, &mut earlier);
    earlier.drain(..).for_each(|ticket| ticket.finish());
    let result = work();
    drop(operation);
    let _ = SPARE.try_with(|spare| spare.set(Some((timeline, earlier))));
    result
}
