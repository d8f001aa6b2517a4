//! Turns a split's program into runs and copies on its members' streams.

use std::ops::Range;
use std::sync::Arc;

use super::Team;
use super::division::{Division, SHARD, STAGING};
use super::memory::{SplitBuffer, SplitTensor, WholeBuffer};
use crate::error::invalid;
use crate::{Buffer, Error, ErrorKind, Executable, Node, Operand, Program, Result, RunOptions, Stream, Tensor};

/// The work for one divided node, or for the nodes between two.
pub(super) struct Stage {
    pub(super) nodes: Range<usize>,
    pub(super) is_divided: bool,
    pub(super) actions: Vec<Action>,
}

pub(super) enum Action {
    Run { member: usize, executable: Executable },
    Copy { member: usize, from: Tensor, to: Tensor },
    Lookup { table: Arc<SplitTensor>, ids: Tensor, rows: Tensor },
}

impl Action {
    pub(super) fn start(&self, streams: &[Option<Stream>], options: &RunOptions) -> Result<()> {
        match self {
            Action::Run { member, executable } => stream(streams, *member).run(executable, options).map(drop),
            Action::Copy { member, from, to } => stream(streams, *member).copy(from, to).map(drop),
            Action::Lookup { table, ids, rows } => look_up(table, ids, rows),
        }
    }
}

fn stream(streams: &[Option<Stream>], member: usize) -> &Stream {
    streams[member].as_ref().expect("the main member, and each with a share, has a stream")
}

/// Only the data says which member holds a row, so the host fetches and decodes them.
fn look_up(table: &SplitTensor, ids: &Tensor, rows: &Tensor) -> Result<()> {
    if rows.layout().is_empty() {
        return Ok(());
    }
    let ([len, count, ..], [n, a, ..], strides) = (table.whole.shape(), ids.layout().shape(), ids.layout().strides());
    let mut spanned = vec![0i32; ids.layout().size() / 4];
    ids.read_at(0, &mut spanned)?;
    let (mut packed, mut values) = (vec![0; table.whole.row_bytes()], vec![0f32; rows.layout().len()]);
    for (index, row) in values.chunks_mut(len).enumerate() {
        let matrix = index / n;
        let id = spanned[(index % n * strides[0] + matrix % a * strides[1] + matrix / a * strides[2]) / 4];
        let Some(id) = usize::try_from(id).ok().filter(|&id| id < count) else {
            return Err(Error::new(ErrorKind::BadIndex, format_args!("there is no row {id} among {count}")));
        };
        table.read((matrix * count + id) * packed.len(), &mut packed)?;
        axletree_quant::decode(table.whole.dtype(), &packed, row)?;
    }
    rows.write(&values)
}

/// The division of each node whose weights are split.
pub(super) fn divide(team: &Team, program: &Program) -> Result<Vec<(usize, Division)>> {
    let is_split = |node: &Node| program.buffers()[node.inputs()[0].buffer].downcast::<SplitBuffer>().is_some();
    let nodes = program.nodes().iter().enumerate().filter(|(_, node)| is_split(node));
    nodes.map(|(index, node)| Ok((index, Division::new(team, node)?))).collect()
}

pub(super) struct Lowering<'a> {
    pub(super) team: &'a Team,
    pub(super) program: &'a Program,
    pub(super) streams: &'a [Option<Stream>],
    pub(super) staging: &'a [Option<Buffer>],
}

impl Lowering<'_> {
    pub(super) fn stages(&self, divisions: &[(usize, Division)]) -> Result<Vec<Stage>> {
        let (mut stages, mut start) = (Vec::new(), 0);
        for (index, division) in divisions {
            stages.extend([self.undivided(start..*index)?, self.divided(*index, division)?]);
            start = index + 1;
        }
        stages.push(self.undivided(start..self.program.nodes().len())?);
        stages.retain(|stage| !stage.actions.is_empty());
        Ok(stages)
    }

    fn undivided(&self, nodes: Range<usize>) -> Result<Stage> {
        let stays_inside =
            |node| self.program.readers(node).is_some_and(|readers| readers.iter().all(|&reader| reader < nodes.end));
        let own: Vec<Node> =
            nodes.clone().map(|node| self.program.nodes()[node].clone().temporary(stays_inside(node))).collect();
        Ok(Stage { actions: self.run(self.team.main, &own, None)?.into_iter().collect(), nodes, is_divided: false })
    }

    fn divided(&self, index: usize, division: &Division) -> Result<Stage> {
        let (main, inputs) = (self.team.main, self.program.nodes()[index].inputs());
        let buffer = self.program.buffers()[inputs[0].buffer].downcast::<SplitBuffer>().expect("`divide` chose it");
        let weights = buffer.tensor(&inputs[0].layout)?;
        let mut actions = Vec::from_iter(self.run(main, &division.pack, None)?);
        if let Some(rows) = &division.lookup {
            let (ids, rows) = (self.tensor(main, &inputs[1], None)?, self.tensor(main, rows, None)?);
            actions.push(Action::Lookup { table: weights.clone(), ids, rows });
        }
        // Every input goes out before any product starts, and every product starts before any result is fetched.
        // Members that compute on the calling thread come last, so that the others work meanwhile.
        let mut parts: Vec<_> = division.parts.iter().zip(&weights.shards).collect();
        parts.sort_by_key(|(part, _)| !self.team.members[part.member].info().asynchronous);
        for (part, _) in &parts {
            for (from, to) in &part.inputs {
                actions.push(self.copy((main, from), (part.member, to))?);
            }
        }
        for (part, (_, shard)) in &parts {
            actions.extend(self.run(part.member, std::slice::from_ref(&part.product), Some(shard))?);
        }
        for (part, _) in &parts {
            if let Some(landing) = &part.landing {
                actions.push(self.copy((part.member, part.product.output()), (main, landing))?);
            }
        }
        actions.extend(self.run(main, &division.gather, None)?);
        Ok(Stage { nodes: index..index + 1, is_divided: true, actions })
    }

    /// The destination's stream copies, unless only the source is a device with memory of its own.
    fn copy(&self, source: (usize, &Operand), destination: (usize, &Operand)) -> Result<Action> {
        let (from, to) = (self.tensor(source.0, source.1, None)?, self.tensor(destination.0, destination.1, None)?);
        Ok(Action::Copy {
            member: if to.buffer().host_memory().is_some() { source.0 } else { destination.0 },
            from,
            to,
        })
    }

    fn run(&self, member: usize, nodes: &[Node], shard: Option<&Tensor>) -> Result<Option<Action>> {
        if nodes.is_empty() {
            return Ok(None);
        }
        let program = Program::over(nodes, |operand| self.tensor(member, operand, shard))?;
        Ok(Some(Action::Run { member, executable: stream(self.streams, member).compile(&program)? }))
    }

    fn tensor(&self, member: usize, operand: &Operand, shard: Option<&Tensor>) -> Result<Tensor> {
        let buffer = match operand.buffer {
            SHARD => shard.map(Tensor::buffer),
            STAGING => self.staging[member].as_ref(),
            index => self.program.buffers()[index].downcast::<WholeBuffer>().map(|whole| &whole.0),
        };
        let layout = operand.layout;
        let buffer = buffer.ok_or_else(|| invalid!("{layout} is not weights, so it cannot lie in split memory"))?;
        // An empty slice may start past the end of its buffer.
        buffer.tensor(if layout.is_empty() { layout.at(0)? } else { layout })
    }
}
