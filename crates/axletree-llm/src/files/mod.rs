//! Reading files from disk, whatever their format.

mod identify;
mod json;
mod mapped;
mod text;

pub(crate) use identify::{cut_off, identify};
pub(crate) use json::{read_json, read_optional_json};
pub(crate) use mapped::MappedFile;
pub(crate) use text::read_text_within;
pub use text::{decode_text, read_text};
