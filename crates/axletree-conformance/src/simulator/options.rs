//! What kind of hardware a simulator pretends to be.

use std::fmt;
use std::sync::Arc;

use axletree_core::{DeviceKind, Node, Support};

/// The settings of a [`Simulator`](super::Simulator). By default it is a GPU of 1 TiB that runs every op.
#[derive(Clone)]
pub struct SimulatorOptions {
    pub(super) kind: DeviceKind,
    pub(super) physical_id: Option<String>,
    pub(super) capacity: u64,
    pub(super) max_buffer: usize,
    pub(super) alignment: usize,
    pub(super) scratch: usize,
    pub(super) pinned: bool,
    pub(super) peer_copies: bool,
    pub(super) device_waits: bool,
    pub(super) supports: Arc<dyn Fn(&Node) -> Support + Send + Sync>,
}

impl Default for SimulatorOptions {
    fn default() -> SimulatorOptions {
        SimulatorOptions {
            kind: DeviceKind::Gpu,
            physical_id: None,
            capacity: 1 << 40,
            max_buffer: usize::MAX,
            alignment: 64,
            scratch: 0,
            pinned: true,
            peer_copies: false,
            device_waits: true,
            supports: Arc::new(|_| Support::Yes),
        }
    }
}

impl SimulatorOptions {
    /// Sets its class.
    #[must_use]
    pub fn kind(self, kind: DeviceKind) -> Self {
        Self { kind, ..self }
    }

    /// Sets the hardware that it claims to be.
    #[must_use]
    pub fn physical_id(self, id: &str) -> Self {
        Self { physical_id: Some(id.into()), ..self }
    }

    /// Sets its memory in bytes.
    #[must_use]
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    /// Sets its largest buffer in bytes.
    #[must_use]
    pub fn max_buffer(self, max_buffer: usize) -> Self {
        Self { max_buffer, ..self }
    }

    /// Sets the alignment of its tensors.
    #[must_use]
    pub fn alignment(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }

    /// Sets the bytes that a stream takes from its memory, from when it first compiles a node.
    #[must_use]
    pub fn scratch(self, scratch: usize) -> Self {
        Self { scratch, ..self }
    }

    /// Sets whether it offers pinned host memory. On by default.
    #[must_use]
    pub fn pinned(self, pinned: bool) -> Self {
        Self { pinned, ..self }
    }

    /// Sets whether it copies directly from and to other simulators. Off by default.
    #[must_use]
    pub fn peer_copies(self, peer_copies: bool) -> Self {
        Self { peer_copies, ..self }
    }

    /// Sets whether its streams can wait for a fence without blocking the host. On by default.
    #[must_use]
    pub fn device_waits(self, device_waits: bool) -> Self {
        Self { device_waits, ..self }
    }

    /// Sets its op set.
    #[must_use]
    pub fn supports(self, supports: impl Fn(&Node) -> Support + Send + Sync + 'static) -> Self {
        Self { supports: Arc::new(supports), ..self }
    }
}

impl fmt::Debug for SimulatorOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimulatorOptions")
            .field("kind", &self.kind)
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
