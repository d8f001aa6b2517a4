//! The row kernels, as safe functions on slices. Slices that must be equally long panic if they are not.

use axletree_core::{Binary, Glu, Unary};

use super::{Decay, Kernels, Update};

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

    /// The columns in a panel of [`Simd::add_matmul`].
    pub(crate) fn panel_width(self) -> usize {
        2 * self.0.lanes
    }

    /// The values in a row of a recurrent state that has a row for each key.
    pub(crate) fn state_width(self) -> usize {
        self.0.state_width
    }

    /// Adds `a [rows][depth]` times `panel [depth][panel_width]` to `sums [rows][panel_width]`.
    pub(crate) fn add_matmul(self, a: &[f32], panel: &[f32], sums: &mut [f32]) {
        let (depth, rows) = (panel.len() / self.panel_width(), sums.len() / self.panel_width());
        assert!(depth > 0 && a.len() == rows * depth);
        // SAFETY: the CPU has the tier, and the kernel takes its sizes from the same lengths.
        unsafe { (self.0.add_matmul)(a, panel, sums.as_mut_ptr()) }
    }

    /// Applies an update to a state with a row for each key or for each value, and gives what it read.
    pub(crate) fn update_state(
        self,
        is_by_key: bool,
        state: &mut [f32],
        update: &Update,
        [read, probed]: [&mut [f32]; 2],
    ) {
        let (keys, values) = (update.key.len(), update.values.len());
        assert!(state.len() == keys * values && [read.len(), probed.len()] == [values; 2]);
        assert!(update.query.len() == keys && update.probe.is_none_or(|probe| probe.len() == keys));
        assert!(match update.decay {
            Decay::PerKey(factors) => factors.len() == keys,
            Decay::PerEntry(factors) => factors.len() == state.len() && !is_by_key,
            Decay::None | Decay::Uniform(_) => true,
        });
        assert!(!is_by_key || values == self.state_width());
        let kernel = if is_by_key { self.0.update_by_key } else { self.0.update_by_value };
        // SAFETY: the CPU has the tier, and every slice is as long as the kernel takes it to be.
        unsafe { kernel(state.as_mut_ptr(), update, read.as_mut_ptr(), probed.as_mut_ptr()) }
    }

    checked! {
        kernels;

        fn dot(a: &[f32], b: &[f32]) -> f32 where a == b => (kernels.dot)(a.as_ptr(), b.as_ptr(), a.len());

        fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) where sums == a == b =>
            (kernels.add_products)(sums.as_mut_ptr(), a.as_ptr(), b.as_ptr(), a.len());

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
