//! Picks the files of a repository that make up one model.

use axletree_core::Result;

use crate::errors::not_found;
use crate::gguf::ShardName;

const DEFAULT_TAG: &str = "Q4_K_M";
const CHECKPOINT_EXTRAS: [&str; 5] = [
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
];

pub(super) struct Choice {
    pub(super) files: Vec<String>,
    /// What to open: a file, or nothing for the folder.
    pub(super) entry: String,
}

pub(super) fn choose(files: &[String], tag: Option<&str>) -> Result<Choice> {
    let has = |name: &str| files.iter().any(|file| file == name);
    let is_weights = |file: &str| file.starts_with("model") && file.ends_with(".safetensors") && !file.contains('/');
    if tag.is_none() && has("config.json") && has("tokenizer.json") && files.iter().any(|file| is_weights(file)) {
        let others = files.iter().filter(|file| is_weights(file) || CHECKPOINT_EXTRAS.contains(&file.as_str()));
        // The configuration comes last, so that a folder that has it is complete.
        return Ok(Choice { files: others.cloned().chain(["config.json".to_owned()]).collect(), entry: String::new() });
    }

    let mut models: Vec<&str> = files.iter().map(String::as_str).collect();
    models.retain(|file| file.ends_with(".gguf") && !file.contains("mmproj") && !file.contains("imatrix."));
    models.sort_unstable();
    let tagged = models.iter().find(|file| has_tag(file, tag.unwrap_or(DEFAULT_TAG)));
    let entry = *tagged.or(models.first().filter(|_| tag.is_none())).ok_or_else(|| match tag {
        Some(tag) if !models.is_empty() => {
            not_found(format!("no file has the tag {tag}; there are: {}", models.join(", ")))
        }
        Some(_) => not_found("the repository has no GGUF files; leave out the tag, and use --quantize if need be"),
        None => not_found("the repository has neither a GGUF file nor a safetensors checkpoint with tokenizer.json"),
    })?;
    let files = ShardName::parse(entry).map_or_else(|| vec![entry.to_owned()], |shards| shards.all().collect());
    Ok(Choice { files, entry: entry.to_owned() })
}

/// `F16` is not in `model-BF16.gguf`, nor `Q4_K` in `model-Q4_K_M.gguf`.
fn has_tag(file: &str, tag: &str) -> bool {
    let (file, tag) = (file.to_lowercase(), tag.to_lowercase());
    file.match_indices(&tag).any(|(start, _)| {
        let (before, after) = (&file[..start], &file[start + tag.len()..]);
        !before.ends_with(char::is_alphanumeric) && (after.is_empty() || after.starts_with(['.', '-']))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_picks_its_file_and_all_shards() {
        let files =
            ["m-BF16.gguf", "m-Q4_K_M.gguf", "m.f16.gguf", "mmproj-Q8_0.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
        let pick = |tag| choose(&files.map(String::from), tag).map(|choice| choice.files.join(" "));
        assert_eq!(pick(None).unwrap(), "m-Q4_K_M.gguf");
        assert_eq!(pick(Some("F16")).unwrap(), "m.f16.gguf");
        assert_eq!(pick(Some("q8_0")).unwrap(), "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf");
        assert!(pick(Some("Q4_K")).unwrap_err().to_string().contains("m-Q4_K_M.gguf"));
    }
}
