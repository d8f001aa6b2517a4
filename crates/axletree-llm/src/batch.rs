//! Lays out tokens of several sequences as the inputs of one run.

use axletree_core::{Dim, Error, ErrorKind, Result, Session};

use crate::cache::{Cache, TrackMap};
use crate::graph::{BatchShape, Inputs};
use crate::inventory::{Inventory, KV_PADDING};

/// F16 bit patterns of the mask.
pub(crate) const VISIBLE: u16 = 0;
pub(crate) const HIDDEN: u16 = 0xFC00;

/// Tokens that continue one sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span<'a> {
    pub(crate) slot: usize,
    /// The first one's position.
    pub(crate) start: usize,
    pub(crate) tokens: &'a [u32],
    /// How many of the last need logits.
    pub(crate) outputs: usize,
}

/// What to run: first spans of one token each, which only a graph for several sequences takes, and then any others.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spans<'a> {
    pub(crate) singles: &'a [Span<'a>],
    pub(crate) prompts: &'a [Span<'a>],
    /// Whether to pad to a [`rounded`] size.
    pub(crate) rounds: bool,
}

impl<'a> Spans<'a> {
    pub(crate) fn all(&self) -> impl Iterator<Item = &'a Span<'a>> + use<'a> {
        self.singles.iter().chain(self.prompts)
    }
}

/// One of a few sizes, so that batches share executables. It adds less than a quarter, and less than 16.
pub(crate) fn rounded(len: usize) -> usize {
    len.next_multiple_of((len.next_power_of_two() / 8).clamp(1, 16))
}

#[derive(Clone, Copy, Debug)]
struct Row {
    slot: usize,
    position: usize,
    token: u32,
}

/// Its vectors are kept, so that a step allocates nothing.
#[derive(Debug)]
pub(crate) struct Batch {
    rows: Vec<Row>,
    singles: usize,
    output_rows: Vec<u32>,
    kv_lens: Vec<usize>,
    sizes: Vec<(Dim, usize)>,
    indices: Vec<u32>,
    mask: Vec<u16>,
}

impl Batch {
    pub(crate) fn new(inventory: &Inventory) -> Result<Batch> {
        let (rows, singles, output_rows, kv_lens, sizes, indices) = Default::default();
        Ok(Batch { rows, singles, output_rows, kv_lens, sizes, indices, mask: reserved(inventory.mask_len())? })
    }

    /// Padding repeats the last row, which then writes the same keys to the same cell.
    pub(crate) fn lay_out(&mut self, spans: Spans<'_>, inventory: &Inventory) {
        let padded = |len: usize, most: usize| if spans.rounds { rounded(len).min(most) } else { len };
        // A recurrent layer would take a prompt's padding for more tokens.
        let pads_prompt = !inventory.file.config().is_recurrent();
        self.rows.clear();
        self.output_rows.clear();
        spans.singles.iter().for_each(|span| self.push(span));
        self.singles = padded(self.rows.len(), inventory.sequences);
        repeat_last(&mut self.rows, self.singles);
        spans.prompts.iter().for_each(|span| self.push(span));
        if pads_prompt {
            let len = self.singles + padded(self.rows.len() - self.singles, inventory.batch_len);
            repeat_last(&mut self.rows, len);
        }
        let outputs = padded(self.output_rows.len(), inventory.logit_rows);
        repeat_last(&mut self.output_rows, outputs);
    }

    fn push(&mut self, span: &Span<'_>) {
        let rows = span.tokens.iter().zip(span.start..);
        self.rows.extend(rows.map(|(&token, position)| Row { slot: span.slot, position, token }));
        self.output_rows.extend((self.rows.len() - span.outputs..self.rows.len()).map(|row| row as u32));
    }

    /// The cache must have cells for the spans.
    pub(crate) fn write(
        &mut self,
        spans: Spans<'_>,
        cache: &Cache,
        inputs: &Inputs,
        session: &mut Session,
    ) -> Result<()> {
        let Batch { rows, singles, output_rows, kv_lens, sizes, indices, mask } = self;
        kv_lens.clear();
        kv_lens.extend(cache.tracks().iter().map(|track| kv_len(track, spans)));
        let shape =
            BatchShape { singles: *singles, prompt: rows.len() - *singles, logit_rows: output_rows.len(), kv_lens };
        inputs.prepare(session, shape, sizes)?;
        session.write(inputs.output_rows, output_rows)?;

        let mut write = |session: &mut Session, input, values: &mut dyn Iterator<Item = u32>| {
            indices.clear();
            indices.extend(values);
            session.write(input, indices)
        };
        write(session, inputs.tokens, &mut rows.iter().map(|row| row.token))?;
        write(session, inputs.positions, &mut rows.iter().map(|row| row.position as u32))?;
        for (track, &(_, cells)) in cache.tracks().iter().zip(&inputs.tracks) {
            let cell = |row: &Row| track.cells(row.slot, row.position..row.position + 1)[0];
            write(session, cells, &mut rows.iter().map(cell))?;
        }
        // A graph for one sequence has only the last segment.
        let parts = [(*singles..rows.len(), 1), (0..*singles, *singles)];
        for (segment, (range, sequences)) in inputs.segments.iter().rev().zip(parts) {
            let own = &rows[range.clone()];
            if let Some(input) = segment.rows {
                write(session, input, &mut range.map(|row| row as u32))?;
            }
            if let Some(input) = segment.slots {
                write(session, input, &mut own.iter().take(sequences).map(|row| row.slot as u32))?;
            }
            for ((track, &kv_len), &input) in cache.tracks().iter().zip(&*kv_lens).zip(&segment.masks) {
                fill_mask(mask, track, own, kv_len);
                session.write(input, mask)?;
            }
        }
        Ok(())
    }
}

fn kv_len(track: &TrackMap, spans: Spans<'_>) -> usize {
    let seen = |span: &Span<'_>| track.cells(span.slot, track.first_seen(span.start)..span.start + span.tokens.len());
    let last = spans.all().map(|span| seen(span).iter().copied().fold(0, u32::max)).fold(0, u32::max);
    (last as usize + 1).next_multiple_of(KV_PADDING)
}

fn fill_mask(mask: &mut Vec<u16>, track: &TrackMap, rows: &[Row], kv_len: usize) {
    mask.clear();
    for (index, &Row { slot, position, .. }) in rows.iter().enumerate() {
        let (start, first) = (mask.len(), track.first_seen(position));
        // Within a span, a row differs from the one before in two cells at most.
        let (left, entered) = match rows[..index].last().filter(|before| before.slot == slot) {
            Some(before) => {
                mask.extend_from_within(start - kv_len..);
                (track.first_seen(before.position)..first, position..position + 1)
            }
            None => {
                mask.resize(start + kv_len, HIDDEN);
                (first..first, first..position + 1)
            }
        };
        for (positions, value) in [(left, HIDDEN), (entered, VISIBLE)] {
            track.cells(slot, positions).iter().for_each(|&cell| mask[start + cell as usize] = value);
        }
    }
}

fn repeat_last<T: Copy>(values: &mut Vec<T>, len: usize) {
    if let Some(&last) = values.last() {
        values.resize(len, last);
    }
}

pub(crate) fn reserved<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        let bytes = len.saturating_mul(size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, format!("no room for {bytes} bytes; use a smaller context or batch"))
    })?;
    Ok(values)
}
