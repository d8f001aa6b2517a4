//! Special tokens that are known by name, since files often fail to say what they are. The names are llama.cpp's.

use super::vocabulary::{Piece, PieceKind};

/// They end a turn, a text, or a file in fill-in-the-middle.
#[rustfmt::skip]
const STOPS: &[&str] = &[
    "</s>", "<EOT>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|calls|>", "<|call|>",
    "<|end_of_text|>", "<|endoftext|>", "<|end|>", "<|eom_id|>", "<|eot_id|>", "<|eot|>", "<|flush|>", "<|ifm|im_end|>",
    "<|im_end|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "[EOS]", "[EOT]", "[e~[", "_<EOT>",
    "<PAD>", "<REPO>", "<fim-pad>", "<fim-repo>", "<fim_pad>", "<reponame>", "<|file_sep|>", "<|fim_pad|>",
    "<|fim_repo|>", "<|plamo:file_separator|>", "<|repo_name|>", "[PAD]",
];

/// They lay out a prompt for fill-in-the-middle.
#[rustfmt::skip]
const FIM: &[&str] = &[
    "<PRE>", "▁<PRE>", "<fim-prefix>", "<fim_prefix>", "<|code_prefix|>", "<|fim_prefix|>", "<|prefix|>", "<｜fim▁begin｜>",
    "<SUF>", "▁<SUF>", "<fim-suffix>", "<fim_suffix>", "<|code_suffix|>", "<|fim_suffix|>", "<|suffix|>", "<｜fim▁hole｜>",
    "<MID>", "▁<MID>", "<fim-middle>", "<fim_middle>", "<|code_middle|>", "<|fim_middle|>", "<|middle|>", "<｜fim▁end｜>",
];

/// The Harmony format, whose channels tell reasoning from the answer.
const CHANNELS: [&str; 4] = ["<|channel|>", "<|constrain|>", "<|message|>", "<|start|>"];
const REASONING_WORDS: [&str; 3] = ["think", "thought", "reason"];

/// Corrects the kinds of the known tokens, and returns those that stop generation.
pub(super) fn recognize(pieces: &mut [Piece<'_>], distrusts_kinds: bool) -> Vec<u32> {
    let has = |names: &[&str]| pieces.iter().any(|piece| names.contains(&&*piece.text));
    // There, `<|end|>` only closes a channel, and `</s>` is HTML.
    let has_channels = has(&["<|return|>", "<|flush|>"]) && has(&["<|call|>", "<|calls|>"]);
    let has_html = has(&["<|tool_response>", "</blockquote>"]);

    let mut stops = Vec::new();
    for (piece, token) in pieces.iter_mut().zip(0..) {
        let text = &*piece.text;
        let is_special = piece.kind != PieceKind::Normal || distrusts_kinds || text.starts_with("<|");
        if !is_special || !text.ends_with(['>', ']', '[', '▷']) || (has_html && text == "</s>") {
            continue;
        }
        let names_reasoning = || REASONING_WORDS.iter().any(|word| text.to_lowercase().contains(word));
        if CHANNELS.contains(&text) || (has_channels && text == "<|end|>") {
            piece.kind = PieceKind::Reasoning;
        } else if STOPS.contains(&text) {
            piece.kind = PieceKind::Control;
            stops.push(token);
        } else if FIM.contains(&text) {
            piece.kind = PieceKind::Control;
        } else if piece.kind == PieceKind::Control && names_reasoning() {
            piece.kind = PieceKind::Reasoning;
        }
    }
    stops
}
