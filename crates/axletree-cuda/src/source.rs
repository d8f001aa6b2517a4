//! The kernels' source, the modules that it is compiled as, and the PTX that is embedded for NVIDIA cards.

use std::borrow::Cow;
use std::hash::Hasher;
use std::path::Path;

use axletree_core::{DType, Error, ErrorKind, Result};

use crate::engine::Engine;
use crate::repack;

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "attend_mma.cuh",
    "attend_split.cuh",
    "attention.cuh",
    "codebooks.cuh",
    "decode.cuh",
    "elementwise.cuh",
    "engines.cuh",
    "experts.cuh",
    "formats.cuh",
    "functions.cuh",
    "gemm.cuh",
    "general.cu",
    "hybrid.cu",
    "matvec.cuh",
    "mma.cuh",
    "platform.cuh",
    "rotate.cuh",
    "rows.cuh",
    "spans.cuh",
    "tensor.cu",
    "tiles.cuh",
    "vectors.cuh",
    "view.cuh",
    "weights.cu"
];

/// The capabilities that PTX is embedded for: `dp4a`, tensor cores, and overlapped launches.
pub(crate) const PTX_TARGETS: [u32; 3] = [61, 80, 90];
const ARCHIVES: [&[u8]; 3] =
    [include_bytes!("../ptx/sm_61.zlib"), include_bytes!("../ptx/sm_80.zlib"), include_bytes!("../ptx/sm_90.zlib")];

/// The best target for a card. Its driver compiles that PTX for whatever the card is.
pub(crate) fn ptx_target(capability: u32) -> Option<u32> {
    PTX_TARGETS.into_iter().rfind(|&target| target <= capability)
}

/// What is compiled and loaded as one. A model pays only for the formats that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Module {
    General,
    Hybrid,
    Weights(DType),
    Tiles(DType, Engine),
    Tensor,
}

impl Module {
    /// All that a card with these engines can need, in the order of an archive.
    pub(crate) fn all(engines: &[Engine]) -> Vec<Module> {
        let formats = || DType::ALL.iter().copied().filter(|&dtype| repack::has_kernels(dtype));
        let tiles =
            |&engine| formats().filter(|dtype| dtype.is_quantized()).map(move |dtype| Module::Tiles(dtype, engine));
        let common = [Module::General, Module::Hybrid].into_iter().chain(formats().map(Module::Weights));
        common
            .chain(engines.iter().flat_map(tiles))
            .chain(engines.contains(&Engine::Mma).then_some(Module::Tensor))
            .collect()
    }

    /// Those in the archive for a target.
    pub(crate) fn embedded(target: u32) -> Vec<Module> {
        Module::all(&[if target >= 80 { Engine::Mma } else { Engine::Dp4a }])
    }

    /// Whether only the oldest target's archive has it. Newer cards need it only without their tensor cores.
    pub(crate) fn is_for_old_cards(self) -> bool {
        matches!(self, Module::Tiles(_, Engine::Dp4a))
    }

    pub(crate) fn format(self) -> Option<DType> {
        match self {
            Module::Weights(dtype) | Module::Tiles(dtype, _) => Some(dtype),
            _ => None,
        }
    }

    /// A format's modules all have its name.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Module::General => "general",
            Module::Hybrid => "hybrid",
            Module::Weights(dtype) | Module::Tiles(dtype, _) => dtype.name(),
            Module::Tensor => "tensor",
        }
    }

    /// The text to compile.
    pub(crate) fn text(self) -> String {
        let kernels = match self {
            Module::Weights(dtype) => {
                format!("#define FORMAT {dtype}\n#define BLOCK_LEN {}\n#include \"weights.cu\"\n", dtype.block_len())
            }
            Module::Tiles(dtype, engine) => {
                format!("#include \"tiles.cuh\"\nTILE_KERNEL({}_{dtype}, {dtype}, {engine:?})\n", engine.kernel())
            }
            _ => format!("#include \"{}.cu\"\n", self.name()),
        };
        self.format().map(codebook).unwrap_or_default() + &kernels
    }
}

/// The definition of a format that has a grid, with a nibble for each coordinate of each point.
fn codebook(dtype: DType) -> String {
    let (points, has_nibbles) = (axletree_quant::codebook(dtype), matches!(dtype, DType::IQ3_XXS | DType::IQ3_S));
    if points.is_empty() {
        return String::new();
    }
    let spread = |point: u32| (0..8).map(|coordinate| (point >> (2 * coordinate) & 3) << (4 * coordinate)).sum();
    let nibbles = |&point: &u16| if has_nibbles { u32::from(point) } else { spread(point.into()) };
    let list = points.iter().map(|point| format!("{:#x}", nibbles(point))).collect::<Vec<_>>().join(",");
    let (word, guard) = (if has_nibbles { "u16" } else { "u32" }, format!("HAS_{dtype}"));
    format!("#ifndef {guard}\n#define {guard}\n#include \"codebooks.cuh\"\nCODEBOOK({dtype}, {word}, {list})\n#endif\n")
}

/// Each file's name and text.
pub(crate) struct Sources(pub(crate) Vec<(&'static str, Cow<'static, str>)>);

impl Sources {
    pub(crate) fn built_in() -> Sources {
        Sources(FILES.iter().map(|&(name, text)| (name, text.into())).collect())
    }

    pub(crate) fn read(folder: &Path) -> Result<Sources> {
        let read = |&(name, _): &(&'static str, _)| match std::fs::read_to_string(folder.join(name)) {
            Ok(text) => Ok((name, text.into())),
            Err(error) => {
                let path = folder.join(name);
                let remedy = "AXLETREE_CUDA_KERNELS must name a copy of the kernels' folder";
                Err(Error::new(ErrorKind::Io, format_args!("cannot read {}: {error}; {remedy}", path.display())))
            }
        };
        FILES.iter().map(read).collect::<Result<_>>().map(Sources)
    }

    /// Changes with the source and with `extra`, but not with line endings.
    pub(crate) fn fingerprint(&self, extra: &str) -> String {
        let mut hasher = fnv::FnvHasher::default();
        let modules: Vec<String> = Module::all(&[Engine::Dp4a, Engine::Mma]).into_iter().map(Module::text).collect();
        let texts = self.0.iter().map(|(_, text)| &**text).chain(modules.iter().map(String::as_str)).chain([extra]);
        for line in texts.flat_map(str::lines) {
            hasher.write(line.as_bytes());
            hasher.write_u8(b'\n');
        }
        format!("{:016x}", hasher.finish())
    }
}

/// The fingerprint of the source, and then each module's PTX, all ending in a zero byte.
pub(crate) fn archive(target: u32) -> Vec<u8> {
    let index = PTX_TARGETS.iter().position(|&known| known == target).expect("it is one of the targets");
    miniz_oxide::inflate::decompress_to_vec_zlib(ARCHIVES[index]).unwrap_or_default()
}

/// Each module in a target's archive, with its PTX.
pub(crate) fn entries(target: u32, archive: &[u8]) -> impl Iterator<Item = (Module, &[u8])> {
    Module::embedded(target).into_iter().zip(archive.split_inclusive(|&byte| byte == 0).skip(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_embedded_ptx_is_that_of_the_source() {
        for target in PTX_TARGETS {
            assert!(crate::tooling::embedded(target).is_some(), "sm_{target} is stale: run `cargo xtask kernels`");
        }
    }

    #[test]
    fn every_file_in_the_folder_is_built_in() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap();
        let mut names: Vec<_> = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        assert_eq!(names, FILES.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    }
}
