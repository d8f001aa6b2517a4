//! A tensor that has not been loaded yet.

mod derived;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use axletree_core::{Cancel, Error, HostMemory, Result, Tensor};
use axletree_quant::{DType, decode, encode, fill_random};

use self::derived::Derived;
use crate::errors::{invalid_model, not_found};
use crate::files::TensorFile;

/// Backends repack rows in groups, and every group size divides this.
const ROW_GROUP: usize = 64;
/// Small enough to keep resident memory low, and large enough to make each write's overhead vanish.
const CHUNK_BYTES: usize = 2 << 20;

/// By GGUF name.
pub(crate) type StoredTensors = BTreeMap<String, StoredTensor>;

#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    pub(crate) dtype: DType,
    /// Outermost first.
    pub(crate) shape: Vec<usize>,
    /// Whether its values are single bytes, which no [`DType`] stands for. They are only ever parts of other types.
    pub(crate) is_bytes: bool,
    origin: Origin,
}

#[derive(Clone, Debug)]
enum Origin {
    File { file: Arc<TensorFile>, start: usize },
    Random { seed: u64, magnitude: f32 },
    Derived(Arc<Derived>),
}

impl StoredTensor {
    /// Whoever opens the file checks that it is long enough.
    pub(crate) fn in_file(dtype: DType, shape: Vec<usize>, file: &Arc<TensorFile>, start: usize) -> Self {
        StoredTensor { dtype, shape, is_bytes: false, origin: Origin::File { file: file.clone(), start } }
    }

    /// It passes for an integer tensor, which no model accepts.
    pub(crate) fn bytes_in_file(shape: Vec<usize>, file: &Arc<TensorFile>, start: usize) -> Self {
        StoredTensor { is_bytes: true, ..Self::in_file(DType::I32, shape, file, start) }
    }

    pub(crate) fn random(dtype: DType, shape: Vec<usize>, seed: u64, magnitude: f32) -> Self {
        StoredTensor { dtype, shape, is_bytes: false, origin: Origin::Random { seed, magnitude } }
    }

    /// The values of the rope's vector of factors. Without the file's data they are ones, which serve for a plan.
    pub(crate) fn rope_factors(&self) -> Result<Vec<f32>> {
        let (&[len @ ..=4096], Origin::File { file, start }) = (self.shape.as_slice(), &self.origin) else {
            return Err(invalid_model(format!("a short vector was expected, not the shape {:?}", self.shape)));
        };
        let mut values = vec![1.0; len];
        if let Some(bytes) = file.bytes().get(*start..start + self.row_bytes()) {
            decode(self.dtype, bytes, &mut values).map_err(invalid_model)?;
        }
        Ok(values)
    }

    /// Some rows of a matrix, or some values of a vector. `None` if that would cut a block.
    pub(crate) fn slice(&self, range: Range<usize>) -> Option<StoredTensor> {
        let (Origin::File { file, start }, [_, inner @ ..]) = (&self.origin, self.shape.as_slice()) else {
            return None;
        };
        let stride = self.dtype.row_bytes(inner.iter().product())?;
        Some(Self::in_file(self.dtype, [&[range.len()], inner].concat(), file, start + range.start * stride))
    }

    /// Whether the files hold different values. Data that is not downloaded counts as equal.
    pub(crate) fn differs_from(&self, other: &StoredTensor) -> bool {
        let (Origin::File { file, start }, Origin::File { file: other_file, start: other_start }) =
            (&self.origin, &other.origin)
        else {
            return true;
        };
        let len = self.byte_len();
        let differs_at = |offset: usize| {
            let chunk = |start: usize| start + offset..start + len.min(offset + CHUNK_BYTES);
            let (own, others) = (file.bytes().get(chunk(*start))?, other_file.bytes().get(chunk(*other_start))?);
            let differs = own != others;
            file.release(chunk(*start));
            other_file.release(chunk(*other_start));
            Some(differs)
        };
        (self.dtype, &self.shape) != (other.dtype, &other.shape)
            || (0..len).step_by(CHUNK_BYTES).map_while(differs_at).any(|differs| differs)
    }

    /// The bytes from its start to its file's end, if a matrix of this type can be used where it lies.
    pub(crate) fn mappable_bytes(&self, dtype: DType) -> Option<u64> {
        let Origin::File { file, start } = &self.origin else { return None };
        (start.is_multiple_of(8) && self.dtype == dtype).then(|| file.len().saturating_sub(*start as u64))
    }

