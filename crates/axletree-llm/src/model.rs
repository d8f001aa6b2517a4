//! A model whose weights are on their devices.

use std::cmp::Reverse;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use axletree_core::{Result, RunOptions, Session, Tensor, Value};

use crate::graph::Inputs;
use crate::{Context, Embedder, ModelFile, Placement, Pool, Tokenizer};

/// More threads than this only fight over the disk and the memory bus.
const MAX_LOADING_THREADS: usize = 16;

/// A loaded model. Clones share its weights, and any number of threads can each run a [`Context`] on it.
#[derive(Clone, Debug)]
pub struct Model(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    placement: Placement,
    weights: Vec<Tensor>,
}

impl Model {
    pub(crate) fn load(placement: Placement) -> Result<Model> {
        let weights = placement.allocate(0..placement.inventory().weight_count())?;
        fill(&placement, &weights)?;
        Ok(Model(Arc::new(Inner { placement, weights })))
    }

    /// A new, empty context, with a cache of its own. The placement has counted the memory for one context or pool.
    pub fn context(&self) -> Result<Context> {
        Context::new(self.clone())
    }

    /// A new, empty pool for many sequences; see [`ModelOptions::sequences`](crate::ModelOptions::sequences).
    pub fn pool(&self) -> Result<Pool> {
        Pool::new(self.clone())
    }

    /// A way to turn texts into vectors; see [`ModelOptions::embeddings`](crate::ModelOptions::embeddings).
    pub fn embedder(&self) -> Result<Embedder> {
        Embedder::new(self.clone())
    }

    /// The file that it came from.
    pub fn file(&self) -> &ModelFile {
        &self.placement().inventory().file
    }

    /// Its tokenizer and chat template.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.file().tokenizer()
    }

    /// Where its parts are.
    pub fn placement(&self) -> &Placement {
        &self.0.placement
    }

    /// A session of its graph over these caches, with the graph's inputs and output.
    pub(crate) fn start(&self, caches: &[Tensor]) -> Result<(Session, Inputs, Value)> {
        let (mut plan, inputs, output) = self.placement().plan()?;
        for (&value, tensor) in inputs.stored.iter().zip(self.0.weights.iter().chain(caches)) {
            plan.bind(value, tensor)?;
        }
        Ok((plan.start()?, inputs, output))
    }

    pub(crate) fn run_options(&self) -> RunOptions {
        let options = self.placement().options();
        RunOptions::new().threads(options.threads).cancel(options.cancel.clone())
    }
}

/// Reads the weights on several threads, the largest first.
fn fill(placement: &Placement, tensors: &[Tensor]) -> Result<()> {
    let options = placement.options();
    let weights = placement.inventory().file.weights().iter().zip(tensors).enumerate();
    let mut jobs: Vec<_> = weights.filter(|(item, _)| !placement.is_mapped(*item)).map(|(_, job)| job).collect();
    jobs.sort_by_key(|(_, tensor)| Reverse(tensor.layout().size()));
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some((weight, tensor)) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
            if let Err(error) = weight.stored.load_into(tensor, &options.cancel) {
                next.store(jobs.len(), Ordering::Relaxed);
                return Err(error.context(format_args!("loading {}", weight.name)));
            }
        }
        Ok(())
    };
    let wanted = if options.threads == 0 { MAX_LOADING_THREADS } else { options.threads.min(MAX_LOADING_THREADS) };
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(wanted);
    thread::scope(|scope| {
        // If a thread cannot be started, the others do its share.
        let helpers: Vec<_> =
            (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        let own = work();
        let results =
            helpers.into_iter().map(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        results.fold(own, Result::and)
    })
}
