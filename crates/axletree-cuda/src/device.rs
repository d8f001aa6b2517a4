//! A GPU as the core sees it, and the self-test that it must pass.

use std::sync::{Arc, Mutex};

use axletree_conformance::self_test_cases;
use axletree_core::{Device, DeviceInfo, DeviceKind, Node, Op, Result, Support, backend};

use crate::blas::Blas;
use crate::engine::Engine;
use crate::gpu::Gpu;
use crate::lower::{self, Abilities};
use crate::memory::DeviceMemory;
use crate::pinned::PinnedMemory;
use crate::stream::CudaStream;
use crate::{Pinned, Rates, lock, measure};

/// From this many rows of activations, a matrix of the host's is worth uploading; and worth repacking and uploading.
const UPLOAD_ROWS: usize = 32;
const REPACK_ROWS: usize = 256;
/// The same for the average expert, which is uploaded as it lies, or once the host has unpacked it.
const EXPERT_UPLOAD_ROWS: usize = 8;
const EXPERT_UNPACK_ROWS: usize = 64;

// Conformance cases, beyond the common self-test, that reach each group of kernels.
const PORTABLE_CASES: &[&str] = &["chain/layer/Q8_0/Reused/3", "attention/F16/head_64/5_tokens/1100_cells"];
const BLAS_CASES: &[&str] = &["matmul/F16/Weights/96x37x70", "matmul/BF16/Weights/96x37x70"];
/// AMD's matrix instructions serve only the first two.
const TENSOR_CASES: &[&str] = &[
    "matmul/Q4_K/Weights/512x37x70",
    "matmul/Q6_K/Weights/512x37x17",
    BLAS_CASES[0],
    BLAS_CASES[1],
    "attention/F16/head_64/70_tokens/131_cells",
    "attention/F16/widths_128_and_128/35",
    "attention/Q8_0/latent/11_heads",
];

/// One GPU. Reach it through [`Device::downcast`].
pub struct CudaDevice {
    gpu: Arc<Gpu>,
    /// What has passed the self-test, once it has.
    abilities: Mutex<Option<Abilities>>,
}

impl CudaDevice {
    pub(crate) fn new(gpu: Arc<Gpu>) -> CudaDevice {
        CudaDevice { gpu, abilities: Mutex::default() }
    }

    /// Pins your own bytes. To compute on them as tensors, import them into the device's pinned buffer type instead.
    ///
    /// ```
    /// # fn upload(device: axletree_core::Device, tensor: axletree_core::Tensor) -> axletree_core::Result<()> {
    /// if let Some(card) = device.downcast::<axletree_cuda::CudaDevice>() {
    ///     let bytes = card.pin(vec![0; tensor.layout().size()])?;
    ///     tensor.write(&bytes)?;
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn pin(&self, bytes: Vec<u8>) -> Result<Pinned> {
        Ok(Pinned::new(&self.gpu.context()?, bytes))
    }

    /// Times the card's own copies and the vendor's matmul, which bound what any kernel can reach.
    pub fn measure(&self) -> Result<Rates> {
        measure::rates(&self.gpu.context()?, self.abilities()?.blas)
    }

    pub(crate) fn abilities(&self) -> Result<Abilities> {
        let mut known = lock(&self.abilities);
        Ok(match *known {
            Some(abilities) => abilities,
            None => *known.insert(self.self_test()?),
        })
    }

    fn self_test(&self) -> Result<Abilities> {
        let (card, portable) = (&self.gpu.card, self.trusted(Abilities::default())?);
        // Failures to start have kinds and remedies of their own, which a failed case would hide.
        CudaStream::new(self.gpu.context()?, Abilities::default())?.load_general_kernels()?;
        axletree_conformance::self_test(&portable)
            .and_then(|()| self_test_cases(&portable, PORTABLE_CASES))
            .map_err(|error| error.context(format_args!("the kernels are wrong on {}", card.architecture)))?;
        let tensor_cores = card.tuning.tensor_cores == 1
            && Engine::of(&card.architecture, card.warp_size).is_some()
            && self.optional("tensor_cores", Abilities { tensor_cores: true, blas: false }, TENSOR_CASES)?;
        let blas = card.tuning.blas == 1
            && Blas::is_available(&self.gpu.context()?)
            && self.optional("blas", Abilities { tensor_cores: false, blas: true }, BLAS_CASES)?;
        Ok(Abilities { tensor_cores, blas })
    }

