//! The public functions of the `libggml-base` that a backend library is bound to.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;

use axletree_core::{DType, Error, ErrorKind, Result};

use super::declined;
use crate::abi::{ContextParameters, DeviceProperties, Host, Library, Tensor};

/// Any of ggml's opaque objects.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Handle(pub(super) *const c_void);

// SAFETY: ggml's objects belong to no thread, and calls on a device's objects take turns at its gate.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub(super) const NULL: Handle = Handle(std::ptr::null());

    /// This handle, or an error if it is null.
    pub(super) fn or(self, kind: ErrorKind, message: impl Display) -> Result<Handle> {
        if self == Handle::NULL { Err(Error::new(kind, message)) } else { Ok(self) }
    }
}

/// A tensor in one of our contexts.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Raw(pub(super) *mut Tensor);

// SAFETY: a tensor is changed only by its maker, before it is shared, or by ggml behind its device's gate.
unsafe impl Send for Raw {}
// SAFETY: as above.
unsafe impl Sync for Raw {}

impl Raw {
    pub(super) const NONE: Raw = Raw(std::ptr::null_mut());
}

type SetPrecision = unsafe extern "C" fn(Raw, c_int);

/// Each field is the function of its name with `ggml_` before it.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Api {
            pub(super) host: Host,
            /// These ask for sums in F32. One function replaces both in 1.0.
            pub(super) set_product_precision: SetPrecision,
            pub(super) set_attention_precision: SetPrecision,
            /// Whether attention takes a mask with no more rows than queries. Early builds of 0.9 want them padded.
            pub(super) takes_unpadded_masks: bool,
            dtypes: Vec<DType>,
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Api {
            /// # Safety
            /// Whatever the library exports under ggml's names is ggml's, and it is never unloaded.
            pub(super) unsafe fn new(library: Library) -> Result<Api> {
                // SAFETY: these are ggml's declarations.
                unsafe {
                    let precision = |old| find(&library, "ggml_prec_set_acc").or_else(|_| find(&library, old));
                    Ok(Api {
                        $($name: find(&library, concat!("ggml_", stringify!($name)))?,)*
                        set_product_precision: precision("ggml_mul_mat_set_prec")?,
                        set_attention_precision: precision("ggml_flash_attn_ext_set_prec")?,
                        // The first function that was added after the padding went.
                        takes_unpadded_masks: library.has("ggml_log_get"),
                        dtypes: DType::ALL.iter().copied().filter(|&dtype| has_type(&library, dtype)).collect(),
                        host: Host::new(library)?,
                    })
                }
            }
        }
    };
}

