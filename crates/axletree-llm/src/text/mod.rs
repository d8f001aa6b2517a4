//! Between text and tokens.

mod bytes;
mod chat;
mod markers;
mod merge;
mod stream;
mod tokenizer;
pub(crate) mod vocabulary;

pub(crate) use bytes::parse_byte_token;
pub use chat::Message;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
