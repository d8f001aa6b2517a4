//! Gives kernels matrices that are not square, such as Intel's. naga can hold and write them, but WGSL cannot spell them.

use wgpu::naga::back::spv;
use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};
use wgpu::naga::{self, CooperativeRole, CooperativeSize, Expression, TypeInner};

/// The rows and columns of a matrix with this role.
fn sizes(role: CooperativeRole, [m, n, k]: [u32; 3]) -> (CooperativeSize, CooperativeSize) {
    let size = |len| if len == 8 { CooperativeSize::Eight } else { CooperativeSize::Sixteen };
    match role {
        CooperativeRole::A => (size(m), size(k)),
        CooperativeRole::B => (size(k), size(n)),
        CooperativeRole::C => (size(m), size(n)),
    }
}

/// The kernel as SPIR-V, with every matrix in its role's part of this shape.
pub(crate) fn reshaped(source: &str, shape: [u32; 3]) -> Result<Vec<u32>, String> {
    let mut module = naga::front::wgsl::parse_str(source).map_err(|error| error.to_string())?;
    for (handle, mut own) in module.types.iter().map(|(handle, own)| (handle, own.clone())).collect::<Vec<_>>() {
        if let TypeInner::CooperativeMatrix { rows, columns, role, .. } = &mut own.inner
            && (*rows, *columns) != sizes(*role, shape)
        {
            (*rows, *columns) = sizes(*role, shape);
            module.types.replace(handle, own);
        }
    }
    for (_, expression) in module.functions.iter_mut().flat_map(|(_, function)| function.expressions.iter_mut()) {
        if let Expression::CooperativeLoad { rows, columns, role, .. } = expression {
            (*rows, *columns) = sizes(*role, shape);
        }
    }
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let options = spv::Options {
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        use_storage_input_output_16: false,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..Default::default()
    };
    spv::write_vec(&module, &info.map_err(|error| error.to_string())?, &options, None)
        .map_err(|error| error.to_string())
}

/// # Safety
/// The kernel stays inside its operands, and the device has Vulkan 1.3 and matrices of this shape.
pub(crate) unsafe fn reshaped_module(
    device: &wgpu::Device,
    source: &str,
    shape: [u32; 3],
    workers: u32,
) -> Result<wgpu::ShaderModule, String> {
    let main = wgpu::PassthroughShaderEntryPoint { name: "main".into(), workgroup_size: (workers, 1, 1) };
    let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
        entry_points: vec![main].into(),
        spirv: Some(reshaped(source, shape)?.into()),
        ..Default::default()
    };
    // SAFETY: naga has validated it, and the caller vouches for the rest.
    Ok(unsafe { device.create_shader_module_passthrough(descriptor) })
}
