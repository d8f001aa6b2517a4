//! A GPU as the core sees it, and the self-test that it must pass.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axletree_conformance::self_test_cases;
use axletree_core::{Device, DeviceInfo, Error, ErrorKind, Node, Op, Result, Support, backend};

use crate::card::{Abilities, Matrices};
use crate::context::Gpu;
use crate::memory::{Allocation, Memory};
use crate::settings::DISABLE_VARIABLE;
use crate::stream::WgpuStream;
use crate::{Storage, lock, lower, native};

/// From this many tokens, a matmul is worth uploading the host's weights for.
const OFFLOAD_TOKENS: usize = 256;
/// Likewise for experts: the tokens in all, and the rows for each expert on average.
const OFFLOAD_EXPERT_TOKENS: usize = 32;
const OFFLOAD_EXPERT_ROWS: usize = 8;

// Conformance cases, beyond the common self-test, that reach the fused, split and cooperative kernels.
const FUSED_CASES: [&str; 2] = ["chain/layer/Q4_K/Reused/1", "attention/F16/head_64/1_tokens/2051_cells"];
const MATRIX_CASES: [&str; 2] = ["matmul/Q4_K/Weights/512x37x70", "attention/F16/head_64/17_tokens"];

/// One Metal or Vulkan device. Reach it through [`Device::downcast`].
pub struct WgpuDevice {
    name: String,
    pub(crate) gpu: Arc<Gpu>,
    /// How many virtual devices share the GPU's memory.
    sharers: u64,
    /// What the self-test is trying, if this device is its own.
    on_trial: Option<Abilities>,
    capture: Arc<Mutex<Option<PathBuf>>>,
}

impl WgpuDevice {
    pub(crate) fn new(name: String, gpu: Arc<Gpu>, sharers: u64) -> WgpuDevice {
        WgpuDevice { name, gpu, sharers, on_trial: None, capture: Arc::default() }
    }

    /// Whether it has the features of Apple's GPU family `n`: 7 is the M1's, and 9 the M3's. False on Vulkan.
    pub fn supports_family(&self, n: u32) -> bool {
        native::supports_family(&self.gpu.card.adapter, n)
    }

    /// Records the device's next run in a new `.gputrace` file, for Xcode.
    ///
    /// Only Metal can, and only in a program started with `MTL_CAPTURE_ENABLED=1`.
    pub fn capture_next(&self, path: impl Into<PathBuf>) -> Result<()> {
        let path = path.into();
        let refuse = |kind, cause: &dyn std::fmt::Display| {
            Err(Error::new(kind, format_args!("{} cannot be captured to {}: {cause}", self.name, path.display())))
        };
        if path.extension().is_none_or(|extension| extension != "gputrace") {
            return refuse(ErrorKind::InvalidInput, &"the name must end in .gputrace");
        }
        if path.exists() {
            return refuse(ErrorKind::InvalidInput, &"it exists; remove it or choose another name");
        }
        if let Err(cause) = native::Capture::check() {
            return refuse(ErrorKind::Unsupported, &cause);
        }
        *lock(&self.capture) = Some(path);
        Ok(())
    }

    /// Measures the bytes read plus the bytes written in a second of copying within its memory, which bounds what any
    /// kernel can reach.
    pub fn copy_bytes_per_second(&self) -> Result<f64> {
        const COPIES: usize = 8;
        let context = self.gpu.context()?;
        // Far beyond any cache, where there is room.
        let bytes = ((context.free_memory() / 4).min(512 << 20) as usize).min(context.card.max_buffer) / 16 * 16;
        let (from, to) = (Allocation::private(&context, bytes)?, Allocation::private(&context, bytes)?);
        let round = || {
            let began = Instant::now();
            context.wait(&context.submit(|encoder| {
                (0..COPIES).for_each(|_| encoder.copy_buffer_to_buffer(&from.buffer, 0, &to.buffer, 0, bytes as u64));
            })?)?;
            Ok((2 * COPIES) as f64 * bytes as f64 / began.elapsed().as_secs_f64())
        };
        // The first round also zeroes the buffers and wakes the GPU.
        round().and_then(|_| round())
    }

    pub(crate) fn abilities(&self) -> Result<Abilities> {
        if let Some(abilities) = self.on_trial {
            return Ok(abilities);
        }
        let mut proven = lock(&self.gpu.proven);
        Ok(match *proven {
            Some(abilities) => abilities,
            None => *proven.insert(self.self_test()?),
        })
    }

