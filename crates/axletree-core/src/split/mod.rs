//! A device made of several, which share the rows of each weight matrix.

mod division;
mod lower;
mod memory;
mod stream;

use std::ops::Range;
use std::sync::Arc;

use division::Division;

use crate::error::{ensure, invalid};
use crate::{Buffer, BufferType, Device, DeviceInfo, Error, ErrorKind, Layout, Node, Result, Support, backend};

const MAX_MEMBERS: usize = 16;
/// Members' rows start at a multiple of this, so that kernels' panels and tiles stay whole.
const ROW_GROUP: usize = 32;

/// Several devices working as one: each holds some rows of every matrix, and all multiply at the same time.
///
/// List [`Split::device`] in a [`Plan`](crate::Plan) in place of the members. Its default memory, and every op
/// other than a product with split weights, are the main member's.
///
/// ```
/// use axletree_core::{DType, Layout, Split};
///
/// # let [large, small] = [(); 2].map(|()| axletree_conformance::reference());
/// let split = Split::new(&[(large.clone(), 3.0), (small.clone(), 1.0)], &large)?;
/// let weights = Layout::weights(DType::F32, &[64, 128])?;
/// assert_eq!(split.weight_bytes(&weights)?, [(large, 96 * 256), (small, 32 * 256)]);
/// let tensor = split.buffer_type().tensor(weights)?;
/// # Ok::<(), axletree_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Split {
    device: Device,
    team: Arc<Team>,
}

impl Split {
    /// Joins up to 16 devices, `main` among them. Their shares, such as 0.6 and 0.4, may be zero and need not sum to 1.
    pub fn new(shares: &[(Device, f32)], main: &Device) -> Result<Split> {
        ensure!(shares.len() <= MAX_MEMBERS, "a split has at most {MAX_MEMBERS} devices, not {}", shares.len());
        let members: Vec<Device> = shares.iter().map(|(member, _)| member.clone()).collect();
        for (index, (member, share)) in shares.iter().enumerate() {
            let name = member.name();
            ensure!(share.is_finite() && *share >= 0.0, "{name}'s share is {share}; it must be zero or more");
            ensure!(!members[..index].contains(member), "{name} is in the split twice");
            ensure!(Team::of(member).is_none(), "{name} is itself a split; list its members instead");
        }
        let main = members.iter().position(|member| member == main);
        let main = main.ok_or_else(|| invalid!("the main device must be one of the split's"))?;
        let sum = |count: usize| shares[..count].iter().map(|&(_, share)| f64::from(share)).sum::<f64>();
        ensure!(sum(shares.len()) > 0.0, "a split needs a share above zero");
        let cuts = (0..=shares.len()).map(|count| sum(count) / sum(shares.len())).collect();
        let team = Arc::new(Team { members, main, cuts });
        Ok(Split { device: Device::new("Split", Arc::new(Composite(team.clone())))?, team })
    }

    /// The device that they make.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The memory that divides rows. It holds only [weights](Layout::weights); of a stack, each matrix is divided.
    pub fn buffer_type(&self) -> &BufferType {
        &self.device.buffer_types()[1]
    }

    /// A buffer of the main member's, as the split's own. For Axletree's own bridges, and no part of the stable
    /// interface.
    #[doc(hidden)]
    pub fn adopt(&self, buffer: &Buffer) -> Result<Buffer> {
        let main = self.team.main();
        ensure!(main.buffer_types().contains(buffer.buffer_type()), "{buffer:?} is not {}'s", main.name());
        self.device.buffer_type().wrap(Box::new(memory::WholeBuffer(buffer.clone())), buffer.size(), true)
    }

    /// The bytes that these weights take on each member, in order. The error says why they cannot be split.
    pub fn weight_bytes(&self, weights: &Layout) -> Result<Vec<(Device, u64)>> {
        let mut bytes: Vec<(Device, u64)> = self.team.members.iter().map(|member| (member.clone(), 0)).collect();
        for Shard { member, layout, .. } in self.team.shards(weights)? {
            let (device, size) = &mut bytes[member];
            let (memory, limit) = (device.buffer_type(), device.buffer_type().info().max_size);
            if memory.padded_size(&layout) > limit {
                let name = device.name();
                let message =
                    format_args!("{name}'s share of {weights} is larger than its largest buffer, of {limit} bytes");
                return Err(Error::new(ErrorKind::OutOfMemory, message));
            }
            *size = memory.allocated_size(&layout) as u64;
        }
        Ok(bytes)
    }
}

