//! Writes tiny GGUF models, sound or not.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

pub const VOCABULARY_LEN: usize = 264;
pub const END_OF_TURN: u32 = 4;
const FIRST_BYTE_TOKEN: u32 = 5;
pub const WIDTH: usize = 64;
const TEMPLATE: &str =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>";

pub fn byte_token(byte: u8) -> u32 {
    FIRST_BYTE_TOKEN + u32::from(byte)
}

/// A value's type and bytes.
#[derive(Clone)]
pub struct Value(pub u32, pub Vec<u8>);

pub fn number(value: usize) -> Value {
    Value(4, (value as u32).to_le_bytes().into())
}

pub fn float(value: f32) -> Value {
    Value(6, value.to_le_bytes().into())
}

pub fn text(value: &str) -> Value {
    Value(8, [&(value.len() as u64).to_le_bytes(), value.as_bytes()].concat())
}

pub fn array(values: Vec<Value>) -> Value {
    let start = [&values[0].0.to_le_bytes()[..], &(values.len() as u64).to_le_bytes()].concat();
    Value(9, start.into_iter().chain(values.into_iter().flat_map(|value| value.1)).collect())
}

#[derive(Clone)]
pub struct Tensor {
    /// Innermost first.
    pub shape: Vec<usize>,
    pub type_id: u32,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn vector(values: &[f32]) -> Tensor {
        Tensor {
            shape: vec![values.len()],
            type_id: 0,
            bytes: values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        }
    }

    /// Changes each F32 value, given its index.
    pub fn update(&mut self, change: impl Fn(usize, f32) -> f32) {
        for (index, bytes) in self.bytes.as_chunks_mut().0.iter_mut().enumerate() {
            *bytes = change(index, f32::from_le_bytes(*bytes)).to_le_bytes();
        }
    }
}

#[derive(Clone)]
pub struct Gguf {
    pub version: u32,
    pub alignment: usize,
    pub keys: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Gguf {
    /// Two layers of F32 weights, tied embeddings, and a vocabulary of bytes.
    pub fn tiny() -> Gguf {
        let keys = [
            ("general.architecture", text("llama")),
            ("llama.block_count", number(2)),
            ("llama.context_length", number(1024)),
            ("llama.embedding_length", number(WIDTH)),
            ("llama.feed_forward_length", number(96)),
            ("llama.attention.head_count", number(2)),
            ("llama.attention.head_count_kv", number(1)),
            ("llama.attention.layer_norm_rms_epsilon", float(1e-5)),
            ("tokenizer.ggml.model", text("llama")),
            ("tokenizer.chat_template", text(TEMPLATE)),
        ];
        let mut shapes =
            vec![("token_embd".to_owned(), vec![WIDTH, VOCABULARY_LEN]), ("output_norm".to_owned(), vec![WIDTH])];
        for layer in 0..2 {
            let block: [(&str, &[usize]); 9] = [
                ("attn_norm", &[WIDTH]),
                ("attn_q", &[WIDTH, WIDTH]),
                ("attn_k", &[WIDTH, WIDTH / 2]),
                ("attn_v", &[WIDTH, WIDTH / 2]),
                ("attn_output", &[WIDTH, WIDTH]),
                ("ffn_norm", &[WIDTH]),
                ("ffn_gate", &[WIDTH, 96]),
                ("ffn_up", &[WIDTH, 96]),
                ("ffn_down", &[96, WIDTH]),
            ];
            shapes.extend(block.map(|(name, shape)| (format!("blk.{layer}.{name}"), shape.to_vec())));
        }
        let mut random = fastrand::Rng::with_seed(1);
        let tensors = shapes.into_iter().map(|(name, shape)| {
            let middle = if shape.len() == 1 { 1.0 } else { 0.0 };
            let values = (0..shape.iter().product()).map(|_| middle + (random.f32() - 0.5) / 2.0);
            let bytes = values.flat_map(f32::to_le_bytes).collect();
            (format!("{name}.weight"), Tensor { shape, type_id: 0, bytes })
        });
        let keys = keys.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        Gguf { version: 3, alignment: 32, keys, tensors: tensors.collect() }.with_tokens(&[])
    }

    /// Gives these ids another text and token type.
    pub fn with_tokens(self, changes: &[(u32, &str, usize)]) -> Gguf {
        let controls = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"].map(|token| (token.to_owned(), 3));
        let bytes = (0..=u8::MAX).map(|byte| (format!("<0x{byte:02X}>"), 6));
        let words = ["▁", "▁a", "a"].map(|token| (token.to_owned(), 1));
        let mut pieces: Vec<_> = controls.into_iter().chain(bytes).chain(words).collect();
        for &(id, token, kind) in changes {
            pieces[id as usize] = (token.to_owned(), kind);
        }
        let (tokens, types) = pieces.into_iter().map(|(token, kind)| (text(&token), number(kind))).unzip();
        self.with("tokenizer.ggml.tokens", array(tokens)).with("tokenizer.ggml.token_type", array(types))
    }

    pub fn with_tensor(mut self, name: &str, tensor: Tensor) -> Gguf {
        self.tensors.insert(name.to_owned(), tensor);
        self
    }

    pub fn with(mut self, key: &str, value: Value) -> Gguf {
        self.keys.insert(key.to_owned(), value);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let keys = self.clone().with("general.alignment", number(self.alignment)).keys;
        let mut header = [*b"GGUF", self.version.to_le_bytes()].concat();
        header.extend([self.tensors.len(), keys.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
        for (key, Value(value_type, bytes)) in keys {
            header.extend([text(&key).1, value_type.to_le_bytes().into(), bytes].concat());
        }
        let mut data = Vec::new();
        for (name, Tensor { shape, type_id, bytes }) in &self.tensors {
            data.resize(data.len().next_multiple_of(self.alignment), 0);
            header.extend([text(name).1, number(shape.len()).1].concat());
            header.extend(shape.iter().flat_map(|&len| (len as u64).to_le_bytes()));
            header.extend([&type_id.to_le_bytes()[..], &(data.len() as u64).to_le_bytes()].concat());
            data.extend(bytes);
        }
        header.resize(header.len().next_multiple_of(self.alignment), 0);
        [header, data].concat()
    }

    pub fn write(&self, folder: &Path, name: &str) -> PathBuf {
        fs::write(folder.join(name), self.bytes()).unwrap();
        folder.join(name)
    }

    /// As `llama-gguf-split` would cut it: only the first shard has the model's keys.
    pub fn shards(&self, count: usize) -> Vec<(String, Gguf)> {
        let shard = |index: usize| {
            let keys = if index == 0 { self.keys.clone() } else { BTreeMap::new() };
            let tensors = self.tensors.clone().into_iter().skip(index).step_by(count).collect();
            let shard =
                Gguf { keys, tensors, ..*self }.with("split.no", number(index)).with("split.count", number(count));
            (format!("tiny-Q4_K_M-{:05}-of-{count:05}.gguf", index + 1), shard)
        };
        (0..count).map(shard).collect()
    }
}
