//! cuBLAS, hipBLAS or muBLAS, for prefill's dense matmuls.

use std::ffi::{c_int, c_void};

use axletree_core::{DType, Error, ErrorKind, Result};

use crate::Vendor;
use crate::context::Owned;
use crate::driver::{Address, Handle};
use crate::library::Library;

#[rustfmt::skip]
type GemmEx = unsafe extern "system" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    *const c_void, Address, c_int, c_int, Address, c_int, c_int,
    *const c_void, Address, c_int, c_int, c_int, c_int,
) -> c_int;

/// `out [rows, tokens]` in F32 from `w [depth, rows]` and `x [depth, tokens]` in F16 or BF16. Each operand is an
/// address and the values from one of its rows to the next.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gemm {
    pub(crate) dtype: DType,
    pub(crate) depth: c_int,
    pub(crate) rows: c_int,
    pub(crate) tokens: c_int,
    pub(crate) w: (Address, c_int),
    pub(crate) x: (Address, c_int),
    pub(crate) out: (Address, c_int),
}

pub(crate) struct Blas {
    owned: Owned,
    gemm: GemmEx,
}

impl Blas {
    /// A handle that works on `stream`, which must outlive it.
    pub(crate) fn new(stream: &Owned) -> Result<Blas> {
        let (context, vendor) = (&stream.context, stream.context.card.vendor());
        let library = Library::open(vendor, &vendor.facts().blas, context.card.paths.blas.as_deref())?;
        let (_entered, mut handle) = (context.enter()?, Handle::NULL);
        // SAFETY: the types are those of the vendors' headers, and the handle is new.
        unsafe {
            let create: unsafe extern "system" fn(*mut Handle) -> c_int = library.function(&["Create_v2", "Create"])?;
            let set_stream: unsafe extern "system" fn(Handle, Handle) -> c_int =
                library.function(&["SetStream_v2", "SetStream"])?;
            let destroy = library.function(&["Destroy_v2", "Destroy"])?;
            // ROCm 6 keeps an older set of constants under the plain name. ROCm 7 has only the new.
            let gemm = library.function(if vendor == Vendor::Amd { &["GemmEx_v2", "GemmEx"] } else { &["GemmEx"] })?;
            check(vendor, create(&mut handle))?;
            let owned = Owned::new(context, handle, destroy);
            check(vendor, set_stream(handle, stream.handle))?;
            Ok(Blas { owned, gemm })
        }
    }

    /// # Safety
    /// The operands are device memory of their sizes, and the context is current.
    #[rustfmt::skip]
    pub(crate) unsafe fn multiply(&self, gemm: &Gemm) -> Result<()> {
        const F32: c_int = 0;
        static FACTORS: [f32; 2] = [1.0, 0.0];
        let vendor = self.owned.context.card.vendor();
        let (constants, &Gemm { dtype, depth, rows, tokens, w, x, out }) = (&vendor.facts().gemm, gemm);
        let half = if dtype == DType::F16 { 2 } else { 14 };
        let [one, zero] = [&raw const FACTORS[0], &raw const FACTORS[1]];
        // SAFETY: the caller vouches for the operands.
        check(vendor, unsafe {
            (self.gemm)(
                self.owned.handle, constants.transposed, constants.plain, rows, tokens, depth,
                one.cast(), w.0, half, w.1, x.0, half, x.1,
                zero.cast(), out.0, F32, out.1, constants.compute_f32, constants.algorithm,
            )
        })
    }
}

fn check(vendor: Vendor, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let (prefix, remedy) = (vendor.facts().blas.prefix, "AXLETREE_CUDA_TUNE=blas=0 does without it");
    Err(Error::new(ErrorKind::Backend, format_args!("{prefix} failed with status {status}; {remedy}")))
}
