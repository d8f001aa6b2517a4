//! The source of `include/axletree.h`, doc comments included.
//!
//! A minor version may append fields to a struct that starts with its size, where zero must keep the old meaning, and
//! may add constants. Nothing else ever changes. Each such struct ends without padding, so its size tells its fields.

mod constants;
mod tables;
mod values;

pub use constants::*;
pub use tables::*;
pub use values::*;

#[allow(dead_code, reason = "plugins define these")]
unsafe extern "C" {
    /// Starts the backend, or gives null and says why not. It may be called more than once. The host itself refuses
    /// another major version, so a plugin need check the host's version only if it relies on a later minor one.
    pub fn axletree_backend_init(
        host_major: u32,
        host_minor: u32,
        error: *mut AxletreeMessage,
    ) -> *const AxletreeBackend;

    /// Optional. How well this build suits the machine: of a backend's builds the highest is loaded, and 0 never is.
    /// It is called before init, and must be safe on any machine, as loading the library must.
    pub fn axletree_backend_score() -> u32;
}
