//! Chooses what a pool's next run holds. Older sequences go first, and the youngest give way.

use axletree_core::Result;

use super::{Pool, Sequence};

/// A prompt waits a run for a prefix that another is computing, if that saves this many tokens.
const WORTH_SHARING: usize = 16;
/// Cells that a prompt leaves to each other sequence, so that it is not evicted as soon as it has been computed.
const HEADROOM: usize = 16;

pub(super) struct Plan {
    /// Each sequence, with the count of its tokens to run.
    pub(super) parts: Vec<(Sequence, usize)>,
    /// How many of the first parts are singles.
    pub(super) singles: usize,
}

/// A sequence in the cache.
#[derive(Clone, Copy)]
struct Holder<'a> {
    sequence: Sequence,
    slot: usize,
    tokens: &'a [u32],
    cached: usize,
    wants_logits: bool,
}

impl Holder<'_> {
    fn pending(&self) -> usize {
        self.tokens.len() - self.cached
    }

    /// What it could take over from a sequence with these tokens. Its own last token must be run, for the logits.
    fn shared_with(&self, other: &[u32]) -> usize {
        self.tokens[..self.tokens.len() - 1].iter().zip(other).take_while(|(own, other)| own == other).count()
    }
}

impl Pool {
    /// `None` if no sequence wants logits.
    pub(super) fn schedule(&mut self) -> Result<Option<Plan>> {
        self.admit()?;
        loop {
            let (holders, plan) = (self.by_age(), self.plan());
            if !plan.parts.is_empty() {
                return Ok(Some(plan));
            }
            // The cache is full, or its slots are all idle. Alone in it, any sequence fits.
            let oldest = holders.iter().find(|holder| holder.wants_logits).map(|holder| holder.sequence);
            let youngest = holders.iter().map(|holder| holder.sequence).rfind(|&sequence| Some(sequence) != oldest);
            let Some(youngest) = youngest.filter(|_| oldest.is_some() || !self.waiting.is_empty()) else {
                return Ok(None);
            };
            self.evict(youngest);
            if oldest.is_none() {
                self.admit()?;
            }
        }
    }

    /// Gives free slots to those that wait, and each prompt the longest prefix that the cache has for it.
    fn admit(&mut self) -> Result<()> {
        for (slot, holder) in self.holders.iter_mut().enumerate().filter(|(_, holder)| holder.is_none()) {
            let Some(sequence) = self.waiting.pop_first() else { break };
            self.sequences.entry(sequence).and_modify(|state| state.slot = Some(slot));
            *holder = Some(sequence);
        }
        // Taking a prefix can cost a sequence the one that it offered, so each is found afresh.
        while let Some((from, to, len)) = self.best_prefix() {
            self.runner.cache.share(from, to, len)?;
        }
        Ok(())
    }

    /// For the oldest prompt that can gain: the slot to take a prefix from, its own slot, and the prefix's length.
    fn best_prefix(&self) -> Option<(usize, usize, usize)> {
        let holders = self.by_age();
        holders.iter().filter(|own| own.wants_logits && own.pending() > 1).find_map(|own| {
            let offers = holders.iter().map(|other| (other.slot, own.shared_with(&other.tokens[..other.cached])));
            let usable = offers.filter(|&(from, len)| len > own.cached && self.runner.cache.can_resume(from, len));
            usable.max_by_key(|&(_, len)| len).map(|(from, len)| (from, own.slot, len))
        })
    }

    fn plan(&self) -> Plan {
        let (inventory, holders) = (self.runner.inventory(), self.by_age());
        let wanting = || holders.iter().filter(|holder| holder.wants_logits);
        let is_single = |holder: &&Holder<'_>| holder.pending() == 1 && inventory.sequences > 1;
        let mut room = self.runner.cache.room();
        let mut parts: Vec<_> = wanting().filter(is_single).take(room).map(|holder| (holder.sequence, 1)).collect();
        let singles = parts.len();
        room -= singles;

        let (mut prompts, mut budget): (Vec<_>, _) =
            (wanting().filter(|holder| !is_single(holder)).collect(), inventory.batch_len);
        while budget > 0 && !prompts.is_empty() {
            let prompt = prompts.remove(0);
            let older = wanting().take_while(|other| other.sequence < prompt.sequence).count();
            if prompt.pending() + older * HEADROOM > room {
                break;
            }
            let mut end = prompt.tokens.len().min(prompt.cached + budget);
            prompts.retain(|later| {
                let shared = later.shared_with(prompt.tokens);
                let waits = shared >= later.cached + WORTH_SHARING && shared > prompt.cached;
                if waits && inventory.forgets() {
                    // It can take the prefix over only while that is the last thing computed.
                    end = end.min(shared);
                }
                !waits
            });
            parts.push((prompt.sequence, end - prompt.cached));
            room -= prompt.pending();
            // A run carries one prompt's recurrent state.
            budget = if inventory.file.config().is_recurrent() { 0 } else { budget - (end - prompt.cached) };
        }
        Plan { parts, singles }
    }

    fn by_age(&self) -> Vec<Holder<'_>> {
        let holder = |(slot, holder): (usize, &Option<Sequence>)| {
            let (sequence, cached) = ((*holder)?, self.runner.cache.len(slot));
            let state = &self.sequences[&sequence];
            Some(Holder { sequence, slot, tokens: &state.tokens, cached, wants_logits: state.wants_logits })
        };
        let mut holders: Vec<_> = self.holders.iter().enumerate().filter_map(holder).collect();
        holders.sort_by_key(|holder| holder.sequence);
        holders
    }

    /// Its tokens are kept, and are run again when there is room.
    fn evict(&mut self, sequence: Sequence) {
        let state = &self.sequences[&sequence];
        let loses_work = state.slot.is_some_and(|slot| self.runner.cache.len(slot) > 0);
        if loses_work && !std::mem::replace(&mut self.has_evicted, true) {
            tracing::warn!(
                "the pool is full, so some sequences will be computed twice; raise its context or sequences"
            );
        }
        self.waiting.extend(state.wants_logits.then_some(sequence));
        self.vacate(sequence);
    }
}
