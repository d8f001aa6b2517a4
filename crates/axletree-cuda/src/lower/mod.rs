//! Turns a program into launches. Nothing here calls the driver.

mod attention;
mod dense;
mod experts;
mod groups;
mod hybrid;
mod matvec;
mod params;
mod products;
mod rotate;
mod simple;
mod support;
mod tiles;

use std::ops::Range;

use axletree_core::{Node, Op, Operand, Program, Rope};
use bytemuck::Pod;

use params::View;
pub(crate) use support::{refusal, scratch_size};

use crate::blas;
use crate::driver::Address;
use crate::engine::Engine;
use crate::gpu::Card;
use crate::repack::Placement;
use crate::source::Module;

/// The threads in a block of most kernels.
const THREADS: usize = 256;
/// Regions of scratch memory start at multiples of this.
const SCRATCH_ALIGNMENT: usize = 256;

/// The faster paths that a card has shown to work.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Abilities {
    pub(crate) tensor_cores: bool,
    pub(crate) blas: bool,
}

/// The addresses that a program's launches use.
pub(crate) struct Workspace {
    pub(crate) buffers: Vec<Address>,
    /// As many bytes as the largest [`scratch_size`] of a node.
    pub(crate) scratch: Address,
    pub(crate) status: Address,
    /// [`split_blocks`] zeroed words.
    pub(crate) counters: Address,
    pub(crate) frequencies: Vec<(Rope, Address)>,
}

/// The most blocks that splitting a product or attention makes.
pub(crate) fn split_blocks(card: &Card) -> usize {
    attention::split_blocks(card).max(tiles::split_blocks(card))
}

/// Whether a kernel may start while the one before it drains.
pub(crate) fn overlaps(card: &Card) -> bool {
    card.tuning.overlap == 1 && card.is_nvidia_from(90)
}

/// Equality that holds even if a setting is NaN.
pub(crate) fn same_rope(a: &Rope, b: &Rope) -> bool {
    let key = |rope: &Rope| {
        (rope.dims, [rope.base, rope.scale, rope.extrapolation, rope.ramp[0], rope.ramp[1]].map(f32::to_bits))
    };
    key(a) == key(b)
}

pub(crate) struct Launch {
    pub(crate) module: Module,
    pub(crate) name: &'static str,
    pub(crate) grid: [u32; 2],
    pub(crate) threads: u32,
    pub(crate) shared_bytes: u32,
    pub(crate) parameters: Vec<u64>,
    /// Whether it starts a long prompt's product, which takes far longer than its launch.
    is_heavy: bool,
}

impl Launch {
    fn new(module: Module, name: &'static str, grid: [usize; 2], threads: usize, parameters: impl Pod) -> Launch {
        let mut words = vec![0u64; size_of_val(&parameters) / 8];
        bytemuck::cast_slice_mut(&mut words).copy_from_slice(bytemuck::bytes_of(&parameters));
        let grid = grid.map(|len| len as u32);
        Launch { module, name, grid, threads: threads as u32, shared_bytes: 0, parameters: words, is_heavy: false }
    }

    /// A launch with a thread for each of `count` items.
    fn over(module: Module, name: &'static str, count: usize, parameters: impl Pod) -> Launch {
        Launch::new(module, name, [count.div_ceil(THREADS), 1], THREADS, parameters)
    }

    pub(crate) fn hold(cycles: u64) -> Launch {
        Launch::over(Module::General, "hold", 1, params::Hold { cycles })
    }

    pub(crate) fn takes_shared_memory(&self) -> bool {
        self.name.starts_with("matvec") || self.shared_bytes > 0
    }
}

pub(crate) enum Work {
    Kernel(Launch),
    Blas(blas::Gemm),
}

pub(crate) struct Step {
    pub(crate) work: Work,
    /// The nodes that it, with its neighbours of the same range, stands for.
    pub(crate) nodes: Range<usize>,
    /// Whether it checks indices.
    pub(crate) may_fault: bool,
}

impl Step {
    pub(crate) fn uses_blas(&self) -> bool {
        matches!(self.work, Work::Blas(_))
    }

    pub(crate) fn is_heavy(&self) -> bool {
        matches!(&self.work, Work::Kernel(launch) if launch.is_heavy)
    }
}

/// The program's nodes must all be supported.
pub(crate) fn lower(card: &Card, abilities: Abilities, program: &Program, workspace: &Workspace) -> Vec<Step> {
    let mut lowering = Lowering { card, abilities, program, workspace, works: Vec::new() };
    let (mut steps, mut start) = (Vec::new(), 0);
    while start < program.nodes().len() {
        let end = lowering.group(start);
        let may_fault = program.nodes()[start..end].iter().any(|node| node.op().description().indices.is_some());
        steps.extend(lowering.works.drain(..).map(|work| Step { work, nodes: start..end, may_fault }));
        start = end;
    }
    steps
}

struct Lowering<'a> {
    card: &'a Card,
    abilities: Abilities,
    program: &'a Program,
    workspace: &'a Workspace,
    works: Vec<Work>,
}

impl<'a> Lowering<'a> {
    /// Lowers the node at `start` with any that can be fused into it, and returns the index after them.
    fn group(&mut self, start: usize) -> usize {
        let node = &self.program.nodes()[start];
        if node.does_nothing() {
            return start + 1;
        }
        if let Some(end) = self.products(start).or_else(|| self.routing(start)).or_else(|| self.weighted_sum(start)) {
            return end;
        }
        match *node.op() {
            Op::RmsNorm { .. } | Op::LayerNorm { .. } | Op::L2Norm { .. } => return self.norm(start),
            _ if rotate::is_rotation(node) => return self.rotations(start),
            Op::SsmConv => return self.short_conv(start),
            Op::SsmScan { snapshots } | Op::GatedDeltaNet { snapshots } => return self.recurrence(start, snapshots),
            Op::Attention { scale, softcap } => self.attention(node, scale, softcap),
            _ => self.simple(node),
        }
        start + 1
    }

    /// A node after the first of a group, if it can join one.
    fn follower(&self, index: usize) -> Option<&'a Node> {
        self.program.nodes().get(index).filter(|node| self.card.tuning.fuse == 1 && !node.does_nothing())
    }

    /// The card's matrix instructions, if they are to be used.
    fn engine(&self) -> Option<Engine> {
        Engine::of(&self.card.architecture, self.card.warp_size).filter(|_| self.abilities.tensor_cores)
    }

    /// Whether the kernels of [`Module::Tensor`] are to be used.
    fn has_mma(&self) -> bool {
        self.engine() == Some(Engine::Mma)
    }

    fn view(&self, operand: &Operand) -> View {
        View::new(
            self.workspace.buffers[operand.buffer] + Placement::of(&operand.layout).offset as u64,
            &operand.layout,
        )
    }

    fn optional_view(&self, operand: Option<&Operand>) -> View {
        operand.map_or_else(View::default, |operand| self.view(operand))
    }

    fn launch(&mut self, launch: Launch) {
        if !launch.grid.contains(&0) {
            self.works.push(Work::Kernel(launch));
        }
    }

    /// Launches a general kernel with a block for each row, and about a thread for each of a row's `items`.
    fn launch_rows(&mut self, name: &'static str, rows: usize, items: usize, parameters: impl Pod) {
        self.launch(Launch::new(Module::General, name, [rows, 1], self.threads_for(items), parameters));
    }

    fn threads_for(&self, items: usize) -> usize {
        items.max(1).next_multiple_of(self.card.warp_size).min(THREADS)
    }
}