    /// `len` bytes of its file, from its start.
    pub(crate) fn mapped(&self, len: usize) -> Result<HostMemory> {
        struct Bytes(Arc<TensorFile>, Range<usize>);

        impl AsRef<[u8]> for Bytes {
            fn as_ref(&self) -> &[u8] {
                &self.0.bytes()[self.1.clone()]
            }
        }

        match &self.origin {
            Origin::File { file, start } if start + len <= file.bytes().len() => {
                Ok(HostMemory::read_only(Bytes(file.clone(), *start..start + len)))
            }
            _ => Err(not_downloaded()),
        }
    }

    /// Its shape, innermost first.
    pub(crate) fn dims(&self) -> Vec<usize> {
        self.shape.iter().rev().copied().collect()
    }

    fn row_bytes(&self) -> usize {
        row_bytes(self.dtype, &self.shape) / if self.is_bytes { self.dtype.block_bytes() } else { 1 }
    }

    fn rows(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let (offset, len) = (rows.start * self.row_bytes(), rows.len() * self.row_bytes());
        match &self.origin {
            Origin::File { file, start } => {
                file.bytes().get(start + offset..start + offset + len).map(Cow::Borrowed).ok_or_else(not_downloaded)
            }
            Origin::Derived(derived) => derived.read(offset, len).map(Cow::Owned),
            &Origin::Random { seed, magnitude } => {
                let mut bytes = vec![0; len];
                fill_random(self.dtype, seed, magnitude, &mut bytes).map_err(invalid_model)?;
                Ok(Cow::Owned(bytes))
            }
        }
    }

    /// Takes what it was read from out of resident memory.
    fn release(&self) {
        match &self.origin {
            Origin::File { file, start } => file.release(*start..start + self.byte_len()),
            Origin::Derived(derived) => derived.sources.iter().for_each(StoredTensor::release),
            Origin::Random { .. } => {}
        }
    }

    fn byte_len(&self) -> usize {
        self.row_bytes() * self.shape.iter().rev().skip(1).product::<usize>()
    }

    /// Writes the values to `target`, which has this shape and perhaps another type.
    pub(crate) fn load_into(&self, target: &Tensor, cancel: &Cancel) -> Result<()> {
        let (rows, row_bytes) = (target.layout().rows(), self.row_bytes());
        let chunk_rows = (CHUNK_BYTES / row_bytes).next_multiple_of(ROW_GROUP).max(ROW_GROUP).min(rows);
        // One chunk of random rows serves for all.
        let random = matches!(self.origin, Origin::Random { .. }).then(|| self.rows(0..chunk_rows)).transpose()?;
        let mut converted = Vec::new();
        for row in (0..rows).step_by(chunk_rows) {
            if cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            let end = rows.min(row + chunk_rows);
            let (offset, len) = (row * row_bytes, (end - row) * row_bytes);
            let chunk = random.as_ref().map_or_else(|| self.rows(row..end), |random| Ok(random[..len].into()))?;
            let mut bytes = &*chunk;
            if target.layout().dtype() != self.dtype {
                self.convert(bytes, target, &mut converted)?;
                bytes = &converted;
            }
            target.write_at(row * target.layout().row_bytes(), bytes)?;
            if let Origin::File { file, start } = &self.origin {
                file.release(start + offset..start + offset + len);
            }
        }
        self.release();
        Ok(())
    }

    fn convert(&self, rows: &[u8], target: &Tensor, converted: &mut Vec<u8>) -> Result<()> {
        let layout = target.layout();
        let rows = rows.chunks_exact(self.row_bytes());
        converted.resize(rows.len() * layout.row_bytes(), 0);
        let mut values = vec![0.0; layout.shape()[0]];
        rows.zip(converted.chunks_exact_mut(layout.row_bytes()))
            .try_for_each(|(from, to)| {
                decode(self.dtype, from, &mut values).and_then(|()| encode(layout.dtype(), &values, to))
            })
            .map_err(invalid_model)
    }
}

fn row_bytes(dtype: DType, shape: &[usize]) -> usize {
    shape.last().unwrap_or(&1) / dtype.block_len() * dtype.block_bytes()
}

fn not_downloaded() -> Error {
    not_found("only the header was downloaded; open the model with Hub::open")
}
