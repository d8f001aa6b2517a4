//! The bare Metal calls. vulkan.rs has the same items.

use std::ffi::c_void;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axletree_core::{HostMemory, Result};
use objc2::rc::Retained;
use objc2::runtime::ProtocolObject;
use objc2_foundation::{NSPageSize, NSURL};
use objc2_metal::{MTLAllocation, MTLCaptureDescriptor, MTLCaptureDestination, MTLCaptureManager, MTLCommandBuffer};
use objc2_metal::{
    MTLCommandQueue, MTLDevice, MTLGPUFamily, MTLResidencySet, MTLResidencySetDescriptor, MTLResourceOptions,
};
use wgpu::hal::{self, api::Metal};

use crate::card::Facts;
use crate::heartbeat::Heartbeat;
use crate::lock;

pub(crate) const NAME: &str = "MTL";
pub(crate) const IS_METAL: bool = true;

const OURS: &str = "the instance has only Metal";

pub(crate) fn adapters() -> Result<Vec<wgpu::Adapter>> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::METAL,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    Ok(pollster::block_on(instance.enumerate_adapters(wgpu::Backends::METAL)))
}

fn ask<T>(adapter: &wgpu::Adapter, question: impl FnOnce(&ProtocolObject<dyn MTLDevice>) -> T) -> T {
    // SAFETY: nothing is destroyed through it.
    question(unsafe { adapter.as_hal::<Metal>() }.expect(OURS).raw_device())
}

fn raw(device: &wgpu::Device) -> Retained<ProtocolObject<dyn MTLDevice>> {
    // SAFETY: nothing is destroyed through it.
    unsafe { device.as_hal::<Metal>() }.expect(OURS).raw_device().clone()
}

pub(crate) fn facts(adapter: &wgpu::Adapter) -> Facts {
    ask(adapter, |device| Facts {
        total_memory: match objc2::available!(macos = 10.12, ios = 16.0, tvos = 16.0, visionos = 1.0) {
            true => device.recommendedMaxWorkingSetSize(),
            false => device.maxBufferLength() as u64,
        },
        unified: device.hasUnifiedMemory(),
        page: Some(NSPageSize()),
        // Metal's language has no such instruction.
        integer_dots: false,
        // AMD's and Intel's GPUs in older Macs only imitate matrices.
        trusts_matrices: device.supportsFamily(MTLGPUFamily::Apple7),
        reshapes_matrices: false,
    })
}

pub(crate) fn free_memory(adapter: &wgpu::Adapter) -> Option<u64> {
    Some(facts(adapter).total_memory.saturating_sub(ask(adapter, |device| device.currentAllocatedSize()) as u64))
}

pub(crate) fn supports_family(adapter: &wgpu::Adapter, n: u32) -> bool {
    // Other kinds of family are numbered from 2001.
    (1..1000).contains(&n)
        && ask(adapter, |device| device.supportsFamily(MTLGPUFamily(MTLGPUFamily::Apple1.0 + n as isize - 1)))
}

pub(crate) fn open(
    adapter: &wgpu::Adapter,
    wanted: &wgpu::DeviceDescriptor,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    pollster::block_on(adapter.request_device(wanted)).map_err(|error| error.to_string())
}

/// # Safety
/// `start` and the size are whole pages, which stay mapped while `owner` lives.
pub(crate) unsafe fn wrap(
    device: &wgpu::Device,
    start: *mut u8,
    descriptor: &wgpu::BufferDescriptor,
    owner: Arc<HostMemory>,
) -> Result<wgpu::Buffer, String> {
    // Metal holds the block, and so the owner, for as long as the buffer lives.
    let release = block2::RcBlock::new(move |_: NonNull<c_void>, _: usize| _ = &owner);
    let (start, len) = (NonNull::new(start).ok_or("a null address")?.cast(), descriptor.size as usize);
    // SAFETY: the caller vouches for the pages, and the buffer is this device's and as the descriptor says.
    unsafe {
        let shared = MTLResourceOptions::StorageModeShared;
        let buffer =
            raw(device).newBufferWithBytesNoCopy_length_options_deallocator(start, len, shared, Some(&release));
        let buffer = hal::metal::Device::buffer_from_raw(buffer.ok_or("Metal made no buffer")?);
        Ok(device.create_buffer_from_hal::<Metal>(buffer, descriptor))
    }
}

/// Metal has only one heap.
pub(crate) fn spill(_: &wgpu::Adapter, _: &wgpu::Device, _: &wgpu::BufferDescriptor) -> Option<wgpu::Buffer> {
    None
}

/// # Safety
/// It does nothing, and is unsafe only as Vulkan's is.
pub(crate) unsafe fn reshaped_module(
    _: &wgpu::Device,
    _: &str,
    _: [u32; 3],
    _: u32,
) -> Result<wgpu::ShaderModule, String> {
    Err("Metal has only square matrices".into())
}

/// Residency is requested this often, for this many seconds after each run. The figures and the variable are ggml's.
const REQUESTS_A_SECOND: u32 = 200;
const KEEP_ALIVE_SECONDS: u32 = 180;
const KEEP_ALIVE_VARIABLE: &str = "GGML_METAL_RESIDENCY_KEEP_ALIVE_S";

