//! The row kernels, as safe functions on slices. Slices that must be equally long panic if they are not.

use axletree_core::{Binary, Glu, Unary};

use super::Kernels;

/// The kernels of a tier that this CPU has.
#[derive(Clone, Copy)]
pub(crate) struct Simd<'a>(&'a Kernels);

/// Defines methods that check the lengths of the listed slices and then call a kernel.
macro_rules! checked {
    ($kernels:ident; $($(#[$doc:meta])* fn $name:ident($($parameters:tt)*) $(-> $result:ty)?
        where $first:ident $(== $other:ident)* => $call:expr;)*) => {$(
        $(#[$doc])*
        pub(crate) fn $name(self, $($parameters)*) $(-> $result)? {
            $(assert_eq!($first.len(), $other.len());)*
            let $kernels = self.0;
            // SAFETY: the CPU has the tier, and the slices are as long as the kernel is told.
            unsafe { $call }
        }
    )*};
}

impl<'a> Simd<'a> {
    /// # Safety
    /// The CPU has the kernels' tier.
    pub(crate) unsafe fn new(kernels: &'a Kernels) -> Simd<'a> {
        Simd(kernels)
    }

    pub(crate) fn kernels(self) -> &'a Kernels {
        self.0
    }

    checked! {
        kernels;

        fn unary(kind: Unary, x: &[f32], out: &mut [f32]) where x == out =>
            (kernels.unary)(kind, x.as_ptr(), out.as_mut_ptr(), x.len());

        fn unary_in_place(kind: Unary, x: &mut [f32]) where x => {
            let at = x.as_mut_ptr();
            (kernels.unary)(kind, at, at, x.len())
        };

        fn binary(kind: Binary, a: &[f32], b: &[f32], out: &mut [f32]) where a == b == out =>
            (kernels.binary)(kind, a.as_ptr(), b.as_ptr(), out.as_mut_ptr(), a.len());

        fn binary_in_place(kind: Binary, a: &mut [f32], b: &[f32]) where a == b => {
            let at = a.as_mut_ptr();
            (kernels.binary)(kind, at, b.as_ptr(), at, b.len())
        };

        fn glu(kind: Glu, gate: &[f32], up: &[f32], out: &mut [f32]) where gate == up == out =>
            (kernels.glu)(kind, gate.as_ptr(), up.as_ptr(), out.as_mut_ptr(), gate.len());

        fn sum(x: &[f32]) -> f32 where x => (kernels.sum)(x.as_ptr(), x.len());

        /// Divides by the root mean square, and multiplies by `gain` if there is one.
        fn rms_norm(eps: f32, x: &[f32], gain: Option<&[f32]>, out: &mut [f32]) where x == out =>
            (kernels.rms_norm)(eps, x.as_ptr(), gain.map(|gain| gain[..x.len()].as_ptr()), out.as_mut_ptr(), x.len());

        /// Replaces logits by `exp(logit - peak)`, with `peak` the largest of them and `floor`. Returns the peak and
        /// the sum.
        fn exponentiate(logits: &mut [f32], floor: f32) -> (f32, f32) where logits =>
            (kernels.exponentiate)(logits.as_mut_ptr(), logits.len(), floor);
    }
}
