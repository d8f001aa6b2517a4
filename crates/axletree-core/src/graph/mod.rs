//! The graph builder, which checks shapes as nodes are added.

mod ops;
mod recipe;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use recipe::Recipe;

use crate::error::{ensure, invalid};
use crate::op::shapes;
use crate::{BufferType, DType, Layout, Node, Op, Operand, Result, Tensor};

/// A tensor in a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    graph: u64,
    index: usize,
}

/// The length of a dimension: a number, or a [variable](Graph::variable).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim {
    bound: usize,
    variable: Option<Value>,
}

impl Dim {
    /// The number, or the variable's upper bound.
    pub fn bound(&self) -> usize {
        self.bound
    }
}

impl From<usize> for Dim {
    fn from(bound: usize) -> Dim {
        Dim { bound, variable: None }
    }
}

/// A computation, whose nodes take effect in the order that they were added.
///
/// Shapes are innermost first: a matrix is `[columns, rows]`. See [`Op`] for each op's rules.
///
/// ```
/// use axletree_core::{DType, Graph};
///
/// let mut graph = Graph::new();
/// let matrix = graph.input("matrix", DType::F32, [64, 10])?;
/// let vectors = graph.input("vectors", DType::F32, [64, 3])?;
/// let product = graph.matmul(matrix, vectors)?;
/// assert_eq!(graph.layout(product)?.shape(), [10, 3, 1, 1]);
/// assert!(graph.add(product, vectors).is_err());
/// # Ok::<(), axletree_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Graph {
    id: u64,
    label: Arc<str>,
    variables: Vec<(String, usize)>,
    recipes: Vec<Recipe>,
    /// Each value's layout at the upper bounds, counted from the start of its storage.
    pub(crate) layouts: Vec<Layout>,
    pub(crate) storage_of: Vec<usize>,
    pub(crate) storages: Vec<Storage>,
    pub(crate) nodes: Vec<GraphNode>,
}

/// The bytes behind a value and its views.
#[derive(Clone, Debug)]
pub(crate) struct Storage {
    pub(crate) name: Arc<str>,
    /// The value that covers all of it.
    pub(crate) root: usize,
    pub(crate) kind: StorageKind,
}

#[derive(Clone, Debug)]
pub(crate) enum StorageKind {
    Input,
    Stored { memory: BufferType, tensor: Option<Tensor> },
    Temporary,
    Output,
}

#[derive(Clone, Debug)]
pub(crate) struct GraphNode {
    pub(crate) op: Op,
    pub(crate) inputs: Vec<usize>,
    pub(crate) output: usize,
    pub(crate) label: Arc<str>,
}

impl GraphNode {
    /// The node with these layouts and no real place, to ask devices about.
    pub(crate) fn unplaced(&self, layouts: &[Layout]) -> Result<Node> {
        let operand = |&value: &usize| Operand { buffer: 0, layout: layouts[value] };
        Node::new(self.op, self.inputs.iter().map(operand).collect(), operand(&self.output))
    }
}

