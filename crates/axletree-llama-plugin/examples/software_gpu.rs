//! The plugin offers no software device, since llama.cpp would choose it unasked. This one offers lavapipe as
//! `Axletree-Vulkan0`, so that the Vulkan and Metal backend can be tested under llama.cpp with no GPU.

use std::sync::Arc;

use axletree_core::backend::{Backend, BufferType, Device, Stream};
use axletree_core::{DeviceInfo, DeviceKind, Node, Result, Support};
use axletree_wgpu::WgpuBackend;

struct AsGpu<T>(T);

impl Backend for AsGpu<WgpuBackend> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn devices(&self) -> Vec<Result<Arc<dyn Device>>> {
        self.0.devices().into_iter().map(|found| Ok(Arc::new(AsGpu(found?)) as Arc<dyn Device>)).collect()
    }
}

// SAFETY: everything but the kind is the wrapped device's own.
unsafe impl Device for AsGpu<Arc<dyn Device>> {
    fn info(&self) -> DeviceInfo {
        let mut info = self.0.info();
        info.kind = DeviceKind::Gpu;
        info
    }

    fn buffer_types(&self) -> Vec<Arc<dyn BufferType>> {
        self.0.buffer_types()
    }

    fn supports(&self, node: &Node) -> Support {
        self.0.supports(node)
    }

    fn open(&self) -> Result<Box<dyn Stream>> {
        self.0.open()
    }
}

axletree_plugin::export_backend!(AsGpu(WgpuBackend::new()));
