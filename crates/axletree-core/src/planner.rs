//! Hands out offsets in buffers that do not exist yet, and reuses those that are given back.

use std::collections::{BTreeMap, BTreeSet};

use crate::BufferTypeInfo;

/// A range of one of the planned buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) buffer: usize,
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

/// Best-fit allocation, in logarithmic time per call.
pub(crate) struct Planner {
    alignment: usize,
    max_size: usize,
    sizes: Vec<usize>,
    /// Each hole's size, by buffer and offset.
    holes: BTreeMap<(usize, usize), usize>,
    /// The same holes as size, buffer and offset.
    by_size: BTreeSet<(usize, usize, usize)>,
}

impl Planner {
    pub(crate) fn new(memory: &BufferTypeInfo) -> Planner {
        let (holes, by_size) = Default::default();
        Planner { alignment: memory.alignment, max_size: memory.max_size, sizes: Vec::new(), holes, by_size }
    }

    /// A tensor larger than any buffer gets one to itself, which then cannot be allocated.
    pub(crate) fn allocate(&mut self, size: usize) -> Slot {
        let size = size.next_multiple_of(self.alignment);
        if size == 0 {
            self.sizes.resize(self.sizes.len().max(1), 0);
            return Slot::default();
        }
        if let Some(&(room, buffer, offset)) = self.by_size.range((size, 0, 0)..).next() {
            self.remove_hole(buffer, offset);
            self.add_hole(buffer, offset + size, room - size);
            return Slot { buffer, offset, size };
        }
        if let Some(&end) = self.sizes.last() {
            let buffer = self.sizes.len() - 1;
            let offset = self.hole_ending_at(buffer, end).unwrap_or(end);
            if offset.checked_add(size).is_some_and(|end| end <= self.max_size) {
                self.remove_hole(buffer, offset);
                self.sizes[buffer] = offset + size;
                return Slot { buffer, offset, size };
            }
        }
        self.sizes.push(size);
        Slot { buffer: self.sizes.len() - 1, offset: 0, size }
    }

    pub(crate) fn release(&mut self, Slot { buffer, offset, size }: Slot) {
        if size > 0 {
            let end = offset + size + self.remove_hole(buffer, offset + size);
            let start = self.hole_ending_at(buffer, offset).unwrap_or(offset);
            self.remove_hole(buffer, start);
            self.add_hole(buffer, start, end - start);
        }
    }

    /// The size that each buffer must have.
    pub(crate) fn sizes(self) -> Vec<usize> {
        // Rounding a tensor up must not push its buffer over a limit that the tensor itself meets.
        let rounded_limit = self.max_size.checked_next_multiple_of(self.alignment);
        self.sizes.into_iter().map(|size| if Some(size) == rounded_limit { self.max_size } else { size }).collect()
    }

    fn hole_ending_at(&self, buffer: usize, end: usize) -> Option<usize> {
        let (&(_, offset), size) = self.holes.range((buffer, 0)..(buffer, end)).next_back()?;
        (offset + size == end).then_some(offset)
    }

    fn add_hole(&mut self, buffer: usize, offset: usize, size: usize) {
        if size > 0 {
            self.holes.insert((buffer, offset), size);
            self.by_size.insert((size, buffer, offset));
        }
    }

    fn remove_hole(&mut self, buffer: usize, offset: usize) -> usize {
        let size = self.holes.remove(&(buffer, offset)).unwrap_or(0);
        self.by_size.remove(&(size, buffer, offset));
        size
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn live_slots_never_overlap(steps in prop::collection::vec((0usize..3000, any::<Option<usize>>()), 1..200)) {
            let mut planner = Planner::new(&BufferTypeInfo::new("test").max_size(8192));
            let (mut live, mut all) = (Vec::<Slot>::new(), Vec::new());
            for (size, release) in steps {
                let slot = planner.allocate(size);
                prop_assert!(slot.size >= size && slot.offset.is_multiple_of(64));
                for other in live.iter().filter(|other| other.buffer == slot.buffer) {
                    let span = |slot: &Slot| slot.offset..slot.offset + slot.size;
                    prop_assert!(!crate::order::intersect(&span(&slot), &span(other)));
                }
                live.push(slot);
                all.push(slot);
                if let Some(index) = release {
                    planner.release(live.swap_remove(index % live.len()));
                }
            }
            let sizes = planner.sizes();
            prop_assert!(sizes.iter().all(|&size| size <= 8192));
            prop_assert!(all.iter().all(|slot| slot.offset + slot.size <= sizes[slot.buffer]));
        }
    }

    #[test]
    fn neighbouring_holes_merge_and_the_last_one_grows() {
        let mut planner = Planner::new(&BufferTypeInfo::new("test"));
        let slots = [64, 128, 64].map(|size| planner.allocate(size));
        [0, 2, 1].into_iter().for_each(|index| planner.release(slots[index]));
        assert_eq!(planner.allocate(320).offset, 0);
        assert_eq!(planner.sizes(), [320]);
    }
}
