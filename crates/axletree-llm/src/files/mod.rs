//! Reading files from disk, whatever their format.

mod bounded;
mod identify;
mod json;
mod tensor_file;
mod text;

pub(crate) use bounded::{Entries, List, SmallJson, Text};
pub(crate) use identify::{cut_off, identify};
pub(crate) use json::{from_json_value, parse_json, read_json, read_json_text, read_optional_json};
pub(crate) use tensor_file::{Disk, Source, TensorFile};
pub(crate) use text::read_text_within;
pub use text::{decode_text, read_text};