impl Default for Graph {
    fn default() -> Graph {
        Graph::new()
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Graph {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (label, variables, recipes, layouts, storage_of, storages, nodes) = Default::default();
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Graph { id, label, variables, recipes, layouts, storage_of, storages, nodes }
    }

    /// A length from 0 to `bound` that is chosen for each run, such as the number of tokens.
    pub fn variable(&mut self, name: &str, bound: usize) -> Dim {
        self.variables.push((name.into(), bound));
        Dim { bound, variable: Some(Value { graph: self.id, index: self.variables.len() - 1 }) }
    }

    /// Names the nodes that follow, in errors, reports and profiles.
    pub fn label(&mut self, label: &str) {
        self.label = label.into();
    }

    /// A tensor that the host writes before each run.
    pub fn input<D: Into<Dim>>(
        &mut self,
        name: &str,
        dtype: DType,
        dims: impl IntoIterator<Item = D>,
    ) -> Result<Value> {
        let dims = self.dims(dims)?;
        self.add_storage(name.into(), StorageKind::Input, Recipe::Input(dtype, dims))
    }

    /// A contiguous tensor that lives outside the graph, such as weights or a cache.
    pub fn tensor(&mut self, name: &str, tensor: &Tensor) -> Result<Value> {
        let value = self.declare(name, *tensor.layout(), tensor.buffer().buffer_type())?;
        self.bind(value, tensor)?;
        Ok(value)
    }

    /// Like [`Graph::tensor`], for one that is not allocated yet. Give it later to [`Plan::bind`](crate::Plan::bind).
    pub fn declare(&mut self, name: &str, layout: Layout, memory: &BufferType) -> Result<Value> {
        ensure!(layout.is_contiguous(), "{name} must be contiguous; add the whole tensor and take a view in the graph");
        let kind = StorageKind::Stored { memory: memory.clone(), tensor: None };
        self.add_storage(name.into(), kind, Recipe::Stored(layout.at(0)?))
    }

    /// Adds a node with a new, contiguous result.
    pub fn apply(&mut self, op: Op, inputs: &[Value]) -> Result<Value> {
        ensure!(op != Op::SetRows, "set_rows needs a destination; use Graph::set_rows");
        self.add_result(op, inputs, None)
    }

    /// Adds a node that writes into a stored tensor, or a view of one. Later nodes see the change.
    pub fn apply_into(&mut self, op: Op, inputs: &[Value], destination: Value) -> Result<()> {
        let output = self.index(destination)?;
        let stored = matches!(self.storage(output).kind, StorageKind::Stored { .. });
        ensure!(stored, "{} can write only into a tensor that lives outside the graph", op.name());
        let inputs = self.indices(inputs)?;
        let layouts: Vec<Layout> = inputs.iter().map(|&input| self.layouts[input]).collect();
        shapes::check(&op, &layouts, &self.layouts[output]).map_err(|error| self.labelled(error))?;
        self.nodes.push(GraphNode { op, inputs, output, label: self.label.clone() });
        Ok(())
    }

    /// Keeps a value after the run, and returns what to pass to [`Session::read`](crate::Session::read).
    pub fn output(&mut self, value: Value) -> Result<Value> {
        let index = self.index(value)?;
        let computed = matches!(self.storage(index).kind, StorageKind::Temporary | StorageKind::Output);
        let value = if computed && self.is_whole(index) { value } else { self.contiguous(value)? };
        self.storages[self.storage_of[value.index]].kind = StorageKind::Output;
        Ok(value)
    }

    /// A value's layout with every variable at its bound.
    pub fn layout(&self, value: Value) -> Result<Layout> {
        Ok(self.layouts[self.index(value)?])
    }

    pub(crate) fn bind(&mut self, value: Value, tensor: &Tensor) -> Result<()> {
        let index = self.index(value)?;
        let Storage { name, root, kind } = &mut self.storages[self.storage_of[index]];
        let StorageKind::Stored { memory, tensor: bound } = kind else {
            return Err(invalid!("{name} was not declared"));
        };
        let (declared, given) = (&self.layouts[*root], tensor.layout());
        ensure!(declared.coincides_with(&given.at(0)?), "{name} was declared as {declared}, not as {given}");
        ensure!(memory == tensor.buffer().buffer_type(), "{name} was declared in {} memory", memory.info().name);
        *bound = Some(tensor.clone());
        Ok(())
    }

    pub(crate) fn index(&self, value: Value) -> Result<usize> {
        ensure!(value.graph == self.id && value.index < self.layouts.len(), "the value belongs to another graph");
        Ok(value.index)
    }

    pub(crate) fn storage(&self, value: usize) -> &Storage {
        &self.storages[self.storage_of[value]]
    }

    /// The memory that a value lives in, if it is stored outside the graph.
    pub(crate) fn stored_in(&self, value: usize) -> Option<&BufferType> {
        match &self.storage(value).kind {
            StorageKind::Stored { memory, .. } => Some(memory),
            _ => None,
        }
    }

    /// Sets `sizes` to the variables' bounds, except those that `chosen` names.
    pub(crate) fn choose_sizes(&self, chosen: &[(Dim, usize)], sizes: &mut Vec<usize>) -> Result<()> {
        sizes.clear();
        sizes.extend(self.variables.iter().map(|&(_, bound)| bound));
        for &(dim, size) in chosen {
            let index = self.variable_index(dim)?.ok_or_else(|| invalid!("only a variable can be resized"))?;
            let (name, bound) = &self.variables[index];
            ensure!(size <= *bound, "{name} is {size}, but the graph was built for at most {bound}");
            sizes[index] = size;
        }
        Ok(())
    }

    fn variable_index(&self, dim: Dim) -> Result<Option<usize>> {
        let known = |variable: Value| variable.graph == self.id && variable.index < self.variables.len();
        ensure!(dim.variable.is_none_or(known), "the variable belongs to another graph");
        Ok(dim.variable.map(|variable| variable.index))
    }

    fn dims<D: Into<Dim>>(&self, dims: impl IntoIterator<Item = D>) -> Result<Vec<Dim>> {
        dims.into_iter().map(Into::into).map(|dim| self.variable_index(dim).map(|_| dim)).collect()
    }

    fn indices(&self, values: &[Value]) -> Result<Vec<usize>> {
        values.iter().map(|&value| self.index(value)).collect()
    }

    fn add_result(&mut self, op: Op, inputs: &[Value], dtype: Option<DType>) -> Result<Value> {
        let inputs = self.indices(inputs)?;
        let recipe = Recipe::Result { op, inputs: inputs.clone(), dtype };
        let value = self.add_storage(self.label.clone(), StorageKind::Temporary, recipe)?;
        self.nodes.push(GraphNode { op, inputs, output: value.index, label: self.label.clone() });
        Ok(value)
    }

    fn add_storage(&mut self, name: Arc<str>, kind: StorageKind, recipe: Recipe) -> Result<Value> {
        let value = self.add_value(self.storages.len(), recipe)?;
        self.storages.push(Storage { name, root: value.index, kind });
        Ok(value)
    }

    fn add_view(&mut self, of: Value, recipe: impl FnOnce(usize) -> Recipe) -> Result<Value> {
        let of = self.index(of)?;
        self.add_value(self.storage_of[of], recipe(of))
    }

    fn add_value(&mut self, storage: usize, recipe: Recipe) -> Result<Value> {
        self.layouts.push(recipe.layout(&self.layouts, |dim| dim.bound).map_err(|error| self.labelled(error))?);
        self.recipes.push(recipe);
        self.storage_of.push(storage);
        Ok(Value { graph: self.id, index: self.recipes.len() - 1 })
    }

    fn labelled(&self, error: crate::Error) -> crate::Error {
        if self.label.is_empty() { error } else { error.context(&self.label) }
    }
}
