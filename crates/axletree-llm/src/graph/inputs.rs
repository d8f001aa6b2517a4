//! The handles through which a model's graph is driven, and how its variables follow from a batch.

use axletree_core::{DType, Dim, Graph, Result, Session, Value};

use crate::config::Mixer;
use crate::inventory::Inventory;

/// The counts that settle every size in one run. A batch is its singles, followed by its prompt tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchShape<'a> {
    /// Tokens that are each the only one of their sequence, as in generation.
    pub(crate) singles: usize,
    pub(crate) prompt: usize,
    pub(crate) logit_rows: usize,
    /// For each track, the cells that attention looks at.
    pub(crate) kv_lens: &'a [usize],
}

#[derive(Clone, Copy, Debug)]
enum Count {
    Tokens,
    Singles,
    Prompt,
    /// 1 if there are prompt tokens, or else 0.
    Prompts,
    LogitRows,
    Cells(usize),
}

impl BatchShape<'_> {
    fn count(&self, count: Count) -> usize {
        match count {
            Count::Tokens => self.singles + self.prompt,
            Count::Singles => self.singles,
            Count::Prompt => self.prompt,
            Count::Prompts => self.prompt.min(1),
            Count::LogitRows => self.logit_rows,
            Count::Cells(track) => self.kv_lens[track],
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Inputs {
    pub(super) batch_len: Dim,
    pub(super) logit_rows: Dim,
    pub(crate) tokens: Value,
    pub(crate) positions: Value,
    /// The rows of the batch that need logits.
    pub(crate) output_rows: Value,
    /// For each track: how many cells attention looks at, and where each token's keys go.
    pub(crate) tracks: Vec<(Dim, Value)>,
    /// The singles, if the graph is for several sequences, and then the prompt.
    pub(crate) segments: Vec<Segment>,
    /// Tables that never change.
    pub(super) constants: Vec<(Value, Vec<f32>)>,
    /// One for each item of the inventory.
    pub(crate) stored: Vec<Value>,
    /// Each is a multiple of a count.
    variables: Vec<(Dim, Count, usize)>,
}

/// A part of the batch that mixers take as sequences of equal length. Singles then attend only to their own cells,
/// and each has its own recurrent state, while every matmul still reads its weights once for the whole batch.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub(super) len: Dim,
    pub(super) tokens_each: Dim,
    pub(super) sequences: Dim,
    /// Its rows of the batch, if they are not the first.
    pub(crate) rows: Option<Value>,
    /// One for each track.
    pub(crate) masks: Vec<Value>,
    /// Each sequence's slot, if there are recurrent layers and it is not always the first.
    pub(crate) slots: Option<Value>,
    /// How many outputs a delta net gives, and how many values of state.
    pub(super) recurrence_lens: Option<[Dim; 2]>,
}

impl Inputs {
    pub(super) fn declare(graph: &mut Graph, inventory: &Inventory) -> Result<Inputs> {
        let is_shared = inventory.sequences > 1;
        let bounds = BatchShape {
            singles: if is_shared { inventory.sequences } else { 0 },
            prompt: inventory.batch_len,
            logit_rows: inventory.logit_rows,
            kv_lens: &Vec::from_iter(inventory.tracks.iter().map(|track| track.cells)),
        };
        let mut declarer = Declarer { graph, inventory, bounds, variables: Vec::new() };
        let batch_len = declarer.variable("the batch length", Count::Tokens, 1);
        let logit_rows = declarer.variable("the number of logit rows", Count::LogitRows, 1);
        let tracks = (0..inventory.tracks.len()).map(|track| {
            let kv_len = declarer.variable("the cache length", Count::Cells(track), 1);
            Ok((kv_len, declarer.indices("cells", batch_len)?))
        });
        let tracks = tracks.collect::<Result<Vec<_>>>()?;
        let segments = match is_shared {
            true => vec![
                declarer.segment(Count::Singles, None, Some(Count::Singles), &tracks)?,
                declarer.segment(Count::Prompt, Some(Count::Prompt), Some(Count::Prompts), &tracks)?,
            ],
            false => vec![declarer.segment(Count::Tokens, Some(Count::Tokens), None, &tracks)?],
        };
        Ok(Inputs {
            batch_len,
            logit_rows,
            tokens: declarer.indices("tokens", batch_len)?,
            positions: declarer.indices("positions", batch_len)?,
            output_rows: declarer.indices("wanted rows", logit_rows)?,
            tracks,
            segments,
            constants: Vec::new(),
            stored: Vec::new(),
            variables: declarer.variables,
        })
    }

    pub(crate) fn sizes(&self, shape: BatchShape<'_>) -> impl Iterator<Item = (Dim, usize)> {
        self.variables.iter().map(move |&(dim, count, factor)| (dim, shape.count(count) * factor))
    }

    /// Sizes the session for a batch, and writes what never changes. `sizes` is room to work in.
    pub(crate) fn prepare(
        &self,
        session: &mut Session,
        shape: BatchShape<'_>,
        sizes: &mut Vec<(Dim, usize)>,
    ) -> Result<()> {
        sizes.clear();
        sizes.extend(self.sizes(shape));
        session.resize(sizes)?;
        self.constants.iter().try_for_each(|(input, values)| session.write(*input, values))
    }
}

struct Declarer<'a> {
    graph: &'a mut Graph,
    inventory: &'a Inventory,
    bounds: BatchShape<'a>,
    variables: Vec<(Dim, Count, usize)>,
}

impl Declarer<'_> {
    fn variable(&mut self, name: &str, count: Count, factor: usize) -> Dim {
        let dim = self.graph.variable(name, self.bounds.count(count) * factor);
        self.variables.push((dim, count, factor));
        dim
    }

    fn indices(&mut self, name: &str, len: Dim) -> Result<Value> {
        self.graph.input(name, DType::I32, [len])
    }

    /// A count that is not given is always 1.
    fn segment(
        &mut self,
        len: Count,
        tokens_each: Option<Count>,
        sequences: Option<Count>,
        tracks: &[(Dim, Value)],
    ) -> Result<Segment> {
        let net = self.inventory.file.config().layers.iter().find_map(|layer| match layer.mixer {
            Mixer::DeltaNet(net) => Some(net),
            Mixer::Attention(_) => None,
        });
        let mut times = |count: Option<Count>, factor: usize| {
            count.map_or(factor.into(), |count| self.variable("the batch length", count, factor))
        };
        let recurrence_lens = net.map(|net| [times(Some(len), net.values()), times(sequences, net.state_lens()[1])]);
        let (is_first, has_slots) = (!matches!(len, Count::Prompt), net.is_some() && sequences.is_some());
        let [len, tokens_each, sequences] = [Some(len), tokens_each, sequences].map(|count| times(count, 1));
        let mask = |&(kv_len, _): &(Dim, Value)| {
            self.graph.input("mask", DType::F16, [kv_len, tokens_each, 1.into(), sequences])
        };
        Ok(Segment {
            len,
            tokens_each,
            sequences,
            masks: tracks.iter().map(mask).collect::<Result<_>>()?,
            rows: (!is_first).then(|| self.indices("prompt rows", len)).transpose()?,
            slots: has_slots.then(|| self.indices("slots", sequences)).transpose()?,
            recurrence_lens,
        })
    }
}
