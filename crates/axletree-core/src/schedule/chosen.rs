//! Copies, of a borrowed stack of experts, only those that a batch has chosen.

use std::ops::Range;

use crate::{Buffer, DType, Layout, Result, Stream, Tensor};

/// The host fills one part of the pinned memory while the device fetches the others.
const STAGES: usize = 4;
const STAGE_BYTES: usize = 4 << 20;

/// The most bytes that are copied for these ids.
pub(super) fn most_bytes(experts: &Layout, ids: &Layout) -> usize {
    experts.shape()[2].min(ids.len()) * experts.strides()[2]
}

/// The pinned memory that these experts pass through.
pub(super) fn staging_bytes(experts: &Layout) -> usize {
    STAGES * experts.size().min(STAGE_BYTES)
}

/// The same values in the ordinary format, which a device can be sent as they are.
pub(super) fn plain(weights: &Layout) -> Layout {
    Layout::new(weights.dtype(), &weights.shape()).unwrap_or(*weights)
}

/// What a session keeps between such copies, so that they allocate nothing.
#[derive(Default)]
pub(super) struct Chooser {
    ids: Vec<i32>,
    is_chosen: Vec<bool>,
    /// For a device that repacks the experts as it is written to.
    unpacked: Vec<u8>,
    next_stage: usize,
    /// The bytes of the last copy.
    pub(super) copied: usize,
}

impl Chooser {
    /// Waits for the ids. Given a stream and pinned memory, `to` is plain and is written in the background.
    pub(super) fn copy(
        &mut self,
        ids: &Tensor,
        [from, to]: [&Tensor; 2],
        background: Option<(&Stream, &Buffer)>,
    ) -> Result<()> {
        let [_, _, count, _] = from.layout().shape();
        self.choose(ids, count)?;
        let (expert_bytes, mut first) = (from.layout().strides()[2], 0);
        self.copied = 0;
        while let Some(start) = (first..count).find(|&expert| self.is_chosen[expert]) {
            first = (start..count).find(|&expert| !self.is_chosen[expert]).unwrap_or(count);
            let bytes = start * expert_bytes..first * expert_bytes;
            self.copied += bytes.len();
            match background {
                Some((stream, staging)) => self.send([from, to], bytes, stream, staging)?,
                None => to.copy_part_from(from, bytes, &mut self.unpacked)?,
            }
        }
        Ok(())
    }

    /// Ids that name no expert are left for the product to report.
    fn choose(&mut self, ids: &Tensor, count: usize) -> Result<()> {
        let ([used, tokens, ..], [step, row, ..]) = (ids.layout().shape(), ids.layout().strides());
        self.ids.resize(ids.layout().size() / 4, 0);
        ids.read_at(0, &mut self.ids)?;
        self.is_chosen.clear();
        self.is_chosen.resize(count, false);
        for index in 0..used * tokens {
            let id = self.ids[(index % used * step + index / used * row) / 4];
            if let Some(is_chosen) = usize::try_from(id).ok().and_then(|id| self.is_chosen.get_mut(id)) {
                *is_chosen = true;
            }
        }
        Ok(())
    }

    fn send(&mut self, [from, to]: [&Tensor; 2], bytes: Range<usize>, stream: &Stream, staging: &Buffer) -> Result<()> {
        // This is the one type whose values are a byte each.
        let part = |buffer: &Buffer, offset, len| buffer.tensor(Layout::new(DType::F8_E4M3, &[len])?.at(offset)?);
        let room = (staging.size() / STAGES).clamp(1, STAGE_BYTES);
        // Whole groups of rows are the quickest to unpack.
        let group = from.layout().row_bytes().saturating_mul(64).clamp(1, room);
        let piece = room / group * group;
        for start in bytes.clone().step_by(piece) {
            let len = piece.min(bytes.end - start);
            let stage = part(staging, self.next_stage * room, len)?;
            self.next_stage = (self.next_stage + 1) % STAGES;
            from.read_into(start, &stage)?;
            let _ = stream.copy(&stage, &part(to.buffer(), to.layout().offset() + start, len)?)?;
        }
        Ok(())
    }
}
