//! How weights are laid out for the matrix kernels.
//!
//! Rows are grouped in panels of one row per vector lane. Each unit of a block, such as a scale or four bytes of
//! codes, is stored for all the panel's rows side by side, so what lies at byte `o` of a row's blocks is one vector
//! load at byte `o * lanes` of the panel. Only positions change, so repacking loses nothing.

use std::ops::Range;

use axletree_core::{DType, Layout};

/// A run of equal units in a block: their width in bytes, and their count.
pub(crate) type Field = (usize, usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Packing {
    lanes: usize,
    fields: &'static [Field],
    layout: Layout,
}

impl Packing {
    pub(crate) fn new(lanes: usize, fields: &'static [Field], layout: &Layout) -> Packing {
        Packing { lanes, fields, layout: *layout }
    }

    /// Whether padding adds at most a twentieth to a matrix. Any other is better left as it lies.
    pub(crate) fn is_compact(lanes: usize, rows: usize) -> bool {
        rows.next_multiple_of(2 * lanes) - rows <= rows / 20
    }

    /// Bytes in each matrix of a stack. The tiles work on pairs of panels, so the rows are padded to that.
    pub(crate) fn matrix_bytes(&self) -> usize {
        self.layout.shape()[1].next_multiple_of(2 * self.lanes).saturating_mul(self.layout.row_bytes())
    }

    pub(crate) fn size(&self) -> usize {
        self.matrix_bytes().saturating_mul(self.layout.shape()[2] * self.layout.shape()[3])
    }

    /// Stores ordinary bytes, starting `offset` bytes into the tensor.
    ///
    /// # Safety
    /// `packed` holds the whole tensor, with exclusive access, and the range lies in it.
    pub(crate) unsafe fn write(&self, packed: *mut u8, offset: usize, data: &[u8]) {
        for (row, within, part) in self.rows_of(offset, data.len()) {
            // SAFETY: the row is in the tensor, and each plain side is one whole row.
            unsafe {
                if within.len() == self.layout.row_bytes() {
                    self.transfer::<true>(packed, row, 0, data[part].as_ptr().cast_mut(), within.len());
                } else {
                    let mut merged = vec![0; self.layout.row_bytes()];
                    self.read_blocks(packed, row, 0, &mut merged);
                    merged[within].copy_from_slice(&data[part]);
                    self.transfer::<true>(packed, row, 0, merged.as_mut_ptr(), merged.len());
                }
            }
        }
    }

    /// Reads ordinary bytes, starting `offset` bytes into the tensor.
    ///
    /// # Safety
    /// `packed` holds the whole tensor, and the range lies in it.
    pub(crate) unsafe fn read(&self, packed: *const u8, offset: usize, data: &mut [u8]) {
        for (row, within, part) in self.rows_of(offset, data.len()) {
            // SAFETY: the row is in the tensor.
            unsafe {
                if within.len() == self.layout.row_bytes() {
                    self.read_blocks(packed, row, 0, &mut data[part]);
                } else {
                    let mut whole = vec![0; self.layout.row_bytes()];
                    self.read_blocks(packed, row, 0, &mut whole);
                    data[part].copy_from_slice(&whole[within]);
                }
            }
        }
    }

    /// Reads whole blocks of one row, from byte `start` of it. Rows count through the whole stack.
    ///
    /// # Safety
    /// `packed` holds the whole tensor, and the blocks lie in it.
    pub(crate) unsafe fn read_blocks(&self, packed: *const u8, row: usize, start: usize, blocks: &mut [u8]) {
        // SAFETY: the packed side is only read.
        unsafe { self.transfer::<false>(packed.cast_mut(), row, start, blocks.as_mut_ptr(), blocks.len()) }
    }

    /// Each row that a byte range touches, the bytes of the row, and where those are in the range.
    fn rows_of(&self, offset: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        let row_bytes = self.layout.row_bytes().max(1);
        (offset / row_bytes..(offset + len).div_ceil(row_bytes)).map(move |row| {
            let (start, end) = (offset.max(row * row_bytes), (offset + len).min((row + 1) * row_bytes));
            (row, start - row * row_bytes..end - row * row_bytes, start - offset..end - offset)
        })
    }

    #[allow(unsafe_op_in_unsafe_fn)]
    unsafe fn transfer<const PACK: bool>(&self, packed: *mut u8, row: usize, start: usize, plain: *mut u8, len: usize) {
        let (dtype, rows, lanes) = (self.layout.dtype(), self.layout.shape()[1], self.lanes);
        let (matrix, row) = (row / rows, row % rows);
        let lane = row % lanes;
        let panel = packed.add(matrix * self.matrix_bytes() + (row - lane) * self.layout.row_bytes() + start * lanes);
        let whole_row = [(self.fields[0].0, len / self.fields[0].0)];
        let fields = if dtype.is_quantized() { self.fields } else { &whole_row };
        let has_fifth_bits = has_fifth_bits(dtype);
        let mut at = 0;
        while at < len {
            for &(width, count) in fields {
                let (packed, plain) = (panel.add(at * lanes + lane * width), plain.add(at));
                match width {
                    4 if has_fifth_bits && count == 1 => {
                        units::<u32, PACK>(packed, lanes, plain, 1, spread_bits::<PACK>)
                    }
                    4 => units::<u32, PACK>(packed, lanes, plain, count, |unit| unit),
                    2 => units::<u16, PACK>(packed, lanes, plain, count, |unit| unit),
                    _ => units::<u8, PACK>(packed, lanes, plain, count, |unit| unit),
                }
                at += width * count;
            }
        }
    }
}

#[inline(always)]
unsafe fn units<T, const PACK: bool>(
    packed: *mut u8,
    lanes: usize,
    plain: *mut u8,
    count: usize,
    change: impl Fn(T) -> T,
) {
    for index in 0..count {
        // SAFETY: the caller's row holds `count` units on both sides.
        unsafe {
            let (packed, plain) = (packed.cast::<T>().add(index * lanes), plain.cast::<T>().add(index));
            let (from, to) = if PACK { (plain, packed) } else { (packed, plain) };
            to.write_unaligned(change(from.read_unaligned()));
        }
    }
}

/// Whether the type's field of one word goes through [`spread_bits`].
pub(crate) const fn has_fifth_bits(dtype: DType) -> bool {
    matches!(dtype, DType::Q5_0 | DType::Q5_1)
}

/// Rotating a bit's 5-bit index by two places is four exchanges of index bits, each a mask and a shift.
pub(crate) const FIFTH_BIT_EXCHANGES: [(u32, usize); 4] =
    [(0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12), (0x0000_ff00, 8)];

/// Moves bit `4s + j` to bit `s` of byte `j`, or back, so that one shift lines four fifth bits up with their codes.
fn spread_bits<const FORWARD: bool>(mut bits: u32) -> u32 {
    for step in 0..4 {
        let (mask, shift) = FIFTH_BIT_EXCHANGES[if FORWARD { step } else { 3 - step }];
        let differing = (bits ^ bits >> shift) & mask;
        bits ^= differing | differing << shift;
    }
    bits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fifth_bits_spread_and_return() {
        for bit in 0..32 {
            let spread = spread_bits::<true>(1 << bit);
            assert_eq!(spread, 1 << (bit % 4 * 8 + bit / 4));
            assert_eq!(spread_bits::<false>(spread), 1 << bit);
        }
    }
}
