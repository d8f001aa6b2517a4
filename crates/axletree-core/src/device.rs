//! The handle for a device.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::buffer::identity;
use crate::error::ensure;
use crate::{BufferType, DeviceInfo, DeviceKind, Layout, Node, Result, Stream, Support, backend};

/// Something that computes.
#[derive(Clone)]
pub struct Device(Arc<Inner>);
identity!(Device);

struct Inner {
    implementation: Arc<dyn backend::Device>,
    backend: String,
    info: DeviceInfo,
    buffer_types: Vec<BufferType>,
    pinned: Option<BufferType>,
    /// How many virtual devices share the hardware's memory.
    sharers: u64,
}

impl Device {
    /// Wraps a device of the named backend. A [`Registry`](crate::Registry) does this for its backends.
    pub fn new(backend: &str, implementation: Arc<dyn backend::Device>) -> Result<Device> {
        Device::share_of(backend, implementation.info(), implementation, 1)
    }

    pub(crate) fn share_of(
        backend: &str,
        mut info: DeviceInfo,
        implementation: Arc<dyn backend::Device>,
        sharers: u64,
    ) -> Result<Device> {
        let buffer_types: Vec<_> = implementation.buffer_types().into_iter().map(BufferType::new).collect();
        ensure!(!buffer_types.is_empty(), "{} offers no buffer type", info.name);
        let pinned = implementation.pinned_buffer_type().map(BufferType::new);
        ensure!(
            pinned.as_ref().is_none_or(|pinned| pinned.info().is_host),
            "{}: pinned memory must be the host's",
            info.name
        );
        info.total_memory = info.total_memory.map(|total| total / sharers);
        Ok(Device(Arc::new(Inner { implementation, backend: backend.into(), info, buffer_types, pinned, sharers })))
    }

    /// Such as `CPU` or `CUDA0`.
    pub fn name(&self) -> &str {
        &self.0.info.name
    }

    /// The name of its backend.
    pub fn backend(&self) -> &str {
        &self.0.backend
    }

    /// What it is.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The backend's own object, if it is a `T`.
    pub fn downcast<T: backend::Device>(&self) -> Option<&T> {
        (&*self.0.implementation as &dyn Any).downcast_ref()
    }

    /// Its default kind of memory.
    pub fn buffer_type(&self) -> &BufferType {
        &self.0.buffer_types[0]
    }

    /// Every kind of memory that it owns, the default first.
    pub fn buffer_types(&self) -> &[BufferType] {
        &self.0.buffer_types
    }

    /// Host memory that it copies to and from quickly.
    pub fn pinned_buffer_type(&self) -> Option<&BufferType> {
        self.0.pinned.as_ref()
    }

    /// The memory into which to [import](BufferType::import) a mapped model, if it runs one best without a copy, as
    /// a GPU with unified memory does. This may create a context.
    pub fn mapped_buffer_type(&self) -> Option<&BufferType> {
        self.0.buffer_types.iter().find(|memory| memory.suits_mapped_files())
    }

    /// For an integrated GPU: the bytes of its memory that cannot be `host`'s as well, because firmware has set them
    /// aside. No part of the stable interface.
    #[doc(hidden)]
    pub fn memory_beside(&self, host: &Device) -> Option<u64> {
        let beyond = self.info().total_memory.zip(host.info().total_memory).map(|(own, all)| own.saturating_sub(all));
        (self.info().kind == DeviceKind::IntegratedGpu).then(|| beyond.unwrap_or(0))
    }

    /// The bytes that can be allocated now, if it knows. This may create a context on a GPU.
    pub fn free_memory(&self) -> Result<Option<u64>> {
        let free = self.0.implementation.free_memory().map_err(|error| error.context(self.name()))?;
        Ok(free.map(|free| free / self.0.sharers))
    }

    /// Whether it can run this node.
    pub fn supports(&self, node: &Node) -> Support {
        self.0.implementation.supports(node)
    }

    /// Whether it can compute on a tensor in this memory without a copy. Only their owner knows weights' format.
    pub fn can_use(&self, buffer_type: &BufferType, layout: &Layout) -> bool {
        self.0.buffer_types.contains(buffer_type)
            || (!layout.is_weights() && self.0.implementation.can_use(buffer_type))
    }

    /// The bytes of its memory that a stream needs to run this node.
    pub fn scratch_size(&self, node: &Node) -> usize {
        self.0.implementation.scratch_size(node)
    }

    /// Opens a queue of work.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream::new(self.clone(), self.0.implementation.open().map_err(|error| error.context(self.name()))?))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.name())
    }
}
