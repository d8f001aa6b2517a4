//! The table of driver functions, filled at run time, and the meaning of their results.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::atomic::AtomicBool;

use axletree_core::{Error, ErrorKind, Result};

use crate::Vendor;
use crate::library::Library;

/// A context, stream, event, module, function or graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(*mut c_void);

// SAFETY: the drivers let any thread use their handles.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub(crate) const NULL: Handle = Handle(std::ptr::null_mut());
}

pub(crate) type Address = u64;

pub(crate) const OUT_OF_MEMORY: c_int = 2;
pub(crate) const NOT_READY: c_int = 600;
pub(crate) const STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const EVENT_WITHOUT_TIME: c_uint = 2;
pub(crate) const REGISTER_PORTABLE: c_uint = 1;
pub(crate) const REGISTER_READ_ONLY: c_uint = 8;
pub(crate) const CAPTURE_THREAD_LOCAL: c_int = 1;
pub(crate) const FUNCTION_DYNAMIC_SHARED: c_int = 8;
pub(crate) const LAUNCH_OVERLAPPED: c_int = 6;

/// `CUlaunchAttribute`, for values that are one integer.
#[repr(C)]
pub(crate) struct LaunchAttribute {
    pub(crate) id: c_int,
    pub(crate) padding: c_int,
    pub(crate) value: c_int,
    pub(crate) rest: [c_int; 15],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub(crate) grid: [c_uint; 3],
    pub(crate) block: [c_uint; 3],
    pub(crate) shared_bytes: c_uint,
    pub(crate) stream: Handle,
    pub(crate) attributes: *const LaunchAttribute,
    pub(crate) attribute_count: c_uint,
}

/// `hipDeviceProp_t` as ROCm 6.0 fixed it.
#[repr(C, align(8))]
pub(crate) struct HipProperties(pub(crate) [u8; 1472]);
pub(crate) const HIP_ARCHITECTURE_OFFSET: usize = 1160;

/// Each entry gives CUDA's name and HIP's, without their prefixes. An empty name is a function that is not used there.
macro_rules! table {
    ($($field:ident = $cuda:literal, $hip:literal ($($argument:ty),*);)*) => {
        pub(crate) struct Functions {
            $(pub(crate) $field: unsafe extern "system" fn($($argument),*) -> c_int,)*
        }

        impl Functions {
            fn find(vendor: Vendor, library: &Library) -> Result<Functions> {
                Ok(Functions {$($field: {
                    extern "system" fn unused($(_: $argument),*) -> c_int {
                        NOT_SUPPORTED
                    }
                    let names: &[&str] = match vendor {
                        Vendor::Nvidia => &[$cuda],
                        Vendor::Amd => &[$hip],
                        Vendor::MooreThreads if $cuda == "LaunchKernelEx" => &[""],
                        Vendor::MooreThreads => &[$cuda, $cuda.trim_end_matches("_v2")],
                    };
                    // SAFETY: the types are those of the vendors' headers; a test compares them.
                    if names[0].is_empty() { unused } else { unsafe { library.function(names)? } }
                },)*})
            }
        }

        #[cfg(all(test, target_os = "linux"))]
        const SIGNATURES: &[([&str; 2], &[(&str, usize)])] =
            &[$(([$cuda, $hip], &[$((stringify!($argument), size_of::<$argument>())),*])),*];
    };
}

const NOT_SUPPORTED: c_int = 801;

table! {
    init = "Init", "Init" (c_uint);
    error_string = "GetErrorString", "DrvGetErrorString" (c_int, *mut *const c_char);
    device_count = "DeviceGetCount", "GetDeviceCount" (*mut c_int);
    device = "DeviceGet", "DeviceGet" (*mut c_int, c_int);
    device_name = "DeviceGetName", "DeviceGetName" (*mut c_char, c_int, c_int);
    device_address = "DeviceGetPCIBusId", "DeviceGetPCIBusId" (*mut c_char, c_int, c_int);
    device_memory = "DeviceTotalMem_v2", "DeviceTotalMem" (*mut usize, c_int);
    device_attribute = "DeviceGetAttribute", "DeviceGetAttribute" (*mut c_int, c_int, c_int);
    hip_properties = "", "GetDevicePropertiesR0600" (*mut HipProperties, c_int);
    can_access_peer = "DeviceCanAccessPeer", "DeviceCanAccessPeer" (*mut c_int, c_int, c_int);
    enable_peer = "CtxEnablePeerAccess", "" (Handle, c_uint);
    retain_context = "DevicePrimaryCtxRetain", "" (*mut Handle, c_int);
    release_context = "DevicePrimaryCtxRelease_v2", "" (c_int);
    push_context = "CtxPushCurrent_v2", "" (Handle);
    pop_context = "CtxPopCurrent_v2", "" (*mut Handle);
    enable_peer_device = "", "DeviceEnablePeerAccess" (c_int, c_uint);
    current_device = "", "GetDevice" (*mut c_int);
    set_device = "", "SetDevice" (c_int);
    memory_info = "MemGetInfo_v2", "MemGetInfo" (*mut usize, *mut usize);
    allocate = "MemAlloc_v2", "Malloc" (*mut Address, usize);
    free = "MemFree_v2", "Free" (Address);
    register = "MemHostRegister_v2", "HostRegister" (*mut c_void, usize, c_uint);
    unregister = "MemHostUnregister", "HostUnregister" (*mut c_void);
    upload = "MemcpyHtoDAsync_v2", "MemcpyHtoDAsync" (Address, *const c_void, usize, Handle);
    download = "MemcpyDtoHAsync_v2", "MemcpyDtoHAsync" (*mut c_void, Address, usize, Handle);
    copy = "MemcpyDtoDAsync_v2", "MemcpyDtoDAsync" (Address, Address, usize, Handle);
    fill = "MemsetD8Async", "MemsetD8Async" (Address, u8, usize, Handle);
    create_stream = "StreamCreate", "StreamCreateWithFlags" (*mut Handle, c_uint);
    destroy_stream = "StreamDestroy_v2", "StreamDestroy" (Handle);
    synchronize = "StreamSynchronize", "StreamSynchronize" (Handle);
    stream_wait = "StreamWaitEvent", "StreamWaitEvent" (Handle, Handle, c_uint);
    create_event = "EventCreate", "EventCreateWithFlags" (*mut Handle, c_uint);
    destroy_event = "EventDestroy_v2", "EventDestroy" (Handle);
    record_event = "EventRecord", "EventRecord" (Handle, Handle);
    query_event = "EventQuery", "EventQuery" (Handle);
    wait_event = "EventSynchronize", "EventSynchronize" (Handle);
    elapsed = "EventElapsedTime", "EventElapsedTime" (*mut f32, Handle, Handle);
    load_module = "ModuleLoadData", "ModuleLoadData" (*mut Handle, *const c_void);
    unload_module = "ModuleUnload", "ModuleUnload" (Handle);
    function = "ModuleGetFunction", "ModuleGetFunction" (*mut Handle, Handle, *const c_char);
    set_function_attribute = "FuncSetAttribute", "" (Handle, c_int, c_int);
    launch = "LaunchKernel", "ModuleLaunchKernel"
        (Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void);
    launch_with = "LaunchKernelEx", "" (*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void);
    begin_capture = "StreamBeginCapture_v2", "StreamBeginCapture" (Handle, c_int);
    end_capture = "StreamEndCapture", "StreamEndCapture" (Handle, *mut Handle);
    instantiate = "GraphInstantiateWithFlags", "GraphInstantiateWithFlags" (*mut Handle, Handle, u64);
    destroy_graph = "GraphDestroy", "GraphDestroy" (Handle);
    replay = "GraphLaunch", "GraphLaunch" (Handle, Handle);
    destroy_replay = "GraphExecDestroy", "GraphExecDestroy" (Handle);
}