    /// Finds the most hardware with which the kernels are right.
    fn self_test(&self) -> Result<Abilities> {
        // A failure to open has a remedy of its own, which a failed case would hide.
        self.gpu.context()?;
        let offered = self.gpu.card.offered;
        let basics = |subgroups, integer_dots| {
            let abilities = Abilities { subgroups, integer_dots, matrices: None };
            let device = self.trying(abilities)?;
            axletree_conformance::self_test(&device)?;
            self_test_cases(&device, &FUSED_CASES).map(|()| abilities)
        };
        let do_without = |part: &str, error: &Error| {
            let name = &self.name;
            tracing::warn!(
                "{name} does without {part}, so it is slower: {error}; {DISABLE_VARIABLE}={part} skips this test"
            );
        };
        let mut outcome = basics(offered.subgroups, offered.integer_dots);
        let lesser = [
            (offered.integer_dots, "integer_dots", offered.subgroups, false),
            (offered.subgroups, "subgroups", false, offered.integer_dots),
            (offered.subgroups && offered.integer_dots, "subgroups,integer_dots", false, false),
        ];
        for (_, part, subgroups, integer_dots) in lesser.into_iter().filter(|attempt| attempt.0) {
            outcome = outcome.or_else(|error| basics(subgroups, integer_dots).inspect(|_| do_without(part, &error)));
        }
        let plain = outcome?;
        let full = Abilities { matrices: offered.matrices.filter(|_| plain.subgroups), ..plain };
        if full.matrices.is_some()
            && let Err(error) = self_test_cases(&self.trying(full)?, &MATRIX_CASES)
        {
            do_without("matrices", &error);
            return Ok(plain);
        }
        Ok(full)
    }

    pub(crate) fn trying(&self, abilities: Abilities) -> Result<Device> {
        let device = WgpuDevice::new(self.name.clone(), self.gpu.clone(), self.sharers);
        Device::new(native::NAME, Arc::new(WgpuDevice { on_trial: Some(abilities), ..device }))
    }
}

fn is_worth_uploading(node: &Node) -> bool {
    let (experts, output) = (node.inputs()[0].layout.shape()[2], &node.output().layout);
    match node.op() {
        Op::MatMul => output.rows() >= OFFLOAD_TOKENS,
        Op::MatMulId => output.shape()[2] >= OFFLOAD_EXPERT_TOKENS && output.rows() >= OFFLOAD_EXPERT_ROWS * experts,
        _ => false,
    }
}

// SAFETY: lowering keeps every address inside an operand whose layout the core has checked, and kernels check each
// index that comes from data. It uses no other owner's memory.
unsafe impl backend::Device for WgpuDevice {
    fn info(&self) -> DeviceInfo {
        let card = &self.gpu.card;
        let mut info = DeviceInfo::new(&self.name, card.kind());
        info.description = card.info.name.clone();
        info.physical_id = match native::IS_METAL {
            true => Some(format!("metal:{}", self.gpu.index)),
            false => Some(card.info.device_pci_bus_id.clone()).filter(|address| !address.is_empty()),
        };
        info.total_memory = Some(card.facts.total_memory / self.sharers);
        info.asynchronous = true;
        let (narrowest, widest) = (card.info.subgroup_min_size, card.info.subgroup_max_size);
        let width = if narrowest == widest { widest.to_string() } else { format!("{narrowest} to {widest}") };
        let features = [
            ("driver", Some(format!("{} {}", card.info.driver, card.info.driver_info).trim().to_owned())),
            ("family", (1..=32).rfind(|&n| self.supports_family(n)).map(|n| format!("Apple{n}"))),
            ("subgroup_size", card.offered.subgroups.then_some(width)),
            ("integer_dots", card.offered.integer_dots.then(|| "yes".into())),
            (
                "matrices",
                card.offered.matrices.map(|Matrices { shape: [m, n, k], .. }| match [m, n] == [k; 2] {
                    true => format!("{m}x{n}"),
                    false => format!("{m}x{n}x{k}"),
                }),
            ),
            ("storage", Storage::offered(&card.facts).first().map(|storage| format!("{storage:?}").to_lowercase())),
        ];
        let known = features.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
        info.features = known.filter(|(_, value)| !value.is_empty()).collect();
        info
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        // The self-test judges kernels, which are the same for every kind of memory.
        let kinds = if self.on_trial.is_some() { 1 } else { usize::MAX };
        let offered = Storage::offered(&self.gpu.card.facts).iter().take(kinds).enumerate();
        let memories = offered.map(|(index, &storage)| -> Arc<dyn backend::BufferType> {
            let name = if index == 0 { self.name.clone() } else { format!("{}_{storage:?}", self.name) };
            Arc::new(Memory::new(name, storage, self.gpu.clone()))
        });
        memories.collect()
    }

    fn supports(&self, node: &Node) -> Support {
        match lower::refusal(node, self.gpu.card.max_binding) {
            Some(reason) => Support::No(reason),
            None if is_worth_uploading(node) => Support::Offload,
            None => Support::Yes,
        }
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        let abilities = self.abilities()?;
        Ok(Box::new(WgpuStream::new(self.gpu.context()?, abilities, self.capture.clone())?))
    }

    /// The self-test comes first, so that a device that fails is set aside before anything is planned for it.
    fn free_memory(&self) -> Result<Option<u64>> {
        self.abilities()?;
        Ok(Some(self.gpu.context()?.free_memory() / self.sharers))
    }

    fn scratch_size(&self, node: &Node) -> usize {
        lower::scratch_size(node)
    }
}

impl std::fmt::Debug for WgpuDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "WgpuDevice({})", self.name)
    }
}
