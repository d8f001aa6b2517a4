//! Picks the file or checkpoint that a name means.

use axletree_core::Result;

use crate::errors::not_found;

/// Without a tag, the first of these is taken, then any other quantization, and floats last.
const DEFAULT_TAGS: [&str; 7] = ["Q4_K_M", "Q8_0", "Q5_K_M", "Q6_K", "Q4_K_S", "Q4_0", "IQ4_XS"];
const FLOAT_TAGS: [&str; 5] = ["F16", "FP16", "BF16", "F32", "FP32"];
/// The starts of the names of draft models, which run only beside another.
const DRAFTS: [&str; 3] = ["mtp-", "dflash-", "eagle3-"];

/// What a checkpoint has beside its weights. `config.json` is first, since it says whether the rest is of any use.
pub(super) const CHECKPOINT_FILES: [&str; 10] = [
    "config.json",
    "model.safetensors.index.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "tokenizer.json",
];

/// A GGUF file, or `None` for the checkpoint.
pub(super) fn choose<'f>(files: &[&'f str], tag: Option<&str>) -> Result<Option<&'f str>> {
    let is_weights = |file: &str| file.starts_with("model") && file.ends_with(".safetensors") && !file.contains('/');
    let is_checkpoint = ["config.json", "tokenizer.json"].iter().all(|name| files.contains(name))
        && files.iter().any(|file| is_weights(file));
    let path = tag.and_then(|tag| tag.strip_prefix('/'));
    if is_checkpoint && (tag.is_none() || path.is_some_and(|path| is_weights(path) || CHECKPOINT_FILES.contains(&path)))
    {
        return Ok(None);
    }
    if let Some(named) = files.iter().find(|file| Some(**file) == path.or(tag) && file.ends_with(".gguf")) {
        return Ok(Some(named));
    }

    let mut models: Vec<&str> = files.iter().copied().filter(|file| is_model(file)).collect();
    models.sort_unstable_by_key(|file| (DRAFTS.iter().any(|draft| file.contains(draft)), rank(file), *file));
    let chosen = models.iter().find(|file| match path {
        Some(folder) => file.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/')),
        None => tag.is_none_or(|tag| has_tag(file, tag)),
    });
    chosen.map(|file| Some(*file)).ok_or_else(|| match tag {
        Some(tag) if !models.is_empty() => {
            not_found(format!("no file has the tag or path {tag}; there are: {}", models.join(", ")))
        }
        Some(_) => not_found("the repository has no GGUF files; leave out the tag, and use --quantize if need be"),
        None => not_found("the repository has neither a GGUF model nor a safetensors checkpoint with tokenizer.json"),
    })
}

fn is_model(file: &str) -> bool {
    let path = file.to_lowercase();
    let name = path.rsplit('/').next().unwrap_or_default();
    let is_sidecar = path.contains("mmproj") || name.starts_with("imatrix") || name.contains("imatrix.");
    file.ends_with(".gguf") && !is_sidecar && !DRAFTS.iter().any(|draft| name.starts_with(draft))
}

fn rank(file: &str) -> usize {
    let position = |tags: &[&str]| tags.iter().position(|tag| has_tag(file, tag));
    position(&DEFAULT_TAGS).unwrap_or(DEFAULT_TAGS.len() + position(&FLOAT_TAGS).map_or(0, |index| index + 1))
}

/// `F16` is not in `model-BF16.gguf`, nor `Q4_K` in `model-Q4_K_M.gguf`.
fn has_tag(file: &str, tag: &str) -> bool {
    let (file, tag) = (file.to_lowercase(), tag.to_lowercase());
    file.match_indices(&tag).any(|(start, _)| {
        let (before, after) = (&file[..start], &file[start + tag.len()..]);
        !before.ends_with(char::is_alphanumeric) && (after.is_empty() || after.starts_with(['.', '-', '/']))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_picks_its_file() {
        let files =
            ["m-BF16.gguf", "m-Q4_K_M.gguf", "m.f16.gguf", "mmproj-Q8_0.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"];
        let pick = |tag| choose(&files, tag).map(Option::unwrap);
        assert_eq!(pick(None).unwrap(), "m-Q4_K_M.gguf");
        assert_eq!(pick(Some("F16")).unwrap(), "m.f16.gguf");
        assert_eq!(pick(Some("q8_0")).unwrap(), "Q8_0/m-Q8_0-00001-of-00002.gguf");
        assert_eq!(pick(Some("m-BF16.gguf")).unwrap(), "m-BF16.gguf");
        assert_eq!(pick(Some("/Q8_0")).unwrap(), "Q8_0/m-Q8_0-00001-of-00002.gguf");
        assert!(pick(Some("/BF16.gguf")).is_err());
        assert!(pick(Some("Q4_K")).unwrap_err().to_string().contains("m-Q4_K_M.gguf"));
    }

    #[test]
    fn the_default_is_a_quantized_model_and_never_a_sidecar() {
        let sidecars = ["MTP/mtp-z-Q4_K_M.gguf", "mtp-z-Q4_K_M.gguf", "MMPROJ-Q4_K_M.gguf", "imatrix_z.gguf"];
        let best_last =
            ["z-F32.gguf", "z-BF16.gguf", "z-f16.gguf", "z-IQ3_M.gguf", "z-Q4_0.gguf", "z-Q8_0.gguf", "z-Q4_K_M.gguf"];
        assert!(choose(&sidecars, None).is_err());
        for count in 1..=best_last.len() {
            assert_eq!(choose(&[&sidecars, &best_last[..count]].concat(), None).unwrap(), Some(best_last[count - 1]));
        }
    }
}
