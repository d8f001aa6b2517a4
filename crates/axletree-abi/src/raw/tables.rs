//! What a plugin hands to the host.

use std::ffi::{c_char, c_void};

use super::{AxletreeLayout, AxletreeMessage, AxletreeNode, AxletreeProgram, AxletreeRun, AxletreeTensor};

/// AXLETREE_OK, or the kind of failure.
pub type AxletreeStatus = i32;

/// A name and a value that describe a build or a device. A list of them ends with a null name.
#[repr(C)]
pub struct AxletreeFeature {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// What can be done to a buffer. Offsets count from the start of the tensor, in its ordinary format, even if the buffer
/// repacks it. Repacking must keep every bit, and zeros as zeros. Each call has finished when it returns.
#[repr(C)]
pub struct AxletreeBufferTable {
    pub size: usize,
    /// Optional.
    pub release: Option<unsafe extern "C" fn(buffer: *mut c_void)>,
    /// Stores len bytes.
    pub write: Option<
        unsafe extern "C" fn(
            buffer: *mut c_void,
            tensor: *const AxletreeLayout,
            offset: usize,
            data: *const u8,
            len: usize,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    /// Fetches len bytes.
    pub read: Option<
        unsafe extern "C" fn(
            buffer: *mut c_void,
            tensor: *const AxletreeLayout,
            offset: usize,
            data: *mut u8,
            len: usize,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    /// Optional, unless the buffer type is_host. The buffer's bytes, aligned to 8, or null if the CPU cannot address
    /// them. Asked once.
    pub host_memory: Option<unsafe extern "C" fn(buffer: *mut c_void) -> *mut u8>,
    /// Optional. Told of each tensor before it is used, perhaps more than once.
    pub init_tensor: Option<
        unsafe extern "C" fn(
            buffer: *mut c_void,
            tensor: *const AxletreeLayout,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    /// Optional. Told that the tensors so far are no longer used. Their bytes stay.
    pub reset: Option<unsafe extern "C" fn(buffer: *mut c_void, error: *mut AxletreeMessage) -> AxletreeStatus>,
    /// Optional. Sets len bytes to value.
    pub fill: Option<
        unsafe extern "C" fn(
            buffer: *mut c_void,
            tensor: *const AxletreeLayout,
            offset: usize,
            len: usize,
            value: u8,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    /// Optional. Sets every byte to value. Without it, they are written as one I32 tensor, whose layout may be up to
    /// three bytes longer than the buffer.
    pub clear:
        Option<unsafe extern "C" fn(buffer: *mut c_void, value: u8, error: *mut AxletreeMessage) -> AxletreeStatus>,
    /// Optional. Copies a contiguous tensor of the same type and shape from a buffer of this backend. After
    /// AXLETREE_UNSUPPORTED the host reads and writes instead.
    pub copy_from: Option<
        unsafe extern "C" fn(
            buffer: *mut c_void,
            tensor: *const AxletreeLayout,
            source: *const AxletreeTensor,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
}

/// A kind of memory.
#[repr(C)]
#[derive(Clone)]
pub struct AxletreeBufferType {
    pub size: usize,
    /// Passed to the functions below.
    pub context: *mut c_void,
    pub name: *const c_char,
    /// The host starts each tensor that it allocates at a multiple of this, or of 64 if it is 0. Views start anywhere.
    pub alignment: usize,
    /// The bytes in the largest buffer, or 0 for no limit.
    pub max_size: usize,
    /// Whether all its buffers have host_memory.
    pub is_host: bool,
    /// Makes a buffer of len zero bytes. len may be 0, but the buffer is never null.
    pub allocate: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            len: usize,
            buffer: *mut *mut c_void,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    /// Optional. The bytes that weights take once repacked.
    pub padded_size: Option<unsafe extern "C" fn(context: *mut c_void, weights: *const AxletreeLayout) -> usize>,
    /// Optional. Makes a buffer of host memory without a copy. The memory lives until the buffer is released.
    pub wrap: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            start: *mut u8,
            len: usize,
            read_only: bool,
            buffer: *mut *mut c_void,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
}

/// What can be done to a stream: a queue whose work happens in order, now or later. One thread uses it at a time.
#[repr(C)]
pub struct AxletreeStreamTable {
    pub size: usize,
    /// Optional. Its work has finished.
    pub release: Option<unsafe extern "C" fn(stream: *mut c_void)>,
    /// Starts a run. The executable is null without compile. It, the program, the buffers and the settings live until
    /// the next fence is released, or until signal gives none. After a cancelled or failed run the next one must be
    /// correct, or fail with AXLETREE_DEVICE_LOST.
    pub run: Option<
        unsafe extern "C" fn(
            stream: *mut c_void,
            executable: *mut c_void,
            program: *const AxletreeProgram,
            run: *const AxletreeRun,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    /// Optional. Prepares a program whose nodes the device supports, in memory that it can use. The program and its
    /// buffers live until the executable is released.
    pub compile: Option<
        unsafe extern "C" fn(
            stream: *mut c_void,
            program: *const AxletreeProgram,
            executable: *mut *mut c_void,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    /// Optional. It may come from any thread, and after the stream's own release.
    pub release_executable: Option<unsafe extern "C" fn(executable: *mut c_void)>,
    /// Optional, if all work has finished when its call returns. Gives a fence behind all work so far, or null if that
    /// has finished. Called after each run and copy that succeeds.
    pub signal: Option<
        unsafe extern "C" fn(
            stream: *mut c_void,
            fence: *mut *mut c_void,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    /// Optional. Makes later work wait for a fence from another stream of this backend, without blocking the host. The
    /// fence may be released as soon as it has passed. After AXLETREE_UNSUPPORTED the host waits instead.
    pub wait: Option<
        unsafe extern "C" fn(stream: *mut c_void, fence: *mut c_void, error: *mut AxletreeMessage) -> AxletreeStatus,
    >,
    /// Optional. Starts a copy between contiguous tensors of one type and shape, each in a buffer of this backend or in
    /// host memory. The bytes live until the next fence has passed, but the two structs only for the call. After
    /// AXLETREE_UNSUPPORTED the host copies instead.
    pub copy: Option<
        unsafe extern "C" fn(
            stream: *mut c_void,
            source: *const AxletreeTensor,
            destination: *const AxletreeTensor,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
}

/// What can be done to a fence: a point in a stream.
#[repr(C)]
pub struct AxletreeFenceTable {
    pub size: usize,
    /// Optional. The fence has passed. Its stream may have been released.
    pub release: Option<unsafe extern "C" fn(fence: *mut c_void)>,
    /// Blocks until the work before it has ended, even if that failed. It may be called again.
    pub wait: Option<unsafe extern "C" fn(fence: *mut c_void, error: *mut AxletreeMessage) -> AxletreeStatus>,
    /// Optional. Whether wait would return at once. False is always a correct answer.
    pub poll: Option<unsafe extern "C" fn(fence: *mut c_void) -> bool>,
}

/// Something that computes.
#[repr(C)]
#[derive(Clone)]
pub struct AxletreeDevice {
    pub size: usize,
    /// Passed to the functions below.
    pub context: *mut c_void,
    /// Such as "Acme0".
    pub name: *const c_char,
    /// Optional. The maker's name for it.
    pub description: *const c_char,
    /// Optional. What two backends would both call this hardware, such as "0000:01:00.0".
    pub physical_id: *const c_char,
    /// Optional.
    pub features: *const AxletreeFeature,
    /// Its memory in bytes, or 0 if that is unknown.
    pub total_memory: u64,
    /// An AXLETREE_KIND.
    pub kind: u32,
    /// Whether its streams return before their work is done.
    pub asynchronous: bool,
    /// The kinds of memory that it owns, the default first, and then null.
    pub buffer_types: *const *const AxletreeBufferType,
    /// Gives an AXLETREE_SUPPORT. Decline every op and type that you do not know. A node that is supported must be at
    /// every smaller size too.
    pub supports: Option<
        unsafe extern "C" fn(context: *mut c_void, node: *const AxletreeNode, reason: *mut AxletreeMessage) -> u32,
    >,
    /// Optional. Opens a stream. Without it every stream is the context, which several threads may then use at once.
    pub open: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            stream: *mut *mut c_void,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    /// Optional. Gives the bytes that can be allocated now, or AXLETREE_UNSUPPORTED. It may create a context.
    pub free_memory: Option<
        unsafe extern "C" fn(context: *mut c_void, bytes: *mut u64, error: *mut AxletreeMessage) -> AxletreeStatus,
    >,
    /// Optional. Host memory that it copies to and from quickly.
    pub pinned_buffer_type: *const AxletreeBufferType,
    /// Optional. Whether its kernels can read and write plain tensors in another buffer type of this backend or, if
    /// that is null, in other owners' host memory.
    pub can_use: Option<unsafe extern "C" fn(context: *mut c_void, memory: *const AxletreeBufferType) -> bool>,
    /// Optional. The bytes of its own memory that a stream needs to run the node.
    pub scratch_size: Option<unsafe extern "C" fn(context: *mut c_void, node: *const AxletreeNode) -> usize>,
}

/// A family of devices. It, and all that it points to, stays unchanged until it is released.
#[repr(C)]
pub struct AxletreeBackend {
    /// These three fields come first in every major version.
    pub size: usize,
    pub abi_major: u32,
    pub abi_minor: u32,
    /// Passed to the functions below.
    pub context: *mut c_void,
    /// Such as "Acme".
    pub name: *const c_char,
    /// Optional.
    pub features: *const AxletreeFeature,
    /// Forbids unloading the library, as threads of its own that outlive release must.
    pub keep_loaded: bool,
    /// Counts the devices, usable or not, without creating a context or compiling anything.
    pub device_count: Option<unsafe extern "C" fn(context: *mut c_void) -> usize>,
    /// Gives a device, which stays unchanged until the backend is released, or says why it cannot be used.
    pub device: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            index: usize,
            device: *mut *const AxletreeDevice,
            error: *mut AxletreeMessage,
        ) -> AxletreeStatus,
    >,
    pub buffer: *const AxletreeBufferTable,
    pub stream: *const AxletreeStreamTable,
    /// Optional, unless streams have signal.
    pub fence: *const AxletreeFenceTable,
    /// Optional. Called last, once for each init, unless the process ends first. The library may then be unloaded.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
}
