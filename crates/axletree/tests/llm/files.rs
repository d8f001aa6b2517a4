//! GGUF files as they come, and as they should not.

use std::fs;

use axletree::ErrorKind::{InvalidInput, InvalidModel, NotFound, Unsupported};
use axletree::llm::{ModelFile, Placement, gguf_metadata};
use tempfile::TempDir;

use crate::support::gguf::{Gguf, Tensor, Value, array, float, number, text};
use crate::support::{assert_close, assert_error, inspect_gguf, logits, open, options, registry};

fn open_bytes(name: &str, bytes: &[u8]) -> axletree::Result<()> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    ModelFile::open(folder.path().join(name)).map(drop)
}

fn logits_of(model: &Gguf) -> Vec<f32> {
    inspect_gguf(model, logits)
}

#[test]
fn a_wrong_file_is_called_what_it_is() {
    let cases: [(&[u8], &str); 6] = [
        (b"\xEF\xBB\xBF\n<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "LFS pointer"),
        (b"", "empty"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"tjgg\x03\0\0\0", "GGML"),
        (b"\x01\x02\x03\x04\x05", "not a GGUF file"),
    ];
    for (bytes, what) in cases {
        assert_error(open_bytes("model.gguf", bytes), InvalidModel, &["model.gguf", what]);
    }
    assert_error(ModelFile::open("no/such/model.gguf"), NotFound, &["no/such/model.gguf"]);
    assert_error(ModelFile::open(TempDir::new().unwrap().path()), NotFound, &["config.json"]);
    assert_error(gguf_metadata(TempDir::new().unwrap().path()), InvalidInput, &["folder"]);
}

#[test]
fn a_cut_file_gives_both_sizes() {
    let whole = Gguf::tiny().bytes();
    assert_error(open_bytes("m.gguf", &whole[..20]), InvalidModel, &["header", "has 20 bytes", "at least 24"]);
    let (cut, needed) = (&whole[..50_000], format!("at least {}", whole.len()));
    assert_error(open_bytes("m.gguf", cut), InvalidModel, &["data", "has 50000 bytes", &needed]);
    assert_error(open_bytes("m.gguf.part1of2", cut), InvalidModel, &[&needed, "join the pieces"]);
    assert_error(open_bytes("m.gguf-split-b", &whole[50_000..]), InvalidModel, &["join the pieces"]);
}

#[test]
fn shards_equal_the_whole_and_a_missing_one_is_named() {
    let folder = TempDir::new().unwrap();
    let paths: Vec<_> = Gguf::tiny().shards(3).iter().map(|(name, shard)| shard.write(folder.path(), name)).collect();
    for path in &paths {
        assert_eq!(logits(&ModelFile::open(path).unwrap()), logits_of(&Gguf::tiny()));
    }
    fs::rename(&paths[1], folder.path().join("renamed.gguf")).unwrap();
    assert_error(ModelFile::open(&paths[0]), NotFound, &["shard 2 of 3", "tiny-Q4_K_M-00002-of-00003.gguf"]);
    assert_error(ModelFile::open(folder.path().join("renamed.gguf")), InvalidModel, &["one of 3 shards"]);
}

#[test]
fn byte_order_and_version_are_diagnosed() {
    assert_error(open(&Gguf { version: 3u32.swap_bytes(), ..Gguf::tiny() }).0, Unsupported, &["byte order"]);
    assert_error(open(&Gguf { version: 1, ..Gguf::tiny() }).0, Unsupported, &["version 1"]);
}

#[test]
fn version_alignment_and_tying_do_not_change_the_logits() {
    let mut untied = Gguf::tiny();
    untied.tensors.insert("output.weight".into(), untied.tensors["token_embd.weight"].clone());
    let aligned = [1, 24, 4096].map(|alignment| Gguf { alignment, ..Gguf::tiny() });
    for variant in aligned.iter().chain([&untied, &Gguf { version: 2, ..Gguf::tiny() }]) {
        assert_eq!(logits_of(variant), logits_of(&Gguf::tiny()));
    }
}

#[test]
fn a_retired_or_unknown_type_is_named_and_the_keys_can_still_be_listed() {
    for (type_id, what) in [(31, "Q4_0_4_4"), (999, "type 999")] {
        let mut model = Gguf::tiny();
        model.tensors.get_mut("blk.1.ffn_up.weight").unwrap().type_id = type_id;
        let (file, folder) = open(&model);
        assert_error(file, Unsupported, &["blk.1.ffn_up.weight", what, "Q4_K_M"]);
        let keys = gguf_metadata(folder.path().join("tiny.gguf")).unwrap();
        assert!(keys.contains(&("llama.block_count".into(), "2".into())));
    }
}

#[test]
fn a_key_that_changes_the_mathematics_is_honoured_or_named() {
    let plain = logits_of(&Gguf::tiny());
    let honoured = [
        ("llama.rope.freq_base", float(100.0)),
        ("llama.rope.dimension_count", number(16)),
        ("llama.rope.scale_linear", float(2.0)),
        ("llama.rope.scaling.attn_factor", float(2.0)),
        ("llama.attention.sliding_window", number(12)),
        ("llama.attention.layer_norm_rms_epsilon", float(0.1)),
    ];
    for (key, value) in honoured {
        assert_ne!(logits_of(&Gguf::tiny().with(key, value)), plain, "{key}");
    }
    let neutral = [
        ("llama.expert_count", number(0)),
        ("llama.attention.sliding_window", number(13)),
        ("llama.attention.head_count", array(vec![number(2); 2])),
        ("llama.attention.head_count_kv", array(vec![number(1); 2])),
        ("llama.feed_forward_length", array(vec![number(96); 2])),
        ("llama.attention.scale", float(32f32.sqrt().recip())),
        ("llama.rope.scaling.yarn_attn_factor", float(0.88)),
        ("llama.not_invented_yet", number(1)),
    ];
    for (key, value) in neutral {
        assert_eq!(logits_of(&Gguf::tiny().with(key, value)), plain, "{key}");
    }
    let refused = [
        ("general.architecture", text("mamba")),
        ("llama.final_logit_softcapping", float(30.0)),
        ("llama.attention.causal", Value(7, vec![0])),
        ("llama.attention.value_length", number(16)),
        ("llama.rope.scaling.type", text("spiral")),
        ("llama.attention.scale", float(1.0)),
        ("prism.hadamard.version", number(1)),
    ];
    for (key, value) in refused {
        assert_error(open(&Gguf::tiny().with(key, value)).0, Unsupported, &[key]);
    }
    assert_error(open(&Gguf::tiny().with("llama.expert_count", number(8))).0, InvalidModel, &["expert_used_count"]);
}

#[test]
fn fused_scaled_and_unused_tensors_give_the_same_logits() {
    let bias: Vec<f32> = (0..128).map(|index| index as f32 / 256.0).collect();
    let parts = [("q", 0..64), ("k", 64..96), ("v", 96..128)];
    let add_bias =
        |model: Gguf, (part, rows)| model.with_tensor(&format!("blk.0.attn_{part}.bias"), Tensor::vector(&bias[rows]));
    let separate = parts.clone().into_iter().fold(Gguf::tiny(), add_bias);

    let mut fused = Gguf::tiny();
    let bytes =
        parts.map(|(part, _)| fused.tensors.remove(&format!("blk.0.attn_{part}.weight")).unwrap().bytes).concat();
    let mut qkv = Tensor { shape: vec![64, 128], type_id: 0, bytes };
    qkv.update(|_, value| value / 4.0);
    fused.tensors.get_mut("blk.1.ffn_down.weight").unwrap().update(|_, value| value * 2.0);
    fused.tensors.get_mut("output_norm.weight").unwrap().shape.push(1);
    let fused = (fused.with_tensor("blk.0.attn_qkv.weight", qkv))
        .with_tensor("blk.0.attn_qkv.scale", Tensor::vector(&[4.0]))
        .with_tensor("blk.0.attn_qkv.bias", Tensor::vector(&bias))
        .with_tensor("blk.1.ffn_down.scale", Tensor::vector(&[0.5]))
        .with_tensor("blk.1.ffn_down.input_scale", Tensor::vector(&[9.0]))
        .with_tensor("cls.output.weight", Tensor::vector(&[1.0; 64]))
        .with_tensor("blk.2.nextn.enorm.weight", Tensor::vector(&[1.0; 64]))
        .with("llama.block_count", number(3))
        .with("llama.nextn_predict_layers", number(1));
    assert_close(&logits_of(&fused), &logits_of(&separate), 1e-6);
    let doubled = logits_of(&separate.clone().with_tensor("output.scale", Tensor::vector(&[2.0])));
    assert_eq!(doubled, Vec::from_iter(logits_of(&separate).iter().map(|logit| 2.0 * logit)));
}

#[test]
fn longrope_takes_its_long_factors_only_in_a_long_context() {
    let with_factors = |mut model: Gguf, factors: &[(&str, f32)]| {
        for (name, factor) in factors {
            let tensor = Tensor { shape: vec![16], type_id: 0, bytes: factor.to_le_bytes().repeat(16) };
            model.tensors.insert(format!("{name}.weight"), tensor);
        }
        model
    };
    let bare = |len| {
        Gguf::tiny()
            .with("llama.rope.scaling.type", text("longrope"))
            .with("llama.rope.scaling.original_context_length", number(len))
    };
    for (original_len, factor) in [(1024, 2.0), (1023, 4.0)] {
        let model = with_factors(bare(original_len), &[("rope_factors_short", 2.0), ("rope_factors_long", 4.0)]);
        assert_eq!(logits_of(&model), logits_of(&with_factors(Gguf::tiny(), &[("rope_freqs", factor)])));
    }
    assert_error(open(&bare(8)).0, InvalidModel, &["rope_factors_short.weight"]);
}

#[test]
fn an_unknown_tokenizer_family_gets_the_known_ones() {
    let model = Gguf::tiny().with("tokenizer.ggml.model", text("gpt2")).with("tokenizer.ggml.pre", text("qwen9"));
    let (file, _folder) = open(&model);
    assert_error(file.unwrap().tokenizer(), Unsupported, &["qwen9", "qwen2", "tekken"]);
}

#[test]
fn tensors_must_be_those_of_the_architecture() {
    let changed = |change: fn(&mut Gguf)| {
        let mut model = Gguf::tiny();
        change(&mut model);
        open(&model).0.map(drop)
    };
    let missing = changed(|model| drop(model.tensors.remove("blk.0.attn_k.weight")));
    assert_error(missing, InvalidModel, &["blk.0.attn_k.weight", "missing"]);
    let turned = changed(|model| model.tensors.get_mut("blk.0.ffn_up.weight").unwrap().shape.reverse());
    assert_error(turned, InvalidModel, &["blk.0.ffn_up.weight", "[96, 64]"]);
    let extra =
        changed(|model| drop(model.tensors.insert("blk.0.gift".into(), model.tensors["output_norm.weight"].clone())));
    assert_error(extra, Unsupported, &["blk.0.gift"]);
}

#[test]
fn a_header_past_the_limits_is_refused() {
    let huge = (1u64 << 40).to_le_bytes();
    for count_at in [8, 16, 24] {
        let mut bytes = Gguf::tiny().bytes();
        bytes[count_at..][..8].copy_from_slice(&huge);
        assert_error(open_bytes("m.gguf", &bytes), InvalidModel, &["limit"]);
    }
    let nested = (0..5).fold(number(1), |inner, _| array(vec![inner]));
    for value in [Value(8, huge.into()), Value(9, [&[0; 4], &huge[..]].concat()), nested] {
        assert_error(open(&Gguf::tiny().with("key", value)).0, InvalidModel, &["limit"]);
    }
    assert_error(open(&Gguf::tiny().with("llama.block_count", number(1 << 30))).0, InvalidModel, &["layers"]);
}

#[test]
fn damaged_headers_never_panic() {
    let (whole, folder, registry) = (Gguf::tiny().bytes(), TempDir::new().unwrap(), registry(&[]));
    let position = |key: &[u8]| whole.windows(key.len()).position(|window| window == key).unwrap();
    // The keys before the vocabulary, and the table of tensors after it.
    let regions =
        [0..position(b"tokenizer.ggml.token_type") + 60, position(b"blk.0") - 60..position(b"token_embd") + 50];
    let (mut random, mut refused) = (fastrand::Rng::with_seed(3), 0);
    for round in 0..1000 {
        let mut bytes = whole.clone();
        bytes[random.usize(regions[round % 2].clone())] = [0, 1, 0xFF, random.u8(..)][random.usize(..4)];
        let path = folder.path().join("damaged.gguf");
        fs::write(&path, bytes).unwrap();
        let outcome = ModelFile::open(path).and_then(|file| {
            let prompt = file.tokenizer()?.encode("a b")?;
            Placement::new(&registry, &file, &options().context_len(8))?.load()?.context()?.eval(&prompt).map(drop)
        });
        refused += usize::from(outcome.is_err());
    }
    assert!((300..1000).contains(&refused), "{refused} were refused");
}
