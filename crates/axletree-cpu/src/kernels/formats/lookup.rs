//! Looks a block's indices up in its format's codebook.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::{Block, Format, Shared};
use crate::isa::{Ints, Isa};

/// A table of 16-bit points, whose count is a power of two from 256 to 2048.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Codebook {
    /// Each point between zeros, so that one load can put it in either half of a word.
    spaced: &'static [u16],
    /// The points' low bytes, and their high bytes.
    planes: [&'static [u8]; 2],
}

impl Codebook {
    pub(super) const NONE: Codebook = Codebook { spaced: &[], planes: [&[]; 2] };
}

/// What a [`Codebook`] points to.
#[repr(C, align(64))]
pub(super) struct Tables<const POINTS: usize, const SPACED: usize> {
    planes: [[u8; POINTS]; 2],
    spaced: [u16; SPACED],
}

impl<const POINTS: usize, const SPACED: usize> Tables<POINTS, SPACED> {
    pub(super) const fn of(points: &[u16]) -> Self {
        let (mut tables, mut index) = (Tables { planes: [[0; POINTS]; 2], spaced: [0; SPACED] }, 0);
        while index < POINTS {
            [tables.planes[0][index], tables.planes[1][index]] = points[index].to_le_bytes();
            tables.spaced[2 * index + 1] = points[index];
            index += 1;
        }
        tables
    }

    pub(super) const fn codebook(&'static self) -> Codebook {
        Codebook { spaced: &self.spaced, planes: [&self.planes[0], &self.planes[1]] }
    }
}

/// Pairs up the even bytes of two vectors, and their odd bytes. Doing it twice changes nothing.
#[inline(always)]
pub(super) unsafe fn transpose_bytes<I: Ints>([a, b]: [I; 2]) -> [I; 2] {
    let (even, odd) = (I::splat(0x00ff_00ff), I::splat(!0x00ff_00ff));
    [a & even | b.shl(8) & odd, a.shr(8) & even | b & odd]
}

/// Looks up the points of a series of blocks.
///
/// A tier that cannot permute a codebook loads them one by one, since gather instructions are slow on AMD and on patched
/// Intel processors. It keeps one block ahead, so that the scalar loads run beside the vector work and no vector waits
/// for them.
pub(in crate::kernels) struct Lookups<S: Isa, W> {
    /// Two blocks' indices as 16-bit values, each replaced by its point in time.
    slots: *mut [[S::I; 2]; 16],
    current: usize,
    has_next: bool,
    format: PhantomData<W>,
}

/// The memory that [`Lookups`] works in.
pub(in crate::kernels) type LookupSlots<S> = MaybeUninit<[[[<S as Isa>::I; 2]; 16]; 2]>;

impl<S: Isa, W: Format> Lookups<S, W> {
    const LOADS_POINTS: bool = W::LOOKUPS > 0 && !S::HAS_PERMUTE_BYTES;

    /// The slots must outlive it.
    #[inline(always)]
    pub(in crate::kernels) unsafe fn new(slots: &mut LookupSlots<S>, first: Block<S>) -> Self {
        let mut lookups =
            Lookups { slots: slots.as_mut_ptr().cast(), current: 0, has_next: false, format: PhantomData };
        if Self::LOADS_POINTS {
            lookups.advance(Some(first));
            for span in 0..W::SPANS {
                lookups.load_next_points(span);
            }
        }
        lookups
    }

    /// Starts a block, given the one after it. Each of its spans must then go through [`Lookups::shared`].
    #[inline(always)]
    pub(in crate::kernels) unsafe fn advance(&mut self, next: Option<Block<S>>) {
        (self.current, self.has_next) = (self.current ^ 1, next.is_some());
        if let Some(next) = next
            && Self::LOADS_POINTS
        {
            for span in 0..W::SPANS {
                for lookup in 0..W::LOOKUPS {
                    self.slot(self.current ^ 1, span)
                        .add(lookup)
                        .write(transpose_bytes(W::indices(next, span, lookup)));
                }
            }
        }
    }

    #[inline(always)]
    pub(in crate::kernels) unsafe fn shared(&self, block: Block<S>, span: usize) -> Shared<S> {
        if Self::LOADS_POINTS && self.has_next {
            self.load_next_points(span);
        }
        let mut points = [[S::I::splat(0); 2]; 2];
        for (lookup, points) in points.iter_mut().enumerate().take(W::LOOKUPS) {
            *points = if Self::LOADS_POINTS {
                transpose_bytes(self.slot(self.current, span).add(lookup).read())
            } else {
                let (indices, [low, high]) = (W::indices(block, span, lookup), W::CODEBOOK.planes);
                [S::permute_bytes(low, indices), S::permute_bytes(high, indices)]
            };
        }
        W::shared(block, span, points)
    }

    #[inline(always)]
    unsafe fn slot(&self, block: usize, span: usize) -> *mut [S::I; 2] {
        self.slots.add(block).cast::<[S::I; 2]>().add(span * W::LOOKUPS)
    }

    #[inline(always)]
    unsafe fn load_next_points(&self, span: usize) {
        let (halves, table) = (self.slot(self.current ^ 1, span).cast::<u16>(), W::CODEBOOK.spaced.as_ptr());
        for pair in 0..W::LOOKUPS * 2 * S::LANES {
            // Volatile, or the compiler would make it vector code again.
            let word = |half: usize| {
                let index = usize::from(halves.add(2 * pair + half).read_volatile());
                table.add(2 * index + 1 - half).cast::<u32>().read_unaligned()
            };
            halves.cast::<u32>().add(pair).write_volatile(word(0) | word(1));
        }
    }
}