/// Calls a driver function, and turns its result into ours. It needs `unsafe`.
macro_rules! call {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        $driver.check(stringify!($function), ($driver.functions.$function)($($argument),*))
    };
}
pub(crate) use call;

pub(crate) struct Driver {
    pub(crate) vendor: Vendor,
    pub(crate) version: c_int,
    pub(crate) functions: Functions,
    /// Whether the user has been told that pinning fails.
    pub(crate) has_refused_pinning: AtomicBool,
}

impl Driver {
    /// Opens and initializes the driver, which creates no context.
    pub(crate) fn open(vendor: Vendor, path: Option<&Path>) -> Result<Driver> {
        let facts = vendor.facts();
        let library = Library::open(vendor, &facts.driver, path)?;
        let mut version = 0;
        // SAFETY: every version of each driver has this function, with this type.
        unsafe {
            library.function::<unsafe extern "system" fn(*mut c_int) -> c_int>(&["DriverGetVersion"])?(&mut version)
        };
        if version < facts.oldest_driver {
            let (found, needed) = (vendor.version_text(version), vendor.version_text(facts.oldest_driver));
            let (name, package) = (facts.name, facts.driver.package);
            let message = format_args!("the driver offers {name} {found}, but {needed} is needed; install {package}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let functions = Functions::find(vendor, &library)?;
        let driver = Driver { vendor, version, functions, has_refused_pinning: AtomicBool::new(false) };
        // SAFETY: it takes no pointers. HIP reports a machine with no card as an invalid device.
        match unsafe { (driver.functions.init)(0) } {
            100 | 101 => Err(driver.no_device()),
            code => driver.check("init", code).map(|()| driver),
        }
    }

    /// HIP deprecates contexts: a thread has a current device instead.
    pub(crate) fn has_contexts(&self) -> bool {
        self.vendor != Vendor::Amd
    }

    pub(crate) fn no_device(&self) -> Error {
        let variable = self.vendor.facts().visibility_variable;
        let message = format_args!("the driver sees no GPU; check {variable} and the permissions of the device files");
        Error::new(ErrorKind::NotFound, message)
    }

    pub(crate) fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.error(function, code)) }
    }

    /// The three vendors number their errors alike.
    #[cold]
    fn error(&self, function: &str, code: c_int) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves the pointer null, or points it at a static string.
        let text = unsafe {
            (self.functions.error_string)(code, &mut text);
            if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
        };
        let facts = self.vendor.facts();
        let (kind, remedy) = match code {
            OUT_OF_MEMORY => (
                ErrorKind::OutOfMemory,
                "close other programs on the GPU, or use a smaller model, context or batch".to_owned(),
            ),
            4 | 214 | 220 | 700 | 702 | 709 | 710 | 714..=719 | 999 => (
                ErrorKind::DeviceLost,
                "the GPU is lost to this process: start the program again, and report this if it recurs".to_owned(),
            ),
            34 | 35 | 200 | 209 | 218 | 221 | 222 => {
                let (name, found) = (facts.name, self.vendor.version_text(self.version));
                (ErrorKind::Unsupported, format!("the driver offers {name} {found}; install {}", facts.driver.package))
            }
            46 => (ErrorKind::Backend, "another program holds the GPU exclusively".to_owned()),
            803 | 804 => (ErrorKind::Backend, "restart the machine after updating its driver".to_owned()),
            _ => (ErrorKind::Backend, "update the driver, and report this if it recurs".to_owned()),
        };
        Error::new(kind, format_args!("{text} (error {code} in {function}); {remedy}"))
    }
}

#[cfg(all(test, target_os = "linux"))]
#[path = "driver_test.rs"]
mod tests;
