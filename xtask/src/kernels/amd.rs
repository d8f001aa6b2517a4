//! Compiles the kernels for AMD's chips, and reads what each code object says of its kernels.

use anyhow::Result;
use axletree_cuda::{Vendor, tooling};

use super::{conclude, tool};

pub(super) struct Card {
    name: &'static str,
    warp_size: usize,
    /// The modules that are always checked.
    sample: &'static [&'static str],
}

/// One for each kind of matrix instruction.
pub(super) const CARDS: [Card; 4] = [
    Card { name: "gfx90a", warp_size: 64, sample: &["general", "hybrid", "MXFP4"] },
    Card { name: "gfx942", warp_size: 64, sample: &["Q8_0"] },
    Card { name: "gfx1100", warp_size: 32, sample: &["general", "IQ4_XS", "Q4_K"] },
    Card { name: "gfx1201", warp_size: 32, sample: &["IQ3_S"] },
];

impl Card {
    pub(super) fn check(&self, all: bool) -> Result<()> {
        let (compiler, is_wanted) = (tool("hip/lib/libhiprtc.so.6")?, |name: &str| all || self.sample.contains(&name));
        // SAFETY: that file is hiprtc.
        let modules = unsafe { tooling::compile(Vendor::Amd, &compiler, self.name, self.warp_size, is_wanted)? };
        let kernels: Vec<_> = modules.iter().flat_map(|(_, code)| kernels(code)).collect();
        let slow = kernels.iter().filter(|(_, is_private)| *is_private);
        let faults: Vec<_> =
            slow.map(|(name, _)| format!("{name} has a private segment, which is scratch memory")).collect();
        conclude(self.name, kernels.len(), &faults)
    }
}

fn after<'a>(bytes: &'a [u8], key: &[u8]) -> Option<&'a [u8]> {
    bytes.windows(key.len()).position(|window| window == key).map(|at| &bytes[at + key.len()..])
}

/// Each kernel's name, and whether it has a private segment. The metadata is MessagePack with sorted keys, in which
/// zero is a zero byte, and a short text comes after one or two bytes that give its length.
fn kernels(mut code: &[u8]) -> impl Iterator<Item = (String, bool)> {
    std::iter::from_fn(move || {
        let size = after(code, b".private_segment_fixed_size")?;
        code = after(size, b".symbol")?;
        let name = match *code {
            [0xd9, len, ref text @ ..] => text.get(..len.into())?,
            [len, ref text @ ..] => text.get(..usize::from(len & 31))?,
            [] => return None,
        };
        Some((String::from_utf8_lossy(name).trim_end_matches(".kd").into(), size[0] != 0))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_segment_is_seen() {
        let code = b"\xbb.private_segment_fixed_size\x00\xab.sgpr_count\x0c\xa7.symbol\xa6pad.kd\
            \xbb.private_segment_fixed_size\xcd\x01\x00\xa7.symbol\xd9\x0bmatvec_X.kd\xab.vgpr_count";
        assert_eq!(kernels(code).collect::<Vec<_>>(), [("pad".into(), false), ("matvec_X".into(), true)]);
    }
}
