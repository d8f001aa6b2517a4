//! The ways to name a model on the hub.

use percent_encoding::percent_decode_str;

pub(super) const MAIN: &str = "main";
const HOSTS: [&str; 4] = ["huggingface.co/", "www.huggingface.co/", "hf.co/", "hf://"];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Name {
    /// `owner/name`
    pub(super) repository: String,
    /// A branch, tag or commit.
    pub(super) revision: String,
    /// A quantization such as `Q4_K_M`, or `/` and the path of a file or folder.
    pub(super) tag: Option<String>,
}

impl Name {
    /// `None` if this can only be a path.
    pub(super) fn parse(text: &str, endpoint: &str) -> Option<Name> {
        let address = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
        let link = (text.strip_prefix(endpoint.trim_end_matches('/')).and_then(|rest| rest.strip_prefix('/')))
            .or_else(|| HOSTS.iter().find_map(|host| address.strip_prefix(host)));
        let name = match link {
            Some(link) => {
                percent_decode_str(link.split(['?', '#']).next()?.trim_end_matches('/')).decode_utf8().ok()?
            }
            None => text.into(),
        };
        let (owner, rest) = name.split_once('/')?;
        let (model, rest) = rest.split_at(rest.find(['/', ':', '@']).unwrap_or(rest.len()));
        let is_part = |part: &str| {
            part.starts_with(|letter: char| letter.is_ascii_alphanumeric())
                && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        if !is_part(owner) || !is_part(model) || (link.is_none() && model.ends_with(".gguf")) {
            return None;
        }
        let (revision, tag) = match rest.split_at_checked(1).unwrap_or_default() {
            ("/", _) if link.is_some() => split_link(rest),
            ("/", _) => return None,
            ("@", rest) => rest.split_once(':').unwrap_or((rest, "")),
            (":", rest) => rest.rsplit_once('@').map_or((MAIN, rest), |(tag, revision)| (revision, tag)),
            _ => (MAIN, ""),
        };
        let tag = Some(tag.to_owned()).filter(|tag| !tag.is_empty());
        Some(Name { repository: format!("{owner}/{model}"), revision: revision.to_owned(), tag })
    }
}

/// The revision and the path in `/blob/main/model.gguf`.
fn split_link(path: &str) -> (&str, &str) {
    let Some(("blob" | "resolve" | "tree" | "raw" | "commit", rest)) = path[1..].split_once('/') else {
        return (MAIN, path);
    };
    // Such as `refs/pr/1`.
    let parts = if rest.starts_with("refs/") { 3 } else { 1 };
    rest.match_indices('/').nth(parts - 1).map_or((rest, ""), |(at, _)| (&rest[..at], &rest[at..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_links_give_the_revision_and_the_file() {
        let cases = [
            ("a/b", "main", None),
            ("https://huggingface.co/a/b/", "main", None),
            ("hf.co/a/b:Q8_0", "main", Some("Q8_0")),
            ("a/b@v1.0", "v1.0", None),
            ("a/b@refs/pr/3:Q8_0", "refs/pr/3", Some("Q8_0")),
            ("a/b:q/m.gguf@dev", "dev", Some("q/m.gguf")),
            ("https://huggingface.co/a/b/tree/dev", "dev", None),
            ("https://huggingface.co/a/b/blob/main/q/m%201.gguf", "main", Some("/q/m 1.gguf")),
            ("https://hf.co/a/b/resolve/refs%2Fpr%2F3/m.gguf?download=true", "refs/pr/3", Some("/m.gguf")),
            ("http://mirror:8/a/b/resolve/c0ffee/m.gguf", "c0ffee", Some("/m.gguf")),
            ("hf://a/b/m.gguf", "main", Some("/m.gguf")),
        ];
        for (text, revision, tag) in cases {
            let expected = Name { repository: "a/b".into(), revision: revision.into(), tag: tag.map(String::from) };
            assert_eq!(Name::parse(text, "http://mirror:8/"), Some(expected), "{text}");
        }
        for path in ["model", "models/m.gguf", "./a/b", "/a/b", "a/b/m.gguf", "https://example.org/a/b"] {
            assert_eq!(Name::parse(path, "http://mirror:8"), None, "{path}");
        }
    }
}