functions! {
    init(ContextParameters) -> Handle;
    free(Handle);
    set_abort_callback(unsafe extern "C" fn(*const c_char)) -> Handle;
    log_set(unsafe extern "C" fn(c_int, *const c_char, Handle), Handle);
    tensor_overhead() -> usize;
    graph_overhead_custom(usize, bool) -> usize;
    new_graph_custom(Handle, usize, bool) -> Handle;
    build_forward_expand(Handle, Raw);
    new_tensor(Handle, u32, c_int, &[i64; 4]) -> Raw;
    set_name(Raw, *const c_char) -> Raw;

    cpy(Handle, Raw, Raw) -> Raw;
    add(Handle, Raw, Raw) -> Raw;
    sub(Handle, Raw, Raw) -> Raw;
    mul(Handle, Raw, Raw) -> Raw;
    div(Handle, Raw, Raw) -> Raw;
    scale_bias(Handle, Raw, f32, f32) -> Raw;
    clamp(Handle, Raw, f32, f32) -> Raw;
    relu(Handle, Raw) -> Raw;
    sigmoid(Handle, Raw) -> Raw;
    silu(Handle, Raw) -> Raw;
    gelu(Handle, Raw) -> Raw;
    tanh(Handle, Raw) -> Raw;
    swiglu_split(Handle, Raw, Raw) -> Raw;
    geglu_split(Handle, Raw, Raw) -> Raw;
    swiglu_oai(Handle, Raw, Raw, f32, f32) -> Raw;
    rms_norm(Handle, Raw, f32) -> Raw;
    norm(Handle, Raw, f32) -> Raw;
    mul_mat(Handle, Raw, Raw) -> Raw;
    mul_mat_id(Handle, Raw, Raw, Raw) -> Raw;
    add_id(Handle, Raw, Raw, Raw) -> Raw;
    get_rows(Handle, Raw, Raw) -> Raw;
    set_rows(Handle, Raw, Raw, Raw) -> Raw;
    rope_ext(Handle, Raw, Raw, Raw, c_int, c_int, c_int, f32, f32, f32, f32, f32, f32) -> Raw;
    soft_max_ext(Handle, Raw, Raw, f32, f32) -> Raw;
    soft_max_add_sinks(Raw, Raw);
    flash_attn_ext(Handle, Raw, Raw, Raw, Raw, f32, f32, f32) -> Raw;
    flash_attn_ext_add_sinks(Raw, Raw);
    sum_rows(Handle, Raw) -> Raw;
    pad_ext(Handle, Raw, u32, u32, u32, u32, u32, u32, u32, u32) -> Raw;

    backend_reg_name(Handle) -> *const c_char;
    backend_reg_dev_count(Handle) -> usize;
    backend_reg_dev_get(Handle, usize) -> Handle;
    backend_dev_backend_reg(Handle) -> Handle;
    backend_dev_name(Handle) -> *const c_char;
    backend_dev_get_props(Handle, *mut DeviceProperties);
    backend_dev_memory(Handle, &mut usize, &mut usize);
    backend_dev_buffer_type(Handle) -> Handle;
    backend_dev_supports_op(Handle, Raw) -> bool;
    backend_dev_offload_op(Handle, Raw) -> bool;
    backend_dev_init(Handle, *const c_char) -> Handle;
    backend_cpu_buffer_type() -> Handle;
    backend_cpu_buffer_from_ptr(*mut u8, usize) -> Handle;
    backend_buft_get_alignment(Handle) -> usize;
    backend_buft_get_max_size(Handle) -> usize;
    backend_buft_get_alloc_size(Handle, Raw) -> usize;
    backend_buft_alloc_buffer(Handle, usize) -> Handle;
    backend_buffer_free(Handle);
    backend_buffer_get_base(Handle) -> *mut u8;
    backend_buffer_clear(Handle, u8);
    backend_buffer_set_usage(Handle, c_int);
    backend_tensor_alloc(Handle, Raw, *mut u8) -> c_int;
    backend_view_init(Raw) -> c_int;
    backend_tensor_set(Raw, *const u8, usize, usize);
    backend_tensor_get(Raw, *mut u8, usize, usize);
    backend_graph_compute(Handle, Handle) -> c_int;
    backend_free(Handle);
}

impl Api {
    pub(super) fn has_type(&self, dtype: DType) -> bool {
        self.dtypes.contains(&dtype)
    }

    /// # Safety
    /// `registry` is one of this ggml's registries.
    pub(super) unsafe fn devices_of(&self, registry: Handle) -> Vec<Handle> {
        // SAFETY: the caller vouches for the registry, and the indices are in range.
        unsafe {
            (0..(self.backend_reg_dev_count)(registry)).map(|i| (self.backend_reg_dev_get)(registry, i)).collect()
        }
    }

    /// A function that only some backends have.
    ///
    /// # Safety
    /// `registry` is one of this ggml's registries, and `F` is the type of a pointer to the function.
    pub(super) unsafe fn extension<F: Copy>(&self, registry: Handle, name: &CStr) -> Option<F> {
        // SAFETY: the caller vouches for both.
        unsafe { self.host.extension(registry.0, name) }
    }
}

/// # Safety
/// As for [`Library::function`].
unsafe fn find<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type.
    unsafe { library.function(name) }
        .map_err(|_| declined(format_args!("it is not bound to a ggml from 0.9 to 1.0, since {name} is missing")))
}

/// ggml's table of types has no bounds check, so a type that is newer than 0.9 is known by its decoder.
fn has_type(library: &Library, dtype: DType) -> bool {
    dtype.ggml_id() <= DType::MXFP4.ggml_id() || library.has(&format!("dequantize_row_{}", dtype.name().to_lowercase()))
}

/// Turns an `enum ggml_status` into a result.
pub(super) fn check(status: c_int, action: &str) -> Result<()> {
    match status {
        0 => Ok(()),
        1 => Err(Error::cancelled()),
        -2 => Err(Error::new(ErrorKind::OutOfMemory, format_args!("ggml has no memory to {action}"))),
        _ => Err(Error::new(ErrorKind::Backend, format_args!("ggml failed to {action}"))),
    }
}