fn keep_alive_seconds() -> u32 {
    let Ok(text) = std::env::var(KEEP_ALIVE_VARIABLE) else { return KEEP_ALIVE_SECONDS };
    text.trim().parse().ok().filter(|&seconds| seconds > 0).unwrap_or_else(|| {
        tracing::warn!(
            "{KEEP_ALIVE_VARIABLE} must be a positive whole number, not {text:?}; {KEEP_ALIVE_SECONDS} is used"
        );
        KEEP_ALIVE_SECONDS
    })
}

struct Set(Mutex<Retained<ProtocolObject<dyn MTLResidencySet>>>);

// SAFETY: a residency set may be used from any thread, one at a time, which the mutex ensures.
unsafe impl Send for Set {}
// SAFETY: as above.
unsafe impl Sync for Set {}

impl Drop for Set {
    fn drop(&mut self) {
        lock(&self.0).endResidency();
    }
}

/// Keeps buffers wired between runs, from macOS 15 and iOS 18.
pub(crate) struct Residency {
    heartbeat: Option<Heartbeat>,
    set: Option<Arc<Set>>,
}

impl Residency {
    pub(crate) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Residency {
        let device = raw(device);
        let has_sets = objc2::available!(macos = 15.0, ios = 18.0, tvos = 18.0, visionos = 2.0)
            && device.supportsFamily(MTLGPUFamily::Apple6);
        // Without one, Metal makes buffers resident for each command buffer.
        let set = has_sets
            .then(|| device.newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new()).ok())
            .flatten();
        if let Some(set) = &set {
            // SAFETY: nothing is destroyed through it.
            unsafe { queue.as_hal::<Metal>() }.expect(OURS).as_raw().addResidencySet(set);
            set.requestResidency();
        }
        let set = set.map(|set| Arc::new(Set(Mutex::new(set))));
        let heartbeat = set.clone().and_then(|set| {
            let beats = u64::from(keep_alive_seconds()) * u64::from(REQUESTS_A_SECOND);
            let request = move || objc2::rc::autoreleasepool(|_| lock(&set.0).requestResidency());
            Heartbeat::start(Duration::from_secs(1) / REQUESTS_A_SECOND, beats, request)
                .inspect_err(|error| tracing::warn!("the model may be unwired between runs: {error}"))
                .ok()
        });
        Residency { heartbeat, set }
    }

    /// Keeps them wired for some minutes from now.
    pub(crate) fn renew(&self) {
        self.heartbeat.iter().for_each(Heartbeat::renew);
    }

    pub(crate) fn add(&self, buffer: &wgpu::Buffer) {
        self.change(buffer, |set, allocation| set.addAllocation(allocation));
    }

    pub(crate) fn remove(&self, buffer: &wgpu::Buffer) {
        self.change(buffer, |set, allocation| set.removeAllocation(allocation));
    }

    fn change(
        &self,
        buffer: &wgpu::Buffer,
        change: impl FnOnce(&ProtocolObject<dyn MTLResidencySet>, &ProtocolObject<dyn MTLAllocation>),
    ) {
        // SAFETY: nothing is destroyed through it.
        if let (Some(set), Some(buffer)) = (&self.set, unsafe { buffer.as_hal::<Metal>() }) {
            let set = lock(&set.0);
            change(&set, ProtocolObject::from_ref(buffer.raw_handle()));
            set.commit();
        }
    }
}

/// The command buffer before a fence: the only one whose error wgpu lets us read. It fails if the device is gone, or
/// if earlier failures have made Metal ignore the queue.
#[derive(Default)]
pub(crate) struct Seal(Option<Retained<ProtocolObject<dyn MTLCommandBuffer>>>);

// SAFETY: only its error is read, once it has completed.
unsafe impl Send for Seal {}
// SAFETY: as above.
unsafe impl Sync for Seal {}

impl Seal {
    pub(crate) fn record(&mut self, _: &wgpu::Device, encoder: &mut wgpu::CommandEncoder) {
        // SAFETY: the command buffer is only retained.
        self.0 =
            unsafe { encoder.as_hal_mut::<Metal, _, _>(|encoder| encoder?.raw_command_buffer().map(Retained::from)) };
    }

    pub(crate) fn failure(&self) -> Option<String> {
        objc2::rc::autoreleasepool(|_| Some(self.0.as_ref()?.error()?.localizedDescription().to_string()))
    }
}

/// Records all of a device's work until it is dropped.
pub(crate) struct Capture(Retained<MTLCaptureManager>);

fn manager() -> Retained<MTLCaptureManager> {
    // SAFETY: the manager always exists, and only a stream that is running uses it.
    unsafe { MTLCaptureManager::sharedCaptureManager() }
}

impl Capture {
    pub(crate) fn check() -> Result<(), String> {
        let enabled = manager().supportsDestination(MTLCaptureDestination::GPUTraceDocument);
        if enabled { Ok(()) } else { Err("start the program with MTL_CAPTURE_ENABLED=1".into()) }
    }

    pub(crate) fn start(device: &wgpu::Device, path: &Path) -> Result<Capture, String> {
        let (manager, descriptor, device) = (manager(), MTLCaptureDescriptor::new(), raw(device));
        // SAFETY: a device is one of the things that can be captured.
        unsafe { descriptor.setCaptureObject(Some(device.as_ref())) };
        descriptor.setDestination(MTLCaptureDestination::GPUTraceDocument);
        descriptor.setOutputURL(Some(&*NSURL::from_file_path(path).ok_or("the path is not valid")?));
        manager
            .startCaptureWithDescriptor_error(&descriptor)
            .map_err(|error| error.localizedDescription().to_string())?;
        Ok(Capture(manager))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.0.stopCapture();
    }
}
