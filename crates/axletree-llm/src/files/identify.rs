//! Says what is wrong with a file that is not the model it was taken for.

use axletree_core::Error;

use crate::errors::invalid_model;

/// What `bytes` really are and what to do about it, if they are something that users mistake for a model.
pub(crate) fn identify(bytes: &[u8]) -> Option<&'static str> {
    let start = &bytes[..bytes.len().min(256)];
    let text = start.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(start).trim_ascii_start();
    Some(match start {
        [] => "the file is empty; download it again",
        [b'G', b'G', b'U', b'F', ..] => "this is a GGUF file; pass the file itself as the model",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "this is a safetensors file; pass the folder that holds it together with its config.json"
        }
        [b'l', b'm', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => {
            "this is a GGML file, the format before GGUF; get a GGUF version of the model"
        }
        [b'P', b'K', 3, 4, ..] => "this is a zip archive or a PyTorch checkpoint; use GGUF or safetensors weights",
        _ if text.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the weights; run `git lfs pull` in its repository"
        }
        _ if text.starts_with(b"<") => "this is an HTML page, not the weights; use the page's download link",
        _ if text.starts_with(b"{") => "this is JSON text, not the weights; for a checkpoint, pass its folder",
        _ => return None,
    })
}

/// The error for a file of `actual` bytes whose `part` needs `needed`.
pub(crate) fn cut_off(part: &str, actual: u64, needed: u128) -> Error {
    invalid_model(format!(
        "the file is cut off in its {part}: it has {actual} bytes and needs at least {needed}; download it again"
    ))
}
