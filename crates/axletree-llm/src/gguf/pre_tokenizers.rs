//! What each value of `tokenizer.ggml.pre` stands for. The names and their meanings are llama.cpp's.

use axletree_core::Result;

use crate::errors::unsupported;
use crate::text::patterns::*;
use crate::text::pipeline::{METASPACE, Step};

#[derive(Clone, Copy)]
pub(super) struct Family {
    /// Separated by spaces.
    names: &'static str,
    /// Each cuts the words of the one before.
    splits: &'static [&'static str],
    /// If not, characters stand for themselves and `▁` for a space.
    is_byte_level: bool,
    pub(super) ignores_merges: bool,
    pub(super) adds_bos: bool,
}

const fn bytes(names: &'static str, splits: &'static [&'static str]) -> Family {
    Family { names, splits, is_byte_level: true, ignores_merges: false, adds_bos: false }
}

const fn whole_words(names: &'static str, splits: &'static [&'static str]) -> Family {
    Family { ignores_merges: true, ..bytes(names, splits) }
}

const fn tiktoken(names: &'static str, splits: &'static [&'static str]) -> Family {
    Family { adds_bos: true, ..whole_words(names, splits) }
}

const FAMILIES: &[Family] = &[
    tiktoken("llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2", &[LLAMA3]),
    tiktoken("tekken pixtral nemotron-3.5-embed", &[TEKKEN]),
    tiktoken("tekken-num3", &[TEKKEN_THOUSANDS]),
    whole_words("glm4 glm5", &[LLAMA3]),
    whole_words("inkling2 granite-embed-multi-97m", &[GPT4O]),
    whole_words("minicpm5", &[THREE_DIGITS, MINICPM5]),
    whole_words("youtu", &[YOUTU_SCRIPTS, YOUTU]),
    bytes("smaug-bpe dbrx chatglm-bpe", &[LLAMA3]),
    bytes("qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2", &[QWEN2]),
    bytes("qwen35", &[QWEN35]),
    bytes("smollm starcoder refact command-r minerva-7b codeshell exaone mellum2", &[DIGIT, GPT2]),
    bytes("gpt-2 phi-2 mpt olmo trillion jais granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert", &[GPT2]),
    bytes("jina-es jina-de jina-v2-es jina-v2-de jina-v1-en jina-v2-code roberta-bpe", &[GPT2]),
    bytes("gpt-4o llama4 kanana2 talkie minimax-m2", &[GPT4O]),
    bytes("tiny_aya cohere2moe", &[NUMBER, THOUSANDS, GPT4O]),
    bytes("deepseek-coder", &[LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
    bytes("deepseek-llm", &[LINE_BREAK, DEEPSEEK_LETTERS, DEEPSEEK_SIGNS, r"\s+\z", DEEPSEEK_CJK, NUMBER]),
    bytes("deepseek-v3 hunyuan-dense hy_v4 joyai-llm", &[THREE_DIGITS, CHINESE_AND_KANA, DEEPSEEK3]),
    bytes("spark2_5", &[THREE_DIGITS, CHINESE_AND_KANA, SPARK, DIGIT]),
    bytes("flint", &[THREE_DIGITS, CHINESE_AND_KANA, FLINT]),
    bytes("afmoe", &[NUMBER, THOUSANDS, AFMOE_SCRIPTS, DEEPSEEK3]),
    bytes("falcon", &[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
    bytes("poro-chat bloom gpt3-finnish", &[BLOOM]),
    bytes("viking", &[BLOOM, DIGIT]),
    bytes("bailingmoe bailingmoe2 llada-moe", &[QWEN2]),
    bytes("seed-coder", &[SEED_CODER]),
    bytes("kimi-k2", &[KIMI]),
    bytes("k2-horizon", &[K2_HORIZON]),
    bytes("jais-2", &[JAIS2]),
    bytes("exaone-moe", &[EXAONE_MOE]),
    bytes("laguna", &[LINES, QWEN2]),
    bytes("ufakzeka", &[UFAKZEKA]),
    bytes("superbpe", &[NUMBER, THOUSANDS]),
    bytes("zonos3", &[r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"]),
    Family {
        adds_bos: true,
        ..bytes("chameleon", &["<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", DIGIT, PUNCTUATION, GPT2])
    },
    Family { is_byte_level: false, ..bytes("sarvam-moe domyn-small", &[LINES]) },
    Family { is_byte_level: false, adds_bos: true, ..bytes("gemma4 granite-embed-multi-311m", &[LINES]) },
    bytes("default", &[r"[\p{P}$+<=>^~|]+", GPT2, NUMBER, "[0-9]{3}"]),
];

impl Family {
    pub(super) fn named(name: &str) -> Result<Family> {
        FAMILIES.iter().copied().find(|family| family.names.split(' ').any(|known| known == name)).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().flat_map(|family| family.names.split(' ')).collect();
            unsupported(format!(
                "tokenizer.ggml.pre is {name:?}, which is not supported; these are: {}",
                known.join(", ")
            ))
        })
    }

    pub(super) fn steps(self) -> Result<Vec<Step>> {
        let spelling = if self.is_byte_level { Ok(Step::ByteLevel) } else { Step::replace(" ", METASPACE) };
        self.splits.iter().map(|split| Step::isolate(split)).chain([spelling]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_compiles_and_no_name_is_listed_twice() {
        for family in FAMILIES {
            family.steps().unwrap();
            assert!(family.names.split(' ').all(|name| Family::named(name).unwrap().names == family.names));
        }
    }
}
