//! The backend and its one device.

use std::path::Path;
use std::sync::Arc;

use axletree_core::{BufferType, DeviceInfo, DeviceKind, Node, Result, Support, backend};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::buffer::CpuMemory;
use crate::stream::CpuStream;
use crate::threads::{self, Count};
use crate::tier::{self, Tier};
use crate::{limits, ops};

/// The host's processors, as the device `CPU`.
///
/// A run uses [`RunOptions::threads`](axletree_core::RunOptions::threads) threads, but never more than the process
/// can run at once. The default is one for each fast physical core, within the affinity mask and container quota.
#[derive(Clone, Debug)]
pub struct CpuBackend {
    tier: Option<String>,
}

impl Default for CpuBackend {
    fn default() -> CpuBackend {
        CpuBackend::new()
    }
}

impl CpuBackend {
    /// Uses the tier that `AXLETREE_CPU` names, or else the best that this CPU runs.
    pub fn new() -> CpuBackend {
        let forced = std::env::var_os("AXLETREE_CPU").map(|name| name.to_string_lossy().into_owned());
        CpuBackend { tier: forced.filter(|name| !name.trim().is_empty()) }
    }

    /// Uses one of [`CpuBackend::tiers`]. With any other name the backend reports an error instead of a device.
    pub fn with_tier(name: &str) -> CpuBackend {
        CpuBackend { tier: Some(name.into()) }
    }

    /// The tiers that this CPU runs, best first.
    pub fn tiers() -> Vec<&'static str> {
        tier::runnable(&tier::detected_features()).map(|tier| tier.name).collect()
    }
}

impl backend::Backend for CpuBackend {
    fn name(&self) -> &str {
        "CPU"
    }

    fn devices(&self) -> Vec<Result<Arc<dyn backend::Device>>> {
        let tier = tier::choose(self.tier.as_deref(), &tier::detected_features());
        vec![
            tier.map(|tier| {
                Arc::new(Cpu { tier, default: threads::default_count(), max_threads: threads::usable() }) as _
            }),
        ]
    }

    fn features(&self) -> Vec<(String, String)> {
        vec![
            ("instructions".into(), tier::detected_features().join(" ")),
            ("tiers".into(), CpuBackend::tiers().join(" ")),
        ]
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Cpu {
    pub(crate) tier: &'static Tier,
    pub(crate) default: Count,
    pub(crate) max_threads: usize,
}

/// The host's total and free memory, within the process's limits.
fn memory() -> (u64, u64) {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let (total, free) = (system.total_memory(), system.available_memory());
    limits::memory(Path::new("/"))
        .into_iter()
        .fold((total, free), |least, limit| (least.0.min(limit.0), least.1.min(limit.1)))
}

// SAFETY: kernels stay within the operands of the nodes that `ops` accepts, all in host memory.
unsafe impl backend::Device for Cpu {
    fn info(&self) -> DeviceInfo {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(sysinfo::CpuRefreshKind::nothing()));
        let mut info = DeviceInfo::new("CPU", DeviceKind::Cpu);
        info.description = system.cpus().first().map_or(std::env::consts::ARCH, |cpu| cpu.brand().trim()).into();
        info.total_memory = Some(memory().0).filter(|&total| total > 0);
        info.features = vec![
            ("tier".into(), self.tier.name.into()),
            ("threads".into(), self.default.threads.to_string()),
            ("threads_source".into(), self.default.source.into()),
            ("max_threads".into(), self.max_threads.to_string()),
        ];
        info
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        vec![Arc::new(CpuMemory(&self.tier.kernels))]
    }

    fn supports(&self, node: &Node) -> Support {
        ops::refusal(node).map_or(Support::Yes, Support::No)
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        Ok(Box::new(CpuStream::new(*self)))
    }

    fn free_memory(&self) -> Result<Option<u64>> {
        let (total, free) = memory();
        Ok((total > 0).then_some(free))
    }

    fn can_use(&self, foreign: &BufferType) -> bool {
        foreign.info().is_host
    }

    fn scratch_size(&self, node: &Node) -> usize {
        ops::scratch_size(&self.tier.kernels, node).total(self.max_threads)
    }
}