#[derive(Debug)]
pub(crate) struct Team {
    members: Vec<Device>,
    main: usize,
    /// The fraction of the rows before each member, and last 1.
    cuts: Vec<f64>,
}

/// One member's rows of some weights.
#[derive(Clone)]
struct Shard {
    member: usize,
    rows: Range<usize>,
    layout: Layout,
}

impl Team {
    pub(crate) fn of(device: &Device) -> Option<&Team> {
        device.downcast::<Composite>().map(|composite| &*composite.0)
    }

    pub(crate) fn main(&self) -> &Device {
        &self.members[self.main]
    }

    pub(crate) fn members(&self) -> &[Device] {
        &self.members
    }

    /// For each member, the staging and the backend's scratch that a node needs when its first input is in `memory`.
    pub(crate) fn scratch_sizes(&self, node: &Node, memory: Option<&BufferType>) -> Vec<[usize; 2]> {
        let is_split = memory.is_some_and(|memory| memory.downcast::<memory::SplitMemory>().is_some());
        if is_split && let Ok(division) = Division::new(self, node) {
            return division.scratch_sizes(self);
        }
        let mut sizes = vec![[0; 2]; self.members.len()];
        sizes[self.main][1] = self.main().scratch_size(node);
        sizes
    }

    /// The shards that are not empty.
    fn shards(&self, weights: &Layout) -> Result<Vec<Shard>> {
        if !weights.is_weights() {
            let message =
                format_args!("only weights can be split by row; keep {weights} in the device's default memory");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let [len, count, a, b] = weights.shape();
        let row_at = |cut: f64| {
            let rounded = (cut * count as f64 / ROW_GROUP as f64).round() as usize * ROW_GROUP;
            if cut < 1.0 { rounded.min(count) } else { count }
        };
        let ranges = self.cuts.windows(2).map(|cuts| row_at(cuts[0])..row_at(cuts[1])).enumerate();
        ranges
            .filter(|(_, rows)| !rows.is_empty())
            .map(|(member, rows)| {
                Ok(Shard { member, layout: Layout::weights(weights.dtype(), &[len, rows.len(), a, b])?, rows })
            })
            .collect()
    }
}

struct Composite(Arc<Team>);

// SAFETY: its stream reaches memory only through the members' checked handles.
unsafe impl backend::Device for Composite {
    fn info(&self) -> DeviceInfo {
        let names: Vec<&str> = self.0.members.iter().map(Device::name).collect();
        let shares: Vec<String> = self.0.cuts.windows(2).map(|cuts| format!("{:.2}", cuts[1] - cuts[0])).collect();
        let mut info = DeviceInfo::new(names.join("+"), self.0.main().info().kind);
        info.description = format!("rows split {}, with {} as the main device", shares.join("/"), self.0.main().name());
        info.total_memory = self.0.members.iter().map(|member| member.info().total_memory).sum();
        info.asynchronous = self.0.members.iter().any(|member| member.info().asynchronous);
        info
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        let whole = memory::WholeMemory(self.0.main().buffer_type().clone());
        vec![Arc::new(whole), Arc::new(memory::SplitMemory(self.0.clone()))]
    }

    /// The question does not say where weights lie, so they must work both whole and split.
    fn supports(&self, node: &Node) -> Support {
        let whole = self.0.main().supports(node);
        if whole.refusal().is_some() || !node.inputs()[0].layout.is_weights() {
            return whole;
        }
        match Division::new(&self.0, node) {
            Ok(division) => division.refusal(&self.0).map_or(whole, Support::No),
            Err(error) => Support::No(error.to_string()),
        }
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(stream::SplitStream::new(self.0.clone())?))
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        self.0.members.iter().map(Device::free_memory).sum()
    }

    fn scratch_size(&self, node: &Node) -> usize {
        let split = Division::new(&self.0, node)
            .map_or(0, |division| division.scratch_sizes(&self.0)[self.0.main].iter().sum());
        split.max(self.0.main().scratch_size(node))
    }
}
