//! Runs compiled steps on the calling thread and the pool.

use std::any::Any;
use std::time::Instant;

use axletree_core::{Error, Program, Result, RunOptions, backend};

use crate::affinity::Team;
use crate::compile::{self, Compiled};
use crate::device::Cpu;
use crate::ops::{Context, Workspace};

pub(crate) struct CpuStream {
    cpu: Cpu,
    team: Option<Team>,
    workspace: Workspace,
}

impl CpuStream {
    pub(crate) fn new(cpu: Cpu) -> CpuStream {
        CpuStream { cpu, team: None, workspace: Workspace::default() }
    }
}

impl backend::Stream for CpuStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Any + Send>> {
        Ok(Box::new(compile::compile(&self.cpu.tier.kernels, program)?))
    }

    unsafe fn run(&mut self, compiled: &mut (dyn Any + Send), _: &Program, options: &RunOptions) -> Result<()> {
        let compiled: &Compiled = compiled.downcast_ref().expect("this stream compiled it");
        let wanted = options.thread_count().unwrap_or(self.cpu.default.threads);
        let threads = wanted.min(self.cpu.max_threads);
        let team = match self.team.take().filter(|team| team.suits(threads, options.pool())) {
            Some(team) => team,
            None => {
                if threads < wanted {
                    tracing::warn!("using {threads} threads, not {wanted}: this process can run no more at once");
                }
                Team::new(threads, options.pool())?
            }
        };
        let team = self.team.insert(team);
        let _seated = team.seat_caller();
        team.place_weights(&self.cpu.tier.kernels, compiled);
        let mut context = Context::new(&self.cpu.tier.kernels, &mut team.pool, &mut self.workspace, &compiled.needs)?;
        for (nodes, step) in &compiled.steps {
            if options.is_cancelled() {
                return Err(Error::cancelled());
            }
            let start = options.is_timed().then(Instant::now);
            // SAFETY: the core has checked the operands and claimed their memory, and the context meets the needs.
            unsafe { step.run(&mut context)? };
            if let Some(start) = start {
                options.record(nodes.clone(), start..Instant::now());
            }
        }
        Ok(())
    }
}
