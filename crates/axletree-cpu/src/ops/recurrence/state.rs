//! One thread's part of a head's state: every key, and some of the values.
#![forbid(unsafe_code)]

use axletree_core::Unary;

use crate::kernels::{Decay, Simd, Update};

pub(super) struct State<'a> {
    pub(super) simd: Simd<'a>,
    pub(super) entries: &'a mut [f32],
    /// Whether there is a row for each key, rather than for each value.
    pub(super) is_by_key: bool,
    /// A decay that the entries have yet to be multiplied by, which saves a multiplication for each of them.
    pub(super) pending: f32,
    /// What the next update adds. It is padded to a whole row.
    pub(super) values: &'a mut [f32],
    /// The state times the last update's query, and times its probe.
    pub(super) read: &'a mut [f32],
    pub(super) probed: &'a mut [f32],
}

impl State<'_> {
    /// Sets `probed` without changing the state.
    pub(super) fn probe(&mut self, probe: &[f32]) {
        if self.is_by_key {
            self.values.fill(0.0);
            self.update(Decay::None, probe, probe, Some(probe), false);
        } else {
            let rows = self.entries.chunks_exact(probe.len());
            self.probed.iter_mut().zip(rows).for_each(|(sum, row)| *sum = self.simd.dot(row, probe));
        }
    }

    /// Decays the state, adds `key ⊗ values`, and reads it. If it `settles`, the entries are then the state itself.
    pub(super) fn update(
        &mut self,
        mut decay: Decay,
        key: &[f32],
        query: &[f32],
        probe: Option<&[f32]>,
        settles: bool,
    ) {
        if let Decay::Uniform(factor) = decay {
            self.pending *= factor;
            // Far from 1, the values that are divided by it could overflow.
            let can_wait = !settles && (1e-6..1e6).contains(&self.pending);
            decay = if can_wait { Decay::None } else { Decay::Uniform(std::mem::replace(&mut self.pending, 1.0)) };
        }
        let scale = |values: &mut [f32], scale| {
            if scale != 1.0 {
                self.simd.unary_in_place(Unary::Affine { scale, bias: 0.0 }, values);
            }
        };
        scale(self.values, self.pending.recip());
        let update = Update { decay, key, values: self.values, query, probe };
        self.simd.update_state(self.is_by_key, self.entries, &update, [self.read, self.probed]);
        scale(self.read, self.pending);
        scale(self.probed, self.pending);
    }
}
