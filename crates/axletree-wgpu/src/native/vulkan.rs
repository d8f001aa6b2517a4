//! The bare Vulkan calls. metal.rs has the same items.

mod drivers;
mod heaps;
mod reshape;

use std::path::Path;
use std::sync::Arc;

use ash::{ext, google, khr, vk};
use axletree_core::{Error, ErrorKind, HostMemory, Result};
use wgpu::hal::{self, api::Vulkan};

pub(crate) use self::heaps::spill;
#[cfg(test)]
pub(crate) use self::reshape::reshaped;
pub(crate) use self::reshape::reshaped_module;
use crate::card::Facts;

pub(crate) const NAME: &str = "Vulkan";
pub(crate) const IS_METAL: bool = false;

/// The smallest page of any system. A driver that wants larger ones could be handed unmapped addresses.
const PAGE: usize = 4096;
const HOST_POINTER: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;
const TENSORS: vk::BufferUsageFlags = vk::BufferUsageFlags::from_raw(
    vk::BufferUsageFlags::STORAGE_BUFFER.as_raw()
        | vk::BufferUsageFlags::TRANSFER_SRC.as_raw()
        | vk::BufferUsageFlags::TRANSFER_DST.as_raw(),
);
const OURS: &str = "the instance has only Vulkan";

pub(crate) fn adapters() -> Result<Vec<wgpu::Adapter>> {
    let descriptor = hal::InstanceDescriptor {
        name: "Axletree",
        flags: wgpu::InstanceFlags::empty(),
        memory_budget_thresholds: Default::default(),
        backend_options: Default::default(),
        telemetry: None,
        display: None,
    };
    // With the extensions for windows, Mesa's layers connect to the display, and complain where there is none.
    let headless = |arguments: hal::vulkan::CreateInstanceCallbackArgs| {
        arguments.extensions.retain(|&name| name == khr::get_physical_device_properties2::NAME);
    };
    // SAFETY: no surface is ever made, so nothing uses the extensions that are left out.
    let instance = unsafe { hal::vulkan::Instance::init_with_callback(&descriptor, Some(Box::new(headless))) };
    let instance = instance.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        Error::new(ErrorKind::NotFound, format_args!("no Vulkan driver can be used ({cause}); install your GPU's"))
    })?;
    // SAFETY: the instance was made just now.
    let instance = unsafe { wgpu::Instance::from_hal::<Vulkan>(instance) };
    Ok(pollster::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN)))
}

fn raw(adapter: &wgpu::Adapter) -> impl std::ops::Deref<Target = hal::vulkan::Adapter> {
    // SAFETY: nothing is destroyed through it.
    unsafe { adapter.as_hal::<Vulkan>() }.expect(OURS)
}

fn api_version(adapter: &hal::vulkan::Adapter) -> u32 {
    let device = adapter.physical_device_capabilities().properties().api_version;
    device.min(adapter.shared_instance().instance_api_version())
}

/// Whether there is this extension, and the Vulkan 1.1 that asking about it takes.
fn has(adapter: &hal::vulkan::Adapter, extension: &std::ffi::CStr) -> bool {
    api_version(adapter) >= vk::API_VERSION_1_1 && adapter.physical_device_capabilities().supports_extension(extension)
}

/// An extension's properties, or zeros if the device lacks it.
fn properties<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(
    adapter: &hal::vulkan::Adapter,
    extension: &std::ffi::CStr,
) -> T {
    let mut own = T::default();
    if has(adapter, extension) {
        let (instance, mut all) =
            (adapter.shared_instance().raw_instance(), vk::PhysicalDeviceProperties2::default().push_next(&mut own));
        // SAFETY: the device has the extension.
        unsafe { instance.get_physical_device_properties2(adapter.raw_physical_device(), &mut all) };
    }
    own
}

pub(crate) fn facts(adapter: &wgpu::Adapter) -> Facts {
    let (info, adapter) = (adapter.get_info(), raw(adapter));
    let driver = drivers::Driver::of(&adapter, &info);
    let host: vk::PhysicalDeviceExternalMemoryHostPropertiesEXT = properties(&adapter, ext::external_memory_host::NAME);
    // Even an integrated GPU may read the host's cached pages more slowly than its own.
    Facts {
        total_memory: heaps::measure(&adapter).0,
        unified: false,
        page: (1..=PAGE as u64).contains(&host.min_imported_host_pointer_alignment).then_some(PAGE),
        integer_dots: driver.gains_by_integer_dots(),
        trusts_matrices: driver.gains_by_matrices(),
        reshapes_matrices: api_version(&adapter) >= vk::API_VERSION_1_3,
    }
}

pub(crate) fn free_memory(adapter: &wgpu::Adapter) -> Option<u64> {
    heaps::measure(&raw(adapter)).1
}

pub(crate) fn supports_family(_: &wgpu::Adapter, _: u32) -> bool {
    false
}

pub(crate) fn open(
    adapter: &wgpu::Adapter,
    wanted: &wgpu::DeviceDescriptor,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    let import = facts(adapter).page.map(|_| ext::external_memory_host::NAME);
    let extend = Box::new(move |arguments: hal::vulkan::CreateDeviceCallbackArgs| {
        // These depend on the instance's extensions for windows.
        let windows = [
            khr::swapchain::NAME,
            khr::swapchain_mutable_format::NAME,
            khr::incremental_present::NAME,
            google::display_timing::NAME,
        ];
        arguments.extensions.retain(|name| !windows.contains(name));
        arguments.extensions.extend(import);
    });
    let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = wanted;
    // SAFETY: the adapter has reported the features, limits and extension, and the device goes back to it.
    unsafe {
        let device = raw(adapter).open_with_callback(*required_features, required_limits, memory_hints, Some(extend));
        adapter
            .create_device_from_hal(device.map_err(|error| error.to_string())?, wanted)
            .map_err(|error| error.to_string())
    }
}

