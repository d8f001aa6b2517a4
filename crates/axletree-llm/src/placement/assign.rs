//! Gives each unit of the model a device: the last units to the best devices, and the first to the CPU.

use axletree_core::{Device, Result};

use super::balance::{Bin, Cuts, fits};
use super::fit::Fitter;

impl Fitter<'_> {
    /// The device of each unit. Where the user's choices leave no way to fit, it overfills.
    pub(super) fn assign_units(&self) -> Result<Vec<Device>> {
        let layers = self.inventory.layers();
        let mut units = vec![self.request.cpu.clone(); layers + 2];
        let first = match self.options.gpu_layers {
            Some(0) => return Ok(units),
            Some(count) if count < layers => layers + 1 - count,
            _ => 0,
        };
        if let (Some(main), None) = (&self.request.main, &self.request.shares)
            && fits(&[self.bin(main, None)?], &[first, units.len()])
        {
            units[first..].fill(main.clone());
            return Ok(units);
        }

        let mut end = units.len();
        for (rank, group) in self.request.groups.iter().enumerate() {
            let share = |index: usize| self.request.shares.as_ref().map(|shares| shares[index]);
            let bins = group.iter().enumerate().map(|(index, device)| self.bin(device, share(index)));
            let bins = bins.collect::<Result<Vec<_>>>()?;
            // The user's proportions are kept even where others would fit more.
            let cuts = Cuts::new(&bins, end, self.request.shares.is_none());
            let mut cut = (first..=end).filter_map(|start| cuts.from(start)).find(|cut| fits(&bins, cut));
            let must_take_the_rest = self.must_offload() && rank + 1 == self.request.groups.len();
            if must_take_the_rest && cut.as_ref().is_none_or(|cut| cut[0] > first) {
                cut = Cuts::new(&bins, end, false).from(first);
            }
            let Some(cut) = cut else { continue };
            for (device, ends) in group.iter().zip(cut.windows(2)) {
                units[ends[0]..ends[1]].fill(device.clone());
            }
            end = cut[0];
            if end == first {
                break;
            }
        }
        Ok(units)
    }

    fn must_offload(&self) -> bool {
        self.options.gpu_layers.is_some() || self.options.strict
    }

    /// Without a `share` from the user, a device's share is its capacity.
    fn bin(&self, device: &Device, share: Option<f64>) -> Result<Bin> {
        let (mut unit_bytes, mut fixed_bytes) = (vec![0; self.inventory.layers() + 2], 0);
        if share == Some(0.0) {
            return Ok(Bin { unit_bytes, fixed_bytes, room: 0, share: 0.0 });
        }
        for (item, pin) in self.inventory.items.iter().zip(&self.pins) {
            let bytes = device.buffer_type().allocated_size(&item.layout) as u64;
            match pin {
                None => unit_bytes[item.unit] += bytes,
                Some(pinned) if pinned == device => fixed_bytes += bytes,
                Some(_) => {}
            }
        }
        let capacity = self.capacities.of(device)?.unwrap_or(u64::MAX);
        let room = capacity.saturating_sub(fixed_bytes + self.reserve(device));
        Ok(Bin { unit_bytes, fixed_bytes, room, share: share.unwrap_or(capacity.max(1) as f64) })
    }
}
