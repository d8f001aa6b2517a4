//! Runs a plan, again and again.

use super::instance::{Instance, Resources};
use super::{Event, Plan, profile};
use crate::error::{ensure, invalid};
use crate::graph::StorageKind;
use crate::{Dim, Element, Result, RunOptions, Tensor, Value};

/// Enough for a decode step, a full batch and the odd sizes between.
const CACHED_SIZES: usize = 16;

/// A [`Plan`] with its memory and streams. At sizes that it has seen lately, a run allocates nothing.
///
/// ```
/// use axletree_core::{DType, Graph, Op, Plan, RunOptions};
///
/// # let device = axletree_conformance::reference();
/// let mut graph = Graph::new();
/// let len = graph.variable("len", 100);
/// let x = graph.input("x", DType::F32, [len])?;
/// let sum = graph.apply(Op::SumRows, &[x])?;
/// let sum = graph.output(sum)?;
///
/// let mut session = Plan::new(graph, &[device])?.start()?;
/// session.resize(&[(len, 3)])?;
/// session.write(x, &[1.0, 2.0, 3.0])?;
/// session.run(&RunOptions::new())?;
/// assert_eq!(session.to_vec::<f32>(sum)?, [6.0]);
/// # Ok::<(), axletree_core::Error>(())
/// ```
///
/// It can move to another thread, but two cannot run it at once:
///
/// ```compile_fail,E0499
/// # fn race(mut session: axletree_core::Session, options: axletree_core::RunOptions) {
/// std::thread::scope(|scope| {
///     scope.spawn(|| session.run(&options));
///     scope.spawn(|| session.run(&options));
/// });
/// # }
/// ```
pub struct Session {
    /// The latest is last.
    instances: Vec<Instance>,
    resources: Resources,
    plan: Plan,
    sizes: Vec<usize>,
    events: Option<Vec<Event>>,
    has_results: bool,
    /// By storage: whether it is an input that has not been written at these sizes.
    is_unwritten: Vec<bool>,
    has_strict_inputs: bool,
}

impl Session {
    pub(super) fn new(plan: Plan) -> Result<Session> {
        let resources = Resources::new(&plan)?;
        let (instances, sizes, events, has_results, is_unwritten, has_strict_inputs) = Default::default();
        Ok(Session { instances, resources, plan, sizes, events, has_results, is_unwritten, has_strict_inputs })
    }

    /// The placement.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Sets the named variables, and the others to their bounds, where all of them start. Write the inputs afterwards.
    pub fn resize(&mut self, sizes: &[(Dim, usize)]) -> Result<()> {
        self.has_results = false;
        self.is_unwritten.clear();
        self.is_unwritten
            .extend(self.plan.graph.storages.iter().map(|storage| matches!(storage.kind, StorageKind::Input)));
        self.plan.graph.choose_sizes(sizes, &mut self.sizes)?;
        match self.instances.iter().rposition(|instance| instance.sizes == self.sizes) {
            Some(index) => self.instances[index..].rotate_left(1),
            None => {
                let instance = Instance::new(&self.plan, &self.resources, &self.sizes)?;
                self.instances.drain(..self.instances.len().saturating_sub(CACHED_SIZES - 1));
                self.instances.push(instance);
            }
        }
        Ok(())
    }

    /// Sets all of an input. It keeps its values until it is written again or resized.
    pub fn write<T: Element>(&mut self, input: Value, data: &[T]) -> Result<()> {
        self.prepare()?;
        let index = self.plan.graph.storage_of[self.plan.graph.index(input)?];
        let storage = &self.plan.graph.storages[index];
        ensure!(matches!(storage.kind, StorageKind::Input), "only an input can be written");
        self.port(input)?.write(data).map_err(|error| error.context(&storage.name))?;
        self.is_unwritten[index] = false;
        Ok(())
    }

    /// Sets whether it is an error to run before every input has been written since the last resize. Empty inputs need
    /// not be. Off by default.
    pub fn set_strict_inputs(&mut self, on: bool) {
        self.has_strict_inputs = on;
    }

    /// Runs the graph and waits for it. After an error, the next run starts afresh.
    pub fn run(&mut self, options: &RunOptions) -> Result<()> {
        self.prepare()?;
        if self.has_strict_inputs {
            self.check_inputs()?;
        }
        let mut actions = self.instances[self.instances.len() - 1].actions.iter();
        let started = match &mut self.events {
            None => actions.try_for_each(|action| action.start(&self.resources, options)),
            Some(events) => {
                actions.try_for_each(|action| profile::time(action, &self.plan, &self.resources, options, events))
            }
        };
        // A deferred failure came first, and may be the cause of the other.
        let result = self.resources.synchronize().and(started);
        self.has_results = result.is_ok();
        result
    }

    /// Reads an [output](crate::Graph::output) of the last run, from its start.
    pub fn read<T: Element>(&self, output: Value, data: &mut [T]) -> Result<()> {
        self.result(output)?.read_at(0, data)
    }

    /// Reads all of an [output](crate::Graph::output) of the last run.
    pub fn to_vec<T: Element>(&self, output: Value) -> Result<Vec<T>> {
        self.result(output)?.to_vec()
    }

    /// Starts or stops timing each op and copy. While it is on, devices take turns, so that each time is their own.
    pub fn set_profiling(&mut self, on: bool) {
        self.events = on.then(|| self.events.take().unwrap_or_default());
    }

    /// The events since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.events.as_mut().map(std::mem::take).unwrap_or_default()
    }

    fn prepare(&mut self) -> Result<()> {
        if self.instances.is_empty() { self.resize(&[]) } else { Ok(()) }
    }

    fn check_inputs(&self) -> Result<()> {
        let ports = &self.instances[self.instances.len() - 1].ports;
        let is_missing = |&index: &usize| self.is_unwritten[index] && !ports[&index].layout().is_empty();
        (0..self.is_unwritten.len()).find(is_missing).map_or(Ok(()), |index| {
            let name = &self.plan.graph.storages[index].name;
            Err(invalid!("the input {name} has not been written; write it after each resize"))
        })
    }

    fn result(&self, output: Value) -> Result<&Tensor> {
        ensure!(self.has_results, "there are no results until a run has succeeded");
        self.port(output)
    }

    fn port(&self, value: Value) -> Result<&Tensor> {
        let graph = &self.plan.graph;
        let value = graph.index(value)?;
        let port = self.instances.last().and_then(|instance| instance.ports.get(&graph.storage_of[value]));
        port.filter(|_| graph.is_whole(value))
            .ok_or_else(|| invalid!("the value is not an input or output of the graph"))
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").field("plan", &self.plan).finish_non_exhaustive()
    }
}
