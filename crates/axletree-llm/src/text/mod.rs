//! Between text and tokens.

mod bpe;
mod bytes;
mod chat;
mod known_tokens;
pub(crate) mod patterns;
pub(crate) mod pipeline;
mod special;
mod stop_strings;
mod stream;
mod tokenizer;
pub(crate) mod vocabulary;
mod word_piece;

pub(crate) use bytes::parse_byte_token;
pub use chat::{ChatJob, ChatOptions, Message};
pub(crate) use stop_strings::StopStrings;
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
