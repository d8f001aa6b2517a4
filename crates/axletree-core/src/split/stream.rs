//! A split's stream, which drives one stream on each member.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use super::Team;
use super::lower::{Lowering, Stage, divide};
use crate::order::lock;
use crate::{Buffer, Error, Fence, Program, Result, RunOptions, Stream, backend};

/// A program's stages, or nothing if the staging that they used has been replaced.
type Prepared = Mutex<Option<Vec<Stage>>>;

pub(super) struct SplitStream {
    team: Arc<Team>,
    streams: Vec<Option<Stream>>,
    staging: Vec<Option<Buffer>>,
    prepared: Vec<Weak<Prepared>>,
    /// The members may still be working when a run fails, so the next fence reports it.
    failure: Option<Error>,
}

impl SplitStream {
    pub(super) fn new(team: Arc<Team>) -> Result<SplitStream> {
        let open = |member: usize| {
            let works = member == team.main || team.cuts[member] < team.cuts[member + 1];
            works.then(|| team.members[member].stream()).transpose()
        };
        let streams: Vec<_> = (0..team.members.len()).map(open).collect::<Result<_>>()?;
        Ok(SplitStream { staging: vec![None; streams.len()], streams, team, prepared: Vec::new(), failure: None })
    }

    fn prepare(&mut self, program: &Program) -> Result<Vec<Stage>> {
        let divisions = divide(&self.team, program)?;
        for member in (0..self.streams.len()).filter(|_| !divisions.is_empty()) {
            let size = divisions.iter().map(|(_, division)| division.staging[member]).max().unwrap_or(0);
            if self.streams[member].is_some() && self.staging[member].as_ref().is_none_or(|held| held.size() < size) {
                self.release_staging(member);
                self.staging[member] = Some(self.team.members[member].buffer_type().allocate(size)?);
            }
        }
        Lowering { team: &self.team, program, streams: &self.streams, staging: &self.staging }.stages(&divisions)
    }

    /// Frees the old staging before the new is allocated, so that the two never count against memory together.
    fn release_staging(&mut self, member: usize) {
        if self.staging[member].take().is_some() {
            self.finish();
            self.prepared.iter().filter_map(Weak::upgrade).for_each(|prepared| *lock(&prepared) = None);
        }
    }

    /// Waits for the members, and leaves their failures to the fences.
    fn finish(&self) {
        self.streams.iter().flatten().for_each(Stream::finish);
    }

    fn start(&mut self, prepared: &Prepared, program: &Program, options: &RunOptions) -> Result<()> {
        if lock(prepared).is_none() {
            let stages = self.prepare(program)?;
            *lock(prepared) = Some(stages);
        }
        for stage in lock(prepared).iter().flatten() {
            if options.is_timed() {
                self.time(stage, options)?;
            } else {
                stage.actions.iter().try_for_each(|action| action.start(&self.streams, options))?;
            }
        }
        Ok(())
    }

    /// Members number the nodes of their own programs, so their times are renumbered.
    fn time(&self, stage: &Stage, options: &RunOptions) -> Result<()> {
        let (inner, start) = (options.timed(), Instant::now());
        stage.actions.iter().try_for_each(|action| action.start(&self.streams, &inner))?;
        self.finish();
        let (timings, first) = (inner.take_timings(), stage.nodes.start);
        if stage.is_divided || timings.is_empty() {
            options.record(stage.nodes.clone(), start..Instant::now());
        } else {
            timings.into_iter().for_each(|(nodes, time)| options.record(first + nodes.start..first + nodes.end, time));
        }
        Ok(())
    }
}

impl backend::Stream for SplitStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        let prepared: Arc<Prepared> = Arc::new(Mutex::new(Some(self.prepare(program)?)));
        self.prepared.retain(|earlier| earlier.strong_count() > 0);
        self.prepared.push(Arc::downgrade(&prepared));
        Ok(Box::new(prepared))
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), program: &Program, options: &RunOptions) -> Result<()> {
        let prepared = compiled.downcast_ref::<Arc<Prepared>>().expect("this stream compiled it");
        self.failure = self.start(prepared, program, options).err();
        Ok(())
    }

    fn signal(&mut self) -> Result<Option<Arc<dyn backend::Fence>>> {
        let fences = self.streams.iter().flatten().map(Stream::fence).collect();
        Ok(Some(Arc::new(Joined { fences, failure: self.failure.take(), result: OnceLock::new() })))
    }
}

struct Joined {
    fences: Vec<Fence>,
    failure: Option<Error>,
    /// A member's fence reports its failure only once.
    result: OnceLock<Result<()>>,
}

impl backend::Fence for Joined {
    fn wait(&self) -> Result<()> {
        // A member's failure came first, and may be the cause of ours.
        let results = self.fences.iter().map(Fence::wait).chain(self.failure.clone().map(Err));
        self.result.get_or_init(|| results.reduce(Result::and).unwrap_or(Ok(()))).clone()
    }

    fn poll(&self) -> bool {
        self.fences.iter().all(Fence::poll)
    }
}
