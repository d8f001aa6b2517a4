//! What can be checked of kernels without running them: their translation for other GPUs, and their group memory.

use axletree_core::{DType, Device};
use naga::back::msl;
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use super::context;
use crate::card::Matrices;
use crate::kernel::{Kernel, Role, Template};
use crate::lock;

const APPLE: Matrices = Matrices { shape: [8; 3], side: 8, workers: 128 };

/// The most bytes that any of a template's kernels takes. A core has 64 KiB or so for all its groups.
fn most_group_memory(template: Template) -> u32 {
    use Template::*;
    match template {
        AttentionMatrices => 18_440,
        Tiles => 16_384,
        Matrices => 14_596,
        Attention => 11_264,
        Matvec => 11_264,
        Route => 8_200,
        Norm | SetRows | Softmax | SumRows => 4_096,
        CumSum | Heads | Recurrence => 1_024,
        _ => 0,
    }
}

pub(super) fn compiled(device: &Device) -> Vec<Kernel> {
    lock(&context(device).pipelines).keys().cloned().collect()
}

fn validated(kernel: &Kernel) -> (naga::Module, ModuleInfo) {
    let source = kernel.source().unwrap();
    let module =
        naga::front::wgsl::parse_str(&source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    (module, info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&source))))
}

/// The kernel that takes this one's place where there are these matrices, if one does.
fn with_matrices(kernel: &Kernel, matrices: Matrices) -> Option<Kernel> {
    let mut rounded =
        kernel.slots.iter().filter(|slot| slot.role == Role::Runs && ["w", "k", "v"].contains(&slot.name));
    let (template, constants) = match kernel.template {
        _ if !kernel.subgroups || rounded.any(|slot| [DType::F32, DType::BF16].contains(&slot.dtype)) => return None,
        Template::Tiles | Template::Matrices => (Template::Matrices, kernel.constants.clone()),
        Template::Attention | Template::AttentionMatrices => (Template::AttentionMatrices, vec![("slice", 256)]),
        _ => return None,
    };
    Some(Kernel { template, constants, workers: matrices.workers, matrices: Some(matrices), ..kernel.clone() })
}

/// Translates, as wgpu does on a Mac, every kernel that the device has compiled and each one's form for matrices.
pub(super) fn assert_translate(device: &Device) {
    let mut kernels = compiled(device);
    kernels.extend(kernels.iter().filter_map(|kernel| with_matrices(kernel, APPLE)).collect::<Vec<_>>());
    let options = msl::Options {
        lang_version: (2, 3),
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    for kernel in &kernels {
        let (module, info) = validated(kernel);
        let (text, translation) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(matches!(translation.entry_point_names[..], [Ok(_)]) && text.contains("kernel void"), "{kernel:?}");
        assert_eq!(text.contains("simdgroup_multiply_accumulate"), kernel.matrices.is_some());
        assert!(kernel.subgroups || !text.contains("simd_"));

        let shared = module.global_variables.iter().filter(|(handle, variable)| {
            variable.space == naga::AddressSpace::WorkGroup && !info.get_entry_point(0)[*handle].is_empty()
        });
        let bytes: u32 = shared.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx())).sum();
        assert!(bytes <= most_group_memory(kernel.template), "{bytes} bytes for {kernel:?}");
    }
    println!("{} kernels translated", kernels.len());
}

pub(super) fn assert_every_template_ran(device: &Device) {
    let kernels = compiled(device);
    for template in Template::ALL.iter().filter(|own| ![Template::Matrices, Template::AttentionMatrices].contains(own))
    {
        assert!(kernels.iter().any(|kernel| kernel.template == *template), "no case used {template:?}");
    }
}

/// lavapipe has only matrices of 8 by 8, so Khronos's validator judges those of AMD's, NVIDIA's and Intel's GPUs.
#[cfg(not(target_vendor = "apple"))]
pub(super) fn assert_valid_with_other_shapes(device: &Device) {
    let Some(tools) = super::tools("AXLETREE_VULKAN_TOOLS", "scripts/install-vulkan-tools") else { return };
    let (kernels, file) = (compiled(device), tempfile::NamedTempFile::new().unwrap());
    for template in [Template::Matrices, Template::AttentionMatrices] {
        let kernel = kernels.iter().find(|kernel| kernel.template == template).unwrap();
        for (shape, widest_subgroup) in [([16; 3], 64), ([8, 16, 16], 32), ([8, 8, 16], 32), ([16, 8, 16], 32)] {
            let matrices = Matrices::choose([shape].into_iter(), widest_subgroup, true).unwrap();
            let words = crate::native::reshaped(&with_matrices(kernel, matrices).unwrap().source().unwrap(), shape);
            std::fs::write(&file, bytemuck::cast_slice(&words.unwrap())).unwrap();
            // The rules for Vulkan would stop at the stride that naga gives arrays in group memory.
            let mut validator = std::process::Command::new(tools.join("bin/spirv-val"));
            let output = validator.args(["--target-env", "spv1.6"]).arg(file.path()).output().unwrap();
            assert!(output.status.success(), "{template:?}, {shape:?}: {}", String::from_utf8_lossy(&output.stderr));
        }
    }
}

#[test]
fn square_matrices_are_preferred_and_others_are_taken_only_where_they_can_be_compiled() {
    let choose = |shapes: &[[u32; 3]], widest, reshapes| {
        Matrices::choose(shapes.iter().copied(), widest, reshapes).map(|matrices| (matrices.shape, matrices.workers))
    };
    assert_eq!(choose(&[[16, 8, 16], [16; 3], [8; 3]], 64, true), Some(([16; 3], 256)));
    assert_eq!(choose(&[[8, 8, 16], [8, 16, 16]], 32, true), Some(([8, 16, 16], 128)));
    assert_eq!(choose(&[[8, 16, 16]], 32, false), None);
    assert_eq!(choose(&[[16; 3]], 128, true), None);
}
