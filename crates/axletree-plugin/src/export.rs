//! The entry points of a Rust plugin.

/// Makes this `cdylib` a plugin that loads both in Axletree and in llama.cpp. Use it once.
///
/// The expression makes a [`Backend`](axletree_core::backend::Backend), and is evaluated only when a host starts the
/// plugin. In llama.cpp, a device `Acme0` is named `Axletree-Acme0`.
///
/// If there are several builds of the plugin, add `score = EXPRESSION`: a `u32` that says how well this one suits the
/// machine. The highest is loaded, and 0 never is. The default is 1.
///
/// ```
/// # use std::sync::Arc;
/// # use axletree_core::{Result, backend::{Backend, Device}};
/// struct Acme;
///
/// impl Backend for Acme {
///     fn name(&self) -> &str {
///         "Acme"
///     }
///
///     fn devices(&self) -> Vec<Result<Arc<dyn Device>>> {
///         Vec::new()
///     }
/// }
///
/// axletree_plugin::export_backend!(Acme, score = if cfg!(target_feature = "avx2") { 2 } else { 1 });
/// ```
#[macro_export]
macro_rules! export_backend {
    ($backend:expr $(,)?) => {
        $crate::export_backend!($backend, score = 1);
    };
    ($backend:expr, score = $score:expr $(,)?) => {
        const _: () = {
            #[unsafe(no_mangle)]
            extern "C" fn axletree_backend_score() -> u32 {
                ::std::panic::catch_unwind(|| $score).unwrap_or(0)
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn axletree_backend_init(
                major: u32,
                minor: u32,
                error: *mut ::std::ffi::c_void,
            ) -> *const ::std::ffi::c_void {
                let make = || $backend;
                // SAFETY: only a host calls its entry point.
                unsafe { $crate::__support::export((major, minor), error, make) }
            }

            #[cfg(all(any(unix, windows), any(target_arch = "x86_64", target_arch = "aarch64")))]
            $crate::__support::ggml::export_registry!(
                &$crate::__support::Registry::new().with($backend),
                score = axletree_backend_score()
            );
        };
    };
}

/// What the macro needs, so that its user depends on this crate alone.
pub mod support {
    pub use axletree_abi::export;
    pub use axletree_core::Registry;
    pub use axletree_ggml as ggml;
}
