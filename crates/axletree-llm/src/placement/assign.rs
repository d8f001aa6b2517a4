//! Gives each unit of the model a device: the last units to the best devices, and the first to the CPU.

use axletree_core::{Device, Result, Split};

use super::arrangement::Home;
use super::balance::{Bin, Cuts, fits};
use super::fit::Fitter;
use crate::SplitMode;

impl Fitter<'_> {
    /// The home of each unit. Where the user's choices leave no way to fit, it overfills.
    pub(super) fn assign_units(&self) -> Result<Vec<Home>> {
        let layers = self.inventory.layers();
        let mut units = vec![Home::Whole(self.request.cpu.clone()); layers + 2];
        let first = match self.options.gpu_layers {
            Some(0) => return Ok(units),
            Some(count) if count < layers => layers + 1 - count,
            _ => 0,
        };
        let mut end = units.len();
        if let Some(rows @ Home::Rows { members, .. }) = &self.rows {
            let bins = members.iter().map(|member| self.bin(member, rows, None, end)).collect::<Result<Vec<_>>>()?;
            let holds = |start: usize| bins.chunks(1).all(|bin| fits(bin, &[start, end]));
            let start = (first..end).find(|&start| self.must_offload() || holds(start)).unwrap_or(end);
            units[start..].fill(rows.clone());
            return Ok(units);
        }
        if let (Some(main), None) = (&self.request.main, &self.request.shares)
            && fits(&[self.bin(main, &Home::Whole(main.clone()), None, end)?], &[first, end])
        {
            units[first..].fill(Home::Whole(main.clone()));
            return Ok(units);
        }

        for (rank, group) in self.request.groups.iter().enumerate() {
            let share = |index: usize| self.request.shares.as_ref().map(|shares| shares[index]);
            let bins = group
                .iter()
                .enumerate()
                .map(|(index, device)| self.bin(device, &Home::Whole(device.clone()), share(index), end));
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
                units[ends[0]..ends[1]].fill(Home::Whole(device.clone()));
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

    /// The row split over the best rank, if the user asked for one and there are devices enough.
    pub(super) fn row_split(&self) -> Result<Option<Home>> {
        let (SplitMode::Row, Some(group), Some(main)) =
            (self.options.split_mode, self.request.groups.first(), &self.request.main)
        else {
            return Ok(None);
        };
        let caches = &self.inventory.items[self.inventory.weight_count()..];
        let cache_bytes: u64 = caches.iter().map(|item| item.layout.size() as u64).sum();
        let mut shares = Vec::new();
        for (index, device) in group.iter().enumerate() {
            let share = match &self.request.shares {
                Some(shares) => shares[index],
                None => self.capacities.of(device)?.unwrap_or(u64::MAX).saturating_sub(if device == main {
                    cache_bytes
                } else {
                    0
                }) as f64,
            };
            if share > 0.0 || device == main {
                shares.push((device.clone(), share as f32));
            }
        }
        if shares.len() < 2 {
            return Ok(None);
        }
        let mut members: Vec<Device> = shares.iter().map(|(device, _)| device.clone()).collect();
        members.sort_by_key(|member| member != main);
        Ok(Some(Home::Rows { split: Split::new(&shares, main)?, members }))
    }

    /// What `device` takes of units whose home is `home`. Without a `share` from the user, its share is its capacity.
    /// Better devices hold the units from `end` on.
    fn bin(&self, device: &Device, home: &Home, share: Option<f64>, end: usize) -> Result<Bin> {
        let (mut unit_bytes, mut fixed_bytes) = (vec![0; self.inventory.layers() + 2], 0);
        if share == Some(0.0) {
            return Ok(Bin { unit_bytes, fixed_bytes, room: 0, share: 0.0 });
        }
        for (item, pin) in self.inventory.items.iter().zip(&self.pins) {
            let parts = pin.as_ref().unwrap_or(home).bytes(&item.layout)?;
            let bytes: u64 = parts.iter().filter(|(holder, _)| holder == device).map(|(_, bytes)| bytes).sum();
            *if pin.is_some() { &mut fixed_bytes } else { &mut unit_bytes[item.unit] } += bytes;
        }
        let capacity = self.capacities.of(device)?.unwrap_or(u64::MAX);
        let room = capacity.min(self.left_by_cpu(device, end)).saturating_sub(fixed_bytes + self.reserve(device));
        Ok(Bin { unit_bytes, fixed_bytes, room, share: share.unwrap_or(capacity.max(1) as f64) })
    }

    /// What an integrated GPU may take of the memory in which the CPU keeps the rest of the units before `end`.
    fn left_by_cpu(&self, device: &Device, end: usize) -> u64 {
        let Some(shared) = self.capacities.shared_with_cpu(device) else { return u64::MAX };
        let (cpu, mut all, mut resident) = (&self.request.cpu, 0, 0);
        let on_cpu = Home::Whole(cpu.clone());
        for (item, pin) in self.inventory.items.iter().zip(&self.pins) {
            if pin.as_ref().map_or(item.unit < end, |pin| pin.involves(cpu) || pin.involves(device)) {
                let bytes = cpu.buffer_type().allocated_size(&item.layout) as u64;
                all += bytes;
                resident += if on_cpu.maps(item) { 0 } else { bytes };
            }
        }
        // Moving a layer to the CPU frees only what the system can page out there.
        let left = shared.saturating_sub(self.reserve(cpu));
        if all + self.reserve(device) <= left { left } else { left.saturating_sub(resident) }
    }
}