    /// Whether a faster path passes. It is an error only if trying it lost the device.
    fn optional(&self, setting: &str, abilities: Abilities, cases: &[&str]) -> Result<bool> {
        let Err(error) = self_test_cases(&self.trusted(abilities)?, cases) else { return Ok(true) };
        let remedy = format!("AXLETREE_CUDA_TUNE={setting}=0 skips this test");
        self.gpu.context()?.blocking(|_, _| Ok(())).map_err(|lost| lost.context(format_args!("{error} ({remedy})")))?;
        tracing::warn!("{} does without {setting}, so prefill will be slower: {error}; {remedy}", self.gpu.card.name);
        Ok(false)
    }

    /// The same card, taken to have these abilities.
    fn trusted(&self, abilities: Abilities) -> Result<Device> {
        let device = CudaDevice { gpu: self.gpu.clone(), abilities: Mutex::new(Some(abilities)) };
        Device::new(self.gpu.card.vendor().facts().name, Arc::new(device))
    }
}

fn is_worth_borrowing(node: &Node) -> bool {
    let (matrices, result) = (&node.inputs()[0].layout, &node.output().layout);
    match node.op() {
        Op::MatMul => result.rows() >= if matrices.is_weights() { REPACK_ROWS } else { UPLOAD_ROWS },
        Op::MatMulId => {
            let each = if matrices.is_weights() { EXPERT_UNPACK_ROWS } else { EXPERT_UPLOAD_ROWS };
            result.shape()[2] >= UPLOAD_ROWS && result.rows() >= each * matrices.shape()[2]
        }
        _ => false,
    }
}

// SAFETY: `lower` declines what its kernels cannot address, and they work only in `DeviceMemory`.
unsafe impl backend::Device for CudaDevice {
    fn info(&self) -> DeviceInfo {
        let card = &self.gpu.card;
        let mut info =
            DeviceInfo::new(&card.name, if card.integrated { DeviceKind::IntegratedGpu } else { DeviceKind::Gpu });
        info.description = card.description.clone();
        info.physical_id = card.address.clone();
        info.total_memory = Some(card.total_memory as u64);
        info.asynchronous = true;
        let features = [
            ("architecture", card.architecture.clone()),
            ("driver", card.vendor().version_text(card.driver.version)),
            ("multiprocessors", card.multiprocessors.to_string()),
            ("warp_size", card.warp_size.to_string()),
        ];
        info.features = features.map(|(name, value)| (name.into(), value)).into();
        info
    }

    fn buffer_types(&self) -> Vec<Arc<dyn backend::BufferType>> {
        vec![Arc::new(DeviceMemory(self.gpu.clone()))]
    }

    fn supports(&self, node: &Node) -> Support {
        match lower::refusal(&self.gpu.card, node) {
            Some(reason) => Support::No(reason),
            None if is_worth_borrowing(node) => Support::Offload,
            None => Support::Yes,
        }
    }

    fn open(&self) -> Result<Box<dyn backend::Stream>> {
        let abilities = self.abilities()?;
        Ok(Box::new(CudaStream::new(self.gpu.context()?, abilities)?))
    }

    /// The self-test comes first: a card that fails is then set aside before anything is planned for it, and what the
    /// kernels and libraries take is already counted.
    fn free_memory(&self) -> Result<Option<u64>> {
        self.abilities()?;
        self.gpu.context()?.free_memory().map(Some)
    }

    fn pinned_buffer_type(&self) -> Option<Arc<dyn backend::BufferType>> {
        Some(Arc::new(PinnedMemory(self.gpu.clone())))
    }

    fn scratch_size(&self, node: &Node) -> usize {
        lower::scratch_size(&self.gpu.card, node)
    }
}

impl std::fmt::Debug for CudaDevice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "CudaDevice({})", self.gpu.card.name)
    }
}
