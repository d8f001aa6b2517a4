//! How one node with split weights becomes nodes and copies on the members.

use super::{Shard, Team};
use crate::description::{Axis, RESULT};
use crate::error::invalid;
use crate::{Layout, Node, Op, Operand, Result};

/// Stand-ins for buffer indices, until the stream knows the real buffers: the member's staging, and its shard.
pub(super) const STAGING: usize = usize::MAX;
pub(super) const SHARD: usize = usize::MAX - 1;

/// What the members share out.
const WEIGHT_ROWS: Axis = (0, 1);

/// A node, divided. Its operands are in the program's buffers, which are the main member's, or in the two above.
pub(super) struct Division {
    /// On the main member: makes inputs contiguous, so that they can be copied.
    pub(super) pack: Vec<Node>,
    pub(super) parts: Vec<Part>,
    /// For a row lookup: where the host puts the rows, on the main member.
    pub(super) lookup: Option<Operand>,
    /// On the main member: moves what could not land in the result directly.
    pub(super) gather: Vec<Node>,
    /// The bytes of staging on each member.
    pub(super) staging: Vec<usize>,
}

/// One member's share of a product.
pub(super) struct Part {
    pub(super) member: usize,
    /// Copies from the main member.
    pub(super) inputs: Vec<(Operand, Operand)>,
    pub(super) product: Node,
    /// Where the product is copied to on the main member, unless it is computed there.
    pub(super) landing: Option<Operand>,
}

impl Division {
    pub(super) fn new(team: &Team, node: &Node) -> Result<Division> {
        let shards = team.shards(&node.inputs()[0].layout)?;
        let staging = vec![0; team.members.len()];
        let mut division = Division { pack: Vec::new(), parts: Vec::new(), lookup: None, gather: Vec::new(), staging };
        if node.op().description().indices.is_some_and(|indices| indices.of == WEIGHT_ROWS) {
            division.lookup = Some(division.landing_for(team, *node.output())?);
            return Ok(division);
        }
        let mut packed = Vec::new();
        for &input in &node.inputs()[1..] {
            // The room is counted even if unused, since an input may be contiguous at one size only.
            let room = division.stage(team, team.main, &input.layout)?;
            if !input.layout.is_contiguous() {
                division.pack.push(Node::new(Op::Copy, vec![input], room)?);
            }
            packed.push(if input.layout.is_contiguous() { input } else { room });
        }
        shards.into_iter().try_for_each(|shard| division.add_part(team, node, &packed, shard))?;
        Ok(division)
    }

    fn add_part(&mut self, team: &Team, node: &Node, packed: &[Operand], shard: Shard) -> Result<()> {
        let (member, whole) = (shard.member, node.output());
        let cut = node.op().description().cuts.iter().find(|cut| cut.repeated.contains(&WEIGHT_ROWS));
        let Some(&[(RESULT, axis), WEIGHT_ROWS]) = cut.map(|cut| cut.repeated) else {
            return Err(invalid!("{node} cannot be divided by the rows of its weights"));
        };
        let landing = self.landing_for(team, Operand { layout: whole.layout.slice(axis, shard.rows)?, ..*whole })?;
        let mut local = |operand: &Operand| {
            if member == team.main { Ok(*operand) } else { self.stage(team, member, &operand.layout) }
        };
        let inputs = packed.iter().map(&mut local).collect::<Result<Vec<_>>>()?;
        let operands = [&[Operand { buffer: SHARD, layout: shard.layout }], inputs.as_slice()].concat();
        let product = Node::new(*node.op(), operands, local(&landing)?)?;
        let copied = packed.iter().copied().zip(inputs).filter(|_| member != team.main);
        self.parts.push(Part {
            member,
            inputs: copied.collect(),
            product,
            landing: (member != team.main).then_some(landing),
        });
        Ok(())
    }

    /// A contiguous place on the main member whose values will end up in `destination`.
    fn landing_for(&mut self, team: &Team, destination: Operand) -> Result<Operand> {
        let room = self.stage(team, team.main, &destination.layout)?;
        if destination.layout.is_contiguous() {
            return Ok(destination);
        }
        self.gather.push(Node::new(Op::Copy, vec![room], destination)?);
        Ok(room)
    }

    fn stage(&mut self, team: &Team, member: usize, like: &Layout) -> Result<Operand> {
        let layout = Layout::new(like.dtype(), &like.shape())?.at(self.staging[member])?;
        self.staging[member] += team.members[member].buffer_type().allocated_size(&layout);
        Ok(Operand { buffer: STAGING, layout })
    }

    /// Each node, with the member that runs it.
    fn nodes<'a>(&'a self, team: &'a Team) -> impl Iterator<Item = (usize, &'a Node)> {
        let moves = self.pack.iter().chain(&self.gather).map(|node| (team.main, node));
        moves.chain(self.parts.iter().map(|part| (part.member, &part.product)))
    }

    pub(super) fn refusal(&self, team: &Team) -> Option<String> {
        let declined = self.nodes(team).find_map(|(member, node)| {
            let device = &team.members[member];
            Some(format!("{} cannot do its share, {node}: {}", device.name(), device.supports(node).refusal()?))
        });
        declined.or_else(|| {
            let mut needs = team.members.iter().zip(&self.staging);
            let (device, bytes) = needs.find(|&(device, &bytes)| bytes > device.buffer_type().info().max_size)?;
            Some(format!("{} needs {bytes} bytes of staging, more than its largest buffer", device.name()))
        })
    }

    /// For each member, its staging and its backend's scratch.
    pub(super) fn scratch_sizes(&self, team: &Team) -> Vec<[usize; 2]> {
        let mut sizes: Vec<[usize; 2]> = self.staging.iter().map(|&staging| [staging, 0]).collect();
        for (member, node) in self.nodes(team) {
            sizes[member][1] = sizes[member][1].max(team.members[member].scratch_size(node));
        }
        sizes
    }
}
