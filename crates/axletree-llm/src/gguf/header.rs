//! The header of one GGUF file: its keys and its table of tensors.

use axletree_core::Result;

use super::metadata::Metadata;
use super::reader::Reader;
use crate::errors::{invalid_model, unsupported};
use crate::files::identify;

const MAX_KEYS: usize = 1 << 16;
const MAX_TENSORS: usize = 1 << 16;
const MAX_RANK: u32 = 4;
const MAX_DIMENSION: usize = i32::MAX as usize;
const DEFAULT_ALIGNMENT: usize = 32;

#[derive(Debug)]
pub(crate) struct Header<'a> {
    pub(crate) metadata: Metadata<'a>,
    pub(super) tensors: Vec<TensorEntry<'a>>,
    pub(super) data_start: usize,
}

#[derive(Debug)]
pub(super) struct TensorEntry<'a> {
    pub(super) name: &'a str,
    /// Outermost first, which is the reverse of the file's order.
    pub(super) shape: Vec<usize>,
    pub(super) type_id: u32,
    /// From the start of the data.
    pub(super) offset: u64,
}

impl<'a> Header<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self> {
        if !bytes.starts_with(b"GGUF") {
            return Err(invalid_model(identify(bytes).unwrap_or("this is not a GGUF file")));
        }
        Self::read(&mut Reader::new(bytes))
    }

    /// Whether `start` begins a header that goes on past it.
    #[cfg(feature = "hub")]
    pub(crate) fn continues_past(start: &'a [u8]) -> bool {
        let mut reader = Reader::new(start);
        start.starts_with(b"GGUF") && Self::read(&mut reader).is_err() && reader.is_cut_off
    }

    fn read(reader: &mut Reader<'a>) -> Result<Self> {
        let _magic = reader.u32()?;
        check_version(reader.u32()?)?;
        let tensor_count = reader.count("the number of tensors", MAX_TENSORS)?;
        let key_count = reader.count("the number of keys", MAX_KEYS)?;

        let mut metadata = Metadata::default();
        for _ in 0..key_count {
            let key = reader.name()?;
            let value_type = reader.u32()?;
            metadata.insert(key, reader.value(value_type, 0)?)?;
        }
        let tensors = (0..tensor_count).map(|_| tensor_entry(reader)).collect::<Result<_>>()?;

        let alignment = metadata.get("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        let data_start = reader
            .position()
            .checked_next_multiple_of(alignment)
            .ok_or_else(|| invalid_model(format!("general.alignment cannot be {alignment}")))?;
        Ok(Header { metadata, tensors, data_start })
    }
}

fn check_version(version: u32) -> Result<()> {
    match (version, version.swap_bytes()) {
        (2 | 3, _) => Ok(()),
        (_, 1..=3) => Err(unsupported(
            "the file is in big-endian byte order; get the little-endian one, or convert it with gguf-convert-endian",
        )),
        _ => Err(unsupported(format!("this is GGUF version {version}; versions 2 and 3 can be read"))),
    }
}

fn tensor_entry<'a>(reader: &mut Reader<'a>) -> Result<TensorEntry<'a>> {
    let name = reader.name()?;
    let rank = reader.u32()?;
    if rank > MAX_RANK {
        return Err(invalid_model(format!("tensor {name} has {rank} dimensions, above the limit of {MAX_RANK}")));
    }
    let mut shape: Vec<_> =
        (0..rank).map(|_| reader.count("a tensor's dimension", MAX_DIMENSION)).collect::<Result<_>>()?;
    shape.reverse();
    Ok(TensorEntry { name, shape, type_id: reader.u32()?, offset: reader.u64()? })
}
