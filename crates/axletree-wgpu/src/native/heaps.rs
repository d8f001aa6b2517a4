//! The Vulkan heaps that tensors can use. wgpu allocates only from the first that is on the device, which on an
//! integrated GPU may be a small part of its memory.

use ash::{ext, vk};
use wgpu::hal::{self, api::Vulkan};

use super::{OURS, TENSORS, has, raw};

/// A card's heap of this size or less is the window through which the host sees the others.
const WINDOW: u64 = 256 << 20;

fn suits(heap: &vk::MemoryHeap, is_integrated: bool) -> bool {
    is_integrated || (heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL) && heap.size > WINDOW)
}

/// The device's memory, and the indices of the heaps that suit tensors.
fn heaps(adapter: &hal::vulkan::Adapter) -> (vk::PhysicalDeviceMemoryProperties, Vec<usize>) {
    let instance = adapter.shared_instance().raw_instance();
    // SAFETY: it only asks.
    let memory = unsafe { instance.get_physical_device_memory_properties(adapter.raw_physical_device()) };
    let kind = adapter.physical_device_capabilities().properties().device_type;
    let is_integrated = kind == vk::PhysicalDeviceType::INTEGRATED_GPU;
    let suitable =
        (0..memory.memory_heap_count as usize).filter(|&heap| suits(&memory.memory_heaps[heap], is_integrated));
    (memory, suitable.collect())
}

/// The size of those heaps together, and what the driver says is left of them.
pub(super) fn measure(adapter: &hal::vulkan::Adapter) -> (u64, Option<u64>) {
    let (memory, suitable) = heaps(adapter);
    let size = |&heap: &usize| memory.memory_heaps[heap].size;
    let free = has(adapter, ext::memory_budget::NAME).then(|| {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        let instance = adapter.shared_instance().raw_instance();
        // SAFETY: the device has the extension.
        unsafe { instance.get_physical_device_memory_properties2(adapter.raw_physical_device(), &mut properties) };
        // Some drivers give a budget beyond the heap.
        let left = |heap: &usize| budget.heap_budget[*heap].min(size(heap)).saturating_sub(budget.heap_usage[*heap]);
        suitable.iter().map(left).sum()
    });
    (suitable.iter().map(size).sum(), free)
}

/// A buffer for tensors from any suitable heap that has room. Its contents are undefined.
pub(crate) fn spill(
    adapter: &wgpu::Adapter,
    device: &wgpu::Device,
    descriptor: &wgpu::BufferDescriptor,
) -> Option<wgpu::Buffer> {
    use vk::MemoryPropertyFlags as Flags;
    let (memory, suitable) = heaps(&raw(adapter));
    let plain = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
    // SAFETY: the handles are destroyed once: here on failure, or else by wgpu, which takes them over.
    unsafe {
        let own = device.as_hal::<Vulkan>().expect(OURS).raw_device().clone();
        let buffer =
            own.create_buffer(&vk::BufferCreateInfo::default().size(descriptor.size).usage(TENSORS), None).ok()?;
        let needs = own.get_buffer_memory_requirements(buffer);
        // Drivers list the faster types first.
        let mut types = memory.memory_types_as_slice().iter().zip(0..).filter(|(kind, index)| {
            let heap = kind.heap_index as usize;
            needs.memory_type_bits >> index & 1 == 1
                && plain.contains(kind.property_flags)
                && suitable.contains(&heap)
                && needs.size <= memory.memory_heaps[heap].size
        });
        let bound = types.find_map(|(_, index)| {
            let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index);
            let block = own.allocate_memory(&info, None).ok()?;
            own.bind_buffer_memory(buffer, block, 0).inspect_err(|_| own.free_memory(block, None)).ok().map(|()| block)
        });
        let Some(block) = bound else {
            own.destroy_buffer(buffer, None);
            return None;
        };
        let buffer = hal::vulkan::Buffer::from_raw_managed(buffer, block, 0, needs.size);
        Some(device.create_buffer_from_hal::<Vulkan>(buffer, descriptor))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_integrated_gpu_uses_every_heap_and_a_card_only_its_own_memory() {
        let heap = |size, flags| vk::MemoryHeap { size, flags };
        let local = vk::MemoryHeapFlags::DEVICE_LOCAL;
        let heaps = [heap(2 << 30, local), heap(16 << 30, vk::MemoryHeapFlags::empty()), heap(256 << 20, local)];
        assert_eq!(heaps.map(|heap| suits(&heap, true)), [true; 3]);
        assert_eq!(heaps.map(|heap| suits(&heap, false)), [true, false, false]);
    }
}