/// # Safety
/// `start` and the size are whole pages, which stay mapped while `owner` lives.
pub(crate) unsafe fn wrap(
    device: &wgpu::Device,
    start: *mut u8,
    descriptor: &wgpu::BufferDescriptor,
    owner: Arc<HostMemory>,
) -> Result<wgpu::Buffer, String> {
    // SAFETY: the caller vouches for the pages. The handles are destroyed once: here on failure, or else by the
    // callback, which wgpu runs when the GPU is done with the buffer and before it destroys the device.
    unsafe {
        let (instance, raw) = {
            let device = device.as_hal::<Vulkan>().expect(OURS);
            (device.shared_instance().raw_instance().clone(), device.raw_device().clone())
        };
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_POINTER);
        let info = vk::BufferCreateInfo::default().size(descriptor.size).usage(TENSORS).push_next(&mut external);
        let buffer = raw.create_buffer(&info, None).map_err(|error| error.to_string())?;
        let physical = device.as_hal::<Vulkan>().expect(OURS).raw_physical_device();
        let memory = import(&instance, physical, &raw, buffer, start, descriptor.size).map_err(|error| {
            raw.destroy_buffer(buffer, None);
            error.to_string()
        })?;
        let release = Box::new(move || {
            raw.destroy_buffer(buffer, None);
            raw.free_memory(memory, None);
            drop(owner);
        });
        Ok(device.create_buffer_from_hal::<Vulkan>(
            hal::vulkan::Buffer::from_raw_externally_owned(buffer, release),
            descriptor,
        ))
    }
}

/// Binds the buffer to the pages.
unsafe fn import(
    instance: &ash::Instance,
    physical: vk::PhysicalDevice,
    device: &ash::Device,
    buffer: vk::Buffer,
    start: *mut u8,
    size: u64,
) -> Result<vk::DeviceMemory, vk::Result> {
    // SAFETY: as for `wrap`.
    unsafe {
        let mut allowed = vk::MemoryHostPointerPropertiesEXT::default();
        let ask = ext::external_memory_host::Device::new(instance, device).fp().get_memory_host_pointer_properties_ext;
        ask(device.handle(), HOST_POINTER, start.cast(), &mut allowed).result()?;
        let (needs, types) =
            (device.get_buffer_memory_requirements(buffer), instance.get_physical_device_memory_properties(physical));
        let suitable = (0..types.memory_type_count).find(|&index| {
            (allowed.memory_type_bits & needs.memory_type_bits) >> index & 1 == 1
                && types.memory_types[index as usize].property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT)
        });
        let index = suitable.filter(|_| needs.size <= size).ok_or(vk::Result::ERROR_INVALID_EXTERNAL_HANDLE)?;
        let mut pages =
            vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST_POINTER).host_pointer(start.cast());
        let info =
            vk::MemoryAllocateInfo::default().allocation_size(size).memory_type_index(index).push_next(&mut pages);
        let memory = device.allocate_memory(&info, None)?;
        device.bind_buffer_memory(buffer, memory, 0).inspect_err(|_| device.free_memory(memory, None)).map(|()| memory)
    }
}

/// Vulkan's memory is always resident.
pub(crate) struct Residency;

impl Residency {
    pub(crate) fn new(_: &wgpu::Device, _: &wgpu::Queue) -> Residency {
        Residency
    }

    pub(crate) fn renew(&self) {}

    pub(crate) fn add(&self, _: &wgpu::Buffer) {}

    pub(crate) fn remove(&self, _: &wgpu::Buffer) {}
}

/// The command buffer before a fence. It makes what kernels wrote in wrapped memory visible to the host.
#[derive(Default)]
pub(crate) struct Seal(());

impl Seal {
    pub(crate) fn record(&mut self, device: &wgpu::Device, encoder: &mut wgpu::CommandEncoder) {
        let barrier = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::MEMORY_WRITE)
            .dst_access_mask(vk::AccessFlags::HOST_READ | vk::AccessFlags::HOST_WRITE);
        let (from, to) = (vk::PipelineStageFlags::ALL_COMMANDS, vk::PipelineStageFlags::HOST);
        // SAFETY: the encoder is open, and a barrier changes no state that wgpu tracks.
        unsafe {
            let device = device.as_hal::<Vulkan>().expect(OURS).raw_device().clone();
            encoder.as_hal_mut::<Vulkan, _, _>(|encoder| {
                if let Some(encoder) = encoder {
                    device.cmd_pipeline_barrier(
                        encoder.raw_handle(),
                        from,
                        to,
                        Default::default(),
                        &[barrier],
                        &[],
                        &[],
                    );
                }
            });
        }
    }

    /// Vulkan reports a failure as the loss of the device.
    pub(crate) fn failure(&self) -> Option<String> {
        None
    }
}

pub(crate) enum Capture {}

impl Capture {
    const ONLY_METAL: &str = "only Metal writes traces; on Vulkan, use your GPU maker's profiler";

    pub(crate) fn check() -> Result<(), String> {
        Err(Capture::ONLY_METAL.into())
    }

    pub(crate) fn start(_: &wgpu::Device, _: &Path) -> Result<Capture, String> {
        Err(Capture::ONLY_METAL.into())
    }
}
