//! A Rust backend as a plugin's tables.
//!
//! The host calls the `extern "C"` functions here only with the objects that we gave it, and with pointers that keep
//! the header's contract. Each SAFETY line rests on that.

mod buffer;
mod device;
mod run;
mod stream;

use std::ffi::{CString, c_void};
use std::ptr::null;
use std::sync::OnceLock;

use axletree_core::backend::Backend;
use axletree_core::{Error, ErrorKind, Result};

use crate::VERSION;
use crate::message::{answer, c_string, caught};
use crate::raw::{AxletreeBackend, AxletreeDevice, AxletreeFeature, AxletreeMessage, AxletreeStatus};
use crate::sized::SizePrefixed;

struct Exported {
    table: AxletreeBackend,
    _name: CString,
    _features: Features,
    /// Before the backend, so that they are dropped first.
    devices: OnceLock<Vec<Result<Owned<device::Exported>>>>,
    backend: Box<dyn Backend>,
}

/// The body of `axletree_backend_init`.
///
/// # Safety
/// The arguments are those that a host passed to it.
pub unsafe fn export<B: Backend>(host: (u32, u32), error: *mut c_void, make: impl FnOnce() -> B) -> *const c_void {
    let mut table = null();
    answer(error.cast(), || {
        if host.0 != VERSION.0 {
            return Err(crate::mismatch(VERSION, host));
        }
        table = describe(Box::new(make()));
        Ok(())
    });
    table.cast()
}

fn describe(backend: Box<dyn Backend>) -> *const AxletreeBackend {
    let (name, features) = (c_string(backend.name()), Features::new(&backend.features()));
    let table = AxletreeBackend {
        size: AxletreeBackend::SIZE,
        abi_major: VERSION.0,
        abi_minor: VERSION.1,
        context: std::ptr::null_mut(),
        name: name.as_ptr(),
        features: features.list.as_ptr(),
        // Safe Rust can leave a thread running.
        keep_loaded: true,
        device_count: Some(device_count),
        device: Some(device_at),
        buffer: &buffer::TABLE,
        stream: &stream::TABLE,
        fence: &stream::FENCE_TABLE,
        release: Some(release::<Exported>),
    };
    let exported = give(Exported { table, _name: name, _features: features, devices: OnceLock::new(), backend });
    // SAFETY: nobody else has the box yet.
    unsafe {
        let table = &raw mut (*exported.cast::<Exported>()).table;
        (*table).context = exported;
        table
    }
}

impl Exported {
    fn devices(&self) -> &[Result<Owned<device::Exported>>] {
        self.devices.get_or_init(|| {
            let found = caught(|| Ok(self.backend.devices())).unwrap_or_else(|panic| vec![Err(panic)]);
            found.into_iter().map(|device| caught(|| Ok(device::export(device?)))).collect()
        })
    }
}

unsafe extern "C" fn device_count(context: *mut c_void) -> usize {
    // SAFETY: the context is ours.
    unsafe { borrow::<Exported>(context) }.devices().len()
}

unsafe extern "C" fn device_at(
    context: *mut c_void,
    index: usize,
    device: *mut *const AxletreeDevice,
    error: *mut AxletreeMessage,
) -> AxletreeStatus {
    // SAFETY: the context is ours, and `device` has room for the result.
    answer(error, || unsafe {
        let found = borrow::<Exported>(context).devices().get(index);
        let found = found.ok_or_else(|| Error::new(ErrorKind::NotFound, format_args!("there is no device {index}")))?;
        device.write(&found.as_ref().map_err(Error::clone)?.get().table);
        Ok(())
    })
}

/// A null-terminated list, with the strings that it points to.
struct Features {
    list: Vec<AxletreeFeature>,
    _strings: Vec<[CString; 2]>,
}

impl Features {
    fn new(features: &[(String, String)]) -> Features {
        let strings: Vec<_> = features.iter().map(|(name, value)| [c_string(name), c_string(value)]).collect();
        let list = strings.iter().map(|[name, value]| AxletreeFeature { name: name.as_ptr(), value: value.as_ptr() });
        Features { list: list.chain([AxletreeFeature { name: null(), value: null() }]).collect(), _strings: strings }
    }
}

/// A box whose contents hold its address, as the context of a table. Unlike a `Box`, it may move while that is in use.
struct Owned<T>(*mut T);

impl<T> Owned<T> {
    fn new(value: T, context: fn(&mut T) -> &mut *mut c_void) -> Owned<T> {
        let pointer = Box::into_raw(Box::new(value));
        // SAFETY: nobody else has the box yet.
        *context(unsafe { &mut *pointer }) = pointer.cast();
        Owned(pointer)
    }

    fn get(&self) -> &T {
        // SAFETY: the box lives as long as `self`, and is only read.
        unsafe { &*self.0 }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the host has released the backend.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// Hands a value to the host, until it calls [`release`].
fn give<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

/// # Safety
/// The object is a `T` of ours that stays alive for `'a`.
unsafe fn borrow<'a, T>(object: *mut c_void) -> &'a T {
    // SAFETY: the caller's promise.
    unsafe { &*object.cast() }
}

unsafe extern "C" fn release<T>(object: *mut c_void) {
    // SAFETY: it came from `give`, and the host has finished with it.
    let value = unsafe { Box::from_raw(object.cast::<T>()) };
    let _ = caught(|| {
        drop(value);
        Ok(())
    });
}

/// A refusal, for the functions where that makes the host do the work.
fn done(did: bool) -> Result<()> {
    if did { Ok(()) } else { Err(Error::new(ErrorKind::Unsupported, "")) }
}
