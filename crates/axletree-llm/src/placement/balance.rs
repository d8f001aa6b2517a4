//! Cuts a row of units into consecutive stretches, one for each device, in proportion to the devices' shares.

/// A device, as far as balancing is concerned.
#[derive(Clone, Debug)]
pub(super) struct Bin {
    /// What each unit takes here.
    pub(super) unit_bytes: Vec<u64>,
    /// What it holds whatever the cut.
    pub(super) fixed_bytes: u64,
    /// The most that units may add.
    pub(super) room: u64,
    pub(super) share: f64,
}

/// How to cut the units before `end`. A cut is the first unit of each bin, and then `end`.
pub(super) struct Cuts {
    /// For each bin and first unit: the least imbalance of this bin and the later ones, and where this one ends.
    best: Vec<Vec<Option<(f64, usize)>>>,
}

impl Cuts {
    /// Minimizes the sum of `bytes² / share`, which is least when bytes are proportional to shares.
    pub(super) fn new(bins: &[Bin], end: usize, respect_room: bool) -> Cuts {
        let mut later: Vec<_> = (0..=end).map(|start| (start == end).then_some((0.0, end))).collect();
        let mut best = Vec::new();
        for bin in bins.iter().rev() {
            let best_from = |start: usize| {
                let loads = bin.unit_bytes[start..end].iter().scan(0, |load, bytes| {
                    *load += bytes;
                    Some(*load)
                });
                let allowed = |&load: &u64| bin.share > 0.0 && (!respect_room || load <= bin.room);
                let options =
                    [0].into_iter().chain(loads.take_while(allowed)).zip(start..).filter_map(|(load, stop)| {
                        let own =
                            if bin.share > 0.0 { ((bin.fixed_bytes + load) as f64).powi(2) / bin.share } else { 0.0 };
                        later[stop].map(|(rest, _)| (own + rest, stop))
                    });
                options.min_by(|a, b| a.0.total_cmp(&b.0))
            };
            later = (0..=end).map(best_from).collect();
            best.insert(0, later.clone());
        }
        Cuts { best }
    }

    /// The best cut of the units from `start` on, if there is one.
    pub(super) fn from(&self, start: usize) -> Option<Vec<usize>> {
        let mut cut = vec![start];
        for best in &self.best {
            cut.push(best[*cut.last()?]?.1);
        }
        Some(cut)
    }
}

pub(super) fn fits(bins: &[Bin], cut: &[usize]) -> bool {
    bins.iter().zip(cut.windows(2)).all(|(bin, ends)| bin.unit_bytes[ends[0]..ends[1]].iter().sum::<u64>() <= bin.room)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn bin(unit_bytes: &[u64], room: u64, share: f64) -> Bin {
        Bin { unit_bytes: unit_bytes.to_vec(), fixed_bytes: 0, room, share }
    }

    #[test]
    fn shares_are_followed_and_a_zero_share_gets_nothing() {
        let bins = [3.0, 0.0, 1.0].map(|share| bin(&[5; 8], u64::MAX, share));
        assert_eq!(Cuts::new(&bins, 8, true).from(0).unwrap(), [0, 6, 6, 8]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(4), ..Default::default() })]

        #[test]
        fn equal_devices_balance_to_within_one_unit(units in prop::collection::vec(1u64..1000, 1..40)) {
            let bins = vec![bin(&units, u64::MAX, 1.0); 2];
            let (first, second) = units.split_at(Cuts::new(&bins, units.len(), true).from(0).unwrap()[1]);
            prop_assert!(first.iter().sum::<u64>().abs_diff(second.iter().sum()) <= *units.iter().max().unwrap());
        }

        #[test]
        fn a_cut_is_found_exactly_when_one_fits(
            units in prop::collection::vec(1u64..100, 1..12),
            rooms in prop::array::uniform3(0u64..300),
        ) {
            let (bins, end) = (rooms.map(|room| bin(&units, room, room as f64)), units.len());
            let exists = (0..=end).any(|a| (a..=end).any(|b| fits(&bins, &[0, a, b, end])));
            let found = Cuts::new(&bins, end, true).from(0);
            prop_assert_eq!(found.is_some(), exists);
            prop_assert!(found.is_none_or(|cut| fits(&bins, &cut)));
        }
    }
}
