//! cuBLAS, hipBLAS or muBLAS, for prefill's dense matmuls.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use axletree_core::{DType, Error, ErrorKind, Result};

use crate::context::{Context, Owned};
use crate::driver::{Address, Handle, call};
use crate::library::Library;
use crate::{Vendor, rocblas};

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
    /// Whether some version of the library serves the card. If none does, it says why.
    pub(crate) fn is_available(context: &Arc<Context>) -> bool {
        let Err(error) = library(context) else { return true };
        let message = format_args!("{} uses its own kernels for prefill: {error}", context.card.name);
        match error.kind() {
            ErrorKind::NotFound => tracing::info!("{message}"),
            _ => tracing::warn!("{message}"),
        }
        false
    }

    /// A handle that works on `stream`, which must outlive it.
    pub(crate) fn new(stream: &Owned) -> Result<Blas> {
        Blas::of(library(&stream.context)?, stream)
    }

    fn of(library: &Library, stream: &Owned) -> Result<Blas> {
        let (context, vendor) = (&stream.context, stream.context.card.vendor());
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

fn library(context: &Arc<Context>) -> Result<&Library> {
    if let Some(library) = context.blas.get() {
        return Ok(library);
    }
    let (vendor, path) = (context.card.vendor(), context.card.paths.blas.as_deref());
    let library = Library::open_first(vendor, &vendor.facts().blas, path, |library| try_out(library, context))?;
    Ok(context.blas.get_or_init(|| library))
}

/// A version can load and still refuse the card: cuBLAS 13 needs driver 580 and sm_75. The self-test checks its numbers.
fn try_out(library: &Library, context: &Arc<Context>) -> Result<()> {
    const SIDE: c_int = 16;
    const BYTES: usize = 4 * (SIDE * SIDE) as usize;
    if context.card.vendor() == Vendor::Amd {
        let rocblas = library.home_of("rocblas_create_handle").unwrap_or_else(|| library.path.clone());
        rocblas::check(&rocblas, &context.card.architecture)?;
    }
    let (stream, zeros, _entered) = (context.stream()?, context.allocate(2 * BYTES)?, context.enter()?);
    let (factor, out) = ((zeros.address, SIDE), (zeros.address + BYTES as u64, SIDE));
    let gemm = Gemm { dtype: DType::F16, depth: SIDE, rows: SIDE, tokens: SIDE, w: factor, x: factor, out };
    let blas = Blas::of(library, &stream)?;
    // SAFETY: each operand fits its half of the allocation, which outlives the wait.
    unsafe { blas.multiply(&gemm).and(call!(context.driver(), synchronize(stream.handle))) }
}

fn check(vendor: Vendor, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let (prefix, remedy) = (vendor.facts().blas.prefix, "AXLETREE_CUDA_TUNE=blas=0 does without it");
    Err(Error::new(ErrorKind::Backend, format_args!("{prefix} failed with status {status}; {remedy}")))
}
