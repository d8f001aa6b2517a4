//! Stock ggml backend libraries as Axletree devices, driven through ggml's public functions.
//!
//! ggml ends the process on a bad call. So `expand` and `rules` reduce each node to forms that every backend computes,
//! `indices` checks the data that names rows, and only then does `lower` call ggml's constructors.

mod allocation;
mod api;
mod binding;
mod device;
mod expand;
mod fatal;
mod graph;
mod indices;
mod log;
mod lower;
mod memory;
mod rpc;
mod rules;
mod stream;

use std::ffi::c_int;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use axletree_core::{Error, ErrorKind, Result, backend};

use crate::abi::text;
use api::{Api, Handle};
use binding::Binding;
use device::StockDevice;
pub use fatal::on_fatal_error;

/// One of ggml's own backend libraries, such as `libggml-blas.so`, of any version from 0.9 to 1.0.
///
/// It stays loaded until the process ends.
#[derive(Clone)]
pub struct StockLibrary {
    api: Arc<Api>,
    init: unsafe extern "C" fn() -> Handle,
    score: Option<unsafe extern "C" fn() -> c_int>,
}

impl StockLibrary {
    /// Loads the file, without starting its backend.
    ///
    /// A file that is no ggml backend gives [`ErrorKind::NotFound`]. One that the system has bound to another
    /// build's `libggml-base` is refused.
    ///
    /// # Safety
    /// Loading runs the file's code, and whatever it exports under ggml's names must be ggml's.
    pub unsafe fn open(path: &Path) -> Result<StockLibrary> {
        // SAFETY: the caller vouches for the file.
        let Binding { library, init, score } = unsafe { Binding::open(path)? };
        // SAFETY: as above, and the library is never unloaded.
        Ok(StockLibrary { api: Arc::new(unsafe { Api::new(library)? }), init, score })
    }

    /// How well this variant suits the machine: more is better, and 0 cannot run. Only variants have a score.
    pub fn score(&self) -> Option<u32> {
        // SAFETY: a score function may be called on any machine.
        self.score.map(|score| u32::try_from(unsafe { score() }).unwrap_or(0))
    }

    /// Starts the backend. The RPC backend has no devices of its own: see [`StockLibrary::connect`].
    pub fn backend(&self) -> Result<StockBackend> {
        let registry = self.registry()?;
        Ok(self.backend_of(registry, Source::Registry(registry)))
    }

    /// The devices of the stock RPC server at `host:port`, if this is ggml's RPC library.
    ///
    /// A server that cannot be reached is an error. If it dies later, ggml ends the process: see [`on_fatal_error`].
    /// The protocol has no authentication or encryption.
    pub fn connect(&self, server: &str) -> Result<StockBackend> {
        let registry = self.registry()?;
        let devices = rpc::connect(&self.api, registry, server)
            .map_err(|error| error.context(format_args!("cannot use the RPC server {server}")))?;
        Ok(self.backend_of(registry, Source::Server(devices)))
    }

    fn registry(&self) -> Result<Handle> {
        if self.score() == Some(0) {
            return Err(Error::new(ErrorKind::Unsupported, "its score is 0: this machine cannot run this variant"));
        }
        // SAFETY: these are ggml's calls, and a registry starts with its API version.
        unsafe {
            (self.api.set_abort_callback)(fatal::report);
            (self.api.log_set)(log::forward, Handle::NULL);
            let registry = (self.init)().or(ErrorKind::Backend, "its backend did not start; check its driver")?;
            let (own, base) = (registry.0.cast::<c_int>().read(), self.api.host.api_version());
            if own != base {
                let remedy = "use the libraries of one build together";
                let message = format_args!("it has backend API {own}, but its libggml-base has {base}; {remedy}");
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            Ok(registry)
        }
    }

    fn backend_of(&self, registry: Handle, source: Source) -> StockBackend {
        // SAFETY: the registry is this library's, and its name is a constant.
        let name = qualified(unsafe { text((self.api.backend_reg_name)(registry)) });
        StockBackend { api: self.api.clone(), name, source }
    }
}

/// The devices of a [`StockLibrary`], or of one RPC server, under ggml's names with `ggml:` before them.
#[derive(Clone)]
pub struct StockBackend {
    api: Arc<Api>,
    name: String,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Registry(Handle),
    Server(Vec<StockDevice>),
}

impl backend::Backend for StockBackend {
    fn name(&self) -> &str {
        &self.name
    }

    fn devices(&self) -> Vec<Result<Arc<dyn backend::Device>>> {
        let devices: Vec<Result<StockDevice>> = match &self.source {
            // SAFETY: the registry, and so its devices, are this library's.
            Source::Registry(registry) => unsafe {
                self.api.devices_of(*registry).into_iter().map(|device| StockDevice::local(&self.api, device)).collect()
            },
            Source::Server(devices) => devices.iter().cloned().map(Ok).collect(),
        };
        devices.into_iter().map(|device| Ok(Arc::new(device?) as _)).collect()
    }

    fn features(&self) -> Vec<(String, String)> {
        vec![("ggml".into(), self.api.host.version().into())]
    }
}

impl fmt::Debug for StockLibrary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StockLibrary(ggml {})", self.api.host.version())
    }
}

impl fmt::Debug for StockBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StockBackend({})", self.name)
    }
}

fn qualified(name: &str) -> String {
    format!("ggml:{name}")
}

fn declined(reason: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, reason)
}

/// A panic leaves none of this module's tables half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
