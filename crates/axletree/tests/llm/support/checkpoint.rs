//! A tiny checkpoint with the shapes of [`Gguf::tiny`], whose files can be changed before they are written.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::gguf::{Gguf, Tensor, VOCABULARY_LEN};

const NAMES: [(&str, &str); 12] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("blk", "model.layers"),
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

#[derive(Clone)]
pub struct Checkpoint {
    pub json: BTreeMap<&'static str, Value>,
    pub tensors: BTreeMap<String, Tensor>,
    pub shards: usize,
}

impl Checkpoint {
    pub fn tiny() -> Checkpoint {
        let config = json!({
            "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96,
            "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": VOCABULARY_LEN,
            "max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
        });
        let control = |id, content| json!({"id": id, "content": content, "special": true});
        let tokenizer = json!({
            "added_tokens": [control(1, "<s>"), control(2, "</s>"), control(3, "<stop>")],
            "model": {"vocab": {"a": 4, "b": 5, "ab": 6}, "merges": ["a b"]},
        });
        let rename = |name: String| NAMES.iter().fold(name, |name, (from, to)| name.replace(from, to));
        Checkpoint {
            json: [("config.json", config), ("tokenizer.json", tokenizer)].into(),
            tensors: Gguf::tiny().tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect(),
            shards: 1,
        }
    }

    pub fn with(mut self, file: &'static str, key: &str, value: Value) -> Checkpoint {
        self.json.entry(file).or_default()[key] = value;
        self
    }

    pub fn files(&self) -> BTreeMap<String, Vec<u8>> {
        let mut files: BTreeMap<_, _> =
            self.json.iter().map(|(name, json)| (name.to_string(), format!("{json:#}").into_bytes())).collect();
        let mut index = Value::Null;
        for shard in 0..self.shards {
            let file = if self.shards == 1 { "model.safetensors".into() } else { format!("model-{shard}.safetensors") };
            let (mut header, mut data) = (Value::Null, Vec::new());
            for (name, Tensor { shape, bytes, .. }) in self.tensors.iter().skip(shard).step_by(self.shards) {
                let (shape, offsets) = (Vec::from_iter(shape.iter().rev()), [data.len(), data.len() + bytes.len()]);
                header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": offsets});
                index["weight_map"][name] = json!(file);
                data.extend(bytes);
            }
            let header = header.to_string().into_bytes();
            files.insert(file, [(header.len() as u64).to_le_bytes().into(), header, data].concat());
        }
        files.extend((self.shards > 1).then(|| ("model.safetensors.index.json".into(), index.to_string().into())));
        files
    }

    pub fn write(&self, folder: &Path) {
        self.files().iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
    }
}
