//! What a file's name says about it.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::Path;

/// ggml's backends, in the order that ggml tries them, with those that it only links before the CPU.
const GGML_NAMES: [&str; 18] = [
    "blas", "zendnn", "zdnn", "cann", "cuda", "hip", "metal", "rpc", "sycl", "vulkan", "virtgpu", "opencl", "hexagon",
    "musa", "openvino", "webgpu", "et", "cpu",
];

/// The backend that a file is a build of. They sort in the order of loading.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Family {
    /// `libaxletree-NAME[-VARIANT].so`
    Axletree(Vec<u8>),
    /// `libggml-NAME[-VARIANT].so`, by its place in [`GGML_NAMES`].
    Ggml(usize),
    /// The same, with a name that ggml does not try.
    OtherGgml,
    /// The library that offers our own backends to llama.cpp.
    LlamaPlugin,
}

impl Family {
    /// `None` for a file that is no backend, going by its name.
    pub(crate) fn of(path: &Path) -> Option<Family> {
        let name = path.file_name()?.as_encoded_bytes().strip_prefix(DLL_PREFIX.as_bytes())?;
        // ggml's backends end in .so on macOS too.
        let stem = [DLL_SUFFIX, ".so"].iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes()))?;
        // Cargo allows no hyphen in a library's name.
        let name_after = |prefix: &str| match stem.strip_prefix(prefix.as_bytes())? {
            [b'-' | b'_', rest @ ..] => rest.split(|&byte| byte == b'-').next(),
            _ => None,
        };
        if let Some(name) = name_after("axletree") {
            return Some(Family::Axletree(name.into()));
        }
        match name_after("ggml")? {
            _ if stem.starts_with(b"ggml-cpu-axletree") => Some(Family::LlamaPlugin),
            b"base" => None,
            b"axletree" => Some(Family::LlamaPlugin),
            name => Some(
                GGML_NAMES.iter().position(|known| known.as_bytes() == name).map_or(Family::OtherGgml, Family::Ggml),
            ),
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn family(name: &str) -> Option<Family> {
        Family::of(Path::new(name))
    }

    #[test]
    fn variants_share_a_family_and_other_files_have_none() {
        assert_eq!(family("/a/libggml-cpu-haswell.so"), family("libggml-cpu.so"));
        assert_eq!(family("libaxletree-acme-v2.so"), family("libaxletree_acme.so"));
        assert_eq!(family("libggml_axletree.so"), Some(Family::LlamaPlugin));
        assert_eq!(family("libggml-cpu-axletree.so"), Some(Family::LlamaPlugin));
        for name in ["libggml.so", "libggml-base.so", "libggml-cpu.so.0", "libaxletree.so", "libllama.so", "/", ""] {
            assert_eq!(family(name), None, "{name}");
        }
    }

    #[test]
    fn ours_load_first_and_then_ggmls_in_its_order() {
        let names = ["axletree-zed", "ggml-blas", "ggml-cuda", "ggml-metal", "ggml-rpc", "ggml-vulkan", "ggml-cpu"];
        assert!(names.map(|name| family(&format!("lib{name}.so")).unwrap()).is_sorted());
    }
}
