//! Reading files from disk, whatever their format.

mod identify;
mod mapped;
mod text;

pub(crate) use identify::{cut_off, identify};
pub(crate) use mapped::MappedFile;
pub use text::{decode_text, read_text};
pub(crate) use text::{read_json, read_optional_json};
