//! Versions, statuses and kinds. A number is never reused.

/// A host loads only plugins of its own major version.
pub const AXLETREE_ABI_MAJOR: u32 = 1;
/// Any minor version loads in any other.
pub const AXLETREE_ABI_MINOR: u32 = 1;

/// Success. With any other status, write the cause and the remedy into the message.
pub const AXLETREE_OK: i32 = 0;
/// The backend or its driver failed. An unknown status means this too.
pub const AXLETREE_FAILED: i32 = 1;
/// An argument makes no sense.
pub const AXLETREE_INVALID_INPUT: i32 = 2;
/// A file, device or name does not exist.
pub const AXLETREE_NOT_FOUND: i32 = 3;
/// Reading or writing a file or connection failed.
pub const AXLETREE_IO: i32 = 4;
/// The request is valid, but the backend cannot do it.
pub const AXLETREE_UNSUPPORTED: i32 = 5;
/// Memory ran out.
pub const AXLETREE_OUT_OF_MEMORY: i32 = 6;
/// The run's is_cancelled returned true.
pub const AXLETREE_CANCELLED: i32 = 7;
/// A row or expert index in a tensor's data is out of range.
pub const AXLETREE_BAD_INDEX: i32 = 8;
/// The device is gone and must be opened again.
pub const AXLETREE_DEVICE_LOST: i32 = 9;

/// A GPU with its own memory.
pub const AXLETREE_KIND_GPU: u32 = 1;
/// A GPU that shares the host's memory.
pub const AXLETREE_KIND_INTEGRATED_GPU: u32 = 2;
/// The host's processors.
pub const AXLETREE_KIND_CPU: u32 = 3;
/// A helper for a few ops beside the CPU.
pub const AXLETREE_KIND_ACCELERATOR: u32 = 4;
/// An emulated GPU, used only when named. An unknown kind means this too.
pub const AXLETREE_KIND_SOFTWARE: u32 = 5;

/// The device cannot run the node, and the message says why. An unknown answer means this too.
pub const AXLETREE_SUPPORT_NO: u32 = 0;
/// The device can run the node.
pub const AXLETREE_SUPPORT_YES: u32 = 1;
/// It can, and fast enough to be worth copying weights from the host for.
pub const AXLETREE_SUPPORT_OFFLOAD: u32 = 2;
