//! What backends say about their devices and memory.

use std::fmt;

/// The class of a device, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU with its own memory.
    Gpu,
    /// A GPU that shares the host's memory.
    IntegratedGpu,
    /// The host's processors.
    Cpu,
    /// A helper for a few ops beside the CPU, such as a BLAS library.
    Accelerator,
    /// An emulated GPU, used only when named.
    Software,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            DeviceKind::Gpu => "GPU",
            DeviceKind::IntegratedGpu => "integrated GPU",
            DeviceKind::Cpu => "CPU",
            DeviceKind::Accelerator => "accelerator",
            DeviceKind::Software => "software",
        })
    }
}

/// A device's description. Backends make one with [`DeviceInfo::new`] and then set the fields that they know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Such as `CPU` or `CUDA0`.
    pub name: String,
    /// Its class.
    pub kind: DeviceKind,
    /// The maker's name for it.
    pub description: String,
    /// What two backends would both call this hardware, such as its PCI address.
    pub physical_id: Option<String>,
    /// Its memory in bytes.
    pub total_memory: Option<u64>,
    /// Whether its streams return before their work is done.
    pub asynchronous: bool,
    /// Names and values, such as `tier` and `avx2`.
    pub features: Vec<(String, String)>,
}

impl DeviceInfo {
    /// A description with nothing optional.
    pub fn new(name: impl Into<String>, kind: DeviceKind) -> DeviceInfo {
        DeviceInfo {
            name: name.into(),
            kind,
            description: String::new(),
            physical_id: None,
            total_memory: None,
            asynchronous: false,
            features: Vec::new(),
        }
    }

    /// The value of one feature.
    pub fn feature(&self, name: &str) -> Option<&str> {
        self.features.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

/// The description of a kind of memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferTypeInfo {
    /// Such as `CPU` or `CUDA0`.
    pub name: String,
    /// The core starts each tensor that it allocates at a multiple of this. Views may start anywhere.
    pub alignment: usize,
    /// The largest buffer in bytes.
    pub max_size: usize,
    /// Whether its buffers have [host memory](crate::backend::Buffer::host_memory).
    pub is_host: bool,
}

impl BufferTypeInfo {
    /// Device memory, aligned to 64 bytes, with no limit on a buffer.
    pub fn new(name: impl Into<String>) -> BufferTypeInfo {
        BufferTypeInfo { name: name.into(), alignment: 64, max_size: usize::MAX, is_host: false }
    }

    /// Sets the alignment, rounded up to a power of two from 8 to 2³⁰.
    #[must_use]
    pub fn alignment(self, bytes: usize) -> BufferTypeInfo {
        BufferTypeInfo { alignment: bytes.clamp(8, 1 << 30).next_power_of_two(), ..self }
    }

    /// Sets the largest buffer.
    #[must_use]
    pub fn max_size(self, max_size: usize) -> BufferTypeInfo {
        BufferTypeInfo { max_size, ..self }
    }

    /// Sets whether the CPU can address it.
    #[must_use]
    pub fn host(self, is_host: bool) -> BufferTypeInfo {
        BufferTypeInfo { is_host, ..self }
    }
}

/// A device's answer about a node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Support {
    /// It can run the node.
    Yes,
    /// It can, and fast enough to be worth copying weights from the host for.
    Offload,
    /// It cannot, for this reason.
    No(String),
}

impl Support {
    /// Why the node was declined, if it was.
    pub fn refusal(&self) -> Option<&str> {
        match self {
            Support::No(reason) => Some(reason),
            _ => None,
        }
    }
}
