//! What is known of a GPU before it is opened.

use axletree_core::{DeviceKind, Error, ErrorKind, Result};
use wgpu::{CooperativeScalarType, DeviceType, Features};

use crate::native;
use crate::pace::Pace;
use crate::settings::Settings;

/// Every binding starts at a multiple of this, the most that any driver asks for.
pub(crate) const ALIGNMENT: usize = 256;
/// The largest page of any system that this runs on.
const LARGEST_PAGE: usize = 16 << 10;
/// Kernels address bytes in 32 bits.
const MAX_BINDING: usize = 1 << 31;
const WORKERS: u32 = 256;
const GROUP_MEMORY: u32 = 32 << 10;
const BINDINGS: u32 = 16;

/// What only the driver's own interface tells.
pub(crate) struct Facts {
    /// Metal's recommended working set, or the Vulkan heaps that tensors can use.
    pub(crate) total_memory: u64,
    /// Whether kernels read host memory as fast as their own.
    pub(crate) unified: bool,
    /// The unit in which host memory can be wrapped, if it can be.
    pub(crate) page: Option<usize>,
    /// Whether it multiplies four pairs of bytes in one instruction, and gains by it.
    pub(crate) integer_dots: bool,
    /// Whether the matrices that it reports are real hardware, and faster than plain arithmetic.
    pub(crate) trusts_matrices: bool,
    /// Whether kernels can be given matrices that are not square.
    pub(crate) reshapes_matrices: bool,
}

/// The optional hardware that kernels may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Abilities {
    pub(crate) subgroups: bool,
    pub(crate) integer_dots: bool,
    pub(crate) matrices: Option<Matrices>,
}

/// Cooperative matrices of F16 values with F32 sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrices {
    /// `[m, n, k]`, for a product of `m` by `k` and `k` by `n`.
    pub(crate) shape: [u32; 3],
    /// WGSL spells only square matrices. Any other shape is put in after parsing.
    pub(crate) side: u32,
    /// Enough for four of the widest subgroups.
    pub(crate) workers: u32,
}

impl Matrices {
    /// The best of these shapes that kernels can use: a square one if possible, and then the largest.
    pub(crate) fn choose(
        shapes: impl Iterator<Item = [u32; 3]>,
        widest_subgroup: u32,
        reshapes: bool,
    ) -> Option<Matrices> {
        let workers = (4 * widest_subgroup).max(WORKERS / 2);
        let usable = shapes
            .filter(|shape| workers <= WORKERS && shape.iter().all(|len| [8, 16].contains(len)))
            .map(|shape| Matrices { shape, side: shape[0], workers })
            .filter(|matrices| reshapes || !matrices.is_reshaped());
        usable.max_by_key(|matrices| (!matrices.is_reshaped(), matrices.shape.iter().product::<u32>()))
    }

    pub(crate) fn is_reshaped(&self) -> bool {
        self.shape != [self.side; 3]
    }
}

pub(crate) struct Card {
    pub(crate) adapter: wgpu::Adapter,
    pub(crate) info: wgpu::AdapterInfo,
    pub(crate) facts: Facts,
    pub(crate) max_buffer: usize,
    pub(crate) max_binding: usize,
    pub(crate) pace: Pace,
    /// Before the self-test has had its say.
    pub(crate) offered: Abilities,
    pub(crate) fuses: bool,
    pub(crate) maps_models: bool,
}

impl Card {
    pub(crate) fn new(adapter: wgpu::Adapter, settings: &Settings) -> Result<Card> {
        let (info, limits) = (adapter.get_info(), adapter.limits());
        let needs = [
            ("threads in a group", limits.max_compute_invocations_per_workgroup, WORKERS),
            ("bytes of group memory", limits.max_compute_workgroup_storage_size, GROUP_MEMORY),
            ("buffers in a kernel", limits.max_storage_buffers_per_shader_stage, BINDINGS),
        ];
        if let Some((what, has, needed)) = needs.into_iter().find(|(_, has, needed)| has < needed) {
            let message = format_args!("{} allows {has} {what}, and the kernels need {needed}", info.name);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let whole_pages = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX) / LARGEST_PAGE * LARGEST_PAGE;
        let subgroups = adapter.features().contains(Features::SUBGROUP) && !settings.no_subgroups;
        let facts = native::facts(&adapter);
        let matrices = matrices(&adapter, &info, &facts).filter(|_| subgroups && !settings.no_matrices);
        let integer_dots = facts.integer_dots && !settings.no_integer_dots;
        let card = Card {
            facts,
            pace: Pace::of(info.device_type == DeviceType::DiscreteGpu, matrices.is_some()),
            max_buffer: whole_pages(limits.max_buffer_size),
            max_binding: whole_pages(limits.max_storage_buffer_binding_size).min(MAX_BINDING),
            offered: Abilities { subgroups, integer_dots, matrices },
            fuses: !settings.no_fusion,
            maps_models: !settings.no_mapping,
            adapter,
            info,
        };
        #[cfg(test)]
        let card = settings.disguise.apply(card);
        Ok(card)
    }

    pub(crate) fn kind(&self) -> DeviceKind {
        match self.info.device_type {
            DeviceType::Cpu => DeviceKind::Software,
            DeviceType::IntegratedGpu => DeviceKind::IntegratedGpu,
            _ => DeviceKind::Gpu,
        }
    }

    pub(crate) fn features(&self) -> Features {
        let mut features = Features::empty();
        features.set(Features::SUBGROUP, self.offered.subgroups);
        features.set(MATRIX_FEATURES, self.offered.matrices.is_some());
        features.set(Features::PASSTHROUGH_SHADERS, self.offered.matrices.is_some_and(|own| own.is_reshaped()));
        features
    }
}

const MATRIX_FEATURES: Features = Features::SHADER_F16.union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);

fn matrices(adapter: &wgpu::Adapter, info: &wgpu::AdapterInfo, facts: &Facts) -> Option<Matrices> {
    let shapes = (adapter.cooperative_matrix_properties().into_iter())
        .filter(|shape| (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32))
        .map(|shape| [shape.m_size, shape.n_size, shape.k_size]);
    // wgpu reports up to 64 for every Metal device, but Apple's own have 32.
    let widest_subgroup = if native::IS_METAL { 32 } else { info.subgroup_max_size };
    Matrices::choose(shapes, widest_subgroup, facts.reshapes_matrices)
        .filter(|_| facts.trusts_matrices && adapter.features().contains(MATRIX_FEATURES))
}
