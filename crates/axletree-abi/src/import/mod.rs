//! A plugin's tables as a backend.
//!
//! Every call here rests on the promise made to [`import`]: that the plugin keeps the header's contract. The header
//! in turn promises it checked arguments, and safe code can call these traits without the core, so they check their own.

mod buffer;
mod device;
mod stream;

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::ptr::null;
use std::sync::Arc;

use axletree_core::{Error, ErrorKind, Result, backend};

use crate::message::{call, string};
use crate::raw::{AxletreeBackend, AxletreeBufferTable, AxletreeFeature, AxletreeFenceTable};
use crate::raw::{AxletreeMessage, AxletreeStreamTable};
use crate::{VERSION, sized};

/// The type of a plugin's `axletree_backend_init`. Its pointers are an `AxletreeMessage` and an `AxletreeBackend`.
pub type Init = unsafe extern "C" fn(host_major: u32, host_minor: u32, error: *mut c_void) -> *const c_void;

/// A plugin's backend. It is released when its clones, and every device, buffer and stream from them, are gone.
#[derive(Clone)]
pub struct Imported(Arc<Module>);

struct Module {
    name: String,
    backend: AxletreeBackend,
    buffer: AxletreeBufferTable,
    stream: AxletreeStreamTable,
    fence: AxletreeFenceTable,
    library: Option<Box<dyn Any + Send + Sync>>,
}

// SAFETY: the contract lets any thread call a backend, whose tables never change.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

/// Starts a plugin. `library` is whatever keeps its code loaded, and is dropped once that is safe.
///
/// # Safety
/// `init`, and everything that it leads to, keeps the contract of `axletree.h` for as long as `library` lives.
pub unsafe fn import(init: Init, library: impl Any + Send + Sync) -> Result<Imported> {
    let (mut message, (major, minor)) = (AxletreeMessage::new(), VERSION);
    // SAFETY: the caller's promise.
    let table = unsafe { init(major, minor, (&raw mut message).cast()) }.cast::<AxletreeBackend>();
    if table.is_null() {
        // Nothing says that it has left no thread behind.
        std::mem::forget(library);
        return Err(Error::new(ErrorKind::Unsupported, message.get()));
    }
    // SAFETY: these fields come first in every version.
    let theirs = unsafe { ((*table).abi_major, (*table).abi_minor) };
    if theirs.0 != major {
        std::mem::forget(library);
        return Err(crate::mismatch(theirs, VERSION));
    }
    // SAFETY: the major version is ours.
    let module = unsafe {
        let backend = sized::read(table);
        Module {
            name: string(backend.name).unwrap_or_default(),
            buffer: sized::read(backend.buffer),
            stream: sized::read(backend.stream),
            fence: sized::read(backend.fence),
            backend,
            library: Some(Box::new(library)),
        }
    };
    module.check()?;
    Ok(Imported(Arc::new(module)))
}

fn lacks(field: &str) -> Error {
    Error::new(ErrorKind::Backend, format_args!("the plugin lacks {field}, or its struct's size is unset"))
}

fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| lacks(name))
}

impl Module {
    fn check(&self) -> Result<()> {
        let fields = [
            ("AxletreeBackend.name", !self.name.is_empty()),
            ("AxletreeBackend.device_count", self.backend.device_count.is_some()),
            ("AxletreeBackend.device", self.backend.device.is_some()),
            ("AxletreeBufferTable.write", self.buffer.write.is_some()),
            ("AxletreeBufferTable.read", self.buffer.read.is_some()),
            ("AxletreeStreamTable.run", self.stream.run.is_some()),
            ("AxletreeFenceTable.wait", self.fence.wait.is_some() || self.stream.signal.is_none()),
        ];
        fields.iter().find(|(_, is_present)| !is_present).map_or(Ok(()), |(name, _)| Err(lacks(name)))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if let Some(release) = self.backend.release {
            // SAFETY: every object of the backend holds this module, so none is left.
            unsafe { release(self.backend.context) };
        }
        if self.backend.keep_loaded {
            std::mem::forget(self.library.take());
        }
    }
}

impl backend::Backend for Imported {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn devices(&self) -> Vec<Result<Arc<dyn backend::Device>>> {
        let AxletreeBackend { context, device_count: Some(count), device: Some(get), .. } = self.0.backend else {
            return Vec::new();
        };
        let device = |index| {
            let mut table = null();
            // SAFETY: the index is below the count, and the table lives as long as the module.
            unsafe {
                call(|error| get(context, index, &raw mut table, error))?;
                Ok(Arc::new(device::Device::new(&self.0, table)?) as _)
            }
        };
        // SAFETY: the context is the backend's own.
        (0..unsafe { count(context) }).map(device).collect()
    }

    fn features(&self) -> Vec<(String, String)> {
        let version = format!("{}.{}", self.0.backend.abi_major, self.0.backend.abi_minor);
        // SAFETY: the list lives as long as the module.
        [vec![("abi".into(), version)], unsafe { features(self.0.backend.features) }].concat()
    }
}

impl fmt::Debug for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Imported({})", self.0.name)
    }
}

/// # Safety
/// The list is null, or ends with a null name.
unsafe fn features(list: *const AxletreeFeature) -> Vec<(String, String)> {
    // SAFETY: nothing after the end is read.
    let entry = |index| unsafe {
        let feature = list.wrapping_add(index).as_ref()?;
        Some((string(feature.name)?, string(feature.value).unwrap_or_default()))
    };
    (0..).map_while(entry).collect()
}

type Release = Option<unsafe extern "C" fn(*mut c_void)>;

/// A plugin's buffer, stream, executable or fence.
struct Object {
    module: Arc<Module>,
    pointer: *mut c_void,
    release: Release,
}

// SAFETY: the contract lets any thread use each, and the core uses a stream from one at a time.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    fn new(module: &Arc<Module>, pointer: *mut c_void, release: Release) -> Object {
        Object { module: module.clone(), pointer, release }
    }

    fn belongs_to(&self, module: &Arc<Module>) -> bool {
        Arc::ptr_eq(&self.module, module)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: this is the only owner, and the core drops nothing that is in flight.
            unsafe { release(self.pointer) };
        }
    }
}
