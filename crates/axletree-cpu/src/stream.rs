//! Runs compiled steps on the calling thread and the pool.

use std::any::Any;
use std::time::Instant;

use axletree_core::{Error, Program, Result, RunOptions, backend};

use crate::compile::{self, Compiled};
use crate::device::Cpu;
use crate::ops::{Context, Workspace};
use crate::pool::Pool;

pub(crate) struct CpuStream {
    cpu: Cpu,
    pool: Option<Pool>,
    workspace: Workspace,
}

impl CpuStream {
    pub(crate) fn new(cpu: Cpu) -> CpuStream {
        CpuStream { cpu, pool: None, workspace: Workspace::default() }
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
        let pool = match self.pool.take().filter(|pool| pool.threads() == threads) {
            Some(pool) => pool,
            None => {
                if threads < wanted {
                    tracing::warn!("using {threads} threads, not {wanted}: this process can run no more at once");
                }
                Pool::new(threads)?
            }
        };
        let mut context =
            Context::new(&self.cpu.tier.kernels, self.pool.insert(pool), &mut self.workspace, &compiled.needs)?;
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
